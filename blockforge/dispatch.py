"""How each call runs: on the CPU kernels, in plain MLX a part at a time, or in plain MLX whole."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from threading import current_thread, main_thread
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, TypeVar

from blockforge.backend import mx, nn
from blockforge.cpu import choice
from blockforge.cpu.choice import outer_input
from blockforge.cpu.layers import LINEAR_LAYERS, linear_in, plain_copy, why_unknown, wraps_linear
from blockforge.plain_mlx import parts, primitives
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

    @property
    def has_inner_norm(self) -> bool:
        """Whether the last of the layers is a norm, and no projection."""


class OneLayer(NamedTuple):
    """The formula of one layer."""

    float32_result: bool = False
    opaque_step: None = None
    has_inner_norm: bool = False

    def __call__(self, ops: Any, layers: Sequence[Any], x: Any) -> Any:
        return ops.project(layers[0], x)


_ONE_LAYER = OneLayer()


def linear_layer(cls: LayerType) -> LayerType:
    """Declare that a class computes `x @ weight.T + bias`, as MLX's linear layers do."""
    LINEAR_LAYERS[cls] = cls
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
    # What the kernels can't take as a whole, they may take layer by layer.
    is_by_layer = isinstance(call, str) and len(layers) > 1 and choice.may_take_layers(call)

    def in_mlx(layers: Sequence[Any], x: mx.array, experts: mx.array | None) -> mx.array:
        if not is_by_layer:
            return run_formula(formula, layers, x, experts)
        count = len(layers) - formula.has_inner_norm
        layers = [*(partial(project, layer) for layer in layers[:count]), *layers[count:]]
        return run_steps(lambda x: run_formula(formula, layers, x, experts, _BY_LAYER), x)

    if decisions is not None:
        if not is_by_layer:
            decisions.append((owner, call if isinstance(call, str) else None))
    elif not isinstance(call, str):
        return call()
    elif slices := parts_of(x, hidden_width * x.itemsize):

        def one_part(layers: Sequence[nn.Module], rows: mx.array, part: slice) -> mx.array:
            return in_mlx(layers, rows, None if experts is None else experts[part])

        if formula.opaque_step:  # a second run might not give the same values
            return in_parts(partial(one_part, layers), x, slices)
        return in_recomputed_parts(one_part, layers, x, slices)
    return in_mlx(layers, x, experts)


def is_too_small(layer: nn.Module, x: mx.array) -> bool:
    """Whether a linear layer can skip `project`, whose questions would outlast the call itself."""
    return x.size * len(layer["weight"]) < choice.FEWEST_PRODUCTS and _dry_run.get() is None


def project(
    layer: nn.Module,
    x: mx.array,
    indices: mx.array | None = None,
    *,
    reported_as: nn.Module | None = None,
    **options: Any,
) -> mx.array:
    """`layer(x)`, on the kernels as far as they know the layer. Experts take `indices`."""
    reason, arguments = why_unknown(layer), (x,) if indices is None else (x, indices)
    if reason and wraps_linear(layer):
        wrapper = copy.copy(layer)
        wrapper["linear"] = partial(project, layer["linear"])
        return primitives.project(wrapper, *arguments, **options)
    products = 0 if reason else x.size * linear_in(layer)["weight"].shape[-2]
    call = reason or choice.kernel_call(_ONE_LAYER, [layer], x, indices, products)
    if (decisions := _dry_run.get()) is not None:
        owner = layer if reported_as is None else reported_as
        decisions.append((owner, call if isinstance(call, str) else None))
    elif not isinstance(call, str):
        return call()
    return primitives.project(layer if reason else plain_copy(layer), *arguments, **options)


def _activate(step: Any, *arrays: mx.array) -> mx.array:
    if _dry_run.get() is None and callable(call := choice.activation_call(step, arrays)):
        return call()
    return primitives.elementwise(step, *arrays)


# The primitives of a block that runs layer by layer.
_BY_LAYER = SimpleNamespace(**vars(primitives) | {"elementwise": _activate})


def is_plain_inference() -> bool:
    """Whether the kernels are on, and a result can be computed now as no gradient may need it."""
    is_eager = current_thread() is main_thread() and _dry_run.get() is None and not in_transform()
    return is_eager and choice.kernels_are_on()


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
