"""From a spec to its MLX module."""

from typing import Any

from blockforge.backend import mx, tree_unflatten
from blockforge.config.loading import resolve_spec
from blockforge.nn.block import Block
from blockforge.nn.constructors import FeedForward, GatedFFN
from blockforge.nn.moe import MoE
from blockforge.nn.residual import Residual, ResidualMoE
from blockforge.spec import Spec


def build(source: Any, /, *, key: str | None = None, **overrides: Any) -> Block:
    """Build the MLX module for a spec. No weight is allocated until the block is used.

    Args:
        source: A preset's name, a spec on one line, a path, a mapping or a spec.
        key: Which spec of a model config, such as `encoder.ffn`.
        **overrides: Fields that replace the spec's, such as `dim=4096`.

    Raises:
        BlockforgeError: If the spec is invalid or has no `dim`. It lists every problem.

    Example:
        >>> ffn = bf.build("type: gated, activation: silu, inner_dim: 11008", dim=4096)
    """
    spec = resolve_spec(source, key, **overrides)
    spec.require_dim()
    block = _assemble(spec)
    if spec.dtype is not None:
        # Not `set_dtype`, which would draw the weights in order to check them.
        block.update(tree_unflatten(block.cast_parameters(getattr(mx, spec.dtype))))
        block.redeclare(spec)
    block.pack(spec.packings())
    return block


def _assemble(spec: Spec) -> Block:
    if spec.type == "residual":
        return (ResidualMoE if spec.ffn.type == "moe" else Residual)(spec, _assemble(spec.ffn))
    if spec.type == "moe":
        return MoE(spec, _assemble(spec.shared) if spec.shared else None)
    return (FeedForward if spec.type == "plain" else GatedFFN).from_spec(spec)
