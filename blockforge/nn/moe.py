"""The mixture of experts: one module for every family."""

from blockforge import dispatch
from blockforge.backend import mx
from blockforge.nn import routing
from blockforge.nn.block import Block, reset_children
from blockforge.nn.ffn import FFN
from blockforge.nn.layers import ExpertLinear, Router
from blockforge.spec import MoESpec


class Experts(FFN):
    """Stacked FFNs."""

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        """The output of each token's experts: (..., top_k, dim_out) for indices (..., top_k).

        x is (..., dim), or (..., top_k, dim) to give each of a token's experts its own input.
        """
        if x.ndim == indices.ndim:
            # On CUDA, gather_mm's weight gradient is wrong for rows that share their memory.
            x = mx.contiguous(mx.broadcast_to(x[..., None, :], (*indices.shape, x.shape[-1])))
        y = self.forward(x.reshape(indices.size, x.shape[-1]), mx.stop_gradient(indices.flatten()))
        return y.reshape(*indices.shape, y.shape[-1])

    def reset_parameters(self) -> None:
        reset_children(self)


class MoE(Block):
    """`router` picks among the stacked `experts`; `shared`, if present, runs on every token."""

    _declared: MoESpec

    def __init__(self, spec: MoESpec, shared: Block | None) -> None:
        super().__init__()
        self._declared = spec
        projections = spec.projections()
        self.router = Router(projections["router"])
        if spec.selection_bias:
            self.router.selection_bias = mx.zeros(spec.num_experts)
            # It has no gradient, and weight decay must not wear it down.
            self.router.freeze(keys="selection_bias")
        names = spec.expert.projections()
        layers = {name: ExpertLinear(projections[f"experts.{name}"]) for name in names}
        self.experts = Experts(spec.expert, layers)
        if shared is not None:
            self.shared = shared
        if spec.shared_gate:
            self.shared_gate = Router(projections["shared_gate"])

    def __call__(self, x: mx.array) -> mx.array:
        spec = self._declared
        return dispatch.run_mixture(self._mix, self.checked_input(x), spec.top_k, spec.num_experts)

    def _mix(self, x: mx.array) -> mx.array:
        indices, weights = self.route(x)
        if self._declared.weight_on == "input":
            scaled = x[..., None, :] * weights[..., None].astype(x.dtype)
            y = self.experts(scaled, indices).sum(axis=-2)
        else:
            outputs = self.experts(x, indices)
            y = (outputs * weights[..., None].astype(outputs.dtype)).sum(axis=-2)
        if "shared" not in self:
            return y
        shared: mx.array = self.shared(x)
        if "shared_gate" in self:
            shared = shared * mx.sigmoid(_logits_of(self.shared_gate, x, 1)).astype(shared.dtype)
        return y + shared

    def route(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """Each token's experts, best first, and their float32 weights: both (..., top_k)."""
        return self._choose(self._logits(x))

    def load_balancing_loss(self, x: mx.array) -> mx.array:
        """The Switch Transformer loss for these tokens: `top_k` at an even load, more otherwise."""
        logits = self._logits(x)
        return routing.load_balancing_loss(self._declared, logits, self._choose(logits)[0])

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if "selection_bias" in self.router:
            self.router.selection_bias = mx.zeros_like(self.router.selection_bias)

    def first_layer(self) -> Router:
        return self.router

    def _logits(self, x: mx.array) -> mx.array:
        return _logits_of(self.router, self.checked_input(x), self._declared.num_experts)

    def _choose(self, logits: mx.array) -> tuple[mx.array, mx.array]:
        return routing.choose(self._declared, logits, self.router.get("selection_bias"))

    def _extra_repr(self) -> str:
        return f"top_k={self._declared.top_k}, score={self._declared.score}"


def _logits_of(router: Router, x: mx.array, outputs: int) -> mx.array:
    return dispatch.run(router, dispatch.OneLayer(float32_result=True), [router], x, None, outputs)
