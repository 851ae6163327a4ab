"""The `modulation` of a residual spec: the arrays that each call is given, and their shapes."""

from collections.abc import Sequence, Set
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from blockforge.errors import BlockforgeError, Problem, SpecError, invalid, shown, suggestion
from blockforge.spec.base import Shape
from blockforge.spec.scalars import lower_case

MODULATIONS = ("shift", "scale", "gate")
_ALL = f"[{', '.join(MODULATIONS)}]"


def _in_usual_order(value: Any) -> tuple[str, ...]:
    """The listed names. Their order means nothing, so equal specs must not differ in it."""
    if isinstance(value, str | bytes) or not isinstance(value, Sequence | Set):
        words = value.lower().replace(",", " ").split() if isinstance(value, str) else []
        is_names = words and all(word in MODULATIONS for word in words)
        advice = f"write [{', '.join(words[:3])}]" if is_names else f"list some or all of {_ALL}"
        advice = "leave it out, or write null" if value is False else advice
        raise invalid("wrong-type", f"expected a list, not {shown(value)}; {advice}")
    if not value:
        message = f"lists nothing; list some or all of {_ALL}, or leave it out"
        raise invalid("no-effect", message)
    names, problems = [], []
    for index, written in enumerate(list(value)[:10]):
        name = lower_case(written)
        if not (isinstance(name, str) and name in MODULATIONS):
            message = f"can't be {shown(written)}; {suggestion(name, MODULATIONS)}"
            problems.append(Problem((index,), "unknown-value", message))
        elif name in names:
            message = f"{name!r} is listed twice; keep one"
            problems.append(Problem((index,), "duplicate-key", message))
        else:
            names.append(name)
    if problems:
        raise SpecError(*problems)
    return tuple(name for name in MODULATIONS if name in names)


Modulation = Annotated[
    tuple[Literal["shift", "scale", "gate"], ...], BeforeValidator(_in_usual_order)
]


def missing_axes(name: str, given: Shape, of_x: Shape) -> tuple[int, ...]:
    """Where a modulation of the `given` shape needs axes of length 1, to line up with x.

    Raises BlockforgeError if it does not fit x, or would make the result larger.
    """
    axes: tuple[int, ...] = ()
    if len(given) < min(len(of_x), 3) and given[-1:] == of_x[-1:]:
        # They go after the batch. Broadcasting would put them first, and so lay a (batch, dim)
        # array along the tokens.
        axes = tuple(range(len(given) - 1, len(of_x) - 1))
    sizes = (*given[:-1], *[1] * len(axes), *given[-1:])
    if len(sizes) == len(of_x) and all(a in (1, b) for a, b in zip(sizes, of_x, strict=True)):
        return axes
    forms = [f"{of_x[-1:]} for all tokens"]
    if len(of_x) > 2:
        forms.append(f"{(of_x[0], of_x[-1])} for one vector a sample")
    if len(of_x) > 1:
        forms.append(f"{of_x} for one a token, where any axis may be 1")
    raise BlockforgeError(
        f"{name} has shape {given}, and x has {of_x}; it must be {', or '.join(forms)}"
    )
