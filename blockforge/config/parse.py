"""From plain data to a spec, with presets expanded."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from blockforge.errors import Problem, SpecError
from blockforge.presets import find_preset
from blockforge.spec import BlockSpec, Spec
from blockforge.spec.base import overridden

_SPEC = TypeAdapter[Spec](Spec)


def parse_spec(data: Any, **overrides: Any) -> Spec:
    """The spec for a preset name, a mapping or a spec, with keywords laid over it."""
    if isinstance(data, BlockSpec):
        if not overrides:
            return data
        data = data.to_dict()
    if isinstance(data, str):
        data = {"preset": data}
    try:
        return _SPEC.validate_python(_expand(overridden(data, overrides)))
    except ValidationError as error:
        problems = []
        for found in error.errors():
            cause = found.get("ctx", {}).get("error")
            if isinstance(cause, SpecError):
                problems += [problem.under(*found["loc"]) for problem in cause.problems]
            else:
                problems.append(Problem(found["loc"], found["type"], found["msg"]))
        raise SpecError(*problems) from None


def _expand(data: Any) -> Any:
    if isinstance(data, str):
        data = {"preset": data}
    if not isinstance(data, Mapping):
        return data
    data = dict(data)
    if "preset" in data:
        data = overridden(find_preset(data.pop("preset")).spec, data)
    return data | {key: _expand(data[key]) for key in ("ffn", "expert", "shared") if key in data}


def preset(name: str) -> Spec:
    """The spec of a preset."""
    return parse_spec(find_preset(name).spec)


FFNSpec = Annotated[Spec, BeforeValidator(parse_spec)]
