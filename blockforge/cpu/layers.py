"""The layers whose arithmetic the kernels know: linear ones, bare or inside mlx-lm's LoRA."""

from functools import cache
from typing import Any

from blockforge.backend import mx, nn

# Exact types, known to compute `x @ weight.T + bias`, each with the one that does so in plain MLX.
# Any other subclass may compute anything.
LINEAR_LAYERS: dict[type, type] = {nn.Linear: nn.Linear, nn.QuantizedLinear: nn.QuantizedLinear}
LORA_ARRAYS = ("lora_a", "lora_b")

_LORA_MODULE = "mlx_lm.tuner.lora"
_LINEAR_ARRAYS = ("weight", "scales", "biases", "bias")


def wraps_linear(layer: Any) -> bool:
    """Whether this is one of mlx-lm's LoRA layers, which call a layer that the kernels know."""
    return type(layer).__module__ == _LORA_MODULE and type(layer.get("linear")) in LINEAR_LAYERS


def why_unknown(layer: Any) -> str | None:
    """Why the kernels can't compute all of a layer, or None if they can."""
    cls: type = type(layer)
    if cls in LINEAR_LAYERS:
        return None
    if not (wraps_linear(layer) and _is_plain_lora(cls)):
        return f"the kernels don't know what a {cls.__name__} layer computes"
    dropout = layer["dropout"]
    is_off = type(dropout) is nn.Dropout and (dropout._p_1 == 1 or not dropout.training)
    is_usual = is_off and isinstance(layer.scale, int | float)
    return None if is_usual else "a LoRA has dropout, or a scale that is no plain number"


def linear_in(layer: nn.Module) -> nn.Module:
    return layer if type(layer) in LINEAR_LAYERS else layer["linear"]


def arrays_of(layer: nn.Module) -> list[tuple[str, mx.array]]:
    linear = linear_in(layer)
    found = [(name, linear[name]) for name in _LINEAR_ARRAYS if name in linear]
    return found if linear is layer else found + [(name, layer[name]) for name in LORA_ARRAYS]


def plain_copy(layer: nn.Module, as_class: type | None = None) -> nn.Module:
    """A copy on the same arrays that runs in plain MLX. It is quicker than `copy.copy`."""
    clone: nn.Module = nn.Module.__new__(as_class or LINEAR_LAYERS.get(type(layer), type(layer)))
    for name, value in layer.items():
        clone[name] = plain_copy(value) if isinstance(value, nn.Module) else value
    vars(clone).update(vars(layer))
    return clone


@cache
def _is_plain_lora(cls: type) -> bool:
    """Another release of mlx-lm may compute something else, so the class is tried once."""
    if cls.__name__ != "LoRALinear":
        return False
    sample: Any = nn.Module.__new__(cls)
    nn.Module.__init__(sample)
    sample.linear, sample.dropout, sample.scale = nn.Identity(), nn.Identity(), 7.0
    sample.lora_a, sample.lora_b = mx.array([[2.0, 3.0]]), mx.array([[5.0], [11.0]])
    try:  # distinct primes, so that no other formula gives this number
        return bool(sample(mx.array([[13.0]])).item() == 13 + 7 * 13 * (2 * 5 + 3 * 11))
    except Exception:  # another release may raise anything
        return False
