"""From plain data to a spec, or to every problem in it."""

import warnings
from typing import Annotated, Any, cast

from pydantic import BeforeValidator, GetJsonSchemaHandler

from blockforge.config.draft import Draft, as_written
from blockforge.errors import KeyPath, Problem, SpecError
from blockforge.presets import find_preset
from blockforge.spec import SPEC_TYPES, BlockSpec, Spec
from blockforge.spec.overrides import overridden

# Rules that span fields run only once each field is valid. For these fields, which no such rule
# reads, a stand-in takes the place of a wrong or missing value; None leaves the default.
_STAND_INS = {"activation": "identity", "score": "softmax", "renormalize": True, "eps": 1.0} | (
    dict.fromkeys(("bias", "dropout", "dtype", "out_dtype", "clamp", "up_offset", "scale"))
    | dict.fromkeys(("placement", "weight_on", "router_bias", "selection_bias", "offset"))
    | {"overflows_float16": None}
)


def check_spec(data: Any, /, **overrides: Any) -> tuple[Spec | None, list[Problem]]:
    """The spec, or None if there are errors, and all errors and warnings."""
    try:
        written = as_written(data)
        if overrides and isinstance(written, dict):
            written = overridden(written, as_written(overrides))
        draft = Draft(written)
    except SpecError as error:
        return None, list(error.problems)
    spec = _validate(draft)
    is_valid = all(problem.severity == "warning" for problem in draft.problems)
    return spec if is_valid else None, draft.problems


def _validate(draft: Draft, retries: int = 1) -> Spec | None:
    if draft.data is None:
        return None
    try:
        return SPEC_TYPES[draft.data["type"]].checked(draft.data)
    except SpecError as error:
        problems = error.problems
    draft.add(problems)
    if retries and sum(_stand_in(draft.data, problem.path) for problem in problems):
        _validate(draft, retries - 1)
    return None


def _stand_in(data: Any, path: KeyPath) -> bool:
    if not path or path[-1] not in _STAND_INS or "overrides" in path:
        return False
    for key in path[:-1]:
        data = data[key]
    data[path[-1]] = _STAND_INS[str(path[-1])]
    return True


def parse_spec(data: Any, /, **overrides: Any) -> Spec:
    """The spec for a preset name, a mapping or a spec, with keywords laid over it."""
    if isinstance(data, BlockSpec) and not overrides:
        return cast(Spec, data)
    spec, problems = check_spec(data, **overrides)
    if spec is None:
        raise SpecError(*problems)
    for problem in problems:
        warnings.warn(str(problem), stacklevel=2)
    return spec


def preset(name: str) -> Spec:
    """The spec of a preset."""
    return parse_spec(find_preset(name).name)


class _AsWritten:
    """Gives a user's model the schema of what may be written, presets included."""

    @staticmethod
    def __get_pydantic_json_schema__(_: Any, __: GetJsonSchemaHandler) -> dict[str, Any]:
        from blockforge.config.schema import inlined_spec_schema

        return inlined_spec_schema()


FFNSpec = Annotated[Spec, BeforeValidator(lambda data: parse_spec(data)), _AsWritten]
