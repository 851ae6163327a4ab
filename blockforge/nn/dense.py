"""Plain and gated blocks."""

from collections.abc import Callable
from typing import Self

from blockforge.backend import mx, nn
from blockforge.errors import BlockforgeError
from blockforge.nn.block import Block
from blockforge.nn.ffn import FFN
from blockforge.nn.norm import Norm
from blockforge.spec import GatedSpec, PlainSpec, Spec


class DenseBlock(FFN, Block):
    """An FFN whose projections are `nn.Linear` children."""

    _declared: PlainSpec | GatedSpec

    def __init__(
        self,
        spec: PlainSpec | GatedSpec,
        activation: Callable[[mx.array], mx.array] | None = None,
    ) -> None:
        layers: dict[str, nn.Module] = {
            name: nn.Linear(projection.inputs, projection.outputs, bias=projection.bias)
            for name, projection in spec.projections().items()
        }
        if spec.inner_norm:
            layers["inner_norm"] = Norm(spec.inner_norm, spec.inner_dim or 0)
        super().__init__(spec, layers, activation)

    @classmethod
    def from_spec(cls, spec: PlainSpec | GatedSpec) -> Self:
        """An instance of a subclass whose own constructor takes widths."""
        block = cls.__new__(cls)
        DenseBlock.__init__(block, spec)
        return block

    @property
    def spec(self) -> Spec:
        if not self.activation_step.is_named:
            raise BlockforgeError(
                "this block's activation is a Python callable, which a spec cannot hold; "
                "build it with the name of an activation"
            )
        return self.weights_spec

    def __call__(self, x: mx.array) -> mx.array:
        return self.forward(self.checked_input(x))

    def first_layer(self) -> nn.Module:
        return self[self.layer_names[0]]  # type: ignore[no-any-return]
