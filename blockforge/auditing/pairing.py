"""Finding the port's partner for each FFN of upstream, by the weights alone."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from blockforge.auditing.comparing import compare
from blockforge.auditing.contents import Contents
from blockforge.auditing.fingerprints import fingerprints, likeness, weights_by_holder
from blockforge.auditing.report import Row
from blockforge.auditing.sides import ListedFFN
from blockforge.backend import nn
from blockforge.errors import BlockforgeError
from blockforge.layouts.names import numbers_in, parent_of, stack_of
from blockforge.verification.capture import Floats

_TIE = 1e-6
_INLINE = (
    "the port holds these weights in no FFN module; if the FFN is written inline, "
    "pass a run_port that reaches it"
)


class _Candidate(NamedTuple):
    path: str
    read: Callable[[], Contents]
    fingerprints: Floats
    is_mixture: bool
    is_shared_expert: bool = False


class Pairing:
    """Keeps the port's fingerprints, and is given upstream's FFNs one at a time."""

    def __init__(self, port: nn.Module, ffns: Iterable[ListedFFN]) -> None:
        self._port = port
        self._candidates: list[_Candidate] = []
        self._known_layers: set[str] = set()
        self._refused: dict[str, str] = {}
        self._taken: dict[tuple[str, bool], float] = {}  # with the likeness of the best claim
        for ffn in ffns:
            try:
                self._add(ffn, ffn.read())
            except BlockforgeError as error:
                self._refused[ffn.path] = str(error)
        # Among layers with equal weights, the first then goes with the first.
        self._candidates.sort(key=lambda one: numbers_in(one.path))

    def _add(self, ffn: ListedFFN, contents: Contents) -> None:
        prints = contents.fingerprints()
        self._candidates.append(_Candidate(ffn.path, ffn.read, prints, contents.is_mixture))
        self._known_layers.update(ffn.layers)
        if shared := contents.shared():

            def read_shared() -> Contents:
                return ffn.read().shared() or ffn.read()

            prints = shared.fingerprints()
            self._candidates.append(_Candidate(ffn.path, read_shared, prints, False, True))

    def row(self, path: str, upstream: Contents, beside: Iterable[ListedFFN]) -> Row:
        """`beside` are upstream's other FFNs in the same layer."""
        prints = upstream.fingerprints()
        if (partner := self._best(prints, upstream.is_mixture)) is None:
            return self._without_partner(path, prints)
        self._take(partner, prints)
        port = self._with_shared_as_in(upstream, partner, beside)
        causes, error = compare(port, upstream)
        if not causes:
            return Row(path, partner.path, "same", error, None)
        return Row(path, partner.path, "differs", error, " and ".join(causes))

    def _best(self, prints: Floats, is_mixture: bool) -> _Candidate | None:
        scored = [
            (likeness(prints, one.fingerprints), one)
            for one in self._candidates
            if not (is_mixture and one.is_shared_expert)
        ]
        top = max((score for score, _ in scored), default=0)
        if not top:
            return None
        best = [one for score, one in scored if score >= top - _TIE]
        best.sort(key=lambda one: one.is_mixture != is_mixture)
        if free := [one for one in best if self._taken.get(_key(one), 0) < top - _TIE]:
            return free[0]
        # A port may keep one copy of layers that are equal, but then it has none to spare.
        return None if self._has_spare(best[0]) else best[0]

    def _take(self, candidate: _Candidate, prints: Floats) -> None:
        claims = self._taken.get(_key(candidate), 0), likeness(prints, candidate.fingerprints)
        self._taken[_key(candidate)] = max(claims)

    def _has_spare(self, like: _Candidate) -> bool:
        return any(
            stack_of(one.path) == stack_of(like.path)
            and not one.is_shared_expert
            and _key(one) not in self._taken
            for one in self._candidates
        ) or any(stack_of(path) == stack_of(like.path) for path in self._refused)

    def _with_shared_as_in(
        self, upstream: Contents, partner: _Candidate, beside: Iterable[ListedFFN]
    ) -> Contents:
        """One model may have a shared expert inside its mixture, and the other beside it."""
        port = partner.read()
        if not (port.is_mixture and upstream.is_mixture):
            return port
        ours, theirs = port.shared(), upstream.shared()
        if theirs and not any(key.startswith("shared") for key in port.weights):
            found = self._best(theirs.fingerprints(), is_mixture=False)
            if found and not found.is_mixture and parent_of(found.path) == parent_of(partner.path):
                self._take(found, theirs.fingerprints())
                return port.with_shared(found.read())
        if ours and not any(key.startswith("shared") for key in upstream.weights):
            prints = ours.fingerprints()
            if any(likeness(_fingerprints_of(one), prints) for one in beside):
                return port.routed()
        return port

    def _without_partner(self, path: str, prints: Floats) -> Row:
        """The weights may be in a part of the port that could not be read as an FFN."""
        holders = [holder for holder, ours in self._other_matrices if likeness(prints, ours)]
        for holder in holders:
            if around := [one for one in self._refused if _is_within(holder, one)]:
                ffn = max(around, key=len)
                return Row(path, ffn, "unchecked", None, f"in the port, {self._refused[ffn]}")
        if holders:
            return Row(path, parent_of(holders[0]), "unchecked", None, _INLINE)
        return Row(path, None, "missing", None, "the port holds these weights nowhere")

    @cached_property
    def _other_matrices(self) -> list[tuple[str, Floats]]:
        found = ((path, fingerprints([one])) for path, one in weights_by_holder(self._port))
        return [(path, prints) for path, prints in found if path not in self._known_layers]


def _fingerprints_of(ffn: ListedFFN) -> Floats:
    try:
        return ffn.read().fingerprints()
    except BlockforgeError:
        return fingerprints([])


def _key(candidate: _Candidate) -> tuple[str, bool]:
    return candidate.path, candidate.is_shared_expert


def _is_within(path: str, module: str) -> bool:
    return not module or f"{path}.".startswith(f"{module}.")
