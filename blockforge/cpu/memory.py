"""Lending the memory of MLX's arrays to the kernels, to read and to write."""

import ctypes
from math import prod
from typing import Any

import numpy as np

from blockforge.backend import mx
from blockforge.cpu.kernels.compiler import HAS_FLOAT16
from blockforge.cpu.kernels.program import address_of
from blockforge.cpu.kernels.vectors import BFLOAT16, FLOAT16, FLOAT32
from blockforge.plain_mlx.assumptions import assumption
from blockforge.plain_mlx.tracing import evaluate_keeping_graph, in_transform

# The dtypes that the kernels read on this CPU, and their numbers there.
DTYPES = {mx.float32: FLOAT32, mx.bfloat16: BFLOAT16} | (
    {mx.float16: FLOAT16} if HAS_FLOAT16 else {}
)


def addresses_of(arrays: list[mx.array]) -> list[int]:
    """Evaluates them. One that is not row-contiguous is replaced, in the list, by a copy."""
    mx.eval(arrays)
    try:
        return list(map(address_of, arrays))
    except (BufferError, TypeError):
        arrays[:] = map(_contiguous, arrays)
        evaluate_keeping_graph(arrays)  # a plain evaluation could cut x from its gradient
        return list(map(address_of, arrays))


def _contiguous(array: Any) -> Any:
    return array if memoryview(array).c_contiguous else mx.contiguous(array)


def allocate(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """Zeros for the kernels to write over."""
    # For a small array, NumPy is quicker than a round trip to MLX's worker thread. In a transform,
    # MLX remembers that an array came from `mx.zeros`, and `mx.compile` would zero it again.
    if prod(shape) <= 2**15 or in_transform():
        return _zeros_from_numpy(shape, dtype)
    return _zeros_from_mlx(shape, dtype)


def _zeros_from_numpy(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    # Given the NumPy array itself, MLX can swallow a Ctrl-C.
    return mx.array(np.zeros(shape, np.uint8).data, dtype)  # type: ignore[arg-type]


def _zeros_from_mlx(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    zeros = mx.zeros(shape, dtype)
    mx.eval(zeros)  # alone: evaluating it with x would cut x from another thread's gradient
    return zeros


@assumption("blocks run in plain MLX, which is far slower")
def arrays_can_be_written() -> bool:
    """Whether what is written at a fresh array's address becomes its value, and no other's."""
    values = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    for zeros in (_zeros_from_numpy, _zeros_from_mlx):
        written, other = zeros(values.shape, mx.float32), zeros(values.shape, mx.float32)
        ctypes.memmove(address_of(written), values.tobytes(), values.nbytes)
        if (written - other).tolist() != values.tolist():
            return False
    return True
