"""One layer's FFN from a released model, built and loaded."""

from typing import Any

from blockforge.backend import mx, parameters_of, tree_unflatten
from blockforge.checkpoint.arrays import read_parts
from blockforge.checkpoint.loading import (
    attach,
    evaluated,
    fitted_arrays,
    load_planned,
)
from blockforge.checkpoint.plan import checked_plan, naming
from blockforge.config.parse import parse_spec
from blockforge.factory import build
from blockforge.families.importing import import_block
from blockforge.integrations.sharding import shard_from_parts
from blockforge.nn.block import Block
from blockforge.sources.checkpoint import Checkpoint
from blockforge.sources.folders import ModelSource
from blockforge.sources.model_config import require_config


def from_pretrained(
    source: ModelSource,
    layer: int | None = None,
    *,
    residual: bool = False,
    stack: str | None = None,
    dtype: Any = None,
    shard: bool = False,
) -> Block:
    """The FFN of one layer of a model in a folder or on the Hub, in eval mode.

    `layer` may be left out where all layers are alike, and is then the first. `residual` adds the
    norm and the skip connection. `stack` is `encoder` or `decoder`, `video` or `audio`.
    Without `dtype` the weights keep the checkpoint's. `shard` splits the block over the
    processes of `mx.distributed` while it loads.
    """
    checkpoint = Checkpoint(source)
    config = require_config(checkpoint.folder)
    with naming(config.label):
        imported = import_block(config.data, layer, stack, residual)
    dtype = parse_spec(imported.spec, dtype=dtype).dtype  # checked before any shard is fetched
    names = checkpoint.names
    with naming(checkpoint.label):
        spec, site = imported.locate(names, lambda name: checkpoint.entry(name).shape)
    plan = checked_plan(spec, site, checkpoint)
    block = build(spec, dtype=dtype)
    if not shard or mx.distributed.init().size() == 1:
        load_planned(block, plan)
        return block
    attach(block, plan, fitted_arrays(block, plan))  # these give shapes and dtypes, and stay unread
    shard_from_parts(block, read_parts(plan))
    block.update(tree_unflatten(list(evaluated(parameters_of(block), plan).items())))
    return block
