"""Between a tensor as it is stored and as a block holds it: transposing, splitting and fusing."""

from collections.abc import Mapping

from blockforge.backend import mx
from blockforge.errors import BlockforgeError
from blockforge.layouts.stored_tensor import StoredTensor


def arrays_to_store(
    weights: Mapping[str, mx.array], tensors: Mapping[str, StoredTensor]
) -> dict[str, mx.array]:
    """The reverse of reading: the tensors to write, by stored name."""
    halves: dict[StoredTensor, dict[int | None, mx.array]] = {}
    for key, stored in tensors.items():
        halves.setdefault(stored._replace(half=None), {})[stored.half] = weights[key]
    arrays = {}
    for stored, parts in halves.items():
        whole = parts[None] if None in parts else _fused_for(stored, parts)
        for number, name in enumerate(stored.names):
            arrays[name] = _to_stored(whole[number] if stored.per_expert else whole, stored)
    return arrays


def from_stored(array: mx.array, stored: StoredTensor) -> mx.array:
    """A stored array, or a stack with one for each expert, as the block holds it."""
    if stored.unit_axes:
        array = array.reshape(array.shape[: -stored.unit_axes])
    if stored.leading_axes:
        array = array.reshape(array.shape[stored.leading_axes :])
    if stored.flat:
        array = mx.unflatten(array, 0, (stored.flat, -1))
    if stored.byte_blocks:
        array = array.view(mx.uint32).flatten(-2)
    if stored.transposed:
        array = array.swapaxes(-1, -2)
    if stored.half is None:
        return array
    return unfused(array, stored.axis, stored.interleaved)[stored.half]


def _to_stored(array: mx.array, stored: StoredTensor) -> mx.array:
    if stored.transposed:
        array = array.swapaxes(-1, -2)
    if stored.byte_blocks:
        array = mx.unflatten(array, -1, (-1, 4)).view(mx.uint8)
    if stored.flat:
        array = array.flatten(0, 1)
    return array.reshape(*[1] * stored.leading_axes, *array.shape, *[1] * stored.unit_axes)


def _fused_for(stored: StoredTensor, halves: Mapping[int | None, mx.array]) -> mx.array:
    if len(halves) != 2 or (halves[0].dtype, halves[0].shape) != (halves[1].dtype, halves[1].shape):
        raise BlockforgeError(
            f"gate and up differ in name, dtype or quantization, so {stored.names[0]} cannot hold "
            "both; use a layout that keeps them apart"
        )
    return fused(halves[0], halves[1], stored.axis, stored.interleaved)


def fused(first: mx.array, second: mx.array, axis: int, interleaved: bool) -> mx.array:
    """Two halves as one tensor, along a negative axis."""
    return mx.stack([first, second], axis if interleaved else axis - 1).flatten(axis - 1, axis)


def unfused(array: mx.array, axis: int, interleaved: bool) -> list[mx.array]:
    """The reverse of `fused`."""
    if not interleaved:
        return list(mx.split(array, 2, axis))
    return [half.squeeze(axis) for half in mx.split(mx.unflatten(array, axis, (-1, 2)), 2, axis)]
