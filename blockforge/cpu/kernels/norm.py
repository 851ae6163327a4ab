"""An RMS norm with a weight, on rows of whole vectors."""

from functools import cache
from math import sqrt
from typing import Any

from numba import float32

from blockforge.cpu.kernels.compiler import WIDTH, compiled
from blockforge.cpu.kernels.vectors import (
    CONSTANT,
    FLOAT,
    FLOATS,
    INT,
    add_product,
    from_bits,
    instruction,
    load_floats,
    loop,
    read,
    size_of,
    total,
    write,
)


@instruction(FLOAT, CONSTANT, INT, INT)
def _sum_of_squares(b: Any, dtype: int, address: Any, vectors: Any) -> Any:
    def add_vector(index: Any, sums: list[Any]) -> list[Any]:
        x = load_floats(b, b.add(address, b.mul(index, index.type(WIDTH * size_of(dtype)))), dtype)
        return [add_product(b, sums[0], x, x)]

    return total(b, loop(b, vectors, add_vector, [FLOATS(0.0)])[0])


@cache
def rms_norm_kernel(dtype: int) -> Any:
    """A task for each row. As in MLX, the normed values are rounded before the weight applies."""
    size = size_of(dtype)

    def rms_norm(job: Any, row: int) -> None:
        weight, width, eps = job[1], job[3], job[4]
        x, out = job[0] + size * row * width, job[2] + size * row * width
        mean = _sum_of_squares(dtype, x, width // WIDTH) / width
        factor = float32(1 / sqrt(mean + from_bits(eps)))
        for k in range(width):
            write(dtype, out, k, read(dtype, x, k) * factor)
        for k in range(width):
            write(dtype, out, k, read(dtype, out, k) * read(dtype, weight, k))

    return compiled(rms_norm, dtype)
