"""Configs that have a known `model_type`, but whose other fields may describe another model."""

import json

import mlx.core as mx
import numpy as np
import pytest
from families.support import choose_layer

import blockforge as bf
from blockforge.families.layers import stacks_of


def spec_of(model_type, fields, layer=3, **options):
    return choose_layer({"model_type": model_type} | fields, layer, **options).spec(
        options.get("residual", False)
    )


def jina(name):
    return {"auto_map": {"AutoModel": f"jinaai/implementation--modeling_bert.{name}"}}


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        # A known name, with a value that disagrees with the spec.
        ("bert", {"feed_forward_type": "geglu"}),
        ("mistral", {"mlp_bias": True}),
        ("gpt_bigcode", {"mlp_bias": False}),
        ("llama", {"hidden_activation": "gelu"}),
        ("llama", {"use_gated_mlp": False}),
        ("llama", {"swiglu_limit": 7.0}),
        ("llama", {"num_local_experts": 8}),
        ("qwen3_5_text", {"num_experts": 8}),
        ("olmo", {"d_model": 2048}),
        ("olmo", {"mlp_ratio": 8}),
        ("minimax", {"scoring_func": "sigmoid"}),
        ("minimax", {"use_routing_bias": True}),
        ("mixtral", {"norm_topk_prob": False}),
        ("mixtral", {"n_shared_experts": 1}),
        ("qwen3_moe", {"first_k_dense_replace": 4}),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}),
        ("qwen3_vl_moe_text", {"norm_topk_prob": False}),
        ("mistral4", {"scoring_func": "sigmoid"}),
        ("deepseek_v3", {"topk_method": "greedy"}),
        ("deepseek_v3", {"moe_layer_freq": 2}),
        ("glm4_moe_lite", {"first_k_dense_replace": 4}),
        ("solar_open", {"first_k_dense_replace": 4}),
        ("mimo_v2_flash", {"n_shared_experts": 1}),
        ("mimo_v2_flash", {"moe_layer_freq": [0] * 48}),
        ("exaone_moe", {"is_moe_layer": [False] * 32}),
        ("laguna", {"moe_router_score_func": "sqrtsoftplus"}),
        ("afmoe", {"n_group": 4}),
        ("bailing_hybrid", {"moe_router_enable_expert_bias": False}),
        ("bailing_hybrid", {"moe_shared_expert_intermediate_size": 64}),
        ("step3p5", {"use_moe_router_bias": False}),
        # A new name, made of the FFN's words.
        ("llama", {"ffn_output_multiplier": 0.5}),
        ("llama", {"moe_layers": [0]}),
        ("llama", {"moe_config": {"count": 4}}),
        ("qwen2", {"intermediate_sizes": [8, 8]}),
        ("mixtral", {"router_temperature": 2.0}),
        ("gpt2", {"act_shift": 0.5}),
        ("mpt", {"ffn_config": {"moe_world_size": 2}}),
        ("llama", {"per_layer_config": {"3": {"skip": ["mlp"]}}}),
        # The sizes are somewhere else, so the defaults would be another model's.
        ("llama", {"model_width": 512}),
        ("llama", {"llm_config": {"hidden_size": 512}}),
        # Other code builds the model.
        ("llama", {"model_file": "model.py"}),
        ("llama", {"architectures": ["BitnetForCausalLM"]}),
        ("llama", {"architectures": ["MixtralForCausalLM"]}),
        ("bert", jina("JinaBertModel")),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_the_error_names_the_field_and_the_way_on(model_type, fields):
    spec_of(model_type, {})
    with pytest.raises(bf.BlockforgeError, match=f"{next(iter(fields))}.*load_weights"):
        spec_of(model_type, fields)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {"residual_multiplier": 0.22}),
        ("llama", {"scale_depth": 1.4}),
        ("llama", {"use_sandwich_norm": True}),
        ("llama", {"parallel_attn": True}),
        ("llama", {"architectures": ["Olmo2ForCausalLM"]}),
        ("mpt", {"norm_type": "rmsnorm"}),
        ("bart", {"normalize_before": True}),
        ("mimo_v2_flash", {"layernorm_epsilon": 1e-6}),
        ("minimax_m3_vl_text", {"use_gemma_norm": False}),
    ],
)
def test_what_bears_on_the_norm_or_the_skip_refuses_only_the_residual_block(model_type, fields):
    assert spec_of(model_type, fields) == spec_of(model_type, {})
    with pytest.raises(bf.BlockforgeError, match=next(iter(fields))):
        spec_of(model_type, fields, residual=True)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}),
        ("llama", {"architectures": ["LLaMAForCausalLM"]}),
        ("llama", {"architectures": ["FSDPLlamaForCausalLM"]}),
        ("t5", {"architectures": ["T5WithLMHeadModel"]}),
        ("t5", {"architectures": ["T5EncoderModel"]}),
        (
            "mt5",
            {
                "architectures": ["T5ForConditionalGeneration"],
                "d_ff": 1024,
                "feed_forward_proj": "gated-gelu",
            },
        ),
        ("xlm-roberta", {"architectures": ["BertModel"]}),
        ("bert", jina("BertModel") | {"feed_forward_type": "original"}),
        ("bert", {"sbert_ce_default_activation_function": "Identity", "pooler_act": "tanh"}),
        ("llama", {"auto_map": {"AutoTokenizer": ["tokenization.OtherTokenizer", None]}}),
        ("llama", {"num_experts": 1, "moe_config": None, "mlp_multiplier": 1.0, "use_moe": False}),
        ("llama", {"hidden_activation": "swiglu", "norm_type": "RMSNorm", "use_qk_norm": True}),
        ("mistral", {"mlp_bias": False, "mlp_dropout": 0.1, "activation_checkpointing": True}),
        ("gpt2", {"hidden_act": "gelu_pytorch_tanh", "intermediate_size": 3072}),
        ("mixtral", {"scoring_func": "softmax", "norm_topk_prob": True, "router_z_loss": 0.1}),
        ("hunyuan_v1_moe", {"num_shared_expert": [1] * 32, "use_mixed_mlp_moe": True}),
        ("mpt", {"ffn_config": {"ffn_type": "mptmlp", "fc_type": "torch"}}),
    ],
)
def test_fields_that_agree_or_have_no_bearing_change_nothing(model_type, fields):
    assert spec_of(model_type, fields, residual=True) == spec_of(model_type, {}, residual=True)


