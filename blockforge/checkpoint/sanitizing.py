"""Putting a whole checkpoint under a model's own keys, for MLX's strict `load_weights`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar
from weakref import finalize

from blockforge.backend import mx, nn, parameters_of
from blockforge.checkpoint.arrays import read_weights
from blockforge.checkpoint.loading import plan_into, prepare
from blockforge.checkpoint.locating import checked_prefix, locate
from blockforge.checkpoint.mismatches import CheckpointError
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.other_tensors import other_tensors
from blockforge.checkpoint.plan import Plan
from blockforge.errors import BlockforgeError, listed, shown
from blockforge.formats.opening import open_tensors
from blockforge.layouts.catalog import OWN_LAYOUT, find_layout
from blockforge.layouts.key_map import (
    KeyMap,
    checked_key_map,
    ffn_names,
    mappable_keys,
    passed_over,
)
from blockforge.layouts.names import joined
from blockforge.nn.block import Block
from blockforge.nn.requirements import require_own_layers
from blockforge.sources.folders import ModelSource
from blockforge.sources.in_memory import InMemoryCheckpoint
from blockforge.sources.tensors import Tensors
from blockforge.spec import ResidualSpec


class _Request(NamedTuple):
    """Where the user says that one block's tensors are."""

    prefix: str
    layout: str | None
    key_map: KeyMap | None


# By the id of each array that we have returned and that is still alive, the requests that it has
# been through. Nothing else can tell a square weight that has been transposed from one that hasn't.
_APPLIED: dict[int, list[_Request]] = {}
# Likewise, the adapters that have been merged into the result that it is from.
_MERGED: dict[int, set[str]] = {}

_Mark = TypeVar("_Mark")


def sanitize(
    model: nn.Module,
    weights: Mapping[str, mx.array] | ModelSource,
    prefixes: Mapping[str, str] | None = None,
    layout: str | None = None,
    key_map: KeyMap | None = None,
    *,
    adapter: ModelSource | None = None,
) -> dict[str, mx.array]:
    """Give the tensors of each block in a model that block's own keys, shapes and dtypes.

    A block that lacks the checkpoint's quantization or `overflows_float16` gains it, as in
    `load_weights`. The model's weights are not loaded.

    Args:
        model: Any MLX module that holds blocks.
        weights: A dict of arrays, a safetensors or GGUF file, a folder or a Hub id.
        prefixes: From a block's path in the model to its prefix in the checkpoint, where the two
            differ. Each `*` stands for one part, such as a layer's number.
        layout: How the tensors are arranged. It applies to the blocks that it can hold.
        key_map: From layers or weight keys to stored names, for the blocks that have those keys.
        adapter: A PEFT, mlx-lm or diffusers LoRA to merge: a folder, a file or a Hub id.

    Returns:
        A new dict, in which all other tensors are as they were, except that an adapter is merged
        and another library's quantized weights are decoded for the model's layers. Lazy arrays
        stay lazy, except those that come from GGUF, have an adapter added, are quantized here or
        belong to a shared block. Sanitizing it again changes nothing. Only these very arrays are
        known to have the adapter, so leave `adapter` out once they are cast or saved.

    Raises:
        BlockforgeError: If a block's tensors are missing, left over or of another shape. The
            model then stays as it was.

    Example:
        >>> model.load_weights(list(bf.sanitize(model, "ckpt").items()))
    """
    blocks = _blocks_in(model)
    tensors, merged = _with_adapter_once(weights, adapter)
    opened = OpenModel(tensors)
    requests = _requests_for(blocks, prefixes or {}, layout, key_map or {})
    plans = _plans(opened, blocks, requests)
    if isinstance(weights, Mapping):
        _refuse_offset_on_gguf(plans)
    converted = {
        path: blocks[path].as_parameters(read_weights(plan, lazily=True))
        for path, plan in plans.items()
    }
    _require_shared_alike(blocks, converted)
    used = (one.names for plan in plans.values() for one in plan.tensors.values())
    spare = (plan.zero_biases for plan in plans.values())
    result = other_tensors(model, opened.checkpoint, set(chain(*used, *spare)))
    keys = [joined(path, name) for path, arrays in converted.items() for name in arrays]
    if clashes := [key for key in keys if key in result]:
        raise BlockforgeError(
            f"{opened.label}: a block's tensors would replace the stored {listed(clashes)}"
        )
    if merged:
        result = {name: mx.array(array) for name, array in result.items()}
    for path, plan in plans.items():
        applied = [*_applied_to(opened, path, blocks[path]), requests[path]]
        for name, array in converted[path].items():
            result[joined(path, name)] = own = mx.array(array)
            _mark(own, _APPLIED, applied)
        _prepare(blocks[path], plan)
    for array in result.values() if merged else ():
        _mark(array, _MERGED, merged)
    return result


