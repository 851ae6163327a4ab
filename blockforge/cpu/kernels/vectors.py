"""SIMD vectors of float32 for numba, which has neither them nor 16-bit floats.

Addresses are plain integers. LLVM maps the vectors onto whatever the CPU has.
"""

from collections.abc import Callable
from inspect import signature
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from blockforge.cpu.kernels.compiler import HAS_FLOAT16, WIDTH

FLOAT32, BFLOAT16, FLOAT16 = range(3)

F32, I16, I32 = ir.FloatType(), ir.IntType(16), ir.IntType(32)
FLOATS, INTS = ir.VectorType(F32, WIDTH), ir.VectorType(I32, WIDTH)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR, INT, FLOAT, CONSTANT = _VectorType("Vector"), types.int64, types.float32, object()


def instruction(returns: Any, *takes: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)`, which writes LLVM instructions, callable from a kernel.

    An argument taken as CONSTANT reaches `emit` as a Python value.
    """

    def wrap(emit: Callable[..., Any]) -> Any:
        def typed(_context: Any, *given: Any) -> Any:
            kinds = [g if t is CONSTANT else t for g, t in zip(given, takes, strict=True)]

            def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
                pairs = zip(kinds, values, strict=True)
                return emit(builder, *(getattr(kind, "literal_value", v) for kind, v in pairs))

            return returns(*kinds), generate

        typed.__signature__ = signature(emit)  # type: ignore[attr-defined]
        return intrinsic(prefer_literal=True)(typed)

    return wrap


def call(b: Any, name: str, returns: Any, *values: Any) -> Any:
    kind = ir.FunctionType(returns, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def load_from(b: Any, address: Any, kind: Any) -> Any:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def store_to(b: Any, address: Any, value: Any) -> None:
    b.store(value, b.inttoptr(address, value.type.as_pointer()), align=1)


def _spread(b: Any, values: list[Any]) -> Any:
    """A vector in which each value fills an equal run of lanes."""
    vector = ir.VectorType(values[0].type, len(values))(None)
    for index, value in enumerate(values):
        vector = b.insert_element(vector, value, I32(index))
    return b.shuffle_vector(vector, vector, INTS([i * len(values) // WIDTH for i in range(WIDTH)]))


def _widened(b: Any, address: Any, dtype: int, shaped: Callable[[Any], Any]) -> Any:
    if dtype == BFLOAT16:
        bits = b.zext(load_from(b, address, shaped(I16)), shaped(I32))
        return b.bitcast(b.shl(bits, shaped(I32)(16)), shaped(F32))
    if dtype == FLOAT16 and HAS_FLOAT16:
        return b.fpext(load_from(b, address, shaped(ir.HalfType())), shaped(F32))
    return load_from(b, address, shaped(F32))


def _narrowed(b: Any, value: Any, dtype: int) -> Any:
    if dtype == BFLOAT16:  # round to nearest, ties to even
        bits = b.bitcast(value, I32)
        bits = b.add(bits, b.add(I32(0x7FFF), b.and_(b.lshr(bits, I32(16)), I32(1))))
        is_nan = b.fcmp_unordered("uno", value, value)
        return b.select(is_nan, I16(0x7FC0), b.trunc(b.lshr(bits, I32(16)), I16))
    return b.fptrunc(value, ir.HalfType()) if dtype == FLOAT16 and HAS_FLOAT16 else value


def _for_each_dtype(b: Any, dtype: Any, base: Any, index: Any, emit: Any) -> None:
    # LLVM drops these tests where the dtype is a constant, and hoists them out of loops.
    for known in (FLOAT32, BFLOAT16, FLOAT16):
        with b.if_then(b.icmp_signed("==", dtype, dtype.type(known))):
            emit(known, b.add(base, b.mul(index, index.type(4 if known == FLOAT32 else 2))))


@instruction(FLOAT, INT, INT, INT)
def read(b: Any, dtype: Any, base: Any, index: Any) -> Any:
    """One element of an array of any float dtype."""
    result = cgutils.alloca_once(b, F32)
    _for_each_dtype(
        b, dtype, base, index, lambda d, at: b.store(_widened(b, at, d, lambda t: t), result)
    )
    return b.load(result)


@instruction(types.void, INT, INT, INT, FLOAT)
def write(b: Any, dtype: Any, base: Any, index: Any, value: Any) -> None:
    _for_each_dtype(b, dtype, base, index, lambda d, at: store_to(b, at, _narrowed(b, value, d)))


@instruction(INT, INT)
def read_integer(b: Any, address: Any) -> Any:
    return load_from(b, address, ir.IntType(64))


@instruction(types.void, INT, INT)
def write_integer(b: Any, address: Any, value: Any) -> None:
    store_to(b, address, value)


@instruction(VECTOR, INT)
def load(b: Any, address: Any) -> Any:
    return load_from(b, address, FLOATS)


@instruction(types.void, INT, VECTOR)
def store(b: Any, address: Any, vector: Any) -> None:
    store_to(b, address, vector)


@instruction(VECTOR, FLOAT)
def splat(b: Any, value: Any) -> Any:
    return _spread(b, [value])


@instruction(VECTOR, INT)
def load_splat(b: Any, address: Any) -> Any:
    return _spread(b, [load_from(b, address, F32)])


@instruction(VECTOR, VECTOR, VECTOR, VECTOR)
def multiply_add(b: Any, x: Any, y: Any, z: Any) -> Any:
    return call(b, f"llvm.fmuladd.v{WIDTH}f32", FLOATS, x, y, z)


@instruction(FLOAT, VECTOR)
def total(b: Any, vector: Any) -> Any:
    while (half := vector.type.count // 2) > 0:
        low, high = (ir.VectorType(I32, half)(list(range(i, i + half))) for i in (0, half))
        vector = b.fadd(*(b.shuffle_vector(vector, vector, lanes) for lanes in (low, high)))
    return b.extract_element(vector, I32(0))


@instruction(types.void, INT)
def prefetch(b: Any, address: Any) -> None:
    pointer = b.inttoptr(address, cgutils.voidptr_t)
    call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


@instruction(INT, CONSTANT)
def scratch(b: Any, floats: int) -> Any:
    """The address of this many floats on the thread's stack."""
    memory = cgutils.alloca_once(b, ir.ArrayType(FLOATS, floats // WIDTH))
    return b.ptrtoint(memory, ir.IntType(64))


@instruction(VECTOR, CONSTANT, CONSTANT, INT, FLOAT, FLOAT)
def load_weights(b: Any, dtype: int, bits: int, address: Any, scale: Any, offset: Any) -> Any:
    """WIDTH weights. Up to 8 bits, they are packed from the low bit up: scale * code + offset."""
    if bits > 8:
        return _widened(b, address, dtype, lambda kind: ir.VectorType(kind, WIDTH))
    if bits == 8:
        codes = b.zext(load_from(b, address, ir.VectorType(ir.IntType(8), WIDTH)), INTS)
    else:
        # Eight codes fill `bits` bytes. Each lane shifts its own out of a copy of them.
        word = ir.IntType(32 if bits <= 4 else 64)
        starts = (b.add(address, address.type(i * bits)) for i in range(WIDTH // 8))
        words = _spread(b, [b.zext(load_from(b, at, ir.IntType(8 * bits)), word) for at in starts])
        codes = b.lshr(words, words.type([i % 8 * bits for i in range(WIDTH)]))
        codes = b.and_(b.trunc(codes, INTS), INTS(2**bits - 1))
    operands = b.sitofp(codes, FLOATS), _spread(b, [scale]), _spread(b, [offset])
    return call(b, f"llvm.fmuladd.v{WIDTH}f32", FLOATS, *operands)
