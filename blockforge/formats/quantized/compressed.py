"""compressed-tensors: the scheme that its config gives a layer, and its packed integers."""

import re
from collections.abc import Mapping

from blockforge.errors import BlockforgeError, shown
from blockforge.formats.quantized.codes import Codes, StoredWeight, ceil_div
from blockforge.formats.quantized.settings import Settings, mapping_at
from blockforge.sources.headers import FLOATS, loaded_dtype
from blockforge.spec.quantization import MODES


def schemes_for(weight: StoredWeight, kind: str) -> list[Settings]:
    """The `weights` settings, of type int or float, that may be this layer's.

    A target that names the layer wins over one that names its class, as in compressed-tensors.
    """
    if weight.settings.get("quant_method") != "compressed-tensors":
        return []
    layer = weight.name.removesuffix(".weight")
    named: list[Settings] = []
    others: list[Settings] = []
    for group in mapping_at(weight.settings, "config_groups").values():
        scheme = mapping_at(group, "weights") if isinstance(group, Mapping) else {}
        if scheme and scheme.get("type", "int") == kind:
            targets = group.get("targets")
            is_named = isinstance(targets, list) and any(_names(str(t), layer) for t in targets)
            (named if is_named else others).append(scheme)
    return named or others


def _names(target: str, layer: str) -> bool:
    if not target.startswith("re:"):
        return target == layer
    try:
        return bool(re.match(target[3:], layer))
    except re.error as error:
        raise BlockforgeError(
            f"the config's target {shown(target)} is no pattern: {error}"
        ) from None


def scale_block_of(scheme: Settings, rows: int, columns: int) -> tuple[int, int] | None:
    """The rows and columns that share a scale. None if the scheme doesn't say."""
    size, strategy = scheme.get("group_size"), scheme.get("strategy")
    if strategy == "block":
        return sizes_of(scheme.get("block_structure"))
    if strategy == "channel" or size == -1:
        return 1, columns
    return (rows, columns) if strategy == "tensor" else sizes_of([1, size])


def sizes_of(block: object) -> tuple[int, int] | None:
    if isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block):
        return block[0], block[1]
    return None


def is_reordered(weight: StoredWeight, schemes: list[Settings]) -> bool:
    """Whether an order of columns is stored. Raises if it or the scheme's zeros are missing."""
    codes = "packed" if "packed" in weight.parts else "weight"
    if schemes and all(scheme.get("symmetric") is False for scheme in schemes):
        weight.require(codes, "zeros", "weight_zero_point")
    if schemes and all(scheme.get("actorder") in ("group", "dynamic", True) for scheme in schemes):
        weight.require(codes, "groups", "weight_g_idx")
    return "groups" in weight.parts


def packed_integer_codes(weight: StoredWeight) -> Codes:
    """Signed codes, raised by half their range and packed as MLX packs its own."""
    weight.require("packed", "scale", "weight_scale")
    weight.require_matrices("packed")
    *stack, rows, words = weight.entry("packed").shape
    scale, schemes = weight.entry("scale", FLOATS), schemes_for(weight, "int")
    bits, columns, block, scheme = _fitting(weight, schemes or [_by_shapes(weight)], rows, words)
    grid = (*stack, ceil_div(rows, block[0]), ceil_div(columns, block[1]))
    if "zeros" in weight.parts and block[0] == 1:
        weight.require_shape("zeros", (*stack, ceil_div(rows * bits, 32), grid[-1]), ["int32"])
    elif "zeros" in weight.parts:
        weight.require_shape("zeros", scale.shape, ["int8"])
    if "groups" in weight.parts:
        weight.require_shape("groups", (columns,), ("int32", "int64"))
    return Codes(
        weight.used("packed", "scale", "zeros", "groups", "shape"),
        (*stack, rows, columns),
        loaded_dtype(scale.dtype),
        "unsigned",
        bits,
        block,
        grid,
        is_reordered=is_reordered(weight, [scheme]),
    )


def _fitting(
    weight: StoredWeight, schemes: list[Settings], rows: int, words: int
) -> tuple[int, int, tuple[int, int], Settings]:
    """The bits, the width and the block of the first scheme that the scale's shape fits."""
    found, stack, wanted = weight.entry("scale").shape, weight.entry("packed").shape[:-2], []
    for scheme in schemes:
        if type(bits := scheme.get("num_bits", 8)) is not int or bits not in MODES["affine"].bits:
            raise weight.error("packed", f"has {shown(bits)} bits, which are not read")
        columns = words * 32 // bits
        block = scale_block_of(scheme, rows, columns) or (rows, columns)
        wanted.append((*stack, ceil_div(rows, block[0]), ceil_div(columns, block[1])))
        if found == wanted[-1] or (wanted[-1] == (1, 1) and found in ((), (1,))):
            return bits, columns, block, scheme
    raise weight.error("scale", f"has shape {found}, but the weight's codes need {wanted[0]}")


def _by_shapes(weight: StoredWeight) -> Settings:
    """The scheme of a weight with no config. In memory, its stored width can be read for that."""
    if weight.checkpoint.folder or "shape" not in weight.parts:
        raise weight.error(
            "packed", "is from compressed-tensors, but no config.json beside it gives its bits"
        )
    weight.require_shape("shape", (len(weight.entry("packed").shape),))
    columns = max(int(weight.checkpoint.tensor(weight.parts["shape"])[-1]), 1)
    scheme: dict[str, object] = {"num_bits": weight.entry("packed").shape[-1] * 32 // columns}
    if len(grid := weight.entry("scale").shape) > 1:
        scheme["group_size"] = columns // max(grid[-1], 1)
    return scheme
