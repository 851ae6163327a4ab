"""Between stored tensors and a block's arrays, in both directions."""

from collections.abc import Mapping
from functools import cache

from blockforge.backend import mx
from blockforge.checkpoint.plan import Plan
from blockforge.errors import BlockforgeError
from blockforge.families.layouts import Slot


def read_arrays(plan: Plan) -> dict[str, mx.array]:
    """The block's arrays by weight key, still unread."""
    return {
        key: mx.stack(parts) if plan.slots[key].per_expert else parts[0]
        for key, parts in read_parts(plan).items()
    }


def read_parts(plan: Plan) -> dict[str, list[mx.array]]:
    """For each weight key, its array or one for each expert, still unread."""
    stored = cache(plan.checkpoint.tensor)  # gate and up may be halves of one tensor
    return {
        key: [_from_stored(stored(name), slot) for name in slot.names]
        for key, slot in plan.slots.items()
    }


def arrays_to_store(
    arrays: Mapping[str, mx.array], slots: Mapping[str, Slot]
) -> dict[str, mx.array]:
    """The reverse of `read_arrays`: the tensors to write, by stored name."""
    halves: dict[Slot, dict[int | None, mx.array]] = {}
    for key, slot in slots.items():
        halves.setdefault(slot._replace(half=None), {})[slot.half] = arrays[key]
    stored = {}
    for slot, parts in halves.items():
        whole = parts[None] if None in parts else _fused(parts[0], parts[1], slot)
        for number, name in enumerate(slot.names):
            stored[name] = _to_stored(whole[number] if slot.per_expert else whole, slot)
    return stored


def _from_stored(array: mx.array, slot: Slot) -> mx.array:
    if slot.is_row:
        array = array.squeeze(0)
    if slot.flat:
        array = mx.unflatten(array, 0, (slot.flat, -1))
    if slot.byte_blocks:
        array = array.view(mx.uint32).flatten(-2)
    if slot.transposed:
        array = array.swapaxes(-1, -2)
    return array if slot.half is None else unfused(array, slot.axis, slot.interleaved)[slot.half]


def _to_stored(array: mx.array, slot: Slot) -> mx.array:
    if slot.transposed:
        array = array.swapaxes(-1, -2)
    if slot.byte_blocks:
        array = mx.unflatten(array, -1, (-1, 4)).view(mx.uint8)
    if slot.flat:
        array = array.flatten(0, 1)
    return array[None] if slot.is_row else array


def _fused(first: mx.array, second: mx.array, slot: Slot) -> mx.array:
    if first.dtype != second.dtype:
        raise BlockforgeError(f"gate and up differ in dtype, so {slot.names[0]} cannot hold both")
    return fused(first, second, slot.axis, slot.interleaved)


def fused(first: mx.array, second: mx.array, axis: int, interleaved: bool) -> mx.array:
    """Two halves as one tensor, along a negative axis."""
    return mx.stack([first, second], axis if interleaved else axis - 1).flatten(axis - 1, axis)


def unfused(array: mx.array, axis: int, interleaved: bool) -> list[mx.array]:
    """The reverse of `fused`."""
    if not interleaved:
        return list(mx.split(array, 2, axis))
    return [half.squeeze(axis) for half in mx.split(mx.unflatten(array, axis, (-1, 2)), 2, axis)]
