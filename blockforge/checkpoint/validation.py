"""`validate --checkpoint`: whether specs fit a checkpoint, from its headers alone."""

import re
from bisect import bisect_left
from collections.abc import Collection, Sequence

from blockforge.checkpoint.metadata import VERSION_KEY
from blockforge.checkpoint.mismatches import CheckpointError
from blockforge.checkpoint.plan import plan_for
from blockforge.errors import Problem, SpecError, listed
from blockforge.families.sites import ffn_prefixes
from blockforge.sources.checkpoint import Checkpoint
from blockforge.spec import Spec

_NOT_FOUND = "checkpoint-layout"


def checkpoint_problems(
    specs: Sequence[Spec], checkpoint: Checkpoint, prefix: str = "", layout: str | None = None
) -> list[list[Problem]]:
    """The problems of each of one file's specs. A damaged checkpoint raises instead.

    With no prefix, each spec must fit some FFN of the checkpoint, and the other layers of that
    stack must each fit one of the specs, unless they are another type of block.
    """
    is_one_block = bool(prefix) or VERSION_KEY in checkpoint.metadata
    prefixes = [prefix] if is_one_block else ffn_prefixes(checkpoint.names) or [""]
    if prefixes == ["ffn"] and not is_one_block:
        prefixes.append("")  # a residual block under its own keys
    ordered = sorted(checkpoint.names)
    results = [
        {at: _problems_at(spec, checkpoint, at, layout, _near(at, ordered)) for at in prefixes}
        for spec in specs
    ]
    unfitted = [at for at in prefixes if all(result[at] for result in results)]
    return [_summary(result, unfitted) for result in results]


def _summary(result: dict[str, list[Problem]], unfitted: list[str]) -> list[Problem]:
    stacks = {_stack_of(at) for at, problems in result.items() if not problems}
    if not stacks:
        return min(result.values(), key=lambda found: (found[0].rule == _NOT_FOUND, len(found)))
    odd = [at for at in unfitted if _stack_of(at) in stacks and result[at][0].rule != _NOT_FOUND]
    if not odd:
        return []
    others = f"; nor does it fit {listed(odd[1:])}" if odd[1:] else ""
    advice = f" (the spec fits other layers{others}; --prefix checks one alone)"
    return [problem._replace(message=problem.message + advice) for problem in result[odd[0]]]


def _stack_of(prefix: str) -> str:
    return re.sub(r"[0-9]+", "N", prefix)


def _near(prefix: str, ordered: list[str]) -> dict[str, None]:
    """The names in the layer around a prefix; a large model has 100,000 in all."""
    layer = re.match(r"(.*\.)?[0-9]+\.", f"{prefix}.")
    start = layer[0] if layer else ""
    near = ordered[bisect_left(ordered, start) : bisect_left(ordered, f"{start}\U0010ffff")]
    return dict.fromkeys(near if any(name.startswith(prefix) for name in near) else ordered)


def _problems_at(
    spec: Spec, checkpoint: Checkpoint, prefix: str, layout: str | None, names: Collection[str]
) -> list[Problem]:
    if spec.dim is None:
        # The width is left to the caller, so any that these tensors have will do.
        here = [name for name in names if name.startswith(prefix)]
        sizes = {size for name in here for size in checkpoint.entry(name).shape}
        sized = [_with_dim(spec, dim) for dim in sorted(sizes)]
        tries = [_problems_at(one, checkpoint, prefix, layout, names) for one in sized if one]
        message = f"{checkpoint.label} has no tensors under {prefix!r} that could fit"
        return min(tries, key=len, default=[Problem((), _NOT_FOUND, message)])
    try:
        plan_for(spec, checkpoint, prefix, layout, names=names)
    except CheckpointError as error:
        return list(error.problems)
    return []


def _with_dim(spec: Spec, dim: int) -> Spec | None:
    try:
        return spec.replace(dim=dim)
    except SpecError:  # no valid spec has this width
        return None
