"""Choosing one layer of a model's config."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Protocol, TypeVar

from blockforge.errors import BlockforgeError, shown
from blockforge.families.layers import ModelLayer, layers_of
from blockforge.layouts.location import Location
from blockforge.spec import ResidualSpec, Spec


class Layer(Protocol):
    """One layer of a model, from the table or from upstream's code."""

    @property
    def number(self) -> int: ...

    @property
    def has_ffn(self) -> bool: ...

    def spec(self, residual: bool) -> Spec: ...

    def locations(self, wrappers: Sequence[str] = ("",)) -> Iterator[Location]: ...

    def usual_location(self) -> Location: ...


AnyLayer = TypeVar("AnyLayer", bound=Layer)


def choose_layer(
    config: Mapping[str, Any],
    layer: int | None = None,
    stack: str | None = None,
    residual: bool = False,
) -> ModelLayer:
    """One layer of a family in the table."""
    return choose_among(layers_of(config, stack), layer, residual)


def choose_among(layers: Sequence[AnyLayer], number: int | None, residual: bool) -> AnyLayer:
    """The layer with this number, which may be left out where all layers are alike."""
    if number is None:
        _require_alike(layers, residual)
        return next((layer for layer in layers if layer.has_ffn), layers[0])
    by_number = {layer.number: layer for layer in layers}
    if isinstance(number, bool) or not isinstance(number, Integral) or number not in by_number:
        last = len(layers) - 1
        numbers = f"0 to {last}" if layers[-1].number == last else _numbers(list(by_number))
        raise BlockforgeError(
            f"no layer {shown(number)}: this model has {len(layers)}, numbered {numbers}"
        )
    return by_number[number]


def _require_alike(layers: Sequence[Layer], residual: bool) -> None:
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
