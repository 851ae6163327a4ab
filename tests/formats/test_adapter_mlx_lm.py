"""mlx-lm's adapters against its `load_adapters`, and whole models through `sanitize`."""

import json
import shutil

import mlx.core as mx
import pytest
import torch
from checkpoint.support import bits, relative_error, write, write_json
from formats.adapter_models import X, assert_same, base_model, edit_json, edit_tensors, train
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model, quantize_model

import blockforge as bf
from blockforge.backend import parameters_of, tree_flatten

TOKENS = [[3, 9, 27, 5, 14]]
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}


def write_base(folder, model_type="llama", quantization=None, **config):
    model = base_model(folder, model_type, **config)
    rope = model.config.rope_parameters
    edit_json(folder / "config.json", rope_theta=rope["rope_theta"], **config)
    if quantization:
        port, config = quantize_model(*load_model(folder), **quantization)
        mx.eval(weights := parameters_of(port))
        write(folder / "model.safetensors", weights)
        write_json(folder / "config.json", config)
    return model


def fine_tune(base, folder, kind="lora", **parameters):
    """The model as mlx-lm loads it with the adapter, for which the last layer was trained."""
    mx.random.seed(0)
    model = load_model(base)[0].freeze()
    parameters |= {"rank": 3, "scale": 2.5, "dropout": 0.0}
    if kind == "full":
        model.layers[-1].unfreeze()
    else:
        linear_to_lora_layers(model, 1, parameters, use_dora=kind == "dora")
    trained = tree_flatten(model.trainable_parameters())
    folder.mkdir()
    write(
        folder / "adapters.safetensors",
        {n: a + 0.1 * mx.random.normal(a.shape) for n, a in trained},
    )
    config = {"fine_tune_type": kind, "num_layers": 1, "lora_parameters": parameters, "iters": 9}
    write_json(folder / "adapter_config.json", config)
    mx.eval((loaded := load_adapters(load_model(base)[0], folder)).parameters())
    return loaded.eval()


def ffn_of(model, number=1):
    layer = model.layers[number]
    return layer.get("mlp") or layer["block_sparse_moe"]


def assert_like(block, ffn):
    assert relative_error(block(mx.array(X)), ffn(mx.array(X))) < 1e-5


def packed(bits=4, mode="affine", group_size=32):
    return {"quantization": {"group_size": group_size, "bits": bits, "mode": mode}}


@pytest.mark.parametrize(
    "kind, model_type, config",
    [
        *((kind, "llama", {}) for kind in ("lora", "dora", "full")),
        *(("lora", "llama", packed(*one)) for one in ((3,), (8, "mxfp8"), (4, "nvfp4", 16))),
        ("dora", "llama", packed()),
        ("lora", "phi3", packed()),
        *((kind, "qwen3_moe", MOE) for kind in ("lora", "full")),
        ("lora", "mixtral", LOCAL | packed()),
        ("lora", "mixtral", LOCAL),
        ("lora", "granitemoe", LOCAL),
    ],
    ids=str,
)
def test_adapters(tmp_path, kind, model_type, config):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    write_base(base, model_type, **config)
    model = fine_tune(base, adapter, kind)
    blocks = bf.load_blocks(base, adapter=adapter, dtype="float32")
    for number, block in enumerate(blocks.values()):
        assert_like(block, ffn_of(model, number))
        assert bool(block.spec.quantization) == ("quantization" in config and number == 0)
    assert bf.audit(model, blocks)
    assert not bf.audit(load_model(base)[0], blocks)


@pytest.mark.parametrize(
    "model_type, config, key",
    [("llama", {}, "mlp"), ("mixtral", LOCAL, "block_sparse_moe.switch_mlp")],
)
def test_layers_without_an_adapter_stay_packed(tmp_path, model_type, config, key):
    write_base(tmp_path / "base", model_type, **packed(), **config)
    model = fine_tune(tmp_path / "base", tmp_path / "adapter", keys=[f"{key}.up_proj"])
    block = bf.from_pretrained(tmp_path / "base", 1, adapter=tmp_path / "adapter")
    assert_like(block, ffn_of(model))
    assert {"gate_proj", "down_proj"} <= (
        roles := {p.split(".")[-1] for p in block.spec.packings()}
    )
    assert "up_proj" not in roles


def test_a_snapshot_is_named_by_its_file(tmp_path):
    write_base(base := tmp_path / "base")
    model = fine_tune(base, adapter := tmp_path / "adapter")
    snapshot = shutil.copy(
        adapter / "adapters.safetensors", adapter / "0000100_adapters.safetensors"
    )
    edit_tensors(adapter / "adapters.safetensors", lambda all_: {n: 2 * all_[n] for n in all_})
    assert_like(bf.from_pretrained(base, 1, adapter=snapshot), ffn_of(model))


def test_one_beside_the_weights_is_used_only_on_request(tmp_path):
    write_base(base := tmp_path / "base")
    plain = bits(bf.from_pretrained(base, 1))
    model = fine_tune(base, tmp_path / "adapter")
    shutil.copytree(tmp_path / "adapter", base, dirs_exist_ok=True)
    (base / "model.safetensors").rename(base / "weights.safetensors")
    assert bits(bf.from_pretrained(base, 1)) == plain
    assert_like(bf.from_pretrained(base, 1, adapter=base), ffn_of(model))


