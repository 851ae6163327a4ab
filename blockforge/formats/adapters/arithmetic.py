"""Adding LoRAs to a weight, in float32 and a few rows at a time.

The products are NumPy's, because MLX's take fifteen times as long on Linux's CPUs.
"""

from bisect import bisect_left
from collections.abc import Iterator
from math import prod

import numpy as np
from numpy.typing import NDArray

from blockforge.backend import mx
from blockforge.errors import BlockforgeError, listed
from blockforge.formats.adapters.fitting import BaseWeight, LoraFit, packing_names
from blockforge.formats.adapters.lora import TWO_ADAPTERS, Lora
from blockforge.formats.pieces import join_rows, row_pieces
from blockforge.sources.tensors import Tensors
from blockforge.spec import Packing

Floats = NDArray[np.float32]


class Factors:
    """A LoRA's values, with a first axis for its matrices: A is (n, rank, in), B (n, out, rank)."""

    def __init__(self, lora: Lora, experts: int = 0, is_flipped: bool = False) -> None:
        values = {part: _read_part(lora, part) for part in lora.names}
        a, b = values["A"], values["B"]
        if not experts:
            a, b = (a.T[None], b.T[None]) if lora.is_mlx else (a[None], b[None])
        elif not lora.is_mlx:  # in PEFT's A the experts follow one another, and in B they alternate
            a, b = a.reshape(experts, -1, a.shape[1]), b.reshape(len(b), -1, experts)
            b = b.transpose(2, 0, 1)
        if lora.settings:
            self.scale = lora.settings.scaling(lora.path).scale
        else:
            self.scale = values["alpha"].item() / a.shape[1] if "alpha" in values else 1.0
        self.a, self.b = (b.swapaxes(1, 2), a.swapaxes(1, 2)) if is_flipped else (a, b)
        self.bias, self.magnitude = values.get("bias"), values.get("magnitude")


def _read_part(lora: Lora, part: str) -> Floats:
    values = _floats(lora.source.tensor(lora.names[part], "float32"))
    if not np.isfinite(values).all():
        raise lora.error("has NaN or inf", part)
    if twin := lora.twin:
        same = _read_part(twin, part) if part in twin.names else np.empty(0)
        if same.shape != values.shape or not np.allclose(values, same, rtol=2**-7, atol=1e-7):
            raise lora.error(f"differs from the one in {twin.source.label}; {TWO_ADAPTERS}", part)
    return values


def merged_bias(base: Tensors, name: str, lora: Lora, dtype: str) -> mx.array:
    factors = Factors(lora)
    assert factors.bias is not None
    bias = _floats(base.tensor(name, "float32")) + np.float32(factors.scale) * factors.bias
    return mx.array(bias).astype(getattr(mx, dtype))


def merged_weight(
    base: Tensors, weight: BaseWeight, updates: list[tuple[LoraFit, Factors]], dtype: str
) -> mx.array:
    """Rounded once, to `dtype`."""

    def merged_pieces() -> Iterator[mx.array]:
        for number, rows, piece in _base_pieces(base, weight, updates):
            for fit, factors in updates:
                if number in fit.pairs:
                    _add(piece, rows, weight, fit, factors, fit.pairs[number])
            yield mx.array(piece)

    with np.errstate(all="ignore"):  # loading reports NaN and inf by the tensor's name
        array = join_rows(merged_pieces(), prod(weight.stack) * weight.rows, dtype)
    array = array.reshape(*weight.stack, weight.rows, weight.columns)
    return array.swapaxes(-1, -2) if weight.is_shown_transposed else array


def _add(
    piece: Floats, rows: range, weight: BaseWeight, fit: LoraFit, factors: Factors, n: int
) -> None:
    """Update some rows of a stored matrix in place, with the LoRA's matrix number `n`."""
    a, b = factors.a[n], factors.b[n, fit.lora_outputs]
    if weight.is_transposed:
        outputs, a, own = piece.T[fit.outputs], a[:, rows.start : rows.stop], slice(None)
    else:
        changed = range(weight.rows)[fit.outputs]
        own = slice(bisect_left(changed, rows.start), bisect_left(changed, rows.stop))
        if not (here := changed[own]):
            return
        outputs = piece[here[0] - rows.start : here[-1] + 1 - rows.start : here.step]
    outputs += (np.float32(factors.scale) * b[own]) @ a
    if factors.magnitude is not None:
        lengths = np.linalg.norm(outputs, axis=1)
        outputs *= (factors.magnitude[fit.lora_outputs][own] / lengths)[:, None]


def _base_pieces(
    base: Tensors, weight: BaseWeight, updates: list[tuple[LoraFit, Factors]]
) -> Iterator[tuple[int, range, Floats]]:
    """The base's values: each matrix's number, some of its rows, and a copy of those."""
    names = [weight.name, *(packing_names(weight.name) if weight.packing else ())]
    parts = [base.tensor(name, "float32") for name in names if name in base.names]
    if weight.is_shown_transposed:
        parts[0] = parts[0].view(mx.uint32).flatten(-2)
    try:
        mx.eval(parts := [part if weight.stack else part[None] for part in parts])
    except RuntimeError as error:
        raise BlockforgeError(f"cannot read {listed(names[:1])} of {base.label}: {error}") from None
    # DoRA needs all of an output's weights at once, which here are a column.
    is_whole = weight.is_transposed and any(one.magnitude is not None for _, one in updates)
    for number in range(len(parts[0])):
        for rows in [range(weight.rows)] if is_whole else row_pieces(weight.rows, weight.columns):
            some = [part[number, rows.start : rows.stop] for part in parts]
            piece = _unpacked(some, weight.packing) if weight.packing else some[0]
            yield number, rows, _floats(piece)


def _unpacked(parts: list[mx.array], packing: Packing) -> mx.array:
    if packing.mode != "affine":
        return mx.dequantize(parts[0], parts[1], None, *packing, dtype=mx.float32)
    return mx.dequantize(
        parts[0], parts[1].astype(mx.float32), parts[2].astype(mx.float32), *packing
    )


def _floats(array: mx.array) -> Floats:
    return np.array(array.astype(mx.float32))
