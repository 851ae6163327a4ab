"""The census's figures, as text."""

import re
from collections import Counter, defaultdict
from importlib.metadata import version

from census.classes import SOURCE_FILES
from census.judging import Result

LEAST_SHARE_RIGHT = {"dense": 0.93, "mixture": 0.75}
CAUSE = re.compile(r"no spec expresses this \w+: (.*?)(;| \(|: \S*[._]|$)")


def shortfalls(results: list[Result], shares: dict[str, float] = LEAST_SHARE_RIGHT) -> list[str]:
    found = [f"{one.ffn_class.name}: {one.cause}" for one in results if one.status == "wrong"]
    for kind, least in shares.items():
        counts = _counts(results, kind)
        if counts["right"] < least * counts.total():
            found.append(
                f"{counts['right']} of {counts.total()} {kind} are right, under {least:.0%}"
            )
    return found


def report(results: list[Result]) -> str:
    lines = [", ".join(f"{name} {version(name)}" for name in [*SOURCE_FILES, "torch"]), ""]
    for kind in LEAST_SHARE_RIGHT:
        if counts := _counts(results, kind):
            share = counts["right"] / counts.total()
            lines.append(
                f"{kind}: {counts['right']} of {counts.total()} right ({share:.1%}), "
                f"{counts['refused']} refused, {counts['wrong']} wrong"
            )
    sections = defaultdict(list)
    for one in results:
        if one.status != "right":
            sections[f"{one.status}, {one.kind}" if one.kind else one.status].append(one)
    for title, members in sorted(sections.items()):
        lines += ["", f"{title} ({len(members)})", *_by_cause(members)]
    return "\n".join(lines)


def _counts(results: list[Result], kind: str) -> Counter[str]:
    return Counter(one.status for one in results if one.kind == kind)


def _by_cause(results: list[Result]) -> list[str]:
    """A refusal counts under its first cause, without the names of weights."""
    groups = defaultdict(list)
    for one in results:
        refusal = CAUSE.match(one.cause)
        groups[refusal[1] if refusal else one.cause].append(one)
    lines = []
    for cause, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        names = ", ".join(one.ffn_class.name for one in group)
        lines += [f"{len(group):4}  {cause}", f"      {names}"]
    return lines
