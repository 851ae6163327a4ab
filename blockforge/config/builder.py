"""From a parser's tokens to a tree, within the limits and with no recursion on the way in."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from blockforge.config.tree import Duplicate, ListNode, MapNode, Node, Unreadable, entries
from blockforge.errors import shown

MAX_DEPTH = 100
MAX_VALUES = 2_000_000
MERGE_KEY = "<<"
TOO_DEEP = f"nesting is past the limit of {MAX_DEPTH} levels"
TOO_MANY = f"the file is past the limit of {MAX_VALUES:,} keys, values and brackets"

_Key = tuple[str, int, int]


def refuse_too_many(text: str, tokens: Iterator[Any]) -> None:
    """Count a long text's tokens first, which is several times faster than building its tree."""
    if len(text) > MAX_VALUES and next(islice(tokens, MAX_VALUES, None), None):
        raise Unreadable("limit", TOO_MANY)


class TreeBuilder:
    """Fills `documents`. Each call takes the next key or value of the innermost open node."""

    def __init__(self, merges: bool) -> None:
        self.documents = ListNode()
        self.anchors: dict[str, Any] = {}
        self._merges = merges
        self._node: Node = self.documents
        self._key: _Key | None = None
        self._outer: list[tuple[Node, _Key | None]] = []
        self._values = 0
        # By id. Holding the node keeps Python from giving its id to another.
        self._measured: dict[int, tuple[int, int, Node]] = {}

    @property
    def wants_key(self) -> bool:
        return self._key is None and isinstance(self._node, MapNode)

    def add(self, value: Any, text: str, start: int, end: int) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            raise Unreadable("limit", f"{TOO_MANY}, counting each alias in full", start)
        node = self._node
        if isinstance(node, ListNode):
            node.append(value)
            node.spans.append((start, end, start, end))
        elif self._key is None:
            self._key = text, start, end
        else:
            key, key_start, key_end = self._key
            if key in node:
                _note_duplicates(node, [Duplicate(key, node[key], node.spans[key])])
            node[key], node.spans[key], self._key = value, (key_start, key_end, start, end), None

    def open(self, node: Node, start: int) -> None:
        self._check_depth(1, start)
        self.add(node, "{...}", start, start + 1)
        self._outer.append((self._node, self._key))
        self._node, self._key = node, None

    def close(self) -> None:
        self._values += 1
        if self._merges and isinstance(self._node, MapNode) and MERGE_KEY in self._node:
            _merge(self._node)
        if self._outer:  # JSON's tokens come here before its syntax is checked
            self._node, self._key = self._outer.pop()

    def alias(self, name: str, start: int, end: int) -> None:
        if name not in self.anchors:
            advice = "define it first, or quote text that starts with *"
            raise Unreadable("syntax", f"no anchor {shown(name)}; {advice}", start)
        value = self.anchors[name]
        if value is self._node or any(value is node for node, _ in self._outer):
            message = f"{shown(name)} contains itself, so it nests past the limit of {MAX_DEPTH}"
            raise Unreadable("limit", f"{message} levels", start)
        size, depth = self._size_and_depth(value)
        self._check_depth(depth, start)
        self._values += size - 1
        self.add(value, "{...}" if isinstance(value, Node) else str(value), start, end)

    def _check_depth(self, added: int, start: int) -> None:
        if len(self._outer) + added > MAX_DEPTH:
            raise Unreadable("limit", TOO_DEEP, start)

    def _size_and_depth(self, node: Any) -> tuple[int, int]:
        """The number of keys, values and brackets in a finished node, and its depth."""
        if not isinstance(node, Node):
            return 1, 0
        if id(node) not in self._measured:
            size, depth = 2 + (len(node) if isinstance(node, MapNode) else 0), 0
            replaced = [one.value for one in getattr(node, "duplicates", ())]
            for child in (*(value for _, value in entries(node)), *replaced):
                child_size, child_depth = self._size_and_depth(child)
                size, depth = size + child_size, max(depth, child_depth)
            self._measured[id(node)] = size, depth + 1, node
        return self._measured[id(node)][:2]


def _note_duplicates(node: MapNode, duplicates: list[Duplicate]) -> None:
    if isinstance(node.duplicates, list):
        node.duplicates += duplicates
    elif duplicates:
        node.duplicates = duplicates


def _merge(node: MapNode) -> None:
    """Apply `<<`. Own keys win, then earlier mappings. A key from two `<<` is a duplicate."""
    values = [node[MERGE_KEY], *(one.value for one in node.duplicates if one.key == MERGE_KEY)]
    groups = [value if isinstance(value, list) else [value] for value in values]
    if not all(isinstance(source, MapNode) for group in groups for source in group):
        return  # such as `<<: !include base.yaml`, which is an error only within a spec
    del node[MERGE_KEY], node.spans[MERGE_KEY]
    node.duplicates = [one for one in node.duplicates if one.key != MERGE_KEY]
    given_by: dict[str, int] = {}
    for number, group in enumerate(groups):
        for source in group:
            _note_duplicates(node, [one for one in source.duplicates if one.key not in node])
            for key, value in source.items():
                if key not in node:
                    node[key], node.spans[key], given_by[key] = value, source.spans[key], number
                elif given_by.get(key, number) != number:
                    _note_duplicates(node, [Duplicate(key, value, source.spans[key])])
