"""Our block for an identified module, with that module's weights."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from blockforge.backend import mx, nn, parameters_of, tree_unflatten
from blockforge.errors import BlockforgeError
from blockforge.factory import build
from blockforge.identify.identifying import Identified
from blockforge.identify.mlx_subject import as_expert_linear, is_switch_layer
from blockforge.layouts.catalog import all_layouts
from blockforge.layouts.names import parent_of
from blockforge.layouts.stored_tensor import StoredTensor
from blockforge.nn.block import Block
from blockforge.nn.layers import packing_of, without_adapter
from blockforge.sources.arranging import from_stored
from blockforge.spec import DenseSpec, Packing


def block_of(identified: Identified, module: Any) -> Block:
    """A block in eval mode, with the module's weights in their own dtypes and packings."""
    tensors = dict(identified.tensors)
    packings: dict[str, Packing] = {}
    if isinstance(module, nn.Module):
        fetch = _mlx_arrays(module, tensors, packings)
    else:
        from blockforge.identify.torch_subject import read_weight  # imports PyTorch

        fetch = partial(read_weight, module)
    weights = {}
    for key, stored in tensors.items():
        parts = list(map(fetch, stored.names))
        array = from_stored(mx.stack(parts) if stored.per_expert else parts[0], stored)
        mx.eval(array := mx.contiguous(array))
        weights[key] = array
    block = build(identified.spec.with_packings(packings))
    block.update(tree_unflatten(weights))
    block.eval()
    if not isinstance(module, nn.Module):
        _keep_result_in_float32(block, identified)
    return block


def _keep_result_in_float32(block: Block, identified: Identified) -> None:
    """Where a PyTorch module does so already, or would overflow float16 as T5's FFN does."""
    spec = block.requested_spec
    if not isinstance(spec.ffn_spec, DenseSpec):
        return
    first, *_, last = (block.projection(path) for path in spec.projections())
    if last["weight"].dtype == mx.float32 != first["weight"].dtype:
        block.redeclare(spec.replace_in_ffn(out_dtype="float32"))
    elif _is_named_as_overflowing(identified.without_norms()):
        block.redeclare(spec.replace_in_ffn(overflows_float16=True))
        if first["weight"].dtype == mx.float16:
            last.set_dtype(mx.float32)


def _is_named_as_overflowing(ffn: Identified) -> bool:
    """Only names can tell, so the table of layouts decides, as it does for a checkpoint."""
    return any(
        all(
            (usual := layout.stored_tensor(ffn.spec, key))
            and f".{ffn.tensors[key].names[0]}".endswith(f".{usual.names[0]}")
            for key in (f"{path}.weight" for path in ffn.spec.projections())
        )
        for layout in all_layouts().values()
        if layout.overflows_float16 and layout.is_chosen_by_names(ffn.spec)
    )


def _mlx_arrays(
    module: nn.Module, tensors: dict[str, StoredTensor], packings: dict[str, Packing]
) -> Callable[[str], mx.array]:
    """A reader of arrays by name. Adds quantized layers' scales to `tensors`, and their settings
    to `packings`."""
    modules = dict(module.named_modules())

    @cache
    def layer_at(path: str) -> nn.Module:
        layer = modules[path]
        if without_adapter(layer) is not layer:
            layer = layer.fuse(dequantize=True)
        return as_expert_linear(layer) if is_switch_layer(layer) else layer

    def fetch(name: str) -> mx.array:
        path, _, last = name.rpartition(".")
        array: mx.array = layer_at(path)[last] if path in modules else parameters_of(module)[name]
        return array

    for key, stored in list(tensors.items()):
        role, _, tensor = key.rpartition(".")
        paths = [parent_of(name) for name in stored.names]
        if tensor != "weight" or paths[0] not in modules:
            continue
        if len(found := {packing_of(layer_at(path)) for path in paths}) > 1:
            raise BlockforgeError(f"the experts of {stored.names[0]} are not all quantized alike")
        if packing := found.pop():
            packings[role] = packing
            for part in {"scales", "biases"} & layer_at(paths[0]).keys():
                if layer_at(paths[0])[part] is not None:
                    tensors[f"{role}.{part}"] = stored._replace(
                        names=tuple(f"{p}.{part}" for p in paths)
                    )
    return fetch
