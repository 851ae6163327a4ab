"""Whether FFNs are in their right places, by the numbers in their paths or by a run.

A port may name, split and merge its lists of layers as it likes, so long as each keeps its order.
"""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping
from itertools import cycle, permutations
from typing import Any

from blockforge.layouts.names import numbers_in, stack_of


def misplaced(
    partners: Mapping[str, str], turns: Callable[[], Mapping[str, int]]
) -> dict[str, str]:
    """For each FFN of upstream that the port has in another's place, the path of that other.

    `partners` maps upstream's paths to the port's. `turns` gives the order in which the port runs
    its FFNs, as far as that is known, and is asked only where the numbers leave a doubt.
    """
    stacks: dict[str, list[str]] = defaultdict(list)
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for upstream in sorted(partners, key=numbers_in):
        stacks[stack_of(upstream)].append(upstream)
        groups[stack_of(upstream), stack_of(partners[upstream])].append(upstream)
    ousted: dict[str, str] = {}
    for stack, paths in stacks.items():
        parts = [part for (of, _), part in groups.items() if of == stack]
        found = [_out_of_order(part, lambda path: numbers_in(partners[path])) for part in parts]
        if (len(parts) > 1 or any(found)) and all(partners[path] in turns() for path in paths):
            found = [_out_of_order(paths, lambda path: turns()[partners[path]])]
        ousted |= ChainMap(*found)
    # Two stacks that each have layers in both of the port's have exchanged some.
    for (first, first_home), (second, second_home) in permutations(groups, 2):
        strays = groups.get((first, second_home), []), groups.get((second, first_home), [])
        at_home = len(groups[first, first_home]) + len(groups[second, second_home])
        is_crossed = first != second and first_home != second_home and all(strays)
        if is_crossed and sum(map(len, strays)) <= at_home:
            by_place = sorted(strays[0], key=lambda path: numbers_in(partners[path]))
            ousted |= zip(by_place, cycle(strays[1]))
    return ousted


def _out_of_order(paths: list[str], place: Callable[[str], Any]) -> dict[str, str]:
    pairs = zip(sorted(paths, key=place), paths, strict=True)
    return {found: rightful for found, rightful in pairs if found != rightful}
