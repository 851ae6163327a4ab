"""Mistral's own files: consolidated.safetensors, beside params.json or config.json.

The names and fields are those of mistral-inference, and the expected values transformers'.
"""

import json

import pytest
import torch
from families.cases import assert_matches
from families.support import choose_layer
from families.upstream import Seen, assert_computes, tiny_config, tiny_model
from safetensors.torch import load_file, save_file

import blockforge as bf

PARAMS = {"dim": 32, "n_layers": 2, "head_dim": 8, "hidden_dim": 48, "n_heads": 4, "n_kv_heads": 4}
PARAMS |= {"norm_eps": 0.03, "vocab_size": 64, "rope_theta": 1e6}
EXPERTS = {"moe": {"num_experts": 12, "num_experts_per_tok": 3}}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "patch_size": 4}
VISION |= {"num_attention_heads": 2, "image_size": 8}
NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", ".mlp.": ".feed_forward."}
NAMES |= {"block_sparse_moe": "feed_forward", "post_attention_layernorm": "ffn_norm"}
NAMES |= {"vision_tower": "vision_encoder", "language_model.": "", "model.": ""}
either_config = pytest.mark.parametrize("with_params", [True, False], ids=["params", "config"])


def consolidate(model, folder, params):
    model.save_pretrained(folder)
    saved, tensors = folder / "model.safetensors", {}
    for name, tensor in load_file(saved).items():
        for theirs, mistrals in NAMES.items():
            name = name.replace(theirs, mistrals)
        tensors[name] = tensor
    save_file(tensors, folder / "consolidated.safetensors")
    saved.unlink()
    if params:
        (folder / "config.json").unlink()
        (folder / "params.json").write_text(json.dumps(params))
    return tensors


@either_config
@pytest.mark.parametrize(
    ("model_type", "fields", "name"),
    [("mistral", {}, "w1"), ("ministral3", {}, "w1"), ("mixtral", EXPERTS, "experts.0.w1")],
)
def test_the_language_model(model_type, fields, name, with_params, tmp_path):
    model = tiny_model(tiny_config(model_type, hidden_act="silu"))
    tensors = consolidate(model, tmp_path, with_params and PARAMS | fields)
    assert f"layers.0.feed_forward.{name}.weight" in tensors
    assert_matches(model, tmp_path)
    assert list(bf.load_blocks(tmp_path)) == ["layers.0.feed_forward", "layers.1.feed_forward"]


@either_config
@pytest.mark.parametrize("model_type", ["mistral3", "llava"])  # Pixtral 12B is a LLaVA
@torch.no_grad()
def test_the_vision_encoder(model_type, with_params, tmp_path):
    parts = {"text_config": tiny_config("mistral", hidden_act="silu")}
    parts["vision_config"] = tiny_config("pixtral", **VISION, hidden_act="silu")
    model = tiny_model(tiny_config(model_type, **parts))
    vision = VISION | {"adapter_bias": False, "add_pre_mm_projector_layer_norm": True}
    consolidate(model, tmp_path, with_params and PARAMS | {"vision_encoder": vision})
    assert_matches(model, tmp_path)
    layer, x = model.model.vision_tower.transformer.layers[2], 0.003 * torch.randn(5, 16)
    expected = {False: layer.feed_forward(x), True: x + layer.feed_forward(layer.ffn_norm(x))}
    for residual, y in expected.items():
        block = bf.from_pretrained(tmp_path, 2, stack="vision", residual=residual)
        assert_computes(block, Seen(x.numpy(), y.numpy()))
    assert "vision_encoder.transformer.layers.2.feed_forward" in bf.load_blocks(tmp_path)


@pytest.mark.parametrize("field", ["expert_hidden_dim", "num_shared_experts", "routed_scale"])
def test_experts_that_are_not_mixtrals_are_refused(field):
    params = PARAMS | {"moe": EXPERTS["moe"] | {field: 2}}
    with pytest.raises(bf.BlockforgeError, match=f"moe.{field}: 2"):
        choose_layer(params).spec(residual=False)
