"""Which of a folder's files are the model's weights."""

import json

import mlx.core as mx
import pytest
import torch
from checkpoint.support import (
    GATED,
    PREFIX,
    bits,
    refusal,
    relative_error,
    under,
    write,
    write_json,
    write_llama,
)

import blockforge as bf

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("name", ["ema.safetensors", "ema/w.safetensors", f"ema.{INDEX}"])
def test_the_config_names_the_weights_as_for_transformers(tmp_path, name):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 4}
    LlamaModel(LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    ema = {key: 3 * t for key, t in mx.load(str(tmp_path / "model.safetensors")).items()}
    (tmp_path / "ema").mkdir()
    write(tmp_path / "ema.safetensors", ema)
    write(tmp_path / "ema/w.safetensors", ema)
    index = {"metadata": {}, "weight_map": dict.fromkeys(ema, "ema.safetensors")}
    write_json(tmp_path / f"ema.{INDEX}", index)
    config = tmp_path / "config.json"
    write_json(config, json.loads(config.read_text()) | {"transformers_weights": name})
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    y = LlamaModel.from_pretrained(tmp_path).layers[0].mlp(x).detach()
    for source in (tmp_path, config):
        assert relative_error(bf.from_pretrained(source)(mx.array(x)), y) < 1e-5
    assert relative_error(bf.from_pretrained(tmp_path / "model.safetensors")(mx.array(x)), y) > 0.5


@pytest.mark.parametrize(
    "name, cause",
    [
        ("ema.safetensors", "which is missing"),
        ("../ema.safetensors", "outside its folder"),
        ("adapter_model.bin", "must name a safetensors file"),
        (5, "must name a safetensors file"),
    ],
)
def test_a_config_that_names_no_usable_weights(tmp_path, name, cause):
    write_llama(tmp_path, transformers_weights=name)
    message = refusal(GATED, tmp_path, PREFIX)
    assert "config.json: `transformers_weights`" in message and cause in message


def test_mlx_lms_adapter_is_left_out_as_mlx_lm_leaves_it(tmp_path):
    tensors = write_llama(tmp_path)
    write(tmp_path / "adapters.safetensors", {f"{PREFIX}.up_proj.lora_a": mx.ones((8, 2))})
    write_json(tmp_path / "adapter_config.json", {"fine_tune_type": "lora", "num_layers": 3})
    assert bits(bf.from_pretrained(tmp_path)) == bits(under(PREFIX, tensors))