def test_a_wrappers_own_fields_count_too():
    text = {"text_config": {"model_type": "qwen2", "hidden_size": 64}}
    harmless = {"hidden_size": 8, "projector_hidden_act": "gelu", "hidden_act": "silu"}
    assert spec_of("llava", text | harmless).dim == 64
    for field, value in [("hidden_act", "relu"), ("num_experts", 4), ("architectures", ["Moe"])]:
        with pytest.raises(bf.BlockforgeError, match=field):
            spec_of("llava", text | {field: value})


@pytest.mark.parametrize("stack", ["encoder", "decoder"])
@pytest.mark.parametrize("name", [{"model_type": "whisper"}, {}])
def test_whisper_with_openais_fields(name, stack):
    sizes = {"n_audio_state": 1280, "n_audio_layer": 32, "n_text_state": 640, "n_text_layer": 4}
    layers = stacks_of(name | sizes)[stack]
    spec = layers[0].spec(residual=False)
    expected = (1280, 5120, 32) if stack == "encoder" else (640, 2560, 4)
    assert (spec.dim, spec.inner_dim, len(layers)) == expected


def test_a_spec_written_by_hand_loads_beside_a_refused_config(tmp_path):
    config = {"model_type": "gpt2", "n_embd": 4, "n_inner": 4, "ffn_act_shift": 0.5}
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["Fork"]}))
    weight = mx.arange(16.0).reshape(4, 4)
    tensors = {f"h.0.mlp.{name}.weight": weight for name in ("c_fc", "c_proj")}
    mx.save_safetensors(tmp_path / "model.safetensors", tensors | {"h.0.ln_2.weight": weight[1]})
    with pytest.raises(bf.BlockforgeError, match="ffn_act_shift"):
        bf.from_pretrained(tmp_path, 0)
    ffn = {"type": "plain", "inner_dim": 4, "activation": "relu", "bias": False}
    block = bf.build({"type": "residual", "ffn": ffn, "norm": {"type": "rms", "eps": 1e-5}}, dim=4)
    bf.load_weights(block, tmp_path, prefix="h.0.mlp")
    assert np.array_equal(block.ffn.proj_in.weight, weight.T)  # only the family says so
    assert np.array_equal(block.norm.weight, weight[1])
