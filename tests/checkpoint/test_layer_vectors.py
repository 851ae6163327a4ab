"""A hand-written residual spec finds its layer's norm and layer scale, or says what is there."""

import mlx.core as mx
import mlx.nn as nn
import pytest
import yaml
from checkpoint.support import PLAIN, bits, refusal, tensors_for, write, write_json
from cli.support import cli

import blockforge as bf

BLOCK = {"type": "residual", "ffn": PLAIN, "norm": {"type": "layer", "eps": 1e-6}}
SCALED = BLOCK | {"layer_scale": True}
FC, BERT = ("mlp.fc1", "mlp.fc2"), ("intermediate.dense", "output.dense")


def layer(projections=FC, norms="norm1 norm2", vectors=""):
    names = dict(zip(("proj_in", "proj_out"), projections, strict=True))
    tensors = {
        f"{names[key.partition('.')[0]]}.{key.partition('.')[2]}": tensor
        for key, tensor in tensors_for(PLAIN).items()
    }
    others = [f"{norm}.{part}" for norm in norms.split() for part in ("weight", "bias")]
    tensors |= {name: mx.random.normal((8,)) for name in [*others, *vectors.split()]}
    tensors["attn.qkv.weight"] = mx.ones((2, 2))
    return {f"blocks.0.{name}": tensor for name, tensor in tensors.items()}


def folder_with(folder, tensors, has_config=False):
    write(folder / "model.safetensors", tensors)
    if has_config:
        write_json(folder / "config.json", {"model_type": "novel"})
    return folder


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize(
    ("projections", "norms"),
    [
        (FC, "layer_norm1 layer_norm2"),
        (FC, "norm1 norm2"),
        (("mlp.fc0", "mlp.fc1"), "norm0 norm1"),
        (BERT, "layernorm_before layernorm_after"),
        (("mlp1", "mlp2"), "attn_ln cross_attn_ln mlp_ln"),
    ],
)
def test_the_ffns_norm_is_found(projections, norms, has_config, tmp_path):
    source = folder_with(tmp_path, tensors := layer(projections, norms), has_config)
    block = bf.load_weights(bf.build(BLOCK), source, "blocks.0")
    assert mx.array_equal(block.norm.weight, tensors[f"blocks.0.{norms.split()[-1]}.weight"])
    prefix = "blocks.0.mlp" if projections[0].startswith("mlp.") else "blocks.0"
    assert bits(bf.load_weights(bf.build(PLAIN), source, prefix)) == bits(block.ffn)


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("norms", ["norm1", "norm1 norm2 norm3", "ln_a ln_b"])
def test_a_norm_that_may_be_attentions_is_not_taken(norms, has_config, tmp_path):
    source = folder_with(tmp_path, layer(norms=norms), has_config)
    message = refusal(BLOCK, source, "blocks.0.mlp")
    assert ", ".join(f"blocks.0.{norm}" for norm in norms.split()) + ";" in message
    assert ("config.json" in message) != has_config


def test_cross_attentions_norm_is_not_taken_where_the_ffns_has_no_weight(tmp_path):
    source = folder_with(tmp_path, layer(norms="norm2", vectors="attn2.to_q.bias"))
    assert "cannot tell" in refusal(BLOCK, source, "blocks.0.mlp")


def test_the_norm_between_two_attentions_is_not_taken(tmp_path):
    """In Moonshine's decoder, the FFN has `final_layernorm`."""
    norms = "input_layernorm post_attention_layernorm final_layernorm"
    attentions = "self_attn.q_proj.bias encoder_attn.q_proj.bias"
    source = folder_with(tmp_path, layer(norms=norms, vectors=attentions))
    assert "blocks.0.final_layernorm" in refusal(BLOCK, source, "blocks.0.mlp")


@pytest.mark.parametrize(
    "name", ["layer_scale#.lambda1", "lambda_#", "ls#.gamma", "gamma_#", "ls_#.gamma", "ls#"]
)
@pytest.mark.parametrize(
    ("projections", "norm", "options"),
    [
        (FC, "norm2", {"prefix": "blocks.0.mlp"}),
        (BERT, "layernorm_after", {"prefix": "blocks.0"}),
        (
            ("ff.a", "ff.b"),
            "n",
            {"prefix": "blocks.0"}
            | {"key_map": {"ffn.proj_in": "ff.a", "ffn.proj_out": "ff.b", "norm": "n"}},
        ),
    ],
)
def test_a_layer_scale_is_loaded_and_never_dropped(name, projections, norm, options, tmp_path):
    attentions, ours = name.replace("#", "1"), name.replace("#", "2")
    source = folder_with(tmp_path, tensors := layer(projections, norm, f"{attentions} {ours}"))
    block = bf.load_weights(bf.build(SCALED), source, **options)
    assert mx.array_equal(block.layer_scale.weight, tensors[f"blocks.0.{ours}"])
    message = refusal(BLOCK, source, **options)
    assert f"by blocks.0.{ours}," in message and "layer_scale: true" in message


