"""Checking every FFN of an MLX model against upstream's."""

import logging
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

from rich.console import Console
from rich.progress import Progress

from blockforge.auditing.comparing import output_error
from blockforge.auditing.pairing import Pairing
from blockforge.auditing.places import misplaced
from blockforge.auditing.report import AuditReport, Row
from blockforge.auditing.sides import ListedFFN, Run, ffns_of_port, ffns_of_upstream, turns_of
from blockforge.backend import nn
from blockforge.errors import BlockforgeError, listed, shown
from blockforge.layouts.names import parent_of, stack_of

# pytest cuts a failed assert's value to one short line, but shows in full what was logged.
_LOG = logging.getLogger("blockforge.audit")
_LOG.addHandler(logging.NullHandler())


def audit(
    port: nn.Module,
    upstream: Any,
    run_port: Run | None = None,
    run_upstream: Run | None = None,
    *,
    only: str | list[str] | tuple[str, ...] = (),
) -> AuditReport:
    """Check every FFN of an MLX model against upstream's, and name what differs.

    FFNs are paired by their weights. Formulas must be equal, and weights equal to the precision in
    which they are held. Neither model is changed.

    Args:
        port: Any MLX model, with its weights loaded.
        upstream: A PyTorch model, a checkpoint's folder or Hub id, or a mapping of blocks.
        run_port: A function that runs the port's forward pass. It is needed for FFNs that are
            written inline in a layer, as BERT's are, and shows the order of unnumbered layers.
        run_upstream: The same, for a PyTorch model.
        only: Patterns such as `encoder.*` for the paths of upstream's FFNs to check, where the
            port has just a part of the model.

    Returns:
        A report with one of its `rows` for each FFN of upstream. It is true if there are rows and
        all are `same`, and prints as a table.

    Raises:
        BlockforgeError: If an argument is of the wrong kind, the checkpoint cannot be opened, or
            a pattern matches no FFN.

    Example:
        >>> port, tokenizer = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> assert bf.audit(port, "HuggingFaceTB/SmolLM2-135M-Instruct")
    """
    if not isinstance(port, nn.Module):
        hint = "; mlx_lm.load() returns (model, tokenizer)" if isinstance(port, tuple) else ""
        raise BlockforgeError(f"the port must be an MLX model, not {type(port).__name__}{hint}")
    for name, run, model in (("port", run_port, port), ("upstream", run_upstream, upstream)):
        if run is not None and (run is model or not callable(run)):
            raise BlockforgeError(f"run_{name} must be a function such as lambda: {name}(tokens)")
    with _progress() as progress:
        task = progress.add_task("finding the FFNs", total=None)
        theirs = ffns_of_upstream(upstream, run_upstream)
        chosen = _chosen(theirs, only if isinstance(only, list | tuple) else [only])
        pairing = Pairing(port, ours := ffns_of_port(port, run_port))
        progress.update(task, description="comparing")
        rows = [_row(ffn, theirs, pairing) for ffn in progress.track(chosen, task_id=task)]
        partners = {row.upstream: row.port for row in rows if row.port is not None}
        ousted = misplaced(partners, cache(partial(turns_of, ours, port, run_port)))
        by_path = {ffn.path: ffn for ffn in chosen}
        report = AuditReport([_with_place(row, ousted.get(row.upstream), by_path) for row in rows])
    if not report:
        _LOG.warning("\n%s", report)
    return report


def _progress() -> Progress:
    console = Console(stderr=True)
    is_hidden = console.is_dumb_terminal or not sys.stderr.isatty()
    return Progress(console=console, transient=True, redirect_stdout=False, disable=is_hidden)


def _chosen(ffns: list[ListedFFN], patterns: Sequence[str]) -> list[ListedFFN]:
    def matches(path: str, pattern: str) -> bool:
        return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")

    for pattern in patterns:
        if not (isinstance(pattern, str) and any(matches(ffn.path, pattern) for ffn in ffns)):
            stacks = listed(dict.fromkeys(stack_of(ffn.path) for ffn in ffns)) or "none"
            raise BlockforgeError(f"no FFN of upstream matches {shown(pattern)}; it has {stacks}")
    return [ffn for ffn in ffns if not patterns or any(matches(ffn.path, p) for p in patterns)]


def _row(ffn: ListedFFN, all_ffns: list[ListedFFN], pairing: Pairing) -> Row:
    try:
        contents = ffn.read()
    except BlockforgeError as error:
        return Row(ffn.path, None, "unchecked", None, f"in upstream, {error}")
    layer = parent_of(ffn.path)
    beside = [one for one in all_ffns if one is not ffn and parent_of(one.path) == layer]
    return pairing.row(ffn.path, contents, beside)


def _with_place(row: Row, ousted: str | None, ffns: dict[str, ListedFFN]) -> Row:
    """A layer in another's place differs, by as much as the two layers do."""
    if ousted is None:
        return row
    cause = " and ".join(filter(None, [f"loaded in the place of {ousted}", row.cause]))
    error = output_error(ffns[row.upstream].read(), ffns[ousted].read())
    return row._replace(status="differs", error=error, cause=cause)
