# How to judge a config field that the family's entry does not read. unread_fields.py applies this.

# The names that models and their forks give to each property of a block. Under such a name, a field
# must agree with the spec.
ffn:
  dim: [hidden_size, d_model, n_embd, n_embed, dim, model_dim, block_dim]
  inner_dim: [intermediate_size, intermediate_dim, inner_dim, inner_hidden_size, n_inner, d_inner,
    d_ff, dff, d_ffn, d_mlp, ff_dim, ffn_dim, ffn_size, ffn_hidden_size, mlp_dim, mlp_hidden_size,
    mlp_intermediate_size, feed_forward_size, dim_feedforward]
  either_width: [hidden_dim]
  mult: [mlp_ratio, ff_mult, ff_factor, ffn_mult, expansion_ratio, expansion_factor]
  activation: [hidden_act, hidden_activation, activation, activation_function, activation_fn,
    activation_type, act_fn, nonlinearity, dense_act_fn, mlp_act, mlp_activation,
    mlp_hidden_act, ffn_act, ffn_activation, feed_forward_proj, feed_forward_type, ffn_type,
    mlp_type]
  is_gated: [is_gated_act, gated, gated_mlp, mlp_gated, gated_ffn, gated_linear_unit, glu, use_glu,
    use_gated_mlp, use_gated_activation]
  is_swiglu: [swiglu, use_swiglu, use_swiglu_ffn, block_use_swiglu]
  bias: [bias, use_bias, enable_bias, include_bias, add_bias_linear, mlp_bias, use_mlp_bias,
    mlp_fc1_bias, mlp_fc2_bias, ff_bias, ffn_bias, use_ffn_bias]
  no_bias: [no_bias]
  clamp: [swiglu_limit, swiglu_limits]
  has_mixtures: [use_moe, is_moe, moe]
mixture:
  is_mixture: [is_moe_layer, mlp_layer_types]
  first_mixture: [first_k_dense_replace, num_dense_layers, n_dense_layers, moe_layer_start_index,
    moe_layer_num_skipped]
  mixture_period: [moe_layer_freq, moe_layer_interval, moe_every_n_layer, decoder_sparse_step]
  num_experts: [num_experts, num_local_experts, n_routed_experts, moe_num_experts, n_experts]
  top_k: [num_experts_per_tok, num_experts_per_token, experts_per_token, top_k_experts, moe_k,
    moe_topk, moe_top_k]
  expert_dim: [moe_intermediate_size, expert_intermediate_size, expert_ffn_hidden_size]
  shared_dim: [shared_intermediate_size, shared_expert_intermediate_size,
    moe_shared_expert_intermediate_size, share_expert_dim]
  shared_count: [n_shared_experts, num_shared_experts, num_shared_expert, moe_num_shared_experts]
  has_shared: [use_mixed_mlp_moe, use_shared_expert]
  score: [scoring_func, score_func, score_function, moe_gate_act, moe_router_activation,
    moe_router_activation_func, moe_router_score_func]
  choice: [topk_method]
  renormalize: [norm_topk_prob, moe_renormalize, route_norm, norm_expert_weight]
  scale: [routed_scaling_factor, route_scale, moe_routed_scaling_factor, moe_router_scaling_factor]
  selection_bias: [use_routing_bias, use_expert_bias, use_moe_router_bias, moe_use_aux_free,
    moe_router_enable_expert_bias]
  group_count: [n_group, num_expert_group, num_expert_groups]
  group_top_k: [topk_group, num_limited_groups]
residual:
  eps: [rms_norm_eps, layer_norm_eps, layer_norm_epsilon, layernorm_epsilon, norm_eps, norm_epsilon,
    block_norm_eps, eps]
  norm_type: [norm_type, norm, normalization, normalization_function, layer_norm_type]
  is_rms: [rms_norm, rmsnorm, use_rms_norm, use_rmsnorm]
  is_pre_norm: [normalize_before, do_layer_norm_before, norm_first, pre_norm, prenorm, pre_ln]
  affine: [layer_norm_elementwise_affine, norm_elementwise_affine, layer_norm_with_affine]
  norm_bias: [norm_bias, layer_norm_bias]
  offset: [use_gemma_norm, zero_centered, zero_centered_gamma, apply_layernorm_1p]
  branch_scale: [residual_multiplier, residual_scale]

# Any other field is judged by the words in its name, or by the whole name. If it bears on the block,
# its value must be neutral: null, false, 0 or empty. The first list that matches decides.
words:
  # The norm or the skip connection, despite a word that the next lists have.
  - bears_on: residual
    any_of: [parallel_attn, parallel_attention, parallel_block, use_parallel_block,
      new_decoder_architecture, scale_depth, layer_scale_init_value, layerscale_value]
  # Training, speed and precision; heads and other towers.
  - bears_on: null
    any_of: [dropout, pdrop, drop, jitter, noise, loss, aux, balance, init, initializer, lr, freeze,
      tune, checkpoint, checkpointing, recompute, output_router_logits, rescale_prenorm_residual,
      fuse, fused, fusion, chunk, overlap, implementation, impl, backend, dtype, fp32, quantize,
      quantization, classifier, classif, pooler, summary, sbert, head, projector, projection,
      connector, adapter, mm, mtp, vision, visual, vit, image, audio, final]
  - bears_on: ffn
    any_of: [moe, expert, experts, router, routing, routed, route, mlp, ffn, ff, feedforward, feed,
      glu, swiglu, geglu, reglu, weight_bits, input_bits, model_file]
  # Attention, what stands in for it, and the embedding.
  - bears_on: null
    any_of: [attention, attn, qk, qkv, q, k, kv, index, rope, mamba, ssm, kda, conv, linear, altup,
      embedding, embeddings, embed, emb, ebd, output_gate_type]
  - bears_on: ffn
    any_of: [act, activation, activations, intermediate, inner, gate, gated, gating, gelu, relu,
      silu, topk]
  - bears_on: residual
    any_of: [norm, norms, layernorm, rmsnorm, ln, prenorm, postnorm, deepnorm, subln, sandwich,
      residual, resid]
# With one of these words, 1 is neutral too.
factor_words: [scale, scaling, multiplier, factor, alpha, beta]
# Where a config does not give the model's width, a field with one of these may give it instead.
size_words: [dim, width, state, hidden, text_config, llm_config, language_config]
