"""One layer's FFN from a released model, built and loaded."""

from typing import Any

from blockforge.backend import parameters_of, tree_unflatten
from blockforge.checkpoint.folders import Source
from blockforge.checkpoint.loading import attach, evaluated, fitted_arrays
from blockforge.checkpoint.model_config import require_config
from blockforge.checkpoint.plan import Plan, checked_plan, naming
from blockforge.checkpoint.store import Checkpoint
from blockforge.config.parse import parse_spec
from blockforge.factory import build
from blockforge.families.importing import import_block
from blockforge.integrations import sharding
from blockforge.nn.block import Block


def from_pretrained(
    source: Source,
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
        spec, site = imported.locate(names)
    plan = checked_plan(spec, site, checkpoint)
    plan = plan._replace(spec=imported.in_dtype(spec, dtype or _stored_dtype(plan)))
    block = build(plan.spec, dtype=dtype)
    if not shard:
        attach(block, plan, evaluated(fitted_arrays(block, plan), plan))
        return block
    # The block alone may refer to the unread arrays, so that each is freed once its share is taken.
    attach(block, plan, fitted_arrays(block, plan))
    sharding.shard(block)
    block.update(tree_unflatten(list(evaluated(parameters_of(block), plan).items())))
    return block


def _stored_dtype(plan: Plan) -> str:
    """The dtype of the first float tensor."""
    keys = (key for key, tensor in plan.spec.tensors().items() if tensor.dtype is None)
    dtypes = (plan.checkpoint.entry(plan.slots[key].names[0]).dtype for key in keys)
    return next(dtypes, "float32")
