# What a tiny model of a family needs beyond the sizes in tests/families. `upstream` goes into
# transformers' config. `port` is what mlx-lm reads and transformers doesn't write: a released
# config has those fields, with values that agree with the rest. An inner config is [type, fields].
# `renamed` and `transposed` turn the tensors that transformers saves into those that mlx-lm reads.
apertus: {port: {mlp_bias: false, post_norm: false, qk_norm: true}}
bailing_hybrid:
  port:
    {layer_group_size: 2, group_norm_size: 1, num_shared_experts: 2, num_experts_per_tok: 3,
     n_group: 4, max_position_embeddings: 64}
dbrx: {upstream: {ffn_config: {ffn_hidden_size: 24, moe_num_experts: 6, moe_top_k: 2}}}
deepseek_v2: {port: {rope_scaling: {type: yarn, factor: 1}}}
exaone: {port: {num_layers: 2, layer_norm_epsilon: 0.03}}
exaone4: {port: {sliding_window_pattern: LG}}
exaone_moe: {port: {is_moe_layer: [false, true]}}
gemma3n:
  upstream_type: gemma3n_text  # the whole model needs timm
  upstream:
    activation_sparsity_pattern: [0.95, 0.0]
    layer_types: [sliding_attention, full_attention]
  port: {rope_local_base_freq: 10000}
  renamed: {'^model\.': model.language_model.}
glm_moe_dsa: {port: {topk_method: noaux_tc, scoring_func: sigmoid, moe_layer_freq: 1}}
gpt_oss:
  upstream: {swiglu_limit: 7.0}
  transposed: experts.*_proj$
  renamed: {(experts.*_proj)$: \1.weight}
granitemoehybrid: {port: {layer_types: [mamba, attention]}}
internlm3: {upstream: {bias: false, attention_bias: false}}
kimi_k25: {renamed: {model\.blocks: model.layers}}
kimi_linear:
  renamed: {layers.0.block_sparse_moe: layers.0.mlp}
  port: {first_k_dense_replace: 1}
  upstream:
    linear_attn_config: {kda_layers: [1], full_attn_layers: [2], num_heads: 2, head_dim: 8}
    q_lora_rank: null
lfm2: {port: {block_dim: 32, block_ff_dim: 48}}
llama4: {upstream: {text_config: [llama4_text, {num_experts_per_tok: 1}]}}
llama4_text: {upstream: {moe_layers: []}}  # mlx-lm's is dense
longcat_flash:
  upstream: {expert_ffn_hidden_size: 16, zero_expert_num: 4, num_hidden_layers: 4}
  port:
    {attention_method: MLA, zero_expert_type: identity, mla_scale_q_lora: true,
     mla_scale_kv_lora: true}
mamba2: {upstream: {num_heads: 8, n_groups: 1}, port: {intermediate_size: 64}}
mimo_v2_flash:
  port:
    {hybrid_layer_pattern: [0, 1], moe_layer_freq: [0, 1], add_swa_attention_sink_bias: true,
     add_full_attention_sink_bias: false, sliding_window_size: 4, n_shared_experts: null,
     topk_method: noaux_tc, scoring_func: sigmoid, layernorm_epsilon: 0.03, swa_rope_theta: 10000,
     swa_num_attention_heads: 4, swa_num_key_value_heads: 4, swa_head_dim: 12, swa_v_head_dim: 8}
minicpm3: {port: {rope_scaling: {}}}
muse_spark:
  upstream:
    text_config: [muse_spark_text, {moe_hidden_size: 24}]
    vision_config: [muse_spark_vision, {}]
    audio_config: [muse_spark_audio, {num_hidden_layers: 4, hidden_sizes: [8, 8, 8, 8]}]
    projector_hidden_size: 32
nanochat: {renamed: {model.layers: transformer.h, fc1: c_fc, fc2: c_proj}}
olmo3: {upstream: {layer_types: [sliding_attention, full_attention]}}
pixtral: {upstream_type: llava, upstream: {text_config: [mistral, {}]}}
qwen3_5: {port: {num_experts: 0}}
qwen3_5_moe: {saving: {save_original_format: false}}  # as released, with fused experts
qwen3_vl: {port: {tie_word_embeddings: false}}
qwen3_vl_moe: {port: {norm_topk_prob: true}, transposed: experts.*_proj$}
solar_open: {port: {intermediate_size: 48, first_k_dense_replace: 0}}
step3p5:
  upstream_type: step3p7
  port:
    {num_attention_groups: 4, moe_num_experts: 12, moe_top_k: 3, moe_layers_enum: "1",
     mlp_layer_types: null}
