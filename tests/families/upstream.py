"""Tiny random models from transformers and diffusers, and what their layers compute.

Nothing here reads blockforge's table: sizes go by the config classes' fields, and the FFN is found
and observed in the running model.
"""

import dataclasses
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

DIM, LAYERS, TOKENS = 32, 2, 12

# Each applies wherever a config class has the field. No width or flag is a class's default.
SMALL = {
    "hidden_size n_embd d_model dim embedding_size input_embedding_size lru_width": DIM,
    "pooler_hidden_size output_embedding_size out_hidden_size embed_dim": DIM,
    "intermediate_size n_inner d_ff ffn_dim hidden_dim ffn_hidden_size encoder_ffn_dim": 48,
    "decoder_ffn_dim intermediate_size_mlp": 40,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size shared_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 24,
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth": LAYERS,
    "num_attention_heads num_key_value_heads n_head n_heads num_heads": 4,
    "encoder_attention_heads decoder_attention_heads": 4,
    "head_dim d_kv global_head_dim v_head_dim kv_lora_rank q_lora_rank": 8,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim": 4,
    "index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim": 8,
    "index_n_heads linear_num_key_heads linear_num_value_heads linear_num_heads": 2,
    "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size mamba_d_head mamba_head_dim": 8,
    "mamba_chunk_size chunk_size laurel_rank hidden_size_per_layer_input": 4,
    "mamba_d_ssm": 64,
    "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions max_seq_len": 64,
    "pad_token_id bos_token_id eos_token_id decoder_start_token_id": 1,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 12,
    "num_experts_per_tok moe_k moe_topk": 3,
    "n_group": 4,
    "topk_group n_shared_experts num_shared_experts": 2,
    "first_k_dense_replace num_dense_layers": 1,
    "num_kv_shared_layers num_nextn_predict_layers": 0,
    "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_eps norm_epsilon": 0.03,
    "routed_scaling_factor route_scale moe_routed_scaling_factor residual_multiplier": 1.7,
    "use_mamba_kernels": False,
}
SMALL = {field: value for fields, value in SMALL.items() for field in fields.split()}
FLAGS = ["mlp_bias", "use_bias", "enable_bias", "bias", "norm_bias", "norm_topk_prob"]
ACTIVATIONS = ["hidden_act", "hidden_activation", "activation_function", "activation"]
ACTIVATIONS += ["mlp_hidden_act"]

HEADS = [
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
]
FFN_NAMES = ["mlp", "feed_forward", "ffn", "mlp_block", "mixer", "DenseReluDense"]


def tiny_config(model_type, **changes):
    config_class = CONFIG_MAPPING[model_type]
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    fields = {name: value for name, value in SMALL.items() if name in defaults}
    fields |= {name: not defaults[name] for name in FLAGS if name in defaults}
    for name in set(ACTIVATIONS) & set(defaults):
        fields[name] = "gelu_new" if defaults[name] == "gelu" else "gelu"
    return config_class(**fields | changes)


def tiny_model(config):
    name = next(head[config.model_type] for head in HEADS if config.model_type in head)
    return randomized(getattr(transformers, name)(config))


@torch.no_grad()
def randomized(model):
    """Weights wide enough to tell the GELUs apart, with no norm at 1 and no bias at 0."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                tensor.copy_(0.1 * noise)
            else:
                tensor.copy_(0.25 * noise + (tensor.ndim == 1 and "bias" not in name))
    return model.eval()


def layers_in(model, stack=None):
    """The model's layers, and a function that runs them on some tokens."""
    ids = torch.arange(2, 2 + TOKENS)[None]
    if stack == "decoder":
        part, inputs = model.get_decoder(), {"input_ids": ids}
    elif stack == "encoder":
        part, inputs = model.get_encoder(), {"input_ids": ids}
        if model.config.model_type == "whisper":
            frames = 2 * model.config.max_source_positions
            inputs = {"input_features": torch.randn(1, model.config.num_mel_bins, frames)}
    else:
        part, inputs = model.base_model, {"input_ids": ids}
        part = getattr(part, "language_model", part)
    layers = next(one for one in part.modules() if isinstance(one, torch.nn.ModuleList))
    return layers, lambda: part(**inputs, use_cache=False)


class Seen(NamedTuple):
    input: np.ndarray
    output: np.ndarray


class Recording:
    """What went into and came out of each module of a layer, in one run of the model."""

    def __init__(self, layer, run):
        self.layer, self.inputs, self.outputs = layer, {}, {}
        hooks = []
        for module in layer.modules():
            hooks.append(module.register_forward_pre_hook(self._keeper(self.inputs)))
            hooks.append(module.register_forward_hook(self._keeper(self.outputs)))
        with torch.no_grad():
            run()
        for hook in hooks:
            hook.remove()

    @staticmethod
    def _keeper(store):
        def keep(module, *values):
            value = values[-1]
            while isinstance(value, tuple | list) and value:
                value = value[0]
            if isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 1:
                store[module] = value.reshape(-1, value.shape[-1]).numpy().copy()

        return keep

    def ffn(self):
        first, lasts = ffn_modules(self.layer)
        return Seen(self.inputs[first], sum(self.outputs[last] for last in lasts))

    def norm_before_ffn(self):
        feed = self.ffn().input
        return next(one for one, out in self.outputs.items() if np.array_equal(out, feed))


def ffn_modules(layer):
    """The module that takes the FFN's input, and those whose outputs add up to its output."""
    if hasattr(layer, "fc1"):
        return layer.fc1, [layer.fc2]
    if hasattr(layer, "intermediate"):
        return layer.intermediate, [layer.output.dense]
    if granite := [m for n, m in layer.named_children() if n in ("block_sparse_moe", "shared_mlp")]:
        return granite[0], granite
    holder = layer.layer[-1] if hasattr(layer, "layer") else layer
    ffn = next(getattr(holder, name) for name in FFN_NAMES if hasattr(holder, name))
    adds_the_skip = type(ffn).__name__ in ("BloomMLP", "MptMLP")
    return ffn, [list(ffn.children())[-1] if adds_the_skip else ffn]


def observe_ffn(layer, run):
    return Recording(layer, run).ffn()


def observe_block(layer, run, starts_with_norm):
    """The stream as it enters the FFN's half of the layer, and as it leaves."""
    if not starts_with_norm:
        seen = Recording(layer, run)
        return Seen(seen.ffn().input, _stream_after(seen))
    norm = Recording(layer, run).norm_before_ffn()
    # A small input makes eps count. In place, so that the skip connection carries it too.
    hook = norm.register_forward_pre_hook(lambda _, args: args[0].div_(300 * args[0].std()))
    seen = Recording(layer, run)
    hook.remove()
    return Seen(seen.inputs[norm], _stream_after(seen))


def _stream_after(seen):
    # Gemma 3n and 4 go on to mix per-layer embeddings into the stream.
    if hasattr(seen.layer, "altup"):
        return seen.inputs[seen.layer.altup.router_norm]
    if hasattr(seen.layer, "per_layer_input_gate"):
        return seen.inputs[seen.layer.per_layer_input_gate]
    # Gemma 4 also scales the whole layer's result.
    return seen.outputs[seen.layer] / float(getattr(seen.layer, "layer_scalar", 1))


def assert_computes(block, seen):
    error = np.abs(np.array(block(mx.array(seen.input))) - seen.output).max()
    assert error <= 1e-5 * np.abs(seen.output).max()


def norm_epsilons(layer):
    return {getattr(m, name, None) for m in layer.modules() for name in ("eps", "variance_epsilon")}
