"""One layer's FFN from a released model, built and loaded."""

from collections.abc import Iterator
from typing import Any

from blockforge.backend import mx
from blockforge.checkpoint.arrays import checked, require_zero_biases, unread_parts
from blockforge.checkpoint.loading import build_planned, filled
from blockforge.checkpoint.plan import Plan, plan_block
from blockforge.config.parse import parse_spec
from blockforge.factory import build
from blockforge.nn.block import Block
from blockforge.sharding.splitting import shard_from_parts
from blockforge.sources.folders import ModelSource
from blockforge.upstream.model import UpstreamModel


def from_pretrained(
    source: ModelSource,
    layer: int | None = None,
    *,
    residual: bool = False,
    stack: str | None = None,
    dtype: Any = None,
    shard: bool = False,
    adapter: ModelSource | None = None,
    trust_remote_code: bool = False,
) -> Block:
    """Build and load the FFN of one layer of a released model.

    A family that is not in the table is read off its code in transformers or diffusers, which
    needs the extra `[torch]`.

    Args:
        source: A folder, a GGUF file, a safetensors file with a config beside or inside it, or a
            Hub id.
        layer: The layer's number, from 0. Where all layers are alike, the default is the first.
        residual: Whether the block has the layer's norm and skip connection.
        stack: Which run of layers, such as `decoder` or `vision`, for a model that has several.
        dtype: What to cast the weights to. By default they keep the checkpoint's.
        shard: Whether to split the block over the processes of `mx.distributed` while it loads.
        adapter: A PEFT, mlx-lm or diffusers LoRA to merge: a folder, a file or a Hub id.
        trust_remote_code: Whether to run the Python files that the config's `auto_map` names.

    Returns:
        The block, in eval mode.

    Raises:
        BlockforgeError: If the family is unknown, the FFN does something that no spec expresses,
            or the tensors don't fit it.

    Example:
        >>> ffn = bf.from_pretrained("google/flan-t5-small", layer=3, stack="decoder")
    """
    model = UpstreamModel(source, trust_remote_code, adapter)
    chosen = model.choose(layer, stack, residual)
    spec = parse_spec(model.spec_of(chosen, residual), dtype=dtype)
    plan = plan_block(model, spec, model.prefix_of(chosen, spec))
    if not shard or mx.distributed.init().size() == 1:
        return build_planned(plan)
    block = build(plan.spec)
    blanks = {}  # for shapes and dtypes alone, and never evaluated
    for key, array in block.weights().items():
        path, _, name = key.rpartition(".")
        blanks[key] = mx.zeros(array.shape, getattr(mx, plan.layers[path].dtypes[name]))
    require_zero_biases(plan)
    shard_from_parts(filled(block, blanks), _by_stored_tensor(plan))
    return filled(block, {key: checked(array, plan, key) for key, array in block.weights().items()})


def _by_stored_tensor(plan: Plan) -> Iterator[dict[str, list[mx.array]]]:
    """What each stored tensor gives, in turn. Asking for one may decode it or merge an adapter."""
    for names in dict.fromkeys(stored.names for stored in plan.tensors.values()):
        for name in names:
            layers = {}
            for path, layer in plan.layers.items():
                own = {key: one for key, one in layer.tensors.items() if one.names == names}
                tensors = {key: one._replace(names=(name,)) for key, one in own.items()}
                layers[path] = layer._replace(tensors=tensors)
            yield unread_parts(plan._replace(layers=layers))
