"""Small GGUF files, written by the gguf package, and what their blocks should compute."""

from typing import NamedTuple

import gguf
import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Type

DIM, INNER = 256, 512
# Where a block has float16 fields, if not in its first two bytes alone.
FLOAT16_FIELDS = {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q2_K": [80, 82]}
FLOAT16_FIELDS |= {"Q3_K": [108], "Q6_K": [208], "TQ1_0": [52], "TQ2_0": [64]}


class Stored(NamedTuple):
    data: np.ndarray
    type: Type

    @property
    def floats(self):
        if self.type == Type.Q1_0:  # as in ggml-quants.c, since gguf has no decoder for it
            blocks = self.data.reshape(-1, 18)
            scale = blocks[:, :2].view("f2").astype("f4")
            bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
            return np.where(bits, scale, -scale).reshape(*self.data.shape[:-1], -1)
        return gguf.dequantize(self.data, self.type)


def random_tensor(shape, kind="F32", seed=0):
    """Every bit is random, except that the scales are of a usual size."""
    random, kind = np.random.default_rng([seed, *shape]), Type[kind]
    if kind in (Type.F32, Type.F16, Type.BF16):
        return Stored(gguf.quantize(random.normal(0, 0.1, shape).astype("f4"), kind), kind)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (np.prod(shape) // values, size), np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = random.integers(118, 124, len(blocks))
    elif kind == Type.NVFP4:
        blocks[:, :4] &= 0x9F
        blocks[0, 0] = 0x7F
    elif kind == Type.IQ1_M:  # its scale is spread over the top of four words
        blocks[:, 55] = blocks[:, 55] & 0x0F | 0x20
    else:
        for start in FLOAT16_FIELDS.get(kind.name, [0]):
            scales = random.normal(0, 1e-3, (len(blocks), 1)).astype("f2")
            blocks[:, start : start + 2] = scales.view(np.uint8)
    return Stored(blocks.reshape(*shape[:-1], -1), kind)


def floats(values):
    return Stored(np.asarray(values, "f4"), Type.F32)


def write_gguf(path, architecture, metadata, tensors, **options):
    """A key that starts with a dot gets the architecture's name before it."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        key = architecture + key if key.startswith(".") else key
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif key.startswith("split."):
            writer.add_uint16(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.data, raw_dtype=tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def metadata_for(layers=1, inner=INNER, **more):
    stated = {"block_count": layers, "embedding_length": DIM, "feed_forward_length": inner}
    stated |= {"attention.layer_norm_rms_epsilon": 1e-5, **more}
    return {f".{key}": value for key, value in stated.items()}


def layer_tensors(prefix="blk.0", kinds=("F32",) * 3, seed=0, inner=INNER, experts=()):
    """A gated FFN with its norm and some attention. `experts` is their number, in a tuple."""
    shapes = {"gate": (inner, DIM), "up": (inner, DIM), "down": (DIM, inner)}
    ending = "_exps" if experts else ""
    tensors = {
        f"ffn_{role}{ending}": random_tensor((*experts, *shape), kind, 3 * seed + number)
        for number, ((role, shape), kind) in enumerate(zip(shapes.items(), kinds, strict=True))
    }
    tensors["ffn_norm"] = floats(1 + random_tensor((DIM,), seed=seed).data)
    tensors["attn_norm"] = floats(np.ones(DIM))
    tensors["attn_q"] = random_tensor((32, DIM), "Q8_0")
    if experts:
        tensors["ffn_gate_inp"] = random_tensor((*experts, DIM), seed=seed)
    return {f"{prefix}.{name}.weight": tensor for name, tensor in tensors.items()}


def write_llama(path, kinds=("Q4_K", "Q4_K", "Q6_K"), layers=2, extra=(), **options):
    tensors = {}
    for layer in range(layers):
        tensors |= layer_tensors(f"blk.{layer}", kinds, layer)
    write_gguf(path, "llama", metadata_for(layers) | dict(extra), tensors, **options)
    return tensors


X = np.random.default_rng(0).normal(0, 1, (5, DIM)).astype("f4")


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def gelu_tanh(x):
    return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


def weights_of(tensors, prefix="blk.0", ending=""):
    names = (f"{prefix}.ffn_{role}{ending}.weight" for role in ("gate", "up", "down"))
    return [tensors[name].floats.astype("f8") for name in names]


def gated(gate, up, down, x=X, activation=silu):
    return (activation(x @ gate.T) * (x @ up.T)) @ down.T


def mixture(router, gate, up, down, top_k=2):
    """Mixtral's: a softmax over the chosen experts."""
    result = np.zeros(X.shape)
    for row, x in zip(result, X, strict=True):
        logits = router @ x
        chosen = np.argsort(-logits)[:top_k]
        for e, score in zip(chosen, np.exp(logits[chosen]), strict=True):
            row += score / np.exp(logits[chosen]).sum() * gated(gate[e], up[e], down[e], x)
    return result


def assert_computes(block, expected, tolerance=1e-5):
    actual = np.array(block(mx.array(X)).astype(mx.float32))
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()