def _mark(array: mx.array, marks: dict[int, _Mark], mark: _Mark) -> None:
    """`array` must be a new object, and never the caller's own."""
    marks[id(array)] = mark
    finalize(array, marks.pop, id(array))


def _with_adapter_once(
    weights: Mapping[str, mx.array] | ModelSource, adapter: ModelSource | None
) -> tuple[Tensors, set[str]]:
    """The tensors, with the adapter unless they have it already, and all that they then have."""
    tensors = open_tensors(source := _checked_weights(weights), adapter)
    arrays = weights if isinstance(weights, Mapping) else {}
    earlier = {name: _MERGED.get(id(array), set()) for name, array in arrays.items()}
    merged = set[str]().union(*earlier.values())
    if not (files := tensors.files):
        return tensors, merged
    if (identity := files.identity) not in merged:
        return tensors, merged | {identity}
    if lacking := [name for name in earlier if identity not in earlier[name]]:
        raise BlockforgeError(
            f"sanitize() has merged {files.label} into these weights already, but not into "
            f"{listed(lacking)}; leave adapter= out, or start from the stored weights"
        )
    return open_tensors(source), merged


def _blocks_in(model: nn.Module) -> dict[str, Block]:
    """The outermost blocks by path."""
    if not isinstance(model, nn.Module):
        raise BlockforgeError(f"sanitize() takes an MLX model first, not {type(model).__name__}")
    blocks = {path: one for path, one in model.named_modules()[::-1] if isinstance(one, Block)}
    inner = {id(one) for block in blocks.values() for one in block.modules() if one is not block}
    outermost = {path: block for path, block in blocks.items() if id(block) not in inner}
    if not outermost:
        raise BlockforgeError(f"this {type(model).__name__} holds no blockforge block")
    for path, block in outermost.items():
        require_own_layers(block, f"sanitize {path or 'weights'} for")
    return outermost


def _checked_weights(weights: Mapping[str, mx.array] | ModelSource) -> Tensors | ModelSource:
    if not isinstance(weights, Mapping):
        return weights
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


def _requests_for(
    blocks: Mapping[str, Block],
    prefixes: Mapping[str, str],
    layout: str | None,
    key_map: KeyMap,
) -> dict[str, _Request]:
    """What applies to each block. A model may have dense blocks beside mixtures."""
    specs = {path: block.requested_spec for path, block in blocks.items()}
    keys = {path: mappable_keys(spec) for path, spec in specs.items()}
    names = checked_key_map(key_map, {key: 0 for some in keys.values() for key in some})
    # If it holds no block, each is given it, and the error says what it has no place for.
    held = [path for path in specs if layout and find_layout(layout).holds(specs[path])] or specs
    requests = {}
    for path, prefix in _prefixes_of(list(blocks), prefixes).items():
        renamed = {key: names[key] for key in keys[path] if key in names} | passed_over(key_map)
        request = _Request(prefix, layout if path in held else None, renamed)
        if parameters_of(blocks[path]).keys() <= blocks[path].keys_of_parameters().keys():
            requests[path] = request
        elif request != (path, None, {}):  # with nothing to convert, MLX loads it as it is
            raise BlockforgeError(
                f"the activation of {path or 'the block'} has weights, which no layout holds; "
                "convert this block's tensors yourself"
            )
    return requests


