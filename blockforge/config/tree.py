"""A file's data as dicts and lists that remember where each entry was written."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from blockforge.errors import KeyPath

Span = tuple[int, int]  # offsets in characters
EntrySpans = tuple[int, int, int, int]  # the span of an entry's key, then that of its value


class Unreadable(Exception):
    """Why a file can't be read any further, and where."""

    def __init__(self, rule: str, message: str, offset: int | None = None) -> None:
        super().__init__(message)
        self.rule, self.offset = rule, offset


@dataclass(frozen=True)
class Unresolved:
    """A value that only the host's own loader can supply, such as `!include x.yaml`."""

    reason: str

    def __repr__(self) -> str:
        return "an unresolved value"


class Duplicate(NamedTuple):
    """An entry that a later one with the same key has replaced."""

    key: str
    value: Any
    spans: EntrySpans


class MapNode(dict[str, Any]):
    """Keys are kept as the text that was written."""

    __slots__ = ("duplicates", "spans")

    def __init__(self) -> None:
        self.spans: dict[str, EntrySpans] = {}
        self.duplicates: Sequence[Duplicate] = ()  # a list for each node would waste memory


class ListNode(list[Any]):
    __slots__ = ("spans",)

    def __init__(self) -> None:
        self.spans: list[EntrySpans] = []


Node = MapNode | ListNode


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def entries(node: Any) -> Iterator[tuple[Any, Any]]:
    """The keys and values of any mapping, the indices and items of any list, and else nothing."""
    if isinstance(node, dict):
        return iter(node.items())
    if isinstance(node, list):
        return enumerate(node)
    keys = node if isinstance(node, Mapping) else range(len(node) if is_list(node) else 0)
    return ((key, _value_at(node, key)) for key in keys)


def _value_at(node: Any, key: Any) -> Any:
    try:
        return node[key]
    except Exception as error:  # OmegaConf's own, for `???` or a broken `${...}`
        return Unresolved(str(error).partition("\n")[0])


def span_at(node: Any, path: KeyPath, of_key: bool = False) -> Span | None:
    """Where the value at this path was written, or else the nearest entry on the way to it."""
    place: EntrySpans | None = None
    value = node
    for step in path:
        in_map = isinstance(value, MapNode) and step in value
        if not (in_map or (isinstance(value, ListNode) and step in range(len(value)))):
            break
        place, value = value.spans[step], value[step]
    if place is None:
        return None
    return place[:2] if of_key or isinstance(value, Node) else place[2:]
