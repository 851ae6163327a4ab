"""Single steps on the kernels: the activation of a block that goes layer by layer, and a norm."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from blockforge.backend import mx
from blockforge.cpu.kernels import pool
from blockforge.cpu.kernels.compiler import WIDTH
from blockforge.cpu.kernels.elementwise import backward_kernel, elementwise_job, forward_kernel
from blockforge.cpu.kernels.norm import rms_norm_kernel
from blockforge.cpu.kernels.vectors import to_bits
from blockforge.cpu.memory import DTYPES, addresses_of, allocate
from blockforge.plain_mlx.derivatives import with_plain_derivatives


def can_activate(arrays: Sequence[mx.array]) -> bool:
    """The kernels neither broadcast nor promote, and take whole vectors."""
    shape, dtype = arrays[0].shape, arrays[0].dtype
    are_alike = all((one.shape, one.dtype) == (shape, dtype) for one in arrays)
    return are_alike and dtype in DTYPES and arrays[0].size % WIDTH == 0


def activate(step: Any, *arrays: mx.array) -> list[mx.array]:
    return _run(forward_kernel(step, len(arrays), DTYPES[arrays[0].dtype]), arrays, 1)


def activate_differentiably(step: Any, *arrays: mx.array) -> list[mx.array]:
    arity, dtype = len(arrays), arrays[0].dtype

    def in_mlx(*arrays: mx.array) -> list[mx.array]:
        return [step(mx, *arrays)]

    def backward(*arrays: mx.array) -> list[mx.array]:
        inputs = [*arrays[:-1], arrays[-1].astype(dtype)]  # the last is the cotangent
        return _run(backward_kernel(step, arity, DTYPES[dtype]), inputs, arity)

    forward = partial(activate, step)
    return with_plain_derivatives(forward, in_mlx, arrays, range(arity), backward, True)


def rms_norm(x: mx.array, weight: mx.array, eps: float) -> mx.array | None:
    """None if the kernel doesn't take these. MLX can't differentiate the result."""
    fits = weight.ndim == 1 and x.shape[-1:] == weight.shape and x.size and weight.size % WIDTH == 0
    if not fits or x.dtype != weight.dtype or x.dtype not in DTYPES:
        return None
    arrays = [x, weight, result := allocate(x.shape, x.dtype)]
    kernel, rows = rms_norm_kernel(DTYPES[x.dtype]), x.size // weight.size
    pool.run(pool.new_job(kernel, rows, *addresses_of(arrays), weight.size, to_bits(eps)), [])
    return result


def _run(kernel: Any, inputs: Sequence[mx.array], outputs: int) -> list[mx.array]:
    results = [allocate(inputs[0].shape, inputs[0].dtype) for _ in range(outputs)]
    arrays = [*inputs, *results]
    pool.run(elementwise_job(kernel, inputs[0].size, *addresses_of(arrays)), [])
    return results
