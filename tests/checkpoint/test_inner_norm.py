import mlx.core as mx
import mlx.nn as nn
import pytest
from checkpoint.support import (
    GATED,
    MOE,
    PLAIN,
    PREFIX,
    RESIDUAL,
    WIDE,
    bits,
    tensors_for,
    write,
    write_json,
)
from cli.support import cli

import blockforge as bf

NORM = {"inner_norm": {"type": "layer", "eps": 1e-6}}


def renamed(spec, names):
    """A block, and its tensors with the layers under these names."""
    weights = tensors_for(spec)
    block = bf.build(spec).load_weights(list(weights.items()))
    names = dict(
        zip(dict.fromkeys(key.rpartition(".")[0] for key in weights), names.split(), strict=True)
    )
    return block, {
        f"{PREFIX}.{names[layer]}.{tensor}": array
        for key, array in weights.items()
        for layer, _, tensor in [key.rpartition(".")]
    }


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        (GATED, "gate_proj up_proj down_proj inner_norm"),
        (GATED, "gate_proj up_proj down_proj ffn_sub_norm"),  # BitNet
        (GATED | {"inner_dim": 8}, "w1 w2 w3 ffn_ln"),  # EVA-02
        (GATED, "fc1_g fc1_x fc2 norm"),  # EVA-02 in timm
        (PLAIN, "fc1 fc2 ffn_ln"),
        (PLAIN, "fc1 fc2 ffn_layernorm"),  # Kosmos-2
    ],
)
def test_known_names_need_no_layout(spec, names, tmp_path):
    block, tensors = renamed(spec | NORM, names)
    assert bits(
        bf.load_weights(bf.build(spec | NORM), write(tmp_path / "w", tensors), PREFIX)
    ) == bits(block)
    port = nn.Sequential(bf.build(spec | NORM))
    port.load_weights(list(bf.sanitize(port, tensors, prefixes={"layers.0": PREFIX}).items()))
    assert bits(port.layers[0]) == bits(block)
    with pytest.raises(bf.BlockforgeError, match=f"no place for .*{names.split()[-1]}"):
        bf.load_weights(bf.build(spec), write(tmp_path / "w", tensors), PREFIX)


@pytest.mark.parametrize("names", ["gate_proj up_proj down_proj ln", "w1 w3 w2 ln"])
def test_a_key_map_may_name_the_inner_norm_alone(names, tmp_path):
    block, tensors = renamed(GATED | NORM, names)
    with pytest.raises(bf.BlockforgeError, match="give it in key_map="):
        bf.load_weights(bf.build(GATED | NORM), write(tmp_path / "w", tensors), PREFIX)
    loaded = bf.load_weights(
        bf.build(GATED | NORM), write(tmp_path / "w", tensors), PREFIX, key_map={"inner_norm": "ln"}
    )
    assert bits(loaded) == bits(block)
    tensors["model.layers.0.post_attention_layernorm.weight"] = scale = mx.arange(8.0)
    whole = bf.build(RESIDUAL | {"ffn": GATED | NORM})
    bf.load_weights(whole, write(tmp_path / "w", tensors), PREFIX, key_map={"ffn.inner_norm": "ln"})
    assert bits(whole.ffn) == bits(block) and mx.array_equal(whole.norm.weight, scale)


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (WIDE | NORM | {"quantization": {}, "dtype": "bfloat16"}, {}),
        (PLAIN | NORM | {"out_bias": False}, {"layout": "gpt2", "key_map": {"inner_norm": "ln"}}),
        (GATED | NORM | {"out_bias": True}, {"layout": "phi3"}),
        (RESIDUAL | {"ffn": MOE | {"shared": GATED | NORM}}, {"layout": "qwen-moe"}),
        (MOE | {"expert": GATED | {"out_bias": True}}, {"layout": "gpt-oss"}),
    ],
)
def test_saving_and_loading(spec, options, tmp_path):
    block = bf.build(spec)
    block.apply(lambda a: a + mx.random.normal(a.shape, a.dtype) if a.ndim == 1 else a)
    bf.save(block, tmp_path / "saved", prefix=PREFIX, **options)
    loaded = bf.load(tmp_path / "saved")
    assert loaded.spec == block.spec and bits(loaded) == bits(block)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("inner_norm: {type: rms, eps: 1.0e-5}", None),
        ("inner_norm: {type: rms, eps: 1.0e-6}", "inner_norm.eps: is 1e-06, but"),
        ("inner_norm: {type: rms, eps: 1.0e-5}\nout_bias: true", "set `out_bias: false`"),
        ("", "no place for model.layers.0.mlp.ffn_sub_norm.weight"),
    ],
)
def test_validate_compares_them_with_a_checkpoint(fields, message, tmp_path):
    spec = GATED | {"inner_norm": {"type": "rms", "eps": 1e-5}}
    _, tensors = renamed(spec, "gate_proj up_proj down_proj ffn_sub_norm")
    write(tmp_path / "model.safetensors", tensors)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    write_json(tmp_path / "config.json", {"model_type": "bitnet"} | sizes)
    path = tmp_path / "ffn.yaml"
    path.write_text(f"type: gated\nactivation: relu2\ndim: 8\ninner_dim: 12\n{fields}")
    result = cli("validate", path, "--checkpoint", tmp_path, "--prefix", PREFIX)
    assert result.status == bool(message) and (message or "") in result.out
