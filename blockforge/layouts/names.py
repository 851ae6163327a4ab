"""The dotted names of tensors."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import accumulate

_NUMBER = re.compile(r"[0-9]+")


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def start_of(prefix: str) -> str:
    """How the names under a prefix begin."""
    return f"{prefix}." if prefix else ""


def parent_of(name: str) -> str:
    """`a.b`, for `a.b.c`."""
    return name.rpartition(".")[0]


def paths_to(name: str) -> list[str]:
    """`a`, `a.b` and `a.b.c`, for `a.b.c`."""
    return list(accumulate(name.split("."), joined))


def stack_of(path: str) -> str:
    """`layers.*.mlp`, for `layers.3.mlp`."""
    return _NUMBER.sub("*", path)


def numbers_in(path: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(path)))


class TensorNames(Collection[str]):
    """A checkpoint's names. Finding those of one layer takes no longer in a large model."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def under(self, prefix: str) -> list[str]:
        """The names below a prefix, sorted."""
        names, start = self._sorted, start_of(prefix)
        return names[bisect_left(names, start) : bisect_left(names, f"{start}\U0010ffff")]

    def count(self, names: Collection[str]) -> int:
        """How many of these names are here."""
        return sum(map(self._names.__contains__, names))

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._names)
