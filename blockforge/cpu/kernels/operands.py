"""What a program works on: the caller's matrices, and float32 working copies of tokens."""

from functools import cache
from typing import Any, NamedTuple, Self

from blockforge.cpu.kernels.compiler import WIDTH, compiled
from blockforge.cpu.kernels.many_tokens import LARGEST_TILE
from blockforge.cpu.kernels.vectors import FLOAT32, read, read_integer, write
from blockforge.cpu.kernels.weights import Format


class MatrixView(NamedTuple):
    """A row-major matrix, or the transpose of one."""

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

    def half(self, index: int) -> Self:
        """The first or second half of the rows."""
        rows, format = self.rows // 2, self.format
        skipped = index * rows * self.columns
        groups = format.group_size and skipped // format.group_size * format.scale_bytes
        address = self.address + skipped * format.weight_bits // 8
        scales, biases = self.scales + groups, self.biases + groups
        return self._replace(address=address, rows=rows, scales=scales, biases=biases)


class Linear(NamedTuple):
    """A weight (outputs, inputs) and a bias (outputs, 1), and where their gradients add up."""

    weight: MatrixView
    bias: MatrixView | None = None
    weight_gradient: MatrixView | None = None
    bias_gradient: MatrixView | None = None
    lora: "tuple[Linear, Linear, float] | None" = (
        None  # two layers in a row and a scale, to be added
    )

    def half(self, index: int) -> "Linear":
        bias, weight_gradient, bias_gradient = (part and part.half(index) for part in self[1:4])
        return Linear(self.weight.half(index), bias, weight_gradient, bias_gradient)


class Tokens(NamedTuple):
    """Activations as [panel][feature][lane], with `lanes` tokens side by side in each panel.

    One lane makes plain rows, which are padded to whole vectors. In panels, the features are padded
    to whole tiles and the tokens to whole panels. Padding is computed along with the rest, and
    never reaches a result.
    """

    address: int
    rows: int
    width: int
    lanes: int

    @property
    def padded_width(self) -> int:
        unit = LARGEST_TILE if self.lanes > 1 else WIDTH
        return -(-self.width // unit) * unit

    @property
    def panels(self) -> int:
        return -(-self.rows // self.lanes)

    @property
    def size(self) -> int:
        return self.panels * self.padded_width * self.lanes


READ, WRITE, ADD = range(3)


@cache
def copy_kernel() -> Any:
    """Copies between `Tokens` and some rows of a `MatrixView`, a panel for each task."""

    def copy(job: Any, task: int) -> None:
        direction, address, count, width, lanes = job[0], job[1], job[2], job[3], job[4]
        padded_width, matrix, dtype, row_stride, stride = job[5], job[6], job[7], job[8], job[9]
        row_numbers, first_row = job[10], job[11]
        panel = address + 4 * task * padded_width * lanes
        for start in range(0, width, 128):  # so that this part of the panel stays in the cache
            for lane in range(lanes):
                # Spare lanes repeat the last token: leftover memory could hold slow subnormals.
                token = task * lanes + lane
                row = first_row + min(token, count - 1)
                origin = row_stride * (read_integer(row_numbers + 8 * row) if row_numbers else row)
                if direction == READ:
                    for k in range(start, min(start + 128, width)):
                        value = read(dtype, matrix, origin + k * stride)
                        write(FLOAT32, panel, k * lanes + lane, value)
                elif token < count:
                    for k in range(start, min(start + 128, width)):
                        value = read(FLOAT32, panel, k * lanes + lane)
                        if direction == ADD:
                            value += read(dtype, matrix, origin + k * stride)
                        write(dtype, matrix, origin + k * stride, value)

    return compiled(copy)
