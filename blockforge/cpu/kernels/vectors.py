"""SIMD vectors and 16-bit floats for numba, which has neither.

A function whose first argument is `b` writes LLVM instructions with that builder, and `instruction`
makes one callable from a kernel. Addresses are plain integers. LLVM maps the vectors onto whatever
the CPU has.
"""

from collections.abc import Callable, Iterable, Sequence
from inspect import signature
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from blockforge.cpu.kernels.compiler import HAS_FLOAT16, WIDTH

FLOAT32, BFLOAT16, FLOAT16 = range(3)

F32, I8, I16, I32 = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32)
FLOATS, INTS = ir.VectorType(F32, WIDTH), ir.VectorType(I32, WIDTH)

INT, FLOAT, CONSTANT = types.int64, types.float32, object()


def instruction(returns: Any, *takes: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)`, which writes LLVM instructions, callable from a kernel.

    An argument taken as CONSTANT reaches `emit` as a Python value, and a tuple as a list.
    """

    def wrap(emit: Callable[..., Any]) -> Any:
        def typed(_context: Any, *given: Any) -> Any:
            kinds = [g if t is CONSTANT else t for g, t in zip(given, takes, strict=True)]

            def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
                def argument(kind: Any, value: Any) -> Any:
                    if isinstance(kind, types.UniTuple):
                        return cgutils.unpack_tuple(builder, value)
                    return getattr(kind, "literal_value", value)

                return emit(builder, *map(argument, kinds, values))

            return returns(*kinds), generate

        typed.__signature__ = signature(emit)  # type: ignore[attr-defined]
        return intrinsic(prefer_literal=True)(typed)

    return wrap


def call_llvm(b: Any, name: str, returns: Any, *values: Any) -> Any:
    kind = ir.FunctionType(returns, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def load_from(b: Any, address: Any, kind: Any) -> Any:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def store_to(b: Any, address: Any, value: Any) -> None:
    b.store(value, b.inttoptr(address, value.type.as_pointer()), align=1)


def moved(b: Any, address: Any, count: int) -> Any:
    return b.add(address, address.type(count))


def smaller(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.icmp_signed("<", x, y), x, y)


def larger(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.icmp_signed("<", x, y), y, x)


def loop(
    b: Any, count: Any, body: Callable[[Any, list[Any]], list[Any]], start: list[Any]
) -> list[Any]:
    """The values that `body(index, values)` leaves, after it has run `count` times."""
    cells = [cgutils.alloca_once_value(b, value) for value in start]  # LLVM makes them registers
    with cgutils.for_range(b, count) as each:
        for cell, value in zip(cells, body(each.index, list(map(b.load, cells))), strict=True):
            b.store(value, cell)
    return list(map(b.load, cells))


def like(value: Any, element: Any) -> Any:
    """The type with as many lanes as a value has, and these elements."""
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def lanes_of(b: Any, vector: Any, chosen: Iterable[int]) -> Any:
    chosen = list(chosen)
    return b.shuffle_vector(vector, vector, ir.VectorType(I32, len(chosen))(chosen))


def spread(b: Any, vector: Any, lanes: int = WIDTH) -> Any:
    """A longer vector, in which each element fills an equal run of lanes."""
    return lanes_of(b, vector, (lane * vector.type.count // lanes for lane in range(lanes)))


def halves_of(b: Any, vector: Any) -> list[Any]:
    half = vector.type.count // 2
    return [lanes_of(b, vector, range(first, first + half)) for first in (0, half)]


def fenced(b: Any, vector: Any) -> Any:
    """The same bits, hidden from LLVM, which would merge two shuffles into many scalar moves."""
    count = vector.type.count * vector.type.element.width // 32
    floats = b.bitcast(vector, ir.VectorType(F32, count))
    fence = f"llvm.arithmetic.fence.v{count}f32"
    return b.bitcast(call_llvm(b, fence, floats.type, floats), vector.type)


def look_up(b: Any, table: Sequence[int], indices: Any) -> Any:
    """Bytes from a table of 16. LLVM knows this pattern, and makes it one instruction."""
    entries, found = ir.VectorType(I8, 16)(list(table)), indices.type(None)
    indices = b.and_(indices, indices.type(15))
    for lane in map(I32, range(indices.type.count)):
        entry = b.extract_element(entries, b.extract_element(indices, lane))
        found = b.insert_element(found, entry, lane)
    return fenced(b, found)


def add_product(b: Any, sums: Any, x: Any, y: Any) -> Any:
    """`sums + x * y`, in one step where the CPU can. None stands for no sums yet."""
    if sums is None:
        return b.fmul(x, y)
    return call_llvm(b, f"llvm.fmuladd.v{x.type.count}f32", x.type, x, y, sums)


def total(b: Any, vector: Any) -> Any:
    while vector.type.count > 1:
        vector = b.fadd(*halves_of(b, vector))
    return b.extract_element(vector, I32(0))


def prefetch(b: Any, address: Any, to_write: bool = False) -> None:
    pointer = b.inttoptr(address, cgutils.voidptr_t)
    call_llvm(b, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(int(to_write)), I32(2), I32(1))


def size_of(dtype: int) -> int:
    return 4 if dtype == FLOAT32 else 2


def stored_type(dtype: int) -> Any:
    return I16 if dtype == BFLOAT16 else ir.HalfType() if dtype == FLOAT16 and HAS_FLOAT16 else F32


def widened(b: Any, stored: Any, dtype: int) -> Any:
    """One value or a vector, as float32."""
    if dtype == BFLOAT16:
        whole = like(stored, I32)
        return b.bitcast(b.shl(b.zext(stored, whole), whole(16)), like(stored, F32))
    return b.fpext(stored, like(stored, F32))


def load_floats(b: Any, address: Any, dtype: int, count: int = WIDTH) -> Any:
    """A vector of float32, from memory of any float dtype."""
    return widened(b, load_from(b, address, ir.VectorType(stored_type(dtype), count)), dtype)


def narrowed(b: Any, value: Any, dtype: int) -> Any:
    if dtype != BFLOAT16:
        return b.fptrunc(value, like(value, stored_type(dtype)))
    whole = like(value, I32)
    bits = b.bitcast(value, whole)  # rounded to nearest, with ties to even
    bits = b.add(bits, b.add(whole(0x7FFF), b.and_(b.lshr(bits, whole(16)), whole(1))))
    bits = b.select(b.fcmp_unordered("uno", value, value), whole(0x7FC0), b.lshr(bits, whole(16)))
    return b.trunc(bits, like(value, I16))


def _for_each_dtype(b: Any, dtype: Any, base: Any, index: Any, emit: Any) -> None:
    # LLVM drops these tests where the dtype is a constant, and hoists them out of loops.
    for known in (FLOAT32, BFLOAT16, FLOAT16):
        with b.if_then(b.icmp_signed("==", dtype, dtype.type(known))):
            emit(known, b.add(base, b.mul(index, index.type(size_of(known)))))


@instruction(FLOAT, INT, INT, INT)
def read(b: Any, dtype: Any, base: Any, index: Any) -> Any:
    """One element of an array of any float dtype."""
    result = cgutils.alloca_once(b, F32)

    def emit(known: int, address: Any) -> None:
        b.store(widened(b, load_from(b, address, stored_type(known)), known), result)

    _for_each_dtype(b, dtype, base, index, emit)
    return b.load(result)


@instruction(types.void, INT, INT, INT, FLOAT)
def write(b: Any, dtype: Any, base: Any, index: Any, value: Any) -> None:
    _for_each_dtype(b, dtype, base, index, lambda d, at: store_to(b, at, narrowed(b, value, d)))


def to_bits(value: float) -> int:
    """A float32 as a job's argument."""
    return int(np.float32(value).view(np.uint32))


@instruction(FLOAT, INT)
def from_bits(b: Any, bits: Any) -> Any:
    return b.bitcast(b.trunc(bits, I32), F32)


@instruction(INT, INT)
def read_integer(b: Any, address: Any) -> Any:
    return load_from(b, address, ir.IntType(64))


@instruction(types.void, INT, INT)
def write_integer(b: Any, address: Any, value: Any) -> None:
    store_to(b, address, value)


@instruction(INT, CONSTANT)
def scratch(b: Any, floats: int) -> Any:
    """The address of this many floats on the thread's stack."""
    memory = cgutils.alloca_once(b, ir.ArrayType(FLOATS, floats // WIDTH))
    return b.ptrtoint(memory, ir.IntType(64))
