"""Checkpoints that mlx-lm has converted, which renames, stacks and rewrites tensors."""

import json
import pkgutil
from importlib import import_module
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
import torch
from cli.support import cli
from families.cases import DBRX, MINIMAX_M3, STEP, assert_matches, config_for
from families.upstream import Seen, assert_computes, layers_in, observe_ffn, tiny_config, tiny_model
from mlx.utils import tree_flatten
from mlx_lm import models
from mlx_lm.models import gpt_oss, llama4
from mlx_lm.utils import MODEL_REMAPPING, load_model, quantize_model
from transformers import CONFIG_MAPPING
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import blockforge as bf
from blockforge.families.catalog import all_families

# mlx-lm's config classes want fields that transformers no longer writes.
OLD_FIELDS = {"rope_theta": 1e4, "rope_scaling": None, "partial_rotary_factor": 0.5, "head_dim": 8}
OLD_FIELDS |= {"n_ctx": 64, "rotary_emb_base": 10000, "rotary_pct": 0.25, "rotary_dim": 4}
OLD_FIELDS |= {"num_experts": 12, "shared_intermediate_size": 0}
BAILING_FIELDS = {"layer_group_size": 2, "group_norm_size": 1, "num_shared_experts": 2}
BAILING_FIELDS |= {"num_experts_per_tok": 3, "n_group": 4, "max_position_embeddings": 64}
STEP_FIELDS = {"model_type": "step3p5", "num_attention_groups": 4, "moe_num_experts": 12}
STEP_FIELDS |= {"moe_layers_enum": "1", "mlp_layer_types": None}
MIXED = {"layer_types": ["linear_attention", "full_attention"]}

# One family for each way in which mlx-lm stores a block, with the sizes that it can build.
CONVERTED = {
    "afmoe": {"layer_types": ["sliding_attention", "full_attention"]},
    "dbrx": DBRX,
    "deepseek_v3": {},
    "dots1": {},
    "gpt2": {"n_inner": 128},
    "gpt_neox": {"intermediate_size": 128, "use_parallel_residual": False},
    "granitemoe": {},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "laguna": {},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "minimax_m2": {},
    "mixtral": {},
    "nemotron_h": {"layers_block_type": ["mlp", "moe"], "mlp_bias": False, "use_bias": False},
    "qwen2_moe": {},
    "qwen3_5_text": MIXED | {"full_attention_interval": 2, "num_experts": 0},
    "qwen3_next": MIXED | {"full_attention_interval": 2},
}


def converted(model, folder, relabelled=None, **quantization):
    # The released GPT-2 has no head, and mlx-lm reads no other.
    (model.base_model if model.config.model_type == "gpt2" else model).save_pretrained(folder)
    stated = json.loads((folder / "config.json").read_text()) | (relabelled or {})
    fields = OLD_FIELDS | stated | {"model_type": stated["model_type"].removesuffix("_text")}
    theirs, config = load_model(folder, model_config=fields)
    if quantization:
        theirs, config = quantize_model(theirs, config, **quantization)
        stated |= {key: config[key] for key in ("quantization", "quantization_config")}
    weights = dict(tree_flatten(theirs.parameters()))
    mx.eval(weights)
    mx.save_safetensors(folder / "model.safetensors", weights)
    (folder / "config.json").write_text(json.dumps(stated))
    return theirs


@pytest.mark.parametrize("model_type", CONVERTED)
def test_converted_checkpoint_matches_transformers(model_type, tmp_path):
    model = tiny_model(tiny_config(model_type, **CONVERTED[model_type]))
    converted(model, tmp_path)
    assert_matches(model, tmp_path)


