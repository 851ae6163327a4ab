"""The parity cases: a model type, with what its tiny config needs or should vary."""

from functools import partial

import pytest
from families.upstream import (
    assert_computes,
    layers_in,
    norm_epsilons,
    observe_block,
    observe_ffn,
    tiny_config,
)

import blockforge as bf

PLAIN_CASES = """
afmoe arcee bamba bart bert big_bird biogpt bitnet blenderbot blenderbot-small bloom camembert
codegen
cohere cohere2 cwm deberta deberta-v2 deepseek_v3 deepseek_v32 diffllama distilbert dots1 electra
ernie ernie4_5 ernie4_5_moe eurobert exaone exaone4 exaone_moe falcon falcon_h1 flex_olmo gemma
gemma2 gemma3_text glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt2 gpt_bigcode gpt_neox gptj
granite granite_swa granitemoe granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hyperclovax
iquestcoder jais2 kimi_linear laguna llama longt5 m2m_100 mbart megatron-bert mellum
minicpm3 minimax minimax_m2 ministral ministral3 mistral mistral4 mixtral modernbert
modernbert-decoder mpnet mpt mt5 mvp nanochat nemotron olmo olmo2 olmo3 olmo_hybrid olmoe opt
pegasus persimmon phi phi3 plbart qwen2 qwen2_moe qwen3 qwen3_5_text qwen3_5_moe_text qwen3_moe
recurrent_gemma rembert roberta roformer seed_oss smollm3 solar_open stablelm starcoder2 t5
ultrabert umt5 vaultgemma xglm xlm-roberta youtu
"""
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
MINIMAX_M3 = {
    "mlp_layer_types": ["dense", "sparse"],
    "dense_intermediate_size": 40,
    "swiglu_limit": 1.5,
}
DBRX_FFN = {"ffn_hidden_size": 24, "moe_num_experts": 6, "moe_top_k": 2}
DBRX = {
    "ffn_config": DBRX_FFN | {"ffn_act_fn": {"name": "gelu"}},
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
}
STEP = {"mlp_layer_types": ["dense", "sparse"], "share_expert_dim": 24}
STEP |= {"moe_router_scaling_factor": 1.7, "sliding_window": 4}
STEP_LIMITS = {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "sparse", "sparse"]}
STEP_LIMITS |= {"swiglu_limits": [0, 0, 1.5], "swiglu_limits_shared": [1.2, 0.7, 0]}
BAILING_LIMITS = {"expert_swiglu_limit_list": [1, 1.5], "share_expert_swiglu_limit_list": [1, 0.7]}
DEEPSEEK_V2 = {"norm_topk_prob": False}
DEEPSEEK_V4 = {"mlp_layer_types": ["moe", "moe"], "swiglu_limit": 1.5, "head_dim": 16}
DEEPSEEK_V4 |= {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 8, "qk_rope_head_dim": 4}
DEEPSEEK_V4 |= {"n_shared_experts": 1, "norm_topk_prob": True, "index_head_dim": 16}

CHANGED_CASES = [
    ("bailing_hybrid", HYBRID),
    ("bailing_hybrid", HYBRID | BAILING_LIMITS),
    ("bloom", {"apply_residual_connection_post_layernorm": True}),
    ("deepseek_v2", DEEPSEEK_V2),
    ("deepseek_v2", DEEPSEEK_V2 | {"topk_method": "group_limited_greedy"}),
    ("deepseek_v3", {"norm_topk_prob": True, "n_group": 1, "topk_group": 1}),
    ("deepseek_v4", DEEPSEEK_V4),
    ("deepseek_v4", DEEPSEEK_V4 | {"scoring_func": "sigmoid", "mlp_bias": False}),
    (
        "ernie4_5_moe",
        {"moe_num_shared_experts": 0, "moe_layer_start_index": 0, "moe_layer_end_index": 0},
    ),
    ("dbrx", DBRX),
    ("dbrx", DBRX | {"ffn_config": DBRX_FFN | {"moe_normalize_expert_weights": None}}),
    ("falcon", {"parallel_attn": False}),
    ("gemma3n_text", {"intermediate_size": [48, 40]}),
    ("gemma4_text", {}),
    (
        "gemma4_text",
        {
            "num_hidden_layers": 3,
            "num_kv_shared_layers": 1,
            "use_double_wide_mlp": True,
            "layer_types": ["full_attention"] * 3,
        },
    ),
    ("gpt2", {"n_inner": 32}),  # square, so that only the layout says that it is transposed
    ("gpt2", {"n_inner": None, "activation_function": "gelu_fast"}),
    ("gpt_neo", {"attention_types": [[["global"], 2]]}),
    ("gpt_neox", {"use_parallel_residual": False}),
    ("gpt_oss", {"swiglu_limit": 1.5}),
    ("granitemoehybrid", HYBRID),
    ("granitemoehybrid", HYBRID | {"num_local_experts": 0}),
    ("granitemoeshared", {"shared_intermediate_size": 0}),
    ("hyperclovax", {"use_post_norm": False}),
    ("internlm3", {"attention_bias": True}),
    ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1}),
    ("lfm2", {"block_multiple_of": 16, "block_ffn_dim_multiplier": 1.3}),
    ("lfm2", {"block_auto_adjust_ff_dim": False}),
    ("lfm2_moe", {"layer_types": ["conv", "full_attention"], "norm_topk_prob": True}),
    (
        "lfm2_moe",
        {
            "layer_types": ["conv", "full_attention"],
            "use_expert_bias": False,
        },
    ),
    ("llama4_text", {"interleave_moe_layer_step": 2}),
    ("longformer", {"attention_window": 4}),
    ("marian", {"decoder_vocab_size": 64}),
    ("mimo_v2_flash", {"num_key_value_heads": 2, "head_dim": 12}),
    ("muse_glimmer_text", {}),
    ("muse_glimmer_text", {"post_norm_eps": 0.03}),
    ("nemotron_h", {"layers_block_type": ["mlp", "moe"]}),
    ("opt", {"do_layer_norm_before": False, "enable_bias": True}),
    ("opt", {"layer_norm_elementwise_affine": False}),
    ("qwen2_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    ("qwen2_vl_text", MROPE),
    ("qwen2_5_vl_text", MROPE),
    ("qwen3_moe", {"decoder_sparse_step": 2}),
    ("qwen3_next", HYBRID),
    ("qwen3_vl_text", MROPE),
    ("stablelm", {"use_parallel_residual": True}),
    ("t5", {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 3}),
    ("t5", {"feed_forward_proj": "gelu"}),
    ("t5", {"feed_forward_proj": "gated-silu"}),
    ("whisper", {"max_source_positions": 6, "num_mel_bins": 4}),
]

