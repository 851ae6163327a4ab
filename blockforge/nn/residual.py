"""The residual block."""

from functools import partial

from blockforge import dispatch
from blockforge.backend import mx, nn
from blockforge.nn.block import Block
from blockforge.nn.modulation import AddBranchStep, ModulateStep, checked_modulation
from blockforge.nn.moe import MoE
from blockforge.nn.norm import Norm
from blockforge.plain_mlx.primitives import elementwise
from blockforge.spec import ResidualSpec


class LayerScale(nn.Module):
    """Holds the vector that multiplies a residual block's branch."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = mx.ones(dim)

    def reset_parameters(self) -> None:
        self.weight = mx.ones_like(self.weight)


class Residual(Block):
    """`x + gate * ffn(norm(x) * (1 + scale) + shift)`, with the parts that the spec has."""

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
        """The block's result, in the dtype that it would have without a modulation.

        Args:
            x: The tokens, `(..., dim)`.
            shift, scale, gate: Just those that the spec's `modulation` lists. Each is `(dim,)`,
                or `(batch, dim)` with one vector for each sample, or has x's number of axes,
                each of x's size or of size 1.

        Raises:
            BlockforgeError: If one of them is missing, is not listed, or has another shape.

        Example:
            >>> y = block(x, shift=shift, scale=scale, gate=gate)
        """
        x = self.checked_input(x)
        if shift is None and scale is None and gate is None and not self._declared.modulation:
            return dispatch.run_steps(self._steps, x)
        given = {"shift": shift, "scale": scale, "gate": gate}
        modulation = checked_modulation(self._declared.modulation_names, given, x.shape)
        return dispatch.run_steps(partial(self._steps, **modulation), x)

    def ffn_input(
        self, x: mx.array, shift: mx.array | None = None, scale: mx.array | None = None
    ) -> mx.array:
        """What the FFN is given, for a shift and a scale that are checked and have x's axes."""
        if shift is None and scale is None:
            return self.norm(x) if self._declared.has_norm_before_ffn else x
        given = {name: a for name, a in (("shift", shift), ("scale", scale)) if a is not None}
        step = ModulateStep(tuple(given), mx.result_type(x, self.norm.get("weight", x)))
        norm, count = self.norm, len(given)

        def modulated(x: mx.array, *arrays: mx.array) -> mx.array:
            return elementwise(step, norm.unrounded(x, *arrays[count:]), *arrays[:count])

        parameters = [norm[name] for name in ("weight", "bias") if name in norm]
        return dispatch.run_widened(modulated, x, *given.values(), *parameters)

    def _steps(
        self,
        x: mx.array,
        shift: mx.array | None = None,
        scale: mx.array | None = None,
        gate: mx.array | None = None,
    ) -> mx.array:
        spec = self._declared
        branch = self.ffn(self.ffn_input(x, shift, scale))
        if spec.placement in ("output", "sandwich"):
            branch = self[spec.norm_names[-1]](branch)
        if gate is None and not spec.layer_scale:
            y = x + (branch if spec.scale == 1 else spec.scale * branch)
        else:
            factors = [self.layer_scale.weight] if spec.layer_scale else []
            factors += [] if gate is None else [gate]
            add_branch = partial(elementwise, AddBranchStep(spec.scale))
            y = dispatch.run_widened(add_branch, x, branch, *factors)
        return self.norm(y) if spec.placement == "post" else y

    def first_layer(self) -> nn.Module:
        return self.norm

    def _extra_repr(self) -> str:
        names = ", ".join(self._declared.modulation_names)
        return f"placement={self._declared.placement}" + f", modulation=[{names}]" * bool(names)


class ResidualMoE(Residual):
    """A residual block around a mixture.

    Its methods take what the block takes: the input before the norm, and any modulation. The gate
    has no part in the routing, and may be left out.
    """

    ffn: MoE

    def route(self, x: mx.array, **modulation: mx.array) -> tuple[mx.array, mx.array]:
        """Each token's experts, best first, and their float32 weights: both (..., top_k)."""
        return self.ffn.route(self._routed_input(x, modulation))

    def load_balancing_loss(self, x: mx.array, **modulation: mx.array) -> mx.array:
        """The mixture's balancing loss for these tokens."""
        return self.ffn.load_balancing_loss(self._routed_input(x, modulation))

    def _routed_input(self, x: mx.array, given: dict[str, mx.array]) -> mx.array:
        x, listed = self.checked_input(x), self._declared.modulation_names
        checked = checked_modulation(listed, given, x.shape, optional=("gate",))
        return self.ffn_input(x, checked.get("shift"), checked.get("scale"))
