"""Noticing that some code drew random numbers, and undoing the draw."""

from contextlib import suppress
from typing import Any

from blockforge.backend import mx
from blockforge.plain_mlx.assumptions import assumption


def current_key() -> Any:
    """The key of the next draw. A draw replaces it with another object."""
    state: Any = mx.random.state
    return state[0]


def rewind_to(key: Any) -> None:
    """Undo the draws since `key` was current. Inside `mx.compile` that may not be possible."""
    if current_key() is not key:
        with suppress(ValueError):  # the key has no value yet
            high, low = key.tolist()
            mx.random.seed(high << 32 | low)  # a key is its seed's two halves


@assumption("gradients of long sequences take more memory, and `patch` swaps nothing")
def draws_replace_the_key() -> bool:
    """Whether comparing `current_key()` by identity tells if there was a draw."""
    key = current_key()
    same_without_draw = current_key() is key
    mx.random.uniform()
    replaced = current_key() is not key
    rewind_to(key)
    return same_without_draw and replaced
