"""How a LoRA's matrices lie on a stored weight. It needs only headers."""

import re
from typing import NamedTuple

from blockforge.errors import listed
from blockforge.formats.adapters.lora import Lora
from blockforge.formats.adapters.names import Place, may_hold_gate_too, place_of
from blockforge.formats.quantized.settings import settings_by_shapes
from blockforge.layouts.names import parent_of
from blockforge.sources.headers import FLOATS, loaded_dtype
from blockforge.sources.tensors import Tensors
from blockforge.spec import Packing
from blockforge.spec.quantization import MODES

_ALL = slice(None)
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_fc|c_proj)\.weight$")
_EMBEDDING = re.compile(r"\b(embed_tokens\w*|\w*embeddings?|embed_in|wte|wpe|shared)\.weight$")


class BaseWeight(NamedTuple):
    """A stored matrix, or a stack of them. The sizes are those of its floats."""

    name: str
    stack: tuple[int, ...]  # the number of experts, or nothing
    rows: int
    columns: int
    is_transposed: bool  # whether the rows are the inputs
    packing: Packing | None
    dtype: str

    @property
    def is_shown_transposed(self) -> bool:
        """gpt-oss's floats are (in, out), though its codes are not."""
        return self.name.endswith("_blocks")

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = self.rows, self.columns
        return (*self.stack, *(sizes[::-1] if self.is_shown_transposed else sizes))


class LoraFit(NamedTuple):
    """The share that one LoRA has in one weight."""

    lora: Lora
    experts: int  # in the LoRA. 0 if it is for one matrix
    pairs: dict[int, int]  # from the weight's matrices to the LoRA's, by number
    outputs: slice  # of the weight: all, or a fused weight's half
    lora_outputs: slice
    is_flipped: bool  # whether B A is (in, out)


def packing_names(name: str) -> tuple[str, str]:
    """Where a weight's scales and offsets would be."""
    if name.endswith("_blocks"):
        return f"{name.removesuffix('_blocks')}_scales", ""
    stem = name.removesuffix(".weight")
    return f"{stem}.scales", f"{stem}.biases"


def is_packed(base: Tensors, name: str) -> bool:
    return packing_names(name)[0] in base.names


