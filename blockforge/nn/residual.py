"""The residual block."""

from functools import partial

from blockforge import dispatch
from blockforge.backend import mx, nn
from blockforge.nn.block import Block
from blockforge.nn.modulation import checked_modulation
from blockforge.nn.moe import MoE
from blockforge.nn.norm import Norm, widened
from blockforge.spec import ResidualSpec


class LayerScale(nn.Module):
    """Holds the vector that multiplies a residual block's branch."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = mx.ones(dim)

    def reset_parameters(self) -> None:
        self.weight = mx.ones_like(self.weight)


class Residual(Block):
    """`x + ffn(norm(x))`, or the same parts in another placement."""

    _declared: ResidualSpec
    norm: Norm

    def __init__(self, spec: ResidualSpec, ffn: Block) -> None:
        super().__init__()
        self._declared = spec
        for name in spec.norm_names:
            setattr(self, name, Norm(spec.norm, spec.require_dim()))
        if spec.layer_scale:
            self.layer_scale = LayerScale(spec.require_dim())
        self.ffn = ffn

    def __call__(
        self,
        x: mx.array,
        *,
        shift: mx.array | None = None,
        scale: mx.array | None = None,
        gate: mx.array | None = None,
    ) -> mx.array:
        x = self.checked_input(x)
        if not self._declared.modulation and shift is None and scale is None and gate is None:
            return dispatch.run_steps(self._steps, x)
        given = {"shift": shift, "scale": scale, "gate": gate}
        modulation = checked_modulation(self._declared.modulation_names, given, x.shape)
        return dispatch.run_steps(partial(self._steps, **modulation), x)

    def _ffn_input(
        self, x: mx.array, shift: mx.array | None = None, scale: mx.array | None = None
    ) -> mx.array:
        if shift is None and scale is None:
            return self.norm(x) if self._declared.has_norm_before_ffn else x
        normed = self.norm.unrounded(x)
        if scale is not None:
            normed = normed * (1 + widened(scale))
        if shift is not None:
            normed = normed + widened(shift)
        return normed.astype(mx.result_type(x, self.norm.get("weight", x)))

    def _steps(
        self,
        x: mx.array,
        shift: mx.array | None = None,
        scale: mx.array | None = None,
        gate: mx.array | None = None,
    ) -> mx.array:
        spec = self._declared
        branch = self.ffn(self._ffn_input(x, shift, scale))
        if spec.placement in ("output", "sandwich"):
            branch = self[spec.norm_names[-1]](branch)
        dtype = mx.result_type(x, branch)
        if spec.layer_scale:
            branch = widened(branch) * widened(self.layer_scale.weight)
        if gate is not None:
            branch = widened(branch) * widened(gate)
        y = (x + (branch if spec.scale == 1 else spec.scale * branch)).astype(dtype)
        return self.norm(y) if spec.placement == "post" else y

    def first_layer(self) -> nn.Module:
        return self.norm

    def _extra_repr(self) -> str:
        return f"placement={self._declared.placement}"


class ResidualMoE(Residual):
    """A residual block around a mixture. Its methods take the block's input, before the norm."""

    ffn: MoE

    def route(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """Each token's experts, best first, and their float32 weights: both (..., top_k)."""
        return self.ffn.route(self._ffn_input(self.checked_input(x)))

    def load_balancing_loss(self, x: mx.array) -> mx.array:
        """The mixture's balancing loss for these tokens."""
        return self.ffn.load_balancing_loss(self._ffn_input(self.checked_input(x)))
