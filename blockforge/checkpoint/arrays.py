"""Carrying out a plan: from stored tensors to a block's arrays, and back."""

from collections.abc import Mapping
from functools import cache

from blockforge.backend import mx
from blockforge.checkpoint.plan import Plan
from blockforge.errors import BlockforgeError, listed
from blockforge.layouts.stored_tensor import StoredTensor
from blockforge.nn.finite import is_finite
from blockforge.nn.layers import packed


def read_weights(plan: Plan, lazily: bool = False) -> dict[str, mx.array]:
    """The block's arrays by weight key, evaluated and free of NaN and inf.

    With `lazily` they stay unread, except those to quantize, since that would hide a NaN.
    """
    stored = _stored_arrays(plan, lazily)
    weights: dict[str, mx.array] = {}
    for path, layer in plan.layers.items():  # one at a time, so that few stored tensors are held
        arrays = {
            name: stored.pop(f"{path}.{name}").astype(getattr(mx, dtype))
            for name, dtype in layer.dtypes.items()
        }
        if layer.packing or not lazily:
            arrays = {name: checked(a, plan, f"{path}.{name}") for name, a in arrays.items()}
        if layer.packing:
            arrays |= packed(arrays["weight"], layer.packing)
            mx.eval(arrays)
        weights |= {f"{path}.{name}": array for name, array in arrays.items()}
    return weights


def read_exactly(plan: Plan) -> dict[str, mx.array]:
    """The arrays bit for bit as they are stored, whatever they hold."""
    stored = _stored_arrays(plan, lazily=False)
    return {key: _evaluated(stored.pop(key), plan, key) for key in list(stored)}


def unread_parts(plan: Plan) -> dict[str, list[mx.array]]:
    """For each weight key, its array or one for each expert, in the stored dtype."""
    fetch = cache(plan.model.checkpoint.tensor)
    return {
        key: [_from_stored(fetch(name), stored) for name in stored.names]
        for key, stored in plan.tensors.items()
    }


def _stored_arrays(plan: Plan, lazily: bool) -> dict[str, mx.array]:
    """Each weight key's array in the stored dtype, with the experts stacked."""
    checkpoint = plan.model.checkpoint

    @cache  # gate and up may be halves of one tensor
    def whole(names: tuple[str, ...], per_expert: bool) -> mx.array:
        if not lazily and (stack := checkpoint.stack_if_small(names)) is not None:
            return stack if per_expert else stack[0]
        parts = list(map(checkpoint.tensor, names))
        return mx.stack(parts) if per_expert else parts[0]

    return {
        key: _from_stored(whole(stored.names, stored.per_expert), stored)
        for key, stored in plan.tensors.items()
    }


def checked(array: mx.array, plan: Plan, key: str) -> mx.array:
    """An array of the plan, evaluated. Raises if it holds NaN or inf."""
    if is_finite(array := _evaluated(array, plan, key), key):
        return array
    path, _, tensor = key.rpartition(".")
    checkpoint, names = plan.model.checkpoint, plan.tensors[key].names
    if broken := [name for name in names if not is_finite(checkpoint.tensor(name), key)]:
        raise BlockforgeError(
            f"{checkpoint.label_of(broken[0])}: there is NaN or inf in {listed(broken)}"
        )
    raise BlockforgeError(
        f"{checkpoint.label}: {key} has values too large for {plan.layers[path].dtypes[tensor]}; "
        "use bfloat16 or float32"
    )


def _evaluated(array: mx.array, plan: Plan, key: str) -> mx.array:
    try:
        mx.eval(array := mx.contiguous(array))
    except RuntimeError as error:
        raise BlockforgeError(f"cannot read {key} of {plan.model.label}: {error}") from None
    return array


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


def _from_stored(array: mx.array, stored: StoredTensor) -> mx.array:
    if stored.is_row:
        array = array.squeeze(0)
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
    return array[None] if stored.is_row else array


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