def describe_weight(base: Tensors, name: str, lora: Lora) -> BaseWeight:
    """`lora` is for this weight, or for the same one of another expert."""
    lora.check_parts()
    shape, dtype, _ = base.entry(name)
    scales = packing_names(name)[0]
    if name.endswith("_blocks") and scales in base.names and len(shape) == 4 and dtype == "uint8":
        columns, dtype = 2 * shape[2] * shape[3], _config_dtype(base)
        weight = BaseWeight(
            name, shape[:1], shape[1], columns, False, Packing(32, 4, "mxfp4"), dtype
        )
    elif len(shape) in (2, 3) and dtype in FLOATS:
        is_transposed = _is_transposed(base, name, lora)
        sizes = shape[:-2], shape[-2], shape[-1]
        return BaseWeight(name, *sizes, is_transposed, None, loaded_dtype(dtype))
    elif len(shape) in (2, 3) and dtype == "uint32" and scales in base.names:
        packing = _packing(base, name, lora)
        stated = base.entry(scales).dtype
        dtype = stated if stated in FLOATS else _config_dtype(base)
        sizes = shape[:-2], shape[-2], shape[-1] * 32 // packing.bits
        weight = BaseWeight(name, *sizes, _is_embedding(lora), packing, dtype)
    else:
        raise lora.error(f"is for {listed([name])}, which is {dtype} {shape} and no linear layer's")
    assert weight.packing
    groups = (*weight.stack, weight.rows, weight.columns // weight.packing.group_size)
    for part in packing_names(name)[: 2 if weight.packing.mode == "affine" else 1]:
        if part not in base.names or base.entry(part).shape != groups:
            raise lora.error(f"is for {listed([name])}, which needs {listed([part])} of {groups}")
    return weight


def fit(base: Tensors, weight: BaseWeight, lora: Lora, experts: int) -> LoraFit:
    """`experts` is how many the checkpoint has in this mixture."""
    ours, theirs = place_of(lora.target), place_of(weight.name)
    lora.check_parts()
    in_lora = 0 if ours.expert is not None else experts
    lora.check_sizes(in_lora)
    if in_lora and not (lora.is_mlx or lora.parameter):
        raise lora.error(f"is a linear layer's, but {listed([weight.name])} is not")
    if "magnitude" in lora.names and _is_embedding(lora):
        raise lora.error("is DoRA on an embedding, which is not merged here", "magnitude")
    if weight.stack:
        pairs = {n: n for n in range(experts)} if in_lora else {ours.expert or 0: 0}
    else:
        pairs = {0: (theirs.expert or 0) if in_lora else 0}
    if max(*pairs, *pairs.values()) >= (experts or 1):
        raise lora.error(f"is for an expert that is not among the checkpoint's {experts}")

    outputs, inputs = weight.rows, weight.columns
    if weight.is_transposed:
        outputs, inputs = inputs, outputs
    half = lora_half = _ALL
    is_one_fused = (ours.role == "gate_up") != (theirs.role == "gate_up")
    if is_one_fused and not may_hold_gate_too(weight.name, base.names):
        is_interleaved = _is_interleaved(base, weight, lora)
        if theirs.role == "gate_up":
            outputs //= 2
            half = _half(ours, outputs, is_interleaved)
        else:
            lora_half = _half(theirs, outputs, is_interleaved)
            outputs *= 2
    wanted = outputs, inputs
    is_flipped = bool(in_lora and lora.parameter) and _is_flipped(base, weight, lora, wanted)
    if lora.update_shape != (wanted[::-1] if is_flipped else wanted):
        raise lora.error(
            f"and its B make an update of {lora.update_shape}, but {listed([weight.name])} in "
            f"{base.label} needs {wanted}; is the adapter for another model?"
        )
    return LoraFit(lora, in_lora, pairs, half, lora_half, is_flipped)


def _half(place: Place, size: int, is_interleaved: bool) -> slice:
    half = int(place.role == "up")
    return slice(half, None, 2) if is_interleaved else slice(half * size, (half + 1) * size)


def _is_interleaved(base: Tensors, weight: BaseWeight, lora: Lora) -> bool:
    if model_type_of(base) == "gpt_oss":
        return True
    stem = weight.name.removesuffix(".weight").removesuffix("_blocks")
    if weight.stack and (f"{stem}.bias" in base.names or f"{stem}_bias" in base.names):
        raise lora.error(
            "has gate and up in another form than the checkpoint, and only gpt-oss's config.json "
            "would tell whether they alternate"
        )
    return False


def _are_transposed(gate_up: tuple[int, ...], down: tuple[int, ...]) -> bool:
    """The two shapes tell together, even if one of them is square."""
    return gate_up[-2:] != (2 * down[-1], down[-2]) and gate_up[-2:] == (down[-1], 2 * down[-2])


def _is_transposed(base: Tensors, name: str, lora: Lora) -> bool:
    shape = base.entry(name).shape
    if len(shape) == 3:
        pair = [f"{parent_of(name)}.{one}" for one in ("gate_up_proj", "down_proj")]
        shapes = [base.entry(one).shape for one in pair if one in base.names]
        return [*map(len, shapes)] == [3, 3] and _are_transposed(*shapes)
    if _is_embedding(lora):
        return True
    if (encoding := base.encoding_of(name)) and encoding.is_outputs_first:
        return False
    # PEFT goes by the layer's class, and overrules `fan_in_fan_out`. Only GPT-2's Conv1D has it.
    is_stated = bool(lora.settings and lora.settings.peft and lora.settings.peft.fan_in_fan_out)
    if not _CONV1D.search(name) and (base.config or not is_stated):
        return False
    layer = parent_of(parent_of(parent_of(name)))
    for widening in (f"{layer}.attn.c_attn.weight", f"{parent_of(name)}.c_fc.weight"):
        sizes = base.entry(widening).shape if widening in base.names else ()
        if shape[0] == shape[1] and len(set(sizes)) == 2:
            return sizes[0] < sizes[1]
    if shape[0] == shape[1]:
        return is_stated or model_type_of(base) == "gpt2"
    return len(lora.shape("A")) == 2 and lora.shape("A")[1] == shape[0]


def _is_embedding(lora: Lora) -> bool:
    return ".lora_embedding_" in lora.name or (lora.is_mlx and bool(_EMBEDDING.search(lora.target)))


def _is_flipped(base: Tensors, weight: BaseWeight, lora: Lora, wanted: tuple[int, int]) -> bool:
    """PEFT takes a stack's axes as they lie in memory, and its releases differ on their order."""
    if (known := _is_flipped_pair(lora)) is not None:
        return known
    if wanted[0] != wanted[1]:
        return lora.update_shape == wanted[::-1]
    assert lora.settings and lora.settings.peft
    version = [int(part) for part in re.findall(r"\d{1,9}", lora.settings.peft.peft_version or "")]
    model_type = model_type_of(base)
    is_declared = model_type == "gpt_oss" or not (weight.is_transposed or "llama4" in model_type)
    if version[:3] < [0, 19, 1] or not is_declared:
        raise lora.error(
            "is for square experts, and nothing tells which way round PEFT applied it; merge it "
            "with the release of PEFT that trained it"
        )
    return False


def _is_flipped_pair(lora: Lora) -> bool | None:
    pair = [lora.siblings.get(parameter) for parameter in ("gate_up_proj", "down_proj")]
    shapes = [one.update_shape for one in pair if one and one.has_matrices]
    return _are_transposed(*shapes) if len(shapes) == 2 else None


def _packing(base: Tensors, name: str, lora: Lora) -> Packing:
    """With the input width from the adapter, the shapes leave only one packing."""
    scales = base.entry(packing_names(name)[0])
    outputs, inputs = lora.update_shape
    if lora.parameter and len(scales.shape) == 3:
        is_flipped = _is_flipped_pair(lora)
        rows = scales.shape[-2]
        if is_flipped or (is_flipped is None and outputs not in (rows, 2 * rows)):
            inputs = outputs
    elif _is_embedding(lora):
        inputs = outputs
    size, bits, mode = settings_by_shapes(base.entry(name), scales, inputs).values()
    if mode not in MODES or bits not in MODES[mode].bits or size not in MODES[mode].group_size:
        raise lora.error(
            f"has {inputs} inputs, which no packing of {listed([name])} in {base.label} has; is "
            "the adapter for another model?"
        )
    return Packing(int(size), int(bits), mode)


def model_type_of(base: Tensors) -> str:
    return str(base.config.data.get("model_type")) if base.config else ""


def _config_dtype(base: Tensors) -> str:
    return (base.config and base.config.dtype) or "bfloat16"
