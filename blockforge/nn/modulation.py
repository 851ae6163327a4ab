"""The shift, scale and gate that a call is given: their checks, and what their shapes mean."""

from collections.abc import Mapping, Sequence
from typing import Any

from blockforge.backend import mx
from blockforge.errors import BlockforgeError

Shape = tuple[int, ...]


def checked_modulation(
    listed: Sequence[str], given: Mapping[str, Any], shape: Shape
) -> dict[str, mx.array]:
    """The `listed` arrays, each with the axes of an x of this shape. None is not given."""
    require_listed(listed, [name for name, array in given.items() if array is not None])
    return {name: aligned(name, given[name], shape) for name in listed}


def require_listed(listed: Sequence[str], given: Sequence[str]) -> None:
    """Raise unless the names that were given are those of the spec."""
    in_spec = f"`modulation: [{', '.join(listed)}]`" if listed else "no `modulation`"
    if unlisted := [f"{name}=" for name in given if name not in listed]:
        raise BlockforgeError(f"the block takes no {' or '.join(unlisted)}: its spec has {in_spec}")
    if missing := [f"{name}=" for name in listed if name not in given]:
        raise BlockforgeError(f"the call lacks {' and '.join(missing)}: the spec has {in_spec}")


def aligned(name: str, array: Any, shape: Shape) -> mx.array:
    """The array with as many axes as an x of this shape, and no larger than x along any."""
    if not isinstance(array, mx.array):
        raise BlockforgeError(f"{name}= must be an mx.array, not {type(array).__name__}")
    if array.dtype == mx.complex64:
        raise BlockforgeError(f"{name}= is complex; a block takes real numbers")
    result = array
    if array.ndim < min(len(shape), 3) and array.shape[-1:] == shape[-1:]:
        # The new axes go after the batch. Broadcasting would put them first, and so lay a
        # (batch, dim) array along the tokens.
        result = mx.expand_dims(array, tuple(range(array.ndim - 1, len(shape) - 1)))
    if result.ndim == len(shape) and all(
        size in (1, full) for size, full in zip(result.shape, shape, strict=True)
    ):
        return result
    forms = [f"{shape[-1:]} for all tokens"]
    if len(shape) > 2:
        forms.append(f"{(shape[0], shape[-1])} for one vector a sample")
    if len(shape) > 1:
        forms.append(f"{shape} for one a token, where any axis may be 1")
    raise BlockforgeError(
        f"{name}= has shape {array.shape}, and x has {shape}; it must be {', or '.join(forms)}"
    )
