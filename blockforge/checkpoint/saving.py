"""A block and its spec in one safetensors file, and back."""

import os
from collections.abc import Sequence
from pathlib import Path

from blockforge.backend import mx
from blockforge.checkpoint.arrays import arrays_to_store, read_arrays
from blockforge.checkpoint.loading import attach, checked_prefix, evaluated, require_own_layers
from blockforge.checkpoint.metadata import Saved
from blockforge.checkpoint.overwriting import require_no_loss
from blockforge.checkpoint.plan import checked_plan, slots_at
from blockforge.errors import BlockforgeError, shown
from blockforge.factory import build
from blockforge.families.locating import site_to_write
from blockforge.nn.block import Block
from blockforge.sources.atomic import replacing
from blockforge.sources.checkpoint import Checkpoint
from blockforge.sources.folders import ModelSource


def save(
    block: Block,
    path: ModelSource,
    *,
    layout: str | None = None,
    prefix: str | None = "",
    norms: Sequence[str] = (),
) -> None:
    """Write a block's weights and spec. An old file stays whole until the new one is complete.

    With `layout` and `prefix`, the tensors get a model's own names and arrangement.
    `norms` gives the full paths of a residual block's norms, where a model has unusual ones.
    """
    require_own_layers(block, "save")
    spec, prefix = block.spec, checked_prefix(prefix)
    site = site_to_write(spec, prefix, layout, [norms] if isinstance(norms, str) else norms)
    arrays = block.weights()
    tensors = arrays_to_store(arrays, slots_at(site, spec))
    if not isinstance(path, str | os.PathLike):
        raise BlockforgeError(f"expected the path of a file to write, not {shown(path)}")
    target = Path(os.path.expanduser(path))
    require_no_loss(target, tensors.keys())
    mx.eval(arrays)  # they may still be waiting to be read from the very file to be replaced
    try:
        with replacing(target) as file:
            mx.save_safetensors(file, tensors, Saved(spec, site).to_metadata())
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BlockforgeError(f"cannot write {target}: {cause}") from None


def load(source: ModelSource) -> Block:
    """The block that `save` wrote, bit for bit, in eval mode."""
    checkpoint = Checkpoint(source)
    saved = Saved.from_metadata(checkpoint.metadata, checkpoint.label)
    if saved is None:
        raise BlockforgeError(
            f"{checkpoint.label} holds no spec, as `save` did not write it; "
            "use from_pretrained, or build the block and call load_weights"
        )
    plan = checked_plan(saved.spec, saved.site, checkpoint)._replace(overflows_float16=False)
    block = build(saved.spec)
    attach(block, plan, evaluated(read_arrays(plan), plan))
    return block
