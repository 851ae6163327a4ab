"""What `verify` returns."""

from dataclasses import dataclass, field
from math import isfinite
from typing import NamedTuple


class Match(NamedTuple):
    """A change to the spec or the layout with which the block passes."""

    change: str
    error: float


@dataclass
class Report:
    """True if the block passed. Errors are relative to the largest output, outliers apart."""

    passed: bool
    error: float
    tolerance: float
    dtype: str  # of the capture
    tokens: int
    matches: list[Match] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        side = "within" if self.error <= self.tolerance else "above"
        tokens = f"{self.tokens:,} token{'s' * (self.tokens != 1)}"
        verdict = (
            f"{'pass' if self.passed else 'FAIL'}: error {rounded(self.error, 1)} is {side} the "
            f"tolerance of {rounded(self.tolerance, 1)} ({self.dtype} capture, {tokens})"
        )
        matches = [
            f"matches with {change} (error {rounded(error)}, was {rounded(self.error)})"
            for change, error in self.matches
        ]
        return "\n".join([verdict, *matches, *(f"note: {note}" for note in self.notes)])


def rounded(number: float, decimals: int = 0) -> str:
    if not isfinite(number) or number >= 0.1 or number == 0:
        return f"{number:.2g}"
    return f"{number:.{decimals}e}".replace("e-0", "e-").replace(".0e", "e")
