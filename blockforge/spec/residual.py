"""A norm, an FFN and a skip connection."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from blockforge.errors import Problem
from blockforge.spec.base import BlockSpec, Projection, Tensor, under
from blockforge.spec.dense import GatedSpec, PlainSpec
from blockforge.spec.modulation import Modulation
from blockforge.spec.moe import MoESpec
from blockforge.spec.norm import NormSpec
from blockforge.spec.scalars import AnyCase, Number

PLACEMENTS = {
    "pre": "x + {s}ffn(norm(x){m})",
    "post": "norm(x + {s}ffn(x))",
    "output": "x + {s}norm(ffn(x))",
    "sandwich": "x + {s}out_norm(ffn(norm(x){m}))",
}


class ResidualSpec(BlockSpec):
    """An FFN with its norm and its skip connection."""

    inner_fields = ("ffn",)

    type: Literal["residual"] = Field(description="x + ffn(norm(x)), or another placement.")
    ffn: Annotated[PlainSpec | GatedSpec | MoESpec, Field(discriminator="type")] = Field(
        description="The FFN inside: a spec of another type, or a preset."
    )
    norm: NormSpec = Field(description="The norm. A sandwich has two of them.")
    placement: Annotated[Literal["pre", "post", "output", "sandwich"], AnyCase] = Field(
        "pre",
        description="; ".join(
            f"{name}: {form.format(s='', m='')}" for name, form in PLACEMENTS.items()
        ),
    )
    scale: Number = Field(1.0, description="Multiplies the FFN's branch before the sum.")
    layer_scale: bool = Field(
        False, description="A stored vector, layer_scale.weight, multiplies the branch (DINOv2)."
    )
    modulation: Modulation | None = Field(
        None,
        description="What each call must be given: x + gate * ffn(norm(x) * (1 + scale) + shift).",
    )

    @property
    def dim_out(self) -> int | None:
        return self.dim

    @property
    def ffn_spec(self) -> PlainSpec | GatedSpec | MoESpec:
        return self.ffn

    def replace_in_ffn(self, **changes: Any) -> Self:
        return self.replace(ffn=changes)

    @property
    def norm_names(self) -> tuple[str, ...]:
        return ("norm", "out_norm") if self.placement == "sandwich" else ("norm",)

    @property
    def has_norm_before_ffn(self) -> bool:
        return self.placement in ("pre", "sandwich")

    @property
    def modulation_names(self) -> tuple[str, ...]:
        return self.modulation or ()

    @property
    def formula(self) -> str:
        listed = self.modulation_names
        factors = "" if self.scale == 1 else f"{self.scale:g} * "
        factors += "gate * " * ("gate" in listed) + "layer_scale * " * self.layer_scale
        modulated = " * (1 + scale)" * ("scale" in listed) + " + shift" * ("shift" in listed)
        outline = PLACEMENTS[self.placement].format(s=factors, m=modulated)
        return f"{outline}; ffn = {self.ffn.formula}"

    def _projections(self) -> dict[str, Projection]:
        return under("ffn", self.ffn._projections())

    def vectors(self) -> dict[str, Tensor]:
        dim = self.require_dim()
        found = {
            f"{norm}.{part}": tensor
            for norm in self.norm_names
            for part, tensor in self.norm.tensors(dim).items()
        }
        if self.layer_scale:
            found["layer_scale.weight"] = Tensor((dim,))
        return found | under("ffn", self.ffn.vectors())

    def _problems(self) -> Iterator[Problem]:
        if self.dim and self.ffn.dim_out != self.dim:
            message = f"is {self.ffn.dim_out}, but the skip connection needs dim ({self.dim})"
            inside = ("ffn", "expert") if self.ffn.type == "moe" else ("ffn",)
            yield Problem((*inside, "dim_out"), "dim-mismatch", message)
        on_norm = [name for name in self.modulation_names if name != "gate"]
        if on_norm and not self.has_norm_before_ffn:
            message = (
                f"lists {' and '.join(on_norm)}, for a norm before the FFN, and placement "
                f"{self.placement!r} has none; use pre or sandwich, or list only gate"
            )
            yield Problem(("modulation",), "no-effect", message)
