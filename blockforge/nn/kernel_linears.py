"""MLX's linear layers and embeddings, with their matrix products on the CPU kernels.

Each is a subclass with the same arrays, so saving, quantizing and LoRA treat it as its base.
"""

from typing import Any, TypeVar

from blockforge import dispatch
from blockforge.backend import mx, nn
from blockforge.cpu.layers import LINEAR_LAYERS, plain_copy

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def _to_lora(layer: nn.Module, **settings: Any) -> nn.Module:
    """mlx-lm asks a layer that has this method to make its own LoRA."""
    from blockforge.nn.kernel_lora import KernelLoRALinear

    lora: nn.Module = KernelLoRALinear.from_base(layer, **settings)
    lora.__class__ = KernelLoRALinear  # `from_base` makes one of mlx-lm's own class
    return lora


class KernelLinear(nn.Linear):
    to_lora = _to_lora

    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x) if dispatch.is_too_small(self, x) else dispatch.project(self, x)

    def to_quantized(self, *arguments: Any, **settings: Any) -> Any:
        return on_kernels(super().to_quantized(*arguments, **settings))


class KernelQuantizedLinear(nn.QuantizedLinear):
    to_lora = _to_lora

    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x) if dispatch.is_too_small(self, x) else dispatch.project(self, x)


class KernelEmbedding(nn.Embedding):
    """A model with tied weights uses it as its output head."""

    def as_linear(self, x: mx.array) -> mx.array:
        if dispatch.is_too_small(self, x):
            return super().as_linear(x)  # type: ignore[no-any-return]
        return dispatch.project(plain_copy(self, nn.Linear), x, reported_as=self)

    def to_quantized(self, *arguments: Any, **settings: Any) -> Any:
        return on_kernels(super().to_quantized(*arguments, **settings))


class KernelQuantizedEmbedding(nn.QuantizedEmbedding):
    def as_linear(self, x: mx.array) -> mx.array:
        if dispatch.is_too_small(self, x):
            return super().as_linear(x)  # type: ignore[no-any-return]
        return dispatch.project(plain_copy(self, nn.QuantizedLinear), x, reported_as=self)


KERNEL_CLASSES: dict[type, type] = {
    cls.__bases__[0]: cls
    for cls in (KernelLinear, KernelQuantizedLinear, KernelEmbedding, KernelQuantizedEmbedding)
}
LINEAR_LAYERS.update({KernelLinear: nn.Linear, KernelQuantizedLinear: nn.QuantizedLinear})


def on_kernels(layer: AnyModule) -> AnyModule:
    """The same layer, switched in place if it is of one of MLX's own classes."""
    layer.__class__ = KERNEL_CLASSES.get(type(layer), type(layer))
    return layer
