"""The kernels' operands: matrices in the caller's memory, and float32 working copies of tokens."""

import ctypes
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from blockforge.kernels import pool
from blockforge.kernels.compiler import WIDTH, compiled
from blockforge.kernels.matmul import TILE, Format
from blockforge.kernels.vectors import FLOAT32, read, read_integer, write


def address_of(buffer: Any) -> int:
    """Where a writable, row-contiguous buffer starts."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class Matrix(NamedTuple):
    """A row-major matrix, or the transpose of one. Whoever makes it keeps its memory alive."""

    address: int
    rows: int
    columns: int
    format: Format
    scales: int = 0
    biases: int = 0
    transposed: bool = False
    row_numbers: int = 0  # the address of an int64 for each row, to gather or scatter by

    @property
    def T(self) -> Self:
        return self._replace(rows=self.columns, columns=self.rows, transposed=not self.transposed)

    def row_range(self, start: int, count: int) -> "Matrix":
        if self.row_numbers:
            return self._replace(rows=count, row_numbers=self.row_numbers + 8 * start)
        format, skipped = self.format, start * self.columns
        address = self.address + skipped * format.weight_bits // 8
        groups = (
            format.bits and skipped // format.group_size * Format(format.dtype).weight_bits // 8
        )
        return Matrix(
            address, count, self.columns, format, self.scales + groups, self.biases + groups
        )


class Tokens:
    """Activations as [panel][feature][lane], with `lanes` tokens side by side in each panel.

    One lane makes plain rows. The features are padded to whole tiles, and the tokens to whole
    panels. Padding is computed along with the rest, and never reaches a result.
    """

    __slots__ = ("address", "count", "lanes", "memory", "padded_width", "size", "width")

    def __init__(self, count: int, width: int, lanes: int) -> None:
        self.count, self.width, self.lanes = count, width, lanes
        self.padded_width = -(-width // TILE) * TILE
        self.size = -(-count // lanes) * lanes * self.padded_width
        self.memory = np.empty(self.size + 16 + WIDTH, np.float32)
        self.address = -(-address_of(self.memory) // 64) * 64  # on a cache line

    def like(self, width: int) -> "Tokens":
        return Tokens(self.count, width, self.lanes)

    def features(self) -> Any:
        """A NumPy view: (panels, features, lanes)."""
        start = (self.address - address_of(self.memory)) // 4
        panels = self.memory[start : start + self.size].reshape(-1, self.padded_width, self.lanes)
        return panels[:, : self.width]


_READ, _WRITE, _ADD = range(3)


def read_tokens(matrix: Matrix, lanes: int, first: int, count: int) -> Tokens:
    """Some rows of a float matrix."""
    tokens = Tokens(count, matrix.columns, lanes)
    _copy(_READ, tokens, matrix, first)
    return tokens


def write_tokens(tokens: Tokens, matrix: Matrix, first: int, add: bool = False) -> None:
    _copy(_ADD if add else _WRITE, tokens, matrix, first)


def _copy(direction: int, tokens: Tokens, matrix: Matrix, first: int) -> None:
    strides = (1, matrix.rows) if matrix.transposed else (matrix.columns, 1)
    pool.run(
        _copy_kernel(),
        -(-tokens.count // tokens.lanes),
        *(direction, tokens.address, tokens.count, tokens.width, tokens.padded_width, tokens.lanes),
        *(matrix.address, matrix.format.dtype, *strides, matrix.row_numbers, first),
    )


@cache
def _copy_kernel() -> Any:
    def copy(job: Any, task: int) -> None:
        direction, count, width, lanes = job[0], job[2], job[3], job[5]
        matrix, dtype, row_stride, stride, row_numbers = job[6], job[7], job[8], job[9], job[10]
        panel = job[1] + 4 * task * job[4] * lanes
        for start in range(0, width, 128):  # so that this part of the panel stays in the cache
            for lane in range(lanes):
                # Spare lanes repeat the last token: leftover memory could hold slow subnormals.
                token = task * lanes + lane
                row = job[11] + min(token, count - 1)
                origin = row_stride * (read_integer(row_numbers + 8 * row) if row_numbers else row)
                if direction == _READ:
                    for k in range(start, min(start + 128, width)):
                        value = read(dtype, matrix, origin + k * stride)
                        write(FLOAT32, panel, k * lanes + lane, value)
                elif token < count:
                    for k in range(start, min(start + 128, width)):
                        value = read(FLOAT32, panel, k * lanes + lane)
                        if direction == _ADD:
                            value += read(dtype, matrix, origin + k * stride)
                        write(dtype, matrix, origin + k * stride, value)

    return compiled(copy)
