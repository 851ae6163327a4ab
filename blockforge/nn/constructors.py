"""Blocks from plain arguments: drop-in replacements for `mlx_arsenal.ffn`."""

from collections.abc import Callable
from typing import Any

from blockforge.backend import mx
from blockforge.config.parse import parse_spec
from blockforge.nn.dense import DenseBlock

NameOrFunction = str | Callable[[mx.array], mx.array]


class FeedForward(DenseBlock):
    """`proj_out(activation(proj_in(x)))`.

    Args:
        dim: The input width.
        dim_out: The output width. By default, `dim`.
        mult: The hidden width is `int(dim * mult)`, unless `inner_dim` is given.
        inner_dim: The hidden width.
        activation: The name of an activation, or a function or module.
        bias: Whether every projection has a bias.

    Raises:
        BlockforgeError: For a width below 1, or an unknown activation.

    Example:
        >>> y = bf.FeedForward(64, activation="relu")(mx.ones((2, 64)))
    """

    def __init__(
        self,
        dim: int,
        dim_out: int | None = None,
        mult: float = 4.0,
        *,
        inner_dim: int | None = None,
        activation: NameOrFunction = "gelu",
        bias: bool = True,
    ) -> None:
        super().__init__(*_describe("plain", dim, dim_out, mult, inner_dim, activation, bias))


class GatedFFN(DenseBlock):
    """`down_proj(gate_activation(gate_proj(x)) * up_proj(x))`.

    Args:
        dim: The input width.
        dim_out: The output width. By default, `dim`.
        mult: The hidden width is `int(dim * mult)`, unless `inner_dim` is given.
        inner_dim: The hidden width.
        gate_activation: The name of an activation, or a function or module.
        bias: Whether every projection has a bias.

    Raises:
        BlockforgeError: For a width below 1, or an unknown activation.

    Example:
        >>> y = bf.GatedFFN(64, gate_activation="silu")(mx.ones((2, 64)))
    """

    def __init__(
        self,
        dim: int,
        dim_out: int | None = None,
        mult: float = 4.0,
        *,
        inner_dim: int | None = None,
        gate_activation: NameOrFunction = "gelu",
        bias: bool = False,
    ) -> None:
        super().__init__(*_describe("gated", dim, dim_out, mult, inner_dim, gate_activation, bias))


def GeGLU(
    dim: int,
    dim_out: int | None = None,
    mult: float = 4.0,
    *,
    inner_dim: int | None = None,
    bias: bool = False,
) -> GatedFFN:
    """A `GatedFFN` with exact GELU. Its other arguments and its errors are the same.

    Example:
        >>> y = bf.GeGLU(64, inner_dim=128)(mx.ones((2, 64)))
    """
    return GatedFFN(dim, dim_out, mult, inner_dim=inner_dim, gate_activation="gelu", bias=bias)


def SwiGLU(
    dim: int,
    dim_out: int | None = None,
    mult: float = 4.0,
    *,
    inner_dim: int | None = None,
    bias: bool = False,
) -> GatedFFN:
    """A `GatedFFN` with SiLU. Its other arguments and its errors are the same.

    Example:
        >>> y = bf.SwiGLU(64, inner_dim=128)(mx.ones((2, 64)))
    """
    return GatedFFN(dim, dim_out, mult, inner_dim=inner_dim, gate_activation="silu", bias=bias)


def _describe(
    type: str,
    dim: int,
    dim_out: int | None,
    mult: float,
    inner_dim: int | None,
    activation: NameOrFunction,
    bias: bool,
) -> tuple[Any, Callable[[mx.array], mx.array] | None]:
    """The spec for these arguments, and the callable that replaces its activation, if any."""
    name, function = ("identity", activation) if callable(activation) else (activation, None)
    width = {"mult": mult} if inner_dim is None else {"inner_dim": inner_dim}
    fields = {"type": type, "dim": dim, "dim_out": dim_out, "activation": name, "bias": bias}
    return parse_spec(fields | width), function
