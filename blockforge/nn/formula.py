"""What a plain or gated FFN computes, over primitives that MLX and the CPU kernels both supply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

from blockforge.activations import ACTIVATIONS
from blockforge.backend import mx
from blockforge.spec import DenseSpec, GatedSpec


class Primitives(Protocol):
    def project(self, layer: Any, x: Any) -> Any: ...

    def project_halves(self, layer: Any, x: Any) -> Sequence[Any]: ...

    def elementwise(self, function: Any, *arrays: Any) -> Any: ...

    def to_float32(self, x: Any) -> Any: ...


@dataclass(frozen=True)
class ActivationStep:
    """What happens between the projections: the activation and, if gated, the product with up."""

    activation: str | Callable[[Any], Any]
    gated: bool
    clamp: float | None = None
    up_offset: float = 0.0
    clamp_on: str = "gate"

    @classmethod
    def of(cls, spec: DenseSpec) -> Self:
        if isinstance(spec, GatedSpec):
            return cls(spec.activation, True, spec.clamp, spec.up_offset, spec.clamp_on)
        return cls(spec.activation, False)

    @property
    def is_named(self) -> bool:
        """False for a user's callable, which may hold state or weights of its own."""
        return isinstance(self.activation, str)

    @cached_property
    def is_worth_fusing(self) -> bool:
        name = self.activation
        return isinstance(name, str) and (self.gated or ACTIVATIONS[name].has_steps_to_fuse)

    def __call__(self, f: Any, gate: Any, up: Any = None) -> Any:
        if self.clamp is not None:
            gate = f.minimum(gate, self.clamp) if self.clamp_on == "gate" else gate
            up = f.minimum(f.maximum(up, -self.clamp), self.clamp)
        if self.up_offset:
            up = up + self.up_offset
        act = self.activation
        activated = ACTIVATIONS[act].formula(f, gate) if isinstance(act, str) else act(gate)
        if self.clamp_on == "activation":
            activated = f.minimum(activated, self.clamp)
        return activated * up if self.gated else activated


class FFNFormula(NamedTuple):
    """Project in, activate, project out. A gated FFN with one input layer has the gate first."""

    activation_step: ActivationStep
    float32_result: bool = False  # the hidden values and the last projection are in float32
    dropout: Callable[[Any], Any] | None = None
    has_inner_norm: bool = False  # it is the last of the layers, and runs in plain MLX only

    def __call__(self, ops: Primitives, layers: Sequence[Any], x: Any) -> Any:
        step, float32_result, dropout, has_inner_norm = self
        first, *others, output = layers[:-1] if has_inner_norm else layers
        if others:
            branches: Sequence[Any] = ops.project(first, x), ops.project(others[0], x)
        else:
            branches = ops.project_halves(first, x) if step.gated else [ops.project(first, x)]
        # A model that norms its hidden values lets them grow past what float16 holds.
        is_widened = has_inner_norm and not float32_result and branches[0].dtype == mx.float16
        if is_widened or float32_result:
            branches = [ops.to_float32(branch) for branch in branches]
        hidden = ops.elementwise(step, *branches)
        if dropout is not None:
            hidden = dropout(hidden)
        if has_inner_norm:
            hidden = layers[-1](hidden).astype(mx.float16) if is_widened else layers[-1](hidden)
        return ops.project(output, hidden)

    @property
    def opaque_step(self) -> str | None:
        """A step that is not made of primitives, in words."""
        if self.dropout is not None:
            return "dropout in training mode"
        return None if self.activation_step.is_named else "an activation that is a Python callable"
