"""The errors that users can cause, and the wording that they share."""

import reprlib
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Literal, NamedTuple

KeyPath = tuple[str | int, ...]


class BlockforgeError(ValueError):
    """A mistake in a spec, a file or a call. The message names the cause."""


class UsageError(BlockforgeError):
    """A wrong call, as opposed to a problem in what was checked: exit status 2, not 1."""


class Problem(NamedTuple):
    """One mistake in a spec, at the keys that lead to it from the top of that spec."""

    path: KeyPath
    rule: str
    message: str
    severity: Literal["error", "warning"] = "error"

    def under(self, *keys: str | int) -> "Problem":
        return self._replace(path=(*keys, *self.path))

    def __str__(self) -> str:
        where = f"{dotted(self.path)}: " if self.path else ""
        return f"{self.severity}[{self.rule}] {where}{self.message}"


class SpecError(BlockforgeError):
    """Every problem found in one spec."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def printable(text: str) -> str:
    """One line in which nothing can steer a terminal or a CI log: control codes are spelt out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shown(value: object) -> str:
    """A short repr of a user's value, safe for any size and any characters."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number of more than 38 digits"
    short = reprlib.Repr()
    short.maxstring = short.maxother = 80
    short.maxlevel = 2
    return short.repr(value)


def closest(word: object, choices: Iterable[str]) -> str | None:
    """The choice that `word` is probably a misspelling of."""
    if not isinstance(word, str):
        return None
    return next(iter(get_close_matches(word[:80].lower(), list(choices), n=1, cutoff=0.7)), None)


def suggestion(word: object, choices: Iterable[str]) -> str:
    """What to write instead of `word`: its near spelling, or else all the choices."""
    choices = list(choices)
    near = closest(word, choices)
    return f"did you mean {near!r}?" if near else f"choose from {', '.join(choices)}"
