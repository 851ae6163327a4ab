"""Released configs, cut down to the fields that bear on the FFN or look as if they did."""

from operator import attrgetter

import pytest
from checkpoint.support import write_json
from cli.support import cli
from families.support import choose_layer

import blockforge as bf

KOLORS = {"model_type": "chatglm", "architectures": ["ChatGLMModel"], "add_bias_linear": False}
KOLORS |= {"auto_map": {"AutoModel": "modeling_chatglm.ChatGLMForConditionalGeneration"}}
KOLORS |= {"apply_residual_connection_post_layernorm": False, "fp32_residual_connection": False}
KOLORS |= {"ffn_hidden_size": 13696, "hidden_size": 4096, "layernorm_epsilon": 1e-5}
KOLORS |= {"num_layers": 28, "post_layer_norm": True, "rmsnorm": True, "bias_dropout_fusion": True}

MIMO = {"model_type": "mimo", "architectures": ["MiMoForCausalLM"], "num_hidden_layers": 36}
MIMO |= {"hidden_size": 4096, "intermediate_size": 11008, "rms_norm_eps": 1e-5}
MIMO_V2 = {"model_type": "mimo_v2_flash", "architectures": ["MiMoV2FlashForCausalLM"]}
MIMO_V2 |= {"moe_layer_freq": [0] + [1] * 47, "n_shared_experts": None, "layernorm_epsilon": 1e-5}
MIMO_V2 |= {"routed_scaling_factor": None, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}

MINIMAX_M3 = {"model_type": "minimax_m3", "architectures": ["MiniMaxM3ForCausalLM"]}
MINIMAX_M3 |= {"hidden_act": "swigluoai", "first_k_dense_replace": 3, "use_gemma_norm": True}
MINIMAX_M3 |= {"moe_layer_freq": [0] * 3 + [1] * 57, "moe_intermediate_size": 3072}

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
V4_PRO = {"architectures": ["DeepseekV4ForCausalLM"], "hidden_size": 7168, "num_hash_layers": 3}
V4_PRO |= {"num_hidden_layers": 61, "moe_intermediate_size": 3072, "n_routed_experts": 384}
V4_PRO |= {"n_shared_experts": 1, "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc"}
V4_PRO |= {"hc_mult": 4, "hc_eps": 1e-6, "index_topk": 1024, "quantization_config": FP8}
SGLANGS_V4 = V4_PRO | {"model_type": "deepseek_ref"}
V4_PRO |= {"model_type": "deepseek_v4", "routed_scaling_factor": 2.5, "swiglu_limit": 10.0}
V4_PRO |= {"expert_dtype": "fp4", "norm_topk_prob": True}

STEP = {"model_type": "step3p7", "architectures": ["Step3p7FlashForCausalLM"]}
FLAT_STEP = STEP | {"first_k_dense_replace": 3, "num_experts": 288, "n_shared_experts": 1}
FLAT_STEP |= {"hidden_size": 4096, "use_moe_router_bias": True, "moe_router_scaling_factor": 3.0}
LIMITS = {"swiglu_limits": [0] * 43 + [7, 7, 0], "swiglu_limits_shared": [0] * 44 + [16, 0]}
STEP |= {"text_config": LIMITS | {"model_type": "step3p5", "need_fp32_gate": True}}

KIMI_K3 = {"model_type": "kimi_linear", "hidden_act": "situ", "routed_expert_hidden_size": 3584}
KIMI_K3 = {"model_type": "kimi_k3", "text_config": KIMI_K3}
NEMOTRON_SUPER = {"model_type": "nemotron_h", "moe_latent_size": 1024}
NEMOTRON_SUPER |= {"hybrid_override_pattern": "MEMEMEM*E"}


def nemotron_nas(*ffns):
    usual = {"no_op": False, "replace_with_linear": False, "sparsify": None}
    config = {"model_type": "nemotron-nas", "architectures": ["DeciLMForCausalLM"]}
    config |= {"hidden_size": 8192, "intermediate_size": None, "num_hidden_layers": len(ffns)}
    return config | {"block_configs": [{"ffn": usual | ffn} for ffn in ffns]}


SUPER_49B = nemotron_nas(*({"ffn_mult": mult} for mult in (2.625, 5.25, 1.0, 3.28125)))


@pytest.mark.parametrize(
    ("config", "layer", "fields"),
    [
        (KOLORS, None, {"ffn.inner_dim": 13696, "ffn.bias": False, "norm.type": "rms"}),
        (MIMO, None, {"ffn.inner_dim": 11008, "norm.eps": 1e-5}),
        (MIMO_V2, 0, {"ffn.inner_dim": 16384}),
        (MIMO_V2, 1, {"ffn.num_experts": 256, "ffn.scale": 1, "ffn.shared": None}),
        (MINIMAX_M3, 2, {"ffn.inner_dim": 12288, "ffn.clamp": 7, "norm.offset": 1}),
        (MINIMAX_M3, 3, {"ffn.shared.inner_dim": 3072, "ffn.scale": 2}),
        (V4_PRO, 3, {"score": "sqrtsoftplus", "scale": 2.5, "shared.clamp": 10}),
        (STEP, 42, {"ffn.expert.clamp": None, "ffn.shared.clamp": None}),
        (STEP, 44, {"ffn.expert.clamp": 7, "ffn.shared.clamp": 16}),
        (FLAT_STEP, 2, {"ffn.inner_dim": 11264}),
        (FLAT_STEP, 42, {"ffn.num_experts": 288, "ffn.scale": 3}),
        *[(SUPER_49B, n, {"ffn.inner_dim": w}) for n, w in enumerate([14336, 28672, 5632, 17920])],
    ],
)
def test_the_spec(config, layer, fields):
    residual = next(iter(fields)).startswith("ffn.")
    spec = choose_layer(config, layer, residual=residual).spec(residual)
    assert {path: attrgetter(path)(spec) for path in fields} == fields


@pytest.mark.parametrize(
    ("config", "layer", "cause"),
    [
        (V4_PRO, 2, "by the token's id.*num_hash_layers: 3"),
        (V4_PRO, 3, "several residual streams"),
        (V4_PRO | {"norm_topk_prob": False}, 3, "norm_topk_prob"),
        (SGLANGS_V4, 3, "leaves out the experts' scale"),
        (FLAT_STEP, 43, "leaves out its limits"),
        (KIMI_K3, 0, "SiTU"),
        (NEMOTRON_SUPER, None, "a narrower space"),  # and not that its first layer has no FFN
        (KOLORS | {"inner_hidden_size": 16384}, 0, "the first ChatGLM"),
        (nemotron_nas({"ffn_mult": 1, "sparsify": ["2:4"]}), 0, "block_configs.0.ffn.sparsify"),
        (nemotron_nas({"ffn_mult": 1, "hidden_act": "relu"}), 0, "block_configs.0.ffn.hidden_act"),
    ],
)
def test_what_is_refused(config, layer, cause):
    with pytest.raises(bf.BlockforgeError, match=cause):
        chosen = choose_layer(config, layer)
        chosen.spec(residual=False)
        chosen.spec(residual=True)


def test_layers_without_an_ffn_are_not_called_unsupported():
    with pytest.raises(bf.BlockforgeError, match=r"0, 2: no FFN; 1, 3: plain"):
        choose_layer({"model_type": "nemotron_h", "hybrid_override_pattern": "M-*-"})


def test_where_all_layers_are_refused_the_commonest_cause_is_given(tmp_path):
    write_json(tmp_path / "config.json", V4_PRO)
    for options in (["--all"], []):
        assert "several residual streams" in cli("import", tmp_path, "--residual", *options).err
