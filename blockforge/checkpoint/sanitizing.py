"""Putting a whole checkpoint under a model's own keys, for MLX's strict `load_weights`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

from blockforge.backend import mx, nn, parameters_of
from blockforge.checkpoint.arrays import read_weights
from blockforge.checkpoint.loading import plan_into, prepare
from blockforge.checkpoint.locating import checked_prefix
from blockforge.checkpoint.mismatches import CheckpointError
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.plan import Plan
from blockforge.errors import BlockforgeError, listed, shown
from blockforge.layouts.catalog import OWN_LAYOUT, find_layout
from blockforge.layouts.key_map import checked_key_map, mappable_keys
from blockforge.layouts.names import joined
from blockforge.nn.block import Block
from blockforge.nn.requirements import require_own_layers
from blockforge.sources.checkpoint import Checkpoint
from blockforge.sources.folders import ModelSource
from blockforge.sources.in_memory import InMemoryCheckpoint

# The arrays that we have returned and that are still alive. Nothing else can tell a square weight
# that has been transposed from one that has not.
_RESULTS: WeakValueDictionary[int, mx.array] = WeakValueDictionary()


def sanitize(
    model: nn.Module,
    weights: Mapping[str, mx.array] | ModelSource,
    prefixes: Mapping[str, str] | None = None,
    layout: str | None = None,
    key_map: Mapping[str, str] | None = None,
) -> dict[str, mx.array]:
    """Give the tensors of each block in a model that block's own keys, shapes and dtypes.

    A block that lacks the checkpoint's quantization or `overflows_float16` gains it, as in
    `load_weights`. The model's weights are not loaded.

    Args:
        model: Any MLX module that holds blocks.
        weights: A dict of arrays, or a safetensors file, a folder or a Hub id.
        prefixes: From a block's path in the model to its prefix in the checkpoint, where the two
            differ. Each `*` stands for one part, such as a layer's number.
        layout: How the tensors are arranged. It applies to the blocks that it can hold.
        key_map: From layers or weight keys to stored names, for the blocks that have those keys.

    Returns:
        A new dict, in which all other tensors are as they were. Lazy arrays stay lazy, except
        those that are quantized here. Sanitizing it again changes nothing.

    Raises:
        BlockforgeError: If a block's tensors are missing, left over or of another shape. The
            model then stays as it was.

    Example:
        >>> model.load_weights(list(bf.sanitize(model, "ckpt").items()))
    """
    blocks = _blocks_in(model)
    opened = OpenModel(_checkpoint_for(weights))
    at = _prefixes_of(list(blocks), prefixes or {})
    options = _options_for(blocks, layout, key_map or {})
    plans = {path: _plan(opened, path, blocks[path], at[path], *options[path]) for path in blocks}
    converted = {
        joined(path, name): array
        for path, plan in plans.items()
        for name, array in blocks[path].as_parameters(read_weights(plan, lazily=True)).items()
    }
    used = (one.names for plan in plans.values() for one in plan.tensors.values())
    result = _other_tensors(opened, set(chain.from_iterable(used)))
    if clashes := [name for name in converted if name in result]:
        raise BlockforgeError(
            f"{opened.label}: a block's tensors would replace the stored {listed(clashes)}"
        )
    for name, array in converted.items():
        result[name] = array if id(array) in _RESULTS else mx.array(array)
        _RESULTS[id(result[name])] = result[name]
    for path, plan in plans.items():
        _prepare(blocks[path], plan)
    return result


def _blocks_in(model: nn.Module) -> dict[str, Block]:
    """The outermost blocks by path. One whose activation has weights has no layout, and is left."""
    if not isinstance(model, nn.Module):
        raise BlockforgeError(f"sanitize() takes an MLX model first, not {type(model).__name__}")
    blocks = {path: one for path, one in model.named_modules()[::-1] if isinstance(one, Block)}
    inner = {id(one) for block in blocks.values() for one in block.modules() if one is not block}
    outermost = {path: block for path, block in blocks.items() if id(block) not in inner}
    if not outermost:
        raise BlockforgeError(f"this {type(model).__name__} holds no blockforge block")
    for path, block in outermost.items():
        require_own_layers(block, f"sanitize {path or 'weights'} for")
    return {
        p: one
        for p, one in outermost.items()
        if not parameters_of(one).keys() - one.keys_of_parameters()
    }


def _checkpoint_for(weights: Any) -> Checkpoint | InMemoryCheckpoint:
    if not isinstance(weights, Mapping):
        return Checkpoint(weights)
    for name, array in weights.items():
        if not (isinstance(name, str) and isinstance(array, mx.array)):
            raise BlockforgeError(
                "the weights must map dotted names to MLX arrays, as mx.load gives them, but "
                f"{shown(name)} is a {type(array).__name__}"
            )
    return InMemoryCheckpoint(weights)


def _prefixes_of(paths: list[str], prefixes: Mapping[str, str]) -> dict[str, str]:
    """Each block's prefix in the checkpoint. The first pattern that matches its path gives it."""
    if not isinstance(prefixes, Mapping):
        raise BlockforgeError(f"prefixes must map paths to prefixes, not be {shown(prefixes)}")
    found: dict[str, str] = {}
    for pair in prefixes.items():
        # `{layer}` is how `blockforge import --all` writes a prefix.
        ours, theirs = (checked_prefix(one).replace("{layer}", "*").split("*") for one in pair)
        if len(ours) != len(theirs):
            raise BlockforgeError(f"prefixes: {shown(pair[0])} and its prefix differ in their *s")
        pattern = re.compile(r"([^.]+)".join(map(re.escape, ours)))
        if not (matches := [match for path in paths if (match := pattern.fullmatch(path))]):
            raise BlockforgeError(
                f"prefixes: no block is at {shown(pair[0])}; the model has {listed(paths)}"
            )
        for match in matches:
            parts = zip(theirs, [*match.groups(), ""], strict=True)
            found.setdefault(match[0], "".join(text + star for text, star in parts))
    return {path: found.get(path, path) for path in paths}


