"""The `activation` field, which takes any library's spelling."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from blockforge.activations import ACTIVATIONS, SPELLINGS
from blockforge.errors import closest, invalid, shown

# Names of a whole gated block, which people write where its activation belongs.
GATED_NAMES = {
    "swiglu": "silu",
    "geglu": "gelu",
    "reglu": "relu",
    "glu": "sigmoid",
    "gated_silu": "silu",
    "gated_relu": "relu",
    "gated_gelu": "gelu_tanh",
}


def plain_spelling(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def gated_advice(word: Any) -> str | None:
    """How to write a block that `word` names, such as swiglu."""
    activation = GATED_NAMES.get(plain_spelling(word)) if isinstance(word, str) else None
    return activation and f"it is a gated block; write `type: gated, activation: {activation}`"


def activation_name(value: Any) -> str:
    """Our name for an activation, in any library's spelling."""
    word = plain_spelling(value) if isinstance(value, str) else ""
    if word in SPELLINGS:
        return SPELLINGS[word]
    if gated := gated_advice(word):
        advice = gated
    elif word == "gelu_fast":
        advice = "write gelu_tanh for transformers' gelu_fast, or quick_gelu for MLX's fast GELU"
    elif near := closest(word, SPELLINGS):
        advice = f"did you mean {SPELLINGS[near]!r}?"
    else:
        advice = f"choose from {', '.join(ACTIVATIONS)}"
    raise invalid("unknown-activation", f"no activation {shown(value)}; {advice}")


ActivationName = Annotated[str, BeforeValidator(activation_name)]
