"""Printing: results to stdout, remarks to stderr, and users' text always escaped."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, TextIO

from blockforge.errors import printable

_STYLES = {"bold": "1", "dim": "2", "error": "1;31", "good": "1;32", "warning": "1;33"}


def paint(text: str, style: str | None, stream: TextIO | None = None) -> str:
    """One escaped line, in colour if `stream` (by default stdout) is a terminal that wants it."""
    text = printable(text)
    if style and not os.environ.get("NO_COLOR") and _is_terminal(stream or sys.stdout):
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
    return text


def emit(text: str = "", style: str | None = None, stream: TextIO | None = None) -> None:
    """Print a result of any number of lines."""
    for line in text.removesuffix("\n").split("\n"):
        print(paint(line, style, stream), file=stream)


def emit_json(data: object) -> None:
    """Print JSON. `##` can start a command in a CI log, so it is written with an escape."""
    print(json.dumps(data, indent=2).replace("##", "#\\u0023"))


def note(text: str, style: str | None = None) -> None:
    """Print a remark to stderr."""
    sys.stdout.flush()  # keeps the order where both go to one log
    emit(text, style, sys.stderr)


def complain(message: str, severity: Literal["error", "warning"] = "error") -> None:
    # Diagnostics already say how severe they are.
    if "error[" not in message and "warning[" not in message:
        print(paint(f"{severity}: ", severity, sys.stderr), end="", file=sys.stderr)
    emit(message, stream=sys.stderr)


def table(rows: Iterable[Sequence[object]], align: str, header: Sequence[str] = ()) -> None:
    """Print aligned columns. `align` has a `<` or a `>` for each."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = (f"{cell:{to}{width}}" for cell, to, width in zip(line, align, widths, strict=True))
        emit("  ".join(cells).rstrip(), "bold" if header and number == 0 else None)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def readable_count(count: int) -> str:
    """135266304 as 135.3M."""
    return _scaled(count, 1000, ("", "K", "M", "B", "T"))


def readable_bytes(count: int) -> str:
    """541065216 as 516.0 MiB."""
    return _scaled(count, 1024, (" B", " KiB", " MiB", " GiB", " TiB", " PiB"))


def _scaled(number: float, step: int, units: Sequence[str]) -> str:
    power = 0
    while round(number, 1) >= step and power < len(units) - 1:
        number, power = number / step, power + 1
    return f"{number:,.{1 if power else 0}f}{units[power]}"


@contextmanager
def progress(label: str) -> Iterator[Callable[[str], None]]:
    """Show a label and the time taken on a terminal. Yields a function that changes the label."""
    if not _is_terminal(sys.stderr):
        yield lambda text: None
        return
    from rich.console import Console
    from rich.progress import Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        task = display.add_task(printable(label))
        yield lambda text: display.update(task, description=printable(text))


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"
