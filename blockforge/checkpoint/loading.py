"""From a checkpoint into a block, all or nothing."""

from collections.abc import Mapping
from typing import TypeVar

from blockforge.backend import dtype_name, mx, nn, parameters_of, tree_unflatten
from blockforge.checkpoint.arrays import read_arrays
from blockforge.checkpoint.plan import Plan, plan_for
from blockforge.errors import BlockforgeError, listed, shown
from blockforge.nn.block import Block
from blockforge.nn.layers import ExpertLinear, Router, packed
from blockforge.sources.checkpoint import Checkpoint
from blockforge.sources.folders import ModelSource
from blockforge.spec import Spec
from blockforge.spec.ffn import out_dtype_of, widened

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
    plan = safe_in_float16(block, plan)
    attach(block, plan, evaluated(fitted_arrays(block, plan), plan))


def safe_in_float16(block: Block, plan: Plan) -> Plan:
    """The plan with `out_dtype: float32`, if the weights need it in the dtype they will have."""
    # A preset knows whether it overflows, under whatever names its weights come.
    if not (plan.overflows_float16 or out_dtype_of(block.weights_spec.replace(dtype="float16"))):
        return plan
    if _asks_for_dtype(block):
        arrays = parameters_of(block).values()
        dtypes = {block.weights_spec.dtype, *(dtype_name(array.dtype) for array in arrays)}
    else:
        dtypes = {plan.checkpoint.entry(slot.names[0]).dtype for slot in plan.slots.values()}
    return plan._replace(spec=widened(plan.spec)) if "float16" in dtypes else plan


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
    found = {key: array.shape for key, array in parameters_of(block).items()}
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
    arrays, current, tensors = read_arrays(plan), parameters_of(block), plan.spec.tensors()
    spec = block.weights_spec
    asks = _asks_for_dtype(block)
    for key, array in arrays.items():
        if dtype := tensors[key].dtype:
            arrays[key] = array.astype(getattr(mx, dtype))
        elif asks:
            arrays[key] = array.astype(_float_dtype(key, current, spec))
    for path in spec.packings().keys() - plan.spec.packings().keys():
        parts = packed(arrays[f"{path}.weight"], spec.packings()[path])
        arrays |= {f"{path}.{name}": array for name, array in parts.items()}
    return arrays


def _asks_for_dtype(block: Block) -> bool:
    inner = (child for child in block.values() if isinstance(child, Block))
    return block.has_own_dtype or any(map(_asks_for_dtype, inner))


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
    if out_dtype_of(plan.spec) != out_dtype_of(block.weights_spec):
        block.widen_output()
    already = block.weights_spec.packings()
    block.pack({path: p for path, p in plan.spec.packings().items() if path not in already})
    block.update(tree_unflatten(list(arrays.items())))
    block.eval()
