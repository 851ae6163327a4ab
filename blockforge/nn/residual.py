"""The residual block."""

from blockforge import dispatch
from blockforge.backend import mx, nn
from blockforge.nn.block import Block
from blockforge.nn.moe import MoE
from blockforge.nn.norm import Norm
from blockforge.spec import ResidualSpec


class Residual(Block):
    """`x + ffn(norm(x))`, or the same parts in another placement."""

    _declared: ResidualSpec
    norm: Norm

    def __init__(self, spec: ResidualSpec, ffn: Block) -> None:
        super().__init__()
        self._declared = spec
        for name in spec.norm_names:
            setattr(self, name, Norm(spec.norm, spec.require_dim()))
        self.ffn = ffn

    def __call__(self, x: mx.array) -> mx.array:
        return dispatch.run_steps(self._steps, self.checked_input(x))

    def _ffn_input(self, x: mx.array) -> mx.array:
        return self.norm(x) if self._declared.placement in ("pre", "sandwich") else x

    def _steps(self, x: mx.array) -> mx.array:
        placement, scale = self._declared.placement, self._declared.scale
        branch = self.ffn(self._ffn_input(x))
        if placement in ("output", "sandwich"):
            branch = self[self._declared.norm_names[-1]](branch)
        y = x + (branch if scale == 1 else scale * branch)
        return self.norm(y) if placement == "post" else y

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