def _options_for(
    blocks: Mapping[str, Block], layout: str | None, key_map: Mapping[str, str]
) -> dict[str, tuple[str | None, dict[str, str]]]:
    """The layout and key map of each block. A model may have dense blocks beside mixtures."""
    specs = {path: block.requested_spec for path, block in blocks.items()}
    keys = {path: mappable_keys(spec) for path, spec in specs.items()}
    key_map = checked_key_map(key_map, {key: 0 for some in keys.values() for key in some})
    # If it holds no block, each is given it, and the error says what it has no place for.
    held = [path for path in specs if layout and find_layout(layout).holds(specs[path])] or specs
    return {
        path: (
            layout if path in held else None,
            {k: key_map[k] for k in keys[path] if k in key_map},
        )
        for path in blocks
    }


def _plan(
    opened: OpenModel,
    path: str,
    block: Block,
    prefix: str,
    layout: str | None,
    key_map: dict[str, str],
) -> Plan:
    """As the user says, unless the weights have the block's own keys already."""
    # A patched block has its model's layer names, and maybe one layer for gate and up.
    layers = {role: block.layer_path(role) for role in block.requested_spec.projections()}
    own_names = {role: name for role, name in layers.items() if name != role}
    own_layout = OWN_LAYOUT if len(set(layers.values())) == len(layers) else "phi3"
    as_own = partial(plan_into, block, opened, path, own_layout, own_names)
    own_keys = [joined(path, name) for name in parameters_of(block) if name.endswith("weight")]
    has_own_keys = all(key in opened.names for key in own_keys)
    is_dict = isinstance(opened.checkpoint, InMemoryCheckpoint)
    if (
        has_own_keys
        and is_dict
        and all(id(opened.checkpoint.tensor(k)) in _RESULTS for k in own_keys)
    ):
        return as_own()
    try:
        return plan_into(block, opened, prefix, layout, key_map or ({} if layout else own_names))
    except CheckpointError:
        with suppress(CheckpointError):
            if has_own_keys:  # an earlier result that has been through a file, or a patched model's
                return as_own()
        raise


def _other_tensors(opened: OpenModel, used: set[str]) -> dict[str, mx.array]:
    checkpoint = opened.checkpoint
    names = [name for name in checkpoint.names if name not in used]
    if fp8 := [name for name in names if checkpoint.entry(name).dtype.startswith("F8")]:
        raise BlockforgeError(f"{opened.label}: MLX would read FP8 as integers: {listed(fp8)}")
    # File by file, since only so many stay open.
    arrays = {name: checkpoint.tensor(name) for name in sorted(names, key=checkpoint.label_of)}
    return {name: arrays[name] for name in names}


def _prepare(block: Block, plan: Plan) -> None:
    newly_packed = plan.spec.packings().keys() - block.requested_spec.packings().keys()
    prepare(block, plan)
    # mlx-lm's loader calls `nn.quantize` next, which refuses a listed layer that lacks this method.
    for path in newly_packed:
        layer = block.projection(path)
        layer.to_quantized = partial(_as_it_is, layer)


def _as_it_is(layer: nn.Module, **_settings: Any) -> nn.Module:
    return layer
