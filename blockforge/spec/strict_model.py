"""The base of every spec model, and pydantic's errors put in our own words."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from blockforge.errors import KeyPath, Problem, SpecError, shown, suggestion

INNER_FIELDS = ("ffn", "expert", "shared")
_TYPE_TAGS = ("plain", "gated", "moe")

_BOUNDS = {"gt": "more than", "ge": "at least", "lt": "less than", "le": "at most"}
_EXPECTED = {"int": "a whole number", "bool": "true or false", "string": "a name"}


class StrictModel(BaseModel):
    """Frozen, with unknown keys refused and `null` meaning unset."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        known = cls.field_names()
        return {key: value for key, value in data.items() if value is not None or key not in known}

    @classmethod
    @cache
    def field_names(cls) -> dict[str, bool]:
        """The keys as users write them, and whether each is required."""
        fields = cls.model_fields.items()
        return {field.alias or name: field.is_required() for name, field in fields}

    def _with(self, **fields: Any) -> Self:
        """A copy with these fields, not validated again: how a validator returns its result."""
        changes = {name: value for name, value in fields.items() if getattr(self, name) != value}
        return BaseModel.model_copy(self, update=changes) if changes else self

    @classmethod
    def checked(cls, data: Any) -> Self:
        """The model for this data, or a SpecError."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            found = error.errors(include_url=False)
            raise SpecError(*(problem for one in found for problem in _problems(one))) from None


def stated(dump: Mapping[str, Any]) -> dict[str, Any]:
    """A model's dump without its unset fields, under the keys that users write."""
    return {key.removeprefix("stated_"): value for key, value in dump.items() if value is not None}


def _problems(error: ErrorDetails) -> Iterator[Problem]:
    kind, value, context = error["type"], error["input"], error.get("ctx", {})
    path = _without_tags(error["loc"])
    if isinstance(cause := context.get("error"), SpecError):
        yield from (problem.under(*path) for problem in cause.problems)
    elif kind == "missing":
        yield Problem(path, "missing-field", "is required")
    elif kind in ("extra_forbidden", "invalid_key"):
        yield Problem(path, "unknown-field", "there is no such field")
    elif kind.startswith("union_tag"):
        yield Problem((*path, "type"), "unknown-type", "this type can't go here")
    elif kind == "literal_error":
        advice = suggestion(value, re.findall("'(.*?)'", context["expected"]))
        yield Problem(path, "unknown-value", f"can't be {shown(value)}; {advice}")
    elif bound := next((name for name in _BOUNDS if name in context), None):
        message = f"must be {_BOUNDS[bound]} {context[bound]:g}, not {shown(value)}"
        yield Problem(path, "out-of-range", message)
    else:
        expected = _EXPECTED.get(kind.partition("_")[0], "a mapping")
        yield Problem(path, "wrong-type", f"expected {expected}, not {shown(value)}")


def _without_tags(location: KeyPath) -> KeyPath:
    """pydantic names the branch of a union after the field that holds it, and marks bad keys."""
    return tuple(
        key
        for before, key in zip((None, *location), location, strict=False)
        if not (before in INNER_FIELDS and key in _TYPE_TAGS) and key != "[key]"
    )
