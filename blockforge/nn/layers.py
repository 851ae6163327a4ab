"""Linear layers that MLX lacks: a stack of them for experts, and a float32 one for routers."""

import copy
from typing import Any, Self

from blockforge.backend import mx, nn
from blockforge.dispatch import linear_layer
from blockforge.errors import BlockforgeError
from blockforge.plain_mlx.experts import gather_matmul
from blockforge.spec import Packing, Projection, QuantizationSpec


def packing_of(layer: nn.Module) -> Packing | None:
    return Packing(layer.group_size, layer.bits, layer.mode) if "scales" in layer else None


def without_adapter(layer: nn.Module) -> nn.Module:
    """The layer inside a LoRA or DoRA wrapper, or else the layer itself."""
    return layer["linear"] if "lora_a" in layer and "linear" in layer else layer


def input_width(layer: nn.Module) -> int:
    width: int = layer["weight"].shape[-1]
    return width * 32 // layer.bits if "scales" in layer else width


def packed(weight: mx.array, packing: Packing) -> dict[str, mx.array]:
    """The arrays of a quantized layer, by name."""
    return dict(zip(("weight", "scales", "biases"), mx.quantize(weight, *packing), strict=False))


def redraw(layer: nn.Module) -> None:
    """Fresh weights from `nn.Linear`'s distribution, in the layer's own dtype and packing."""
    if not isinstance(layer, nn.Linear | nn.QuantizedLinear | PackableLinear):
        raise BlockforgeError(f"cannot draw fresh weights for a {type(layer).__name__} layer")
    rows, width = layer["weight"].shape[:-1], input_width(layer)
    weight = _uniform(width, (*rows, width))
    packing = packing_of(layer)
    fresh = {"weight": weight} if packing is None else packed(weight, packing)
    if "bias" in layer:
        fresh["bias"] = _uniform(width, rows)
    layer.update({name: array.astype(layer[name].dtype) for name, array in fresh.items()})


def _uniform(width: int, shape: tuple[int, ...]) -> mx.array:
    return mx.random.uniform(-(width**-0.5), width**-0.5, shape)


class PackableLinear(nn.Module):
    """Weights that are float or quantized, under the names that MLX's own layers use."""

    def __init__(self, projection: Projection) -> None:
        super().__init__()
        rows = (*projection.stack, projection.outputs)
        self.weight = _uniform(projection.inputs, (*rows, projection.inputs))
        if projection.bias:
            self.bias = _uniform(projection.inputs, rows)

    def quantized(self, packing: Packing) -> Self:
        if "scales" in self:
            return self
        if misfit := packing.misfit(input_width(self)):
            raise BlockforgeError(misfit)
        layer = copy.deepcopy(self)
        for name, value in (packed(self.weight, packing) | packing._asdict()).items():
            setattr(layer, name, value)
        layer.freeze()
        return layer

    def _packed_operands(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in Packing._fields}
        return {"scales": self["scales"], "biases": self.get("biases"), **settings}

    def _extra_repr(self) -> str:
        shape = (*self.weight.shape[:-1], input_width(self))
        return f"shape={shape}, bias={'bias' in self}, packing={packing_of(self)}"


@linear_layer
class Router(PackableLinear):
    """Logits in float32. It has no `to_quantized`, so that `nn.quantize` leaves it float."""

    def __setitem__(self, name: str, value: Any) -> None:
        # A parent's `set_dtype` never calls ours: it assigns each cast array here.
        if name == "selection_bias" and isinstance(value, mx.array) and value.dtype != mx.float32:
            value = _without_rounding(value, self.get(name))
        super().__setitem__(name, value)

    def __call__(self, x: mx.array) -> mx.array:
        x = x.astype(mx.float32)
        if "scales" in self:
            logits = mx.quantized_matmul(x, self.weight, **self._packed_operands())
        else:
            logits = x @ self.weight.T
        return logits + self.bias if "bias" in self else logits


def _without_rounding(new: mx.array, old: mx.array | None) -> mx.array:
    """`new` in float32, or `old` if `new` is just a cast of it."""
    if old is None or old.shape != new.shape:
        return new.astype(mx.float32)
    is_cast = mx.array_equal(old.astype(new.dtype), new)
    return mx.where(is_cast, old, new.astype(mx.float32))


@linear_layer
class ExpertLinear(PackableLinear):
    """One matrix for each expert. Takes x as (rows, 1, in), and the expert of each row."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        if "scales" in self:
            y = mx.gather_qmm(
                x,
                self.weight,
                rhs_indices=indices,
                sorted_indices=sorted_indices,
                **self._packed_operands(),
            )
        else:
            y = gather_matmul(x, self.weight, indices, sorted_indices)
        return y + self.bias[indices][..., None, :] if "bias" in self else y

    def to_quantized(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        quantize_input: bool = False,
    ) -> Self:
        if quantize_input:
            raise BlockforgeError(
                "experts cannot quantize their input; with quantize_input=True, "
                "give a class_predicate that picks the nn.Linear layers"
            )
        settings = {"group_size": group_size, "bits": bits, "mode": mode}
        return self.quantized(QuantizationSpec.checked(settings).packing())
