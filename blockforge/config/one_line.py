"""A spec written on one line: `type: gated, activation: silu`, bare, in {} or in <>."""

import re
from collections.abc import Iterator
from typing import Any

from blockforge.config.syntax import yaml_documents
from blockforge.config.tree import MapNode, Unreadable
from blockforge.errors import KeyPath, Problem, SpecError, invalid, shown

# `field=value` counts too, so that it gets advice on how to write it. A URL does not.
ONE_LINE_PATTERN = r"""^\s*([{<]|["']?[\w-]+["']?\s*[:=]([^/\\]|$))"""


def is_one_line_spec(text: str) -> bool:
    return re.match(ONE_LINE_PATTERN, text) is not None


def read_one_line_spec(text: str) -> dict[str, Any]:
    """The fields in the text, or a SpecError."""
    body = text.strip()
    if body.startswith("<"):
        if not body.endswith(">"):
            raise invalid("syntax", f"{shown(text)} has no closing >")
        body = body[1:-1].strip()
    # Text with a field on each line is YAML as it stands. The line break ends any comment.
    is_yaml = body.startswith("{") or re.search(r"[^,\s]\s*?\n", body)
    try:
        documents = yaml_documents(body if is_yaml else f"{{{body}\n}}")
    except Unreadable as error:
        raise invalid(error.rule, f"in {shown(text)}: {error}") from None
    if len(documents) != 1 or not isinstance(documents[0], MapNode):
        raise invalid("syntax", f"expected `field: value, field: value`, not {shown(text)}")
    if problems := list(_lost_values(documents[0], ())):
        raise SpecError(*problems)
    return documents[0]


def _lost_values(node: MapNode, path: KeyPath) -> Iterator[Problem]:
    """YAML keeps only the last of two equal keys, and reads a lone `bias` as unset."""
    for duplicate in node.duplicates:
        yield Problem(path, "duplicate-key", f"{shown(duplicate.key)} is written twice; keep one")
    for key, value in node.items():
        _, _, start, end = node.spans[key]
        if isinstance(value, MapNode):
            yield from _lost_values(value, (*path, key))
        elif start == end and key.isidentifier():
            yield Problem(path, "syntax", f"{shown(key)} has no value; write `field: value`")
