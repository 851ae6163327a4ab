"""Tiny transformers configs for the models that llama.cpp converts, as they are released.

GGUF records neither the activation nor most flags, so those keep the config class's default.
"""

import dataclasses

from families.cases import DBRX, HYBRID
from families.upstream import ACTIVATIONS, DIM, FLAGS, tiny_config
from transformers import CONFIG_MAPPING

USUAL = """
afmoe arcee bert bloom cohere cohere2 deepseek_v3 deepseek_v32 distilbert dots1 ernie4_5 eurobert
exaone4 exaone_moe falcon falcon_h1 gemma gemma2 gemma3_text gemma4_text glm4 glm4_moe glm4_moe_lite
glm_moe_dsa gpt2 gpt_neox gpt_oss granite granitemoe granitemoeshared hunyuan_v1_dense
hunyuan_v1_moe jais2 laguna llama mellum minicpm3 minimax_m2 ministral3 mistral mixtral modernbert
nemotron olmo olmo2 phi3 qwen2 qwen2_moe qwen3 seed_oss smollm3 solar_open stablelm starcoder2 t5
youtu
"""
# The converter writes these values, which are the released models', whatever the config says.
FIXED_EPS, FIXED_WIDTH = {"rms_norm_eps": 1e-5}, 4 * DIM
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"]}
DBRX_SILU = {"ffn_config": DBRX["ffn_config"] | {"ffn_act_fn": {"name": "silu"}}}
# Each case's model type and the changes to its config.
CASES = {name: (name, {}) for name in USUAL.split()} | {
    "dbrx": ("dbrx", DBRX | DBRX_SILU),
    "deepseek_v2": ("deepseek_v2", {"n_group": 1, "topk_group": 1}),
    "deepseek_v2-groups": ("deepseek_v2", {"topk_method": "group_limited_greedy"}),
    "ernie4_5_moe": ("ernie4_5_moe", {"intermediate_size": FIXED_WIDTH}),
    "falcon": ("falcon", {"ffn_hidden_size": FIXED_WIDTH}),
    "gemma3n_text": ("gemma3n_text", {"activation_sparsity_pattern": [0.0, 0.0]}),
    "glm": ("glm", FIXED_EPS),
    "gpt2": ("gpt2", {"n_inner": FIXED_WIDTH}),
    "gpt_bigcode": ("gpt_bigcode", {"n_inner": FIXED_WIDTH}),
    "gpt_neox-serial": ("gpt_neox", {"use_parallel_residual": False}),
    "granite_swa": ("granite_swa", {}),
    "granitemoehybrid": ("granitemoehybrid", HYBRID),
    "jamba": ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1}),
    "kimi_linear": ("kimi_linear", {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}),
    "lfm2": ("lfm2", CONVOLUTIONS | {"block_multiple_of": 16}),
    "lfm2_moe": ("lfm2_moe", CONVOLUTIONS | {"routed_scaling_factor": 1.0}),
    "llama-bias": ("llama", {"mlp_bias": True}),
    "llama4_text": ("llama4_text", {"interleave_moe_layer_step": 2}),
    "mimo_v2_flash": (
        "mimo_v2_flash",
        FIXED_EPS | {"num_key_value_heads": 2, "head_dim": 12, "routed_scaling_factor": 1.0},
    ),
    "mpt": ("mpt", {"layer_norm_epsilon": 1e-5}),
    "nemotron_h": ("nemotron_h", {"layers_block_type": ["moe", "moe"]}),
    "olmoe": ("olmoe", FIXED_EPS),
    "phi": ("phi", {"intermediate_size": FIXED_WIDTH}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", HYBRID),
    "qwen3_5_text": ("qwen3_5_text", HYBRID),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_next": ("qwen3_next", HYBRID),
    "stablelm-parallel": ("stablelm", {"use_parallel_residual": True}),
    "t5-gated": ("t5", {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1}),
    "umt5": ("umt5", {}),
}


def config_of(case):
    model_type, changes = CASES[case]
    fields = dataclasses.fields(CONFIG_MAPPING[model_type])
    released = {one.name: one.default for one in fields if one.name in (*ACTIVATIONS, *FLAGS)}
    return tiny_config(model_type, **released | changes)
