"""From codes to floats, or to MLX's packing. The results are lazy."""

import numpy as np

from blockforge.backend import mx
from blockforge.formats.pieces import in_pieces
from blockforge.formats.quantized.codes import GLOBAL_SCALES, Codes, StoredWeight, ceil_div

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of eight consecutive codes lies
_LARGEST_CODE = {"F8_E4M3": 0x7E, "F8_E5M2": 0x7B}
_LARGEST_NVFP4 = 6 * 448  # the largest code times the largest scale


class Decoder:
    def __init__(self, codes: Codes, weight: StoredWeight) -> None:
        self._codes, self._weight = codes, weight

    def _read(self, role: str) -> mx.array:
        stored = self._weight.checkpoint.tensor(self._codes.parts[role])
        is_transposed = self._codes.is_transposed and role in ("codes", "scale")
        return stored.swapaxes(-1, -2) if is_transposed else stored

    def floats(self, dtype: str) -> mx.array:
        codes, target = self._codes, getattr(mx, dtype)
        if "scale" not in codes.parts:
            self._require_unscaled()
            return _fp8(self._read("codes"), codes.number).astype(target)
        width, words, groups = codes.shape[-1], self._rows_of_codes(), self._groups()
        grids = self._scales(), self._zeros()
        each_row = [self._for_each_row(grid) for grid in grids if grid is not None]
        factors = self._input_factors()
        size = min(codes.block[1], width)
        is_regular = groups is None and width % size == 0
        columns = mx.array(np.arange(width) // size if groups is None else groups)

        def decode(words: mx.array, scales: mx.array, zeros: mx.array | None = None) -> mx.array:
            values = _values(words, codes.number, codes.bits)[:, :width]
            if is_regular:
                values = values.reshape(len(values), -1, size)

            def spread(each: mx.array) -> mx.array:
                return each[..., None] if is_regular else mx.contiguous(each.T)[columns].T

            values = values if zeros is None else values - spread(zeros)
            values = (values * spread(scales)).reshape(-1, width)
            return (values if factors is None else values * factors).astype(target)

        weight = in_pieces(decode, [words, *each_row], width).reshape(codes.shape)
        return weight.swapaxes(-1, -2) if codes.is_transposed else weight

    def packed(self) -> dict[str, mx.array]:
        codes, packing = self._codes, self._codes.packing
        assert packing
        words = self._rows_of_codes()
        words = (words ^ 0x80 if codes.number == "int8" else words).view(mx.uint32)
        weight = words.reshape(*codes.shape[:-1], -1)
        if packing.mode != "affine":
            return {"weight": weight, "scales": self._read("scale").view(mx.uint8)}
        scales, zeros = self._scales(), self._zeros()
        zeros = mx.zeros_like(scales) if zeros is None else zeros
        biases = -(zeros + 128 * (codes.number == "int8")) * scales

        def for_each_group(each: mx.array) -> mx.array:
            each = mx.repeat(self._for_each_row(each), codes.block[1] // packing.group_size, 1)
            return each[:, : codes.shape[-1] // packing.group_size].reshape(*codes.shape[:-1], -1)

        return {
            "weight": weight,
            "scales": for_each_group(scales),
            "biases": for_each_group(biases),
        }

    def fits_packing(self) -> bool:
        """Whether `packed` would hold just what `floats` gives."""
        codes = self._codes
        if self._groups() is not None:
            return False
        if codes.number in ("int8", "unsigned"):
            return True
        # A NaN code would go unnoticed in MLX's packing. Among floats it is found.
        if codes.number == "F8_E4M3" and (self._read("codes").view(mx.uint8) & 0x7F).max() == 0x7F:
            return False
        if "zeros" in codes.parts or (self._times_global_scale(mx.ones((1, 1))) != 1).any():
            return False
        nan = 0xFF if codes.scale_number == "F8_E8M0" else 0x7F  # or a negative E4M3
        return bool(self._read("scale").view(mx.uint8).max() < nan)

    def _rows_of_codes(self) -> mx.array:
        """The codes of each output in a row, with the first in the lowest bits."""
        codes, stored = self._codes, self._read("codes")
        if codes.number != "unsigned":
            return stored.view(mx.uint8).flatten(0, -2)
        words = stored.view(mx.uint32)
        if codes.order == "awq":
            return _from_awq(words)
        return words.T if codes.order == "gptq" else words.flatten(0, -2)

    def _scales(self) -> mx.array:
        """In float32, with the shape of the grid."""
        codes, stored = self._codes, self._read("scale")
        scales = stored.T if codes.order != "rows" else stored
        if codes.scale_number == "F8_E8M0":
            scales = _powers_of_two()[scales.view(mx.uint8)]
        elif codes.scale_number == "F8_E4M3":
            scales = _fp8(scales, "F8_E4M3")
        return self._times_global_scale(scales.astype(mx.float32).reshape(codes.grid))

    def _times_global_scale(self, scales: mx.array) -> mx.array:
        if not (role := next((one for one in GLOBAL_SCALES if one in self._codes.parts), None)):
            return scales
        stored = self._read(role).astype(mx.float32)
        if not (mx.isfinite(stored).all() and stored.all()):  # dividing by inf would hide it
            raise self._weight.error(role, "is zero, NaN or inf")
        stored = stored.reshape(-1, 1, 1) if stored.size > 1 else stored.reshape(())
        if role == "global_divisor":
            return scales / stored
        return scales * (stored / _LARGEST_NVFP4 if role == "global_largest" else stored)

    def _input_factors(self) -> mx.array | None:
        if "input_divisors" in self._codes.parts:
            return 1 / self._read("input_divisors").astype(mx.float32)
        return self._read("input_factors") if "input_factors" in self._codes.parts else None

    def _zeros(self) -> mx.array | None:
        """In float32, with the shape of the grid."""
        codes = self._codes
        middle = 2.0 ** (codes.bits - 1) if codes.number == "unsigned" else 0
        if "zeros" not in codes.parts:
            return mx.full(codes.grid, middle) if middle else None
        stored, rows = self._read("zeros"), codes.shape[-2]
        if codes.number.startswith("F8"):
            return _fp8(stored, codes.number).reshape(codes.grid)
        if stored.dtype == mx.int8:
            return stored.astype(mx.float32).reshape(codes.grid) + middle
        words = stored.view(mx.uint32)
        words = words.swapaxes(-1, -2) if codes.order == "rows" else words
        zeros = _values(words.flatten(0, -2), "unsigned", codes.bits)[:, :rows]
        if codes.order == "awq":
            zeros = mx.stack([zeros[:, place::8] for place in _AWQ_PLACES], -1)
        zeros = zeros.reshape(*words.shape[:-1], rows).swapaxes(-1, -2)
        offset = self._zero_offset(zeros, middle)
        # A zero of 0 is stored as the largest code.
        return mx.where(zeros + offset == 2 * middle, 0, zeros + offset) if offset else zeros

    def _zero_offset(self, zeros: mx.array, middle: float) -> int:
        """Without a config, only symmetric weights show which of GPTQ's formats they are in."""
        if self._codes.zero_offset is not None:
            return self._codes.zero_offset
        for offset in (0, 1):
            if (zeros == middle - offset).all():
                return offset
        raise self._weight.error(
            "qzeros",
            "may or may not be stored less one, as GPTQ's two formats differ in that; "
            "give the folder whose config.json has the `quantization_config`",
        )

    def _groups(self) -> "np.ndarray | None":
        """Each column's group. None if the columns are in the order of their groups."""
        codes = self._codes
        if "groups" not in codes.parts:
            return None
        groups = np.array(self._read("groups"))
        if (groups == -1).all():  # how compressed-tensors marks an order that it never set
            return None
        if not 0 <= groups.min() <= groups.max() < codes.grid[-1]:
            raise self._weight.error("groups", f"names groups outside 0 to {codes.grid[-1] - 1}")
        return None if (groups == np.arange(len(groups)) // codes.block[1]).all() else groups

    def _for_each_row(self, grid: mx.array) -> mx.array:
        """A grid's values for each row of the weight, with the experts one below another."""
        *stack, rows, _ = self._codes.shape
        grid = mx.broadcast_to(grid, (*stack, *grid.shape[-2:]))
        return mx.repeat(grid, min(self._codes.block[0], rows), -2)[..., :rows, :].flatten(0, -2)

    def _require_unscaled(self) -> None:
        """A scale stretches a matrix to the largest code, which a mere cast never reaches."""
        codes = self._codes
        is_matrix = len(codes.shape) > 1 and 0 not in codes.shape
        if is_matrix and (self._read("codes") & 0x7F).max() == _LARGEST_CODE[codes.number]:
            raise self._weight.error(
                "weight", "is FP8 with no scale, but its values are as large as scaled ones are"
            )


def _values(rows: mx.array, number: str, bits: int) -> mx.array:
    """What each code of these rows stands for, in float32. There may be padding at the end."""
    if number == "int8":
        return rows.view(mx.int8).astype(mx.float32)
    if number == "F4":
        return _pairs_of_fp4()[rows].view(mx.float32)
    if number != "unsigned":
        return _fp8(rows, number)
    groups = ceil_div(rows.shape[1], bits)  # 32 codes fill as many words as one has bits
    rows = mx.pad(rows, [(0, 0), (0, groups * bits - rows.shape[1])])
    ones = mx.ones((len(rows), groups))
    return mx.dequantize(rows, ones, mx.zeros_like(ones), 32, bits)


def _fp8(codes: mx.array, number: str) -> mx.array:
    codes = codes.view(mx.uint8)
    if number == "F8_E5M2":  # it is the upper byte of a float16
        return (codes.astype(mx.uint16) << 8).view(mx.float16).astype(mx.float32)
    return mx.from_fp8(codes, mx.float32)


def _pairs_of_fp4() -> mx.array:
    """For each byte, the two float32 that it stands for, as one 64-bit number."""
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
    values, byte = np.concatenate([sizes, -sizes]), np.arange(256)
    return mx.array(np.stack([values[byte & 15], values[byte >> 4]], 1).view(np.uint64)[:, 0])


def _powers_of_two() -> mx.array:
    return mx.array(np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32))


def _from_awq(words: mx.array) -> mx.array:
    """From eight outputs to a word, in AWQ's order, to eight inputs to a word."""
    inputs = len(words)
    words = mx.pad(words, [(0, -inputs % 8), (0, 0)]) if inputs % 8 else words
    places = 4 * mx.array(_AWQ_PLACES, mx.uint32)[:, None]
    shifts = mx.arange(0, 32, 4, mx.uint32)[:, None, None]

    def repack(piece: mx.array) -> mx.array:
        """Its axes become: eight outputs, the input in a word, the output of eight, the word."""
        piece = mx.contiguous(mx.unflatten(piece, 1, (-1, 8)).swapaxes(1, 2))[:, :, None]
        return (((piece >> places) & 15) << shifts).sum(1)

    return in_pieces(repack, [words.T], 8 * inputs).flatten(0, 1)
