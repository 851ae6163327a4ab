"""Carrying out a plan: from stored tensors to a block's arrays."""

from functools import cache

from blockforge.backend import mx
from blockforge.checkpoint.plan import Plan
from blockforge.errors import BlockforgeError, listed
from blockforge.nn.finite import is_finite
from blockforge.nn.layers import packed
from blockforge.sources.arranging import from_stored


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
        key: [from_stored(fetch(name, plan.float_type(key)), stored) for name in stored.names]
        for key, stored in plan.tensors.items()
    }


def _stored_arrays(plan: Plan, lazily: bool) -> dict[str, mx.array]:
    """Each weight key's array in the stored dtype, with the experts stacked."""
    checkpoint = plan.model.checkpoint

    @cache  # gate and up may be halves of one tensor
    def whole(names: tuple[str, ...], per_expert: bool, dtype: str | None) -> mx.array:
        if not lazily and (stack := checkpoint.stack_if_small(names)) is not None:
            return stack if per_expert else stack[0]
        parts = [checkpoint.tensor(name, dtype) for name in names]
        return mx.stack(parts) if per_expert else parts[0]

    return {
        key: from_stored(whole(stored.names, stored.per_expert, plan.float_type(key)), stored)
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
