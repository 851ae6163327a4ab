"""Laying changes over a spec's mapping: a preset's overrides, and keywords."""

from collections.abc import Mapping
from typing import Any

from blockforge.spec.scalars import lower_case
from blockforge.spec.strict_model import INNER_FIELDS

# Parts that a spec may lack, so that `null` in an override takes them away.
_REMOVABLE = ("shared", "groups", "inner_norm", "quantization", "modulation")


def overridden(data: Mapping[Any, Any], changes: Mapping[Any, Any]) -> dict[Any, Any]:
    """A spec's mapping with changes laid over it, nested specs key by key."""
    result = dict(data)
    if changes.get("mult") is not None:
        result.pop("inner_dim", None)
    if changes.get("inner_dim") is not None:
        result.pop("mult", None)
        result.pop("multiple_of", None)
    if (dim := changes.get("dim")) is not None:
        result = _with_dim(result, dim)
    for key, value in changes.items():
        old = result.get(key)
        if isinstance(old, Mapping) and isinstance(value, Mapping) and _amends(key, old, value):
            result[key] = overridden(old, value)
        elif value is not None or key in _REMOVABLE or key not in result:
            result[key] = value
    return result


def _with_dim(data: Mapping[Any, Any], dim: Any) -> dict[Any, Any]:
    """Inner and outer specs share `dim`, so a new one replaces it wherever it is stated."""
    result = dict(data) | ({"dim": dim} if data.get("dim") is not None else {})
    for name in INNER_FIELDS:
        if isinstance(result.get(name), Mapping):
            result[name] = _with_dim(result[name], dim)
    return result


def _amends(key: str, old: Mapping[Any, Any], new: Mapping[Any, Any]) -> bool:
    """Whether `new` changes some fields of `old`, as opposed to being another thing."""
    if key not in INNER_FIELDS:
        return key in ("norm", "inner_norm", "groups")
    same_type = lower_case(new.get("type")) in (None, lower_case(old.get("type")))
    return same_type and new.get("preset") is None
