"""Plain and gated blocks."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from blockforge.errors import Problem
from blockforge.spec.activations import ActivationName
from blockforge.spec.base import BlockSpec, Projection, Tensor, under
from blockforge.spec.norm import NormSpec
from blockforge.spec.scalars import (
    MAX_WIDTH,
    AnyCase,
    Number,
    Numeric,
    Positive,
    Ratio,
    WideDtype,
    Width,
)

DEFAULT_MULT = 4.0


class DenseSpec(BlockSpec):
    """What plain and gated blocks share."""

    input_names: ClassVar[tuple[str, ...]]
    output_name: ClassVar[str]

    # Kept apart from the resolved widths, so that those follow a new `dim`.
    stated_dim_out: Width | None = Field(
        None, alias="dim_out", description="Output width. Default: dim."
    )
    stated_inner_dim: Width | None = Field(
        None, alias="inner_dim", description="Hidden width. It wins over mult."
    )
    mult: Ratio = Field(
        DEFAULT_MULT,
        description="The hidden width is int(dim * mult). A fraction such as 8/3 is valid.",
    )
    multiple_of: Width = Field(1, description="Round the width from mult up to this multiple.")
    activation: ActivationName = Field(
        description="The activation function. Other libraries' spellings are accepted."
    )
    bias: bool
    stated_out_bias: bool | None = Field(
        None, alias="out_bias", description="A bias on the last projection. Default: as `bias`."
    )
    inner_norm: NormSpec | None = Field(
        None, description="A norm over the hidden width, just before the last projection."
    )
    dropout: Annotated[float, Field(ge=0, lt=1), Numeric] = Field(
        0.0, description="Dropout on the hidden activations, in training mode."
    )
    out_dtype: WideDtype | None = Field(
        None, description="Keep the last projection and its result in float32, as T5 needs."
    )
    overflows_float16: bool = Field(
        False, description="In float16, and only then, act as with `out_dtype: float32`."
    )

    @property
    def dim_out(self) -> int | None:
        return self.stated_dim_out or self.dim

    @property
    def inner_dim(self) -> int | None:
        if self.stated_inner_dim is not None or self.dim is None:
            return self.stated_inner_dim
        return -(-int(self.dim * self.mult) // self.multiple_of) * self.multiple_of

    @property
    def out_bias(self) -> bool:
        return self.bias if self.stated_out_bias is None else self.stated_out_bias

    def _formula_from(self, hidden: str) -> str:
        return f"{self.output_name}({f'inner_norm({hidden})' if self.inner_norm else hidden})"

    def vectors(self) -> dict[str, Tensor]:
        if self.inner_norm is None:
            return {}
        return under("inner_norm", self.inner_norm.tensors(self.inner_dim or self.require_dim()))

    def _projections(self) -> dict[str, Projection]:
        dim, inner_dim, dim_out = self.dim or 0, self.inner_dim or 0, self.dim_out or 0
        return dict.fromkeys(self.input_names, Projection(dim, inner_dim, self.bias)) | {
            self.output_name: Projection(inner_dim, dim_out, self.out_bias, dtype=self.out_dtype)
        }

    def _resolved(self, dim: int | None, is_float16: bool) -> Self:
        # Fields with no effect get their defaults, so that equal blocks compare equal.
        spec = self._with(dim=dim)
        if self.stated_inner_dim is not None:
            spec = spec._with(mult=DEFAULT_MULT, multiple_of=1)
        if self.out_bias == self.bias:
            spec = spec._with(stated_out_bias=None)
        if self.out_dtype or (is_float16 and self.overflows_float16):
            spec = spec._with(out_dtype="float32", overflows_float16=False)
        return spec

    def _restated(self, data: dict[str, Any]) -> dict[str, Any]:
        if self.stated_inner_dim is not None:
            data.pop("mult", None)
            data.pop("multiple_of", None)
        if "bias" not in data:  # it is spelt out even at its default, and before any `out_bias`
            data["bias"] = self.bias
            if "out_bias" in data:
                data["out_bias"] = data.pop("out_bias")
        return data

    def _problems(self) -> Iterator[Problem]:
        if self.inner_dim is not None and not 1 <= self.inner_dim <= MAX_WIDTH:
            mult = self.mult if isinstance(self.mult, Fraction) else f"{self.mult:g}"
            yield Problem(
                ("mult",),
                "limit" if self.inner_dim else "out-of-range",
                f"dim {self.dim} x mult {mult} gives a hidden width of {self.inner_dim}; "
                f"it must be from 1 to the limit of {MAX_WIDTH:,}",
            )


class PlainSpec(DenseSpec):
    """Two projections with an activation between them."""

    input_names = ("proj_in",)
    output_name = "proj_out"

    type: Literal["plain"] = Field(description="proj_out(act(proj_in(x)))")
    bias: bool = Field(True, description="A bias on every projection.")

    @property
    def formula(self) -> str:
        return self._formula_from(f"{self.activation}(proj_in(x))")


class GatedSpec(DenseSpec):
    """An activated gate that multiplies a second projection, as in SwiGLU and GeGLU."""

    input_names = ("gate_proj", "up_proj")
    output_name = "down_proj"

    type: Literal["gated"] = Field(description="down_proj(act(gate_proj(x)) * up_proj(x))")
    bias: bool = Field(False, description="A bias on every projection.")
    clamp: Positive | None = Field(
        None, description="Limit the gate from above, and the up projection on both sides."
    )
    clamp_on: Annotated[Literal["gate", "activation"], AnyCase] = Field(
        "gate", description="Whether the clamp limits the gate, or its activation (Step 3.5)."
    )
    up_offset: Number = Field(0.0, description="Added to the up projection, after the clamp.")

    @property
    def formula(self) -> str:
        activated, up = f"{self.activation}(gate_proj(x))", "up_proj(x)"
        if limit := self.clamp:
            limited = "gate_proj(x)" if self.clamp_on == "gate" else activated
            activated = activated.replace(limited, f"min({limited}, {limit:g})")
            up = f"clip({up}, {-limit:g}, {limit:g})"
        if self.up_offset:
            up = f"({up} {'-' if self.up_offset < 0 else '+'} {abs(self.up_offset):g})"
        return self._formula_from(f"{activated} * {up}")

    def _problems(self) -> Iterator[Problem]:
        yield from super()._problems()
        if self.clamp_on != "gate" and not self.clamp:
            yield Problem(("clamp_on",), "no-effect", "there is no `clamp`")


Dense = Annotated[PlainSpec | GatedSpec, Field(discriminator="type")]
