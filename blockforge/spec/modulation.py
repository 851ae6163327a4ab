"""The `modulation` of a residual spec: the arrays that each call is given."""

from collections.abc import Sequence, Set
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from blockforge.errors import Problem, SpecError, invalid, shown, suggestion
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
