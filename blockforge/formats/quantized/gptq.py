"""GPTQ and AWQ: unsigned codes in 32-bit words, stored with the inputs first."""

from blockforge.errors import shown
from blockforge.formats.quantized.codes import Codes, StoredWeight, ceil_div
from blockforge.sources.headers import FLOATS, loaded_dtype

_WORDS = ("int32", "uint32")


def gptq_or_awq_codes(weight: StoredWeight) -> Codes:
    """GPTQ fills a word from consecutive inputs, and AWQ from consecutive outputs."""
    weight.require("qzeros", "qweight", "qweight")
    weight.require("qweight", "scale", "scales")
    weight.require("qweight", "qzeros", "qzeros")
    for role, dtypes in (("qweight", _WORDS), ("qzeros", _WORDS), ("scale", FLOATS)):
        if len(shape := weight.entry(role, dtypes).shape) != 2 or 0 in shape:
            raise weight.error(role, f"has shape {shape}, but must be a matrix")
    (rows, columns), scale = weight.entry("qweight").shape, weight.entry("scale")
    method = weight.settings.get("quant_method")
    is_awq = method == "awq" if method in ("awq", "gptq") else scale.shape[1] == 8 * columns
    outputs = 8 * columns if is_awq else columns
    bits = _bits(weight, outputs, is_awq)
    inputs = rows if is_awq else rows * 32 // bits
    group_size = _group_size(weight, inputs)
    groups = ceil_div(inputs, group_size)
    weight.require_shape("scale", (groups, outputs))
    weight.require_shape("qzeros", (groups, ceil_div(outputs * bits, 32)))
    is_reordered = weight.settings.get("desc_act") is True and groups > 1 and not is_awq
    is_reordered &= not weight.settings.get("static_groups")
    if is_reordered:
        weight.require("qweight", "groups", "g_idx")
    if "groups" in weight.parts:
        weight.require_shape("groups", (inputs,), ("int32", "int64"))
    if "input_divisors" in weight.parts:
        weight.require_shape("input_divisors", (inputs,), FLOATS)
    parts = weight.used("qweight", "scale", "qzeros", "groups", "input_divisors")
    return Codes(
        parts | {"zeros": parts["qzeros"]},
        (outputs, inputs),
        loaded_dtype(scale.dtype),
        "unsigned",
        bits,
        block=(1, group_size),
        grid=(outputs, groups),
        order="awq" if is_awq else "gptq",
        zero_offset=0 if is_awq else _zero_offset(weight),
        is_reordered=is_reordered,
    )


def _stated(weight: StoredWeight, *fields: str) -> int | None:
    """A setting of the config, unless GPTQModel's `dynamic` gives some layers their own."""
    values = (weight.settings.get(field) for field in fields)
    found = next((value for value in values if type(value) is int and value), None)
    return None if weight.settings.get("dynamic") else found


def _bits(weight: StoredWeight, outputs: int, is_awq: bool) -> int:
    by_shape = 4 if is_awq else weight.entry("qzeros").shape[1] * 32 // outputs
    bits = _stated(weight, "bits", "w_bit") or by_shape
    if bits not in ((4,) if is_awq else (2, 3, 4, 8)):
        method = "AWQ" if is_awq else "GPTQ"
        raise weight.error(
            "qweight", f"would be {method} with {shown(bits)} bits, which is not read"
        )
    return bits


def _group_size(weight: StoredWeight, inputs: int) -> int:
    if stated := _stated(weight, "group_size", "q_group_size"):
        return stated if 0 < stated < inputs else inputs
    groups = weight.entry("scale").shape[0]
    # Groups are a power of two wide, and the last may be cut off.
    size = inputs if groups == 1 else 2 ** (ceil_div(inputs, groups) - 1).bit_length()
    is_uneven = ceil_div(inputs, size) != groups or inputs % size
    if is_uneven and "groups" not in weight.parts:
        raise weight.error("scale", f"has {groups} groups for {inputs} inputs, of no stated size")
    return size


def _zero_offset(weight: StoredWeight) -> int | None:
    """GPTQ's first format, which is the default, stores each zero less one."""
    if not weight.settings:
        return None
    formats = [weight.settings.get(field) for field in ("checkpoint_format", "format")]
    return 0 if "gptq_v2" in (str(one).lower() for one in formats) else 1
