"""The verdict on one class, by a comparison that shares no code with `from_torch`'s own proof."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

import blockforge as bf
from blockforge.backend import mx
from census import instances
from census.classes import FFNClass, holds_two_matrices, is_mixture, required_inputs

TOLERANCE = 1e-5
BATCHES_AND_TOKENS = [(1, 1), (2, 7), (3, 33)]
LONG_SEQUENCE = 1200
# Beyond a mixture's range, two experts' scores round to one number, and torch picks either.
MAGNITUDES = {"dense": [1e-3, 1, 4, 30], "mixture": [0.03, 0.3, 1, 2]}

Kind = Literal["dense", "mixture"]


class Result(NamedTuple):
    """`status` is right, refused or wrong, or says why the class is not counted."""

    ffn_class: FFNClass
    status: Literal["right", "refused", "wrong", "not an FFN", "needs more inputs", "not built"]
    kind: Kind | None = None
    cause: str = ""


class Instance(NamedTuple):
    module: torch.nn.Module
    dim: int


def judge(ffn_class: FFNClass) -> Result:
    try:
        cls = ffn_class.load()
        if not issubclass(cls, torch.nn.Module):
            return Result(ffn_class, "not an FFN", cause="it is not a module")
        if len(inputs := required_inputs(cls)) > 1:
            return Result(ffn_class, "needs more inputs", cause=", ".join(inputs[1:]))
        instance = small_instance(cls)
    except Exception as error:
        return Result(ffn_class, "not built", cause=_first_line(error))
    if instance is None:
        return Result(ffn_class, "not an FFN", cause="it holds fewer than two matrices")
    kind: Kind = "mixture" if is_mixture(instance.module) else "dense"
    try:
        error = largest_error(bf.from_torch(instance.module), instance, MAGNITUDES[kind])
    except bf.BlockforgeError as refusal:
        return Result(ffn_class, "refused", kind, str(refusal))
    except Exception as crash:
        return Result(ffn_class, "wrong", kind, _first_line(crash))
    if error <= TOLERANCE:
        return Result(ffn_class, "right", kind)
    return Result(ffn_class, "wrong", kind, f"the block is off by {error:.1e}")


def small_instance(cls: type[torch.nn.Module]) -> Instance | None:
    """The first instance that runs, or None if it holds fewer than two matrices."""
    failures = []
    for arguments in instances.candidates(cls):
        try:
            module = instances.build(cls, arguments)
            return Instance(module, _input_width(module)) if holds_two_matrices(module) else None
        except Exception as failure:
            failures.append(failure)
    raise failures[0] if failures else ValueError("no config class of the model has defaults")


def largest_error(
    block: Callable[[Any], Any], instance: Instance, magnitudes: list[float]
) -> float:
    """Relative to the largest output, over fresh inputs of every size and magnitude."""
    generator = torch.Generator().manual_seed(1)
    inputs = [
        magnitude * torch.randn(*size, instance.dim, generator=generator)
        for size in BATCHES_AND_TOKENS
        for magnitude in magnitudes
    ]
    # A few tokens over and over crowd the same experts, which shows a limit on their capacity.
    few = torch.randn(1, 3, instance.dim, generator=generator)
    errors = []
    for x in [*inputs, few.repeat(1, LONG_SEQUENCE // 3, 1)]:
        actual = np.array(block(mx.array(x.numpy())))
        # Some mixtures return their tokens in one flat list.
        expected = _output(instance.module, x).numpy().reshape(actual.shape)
        errors.append(np.abs(actual - expected).max() / np.abs(expected).max())
    return float(np.max(errors))  # NaN if any is


def _input_width(module: torch.nn.Module) -> int:
    """A width on which the module runs, with its features last or, as in a convolution, second."""
    widths = dict.fromkeys(size for weight in module.parameters() for size in weight.shape[::-1])
    shapes = [((2, 4, width), width) for width in widths]
    shapes += [((2, width, *space), width) for space in [(4,), (4, 4)] for width in widths]
    failures = []
    for shape, width in shapes:
        try:
            _output(module, torch.ones(shape))
        except Exception as failure:
            failures.append(failure)
        else:
            return width
    raise failures[0]


@torch.no_grad()
def _output(module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    output = module(x)
    return output[0] if isinstance(output, tuple) else output


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
