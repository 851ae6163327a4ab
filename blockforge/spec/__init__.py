"""What a block is: frozen pydantic models and their arithmetic, with no MLX."""

from typing import Annotated

from pydantic import Field

from blockforge.spec.base import BlockSpec, Projection, Tensor
from blockforge.spec.dense import DenseSpec, GatedSpec, PlainSpec
from blockforge.spec.moe import GroupsSpec, MoESpec
from blockforge.spec.norm import NormSpec
from blockforge.spec.quantization import Packing, QuantizationSpec
from blockforge.spec.residual import ResidualSpec

Spec = Annotated[PlainSpec | GatedSpec | MoESpec | ResidualSpec, Field(discriminator="type")]
SPEC_TYPES: dict[str, type[PlainSpec | GatedSpec | MoESpec | ResidualSpec]] = {
    "plain": PlainSpec,
    "gated": GatedSpec,
    "moe": MoESpec,
    "residual": ResidualSpec,
}

__all__ = [
    "SPEC_TYPES",
    "BlockSpec",
    "DenseSpec",
    "GatedSpec",
    "GroupsSpec",
    "MoESpec",
    "NormSpec",
    "Packing",
    "PlainSpec",
    "Projection",
    "QuantizationSpec",
    "ResidualSpec",
    "Spec",
    "Tensor",
]
