"""A problem at its place in a file."""

from typing import Literal, NamedTuple

from blockforge.errors import BlockforgeError, printable


class Diagnostic(NamedTuple):
    file: str
    line: int
    column: int
    severity: Literal["error", "warning"]
    rule: str
    message: str
    # The source line in three parts: before the mistake, the mistake, and after it.
    excerpt: tuple[str, str, str] = ("", "", "")

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}:{self.column}:"

    @property
    def label(self) -> str:
        return f"{self.severity}[{self.rule}]"

    def __str__(self) -> str:
        return printable(f"{self.location} {self.label} {self.message}")


class ConfigError(BlockforgeError):
    """Every problem found in one file."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))