def test_a_key_map_names_a_layer_scale_or_passes_over_one(tmp_path):
    source = folder_with(tmp_path, tensors := layer(vectors="odd gamma_2 gamma_3"))
    assert "blocks.0.gamma_2, blocks.0.gamma_3" in refusal(SCALED, source, "blocks.0.mlp")
    key_map = {"layer_scale.weight": "blocks.0.odd"}
    block = bf.load_weights(bf.build(SCALED), source, "blocks.0.mlp", key_map=key_map)
    assert mx.array_equal(block.layer_scale.weight, tensors["blocks.0.odd"])
    key_map = {"blocks.0.gamma_2": None, "blocks.0.gamma_3": None}
    assert bits(bf.load_weights(bf.build(BLOCK), source, "blocks.0.mlp", key_map=key_map).ffn) == (
        bits(block.ffn)
    )


def test_an_absent_layer_scale_is_an_error(tmp_path):
    source = folder_with(tmp_path, layer(vectors="ls1.gamma"))
    assert "none of a known name" in refusal(SCALED, source, "blocks.0.mlp")


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "layer_scale.weight"),
        ({"prefix": "a.b"}, "a.b.layer_scale.weight"),
        ({"layout": "vit", "prefix": "encoder.layer.0"}, "encoder.layer.0.lambda_2"),
        ({"layout": "fc", "prefix": "blocks.0.mlp"}, "blocks.0.ls2.gamma"),
        (
            {"layout": "fc", "prefix": "encoder.layer.0.mlp"},
            "encoder.layer.0.layer_scale2.lambda1",
        ),
        ({"layout": "gptj", "prefix": "h.0.feed_forward"}, "h.0.layer_scale.weight"),
        ({"key_map": {"layer_scale.weight": "odd"}}, "odd"),
    ],
)
def test_a_layer_scale_is_saved(options, name, tmp_path):
    block, file = bf.build(SCALED), tmp_path / "block.safetensors"
    block.layer_scale.weight = mx.random.normal((8,))
    bf.save(block, file, **options)
    tensors = mx.load(str(file))
    assert mx.array_equal(tensors[name], block.layer_scale.weight)
    assert bits(bf.load(file)) == bits(block)
    assert "layer_scale: true" in refusal(BLOCK, file)
    without_metadata = write(tmp_path / "bare.safetensors", tensors)
    assert bits(bf.load_weights(bf.build(SCALED), without_metadata, **options)) == bits(block)


@pytest.mark.parametrize(
    ("layout", "prefix", "norm"),
    [
        ("vit", "encoder.layer.0", "encoder.layer.0.layernorm_after"),
        ("bert", "vit.encoder.layer.0", "vit.encoder.layer.0.layernorm_after"),
        ("fc", "text_model.encoder.layers.0.mlp", "text_model.encoder.layers.0.layer_norm2"),
        ("mlx-whisper", "encoder.blocks.0", "encoder.blocks.0.mlp_ln"),
    ],
)
def test_a_norm_is_saved_under_its_models_name(layout, prefix, norm, tmp_path):
    bf.save(bf.build(BLOCK), file := tmp_path / "block.safetensors", layout=layout, prefix=prefix)
    assert f"{norm}.weight" in mx.load(str(file))


def test_sanitize_renames_a_layer_scale():
    tensors, port = layer(vectors="ls2.gamma"), nn.Module()
    port.half = bf.build(SCALED)
    weights = bf.sanitize(port, tensors, prefixes={"half": "blocks.0.mlp"})
    assert mx.array_equal(weights["half.layer_scale.weight"], tensors["blocks.0.ls2.gamma"])
    assert "blocks.0.ls2.gamma" not in weights
    assert bits(bf.sanitize(port, weights, prefixes={"half": "blocks.0.mlp"})) == bits(weights)


def test_validate_notices_a_layer_scale_that_the_spec_lacks(tmp_path):
    source, file = folder_with(tmp_path, layer(vectors="ls2.gamma")), tmp_path / "ffn.yaml"
    file.write_text(yaml.safe_dump(SCALED))
    assert cli("validate", file, "--checkpoint", source).status == 0
    file.write_text(yaml.safe_dump(BLOCK))
    done = cli("validate", file, "--checkpoint", source)
    assert done.status == 1 and "layer_scale: true" in done.out
