import json

import mlx.core as mx
import pytest
from checkpoint.support import (
    GATED,
    bits,
    relative_error,
    under,
    write,
    write_json,
    write_llama,
)

import blockforge as bf


def test_a_layer_in_the_dtype_asked_for(tmp_path):
    tensors = under("model.layers.2.mlp", write_llama(tmp_path))
    block = bf.from_pretrained(tmp_path, layer=2, dtype=mx.bfloat16)
    assert bits(block) == bits({key: t.astype(mx.bfloat16) for key, t in tensors.items()})
    assert not block.training
    assert bits(bf.from_pretrained(tmp_path, layer=2, shard=True)) == bits(tensors)


def test_a_config_in_the_files_own_metadata(tmp_path):
    tensors = write_llama(tmp_path, hidden_act="relu")
    config = json.loads((tmp_path / "config.json").read_text()) | {"hidden_act": "relu2"}
    path = write(tmp_path / "single.safetensors", tensors, {"config": json.dumps(config)})
    assert bf.from_pretrained(path).spec.activation == "relu2"
    (folder := tmp_path / "alone").mkdir()
    path.rename(folder / path.name)
    assert bf.from_pretrained(folder).spec.activation == "relu2"


@pytest.mark.parametrize(
    "config, options, cause",
    [
        ({}, {"layer": 3}, r"config\.json: no layer 3"),
        ({}, {"dtype": "int8"}, "dtype"),
        ({"model_type": "lookalike"}, {}, r"config\.json: .*lookalike"),
        ({"intermediate_size": 16}, {}, r"model-0\.safetensors: .* has shape"),
        ({"num_hidden_layers": 4}, {"layer": 3}, "model.layers.2.mlp"),
    ],
)
def test_refusals(tmp_path, config, options, cause):
    write_llama(tmp_path, **config)
    with pytest.raises(bf.BlockforgeError, match=cause):
        bf.from_pretrained(tmp_path, **options)


@pytest.mark.parametrize("stored, asked", [(mx.float32, "float16"), (mx.float16, None)])
@pytest.mark.parametrize("residual", [False, True])
def test_t5_does_not_overflow_in_float16(tmp_path, stored, asked, residual, both_ways):
    weights = {"DenseReluDense.wi": [[300]], "DenseReluDense.wo": [[300]], "layer_norm": [1]}
    tensors = {
        f"encoder.block.0.layer.1.{name}.weight": mx.array(value, stored)
        for name, value in weights.items()
    }
    write(tmp_path / "model.safetensors", tensors)
    write_json(tmp_path / "config.json", {"model_type": "t5", "d_model": 1, "d_ff": 1})
    cast_later = bf.from_pretrained(tmp_path, 0, dtype="float32", residual=residual)
    cast_later.set_dtype(mx.float16)
    for block in (bf.from_pretrained(tmp_path, 0, dtype=asked, residual=residual), cast_later):
        y = block(mx.ones(1, mx.float16))
        assert y.dtype == mx.float32 and y.item() == 90000 + residual


@pytest.mark.parametrize(
    "config, weights, result",
    [
        ({"mlp_bias": True}, {"down_proj.bias": 0.5}, 0.5),
        (
            {"hidden_act": "relu2"},
            {"gate_proj.weight": 1, "up_proj.weight": 2, "down_proj.weight": 1},
            2.0,
        ),
    ],
)
def test_a_configs_bias_and_activation_are_obeyed(tmp_path, config, weights, result, both_ways):
    spec = GATED | {"dim": 1, "inner_dim": 1, "bias": "mlp_bias" in config}
    tensors = {
        f"model.layers.0.mlp.{key}": mx.full(shape, float(weights.get(key, 0)))
        for key, shape in bf.build(spec).spec.parameter_shapes().items()
    }
    write_llama(tmp_path, 1, spec, **config)
    write(tmp_path / "model-0.safetensors", tensors)
    assert bf.from_pretrained(tmp_path)(mx.ones(1)).item() == result


@pytest.mark.hub
def test_real_weights_by_hub_id_verify_against_transformers():
    import torch
    from transformers import AutoModel

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = AutoModel.from_pretrained(name, dtype=torch.bfloat16).layers[3].mlp
    block = bf.build(GATED, dim=576, inner_dim=1536)
    bf.load_weights(block, name, "model.layers.3.mlp")
    x = torch.randn(8, 576, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        assert bf.verify(block, x.bfloat16(), theirs(x.bfloat16()))
        y = theirs.float()(x)
    assert bf.verify(block, x, y)
    assert relative_error(block(mx.array(x)), y) < 1e-5
