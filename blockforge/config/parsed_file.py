"""A config file: its text, its documents, and the line and column of any place in it."""

import json
import os
import re
from array import array
from bisect import bisect_right

from blockforge.config.diagnostics import ConfigError, Diagnostic
from blockforge.config.syntax import json_documents, yaml_documents
from blockforge.config.tree import ListNode, Span, Unreadable, span_at
from blockforge.errors import Problem

MAX_FILE_BYTES = 32 * 2**20
SUFFIXES = (".yaml", ".yml", ".json")

_LINE_END = re.compile(r"\n|\r(?!\n)")
_EXCERPT_WIDTH = 100  # of each part, as a whole JSON file may be one line


def advice_for_weights(file: str) -> str | None:
    """What to say of a file of weights that was given as a spec. None for any other file."""
    ways_on = {
        ".safetensors": "pass it as --weights or --checkpoint, or to load()",
        ".gguf": "print its spec with `blockforge import`, or pass it to from_pretrained()",
    }
    way_on = ways_on.get(os.path.splitext(file)[1])
    return way_on and f"holds weights, not a spec; {way_on}"


class ParsedFile:
    """`error` says why a file has no documents. One that can't be opened raises ConfigError."""

    def __init__(self, file: str) -> None:
        self.file, self.text = file, ""
        self._line_starts = array("I", [0])  # filled in on demand, up to `_indexed`
        self._indexed = 0
        self.documents = ListNode()
        self.error: Diagnostic | None = None
        try:
            if advice := advice_for_weights(file):
                raise Unreadable("unreadable", f"the file {advice}")
            with open(file, "rb") as stream:
                # Asking for the whole limit at once would allocate it for every small file.
                data = stream.read(2**16)
                data += stream.read(MAX_FILE_BYTES) if len(data) == 2**16 else b""
            self._decode(data)
            read = json_documents if file.lower().endswith(".json") else yaml_documents
            self.documents = read(self.text)
        except OSError as error:
            problem = Problem((), "unreadable", error.strerror or str(error))
            raise ConfigError(self.diagnostic(problem)) from None
        except Unreadable as error:
            span = None if error.offset is None else (error.offset, error.offset + 1)
            self.error = self.diagnostic(Problem((), error.rule, str(error)), span)

    def _decode(self, data: bytes) -> None:
        encoding = json.detect_encoding(data)
        self.text = data.decode(encoding, "replace")
        if len(data) > MAX_FILE_BYTES:
            raise Unreadable("limit", f"the file is past the limit of {MAX_FILE_BYTES >> 20} MiB")
        try:
            data.decode(encoding)
        except UnicodeDecodeError as error:
            byte = f"0x{error.object[error.start]:02x}"
            message = f"byte {byte} is not valid {error.encoding.upper()}; save the file as UTF-8"
            valid = error.object[: error.start].decode(error.encoding).removeprefix("\ufeff")
            raise Unreadable("unreadable", message, len(valid)) from None

    def position(self, offset: int) -> tuple[int, int]:
        """The line and the column, both from 1."""
        if offset > self._indexed:
            breaks = _LINE_END.finditer(self.text, self._indexed, offset + 1)
            self._line_starts.extend(one.end() for one in breaks if one.start() < offset)
            self._indexed = offset
        line = bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1

    def diagnostic(self, problem: Problem, span: Span | None = None) -> Diagnostic:
        """The problem at this span, or else about the file as a whole."""
        start, end = span or (0, 0)
        line, column = self.position(start)
        before = self.text[start - min(column - 1, _EXCERPT_WIDTH) : start]
        before = before if column <= _EXCERPT_WIDTH + 1 else f"...{before}"
        rest = re.split("[\r\n]", self.text[start : start + 2 * _EXCERPT_WIDTH], maxsplit=1)[0]
        width = min(end - start, _EXCERPT_WIDTH)
        excerpt = (before, rest[:width], rest[width:]) if span else ("", "", "")
        severity, rule = problem.severity, problem.rule
        return Diagnostic(self.file, line, column, severity, rule, problem.text, excerpt)

    def span_of(self, document: int, problem: Problem) -> Span | None:
        """Where a problem lies, given its path from the top of a document."""
        if problem.key is None:
            return span_at(self.documents, (document, *problem.path))
        return span_at(self.documents, (document, *problem.path, problem.key), of_key=True)
