"""Giving a faster or leaner function the derivatives of the plain MLX one that it replaces."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from blockforge.backend import mx
from blockforge.plain_mlx.tracing import evaluate_keeping_graph

Arrays = Sequence[mx.array]
Function = Callable[..., list[mx.array]]


def gradients_of(function: Function, arity: int, positions: Sequence[int]) -> Function:
    """From the arguments and then the results' cotangents, to the gradients at `positions`."""

    def gradients(*arrays: mx.array) -> list[mx.array]:
        of_some = _holding_others(function, arrays[:arity], positions)
        return mx.vjp(of_some, [arrays[index] for index in positions], list(arrays[arity:]))[1]

    return gradients


def with_plain_derivatives(
    fast: Function,
    plain: Function,
    arrays: Arrays,
    trained: Sequence[int],
    fast_gradients: Function | None = None,
    needs_values: bool = False,
) -> list[mx.array]:
    """`fast(*arrays)`, which must equal `plain(*arrays)`, with all the derivatives of `plain`.

    Without such rules MLX would take the result for a constant, and give zeros. MLX calls the
    rules later, so the functions must not read anything that may have changed by then.

    `trained` are the positions whose gradients are usually wanted, and `fast_gradients` replaces
    `gradients_of` for them. With `needs_values` it can't run inside `mx.compile` or `mx.vmap`.
    The other arrays are frozen: their gradients are computed only if they are asked for.
    """
    arity, first_results = len(arrays), [fast(*arrays)]
    frozen = [index for index in range(arity) if index not in trained]
    relays = _relays(plain, arrays, frozen, first_results[0]) if frozen else []

    def forward(*inputs: mx.array) -> list[mx.array]:
        return first_results.pop() if first_results else fast(*inputs[:arity])  # again for vmap

    def vjp(inputs: Any, cotangents: Arrays, _outputs: Arrays) -> list[mx.array]:
        primals = _as_sequence(inputs)[:arity]
        arguments, in_mlx = [*primals, *cotangents], gradients_of(plain, arity, trained)
        if fast_gradients is None or (needs_values and not evaluate_keeping_graph(arguments)):
            results = in_mlx(*arguments)
        else:  # with rules of its own, so that second derivatives are right too
            positions = [*trained, *range(arity, len(arguments))]
            results = with_plain_derivatives(fast_gradients, in_mlx, arguments, positions)
        found = dict(zip(trained, results, strict=True))
        found |= {index: _zeros_like(primals[index]) for index in frozen}
        return [*(found[index] for index in range(arity)), *(cotangents if relays else ())]

    def jvp(inputs: Any, tangents: Any) -> list[mx.array]:
        primals, tangents = _as_sequence(inputs)[:arity], _as_sequence(tangents)
        moving = [index for index in range(arity) if tangents[index] is not None]
        of_moving = _holding_others(plain, primals, moving)
        return mx.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])[1]

    return _custom_function(forward, vjp, jvp)(*arrays, *relays)


def _relays(plain: Function, arrays: Arrays, frozen: list[int], results: Arrays) -> list[mx.array]:
    """Dummy arrays that turn the results' cotangents into the gradients of the frozen arrays.

    MLX doesn't tell a rule which gradients it needs, but it skips a rule when it needs none.
    So the frozen arrays get a custom function, and a rule, of their own.
    """
    primals = list(map(copy.copy, arrays))  # the caller may go on with `x += ...`
    zeros = list(map(_zeros_like, results))

    def vjp(_frozen: Any, cotangents: Arrays, _outputs: Arrays) -> list[mx.array]:
        return gradients_of(plain, len(primals), frozen)(*primals, *cotangents)

    function = _custom_function(lambda *_: zeros, vjp, jvp=lambda *_: zeros)
    return function(*(arrays[index] for index in frozen))


def _custom_function(forward: Function, vjp: Function, jvp: Function) -> Function:
    function: Any = mx.custom_function(forward)
    function.vjp(vjp)
    function.jvp(jvp)
    return function  # type: ignore[no-any-return]


def _holding_others(function: Function, arrays: Arrays, positions: Sequence[int]) -> Function:
    """`function` of the arguments at `positions` alone, with the others fixed at `arrays`."""

    def of_some(*values: mx.array) -> list[mx.array]:
        changed = dict(zip(positions, values, strict=True))
        return function(*(changed.get(index, array) for index, array in enumerate(arrays)))

    return of_some


def _zeros_like(array: mx.array) -> mx.array:
    """Unlike `mx.zeros_like`, these take no memory."""
    return mx.broadcast_to(mx.array(0, array.dtype), array.shape)


def _as_sequence(arguments: Any) -> Any:
    """MLX gives the rule of a function with one argument that array, not a tuple."""
    return [arguments] if isinstance(arguments, mx.array) else arguments
