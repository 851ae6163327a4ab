"""Modules as pure functions of their parameters."""

import copy
from typing import Any, TypeVar

from blockforge.backend import nn

M = TypeVar("M", bound=nn.Module)


def with_parameters(module: M, parameters: dict[str, Any]) -> M:
    """A copy with these parameters. The original is not changed: other threads may be using it."""
    clone: M = _copy_containers(module)
    clone.update(parameters)
    return clone


def _copy_containers(value: Any) -> Any:
    if isinstance(value, list):
        return [_copy_containers(item) for item in value]
    if not isinstance(value, dict):
        return value
    clone = copy.copy(value)
    dict.update(clone, {key: _copy_containers(item) for key, item in value.items()})
    return clone
