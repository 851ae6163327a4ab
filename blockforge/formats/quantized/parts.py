"""Which stored tensors make up each quantized weight, judged by their names."""

import re
from collections.abc import Collection

# The last part of a tensor's name, and what the tensor is to the weight beside it.
_ROLES = {
    "qweight": "qweight",  # GPTQ and AWQ
    "weight_packed": "packed",  # compressed-tensors
    "weight_scale": "scale",
    "weight_scale_inv": "scale",  # it multiplies too: it is the inverse of the quantizer's factor
    "scale_weight": "scale",  # ComfyUI
    "qscale_weight": "scale",  # Mistral
    "weight_scale_2": "global_factor",  # ModelOpt
    "weight_global_scale": "global_divisor",  # compressed-tensors
    "qzeros": "qzeros",
    "weight_zero_point": "zeros",
    "g_idx": "groups",
    "weight_g_idx": "groups",
    "weight_shape": "shape",
    "pre_quant_scale": "input_factors",  # ModelOpt multiplies the layer's input by these
    "act.scales": "input_divisors",  # AWQ
    "comfy_quant": "comfy",
}
# Stacked experts have no `.weight`, and their scales are named like `down_proj_scale_inv`.
_OF_STACK = re.compile(r"(\w+_proj)_(\w+)")
_STACK_ENDINGS = {"scale": "weight_scale", "scale_inv": "weight_scale_inv"}
# These say how to round a layer's activations, which a block never does.
_FOR_ACTIVATIONS = {
    *("input_scale", "input_scale_ub", "input_global_scale", "input_zero_point", "scale_input"),
    *("output_scale", "output_zero_point", "activation_scale"),
}
# Passed over even with no weight beside them: scales for attention, and ComfyUI's marker.
_UNUSED = {"q_scale", "k_scale", "v_scale", "kv_scale", "qscale_act", "scaled_fp8"}
# AWQ divides a plain FFN's activation by a vector, which is folded into the layer after it.
_ACTIVATION_DIVISORS = (".act.scales", ".gelu_impl.scales")
_LAST_PROJECTIONS = ("c_proj", "dense_4h_to_h", "down_proj", "fc_out")
# Names that only one other library uses.
UNREAD_FORMATS = {
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "codebooks": "AQLM",
    "q_invperm": "EXL2",
    "q_groups": "EXL2",
    "trellis": "EXL3",
    "W_q": "HQQ",
    "_data": "quanto",
    "_weight_qdata": "torchao",
    "wscales": "SVDQuant",
}

Parts = dict[str, str]  # from a role to a stored name


def find_parts(names: Collection[str]) -> tuple[dict[str, Parts], dict[str, list[str]]]:
    """By each quantized weight's name, its parts, and the scales for its activations.

    A role that two tensors claim is listed a second time as `spare`.
    """
    found: dict[str, Parts] = {}
    for_activations: dict[str, list[str]] = {}
    for name in names:
        if name.endswith((".weight", ".bias")):  # nearly all of a float checkpoint
            continue
        weight, ending = _weight_and_ending(name, names)
        if ending in _UNUSED or (ending in _FOR_ACTIVATIONS and _is_stored(weight, names)):
            for_activations.setdefault(weight, []).append(name)
        elif role := _role(ending, weight, names):
            parts = found.setdefault(weight, {})
            parts["spare" if role in parts else role] = name
    for weight, parts in found.items():
        if weight in names:
            parts["weight"] = weight
    return found, for_activations


def _is_stored(weight: str, names: Collection[str]) -> bool:
    return weight in names or f"{weight}_packed" in names


def _weight_and_ending(name: str, names: Collection[str]) -> tuple[str, str]:
    layer, dot, ending = name.rpartition(".")
    start = layer + dot
    if name.endswith(_ACTIVATION_DIVISORS):
        for last in (f"{layer.rpartition('.')[0]}.{one}" for one in _LAST_PROJECTIONS):
            if f"{last}.qweight" in names:
                return f"{last}.weight", "act.scales"
    if (match := _OF_STACK.fullmatch(ending)) and start + match[1] in names:
        return start + match[1], _STACK_ENDINGS.get(match[2], match[2])
    return layer if f".{layer}".endswith(".weight") else f"{start}weight", ending


def _role(ending: str, weight: str, names: Collection[str]) -> str | None:
    start = weight.removesuffix("weight")
    if ending == "scales":  # MLX has this name too
        marks = ("qweight", "qzeros", "codebooks", "global_scale")
        return "scale" if any(start + mark in names for mark in marks) else None
    if ending == "global_scale":  # mlx-lm's NVFP4 experts
        return "global_largest" if f"{start}scales" in names else None
    if ending == "codebooks" and f"{start}codes" not in names:  # audio codecs have them too
        return None
    if ending == "scale":  # DeepSeek's own name, which norms and routers use for other things
        return "doubtful_scale" if weight in names else None
    return "unread" if ending in UNREAD_FORMATS else _ROLES.get(ending)
