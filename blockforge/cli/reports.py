"""The three forms of `validate`'s output."""

import json
import unicodedata
from collections.abc import Callable, Sequence

from blockforge.cli.terminal import paint
from blockforge.config.diagnostics import Diagnostic
from blockforge.errors import printable

_JSON_KEYS = ("file", "line", "column", "severity", "rule", "message")
_IN_MESSAGE = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_IN_PROPERTY = _IN_MESSAGE | {":": "%3A", ",": "%2C"}


def _as_text(diagnostics: Sequence[Diagnostic]) -> None:
    for one in diagnostics:
        print(paint(one.location, "bold"), paint(one.label, one.severity), paint(one.message, None))
        before, mistake, after = (printable(part.replace("\t", " ")) for part in one.excerpt)
        if before or mistake or after:
            carets = paint("^" * max(_columns(mistake), 1), one.severity)
            print(paint(f"{one.line:>5} |", "dim"), f"{before}{mistake}{after}".rstrip())
            print(
                paint(f"{'':>{max(5, len(str(one.line)))}} |", "dim"),
                " " * _columns(before) + carets,
            )


def _columns(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(char) in "WF" for char in text)


def _as_json(diagnostics: Sequence[Diagnostic]) -> None:
    records = [{key: getattr(one, key) for key in _JSON_KEYS} for one in diagnostics]
    print(json.dumps(records, indent=2))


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
