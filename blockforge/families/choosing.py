"""Choosing one layer of a model's config."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from blockforge.errors import BlockforgeError, shown
from blockforge.families.catalog import find_family
from blockforge.families.layers import ModelLayer, layers_of
from blockforge.spec import ResidualSpec, Spec


def choose_layer(
    config: Mapping[str, Any],
    layer: int | None = None,
    stack: str | None = None,
    residual: bool = False,
) -> ModelLayer:
    """The layer with this number, which may be left out where all layers are alike."""
    layers = layers_of(*find_family(config), stack)
    count = len(layers)
    if layer is None:
        _require_alike(layers, residual)
    elif isinstance(layer, bool) or not isinstance(layer, Integral) or layer not in range(count):
        raise BlockforgeError(
            f"no layer {shown(layer)}: this model has {count}, numbered 0 to {count - 1}"
        )
    return layers[layer or 0]


def _require_alike(layers: list[ModelLayer], residual: bool) -> None:
    kinds: dict[Spec | str, list[int]] = {}
    for layer in layers:
        try:
            kinds.setdefault(layer.spec(residual), []).append(layer.number)
        except BlockforgeError as error:
            kinds.setdefault(str(error), []).append(layer.number)
    # Where every layer is refused, the first one's reason says more than a list of layers.
    if len(kinds) > 1 and not all(isinstance(kind, str) for kind in kinds):
        parts = [f"{_numbers(numbers)}: {_summary(kind)}" for kind, numbers in kinds.items()]
        raise BlockforgeError(
            f"the layers differ ({'; '.join(parts[:4])}); choose one with --layer or layer="
        )


def _numbers(numbers: list[int]) -> str:
    few = numbers if len(numbers) <= 4 else [*numbers[:2], "...", numbers[-1]]
    return ", ".join(map(str, few))


def _summary(kind: Spec | str) -> str:
    if isinstance(kind, str):
        return "not supported"
    if isinstance(kind, ResidualSpec):
        return f"{_summary(kind.ffn)}, {kind.placement} norm"
    return "moe" if kind.type == "moe" else f"{kind.type}, {kind.inner_dim} wide"
