"""`validate --checkpoint`: whether specs fit a checkpoint, from its headers and config alone."""

from collections.abc import Sequence

from blockforge.checkpoint.agreement import CONFIG_RULE, disagreements
from blockforge.checkpoint.mismatches import LAYOUT_RULE, CheckpointError
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.plan import plan_block
from blockforge.errors import Problem, SpecError, listed
from blockforge.layouts.names import stack_of
from blockforge.spec import Spec


def checkpoint_problems(
    specs: Sequence[Spec], model: OpenModel, prefix: str = "", layout: str | None = None
) -> list[list[Problem]]:
    """The problems of each of one file's specs. A damaged checkpoint raises instead.

    With no prefix, each spec must fit some FFN of the checkpoint, and the other layers of that
    stack must each fit one of the specs, unless they are another type of block.
    """
    is_one_block = bool(prefix or model.saved)
    prefixes = [prefix] if is_one_block else [*model.ffn_prefixes] or [""]
    if prefixes == ["ffn"] and not is_one_block:
        prefixes.append("")  # a residual block under its own keys
    results = [{at: _problems_at(model, spec, at, layout) for at in prefixes} for spec in specs]
    unfitted = [at for at in prefixes if all(result[at] for result in results)]
    return [_summary(result, unfitted) for result in results]


def _summary(result: dict[str, list[Problem]], unfitted: list[str]) -> list[Problem]:
    stacks = {stack_of(at) for at, problems in result.items() if not problems}
    if not stacks:
        return min(result.values(), key=_distance)
    odd = [at for at in unfitted if stack_of(at) in stacks and result[at][0].rule != LAYOUT_RULE]
    if not odd:
        return []
    others = f"; nor does it fit {listed(odd[1:])}" if odd[1:] else ""
    advice = f" (the spec fits other layers{others}; --prefix checks one alone)"
    return [problem._replace(message=problem.message + advice) for problem in result[odd[0]]]


def _distance(problems: list[Problem]) -> tuple[bool, bool, int]:
    """How far a spec is from an FFN. The nearest is the one that it was most likely meant for."""
    rule = problems[0].rule if problems else CONFIG_RULE
    return rule == LAYOUT_RULE, rule != CONFIG_RULE, len(problems)


def _problems_at(model: OpenModel, spec: Spec, prefix: str, layout: str | None) -> list[Problem]:
    if spec.dim is None:
        # The width is left to the caller, so any that these tensors have will do.
        shapes = {model.checkpoint.entry(name).shape for name in model.names.under(prefix)}
        sized = [_with_dim(spec, dim) for dim in sorted({n for shape in shapes for n in shape})]
        tries = [_problems_at(model, one, prefix, layout) for one in sized if one]
        message = f"{model.label} has no tensors under {prefix!r} that could fit"
        return min(tries, key=_distance, default=[Problem((), LAYOUT_RULE, message)])
    try:
        plan = plan_block(model, spec, prefix, layout, from_headers=True)
    except CheckpointError as error:
        return list(error.problems)
    return disagreements(model, spec, plan.location.prefix)


def _with_dim(spec: Spec, dim: int) -> Spec | None:
    try:
        return spec.replace(dim=dim)
    except SpecError:  # no valid spec has this width
        return None
