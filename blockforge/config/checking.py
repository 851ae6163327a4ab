"""Checking a file: every spec in it, and every problem at its line."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from operator import getitem
from typing import Any, Literal, NamedTuple

from blockforge.config import finding
from blockforge.config.diagnostics import ConfigError, Diagnostic
from blockforge.config.duplicates import DuplicateAt, duplicates_around, duplicates_within
from blockforge.config.parse import check_spec
from blockforge.config.parsed_file import ParsedFile
from blockforge.config.recognizing import mentions_spec
from blockforge.config.references import References
from blockforge.config.tree import Unresolved
from blockforge.errors import KeyPath, Problem, closest, dotted, listed, shown
from blockforge.spec import Spec

_TAKEN_FOR_HOSTS = "this names no type or preset of blockforge, so it is left to the host"


class WrittenSpec(NamedTuple):
    """A spec's data, not yet checked, and where it is in its file."""

    document: int
    path: KeyPath
    data: Any


class ConfigFile:
    """The specs of a file, by name: those at `key`, or without one, all in the usual places.

    Without `must_hold_spec` the file may be another program's, and is then no error.
    """

    def __init__(self, file: str, key: str | None = None, must_hold_spec: bool = True) -> None:
        self.parsed, self.key = ParsedFile(file), key
        if self.parsed.error and (must_hold_spec or mentions_spec(self.parsed.text)):
            raise ConfigError(self.parsed.error)
        candidates = self._search(finding.find_candidates)
        specs, others = list[WrittenSpec](), list[WrittenSpec]()
        for one in candidates:
            (specs if finding.is_spec(one.data, one.path) else others).append(one)
        if must_hold_spec and not specs:
            specs, others = others, []  # their errors say more than "no spec" would
        self._skipped = others if specs and not key else []
        self._in_usual_places = _named(specs)
        self._written = self._at(key) if key else self._in_usual_places

    def check(self, /, **overrides: Any) -> tuple[dict[str, Spec], list[Diagnostic]]:
        """The valid specs, and all problems in the order of the file."""
        specs, diagnostics = {}, [*self._duplicates(), *self._skipped_warnings()]
        checked: dict[int, Spec | None] = {}  # an aliased spec is checked and reported once
        for name, (_, path, data) in self._written.items():
            problems: list[Problem] = []
            if isinstance(data, Unresolved):
                # Unless a key names it, the value may be the host's own flag or number.
                severity: Literal["error", "warning"] = "error" if self.key else "warning"
                problems = [Problem((), "unresolved", f"not checked: {data.reason}", severity)]
            elif not isinstance(data, dict) or id(data) not in checked:
                spec, problems = check_spec(_without_schema(data, path), **overrides)
                checked[id(data)] = spec
            if spec := checked.get(id(data)):
                specs[name] = spec
            diagnostics += self.diagnostics_for(name, problems)
        return specs, sorted(dict.fromkeys(diagnostics), key=lambda one: (one.line, one.column))

    def diagnostics_for(self, name: str, problems: Iterable[Problem]) -> list[Diagnostic]:
        """Problems of the spec with this name, at their lines."""
        document, path, _ = self._written[name]
        return [self._diagnostic(document, problem.under(*path)) for problem in problems]

    def layer_count(self, name: str) -> int | None:
        """How many layers use this spec, if it stands beside `prefix` and a list of `layers`."""
        document, path, _ = self._written[name]
        holder = reduce(getitem, path[:-1], self.parsed.documents[document])
        layers = holder.get("layers") if isinstance(holder, dict) and "prefix" in holder else None
        is_numbers = isinstance(layers, list) and all(type(layer) is int for layer in layers)
        return len(set(layers or ())) if is_numbers else None

    @property
    def names(self) -> list[str]:
        """The names of the specs that can be checked."""
        return [name for name, one in self._written.items() if not isinstance(one.data, Unresolved)]

    def no_spec_error(self) -> Diagnostic:
        """The error for a file in which there is nothing to check."""
        if not self.key:
            where = "`type` or `preset` at the top, or a key named `ffn` or ending in `_ffn`"
            if any(isinstance(one, dict) and "model_type" in one for one in self.parsed.documents):
                where += "; `blockforge import` writes the spec for a model's config.json"
            problem = Problem((), "no-spec", f"no spec in this file; expected {where}")
            return self.misplaced_spec_error() or self.parsed.diagnostic(problem)
        names = list(self._in_usual_places)
        advice = f"; the file has {listed([*map(repr, names)], 12)}" if names else ""
        if near := closest(self.key, names[:1000]):
            advice = f"; did you mean {near!r}?"
        return self.parsed.diagnostic(
            Problem((), "no-spec", f"no spec at {shown(self.key)}{advice}")
        )

    def misplaced_spec_error(self) -> Diagnostic | None:
        """The error for something that looks like a spec but is not where specs are looked for."""
        for number, document in enumerate(self.parsed.documents):
            for path in finding.find_misplaced(document, (), set()):
                advice = "rename its key to `ffn` or `..._ffn`, or name it with --key or key="
                message = f"no spec in this file, though this looks like one; {advice}"
                return self._diagnostic(number, Problem(path, "no-spec", message))
        return None

    def _search(self, find: Callable[[Any], finding.Found]) -> list[WrittenSpec]:
        found = []
        may_refer = "${" in self.parsed.text or "???" in self.parsed.text
        for number, document in enumerate(self.parsed.documents):
            references = References(document)
            for path, data in find(document):
                data = references.resolved(data, path) if may_refer else data
                if not finding.is_flag_or_number(data):
                    found.append(WrittenSpec(number, path, data))
        return found

    def _at(self, key: str) -> dict[str, WrittenSpec]:
        if key in self._in_usual_places:
            return {key: self._in_usual_places[key]}
        if found := self._search(lambda document: finding.at_key(document, key)):
            return _named(found)
        number, _, rest = key.partition(".")
        found = self._search(lambda document: finding.at_key(document, rest))
        return _named([entry for entry in found if str(entry.document) == number])

    def _skipped_warnings(self) -> Iterator[Diagnostic]:
        for document, path, data in self._skipped:
            if path and finding.has_form_of_spec(data):
                reason = data.reason if isinstance(data, Unresolved) else _TAKEN_FOR_HOSTS
                problem = Problem(path, "unresolved", f"not checked: {reason}", "warning")
                yield self._diagnostic(document, problem)

    def _duplicates(self) -> Iterator[Diagnostic]:
        seen: set[int] = set()
        spec_paths: dict[int, set[KeyPath]] = {}
        found: list[DuplicateAt] = []
        for document, path, data in self._written.values():
            spec_paths.setdefault(document, set()).update(
                path[: end + 1] for end in range(len(path))
            )
            found += duplicates_within(data, path, seen)
        for number, document in enumerate(self.parsed.documents):
            found += duplicates_around(document, (), spec_paths.get(number, set()), not self.key)
        for path, node, duplicate in found:
            place = node.spans[duplicate.key]
            first, last = (self.parsed.position(at[0])[0] for at in (duplicate.spans, place))
            message = f"{shown(duplicate.key)} is written on line {first} and again on line {last}"
            problem = Problem(path, "duplicate-key", f"{message}; keep one")
            yield self.parsed.diagnostic(problem, place[:2])

    def _diagnostic(self, document: int, problem: Problem) -> Diagnostic:
        return self.parsed.diagnostic(problem, self.parsed.span_of(document, problem))


def _named(found: list[WrittenSpec]) -> dict[str, WrittenSpec]:
    """Name each by its dotted path, with its document's number first if several hold specs."""
    is_numbered = len({entry.document for entry in found}) > 1
    named: dict[str, WrittenSpec] = {}
    for entry in found:
        name = dotted((entry.document, *entry.path) if is_numbered else entry.path)
        while name in named:  # `a.b: {ffn: ...}` beside `a: {b: {ffn: ...}}`
            name += f"#{len(named)}"
        named[name] = entry
    return named


def _without_schema(data: Any, path: KeyPath) -> Any:
    """`$schema` at the top is how a JSON file names its schema to an editor."""
    if path or "$schema" not in data:
        return data
    return {key: value for key, value in data.items() if key != "$schema"}
