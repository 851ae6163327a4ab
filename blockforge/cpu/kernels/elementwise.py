"""Compiling an elementwise function, or its gradient, into one kernel."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

from numba import types

from blockforge.cpu.kernels import expressions, pool
from blockforge.cpu.kernels.compiler import WIDTH, WORDS, compiled
from blockforge.cpu.kernels.expressions import Expression, gradient
from blockforge.cpu.kernels.vectors import (
    CONSTANT,
    FLOAT32,
    FLOATS,
    INT,
    INTS,
    call_llvm,
    from_bits,
    instruction,
    load_floats,
    narrowed,
    read,
    size_of,
    store_to,
    write,
)

_TASK_FLOATS = 4096

_EMITTERS: dict[str, Callable[..., Any]] = {
    "fadd": lambda b, x, y: b.fadd(x, y, flags=["contract"]),
    "fmul": lambda b, x, y: b.fmul(x, y, flags=["contract"]),
    "fdiv": lambda b, x, y: b.fdiv(x, y),
    "maximum": lambda b, x, y: call_llvm(b, f"llvm.maximum.v{WIDTH}f32", FLOATS, x, y),
    "minimum": lambda b, x, y: call_llvm(b, f"llvm.minimum.v{WIDTH}f32", FLOATS, x, y),
    "if_less": lambda b, x, y, yes, no: b.select(b.fcmp_ordered("<", x, y), yes, no),
    "as_exponent": lambda b, x: b.bitcast(b.shl(b.bitcast(x, INTS), INTS(23)), FLOATS),
}


def elementwise_job(kernel: Any, size: int, *arguments: int) -> bytes:
    """For `size` floats, in arrays that have room for whole vectors."""
    return pool.new_job(kernel, -(-size // _TASK_FLOATS), size, *arguments)


@cache
def forward_kernel(function: Callable[..., Any], arity: int, dtype: int) -> Any:
    """Its arguments: the number of floats, the address of each input, and that of the result."""
    inputs = [Expression("input", index) for index in range(arity)]
    return _kernel(arity, [function(expressions, *inputs)], dtype)


@cache
def backward_kernel(function: Callable[..., Any], arity: int, dtype: int) -> Any:
    """As above, from the inputs and the result's cotangent to each input's cotangent."""
    *inputs, cotangent = (Expression("input", index) for index in range(arity + 1))
    output = function(expressions, *inputs)
    return _kernel(arity + 1, [gradient(output, cotangent, x) or 0 for x in inputs], dtype)


@cache
def scaled_sum_kernel() -> Any:
    """`out = first + scale * second`, where `first` may be absent. The scale is given as its bits.

    Unlike a traced function, it needn't be compiled again for each scale.
    """

    def scaled_sum(job: Any, task: int) -> None:
        first, second, out, scale = job[1], job[2], job[3], from_bits(job[4])
        for index in range(task * _TASK_FLOATS, min((task + 1) * _TASK_FLOATS, job[0])):
            value = scale * read(FLOAT32, second, index)
            write(FLOAT32, out, index, value + read(FLOAT32, first, index) if first else value)

    return compiled(scaled_sum)


def _program(arity: int, outputs: list[Any]) -> str:
    """The graph as text, which numba can cache. Steps name their operands by position."""
    steps: dict[tuple[Any, ...], int] = {}
    seen: dict[Expression, int] = {}

    def position(node: Any) -> int:
        if not isinstance(node, Expression):
            return steps.setdefault(("constant", float(node)), len(steps))
        if node not in seen:
            operands = (
                node.operands if node.instruction == "input" else map(position, node.operands)
            )
            seen[node] = steps.setdefault((node.instruction, *operands), len(steps))
        return seen[node]

    stores = [("output", arity + index, position(node)) for index, node in enumerate(outputs)]
    return json.dumps([*steps, *stores])


@instruction(types.void, CONSTANT, CONSTANT, WORDS, INT)
def _apply(b: Any, program: str, dtype: int, addresses: Any, offset: Any) -> None:
    def address(index: int) -> Any:
        return b.add(b.load(b.gep(addresses, [offset.type(1 + index)])), offset)

    values: list[Any] = []
    for name, *operands in json.loads(program):
        if name == "input":
            values.append(load_floats(b, address(operands[0]), dtype))
        elif name == "constant":
            values.append(FLOATS(operands[0]))
        elif name == "output":
            store_to(b, address(operands[0]), narrowed(b, values[operands[1]], dtype))
        else:
            values.append(_EMITTERS[name](b, *(values[index] for index in operands)))


def _kernel(arity: int, outputs: list[Any], dtype: int) -> Any:
    program, size = _program(arity, outputs), size_of(dtype)

    def elementwise(job: Any, task: int) -> None:
        start = task * _TASK_FLOATS
        for index in range(start, min(start + _TASK_FLOATS, job[0]), WIDTH):
            _apply(program, dtype, job, size * index)

    return compiled(elementwise, (program, dtype))
