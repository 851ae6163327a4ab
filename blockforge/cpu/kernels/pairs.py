"""The instruction that multiplies pairs of bfloat16 and adds them to float32 sums."""

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types

from blockforge.cpu.kernels.compiler import HAS_BFLOAT16, compiled
from blockforge.cpu.kernels.vectors import (
    BFLOAT16,
    CONSTANT,
    F32,
    I32,
    INT,
    add_product,
    call_llvm,
    instruction,
    lanes_of,
    like,
    load_from,
    moved,
    narrowed,
    store_to,
)

_REGISTER = 16  # lanes that one instruction takes


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM has this type, but llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def add_pair_products(b: Any, sums: Any, x: Any, y: Any) -> Any:
    """Each lane of x and y is two bfloat16. Both products are added to that lane's sum."""
    if not HAS_BFLOAT16:
        whole = like(x, I32)
        x, y = b.bitcast(x, whole), b.bitcast(y, whole)
        for step, by in ((b.and_, 0xFFFF0000), (b.shl, 16)):  # the upper halves, then the lower
            sums = add_product(b, sums, *(b.bitcast(step(v, whole(by)), sums.type) for v in (x, y)))
        return sums
    results = []
    for first in range(0, sums.type.count, _REGISTER):
        old, *factors = (lanes_of(b, v, range(first, first + _REGISTER)) for v in (sums, x, y))
        pairs = (b.bitcast(v, ir.VectorType(_BFloat(), 2 * _REGISTER)) for v in factors)
        results.append(call_llvm(b, "llvm.x86.avx512bf16.dpbf16ps.512", old.type, old, *pairs))
    return b.shuffle_vector(results[0], results[-1], like(sums, I32)(list(range(sums.type.count))))


def paired(b: Any, first: Any, second: Any) -> Any:
    """Two vectors of float32, rounded, as one of pairs."""
    whole = like(first, I32)
    low, high = (b.zext(narrowed(b, vector, BFLOAT16), whole) for vector in (first, second))
    return b.or_(low, b.shl(high, whole(16)))


@instruction(types.void, CONSTANT, INT, INT)
def _pair(b: Any, lanes: int, to: Any, features: Any) -> None:
    vector = ir.VectorType(F32, lanes)
    first, second = (load_from(b, moved(b, features, 4 * lanes * i), vector) for i in (0, 1))
    store_to(b, to, paired(b, first, second))


@cache
def pairing_kernel(lanes: int) -> Any:
    """Rounds a panel of tokens to bfloat16, with each two features in one unit."""

    def pairing(job: Any, panel: int) -> None:
        x, x_width, out, out_width, pairs = job[0], job[1], job[2], job[3], job[4]
        for k in range(pairs):
            to = out + 4 * lanes * (panel * out_width + k)
            _pair(lanes, to, x + 4 * lanes * (panel * x_width + 2 * k))

    return compiled(pairing, lanes)
