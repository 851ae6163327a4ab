"""The other ways in which upstream may use a shift, a scale and a gate.

Each is a change to the arguments, so it can be tried on any module or function.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from blockforge.backend import mx

Arrays = Mapping[str, mx.array]

NEUTRAL = {"shift": 0.0, "scale": 0.0, "gate": 1.0}  # the values that change nothing
PLAIN_SCALE = "scale in place of 1 + scale"


class Slip(NamedTuple):
    needs: set[str]
    change: Callable[[Arrays], Arrays]  # gives the arrays that it replaces


def _swap(first: str, second: str) -> Slip:
    return Slip({first, second}, lambda given: {first: given[second], second: given[first]})


def _of(name: str, function: Callable[[mx.array], mx.array]) -> Slip:
    return Slip({name}, lambda given: {name: function(given[name])})


def _without(*names: str) -> Slip:
    return Slip({*names}, lambda given: {n: mx.full(given[n].shape, NEUTRAL[n]) for n in names})


SLIPS = {
    "shift and scale swapped": _swap("shift", "scale"),
    "scale and gate swapped": _swap("scale", "gate"),
    "shift and gate swapped": _swap("shift", "gate"),
    PLAIN_SCALE: _of("scale", lambda scale: scale - 1),
    "1 + scale in place of scale": _of("scale", lambda scale: 1 + scale),
    "1 + gate in place of gate": _of("gate", lambda gate: 1 + gate),
    "tanh(gate) in place of gate": _of("gate", mx.tanh),
    "sigmoid(gate) in place of gate": _of("gate", mx.sigmoid),
    "the shift added before the scale": Slip(
        {"shift", "scale"}, lambda given: {"shift": given["shift"] * (1 + given["scale"])}
    ),
    **{f"no {name}": _without(name) for name in NEUTRAL},
    "no modulation": _without(*NEUTRAL),
}


def slips_for(names: Collection[str]) -> list[str]:
    """Those that a call with these arguments can have."""
    return [text for text, slip in SLIPS.items() if slip.needs.issubset(names)]


def with_slips(given: Arrays, slips: Iterable[str]) -> dict[str, mx.array]:
    arrays = dict(given)
    for text in slips:
        arrays |= SLIPS[text].change(arrays)
    return arrays
