"""Small specs and checkpoints."""

import json

import mlx.core as mx
import numpy as np
import pytest

import blockforge as bf
from blockforge.backend import parameters_of

GATED = {"type": "gated", "activation": "silu", "dim": 8, "inner_dim": 12}
PLAIN = {"type": "plain", "activation": "gelu", "dim": 8, "inner_dim": 12}
RESIDUAL = {"type": "residual", "ffn": GATED, "norm": {"type": "rms", "eps": 1e-6}}
MOE = {
    "type": "moe",
    "num_experts": 4,
    "top_k": 2,
    "score": "softmax",
    "renormalize": True,
    "expert": GATED,
}
WIDE = GATED | {"dim": 64, "inner_dim": 128}
PREFIX = "model.layers.0.mlp"


def tensors_for(spec, prefix="", dtype=mx.float32):
    """Random weights under a spec's own keys."""
    shapes = bf.build(spec).spec.parameter_shapes()
    start = f"{prefix}." if prefix else ""
    return {start + key: mx.random.normal(shape).astype(dtype) for key, shape in shapes.items()}


def write(path, tensors, metadata=None):
    with open(path, "wb") as file:
        mx.save_safetensors(file, {name: mx.array(t) for name, t in tensors.items()}, metadata)
    return path


def write_json(path, data):
    path.write_text(json.dumps(data))
    return path


def write_llama(folder, layers=3, spec=GATED, **config):
    """A model with one shard for each layer. Returns its tensors."""
    everything, homes = {}, {}
    for layer in range(layers):
        tensors = tensors_for(spec, f"model.layers.{layer}.mlp")
        norm = f"model.layers.{layer}.post_attention_layernorm.weight"
        tensors[norm] = mx.random.normal((spec["dim"],))
        tensors[f"model.layers.{layer}.self_attn.q_proj.weight"] = mx.ones((2, 2))
        write(folder / f"model-{layer}.safetensors", tensors)
        homes |= dict.fromkeys(tensors, f"model-{layer}.safetensors")
        everything |= tensors
    write_json(folder / "model.safetensors.index.json", {"weight_map": homes})
    sizes = {"hidden_size": spec["dim"], "intermediate_size": spec["inner_dim"]}
    config = {"model_type": "llama", "num_hidden_layers": layers, **sizes, **config}
    write_json(folder / "config.json", config)
    return everything


def bits(arrays):
    """What must be equal for two sets of weights to be the same, bit for bit."""
    arrays = parameters_of(arrays) if hasattr(arrays, "parameters") else arrays
    return {
        key: (array.dtype, array.shape, bytes(mx.contiguous(array).flatten().view(mx.uint8)))
        for key, array in arrays.items()
    }


def under(prefix, tensors):
    start = f"{prefix}."
    return {key.removeprefix(start): t for key, t in tensors.items() if key.startswith(start)}


def refusal(spec, source, *args, **options):
    """The message with which loading fails, having left the block as it was."""
    block = bf.build(spec)
    before, spec = bits(block), block.spec
    with pytest.raises(bf.BlockforgeError) as caught:
        bf.load_weights(block, source, *args, **options)
    assert bits(block) == before and block.spec == spec
    return str(caught.value)


def relative_error(actual, expected):
    actual, expected = (np.array(mx.array(a).astype(mx.float32)) for a in (actual, expected))
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()
