"""Mixtures of experts."""

from collections.abc import Iterator
from typing import Annotated, Literal, get_args

from pydantic import Field, ValidationInfo, field_validator

from blockforge.errors import Problem, SpecError, invalid
from blockforge.spec.base import BlockSpec, Projection, Tensor, under
from blockforge.spec.dense import Dense
from blockforge.spec.scalars import AnyCase, Count, Positive
from blockforge.spec.strict_model import StrictModel

Score = Literal["softmax", "sigmoid", "sqrtsoftplus"]
SCORES = get_args(Score)


def _at_most(value: int, info: ValidationInfo, field: str) -> int:
    if value > info.data.get(field, value):
        raise invalid("bad-routing", f"is {value}, more than {field} ({info.data[field]})")
    return value


class GroupsSpec(StrictModel):
    """Choose experts only within the best groups."""

    count: Count = Field(description="The number of equal groups of neighbouring experts.")
    top_k: Count = Field(description="The number of groups that each token may choose from.")
    by: Annotated[Literal["max", "top2"], AnyCase] = Field(
        description="Rank a group by its best score (DeepSeek-V2), or the sum of its best two (V3)."
    )

    @field_validator("top_k")
    @classmethod
    def _within_count(cls, top_k: int, info: ValidationInfo) -> int:
        return _at_most(top_k, info, "count")


class MoESpec(BlockSpec):
    """A router that picks `top_k` of `num_experts` FFNs for each token."""

    inner_fields = ("expert", "shared")

    type: Literal["moe"] = Field(description="A router picks top_k of num_experts FFNs.")
    num_experts: Count = Field(description="The number of routed experts.")
    top_k: Count = Field(description="The number of experts that each token passes through.")
    expert: Dense = Field(description="The spec of one routed expert.")
    shared: Dense | None = Field(None, description="An FFN that runs on every token and is added.")
    score: Annotated[Score, AnyCase] = Field(
        description="The function that turns the router's logits into scores, in float32."
    )
    renormalize: bool = Field(description="Divide the chosen scores by their sum.")
    renormalize_eps: Positive | None = Field(
        None, description="Added to that sum before dividing, as in LFM2. Default: 1e-20."
    )
    scale: Positive = Field(1.0, description="Multiply the chosen scores by this, last.")
    selection_bias: bool = Field(
        False, description="A stored bias that is added for choosing only, never to the weights."
    )
    groups: GroupsSpec | None = Field(None, description="Choose only within the best groups.")
    router_bias: bool = Field(False, description="A bias on the router.")
    shared_gate: bool = Field(
        False, description="Multiply the shared FFN by sigmoid(shared_gate(x))."
    )
    weight_on: Annotated[Literal["output", "input"], AnyCase] = Field(
        "output", description="Whether a score scales the expert's output, or its input (Llama 4)."
    )

    @property
    def dim_out(self) -> int | None:
        return self.expert.dim_out

    @property
    def formula(self) -> str:
        routed = "w * expert(x)" if self.weight_on == "output" else "expert(w * x)"
        gate = "sigmoid(shared_gate(x)) * " if self.shared_gate else ""
        shared = f" + {gate}shared(x)" if self.shared else ""
        weights = f"{self.score}(router(x))" + (", renormalized" if self.renormalize else "")
        weights += f" with eps {self.renormalize_eps:g}" if self.renormalize_eps else ""
        scale = f", times {self.scale:g}" if self.scale != 1 else ""
        return (
            f"sum({routed} for the top {self.top_k} of {self.num_experts}){shared}; "
            f"w = {weights}{scale}; expert = {self.expert.formula}"
        )

    def _projections(self) -> dict[str, Projection]:
        dim = self.dim or 0
        found = {"router": Projection(dim, self.num_experts, self.router_bias, is_router=True)}
        for name, one in self.expert._projections().items():
            found[f"experts.{name}"] = one._replace(stack=(self.num_experts,), uses=self.top_k)
        if self.shared:
            found |= under("shared", self.shared._projections())
        if self.shared_gate:
            found["shared_gate"] = Projection(dim, 1, bias=False, is_router=True)
        return found

    def vectors(self) -> dict[str, Tensor]:
        # Rounding this bias to 16 bits would change which experts are chosen.
        bias = Tensor((self.num_experts,), "float32")
        found = {"router.selection_bias": bias} if self.selection_bias else {}
        return found | under("shared", self.shared.vectors() if self.shared else {})

    # Field validators, so that these are reported beside mistakes in other fields.
    @field_validator("top_k")
    @classmethod
    def _within_experts(cls, top_k: int, info: ValidationInfo) -> int:
        return _at_most(top_k, info, "num_experts")

    @field_validator("groups")
    @classmethod
    def _groups_fit(cls, groups: GroupsSpec, info: ValidationInfo) -> GroupsSpec:
        if "num_experts" not in info.data:
            return groups
        experts, top_k = info.data["num_experts"], info.data.get("top_k", 0)
        size, left_over = divmod(experts, groups.count)
        if left_over:
            field, message = "count", f"{groups.count} does not divide num_experts ({experts})"
        elif groups.by == "top2" and size < 2:
            field, message = "by", "top2 needs at least two experts in each group"
        elif groups.top_k * size < top_k:
            field = "top_k"
            message = f"leaves {groups.top_k * size} experts to choose from, but top_k is {top_k}"
        else:
            return groups
        raise SpecError(Problem((field,), "bad-routing", message))

    def _problems(self) -> Iterator[Problem]:
        if self.expert.inner_norm:
            message = "routed experts can't have an inner norm; only a dense or `shared` FFN can"
            yield Problem(("expert", "inner_norm"), "misplaced-field", message)
        if self.renormalize_eps and not self.renormalize:
            yield Problem(("renormalize_eps",), "no-effect", "`renormalize` is false")
        if self.shared is None:
            if self.shared_gate:
                yield Problem(("shared_gate",), "no-effect", "there is no `shared` FFN to gate")
        elif self.dim_out and self.shared.dim_out not in (None, self.dim_out):
            message = f"is {self.shared.dim_out}, but the experts give {self.dim_out}"
            yield Problem(("shared", "dim_out"), "dim-mismatch", message)
