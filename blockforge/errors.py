"""The errors that users can cause, and the wording that they share."""

import re
import reprlib
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from functools import lru_cache
from typing import Literal, NamedTuple

KeyPath = tuple[str | int, ...]

# What starts a command in a CI log: `::` first in a line (GitHub), and anywhere in it `##[`
# (GitHub, Azure), `##vso[` (Azure) or `##teamcity[`. The .NET runners compare text by locale, which
# skips some characters beyond ASCII, so any of those may stand in between.
_CI_COMMAND = re.compile(r"^[^!-~]*:[^ -~]*:|#[^ -~]*#(?:[A-Za-z]|[^ -~])*\[")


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
    key: str | None = None  # the key under `path` to point at, where the key itself is wrong

    def under(self, *keys: str | int) -> "Problem":
        return self._replace(path=(*keys, *self.path))

    @property
    def text(self) -> str:
        return f"{dotted(self.path)}: {self.message}" if self.path else self.message

    def __str__(self) -> str:
        return printable(f"{self.severity}[{self.rule}] {self.text}")


class SpecError(BlockforgeError):
    """Every problem found in one spec."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def invalid(rule: str, message: str, *path: str) -> SpecError:
    return SpecError(Problem(path, rule, message))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def printable(text: str) -> str:
    """One line in which nothing can steer a terminal or a CI log.

    Control codes are written as escapes, and so is the last character of a CI command's opening.
    """
    if not text.isprintable():
        text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return _CI_COMMAND.sub(lambda found: f"{found[0][:-1]}\\x{ord(found[0][-1]):x}", text)


class _ShortRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 80
        self.maxlevel = 2

    def repr1(self, x: object, level: int) -> str:
        if isinstance(x, int) and x.bit_length() > 128:
            return "a number of more than 38 digits"
        # reprlib goes by the exact type's name, and would print the whole of a subclass.
        if isinstance(x, dict):
            return self.repr_dict(x, level)
        return self.repr_list(x, level) if isinstance(x, list) else super().repr1(x, level)


def shown(value: object) -> str:
    """A short repr of a user's value, safe for any size and any characters."""
    return _ShortRepr().repr(value)


def listed(names: Collection[str], limit: int = 6) -> str:
    """The first few of these names, safe to print."""
    some = [name if name.isprintable() else ascii(name) for name in list(names)[:limit]]
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(name[:200] for name in some) + more


def closest(word: object, choices: Iterable[str]) -> str | None:
    """The choice that `word` is probably a misspelling of."""
    return _closest(word[:80].lower(), tuple(choices)) if isinstance(word, str) else None


@lru_cache(maxsize=1024)  # a generated config repeats one mistake in every layer
def _closest(word: str, choices: tuple[str, ...]) -> str | None:
    return next(iter(get_close_matches(word, choices, n=1, cutoff=0.7)), None)


def suggestion(word: object, choices: Iterable[str]) -> str:
    """What to write instead of `word`: its near spelling, or else all the choices."""
    choices = list(choices)
    near = closest(word, choices)
    return f"did you mean {near!r}?" if near else f"choose from {', '.join(choices)}"
