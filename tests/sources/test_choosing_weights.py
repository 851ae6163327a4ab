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
    tensors_for,
    under,
    write,
    write_json,
    write_llama,
)

import blockforge as bf
from blockforge.sources.checkpoint import Checkpoint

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


def write_adapter(folder, file="adapter_model.safetensors", **config):
    write(folder / file, {"lora_A.weight": mx.ones(1)})
    usual = {"peft_type": "LORA", "target_modules": ["q_proj", "v_proj"], "bias": "none"}
    write_json(folder / "adapter_config.json", usual | config)


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["q_proj", "up_proj"]},
        {"target_modules": ["up_proj"], "file": "adapter_model.bin"},
        {"target_modules": ["dense"]},
        {"target_modules": "all-linear"},
        {"target_modules": None},
        {"modules_to_save": ["post_attention_layernorm"]},
        {"target_parameters": ["experts.down_proj"]},
        {"layer_replication": [[0, 2], [1, 3]]},
        {"bias": "all"},
        {"peft_type": "IA3"},
    ],
)
def test_an_adapter_that_may_change_an_ffn_is_refused(tmp_path, config):
    tensors = write_llama(tmp_path)
    write_adapter(tmp_path, **config)
    for source in (tmp_path, tmp_path / "config.json"):
        message = refusal(GATED, source, PREFIX)
        assert "merge_and_unload" in message and message.endswith(f"name {tmp_path / INDEX}")
    assert bits(bf.from_pretrained(tmp_path / INDEX)) == bits(under(PREFIX, tensors))


def test_an_adapter_for_attention_refuses_attentions_tensors_alone(tmp_path):
    tensors = write_llama(tmp_path)
    write_adapter(tmp_path, modules_to_save=["lm_head"])
    assert bits(bf.from_pretrained(tmp_path, residual=True).ffn) == bits(under(PREFIX, tensors))
    with pytest.raises(bf.BlockforgeError, match=r"may change model\.layers\.0\.self_attn\.q_proj"):
        Checkpoint(tmp_path).tensor("model.layers.0.self_attn.q_proj.weight")


def test_an_ffn_whose_layer_is_named_like_one_of_attentions(tmp_path):
    tensors = tensors_for(GATED)
    tensors["out_proj.weight"] = tensors.pop("down_proj.weight")
    write(tmp_path / "model.safetensors", tensors)
    write_adapter(tmp_path, target_modules=["out_proj"])
    assert "may change out_proj" in refusal(GATED, tmp_path, key_map={"down_proj": "out_proj"})


def test_an_adapter_without_its_base_model(tmp_path):
    write_adapter(tmp_path)
    assert "a PEFT adapter, and no base weights" in refusal(GATED, tmp_path, PREFIX)


def test_mlx_lms_adapter_is_left_out_as_mlx_lm_leaves_it(tmp_path):
    tensors = write_llama(tmp_path)
    write(tmp_path / "adapters.safetensors", {f"{PREFIX}.up_proj.lora_a": mx.ones((8, 2))})
    write_json(tmp_path / "adapter_config.json", {"fine_tune_type": "lora", "num_layers": 3})
    assert bits(bf.from_pretrained(tmp_path)) == bits(under(PREFIX, tensors))
