"""Carrying out a plan: from stored tensors to a block's arrays."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from blockforge.backend import mx
from blockforge.checkpoint.plan import Plan
from blockforge.errors import BlockforgeError, listed
from blockforge.nn.finite import is_finite
from blockforge.nn.layers import packed
from blockforge.sources.arranging import from_stored
from blockforge.sources.headers import FLOATS
from blockforge.sources.tensors import Encoding


class _Form(NamedTuple):
    """What is wanted of a stored tensor."""

    dtype: str | None  # the float type, if it has one
    part: str | None = None  # for an encoded weight that stays packed: weight, scales or biases
    group_size: int = 0  # of that packing


def read_weights(plan: Plan, lazily: bool = False) -> dict[str, mx.array]:
    """The block's arrays by weight key, evaluated and free of NaN and inf.

    With `lazily` they stay unread, except those to quantize, since that would hide a NaN.
    """
    require_zero_biases(plan)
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
    fetch = _fetcher(plan)
    return {
        key: [from_stored(fetch(name, _form_of(plan, key)), stored) for name in stored.names]
        for key, stored in plan.tensors.items()
    }


def _stored_arrays(plan: Plan, lazily: bool) -> dict[str, mx.array]:
    """Each weight key's array in the stored dtype, with the experts stacked."""
    checkpoint, fetch = plan.model.checkpoint, _fetcher(plan)

    @cache  # gate and up may be halves of one tensor
    def whole(names: tuple[str, ...], per_expert: bool, form: _Form) -> mx.array:
        if not (lazily or form.part) and (stack := checkpoint.stack_if_small(names)) is not None:
            return stack if per_expert else stack[0]
        parts = [fetch(name, form) for name in names]
        return mx.stack(parts) if per_expert else parts[0]

    return {
        key: from_stored(whole(stored.names, stored.per_expert, _form_of(plan, key)), stored)
        for key, stored in plan.tensors.items()
    }


def _form_of(plan: Plan, key: str) -> _Form:
    path, _, name = key.rpartition(".")
    layer = plan.layers[path]
    dtype = layer.dtypes[name] if layer.dtypes[name] in FLOATS else None
    return (
        _Form(dtype, name, layer.kept.group_size) if layer.kept and name != "bias" else _Form(dtype)
    )


def _fetcher(plan: Plan) -> Callable[[str, _Form], mx.array]:
    """Gives a stored tensor, or one of its packed parts. Each is asked for once."""
    checkpoint = plan.model.checkpoint
    tensor = cache(checkpoint.tensor)

    @cache
    def parts_of(name: str, group_size: int) -> dict[str, mx.array]:
        encoding = checkpoint.encoding_of(name)
        assert encoding
        return kept_codes(encoding, group_size)

    def fetch(name: str, form: _Form) -> mx.array:
        return parts_of(name, form.group_size)[form.part] if form.part else tensor(name, form.dtype)

    return fetch


def kept_codes(encoding: Encoding, group_size: int) -> dict[str, mx.array]:
    """MLX's weight, scales and any biases, in groups of a size that the encoding allows."""
    assert encoding.packing
    parts = encoding.packed()
    if (times := encoding.packing.group_size // group_size) > 1:
        parts |= {n: mx.repeat(parts[n], times, -1) for n in ("scales", "biases")}
    return parts


def require_zero_biases(plan: Plan) -> None:
    """Check the stored biases that the block passes over."""
    checkpoint = plan.model.checkpoint
    if used := [name for name in plan.zero_biases if checkpoint.tensor(name).any()]:
        raise BlockforgeError(
            f"{checkpoint.label}: the block has no place for {listed(used)}, which is not zero; "
            "if the model has a bias there, set it to true, or set `out_bias`"
        )


def checked(array: mx.array, plan: Plan, key: str) -> mx.array:
    """An array of the plan, evaluated. Raises if it holds NaN or inf."""
    if is_finite(array := _evaluated(array, plan, key), key):
        return array
    path, _, tensor = key.rpartition(".")
    checkpoint, names = plan.model.checkpoint, plan.tensors[key].names
    if broken := [name for name in names if not is_finite(checkpoint.tensor(name, "float32"), key)]:
        encoding = checkpoint.encoding_of(broken[0])
        origin = (
            f", decoded from {listed(encoding.sources)}" if encoding and encoding.sources else ""
        )
        raise BlockforgeError(
            f"{checkpoint.label_of(broken[0])}: there is NaN or inf in {listed(broken)}{origin}"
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
