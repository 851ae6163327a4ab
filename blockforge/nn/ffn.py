"""The module that runs the FFN formula on its child layers, for dense blocks and experts alike."""

from collections.abc import Callable, Mapping
from itertools import cycle

from blockforge import dispatch
from blockforge.backend import mx, nn
from blockforge.nn.formula import ActivationStep, FFNFormula
from blockforge.spec import DenseSpec, GatedSpec


class FFN(nn.Module):
    """Owns the projections. They are looked up on each call, as LoRA and sharding replace them."""

    _declared: DenseSpec
    # From each projection of the spec, and any `inner_norm`, to the name of its layer. In a patched
    # model the names are the model's own, whatever they suggest, and gate and up may be one layer.
    roles: dict[str, str]
    layer_names: tuple[str, ...]  # the input layers, gate first, and then the output layer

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
        # Set directly, or MLX would take a dict or tuple for parameters.
        self.__dict__.update(roles=roles, layer_names=tuple(names))
        self._hidden_width = (spec.inner_dim or 0) * len(spec.input_names)
        self._declared = spec
        self._named_step = ActivationStep.of(spec) if activation is None else None
        if activation is not None:
            self.activation = activation  # a module becomes a child, so its weights are trained

    @property
    def activation_step(self) -> ActivationStep:
        if self._named_step is not None:
            return self._named_step
        return ActivationStep(self.activation, isinstance(self._declared, GatedSpec))

    def has_float32_result(self, dtype: mx.Dtype) -> bool:
        """Whether the last projection works in float32, for an input of this dtype."""
        spec = self._declared
        return bool(spec.out_dtype) or (spec.overflows_float16 and dtype == mx.float16)

    def forward(self, x: mx.array, experts: mx.array | None = None) -> mx.array:
        """The FFN of x. With `experts`, x is (rows, dim) and each row has its own expert."""
        dropout = self.dropout if "dropout" in self and self.dropout.training else None
        layers = self._layers()
        if has_norm := "inner_norm" in self.roles:
            layers.append(self[self.roles["inner_norm"]])
        float32_result = self.has_float32_result(x.dtype)
        formula = FFNFormula(self.activation_step, float32_result, dropout, has_norm)
        return dispatch.run(self, formula, layers, x, experts, self._hidden_width)

    def _layers(self) -> list[nn.Module]:
        return [self[name] for name in self.layer_names]

    def _extra_repr(self) -> str:
        return f"activation={self.activation_step.activation}"
