"""The residual block and its norm."""

from blockforge import dispatch
from blockforge.backend import mx, nn
from blockforge.nn.block import Block
from blockforge.nn.moe import MoE
from blockforge.spec import NormSpec, ResidualSpec


class Norm(nn.Module):
    """An RMS or layer norm that multiplies by `weight + offset`."""

    def __init__(self, spec: NormSpec, dim: int) -> None:
        super().__init__()
        self.spec = spec
        if spec.affine:
            self.weight = mx.zeros(dim)
        if spec.bias:
            self.bias = mx.zeros(dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, start in {"weight": 1 - self.spec.offset, "bias": 0}.items():
            if name in self:
                self[name] = mx.full(self[name].shape, start, self[name].dtype)

    def __call__(self, x: mx.array) -> mx.array:
        weight, bias = self.get("weight"), self.get("bias")
        if weight is None or not self.spec.offset:
            return self._normalize(x, weight, bias)
        # In 16 bits, adding the offset would round away most of a small weight.
        normed = self._normalize(x, weight.astype(mx.float32) + self.spec.offset, bias)
        return normed.astype(mx.result_type(x, weight))

    def _normalize(self, x: mx.array, weight: mx.array | None, bias: mx.array | None) -> mx.array:
        if self.spec.type == "layer":
            return mx.fast.layer_norm(x, weight, bias, self.spec.eps)
        normed = mx.fast.rms_norm(x, weight, self.spec.eps)
        return normed if bias is None else normed + bias

    def _extra_repr(self) -> str:
        return f"{self.spec.type}, eps={self.spec.eps}"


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
