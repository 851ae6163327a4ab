"""Whether FFNs are in their right places, which the numbers in their paths tell.

A port may name, split and merge its lists of layers as it likes, so long as each keeps its order.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import cycle, permutations

_NUMBER = re.compile(r"[0-9]+")


def stack_of(path: str) -> str:
    return _NUMBER.sub("*", path)


def numbers_in(path: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(path)))


def layer_of(path: str) -> str:
    return path.rpartition(".")[0]


def misplaced(partners: Mapping[str, str]) -> dict[str, str]:
    """For each FFN of upstream that the port has in another's place, the path of that other.

    `partners` maps upstream's paths to the port's.
    """
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for upstream in sorted(partners, key=numbers_in):
        groups[stack_of(upstream), stack_of(partners[upstream])].append(upstream)
    ousted = {}
    for paths in groups.values():
        by_place = sorted(paths, key=lambda path: numbers_in(partners[path]))
        for rightful, found in zip(paths, by_place, strict=True):
            if found != rightful:
                ousted[found] = rightful
    # Two stacks that each have layers in both of the port's have exchanged some.
    for (first, first_home), (second, second_home) in permutations(groups, 2):
        strays = groups.get((first, second_home), []), groups.get((second, first_home), [])
        at_home = len(groups[first, first_home]) + len(groups[second, second_home])
        is_crossed = first != second and first_home != second_home and all(strays)
        if is_crossed and sum(map(len, strays)) <= at_home:
            by_place = sorted(strays[0], key=lambda path: numbers_in(partners[path]))
            ousted |= zip(by_place, cycle(strays[1]))
    return ousted
