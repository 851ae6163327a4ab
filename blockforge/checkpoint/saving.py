"""Writing a block and its spec to one safetensors file."""

import os
from collections.abc import Sequence
from pathlib import Path

from blockforge.backend import mx
from blockforge.checkpoint.layer_scales import layer_scale_to_write
from blockforge.checkpoint.locating import checked_prefix, stated_location, with_meaning_of_names
from blockforge.checkpoint.metadata import Saved
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.norms import norms_to_write
from blockforge.checkpoint.overwriting import require_no_loss
from blockforge.errors import BlockforgeError, shown
from blockforge.layouts.catalog import find_layout, float_ffn
from blockforge.layouts.key_map import KeyMap, checked_key_map, ffn_names, in_full, mappable_keys
from blockforge.layouts.location import Location
from blockforge.nn.block import Block
from blockforge.nn.requirements import require_own_layers
from blockforge.sources.arranging import arrays_to_store
from blockforge.sources.atomic import replacing
from blockforge.sources.in_memory import InMemoryCheckpoint
from blockforge.spec import Spec


def save(
    block: Block,
    path: str | os.PathLike[str],
    *,
    layout: str | None = None,
    prefix: str | None = "",
    norms: Sequence[str] = (),
    key_map: KeyMap | None = None,
) -> None:
    """Write a block's weights and spec. An old file stays whole until the new one is complete.

    Args:
        block: The block, as it is now.
        path: The safetensors file to write.
        layout: A model's own names and arrangement for the tensors, such as `llama`.
        prefix: What comes before the FFN's names, such as `model.layers.3.mlp`.
        norms: The full paths of a residual block's norms, where a model has unusual ones.
        key_map: From the block's layers or weight keys to stored names. A name that starts with
            the prefix's first part is full, and any other goes below the prefix.

    Raises:
        BlockforgeError: If the block has LoRA or sharded layers or a callable activation, or if
            writing would lose anything but a block that was saved earlier.

    Example:
        >>> bf.save(ffn, "layer3.safetensors", layout="llama", prefix="model.layers.3.mlp")
    """
    require_own_layers(block, "save")
    spec, weights = block.spec, block.weights()
    norms = [norms] if isinstance(norms, str) else norms
    location = location_to_write(spec, checked_prefix(prefix), layout, norms, key_map)
    tensors = arrays_to_store(weights, location.checked_tensors(spec))
    if not isinstance(path, str | os.PathLike):
        raise BlockforgeError(f"expected the path of a file to write, not {shown(path)}")
    target = Path(os.path.expanduser(path))
    try:
        with replacing(target) as file:
            require_no_loss(target, tensors.keys())
            mx.eval(weights)  # they may still be waiting to be read from the file to be replaced
            mx.save_safetensors(file, tensors, Saved(spec, location).to_metadata())
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BlockforgeError(f"cannot write {target}: {cause}") from None


def location_to_write(
    spec: Spec,
    prefix: str,
    layout: str | None = None,
    norms: Sequence[str] = (),
    key_map: KeyMap | None = None,
) -> Location:
    stated = None if layout is None else find_layout(layout)
    location = stated_location(spec, prefix, stated)
    location.stored_tensors(float_ffn(spec))  # says what the layout has no place for
    root, key_map = prefix.partition(".")[0], checked_key_map(key_map or {}, mappable_keys(spec))
    location = location._replace(
        renamed=in_full(key_map, prefix, lambda n: n.startswith(f"{root}."))
    )
    location = location._replace(norms=norms_to_write(spec, location, norms))
    location = location._replace(layer_scale=layer_scale_to_write(spec, location))
    if not key_map:
        return location
    # The names must mean to us what they will mean to a program that has only the tensors.
    written = OpenModel(InMemoryCheckpoint(dict.fromkeys(ffn_names(location, spec), mx.array(0))))
    return with_meaning_of_names(written, spec, prefix, location, stated)
