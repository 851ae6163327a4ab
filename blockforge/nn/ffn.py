"""The module that runs the FFN formula on its child layers, for dense blocks and experts alike."""

from collections.abc import Callable, Mapping
from functools import partial

from blockforge.backend import mx, nn
from blockforge.nn import mlx_primitives
from blockforge.nn.formula import Hidden, feed_forward
from blockforge.spec import DenseSpec

# Below this many rows, sorting them by expert costs more than it saves.
_SORT_FROM_ROWS = 64


class FFN(nn.Module):
    """Owns the projections. They are looked up on each call, as LoRA and sharding replace them."""

    def __init__(
        self,
        spec: DenseSpec,
        layers: Mapping[str, nn.Module],
        activation: Callable[[mx.array], mx.array] | None = None,
    ) -> None:
        """`layers` are the input projections and then the output one, under any names."""
        super().__init__()
        for name, layer in layers.items():
            setattr(self, name, layer)
        if spec.dropout:
            self.dropout = nn.Dropout(spec.dropout)
        # Set directly: a Module would file a tuple among its parameters.
        self.__dict__["layer_names"] = tuple(layers)
        hidden = Hidden.of(spec)
        self.hidden = hidden if activation is None else Hidden(activation, hidden.gated)
        self.inner_dim = spec.inner_dim
        self.widens_output = spec.out_dtype is not None

    def forward(self, x: mx.array, experts: mx.array | None = None) -> mx.array:
        """The FFN of x. With `experts`, x is (rows, dim) and each row has its own expert."""
        return self._in_mlx(x, experts)

    def _in_mlx(self, x: mx.array, experts: mx.array | None = None) -> mx.array:
        layers = [self[name] for name in self.layer_names]
        if experts is None:
            return self._formula(layers, x)
        if len(experts) < _SORT_FROM_ROWS:
            return self._formula([partial(la, indices=experts) for la in layers], x[:, None])[:, 0]
        order = mx.argsort(experts)
        layers = [partial(la, indices=experts[order], sorted_indices=True) for la in layers]
        return self._formula(layers, x[order][:, None])[:, 0][mx.argsort(order)]

    def _formula(self, layers: list[Callable[[mx.array], mx.array]], x: mx.array) -> mx.array:
        *inputs, output = layers

        def finish(hidden: mx.array) -> mx.array:
            if "dropout" in self:
                hidden = self.dropout(hidden)
            return output(hidden.astype(mx.float32) if self.widens_output else hidden)

        result: mx.array = feed_forward(self.hidden, mlx_primitives, [*inputs, finish], x)
        return result

    def _extra_repr(self) -> str:
        return f"activation={self.hidden.activation}"
