"""From plain data to a spec, or to every problem in it."""

import warnings
from typing import Annotated, Any, cast

from pydantic import BeforeValidator, GetJsonSchemaHandler

from blockforge.config.normalizing import NormalizedSpec, as_plain_data
from blockforge.errors import KeyPath, Problem, SpecError
from blockforge.presets import find_preset
from blockforge.spec import SPEC_TYPES, BlockSpec, Spec
from blockforge.spec.overrides import overridden

# pydantic checks rules that span fields only once every field is valid. To report both in one run,
# a bad value in these fields is replaced by one that breaks no such rule. None means the default.
_HARMLESS_VALUES = (
    {"activation": "identity", "score": "softmax", "renormalize": True, "eps": 1.0, "clamp": 1.0}
    | dict.fromkeys(("bias", "dropout", "dtype", "out_dtype", "up_offset", "scale"))
    | dict.fromkeys(("placement", "weight_on", "router_bias", "selection_bias", "offset"))
    | dict.fromkeys(("overflows_float16", "out_bias", "renormalize_eps", "clamp_on", "layer_scale"))
)


def check_spec(data: Any, /, **overrides: Any) -> tuple[Spec | None, list[Problem]]:
    """The spec, or None if there are errors, and all errors and warnings."""
    try:
        written = as_plain_data(data)
        if overrides and isinstance(written, dict):
            written = overridden(written, as_plain_data(overrides))
        normalized = NormalizedSpec(written)
    except SpecError as error:
        return None, list(error.problems)
    spec = _validate(normalized)
    is_valid = all(problem.severity == "warning" for problem in normalized.problems)
    return spec if is_valid else None, normalized.problems


def _validate(normalized: NormalizedSpec, retries: int = 1) -> Spec | None:
    if normalized.data is None:
        return None
    try:
        return SPEC_TYPES[normalized.data["type"]].checked(normalized.data)
    except SpecError as error:
        problems = error.problems
    normalized.add(problems)
    if retries and sum(_make_harmless(normalized.data, problem.path) for problem in problems):
        _validate(normalized, retries - 1)
    return None


def _make_harmless(data: Any, path: KeyPath) -> bool:
    if not path or path[-1] not in _HARMLESS_VALUES or "overrides" in path:
        return False
    for key in path[:-1]:
        data = data[key]
    data[path[-1]] = _HARMLESS_VALUES[str(path[-1])]
    return True


def parse_spec(data: Any, /, **overrides: Any) -> Spec:
    """The spec for a preset name, a one-line spec, a mapping or a spec, with overrides."""
    if isinstance(data, BlockSpec) and not overrides:
        return cast(Spec, data)
    spec, problems = check_spec(data, **overrides)
    if spec is None:
        raise SpecError(*problems)
    for problem in problems:
        warnings.warn(str(problem), stacklevel=2)
    return spec


def preset(name: str) -> Spec:
    """The spec of a released model's FFN.

    Args:
        name: One of `list_presets()`, in any case.

    Raises:
        BlockforgeError: If there is no such preset. The message gives the nearest name.

    Example:
        >>> bf.preset("llama-2-7b").inner_dim
        11008
    """
    return parse_spec(find_preset(name).name)


class _WrittenFormSchema:
    """Gives a user's model the schema of what may be written, presets included."""

    @staticmethod
    def __get_pydantic_json_schema__(_: Any, __: GetJsonSchemaHandler) -> dict[str, Any]:
        from blockforge.config.schema import inlined_spec_schema

        return inlined_spec_schema()


FFNSpec = Annotated[Spec, BeforeValidator(lambda data: parse_spec(data)), _WrittenFormSchema]
