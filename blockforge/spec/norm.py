"""The norm of a residual block, or the one inside an FFN."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from blockforge.errors import invalid
from blockforge.spec.base import Tensor
from blockforge.spec.scalars import AnyCase, Number, Positive
from blockforge.spec.strict_model import StrictModel, stated


class NormSpec(StrictModel):
    """A norm over the last axis."""

    type: Annotated[Literal["rms", "layer"], AnyCase] = Field(description="RMSNorm, or LayerNorm.")
    eps: Positive = Field(description="Added to the variance, inside the root.")
    affine: bool = Field(True, description="Whether the norm has a weight.")
    stated_bias: bool | None = Field(
        None, alias="bias", description="A bias after the weight. Default: true for a layer norm."
    )
    offset: Number = Field(0.0, description="The norm multiplies by weight + offset. Gemma has 1.")

    @property
    def bias(self) -> bool:
        return self._usual_bias if self.stated_bias is None else self.stated_bias

    @property
    def _usual_bias(self) -> bool:
        return self.affine and self.type == "layer"

    def tensors(self, width: int) -> dict[str, Tensor]:
        parts = {"weight": self.affine, "bias": self.bias}
        return {name: Tensor((width,)) for name, present in parts.items() if present}

    @model_validator(mode="after")
    def _needs_affine(self) -> Self:
        for field in ("bias", "offset"):
            if getattr(self, field) and not self.affine:
                raise invalid("no-effect", "needs a weight, which `affine: false` removes", field)
        # Equal norms must compare equal, however they were written.
        return self._with(stated_bias=None) if self.stated_bias == self._usual_bias else self

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return stated(dump(self))