# A multimodal model, the type of its language model, and the changes to that.
WRAPPED_CASES = [
    ("gemma3", "gemma3_text", {}),
    ("gemma4", "gemma4_text", {}),
    ("gemma4_unified", "gemma4_unified_text", {}),
    ("kimi_k25", "deepseek_v3", {}),
    ("llama4", "llama4_text", {}),
    ("llava", "qwen2", {}),
    ("minimax_m3_vl", "minimax_m3_vl_text", MINIMAX_M3),
    ("mistral3", "mistral", {}),
    ("muse_glimmer", "muse_glimmer_text", {}),
    ("paligemma", "gemma2", {}),
    ("qwen2_vl", "qwen2_vl_text", MROPE),
    ("qwen2_5_vl", "qwen2_5_vl_text", MROPE),
    ("qwen3_vl", "qwen3_vl_text", MROPE),
    ("qwen3_vl_moe", "qwen3_vl_moe_text", MROPE),
    ("qwen3_5", "qwen3_5_text", HYBRID),
    ("qwen3_5_moe", "qwen3_5_moe_text", HYBRID),
    ("step3p7", "step3p5", STEP),
    ("step3p7", "step3p5", STEP | STEP_LIMITS),
]

CASES = [(name, {}) for name in PLAIN_CASES.split()] + CHANGED_CASES
CASES += [(name, {"text_config": (text, changes)}) for name, text, changes in WRAPPED_CASES]
CASES = [pytest.param(*case, id=case[0]) for case in CASES]


def config_for(model_type, changes):
    if "text_config" not in changes:
        return tiny_config(model_type, **changes)
    text_type, text_changes = changes["text_config"]
    parts = {
        name: tiny_config(default.model_type)
        for name, default in tiny_config(model_type).__dict__.items()
        if name in ("vision_config", "audio_config") and default is not None
    }
    return tiny_config(model_type, text_config=tiny_config(text_type, **text_changes), **parts)


def has_no_residual_spec(config):
    """Whether the model's block is one that a spec cannot express, by its source."""
    return (
        config.model_type in ("codegen", "cohere", "cohere2", "gptj", "minimax", "phi")
        or hasattr(config, "hc_mult")  # DeepSeek-V4's residual streams
        or getattr(config, "use_parallel_residual", False)
        or getattr(config, "parallel_attn", False)
        or getattr(config, "apply_residual_connection_post_layernorm", False)
        or getattr(config, "post_norm_eps", None) not in (None, getattr(config, "rms_norm_eps", 0))
    )


def assert_matches(model, *folders):
    """Each layer's FFN and residual block, loaded from each folder, against the running model."""
    for stack in ["encoder", "decoder"] if model.config.is_encoder_decoder else [None]:
        layers, run = layers_in(model, stack)
        for number, layer in enumerate(layers):
            seen = observe_ffn(layer, run)
            for folder in folders:
                assert_computes(bf.from_pretrained(folder, number, stack=stack), seen)
            loads = [
                partial(bf.from_pretrained, f, number, stack=stack, residual=True) for f in folders
            ]
            if has_no_residual_spec(model.config.get_text_config()):
                with pytest.raises(bf.BlockforgeError, match="residual spec cannot express"):
                    loads[0]()
                continue
            blocks = [load() for load in loads]
            # The placement only says where to listen: the output is the layer's own.
            seen = observe_block(layer, run, blocks[0].spec.placement in ("pre", "sandwich"))
            for block in blocks:
                assert_computes(block, seen)
            if blocks[0].spec.placement == "post":  # where the input is too large for eps to show
                assert blocks[0].spec.norm.eps in norm_epsilons(layer)
        with pytest.raises(bf.BlockforgeError, match=f"this model has {len(layers)},"):
            bf.from_pretrained(folders[0], len(layers), stack=stack)
