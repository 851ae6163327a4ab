"""From a checkpoint into a block, all or nothing."""

from collections.abc import Mapping
from typing import TypeVar

from blockforge.backend import mx, nn, tree_unflatten
from blockforge.checkpoint.arrays import read_arrays
from blockforge.checkpoint.plan import Plan, plan_for
from blockforge.errors import BlockforgeError, listed, shown
from blockforge.nn.block import Block
from blockforge.nn.layers import ExpertLinear, Router, packed
from blockforge.sources.checkpoint import Checkpoint
from blockforge.sources.folders import ModelSource
from blockforge.spec import Spec

AnyBlock = TypeVar("AnyBlock", bound=Block)

_OWN_LAYERS = (nn.Linear, nn.QuantizedLinear, ExpertLinear, Router)


def load_weights(
    block: AnyBlock,
    source: ModelSource,
    prefix: str | None = "",
    *,
    layout: str | None = None,
    key_map: Mapping[str, str] | None = None,
) -> AnyBlock:
    """Load a block's weights from a safetensors file, a folder or a Hub id, and return the block.

    `prefix` is where the block lies, such as `model.layers.3.mlp`. `layout` is needed where the
    names don't settle it. `key_map` maps the block's layers or weight keys to stored names.
    The block ends in eval mode or, after an error, as it was.
    """
    spec = require_own_layers(block, "load weights into")
    plan = plan_for(spec, Checkpoint(source), checked_prefix(prefix), layout, key_map)
    load_planned(block, plan)
    return block


def load_planned(block: Block, plan: Plan) -> None:
    packings = plan.spec.packings() | block.weights_spec.packings()
    for keys in block.keys_of_parameters().values():
        if len({packings.get(key.rpartition(".")[0]) for key in keys}) > 1:
            raise BlockforgeError("gate and up are one layer here, so they must be packed alike")
    attach(block, plan, evaluated(fitted_arrays(block, plan), plan))


def checked_prefix(prefix: str | None) -> str:
    if not isinstance(prefix, str | None):
        raise BlockforgeError(f"prefix must be text such as 'layers.0.mlp', not {shown(prefix)}")
    return (prefix or "").rstrip(".")


def require_block(block: object, action: str) -> None:
    if not isinstance(block, Block):
        raise BlockforgeError(f"cannot {action} a {type(block).__name__}: it is not a block")


def require_own_layers(block: Block, action: str) -> Spec:
    """The block's spec, provided that it accounts for the block's layers and weights."""
    require_block(block, action)
    spec = block.weights_spec
    for path in spec.projections():
        if (kind := type(block.projection(path))) not in _OWN_LAYERS:
            raise _not_its_own(action, f"{path} is a {kind.__name__}")
    wanted = spec.parameter_shapes()
    found = {key: array.shape for key, array in block.weights().items()}
    if differing := [key for key in wanted | found if wanted.get(key) != found.get(key)]:
        raise _not_its_own(action, f"its spec does not describe {listed(differing)}")
    return spec


def _not_its_own(action: str, cause: str) -> BlockforgeError:
    return BlockforgeError(
        f"cannot {action} this block: {cause}. It is sharded, or its layers were replaced; "
        "do this before sharding or adding LoRA adapters, or fuse the adapters first"
    )


def fitted_arrays(block: Block, plan: Plan) -> dict[str, mx.array]:
    """The stored arrays, unevaluated, in the dtypes and packings that the block asks for."""
    arrays, current, spec = read_arrays(plan), block.weights(), block.weights_spec
    if _asks_for_dtype(block):
        dtypes = {key: _float_dtype(key, current, spec) for key in arrays}
    else:
        dtypes = {key: array.dtype for key, array in arrays.items()}
    stored = (
        plan.spec.replace_in_ffn(overflows_float16=True) if plan.overflows_float16 else plan.spec
    )
    is_float16 = mx.float16 in dtypes.values()
    for key, tensor in (
        (stored.replace(dtype="float16") if is_float16 else stored).tensors().items()
    ):
        arrays[key] = arrays[key].astype(getattr(mx, tensor.dtype) if tensor.dtype else dtypes[key])
    for path in spec.packings().keys() - plan.spec.packings().keys():
        parts = packed(arrays[f"{path}.weight"], spec.packings()[path])
        arrays |= {f"{path}.{name}": array for name, array in parts.items()}
    return arrays


def _asks_for_dtype(block: Block) -> bool:
    inner = (child for child in block.values() if isinstance(child, Block))
    return block._declared.dtype is not None or any(map(_asks_for_dtype, inner))


def _float_dtype(key: str, current: Mapping[str, mx.array], spec: Spec) -> mx.Dtype:
    """The dtype that the block has for a tensor, whether or not its layer is packed there."""
    layer = key.rpartition(".")[0]
    held = [current.get(name) for name in (key, f"{layer}.scales", f"{layer}.weight")]
    floats = (a.dtype for a in held if a is not None and mx.issubdtype(a.dtype, mx.floating))
    return next(floats, getattr(mx, spec.dtype or "float32"))


def evaluated(arrays: dict[str, mx.array], plan: Plan) -> dict[str, mx.array]:
    """Read the arrays, one at a time so that the stored form of only one is held."""
    for key in arrays:
        arrays[key] = array = mx.contiguous(arrays[key])
        try:
            mx.eval(array)
        except RuntimeError as error:
            raise BlockforgeError(
                f"cannot read {key} of {plan.checkpoint.label}: {error}"
            ) from None
        if array.dtype == mx.float16 and _overflowed(array, key, plan):
            raise BlockforgeError(
                f"{plan.checkpoint.label}: {key} has values too large for float16; "
                "use bfloat16 or float32"
            )
    return arrays


def _overflowed(array: mx.array, key: str, plan: Plan) -> bool:
    slot = plan.slots.get(key)
    was_float16 = slot is not None and plan.checkpoint.entry(slot.names[0]).dtype == "float16"
    return not was_float16 and bool(mx.isinf(array).any())


def attach(block: Block, plan: Plan, arrays: Mapping[str, mx.array]) -> None:
    """Put checked arrays into the block. Nothing here can fail halfway."""
    if plan.overflows_float16:
        change = {"overflows_float16": True}
        block.redeclare(**({"ffn": change} if plan.spec.type == "residual" else change))
    already = block.weights_spec.packings()
    block.pack({path: p for path, p in plan.spec.packings().items() if path not in already})
    block.update(tree_unflatten(block.as_parameters(arrays)))
    block.eval()
