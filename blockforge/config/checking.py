"""Checking a file: every spec in it, and every problem at its line."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from blockforge.config import finding
from blockforge.config.diagnostics import Diagnostic
from blockforge.config.duplicates import Repeat, duplicates_around, duplicates_within
from blockforge.config.parse import check_spec
from blockforge.config.references import References
from blockforge.config.source import Source
from blockforge.config.tree import Unresolved
from blockforge.errors import KeyPath, Problem, closest, dotted, listed, shown
from blockforge.spec import Spec

_TAKEN_FOR_HOSTS = "this is no type or preset of ours, so it is taken for the host's own value"


class Entry(NamedTuple):
    """One spec as it was written."""

    document: int
    path: KeyPath
    data: Any


class ConfigFile:
    """The specs of a file, by name: those at `key`, or without one, all in the usual places."""

    def __init__(self, source: Source, key: str | None = None, must_hold_spec: bool = True) -> None:
        self.source, self.key = source, key
        candidates = self._search(finding.find_candidates)
        specs = [one for one in candidates if finding.is_spec(one.data, one.path)]
        self._doubtful: list[Entry] = []
        if specs:
            found = {id(one) for one in specs}
            others = (one for one in candidates if id(one) not in found and one.path)
            self._doubtful = [one for one in others if finding.has_form_of_spec(one.data)]
        elif must_hold_spec:
            specs = candidates  # their errors say more than "no spec" would
        self.usual = _named(specs)
        self.entries = self._at(key) if key else self.usual

    def check(self, /, **overrides: Any) -> tuple[dict[str, Spec], list[Diagnostic]]:
        """The valid specs, and all problems in the order of the file."""
        specs, diagnostics = {}, list(self._duplicates())
        for document, path, data in () if self.key else self._doubtful:
            reason = data.reason if isinstance(data, Unresolved) else _TAKEN_FOR_HOSTS
            problem = Problem(path, "unresolved", f"not checked: {reason}", "warning")
            diagnostics.append(self._diagnostic(document, problem))
        checked: dict[int, Spec | None] = {}  # an aliased spec is checked and reported once
        for name, (_, path, data) in self.entries.items():
            problems: list[Problem] = []
            if isinstance(data, Unresolved):
                # Without a key this may as well be the host's own flag or number.
                severity: Literal["error", "warning"] = "error" if self.key else "warning"
                problems = [Problem((), "unresolved", f"not checked: {data.reason}", severity)]
            elif not isinstance(data, dict) or id(data) not in checked:
                spec, problems = check_spec(_without_schema(data, path), **overrides)
                checked[id(data)] = spec
            if spec := checked.get(id(data)):
                specs[name] = spec
            diagnostics += self.locate(name, problems)
        return specs, sorted(dict.fromkeys(diagnostics), key=lambda one: (one.line, one.column))

    def locate(self, name: str, problems: Iterable[Problem]) -> list[Diagnostic]:
        """Problems of the spec with this name, at their lines."""
        document, path, _ = self.entries[name]
        return [self._diagnostic(document, problem.under(*path)) for problem in problems]

    @property
    def names(self) -> list[str]:
        """The entries that can be checked."""
        return [name for name, one in self.entries.items() if not isinstance(one.data, Unresolved)]

    def no_spec(self) -> Diagnostic:
        """The error for a file in which there is nothing to check."""
        if not self.key:
            where = "`type` or `preset` at the top, or a key named `ffn` or ending in `_ffn`"
            if any(isinstance(one, dict) and "model_type" in one for one in self.source.documents):
                where += "; `blockforge import` writes the spec for a model's config.json"
            problem = Problem((), "no-spec", f"no spec in this file; expected {where}")
            return self.stray() or self.source.diagnostic(problem)
        near = closest(self.key, list(self.usual)[:1000])
        advice = f"; did you mean {near!r}?" if near else ""
        advice = advice or (f"; the file has {listed_keys(self.usual)}" if self.usual else "")
        return self.source.diagnostic(
            Problem((), "no-spec", f"no spec at {shown(self.key)}{advice}")
        )

    def stray(self) -> Diagnostic | None:
        """The error for something that looks like a spec but is not where specs are looked for."""
        for number, document in enumerate(self.source.documents):
            for path in finding.find_misplaced(document, (), set()):
                advice = "rename its key to `ffn` or `..._ffn`, or name it with --key or key="
                message = f"no spec in this file, though this looks like one; {advice}"
                return self._diagnostic(number, Problem(path, "no-spec", message))
        return None

    def _search(self, find: Callable[[Any], finding.Found]) -> list[Entry]:
        found = []
        may_refer = "${" in self.source.text or "???" in self.source.text
        for number, document in enumerate(self.source.documents):
            references = References(document)
            for path, data in find(document):
                data = references.resolved(data, path) if may_refer else data
                if not finding.is_flag_or_number(data):
                    found.append(Entry(number, path, data))
        return found

    def _at(self, key: str) -> dict[str, Entry]:
        if key in self.usual:
            return {key: self.usual[key]}
        if found := self._search(lambda document: finding.at_key(document, key)):
            return _named(found)
        number, _, rest = key.partition(".")
        found = self._search(lambda document: finding.at_key(document, rest))
        return _named([entry for entry in found if str(entry.document) == number])

    def _duplicates(self) -> Iterator[Diagnostic]:
        seen: set[int] = set()
        ways: dict[int, set[KeyPath]] = {}
        found: list[Repeat] = []
        for document, path, data in self.entries.values():
            ways.setdefault(document, set()).update(path[: end + 1] for end in range(len(path)))
            found += duplicates_within(data, path, seen)
        for number, document in enumerate(self.source.documents):
            found += duplicates_around(document, (), ways.get(number, set()), not self.key)
        for path, node, duplicate in found:
            place = node.places[duplicate.key]
            first, last = (self.source.position(at[0])[0] for at in (duplicate.place, place))
            message = f"{shown(duplicate.key)} is written on line {first} and again on line {last}"
            problem = Problem(path, "duplicate-key", f"{message}; keep one")
            yield self.source.diagnostic(problem, place[:2])

    def _diagnostic(self, document: int, problem: Problem) -> Diagnostic:
        return self.source.diagnostic(problem, self.source.span_of(document, problem))


def listed_keys(names: Iterable[str]) -> str:
    return listed([repr(name) for name in names], limit=12)


def _named(entries: list[Entry]) -> dict[str, Entry]:
    """By dotted path, after the document's number if several documents hold specs."""
    is_numbered = len({entry.document for entry in entries}) > 1
    named: dict[str, Entry] = {}
    for entry in entries:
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
