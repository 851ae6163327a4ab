"""How each call runs: on the CPU kernels, in plain MLX a part at a time, or in plain MLX whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from threading import current_thread, main_thread
from typing import Any, Protocol, TypeVar

from blockforge.backend import mx, nn
from blockforge.cpu import choice
from blockforge.cpu.choice import KERNEL_LAYERS, outer_input
from blockforge.plain_mlx import parts
from blockforge.plain_mlx.parts import in_parts, in_recomputed_parts, parts_of, recomputed, rows_for
from blockforge.plain_mlx.primitives import run_formula
from blockforge.plain_mlx.tracing import in_transform

LayerType = TypeVar("LayerType", bound=type)
# The module that made a call, and why the kernels did not take it, or None if they did.
Decision = tuple[nn.Module, str | None]

_dry_run: ContextVar[list[Decision] | None] = ContextVar("dry_run", default=None)


class Formula(Protocol):
    """A hashable function of some layers and an input, over the primitives that it is given."""

    def __call__(self, ops: Any, layers: Sequence[Any], x: Any) -> Any: ...

    @property
    def float32_result(self) -> bool:
        """Whether the result is float32, and not the dtype of x and the weights together."""

    @property
    def opaque_step(self) -> str | None:
        """A step that is not made of primitives, in words. It may be random, or hold state."""


def linear_layer(cls: LayerType) -> LayerType:
    """Declare that a class computes `x @ weight.T + bias`, as MLX's linear layers do."""
    KERNEL_LAYERS.add(cls)
    return cls


def run(
    owner: nn.Module,
    formula: Formula,
    layers: Sequence[nn.Module],
    x: mx.array,
    experts: mx.array | None,
    weights_per_input: int,
    hidden_width: int = 0,
) -> mx.array:
    """The formula's result. With `experts`, the layers are stacks, and x has a row for each entry.

    `weights_per_input` is the number of weights that a token meets, divided by its width.
    `hidden_width` is how many values it has between the layers.
    """
    products, decisions = x.size * weights_per_input, _dry_run.get()
    # Python takes much of a tiny call's time, so it skips the questions that it would fail anyway.
    is_tiny = products < choice.FEWEST_PRODUCTS and products < parts.ON_CPU.fewest_hidden_bytes
    if is_tiny and decisions is None:
        return run_formula(formula, layers, x, experts)
    call = choice.kernel_call(formula, layers, x, experts, products)
    if decisions is not None:
        decisions.append((owner, call if isinstance(call, str) else None))
    elif not isinstance(call, str):
        return call()
    elif slices := parts_of(x, hidden_width * x.itemsize):

        def one_part(layers: Sequence[nn.Module], rows: mx.array, part: slice) -> mx.array:
            return run_formula(formula, layers, rows, None if experts is None else experts[part])

        if formula.opaque_step:  # a second run might not give the same values
            return in_parts(partial(one_part, layers), x, slices)
        return in_recomputed_parts(one_part, layers, x, slices)
    return run_formula(formula, layers, x, experts)


def run_steps(steps: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
    """`steps(x)`, for a block that derives the inputs of its formulas from x."""
    if current_thread() is main_thread() or outer_input.get() is not None:
        return steps(x)
    token = outer_input.set(x)
    try:
        return steps(x)
    finally:
        outer_input.reset(token)


def run_mixture(
    mix: Callable[[mx.array], mx.array], x: mx.array, top_k: int, num_experts: int
) -> mx.array:
    """`mix(x)`, for a function that sends each token to `top_k` experts."""
    # Each token is held `top_k` times over, going into the experts and coming out.
    slices = parts_of(x, 2 * top_k * x.shape[-1] * x.itemsize, spread=num_experts // top_k)
    if slices is None or in_transform():  # a gradient needs those copies anyway
        return run_steps(mix, x)
    if _dry_run.get() is not None:  # the other parts would go the same way
        y = mix(x.reshape(-1, x.shape[-1])[slices[0]])
        return mx.zeros((*x.shape[:-1], y.shape[-1]), y.dtype)
    return in_parts(lambda rows, _: mix(rows), x, slices)


def run_widened(step: Callable[..., mx.array], x: mx.array, *others: mx.array) -> mx.array:
    """`step(x, *others)`, for a step that takes float32 copies of tokens and of what they meet.

    The others broadcast against x. A long sequence goes in parts, so that the copies stay small.
    """
    slices = parts_of(x, 2 * x.shape[-1] * mx.float32.size)
    # Parts are evaluated as they come. In a worker thread, which can't see whether its caller is
    # inside `mx.grad`, that would cut the gradient.
    is_worker = current_thread() is not main_thread()
    if slices is None or is_worker or _dry_run.get() is not None:
        return step(x, *others)
    if in_transform():
        # A kernel call keeps the steps before it in memory, so a second run would only add some.
        return step(x, *others) if choice.kernels_are_on() else recomputed(step, x, *others)
    return in_parts(
        lambda rows, part: step(rows, *(rows_for(part, one, x.shape) for one in others)), x, slices
    )


@contextmanager
def dry_run() -> Iterator[list[Decision]]:
    """Collect the decision for each call. The calls give lazy results, and compute nothing."""
    decisions: list[Decision] = []
    token = _dry_run.set(decisions)
    try:
        yield decisions
    finally:
        _dry_run.reset(token)
