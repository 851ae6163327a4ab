"""Tiny random mlx-lm models, and ways to compare them."""

from importlib import import_module

import mlx.core as mx
from mlx.utils import tree_flatten

TOKENS = [[1, 5, 9, 33, 2, 7]]

_COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "moe_intermediate_size": 64,
    "num_experts_per_tok": 2,
}
_OWN = {
    "apertus": {"mlp_bias": False, "attention_bias": False, "post_norm": False, "qk_norm": True},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
    },
    "gpt2": {
        "n_ctx": 128,
        "n_positions": 128,
        "n_embd": 32,
        "n_head": 2,
        "n_layer": 2,
        "layer_norm_epsilon": 1e-5,
    },
    "gpt_oss": {"num_local_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "nemotron": {"hidden_act": "relu2", "norm_eps": 1e-5},
    "phixtral": {
        "num_vocab": 64,
        "model_dim": 32,
        "num_heads": 2,
        "num_layers": 2,
        "rotary_dim": 8,
    },
    "qwen": {"kv_channels": 16},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 64},
}


def tiny_config(model_type, **changes):
    return {"model_type": model_type} | _COMMON | _OWN.get(model_type, {}) | changes


def tiny_model(model_type, **changes):
    """In eval mode, with no weight at zero, and hidden values wide enough to tell GELUs apart."""
    module = import_module(f"mlx_lm.models.{model_type}")
    known = module.ModelArgs.__dataclass_fields__
    config = {k: v for k, v in tiny_config(model_type, **changes).items() if k in known}
    mx.random.seed(0)
    model = module.Model(module.ModelArgs(**config))
    return model.apply(lambda a: a + 0.2 * mx.random.normal(a.shape)).eval()


def logits(model, tokens=TOKENS):
    result = model(mx.array(tokens))
    mx.eval(result)
    return result


def flat(tree):
    return dict(tree_flatten(tree))


def assert_close(got, want, tolerance=1e-5):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    largest = mx.abs(want).max().item()
    assert largest > 0
    assert mx.abs(got - want).max().item() <= tolerance * largest