@pytest.mark.parametrize("form", ["blocks", "mlx-lm's"])
@pytest.mark.parametrize("parameters", [["gate_up_proj", "down_proj"], ["down_proj"]])
def test_pefts_adapter_on_gpt_oss_in_mxfp4(tmp_path, form, parameters):
    model = base_model(base := tmp_path / "base", "gpt_oss", **LOCAL, intermediate_size=32)
    tensors = mx.load(str(base / "model.safetensors"))
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        codes, scales = mx.quantize(tensors.pop(name).swapaxes(1, 2), mode="mxfp4")
        tensors[f"{name}_blocks"] = mx.unflatten(codes, -1, (-1, 4)).view(mx.uint8)
        tensors[f"{name}_scales"] = scales
        floats = mx.dequantize(codes, scales, mode="mxfp4", dtype=mx.float32).swapaxes(1, 2)
        model.get_parameter(name).data = torch.tensor(floats.tolist())
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    if form == "mlx-lm's":
        from mlx_lm.models.gpt_oss import Model

        tensors = Model.sanitize(None, tensors)
    mx.eval(tensors)
    write(base / "model.safetensors", tensors)
    write_json(base / "config.json", config)
    train(model, tmp_path / "adapter", [], target_parameters=[f"experts.{p}" for p in parameters])
    block = bf.from_pretrained(base, 1, adapter=tmp_path / "adapter", dtype="float32")
    assert_same(block, model.model.layers[1].mlp)


def port_of(base):
    port = load_model(base)[0]
    for layer in port.layers:
        layer.mlp = bf.SwiGLU(32, inner_dim=64)
    return port


def logits_after_sanitize(base, weights, **options):
    port = port_of(base)
    port.load_weights(list(bf.sanitize(port, weights, **options).items()))
    return port(mx.array(TOKENS))


@pytest.mark.parametrize("quantization", [{}, packed()], ids=["floats", "packed"])
def test_sanitize_merges_mlx_lms_adapter_into_the_whole_model(tmp_path, quantization):
    write_base(floats := tmp_path / "floats")
    write_base(base := tmp_path / "base", **quantization)
    keys = [name for name, one in load_model(base)[0].named_modules() if "weight" in one]
    model = fine_tune(
        base, adapter := tmp_path / "adapter", keys=[k for k in keys if "norm" not in k]
    )
    wrapped = parameters_of(model)
    assert "model.embed_tokens.embedding.weight" in wrapped
    for weights in (base, mx.load(str(base / "model.safetensors")), wrapped):
        logits = logits_after_sanitize(floats, weights, adapter=adapter)
        assert relative_error(logits, model(mx.array(TOKENS))) < 1e-5
    with pytest.raises(bf.BlockforgeError, match="scale of its LoRA is unknown"):
        logits_after_sanitize(floats, wrapped)


@pytest.mark.parametrize(
    "options",
    [
        {"targets": ["embed_tokens", "lm_head", "q_proj", "o_proj", "up_proj"]},
        {"targets": "all-linear", "modules_to_save": ["embed_tokens", "lm_head", "norm"]},
    ],
    ids=["lora", "modules_to_save"],
)
def test_sanitize_merges_pefts_adapter_into_the_whole_model(tmp_path, options):
    model = write_base(base := tmp_path / "base")
    train(model, adapter := tmp_path / "adapter", **options)
    expected = model(torch.tensor(TOKENS)).logits.detach()
    wrapped = {name: mx.array(tensor) for name, tensor in model.state_dict().items()}
    for weights, given in ((base, adapter), (wrapped, adapter / "adapter_config.json")):
        assert relative_error(logits_after_sanitize(base, weights, adapter=given), expected) < 1e-5


@pytest.mark.parametrize(
    "config, options, cause",
    [
        ({}, {"targets": ["embed_tokens", "up_proj"], "use_dora": True}, "DoRA on an embedding"),
        ({}, {"trainable_token_indices": [3]}, "found nothing .* for .*trainable_tokens"),
        (
            {"tie_word_embeddings": True},
            {"modules_to_save": ["embed_tokens"]},
            "one tensor for both",
        ),
    ],
)
def test_what_cannot_be_merged_outside_the_ffns_stops_sanitize_alone(
    tmp_path, config, options, cause
):
    model = write_base(base := tmp_path / "base", **config)
    train(model, adapter := tmp_path / "adapter", **options)
    assert_same(bf.from_pretrained(base, adapter=adapter), model.model.layers[0].mlp)
    with pytest.raises(bf.BlockforgeError, match=cause):
        bf.sanitize(port_of(base), base, adapter=adapter)


def test_sanitize_leaves_a_ports_own_lora_layers_around_attention(tmp_path):
    write_base(base := tmp_path / "base")
    weights = parameters_of(fine_tune(base, tmp_path / "adapter", keys=["self_attn.q_proj"]))
    assert bits(bf.sanitize(port_of(base), weights)) == bits(weights)
