"""Choosing one layer of a model's config."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Protocol, TypeVar

from blockforge.errors import BlockforgeError, shown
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


def choose_among(layers: Sequence[AnyLayer], number: int | None, residual: bool) -> AnyLayer:
    """The layer with this number, which may be left out where all layers are alike."""
    if number is None:
        return _typical_layer(layers, residual)
    by_number = {layer.number: layer for layer in layers}
    if isinstance(number, bool) or not isinstance(number, Integral) or number not in by_number:
        last = len(layers) - 1
        numbers = f"0 to {last}" if layers[-1].number == last else _numbers(list(by_number))
        raise BlockforgeError(
            f"no layer {shown(number)}: this model has {len(layers)}, numbered {numbers}"
        )
    return by_number[number]


def _typical_layer(layers: Sequence[AnyLayer], residual: bool) -> AnyLayer:
    """Any of layers that are alike. If all are refused, one that gives the commonest reason."""
    kinds: dict[Spec | str | None, list[AnyLayer]] = {}
    for layer in layers:
        try:
            kind: Spec | str | None = layer.spec(residual) if layer.has_ffn else None
        except BlockforgeError as error:
            kind = str(error)
        kinds.setdefault(kind, []).append(layer)
    if len(kinds) > 1 and not all(isinstance(kind, str | None) for kind in kinds):
        parts = [
            f"{_numbers([layer.number for layer in alike])}: {_summary(kind)}"
            for kind, alike in kinds.items()
        ]
        raise BlockforgeError(
            f"the layers differ ({'; '.join(parts[:4])}); choose one with --layer or layer="
        )
    return max(kinds.values(), key=lambda alike: (alike[0].has_ffn, len(alike)))[0]


def _numbers(numbers: list[int]) -> str:
    few = numbers if len(numbers) <= 4 else [*numbers[:2], "...", numbers[-1]]
    return ", ".join(map(str, few))


def _summary(kind: Spec | str | None) -> str:
    if kind is None:
        return "no FFN"
    if isinstance(kind, str):
        return "not supported"
    if isinstance(kind, ResidualSpec):
        return f"{_summary(kind.ffn)}, {kind.placement} norm"
    return "moe" if kind.type == "moe" else f"{kind.type}, {kind.inner_dim} wide"
