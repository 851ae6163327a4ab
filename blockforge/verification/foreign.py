"""Running a module or a function that is not one of our blocks, for `verify`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from blockforge.backend import mx, nn
from blockforge.cpu.choice import kernels_are_on
from blockforge.errors import BlockforgeError
from blockforge.identify.blocks import block_of
from blockforge.identify.identifying import identify
from blockforge.identify.mlx_subject import MLXSubject
from blockforge.nn.block import Block
from blockforge.nn.kernel_linears import on_kernels
from blockforge.nn.modulation import aligned
from blockforge.plain_mlx.copies import with_parameters
from blockforge.verification.modulation_slips import NEUTRAL, Arrays, slips_for, with_slips


class Equivalent(NamedTuple):
    """Our block for a module, on which variants can be tried."""

    block: Block
    layers: dict[str, str]  # the module's name for each projection that it names differently


def run_in_float32(function: Callable[..., Any], x: mx.array, given: Arrays) -> mx.array:
    """A module runs as a copy, in eval mode and with float32 weights."""
    if isinstance(function, nn.Module):
        function = with_parameters(function, {})
        function.set_dtype(mx.float32)
        function.eval()
        for layer in function.modules() if kernels_are_on() else ():
            on_kernels(layer)  # MLX's own matmul takes many times as long on a Linux CPU
    try:
        result = function(x.astype(mx.float32), **given)
        result = result[0] if isinstance(result, tuple) and result else result
        mx.eval(result)
    except Exception as error:  # the user's own code, which may raise anything
        raise BlockforgeError(
            f"the call failed on an input of shape {x.shape}: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(result, mx.array) or result.ndim == 0:
        raise BlockforgeError(
            f"the call must give an MLX array of tokens, not {type(result).__name__}"
        )
    return result


def other_outputs(
    function: Callable[..., Any], x: mx.array, given: Arrays, output: mx.array
) -> Iterator[tuple[str, mx.array]]:
    """What the function gives if it uses its modulation in other ways, each with its words."""
    calls = {text: with_slips(given, [text]) for text in slips_for(given)}
    with suppress(BlockforgeError):  # the function may take shapes that a block does not
        with_axes = {name: aligned(name, array, x.shape) for name, array in given.items()}
        if x.ndim > 2 and any(array.ndim == 2 for array in given.values()):
            calls["(batch, dim) as one vector a sample, not one a token"] = with_axes
        if "gate" in given and output.shape == x.shape:
            yield "the gate on the branch", x + with_axes["gate"] * (output - x)
    for text, arrays in calls.items():
        with suppress(BlockforgeError):
            if (other := run_in_float32(function, x, arrays)).shape == output.shape:
                yield text, other


def unused_arguments(
    function: Callable[..., Any], x: mx.array, given: Arrays, output: mx.array
) -> list[str]:
    """Those of the modulation on which the function's result does not depend."""

    def is_unused(name: str) -> bool:
        other = run_in_float32(function, x, {**given, name: given[name] + 1})
        return bool(mx.array_equal(other, output))

    return list(filter(is_unused, given))


def equivalent_of(module: nn.Module, given: Arrays) -> Equivalent:
    """Raises BlockforgeError, with the reason, if no spec expresses the module.

    It is identified with a modulation that changes nothing. Whether it uses a real one as the spec
    does shows when the two are run.
    """
    neutral = {
        name: mx.full((*[1] * (array.ndim - 1), *array.shape[-1:]), NEUTRAL[name])
        for name, array in given.items()
    }
    found = identify(MLXSubject(module, keywords=neutral))
    if given and not found.spec.norm_names:
        raise BlockforgeError("it takes a modulation, but has no norm and skip connection")
    if given:
        found = found._replace(spec=found.spec.replace(modulation=list(given)))
    stored = {role: found.tensors[f"{role}.weight"] for role in found.spec.projections()}
    layers = {role: one.names[0].removesuffix(".weight") for role, one in stored.items()}
    return Equivalent(block_of(found, module), {k: v for k, v in layers.items() if k != v})
