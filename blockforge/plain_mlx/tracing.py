"""Finding out whether MLX is recording a transform, and evaluating arrays safely when it is.

A transform is `grad`, `jvp`, `vmap` or `compile`. MLX calls the arrays that one follows tracers.
Those of `vmap` and `compile` are placeholders, which have a shape and no values.
"""

from collections.abc import Callable
from functools import cache
from threading import current_thread, main_thread
from typing import Any

from blockforge.backend import mx
from blockforge.plain_mlx.assumptions import assumption


def in_transform() -> bool:
    """Whether a transform may be recording. If in doubt, True."""
    return _probe()()


@cache
def _probe() -> Callable[[], bool]:
    # MLX has no such query. But a tracer that we keep from a finished transform acts as a tracer
    # again whenever another transform runs. There is a quick test for that, and a sure one.
    leaked: list[mx.array] = []
    runs = 0

    def leak(x: mx.array) -> mx.array:
        leaked.append(-x)
        return x

    @mx.compile
    def count(x: mx.array) -> mx.array:
        nonlocal runs
        runs += 1
        return x

    def is_not_cached() -> bool:
        """The quick test. It is also true on the first call, or if MLX can't compile."""
        before = runs
        count(leaked[0])  # a compiled function runs its Python each time it is given a tracer
        return runs != before

    def is_refused() -> bool:
        """The sure test: `async_eval` has one error for a tracer, and another for no value."""
        try:
            mx.async_eval(leaked[0])
        except (ValueError, RuntimeError) as error:
            return "without a primitive" not in str(error)
        return True

    def probe() -> bool:
        # A worker thread that has called a compiled function may abort the process at its exit.
        return (current_thread() is not main_thread() or is_not_cached()) and is_refused()

    def check(x: mx.array) -> mx.array:
        noticed.extend([probe(), probe()])
        return x

    noticed: list[bool] = []
    mx.vmap(leak)(mx.array([0.0]))
    mx.grad(check)(mx.array(0.0))  # make sure that the probe works with this MLX
    return probe if all(noticed) else lambda: True


def in_shapeless_trace() -> bool:
    """Whether `mx.compile(shapeless=True)` is recording. It refuses slices and custom functions."""
    # MLX has no such query. But in such a trace, a broadcast array depends on the array that gave
    # it its shape, so a constant that is broadcast against a placeholder can't be evaluated.
    refused = False

    def check(placeholder: mx.array) -> mx.array:
        nonlocal refused
        try:
            mx.eval(mx.broadcast_arrays(mx.array(0.0), placeholder)[0])
        except (ValueError, RuntimeError):
            refused = True
        return placeholder

    mx.vmap(check)(mx.array([[0.0]]))
    return refused


def evaluate_keeping_graph(arrays: Any) -> bool:
    """Evaluate a tree of arrays during a transform, without harm to their gradients.

    False if that can't be done, as for the placeholders of `mx.compile` and `mx.vmap`.
    """
    return evaluation_keeps_graphs() and _evaluate_in_vjp_rule(arrays)


@assumption("gradients run in plain MLX, which is far slower")
def evaluation_keeps_graphs() -> bool:
    evaluated = []

    def with_placeholder(x: mx.array) -> mx.array:
        evaluated.append(_evaluate_in_vjp_rule(-x))
        return x

    def after_nested_gradient(x: mx.array) -> mx.array:
        y = 3 * x
        mx.grad(lambda z: z * y)(mx.array(1.0))
        evaluated.append(_evaluate_in_vjp_rule(y))
        mx.eval(y)  # as a kernel call does, which must find nothing left to do
        return y * y

    mx.vmap(with_placeholder)(mx.array([0.0]))
    slope = mx.grad(after_nested_gradient)(mx.array(1.0))
    return evaluated == [False, True] and slope.item() == 18


def _evaluate_in_vjp_rule(arrays: Any) -> bool:
    # After a nested `grad`, MLX forgets which arrays the outer one needs, and a plain `mx.eval`
    # would silently cut them from its graph. Inside a vjp rule, it cuts nothing.
    evaluated = False

    def rule(_primal: mx.array, cotangent: mx.array, _output: mx.array) -> mx.array:
        nonlocal evaluated
        try:
            mx.eval(arrays)
        except ValueError:
            return cotangent
        evaluated = True
        return cotangent

    carrier: Any = mx.custom_function(lambda x: -x)
    carrier.vjp(rule)
    mx.grad(carrier)(mx.array(0.0))
    return evaluated
