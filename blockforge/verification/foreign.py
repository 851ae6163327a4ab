"""Running a module or a function that is not one of our blocks, for `verify`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from blockforge.backend import mx, nn
from blockforge.errors import BlockforgeError
from blockforge.identify.blocks import block_of
from blockforge.identify.identifying import identify
from blockforge.identify.mlx_subject import MLXSubject
from blockforge.nn.block import Block
from blockforge.plain_mlx.copies import with_parameters


class Equivalent(NamedTuple):
    """Our block for a module, on which variants can be tried."""

    block: Block
    layers: dict[str, str]  # the module's name for each projection that it names differently


def run_in_float32(function: Callable[..., Any], x: mx.array) -> mx.array:
    """A module runs as a copy, in eval mode and with float32 weights."""
    if isinstance(function, nn.Module):
        function = with_parameters(function, {})
        function.set_dtype(mx.float32)
        function.eval()
    try:
        result = function(x.astype(mx.float32))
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


def equivalent_of(module: nn.Module) -> Equivalent:
    """Raises BlockforgeError, with the reason, if no spec expresses the module."""
    found = identify(MLXSubject(module))
    stored = {role: found.tensors[f"{role}.weight"] for role in found.spec.projections()}
    layers = {role: one.names[0].removesuffix(".weight") for role, one in stored.items()}
    return Equivalent(block_of(found, module), {k: v for k, v in layers.items() if k != v})