@pytest.mark.parametrize(
    ("model_type", "changes", "fields"),
    [
        ("bailing_hybrid", MIXED, BAILING_FIELDS),
        ("minimax_m3_vl", {"text_config": ("minimax_m3_vl_text", MINIMAX_M3)}, {}),
        ("step3p7", {"text_config": ("step3p5", STEP | {"mlp_bias": False})}, STEP_FIELDS),
    ],
)
def test_mlx_lms_renaming_where_it_cannot_load_the_rest(model_type, changes, fields, tmp_path):
    model = tiny_model(config_for(model_type, changes))
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    if fields.get("model_type"):  # mlx-lm has the language model alone
        config = config["text_config"] | fields
        (tmp_path / "config.json").write_text(json.dumps(config))
    theirs, _ = load_model(tmp_path, strict=False, model_config=OLD_FIELDS | fields)
    weights = dict(tree_flatten(theirs.parameters()))
    assert any(".switch_mlp." in name for name in weights)
    mx.eval(weights)
    mx.save_safetensors(tmp_path / "model.safetensors", weights)
    assert_matches(model, tmp_path)


def test_every_model_of_both_libraries_is_in_the_table_or_beyond_a_spec():
    names = {module.name for module in pkgutil.iter_modules(models.__path__)} | set(MODEL_REMAPPING)
    assert (names & set(CONFIG_MAPPING)) - set(all_families()) == {
        "apertus",  # an activation with weights
        "longcat_flash",  # experts that return their input
        "muse_spark",  # a norm inside each expert
        "phimoe",  # a softmax for each choice, over the scores near it
        *("falcon_mamba", "mamba", "mamba2"),  # no FFN
    }


@torch.no_grad()
def test_lfm2s_sum_of_scores_where_its_epsilon_counts(tmp_path):
    model = tiny_model(tiny_config("lfm2_moe", **CONVERTED["lfm2_moe"], norm_topk_prob=True))
    ffn = model.model.layers[1].feed_forward
    ffn.gate.weight -= 0.3
    converted(model, tmp_path)
    x = torch.rand(1, 12, 32, generator=torch.Generator().manual_seed(0)) + 0.5  # logits near -10
    assert_computes(bf.from_pretrained(tmp_path, 1), Seen(x.numpy(), ffn(x).numpy()))


def test_ernie_without_its_selection_bias_is_refused(tmp_path):
    converted(tiny_model(tiny_config("ernie4_5_moe", use_bias=False)), tmp_path)
    with pytest.raises(bf.BlockforgeError, match="e_score_correction_bias"):
        bf.from_pretrained(tmp_path, 1)


def test_an_offset_that_is_already_in_the_weights_is_not_added_again(tmp_path):
    model = tiny_model(tiny_config("qwen3_next", **CONVERTED["qwen3_next"]))
    model.save_pretrained(tmp_path)
    block = bf.from_pretrained(tmp_path, 0, residual=True)
    converted(model, tmp_path)
    with pytest.raises(bf.BlockforgeError, match="remove `offset`"):
        bf.load_weights(block, tmp_path, prefix="model.layers.0.mlp")


def test_quantized_experts_keep_their_overrides_and_skipped_layers(tmp_path):
    def predicate(path, _):
        return {"bits": 8, "group_size": 32} if path.endswith("layers.1.mlp.gate") else True

    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "hidden_act": "silu", "head_dim": 8}
    model = tiny_model(tiny_config("qwen3_moe", **sizes))
    theirs = converted(model, tmp_path, group_size=64, bits=4, quant_predicate=predicate)
    block = bf.from_pretrained(tmp_path, 1)
    packings = {path: packing[:2] for path, packing in block.spec.packings().items()}
    assert packings == {"router": (32, 8), "experts.gate_proj": (64, 4), "experts.up_proj": (64, 4)}
    x = mx.random.normal((1, 6, 64), key=mx.random.key(0))
    expected = np.array(theirs.layers[1].mlp(x))
    assert np.abs(np.array(block(x)) - expected).max() <= 1e-5 * np.abs(expected).max()


