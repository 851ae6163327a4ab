"""The module that runs the FFN formula on its child layers, for dense blocks and experts alike."""

from collections.abc import Callable, Mapping
from itertools import cycle

from blockforge import dispatch
from blockforge.backend import mx, nn
from blockforge.nn.formula import ActivationStep, FFNFormula
from blockforge.spec import DenseSpec


class FFN(nn.Module):
    """Owns the projections. They are looked up on each call, as LoRA and sharding replace them."""

    _declared: DenseSpec
    # From each projection of the spec, and any `inner_norm`, to the name of its layer. In a patched
    # model the names are the model's own, whatever they suggest, and gate and up may be one layer.
    roles: dict[str, str]
    layer_names: tuple[str, ...]  # the input layers, gate first, and then the output layer
    _formula: FFNFormula  # that of most calls. Making it for each would slow a tiny one

    def __init__(
        self,
        spec: DenseSpec,
        layers: Mapping[str, nn.Module],
        activation: Callable[[mx.array], mx.array] | None = None,
    ) -> None:
        """`layers` are the input projections, gate first, the output one, and any inner norm."""
        super().__init__()
        for name, layer in layers.items():
            setattr(self, name, layer)
        if spec.dropout:
            self.dropout = nn.Dropout(spec.dropout)
        names = list(layers)
        norm = {"inner_norm": names.pop()} if spec.inner_norm else {}
        *inputs, output = names
        roles = dict(zip(spec.input_names, cycle(inputs))) | {spec.output_name: output} | norm
        formula = FFNFormula(ActivationStep.of(spec), has_inner_norm=bool(norm))
        # Set directly, or MLX would take a dict or tuple for parameters.
        self.__dict__.update(roles=roles, layer_names=tuple(names), _formula=formula)
        self._hidden_width = (spec.inner_dim or 0) * len(spec.input_names)
        self._weights_per_input = self._hidden_width + (spec.inner_dim or 0)
        self._declared = spec
        self._has_own_activation = activation is not None
        if activation is not None:
            self.activation = activation  # a module becomes a child, so its weights are trained

    @property
    def activation_step(self) -> ActivationStep:
        if self._has_own_activation:
            return ActivationStep(self.activation, self._formula.activation_step.gated)
        return self._formula.activation_step

    def forward(self, x: mx.array, experts: mx.array | None = None) -> mx.array:
        """The FFN of x. With `experts`, x is (rows, dim) and each row has its own expert."""
        formula, layers, spec = self._formula, self._layers(), self._declared
        if self._has_own_activation:
            formula = formula._replace(activation_step=self.activation_step)
        if "dropout" in self and self.dropout.training:
            formula = formula._replace(dropout=self.dropout)
        if spec.out_dtype or (spec.overflows_float16 and x.dtype == mx.float16):
            formula = formula._replace(float32_result=True)
        if formula.has_inner_norm:
            layers.append(self[self.roles["inner_norm"]])
        return dispatch.run(
            self, formula, layers, x, experts, self._weights_per_input, self._hidden_width
        )

    def _layers(self) -> list[nn.Module]:
        return list(map(self.__getitem__, self.layer_names))

    def _extra_repr(self) -> str:
        return f"activation={self.activation_step.activation}"
