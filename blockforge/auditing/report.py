"""What `audit` returns."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from blockforge.errors import printable
from blockforge.layouts.names import numbers_in, stack_of
from blockforge.verification.report import rounded

Status = Literal["same", "differs", "missing", "unchecked"]
_HEADER = ("status", "upstream", "port", "error", "cause (values are upstream's)")


class Row(NamedTuple):
    """One FFN of upstream, and what the port has for it."""

    upstream: str
    port: str | None
    status: Status
    error: float | None  # None where there was nothing to run
    cause: str | None


@dataclass(repr=False)
class AuditReport:
    """True if there are rows and all are `same`. It prints as a table."""

    rows: list[Row]

    def __bool__(self) -> bool:
        return bool(self.rows) and all(row.status == "same" for row in self.rows)

    def __repr__(self) -> str:
        if not self.rows:
            return "FAIL: found no FFN in upstream; if they are inline, pass run_upstream="
        alike = defaultdict(list)
        for row in self.rows:
            key = stack_of(row.upstream), stack_of(row.port or ""), row.status, row.cause
            alike[key].append(row)
        lines = [_HEADER[: 4 if self else 5], *map(_cells, alike.values())]
        widths = [max(len(line[column]) for line in lines) for column in range(4)]
        table = ["  ".join(map(str.ljust, line, [*widths, 0])).rstrip() for line in lines]
        return "\n".join(map(printable, [self._verdict(), *table]))

    def _verdict(self) -> str:
        counts = Counter(row.status for row in self.rows)
        total = f"{len(self.rows):,} FFN{'s' * (len(self.rows) != 1)}"
        statuses = ", ".join(f"{status} {count:,}" for status, count in counts.items())
        return f"{'pass' if self else 'FAIL'}: {total} ({statuses})"


def _cells(rows: Sequence[Row]) -> tuple[str, ...]:
    errors = [row.error for row in rows if row.error is not None]
    ports = [row.port for row in rows if row.port is not None]
    return (
        rows[0].status,
        _folded([row.upstream for row in rows]),
        _folded(ports) if ports else "-",
        rounded(max(errors)) if errors else "-",
        rows[0].cause or "",
    )


def _folded(paths: Sequence[str]) -> str:
    """Paths that differ only in their numbers, as `layers.{0-3,7}.mlp`."""
    places = iter(zip(*map(numbers_in, paths), strict=True))
    return re.sub(r"[0-9]+", lambda _: _ranges(sorted(set(next(places)))), paths[0]) or "(model)"


def _ranges(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return "{" + ",".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in runs) + "}"