def test_gpt_oss_in_its_released_mxfp4_form(tmp_path):
    model = tiny_model(tiny_config("gpt_oss", intermediate_size=64))
    model.save_pretrained(tmp_path)
    weights = mx.load(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        packed, scales = mx.quantize(weights.pop(name).swapaxes(1, 2), mode="mxfp4")
        weights[f"{name}_blocks"] = packed.view(mx.uint8).reshape(*scales.shape, 16)
        weights[f"{name}_scales"] = scales
    mx.eval(weights)
    mx.save_safetensors(tmp_path / "model.safetensors", weights)
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    experts = model.model.layers[1].mlp.experts
    for name in ("gate_up_proj", "down_proj"):
        stored = [weights[f"model.layers.1.mlp.experts.{name}_{n}"] for n in ("blocks", "scales")]
        unpacked = convert_moe_packed_tensors(*(torch.tensor(np.array(a)) for a in stored))
        getattr(experts, name).data = unpacked.float()
    layers, run = layers_in(model)
    assert_computes(bf.from_pretrained(tmp_path, 1), observe_ffn(layers[1], run))


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text"])
def test_split_experts_under_mlx_lms_own_names(model_type, tmp_path):
    # mlx-lm can't load these tiny float models, but its modules say what it would save.
    model = tiny_model(tiny_config(model_type))
    is_oss = model_type == "gpt_oss"
    theirs = gpt_oss.MLPBlock if is_oss else llama4.MoE
    sizes = SimpleNamespace(**model.config.to_dict() | {"num_experts_per_tok": 1})
    expected = {name for name, _ in tree_flatten(theirs(sizes).parameters())}
    model.save_pretrained(tmp_path)
    layout = "gpt-oss-mlx" if is_oss else "llama4-mlx"
    bf.save(bf.from_pretrained(tmp_path, 1), tmp_path / "block.safetensors", layout=layout)
    assert set(mx.load(tmp_path / "block.safetensors")) == expected


KIMI_ATTENTION = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": 8}
KIMI = {"linear_attn_config": KIMI_ATTENTION, "n_group": 1, "first_k_dense_replace": 0}
KIMI |= {"topk_group": 1, "moe_router_activation_func": "softmax", "q_lora_rank": None}
ERNIE = {"moe_gate_act": "sigmoid", "moe_use_aux_free": False, "use_bias": False}
MINIMAX = {"model_type": "minimax", "architectures": ["MiniMaxM2ForCausalLM"]}
MINIMAX |= {"scoring_func": "sigmoid", "use_routing_bias": True}


@pytest.mark.parametrize(
    ("model_type", "changes", "relabelled"),
    [("kimi_linear", KIMI, {}), ("ernie4_5_moe", ERNIE, {}), ("minimax_m2", {}, MINIMAX)],
)
def test_routing_that_only_mlx_lm_reads(model_type, changes, relabelled, tmp_path):
    model = tiny_model(tiny_config(model_type, hidden_act="silu", **changes))
    theirs = converted(model, tmp_path, relabelled).layers[1]
    ffn = theirs.mlp if "mlp" in theirs else theirs.block_sparse_moe
    x = mx.random.normal((1, 12, 32), key=mx.random.key(0))
    expected = x + ffn(theirs.post_attention_layernorm(x))
    block = bf.from_pretrained(tmp_path, 1, residual=True)
    assert_computes(block, Seen(np.array(x), np.array(expected)))


def test_qwen3_5s_norm_offset_goes_by_the_convolution_and_not_by_the_names(tmp_path):
    model = tiny_model(config_for("llava", {"text_config": ("qwen3_5_text", MIXED)}))
    model.save_pretrained(tmp_path)
    weights = mx.load(tmp_path / "model.safetensors")
    assert "language_model.model.layers.1.mlp.up_proj.weight" in weights  # as mlx-lm names it
    assert_matches(model, tmp_path)
    block = bf.from_pretrained(tmp_path, 1, residual=True)
    bf.load_weights(block, tmp_path, prefix="language_model.model.layers.1.mlp")

    mx.eval(weights)
    part = {name: weight for name, weight in weights.items() if "conv1d" not in name}
    mx.save_safetensors(tmp_path / "model.safetensors", part)
    with pytest.raises(bf.BlockforgeError, match=r"cannot tell whether.*norm\.offset"):
        bf.from_pretrained(tmp_path, 1, residual=True)


def test_import_and_load_weights_see_the_offset_that_mlx_lm_stored(tmp_path):
    model = tiny_model(tiny_config("qwen3_5_text", **CONVERTED["qwen3_5_text"]))
    model.save_pretrained(tmp_path)
    assert "offset: 1" in cli("import", tmp_path, "--residual").out
    block = bf.from_pretrained(tmp_path, 1, residual=True)
    converted(model, tmp_path)
    status, out, _ = cli("import", tmp_path, "--residual")
    assert status == 0 and "offset: 1" not in out
    with pytest.raises(bf.BlockforgeError, match="remove `offset`"):
        bf.load_weights(block, tmp_path, prefix="language_model.model.layers.1.mlp")


def test_quantized_activations_are_refused(tmp_path):
    model = tiny_model(tiny_config("llama", intermediate_size=64, mlp_bias=False))
    converted(model, tmp_path, group_size=32, bits=8, mode="mxfp8")
    block = bf.from_pretrained(tmp_path, 1)
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantize_activations": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(bf.BlockforgeError, match="quantize_activations"):
        bf.from_pretrained(tmp_path, 1)
    with pytest.raises(bf.BlockforgeError, match="quantize_activations"):
        bf.load_weights(block, tmp_path, prefix="model.layers.1.mlp")


SIZES = {"hidden_size": 32, "num_attention_heads": 4, "vocab_size": 8, "rms_norm_eps": 0.03}
MIMO = {"model_type": "mimo", "architectures": ["MiMoForCausalLM"], "intermediate_size": 48}
MIMO |= {"num_hidden_layers": 2, "num_key_value_heads": 4}
NAS_FFNS = [{"ffn_mult": 1.3125}, {"ffn_mult": 13}, {"no_op": True}, {"replace_with_linear": True}]
NAS = {"model_type": "nemotron-nas", "architectures": ["DeciLMForCausalLM"], "mlp_bias": True}
NAS |= {"num_hidden_layers": 4, "hidden_act": "gelu", "intermediate_size": None}
NAS |= {"block_configs": [{"attention": {"no_op": True}, "ffn": ffn} for ffn in NAS_FFNS]}


def saved_from_mlx_lm(config, folder):
    module = import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(config))
    random = np.random.default_rng(0)
    model.apply(lambda weight: mx.array(random.normal(0, 0.25, weight.shape), mx.float32))
    mx.save_safetensors(folder / "model.safetensors", dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize("fields", [MIMO, NAS], ids=["mimo", "nemotron-nas"])
def test_families_that_only_mlx_lm_has(fields, tmp_path):
    model = saved_from_mlx_lm(SIZES | fields, tmp_path)
    x = 0.1 * mx.random.normal((1, 6, 32), key=mx.random.key(0))
    for number, layer in enumerate(model.layers[:2]):
        if layer.self_attn is not None:  # so that the whole layer is the FFN's residual block
            layer.self_attn.o_proj.apply(mx.zeros_like)
        for residual, theirs in ((False, layer.mlp), (True, layer)):
            block = bf.from_pretrained(tmp_path, number, residual=residual)
            assert_computes(block, Seen(np.array(x), np.array(theirs(x))))


def test_nemotron_nas_layers_with_no_ffn_or_a_linear_one(tmp_path):
    saved_from_mlx_lm(SIZES | NAS, tmp_path)
    blocks = bf.load_blocks(tmp_path)
    assert [block.spec.inner_dim for block in blocks.values()] == [256, 512]
    assert list(blocks.left) == ["model.layers.3.mlp"]
    assert "a single linear layer" in blocks.left["model.layers.3.mlp"]
    with pytest.raises(bf.BlockforgeError, match="this layer has no FFN"):
        bf.from_pretrained(tmp_path, 2)
