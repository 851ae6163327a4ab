"""From a checkpoint into a block, all or nothing."""

from collections.abc import Mapping
from typing import TypeVar

from blockforge.backend import dtype_name, mx, tree_unflatten
from blockforge.checkpoint.arrays import read_exactly, read_weights
from blockforge.checkpoint.locating import checked_prefix
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.plan import Plan, plan_block
from blockforge.errors import BlockforgeError
from blockforge.factory import build
from blockforge.formats.opening import open_tensors
from blockforge.layouts.key_map import KeyMap
from blockforge.layouts.names import parent_of
from blockforge.nn.block import Block
from blockforge.nn.requirements import require_own_layers
from blockforge.sources.checkpoint import Checkpoint
from blockforge.sources.folders import ModelSource
from blockforge.spec import DenseSpec

AnyBlock = TypeVar("AnyBlock", bound=Block)


def load_weights(
    block: AnyBlock,
    source: ModelSource,
    prefix: str | None = "",
    *,
    layout: str | None = None,
    key_map: KeyMap | None = None,
    adapter: ModelSource | None = None,
) -> AnyBlock:
    """Load a block's weights from a checkpoint.

    Args:
        block: The block to fill. It takes the checkpoint's dtype and quantization, unless it has
            its own.
        source: A safetensors or GGUF file, an index, a folder or a Hub id.
        prefix: Where the block lies, such as `model.layers.3.mlp`.
        layout: How the tensors are arranged. It is needed only where their names don't settle it.
        key_map: From the block's layers or weight keys to stored names, below the prefix or full.
            A stored name below the prefix that is mapped to None is no part of the block.
        adapter: A PEFT, mlx-lm or diffusers LoRA to merge: a folder, a file or a Hub id.

    Returns:
        The same block, in eval mode.

    Raises:
        BlockforgeError: If a tensor is missing, left over, of another shape or not finite, or a
            file is damaged. The block then stays as it was.

    Example:
        >>> ffn = bf.load_weights(bf.build("ffn.yaml"), "ckpt", prefix="model.layers.3.mlp")
    """
    require_own_layers(block, "load weights into")
    model = OpenModel(open_tensors(source, adapter))
    plan = plan_into(block, model, checked_prefix(prefix), layout, key_map)
    weights = read_weights(plan)
    prepare(block, plan)
    return filled(block, weights)


def load(source: ModelSource) -> Block:
    """Open a file that `save` wrote.

    Args:
        source: The file, on disk or as `owner/name/file` on the Hub.

    Returns:
        The block bit for bit, in eval mode.

    Raises:
        BlockforgeError: If the file is damaged, holds no spec, or is of a newer format.

    Example:
        >>> bf.save(ffn, "ffn.safetensors")
        >>> assert bf.load("ffn.safetensors").spec == ffn.spec
    """
    model = OpenModel(Checkpoint(source))
    if model.saved is None:
        raise BlockforgeError(
            f"{model.label} holds no spec, as `save` did not write it; "
            "use from_pretrained, or build the block and call load_weights"
        )
    plan = plan_block(model, model.saved.spec)
    return filled(build(plan.spec), read_exactly(plan))


def build_planned(plan: Plan) -> Block:
    """A new block with the plan's weights."""
    return filled(build(plan.spec), read_weights(plan))


def plan_into(
    block: Block,
    model: OpenModel,
    prefix: str,
    layout: str | None,
    key_map: KeyMap | None,
) -> Plan:
    """The plan for a block that exists already, whose layers may each have been cast."""
    spec, dtypes = block.requested_spec, {}
    if any(isinstance(one, Block) and one.requested_spec.dtype for one in block.modules()):
        dtypes = {
            parent_of(key): dtype_name(array.dtype)
            for key, array in block.weights().items()
            if mx.issubdtype(array.dtype, mx.floating) and not key.endswith("selection_bias")
        }
    plan = plan_block(model, spec, prefix, layout, key_map, dtypes)
    packings = plan.spec.packings()
    for keys in block.keys_of_parameters().values():
        if len({packings.get(parent_of(key)) for key in keys}) > 1:
            raise BlockforgeError("gate and up are one layer here, so they must be packed alike")
    return plan


def prepare(block: Block, plan: Plan) -> None:
    """Give a block what the checkpoint adds to its spec: quantization and `overflows_float16`."""
    ffn = plan.spec.ffn_spec
    if isinstance(ffn, DenseSpec) and (ffn.overflows_float16 or ffn.out_dtype):
        block.redeclare(block.requested_spec.replace_in_ffn(overflows_float16=True))
    block.pack(plan.spec.packings())


def filled(block: AnyBlock, weights: Mapping[str, mx.array]) -> AnyBlock:
    """The block with these arrays, in eval mode. They are checked, so this can't fail halfway."""
    block.update(tree_unflatten(block.as_parameters(weights)))
    block.eval()
    return block
