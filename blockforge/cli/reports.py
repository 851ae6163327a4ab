"""The three forms of `validate`'s output."""

import unicodedata
from collections.abc import Callable, Sequence
from itertools import accumulate

from blockforge.cli.terminal import emit_json, paint
from blockforge.config.diagnostics import Diagnostic
from blockforge.errors import printable

_JSON_KEYS = ("file", "line", "column", "severity", "rule", "message")
_IN_MESSAGE = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_IN_PROPERTY = _IN_MESSAGE | {":": "%3A", ",": "%2C"}


def _as_text(diagnostics: Sequence[Diagnostic]) -> None:
    for one in diagnostics:
        print(paint(one.location, "bold"), paint(one.label, one.severity), paint(one.message, None))
        if any(one.excerpt):
            _print_excerpt(one)


def _print_excerpt(one: Diagnostic) -> None:
    # The parts are escaped together, since a CI command may span two of them.
    before, through_mistake, line = (
        printable(text.replace("\t", " ")) for text in accumulate(one.excerpt)
    )
    start, end = _columns(before), _columns(through_mistake)
    number = f"{one.line:>5}"
    print(paint(f"{number} |", "dim"), line.rstrip())
    carets = paint("^" * max(end - start, 1), one.severity)
    print(paint(f"{' ' * len(number)} |", "dim"), " " * start + carets)


def _columns(text: str) -> int:
    """The width on a terminal: two for a wide character, and none for a combining accent."""
    visible = (char for char in text if unicodedata.category(char) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)


def _as_json(diagnostics: Sequence[Diagnostic]) -> None:
    emit_json([{key: getattr(one, key) for key in _JSON_KEYS} for one in diagnostics])


def _as_annotations(diagnostics: Sequence[Diagnostic]) -> None:
    for one in diagnostics:
        file, message = _escaped(one.file, _IN_PROPERTY), _escaped(one.message, _IN_MESSAGE)
        place = f"file={file},line={one.line},col={one.column},title={one.rule}"
        print(f"::{one.severity} {place}::{message}")


def _escaped(text: str, codes: dict[str, str]) -> str:
    return printable(text.translate(str.maketrans(codes)))


FORMATS: dict[str, Callable[[Sequence[Diagnostic]], None]] = {
    "text": _as_text,
    "json": _as_json,
    "github": _as_annotations,
}
