"""Putting a faster or leaner function in place of a plain MLX one, under every transform."""

from collections.abc import Callable, Sequence
from typing import Any

from blockforge.backend import mx
from blockforge.nn.tracing import have_values

Arrays = Sequence[mx.array]
Function = Callable[..., list[mx.array]]


def vjp_of(function: Function, arity: int) -> Function:
    """From the arguments followed by the results' cotangents, to the arguments' cotangents."""
    return lambda *arrays: mx.vjp(function, list(arrays[:arity]), list(arrays[arity:]))[1]


def substitute(
    fast: Function,
    plain: Function,
    arrays: Arrays,
    fast_vjp: Function | None = None,
    needs_values: bool = False,
) -> list[mx.array]:
    """`fast(*arrays)`, which must equal `plain(*arrays)`, with all the derivatives of `plain`.

    Left without a rule, MLX would take the result for a constant and give zeros.
    `needs_values` says that `fast_vjp` can't be traced.
    """

    def vjp(primals: Arrays, cotangents: Arrays, _outputs: Arrays) -> list[mx.array]:
        plain_vjp, arguments = vjp_of(plain, len(primals)), [*primals, *cotangents]
        if fast_vjp is None or (needs_values and not have_values(arguments)):
            return plain_vjp(*arguments)
        return substitute(fast_vjp, plain_vjp, arguments)  # so second derivatives are right too

    def jvp(primals: Arrays, tangents: Sequence[mx.array | None]) -> list[mx.array]:
        moving = {index: tangent for index, tangent in enumerate(tangents) if tangent is not None}

        def of_moving(*values: mx.array) -> list[mx.array]:
            changed = dict(zip(moving, values, strict=True))
            return plain(*(changed.get(index, primal) for index, primal in enumerate(primals)))

        return mx.jvp(of_moving, [primals[index] for index in moving], list(moving.values()))[1]

    function: Any = mx.custom_function(fast)
    function.vjp(vjp)
    function.jvp(jvp)
    results: list[mx.array] = function(*arrays)
    return results
