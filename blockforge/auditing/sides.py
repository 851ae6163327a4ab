"""The FFNs of a port or of upstream, each read only when it is needed."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from blockforge.auditing.contents import Contents
from blockforge.errors import BlockforgeError
from blockforge.identify.blocks import block_of
from blockforge.identify.finding import (
    INLINE,
    FoundFFN,
    called_layers,
    find_ffns,
    is_torch_module,
    with_distinct_paths,
)
from blockforge.nn.block import Block
from blockforge.upstream.blocks import load_blocks

Run = Callable[[], object]


class ListedFFN(NamedTuple):
    path: str
    read: Callable[[], Contents]  # raises BlockforgeError if the FFN can't be checked
    layers: tuple[str, ...] = ()  # the paths of its projections, in a model


def ffns_of_port(port: Any, run: Run | None) -> list[ListedFFN]:
    """All that may be one, as it does no harm that upstream has no partner for it."""
    return _listed(port, find_ffns(port, run, everywhere=True), run, "run_port")


def ffns_of_upstream(upstream: Any, run: Run | None) -> list[ListedFFN]:
    if is_torch_module(upstream):
        return _listed(upstream, find_ffns(upstream, run), run, "run_upstream")
    if run is not None:
        raise BlockforgeError("run_upstream is only for an upstream that is a PyTorch model")
    blocks = load_blocks(upstream) if isinstance(upstream, str | os.PathLike) else upstream
    # An MLX module is a dict too.
    if not isinstance(blocks, Mapping) or hasattr(blocks, "parameters"):
        raise BlockforgeError(
            "upstream must be a PyTorch model, a checkpoint's folder or Hub id, or a mapping "
            f"of blocks, not {type(upstream).__name__}"
        )
    paths = [*blocks, *getattr(blocks, "left", ())]
    return [ListedFFN(str(path), partial(_read_block, blocks, path)) for path in paths]


def turns_of(ffns: list[ListedFFN], model: Any, run: Run | None) -> dict[str, int]:
    """For each FFN that `run` is seen to reach, how many calls of layers come before it."""
    calls = called_layers(model, run) if run else []
    firsts = {layer: turn for turn, layer in reversed(list(enumerate(calls)))}
    turns = {ffn.path: [firsts[layer] for layer in ffn.layers if layer in firsts] for ffn in ffns}
    return {path: min(found) for path, found in turns.items() if found}


def _listed(model: Any, ffns: list[FoundFFN], run: Run | None, run_name: str) -> list[ListedFFN]:
    listed = []
    for found in with_distinct_paths(ffns):
        if found.reason == INLINE:
            advice = f"{run_name} does not reach it" if run else f"pass {run_name}="
            found = found._replace(reason=f"it is written inline in its layer; {advice}")
        layers = found.identified.layer_paths() if found.identified else ()
        listed.append(ListedFFN(found.path, partial(_read_found, found, model), layers))
    return listed


def _read_found(found: FoundFFN, model: Any) -> Contents:
    if found.identified is None:
        raise BlockforgeError(found.reason)
    return Contents.of(block_of(found.identified, model))


def _read_block(blocks: Mapping[str, Any], path: str) -> Contents:
    try:
        block = blocks[path]
    except BlockforgeError as error:  # the row has the path, and equal causes fold into one line
        raise BlockforgeError(str(error).rpartition(f": {path}: ")[2]) from None
    if not isinstance(block, Block):
        raise BlockforgeError(f"it is a {type(block).__name__}, not a block")
    if block.spec.norm_names:
        raise BlockforgeError("audit checks no norm or skip connection; give the block's `ffn`")
    return Contents.of(block)
