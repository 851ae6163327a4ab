"""Whether a call can run on the CPU kernels and, if not, why."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from threading import current_thread, main_thread
from typing import Any

from blockforge.backend import mx, nn
from blockforge.cpu.differentiable import run_differentiably
from blockforge.cpu.layers import arrays_of, linear_in, why_unknown
from blockforge.plain_mlx.tracing import (
    evaluate_keeping_graph,
    evaluation_keeps_graphs,
    in_shapeless_trace,
    in_transform,
)

# Below about this many multiply-adds, or activations, MLX is done before a kernel has started.
FEWEST_PRODUCTS = 2**16
FEWEST_ACTIVATIONS = 2**12
TOO_SMALL = "the call is too small to gain from the kernels"
# While a residual block or a mixture runs in a worker thread: the input that it was given.
outer_input: ContextVar[mx.array | None] = ContextVar("outer_input", default=None)

_IN_COMPILE = "the call is inside mx.compile or mx.vmap"
_CANNOT_EVALUATE = "this release of MLX can't evaluate arrays safely during a transform"


def kernel_call(
    formula: Any, layers: Sequence[nn.Module], x: mx.array, experts: mx.array | None, products: int
) -> Callable[[], mx.array] | str:
    """A function that gives the formula's result from the kernels, or else why there is none."""
    if products < FEWEST_PRODUCTS and sys.platform == "linux":
        return TOO_SMALL
    if isinstance(kernels := _enabled_kernels(), str):
        return kernels
    if formula.opaque_step or formula.has_inner_norm:
        return "the kernels can't run each of its steps"
    if reason := next(filter(None, map(why_unknown, layers)), None):
        return reason
    # Read from the layers on each call, so that no weight can be stale.
    weights = {
        (index, name): array
        for index, layer in enumerate(layers)
        for name, array in arrays_of(layer)
    }
    linears = list(map(linear_in, layers))
    call = kernels.call_for(
        formula,
        tuple([(key, array.shape, array.dtype) for key, array in weights.items()]),
        tuple([(la.group_size, la.bits, la.mode) if "scales" in la else None for la in linears]),
        tuple([layer.scale if "lora_a" in layer else None for layer in layers]),
        experts is not None,
        x.shape[-1],
        x.dtype,
    )
    if isinstance(call, str):
        return call
    arrays = list(weights.values())
    return _as_safe(
        lambda: call.forward(x, arrays, experts),
        lambda: run_differentiably(call, formula, layers, weights, x, experts),
        [x, experts],
        arrays,
    )


def activation_call(step: Any, arrays: Sequence[mx.array]) -> Callable[[], mx.array] | str:
    """As `kernel_call`, for the activation step of a block whose layers the kernels may take."""
    kernels = step_kernels()
    if not step.is_named or arrays[0].size < FEWEST_ACTIVATIONS or not kernels.can_activate(arrays):
        return "the kernels don't take this step"
    return _as_safe(
        lambda: kernels.activate(step, *arrays)[0],
        lambda: kernels.activate_differentiably(step, *arrays)[0],
        arrays,
    )


@cache
def step_kernels() -> Any:
    """The module with the kernels of single steps. Ask for it only where the kernels are on."""
    return import_module("blockforge.cpu.steps")


def _as_safe(
    direct: Callable[[], mx.array],
    differentiable: Callable[[], mx.array],
    inputs: Sequence[mx.array | None],
    weights: Sequence[mx.array] = (),
) -> Callable[[], mx.array] | str:
    """The one of two forms of a call that loses no gradient here, or why neither can run."""
    if in_transform():
        if not evaluation_keeps_graphs():
            return _CANNOT_EVALUATE
        if in_shapeless_trace() or not evaluate_keeping_graph([inputs, weights]):
            return _IN_COMPILE
    elif current_thread() is main_thread():
        return direct
    elif (outer := outer_input.get()) is not None:
        # Keep the steps from a block's input to these, such as its norm. Keeping the steps before
        # the block too would never free what a model has computed, such as an old attention cache.
        mx.eval(outer)
        if not evaluate_keeping_graph(inputs):
            return _CANNOT_EVALUATE
    # A worker thread gets here too, as it can't see whether its caller is inside `mx.grad`.
    return differentiable


def may_take_layers(reason: str) -> bool:
    """Whether the kernels may take single layers of a call that they refused for this reason."""
    is_for_all = reason in (TOO_SMALL, _IN_COMPILE, _CANNOT_EVALUATE)
    return not is_for_all and kernels_are_on()


def kernels_are_on() -> bool:
    return why_kernels_are_off() is None


def why_kernels_are_off() -> str | None:
    return reason if isinstance(reason := _enabled_kernels(), str) else None


def _enabled_kernels() -> Any:
    """As `_load_kernels`, unless the system, the device or the user rules them out."""
    if sys.platform != "linux":
        return "the kernels are for Linux"
    if mx.default_device() != mx.cpu:
        return "MLX's default device is not the CPU"
    if os.environ.get("BLOCKFORGE_KERNELS") == "0":
        return "BLOCKFORGE_KERNELS is 0"
    return _load_kernels()


@cache
def _load_kernels() -> Any:
    """The module that calls them, or why there is none. Done on first use, as numba is slow."""
    if find_spec("numba") is None:
        return "numba is not installed; the extra blockforge[cpu] has it"
    try:
        numba = import_module("numba")
    except (ImportError, OSError) as error:  # as it does beside a NumPy that is too new for it
        reason = f"numba did not import ({error})"
        warnings.warn(f"{reason}, so blocks run in plain MLX, which is far slower", stacklevel=1)
        return reason
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    if not import_module("blockforge.cpu.memory").arrays_can_be_written():
        return "this release of MLX doesn't let the kernels write into its arrays"
    return import_module("blockforge.cpu.call")
