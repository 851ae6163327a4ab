"""The module that runs the FFN formula on its child layers, for dense blocks and experts alike."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import cycle
from typing import Any

from blockforge.backend import mx, nn
from blockforge.nn import mlx_primitives
from blockforge.nn.accelerated import accelerated
from blockforge.nn.chunking import in_parts, parts_of
from blockforge.nn.formula import Hidden, feed_forward
from blockforge.spec import DenseSpec, GatedSpec

# Below this many rows, sorting them by expert costs more than it saves.
_SORT_FROM_ROWS = 64


@cache  # the kernels know a formula that they have recorded by its identity
def _formula_of(hidden: Hidden) -> Callable[..., Any]:
    return partial(feed_forward, hidden)


class FFN(nn.Module):
    """Owns the projections. They are looked up on each call, as LoRA and sharding replace them."""

    _declared: DenseSpec
    # From each projection of the spec to the name of its layer. In a patched model the names are
    # the model's own, whatever they suggest, and gate and up may be one fused layer.
    roles: dict[str, str]

    def __init__(
        self,
        spec: DenseSpec,
        layers: Mapping[str, nn.Module],
        activation: Callable[[mx.array], mx.array] | None = None,
    ) -> None:
        """`layers` are the input projections, gate first, and then the output one."""
        super().__init__()
        for name, layer in layers.items():
            setattr(self, name, layer)
        if spec.dropout:
            self.dropout = nn.Dropout(spec.dropout)
        *inputs, output = layers
        roles = dict(zip(spec.input_names, cycle(inputs))) | {spec.output_name: output}
        self.__dict__["roles"] = roles  # a Module would file a dict among its parameters
        self._declared = spec
        self._hidden = Hidden.of(spec) if activation is None else None
        if activation is not None:
            self.activation = activation  # a module becomes a child, so its weights are trained

    @property
    def layer_names(self) -> list[str]:
        """The input layers, gate first, and then the output layer."""
        return [*dict.fromkeys(self.roles.values())]

    @property
    def hidden(self) -> Hidden:
        return self._hidden or Hidden(self.activation, isinstance(self._declared, GatedSpec))

    def has_float32_result(self, dtype: mx.Dtype) -> bool:
        """Whether the last projection works in float32, for an input of this dtype."""
        spec = self._declared
        return bool(spec.out_dtype) or (spec.overflows_float16 and dtype == mx.float16)

    def forward(self, x: mx.array, experts: mx.array | None = None) -> mx.array:
        """The FFN of x. With `experts`, x is (rows, dim) and each row has its own expert."""
        layers = self._layers()
        if self.hidden.is_named and not ("dropout" in self and self.dropout.training):
            result = accelerated(
                _formula_of(self.hidden),
                partial(self._in_mlx, experts=experts),
                layers,
                x,
                experts,
                mx.float32 if self.has_float32_result(x.dtype) else None,
            )
            if result is not None:
                return result
        inner_dim = self._declared.inner_dim or 0
        parts = parts_of(x, inner_dim * x.itemsize * (1 + self.hidden.gated))
        if parts is None:
            return self._in_mlx(layers, x, experts)

        def one_part(ffn: FFN, x: mx.array, part: slice) -> mx.array:
            return ffn._in_mlx(ffn._layers(), x, None if experts is None else experts[part])

        # A callable may use arrays that are not among the parameters.
        return in_parts(one_part, self, x, parts, recompute=self.hidden.is_named)

    def _layers(self) -> list[nn.Module]:
        return [self[name] for name in self.layer_names]

    def _in_mlx(self, layers: Sequence[Any], x: mx.array, experts: mx.array | None) -> mx.array:
        if experts is None:
            return self._formula(layers, x)
        if len(experts) < _SORT_FROM_ROWS:
            return self._formula([partial(la, indices=experts) for la in layers], x[:, None])[:, 0]
        order = mx.argsort(experts)
        layers = [partial(la, indices=experts[order], sorted_indices=True) for la in layers]
        return self._formula(layers, x[order][:, None])[:, 0][mx.argsort(order)]

    def _formula(self, layers: Sequence[Callable[[mx.array], mx.array]], x: mx.array) -> mx.array:
        *inputs, output = layers

        def finish(hidden: mx.array) -> mx.array:
            if "dropout" in self:
                hidden = self.dropout(hidden)
            return output(hidden.astype(mx.float32) if self.has_float32_result(x.dtype) else hidden)

        result: mx.array = feed_forward(self.hidden, mlx_primitives, [*inputs, finish], x)
        return result

    def _extra_repr(self) -> str:
        return f"activation={self.hidden.activation}"