def _plans(
    opened: OpenModel, blocks: Mapping[str, Block], requests: Mapping[str, _Request]
) -> dict[str, Plan]:
    """As the user says, unless the weights have been sanitized already."""
    own_keys = {joined(path, name) for path in blocks for name in parameters_of(blocks[path])}

    def has_unconverted(path: str) -> bool:
        spec = blocks[path].requested_spec
        with suppress(BlockforgeError):
            names = ffn_names(locate(opened, spec, *requests[path]), spec)
            return opened.names.count(names - own_keys) > 0
        return False

    def as_asked(path: str) -> _Request:
        request, own = requests[path], _own_request(path, blocks[path])
        if request in _applied_to(opened, path, blocks[path]) and not has_unconverted(path):
            return own
        if request.layout or request.key_map or not own.key_map:
            return request
        # A patched block is looked for under its model's names, which a family may transpose.
        return _Request(request.prefix, None if opened.known_layers else own.layout, own.key_map)

    try:
        return {path: plan_into(blocks[path], opened, *as_asked(path)) for path in requests}
    except CheckpointError:
        # It may be an earlier result that has been through a file. Then all of it is.
        if not any(map(has_unconverted, requests)):
            with suppress(CheckpointError):
                return {
                    path: plan_into(blocks[path], opened, *_own_request(path, blocks[path]))
                    for path in requests
                }
        raise


def _own_request(path: str, block: Block) -> _Request:
    """The block's own keys. A patched one has its model's, and maybe one layer for gate and up."""
    layers = {role: block.layer_path(role) for role in block.requested_spec.projections()}
    layout = OWN_LAYOUT if len(set(layers.values())) == len(layers) else "phi3"
    return _Request(path, layout, {role: name for role, name in layers.items() if name != role})


def _applied_to(opened: OpenModel, path: str, block: Block) -> list[_Request]:
    """The requests that the arrays under a block's own keys have been through."""
    if opened.checkpoint.folder:
        return []
    keys = filter(opened.names.__contains__, (joined(path, name) for name in parameters_of(block)))
    found = (_APPLIED.get(id(opened.checkpoint.tensor(key))) for key in keys)
    return next(filter(None, found), [])


def _refuse_offset_on_gguf(plans: Mapping[str, Plan]) -> None:
    """Among arrays, only the names show that they are from GGUF. A file is checked by its plan."""
    for path, plan in plans.items():
        has_offset = isinstance(plan.spec, ResidualSpec) and plan.spec.norm.offset
        if has_offset and plan.location.layout.name.startswith("gguf"):
            raise BlockforgeError(
                f"the weights of {path or 'the block'} have GGUF's names, and llama.cpp adds any "
                "offset to the norms; remove `offset` from the spec, or give the file itself"
            )


def _require_shared_alike(
    blocks: Mapping[str, Block], converted: Mapping[str, Mapping[str, mx.array]]
) -> None:
    """MLX would load a block that is at two paths twice, and keep the last."""
    first_path: dict[int, str] = {}
    for path, arrays in converted.items():
        first = first_path.setdefault(id(blocks[path]), path)
        if first != path and not all(
            name in converted[first]
            and mx.array_equal(array, converted[first][name], equal_nan=True)
            for name, array in arrays.items()
        ):
            raise BlockforgeError(
                f"{first} and {path} are one block in the model, but their stored weights differ; "
                "build a block for each"
            )


def _prepare(block: Block, plan: Plan) -> None:
    newly_packed = plan.spec.packings().keys() - block.requested_spec.packings().keys()
    prepare(block, plan)
    # mlx-lm's loader calls `nn.quantize` next, which refuses a listed layer that lacks this method.
    for path in newly_packed:
        layer = block.projection(path)
        layer.to_quantized = partial(_as_it_is, layer)


def _as_it_is(layer: nn.Module, **_settings: Any) -> nn.Module:
    return layer
