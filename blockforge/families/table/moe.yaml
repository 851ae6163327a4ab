# Mixtures of experts. A layer for which `sparse.if` is false has the dense `ffn`.

mixtral:
  like: mistral
  other_names: [{module: feed_forward, norms: [ffn_norm]}]
  sparse: {if: true, module: [block_sparse_moe, mlp], layout: mixtral}
  moe:
    num_experts: =num_local_experts
    top_k: =num_experts_per_tok
    expert: {}
    score: softmax
    renormalize: true
  defaults: {rms_norm_eps: 1.0e-5, num_local_experts: 8, num_experts_per_tok: 2}
  aliases: {num_local_experts: num_experts}
minimax:
  like: mixtral
  other_names: null
  no_residual: the skip starts after the norm
  family_by_class: {MiniMaxM2ForCausalLM: minimax_m2}
  ignores: {mlp_alpha_factor: &skip it scales the skip connection or the branch,
    mlp_beta_factor: *skip, layernorm_mlp_alpha: *skip, layernorm_mlp_beta: *skip,
    shared_moe_mode: &no_shared there is no shared expert}
minimax_m2:
  like: mixtral
  other_names: null
  moe: {score: sigmoid, selection_bias: true}
  ignores: {mlp_intermediate_size: no layer is dense, shared_moe_mode: *no_shared}
  defaults: {num_hidden_layers: 62, hidden_size: 3072, intermediate_size: 1536,
    rms_norm_eps: 1.0e-6, num_local_experts: 256, num_experts_per_tok: 8}
granitemoe:
  like: mixtral
  other_names: null
  sparse: {module: block_sparse_moe, layout: granite-moe}
  residual: {scale: =residual_multiplier}
  defaults: {intermediate_size: 11008, rms_norm_eps: 1.0e-6, residual_multiplier: 1.0}
granitemoeshared:
  like: granitemoe
  when:
    =shared_intermediate_size > 0:
      module: ""
      layout: granite-shared
      moe: {shared: {inner_dim: =shared_intermediate_size}}
  defaults: {shared_intermediate_size: 0}
granitemoehybrid:
  like: granitemoe
  ffn: {inner_dim: =shared_intermediate_size}
  module: [shared_mlp, mlp]
  layout: [granite, llama]
  sparse: {if: =num_local_experts > 0, module: "", layout: granite-shared}
  moe: {expert: {inner_dim: =intermediate_size}, shared: {}}
  defaults: {shared_intermediate_size: 1024}
hunyuan_v1_moe:
  like: mixtral
  other_names: null
  classes: [HunYuanMoEV1, HunYuan]
  sparse: {module: mlp, layout: hunyuan}
  moe:
    num_experts: =at_layer(num_experts, layer)
    top_k: =at_layer(moe_topk, layer)
    shared: {}
  defaults: {intermediate_size: 11008, num_experts: 1, moe_topk: 1}
  aliases: {num_experts: num_local_experts, moe_topk: num_experts_per_tok}
jamba:
  like: qwen2
  module: feed_forward
  norms: [pre_ff_layernorm]
  sparse:
    if: =num_experts > 1 and layer % expert_layer_period == expert_layer_offset
    layout: jamba
  moe: {num_experts: =num_experts, top_k: =num_experts_per_tok, expert: {}, score: softmax,
    renormalize: false}
  defaults: {intermediate_size: 14336, num_experts: 16, expert_layer_offset: 1,
    expert_layer_period: 2, num_experts_per_tok: 2}
  aliases: {num_experts: num_local_experts}
gpt_oss:
  like: mixtral
  other_names: null
  ffn: {activation: quick_gelu, bias: true, clamp: =swiglu_limit, up_offset: 1}
  sparse: {module: mlp, layout: gpt-oss}
  moe: {router_bias: true}
  ignores: {hidden_act: the activation is fixed}
  when:
    =swiglu_alpha != 1.702: {refuse: "its activation is sigmoid(alpha * x) * x, with another alpha"}
  defaults: {num_hidden_layers: 36, hidden_size: 2880, intermediate_size: 2880, swiglu_limit: 7.0,
    num_local_experts: 128, num_experts_per_tok: 4, swiglu_alpha: 1.702}
llama4_text:
  like: mixtral
  other_names: null
  ffn: {inner_dim: =intermediate_size_mlp}
  module: feed_forward
  sparse:
    if: =(layer + 1) % interleave_moe_layer_step == 0 if moe_layers is None else layer in moe_layers
    module: feed_forward
    layout: llama4
  moe:
    expert: {inner_dim: =intermediate_size}
    shared: {inner_dim: =intermediate_size}
    score: sigmoid
    renormalize: false
    weight_on: input
  defaults: {num_hidden_layers: 48, hidden_size: 5120, intermediate_size_mlp: 16384,
    moe_layers: null, interleave_moe_layer_step: 1, num_local_experts: 16, num_experts_per_tok: 1,
    intermediate_size: 8192}

olmoe:
  like: qwen2
  sparse: {if: true, layout: qwen-moe}
  moe:
    num_experts: =num_experts
    top_k: =num_experts_per_tok
    expert: {}
    score: softmax
    renormalize: =norm_topk_prob
  defaults: {num_hidden_layers: 16, hidden_size: 2048, intermediate_size: 2048,
    rms_norm_eps: 1.0e-5, num_experts: 64, num_experts_per_tok: 8, norm_topk_prob: false}
  aliases: {num_experts: num_local_experts}
flex_olmo:
  like: olmoe
  residual: {placement: output}
  norms: [post_feedforward_layernorm]
  defaults: {num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 11008,
    rms_norm_eps: 1.0e-6, num_experts: 7, num_experts_per_tok: 5}
qwen3_moe:
  like: olmoe
  sparse:
    if: >-
      =layer not in (mlp_only_layers or []) and num_experts > 0
      and (layer + 1) % decoder_sparse_step == 0
  moe: {expert: {inner_dim: =moe_intermediate_size}}
  defaults: {num_hidden_layers: 24, intermediate_size: 6144, rms_norm_eps: 1.0e-6, num_experts: 128,
    mlp_only_layers: null, decoder_sparse_step: 1, moe_intermediate_size: 768}
qwen3_vl_moe_text:
  like: qwen3_moe
  moe: {renormalize: true}
  when:
    # transformers 4 stored each expert as (in, out). Later versions store (out, in), same names.
    =starts_with(transformers_version, '4.'): {layout: [qwen-vl-moe, llama]}
  defaults: {transformers_version: '4.57', intermediate_size: 5632, num_experts: 60,
    num_experts_per_tok: 4, moe_intermediate_size: 1408}
mellum:
  like: qwen3_moe
  sparse: {if: "=mlp_layer_types is None or mlp_layer_types[layer] == 'sparse'"}
  defaults: {num_hidden_layers: 28, hidden_size: 2304, intermediate_size: 7168,
    mlp_layer_types: null, num_experts: 64, moe_intermediate_size: 896, norm_topk_prob: true}
qwen2_moe:
  like: qwen3_moe
  moe: {shared: {inner_dim: =shared_expert_intermediate_size}, shared_gate: true}
  defaults: {intermediate_size: 5632, num_experts: 60, num_experts_per_tok: 4,
    moe_intermediate_size: 1408, shared_expert_intermediate_size: 5632}
qwen3_next:
  like: qwen2_moe
  residual: {norm: {offset: 1}}
  offset_stored_with: .switch_mlp.
  defaults: {num_hidden_layers: 48, num_experts: 512, num_experts_per_tok: 10,
    moe_intermediate_size: 512, norm_topk_prob: true, shared_expert_intermediate_size: 512}
qwen3_5_moe_text:
  like: qwen3_next
  ffn: {inner_dim: =moe_intermediate_size}
  sparse: {if: true}
  moe: {renormalize: true}
  offset_stored_with_conv: linear_attn.conv1d.weight
  ignores: {intermediate_size: no layer is dense}
  defaults: {num_hidden_layers: 40, num_experts: 256, num_experts_per_tok: 8}

ernie4_5_moe:
  like: ernie4_5
  sparse:
    if: >-
      =(layer + 1) % moe_layer_interval == 0 and layer >= moe_layer_start_index
      and (moe_layer_end_index == -1 or layer <= moe_layer_end_index)
    layout: ernie-moe
  moe:
    num_experts: =moe_num_experts
    top_k: =moe_k
    expert: {inner_dim: =moe_intermediate_size, bias: false}
    shared: {inner_dim: =moe_intermediate_size * moe_num_shared_experts}
    score: =moe_gate_act
    renormalize: true
    selection_bias: =moe_use_aux_free
  when:
    =moe_norm_min > 1e-9: {refuse: it puts a floor under the sum of the chosen scores}
  defaults: {num_hidden_layers: 28, hidden_size: 2560, intermediate_size: 12288,
    moe_layer_start_index: 1, moe_layer_interval: 1, moe_layer_end_index: -1, moe_num_experts: 64,
    moe_k: 6, moe_intermediate_size: 1536, moe_num_shared_experts: 2, moe_norm_min: 1.0e-12,
    moe_gate_act: softmax, moe_use_aux_free: true}
  ignores: {moe_capacity: it limits the experts in training, moe_gate: it names a kernel}
  aliases: {moe_num_experts: num_experts, moe_k: num_experts_per_tok}

deepseek_v2:
  like: llama
  sparse: {if: =layer >= first_k_dense_replace, layout: deepseek}
  moe:
    num_experts: =n_routed_experts
    top_k: =num_experts_per_tok
    expert: {inner_dim: =moe_intermediate_size, bias: false}
    shared: {inner_dim: =moe_intermediate_size * (n_shared_experts or 0)}
    score: softmax
    renormalize: false
    scale: =routed_scaling_factor
  when:
    =topk_method == 'group_limited_greedy':
      moe: {groups: {count: =n_group, top_k: =topk_group, by: max}}
    =topk_method not in ['greedy', 'group_limited_greedy']: {refuse: this routing is unknown}
    =norm_topk_prob: {refuse: "DeepSeek's code obeys this field, and transformers ignores it"}
  defaults: {first_k_dense_replace: 0,
    n_routed_experts: 64, num_experts_per_tok: null, moe_intermediate_size: 1407,
    n_shared_experts: 2, routed_scaling_factor: 1.0, topk_method: greedy, n_group: null,
    topk_group: null, norm_topk_prob: false}
  aliases: {n_routed_experts: num_experts}
deepseek_v3:
  like: qwen2
  sparse: {if: =layer >= first_k_dense_replace, layout: deepseek}
  moe:
    num_experts: =n_routed_experts
    top_k: =num_experts_per_tok
    expert: {inner_dim: =moe_intermediate_size}
    shared: {inner_dim: =moe_intermediate_size * (n_shared_experts or 0)}
    score: sigmoid
    renormalize: =norm_topk_prob or False
    scale: =routed_scaling_factor
    selection_bias: true
    groups: {count: =n_group, top_k: =topk_group, by: top2}
  defaults: {num_hidden_layers: 61,
    hidden_size: 7168, intermediate_size: 18432, first_k_dense_replace: 3, n_routed_experts: 256,
    num_experts_per_tok: 8, moe_intermediate_size: 2048, n_shared_experts: 1, norm_topk_prob: true,
    routed_scaling_factor: 2.5, n_group: 8, topk_group: 4}
  aliases: {n_routed_experts: num_local_experts}
dots1:
  like: deepseek_v3
  defaults: {num_hidden_layers: 62, hidden_size: 4608, intermediate_size: 10944,
    first_k_dense_replace: 0, n_routed_experts: null, num_experts_per_tok: null,
    moe_intermediate_size: 1408, n_shared_experts: null, norm_topk_prob: false,
    routed_scaling_factor: 1.0, n_group: 1, topk_group: 1}
glm4_moe:
  like: deepseek_v3
  defaults: {num_hidden_layers: 46, hidden_size: 4096, intermediate_size: 10944,
    rms_norm_eps: 1.0e-5, first_k_dense_replace: 1, n_routed_experts: 128,
    moe_intermediate_size: 1408, routed_scaling_factor: 1.0, n_group: 1, topk_group: 1}
kimi_k2: {like: deepseek_v3}
solar_open:
  like: deepseek_v3
  sparse: {if: true}
  defaults: {num_hidden_layers: 48, hidden_size: 4096, rms_norm_eps: 1.0e-5, n_routed_experts: 128,
    moe_intermediate_size: 1280, routed_scaling_factor: 1.0, n_group: 1, topk_group: 1}
mistral4:
  like: deepseek_v3
  moe: {score: softmax, selection_bias: false}
  defaults: {num_hidden_layers: 36, hidden_size: 4096, intermediate_size: 12288,
    first_k_dense_replace: 0, n_routed_experts: 128, num_experts_per_tok: 4,
    routed_scaling_factor: 1.0, n_group: 1, topk_group: 1}
deepseek_v32:
  like: deepseek_v3
  sparse:
    if: "=mlp_layer_types[layer] == 'sparse' if mlp_layer_types else layer >= first_k_dense_replace"
  aliases: {n_routed_experts: [num_experts, num_local_experts]}
  ignores: {mlp_bias: "the config class has it, but no library reads it"}
  defaults: {mlp_layer_types: null}
deepseek_v4:
  like: llama
  ffn: {inner_dim: =moe_intermediate_size, clamp: =swiglu_limit}
  no_residual: the layer mixes several residual streams, with weights that depend on the token
  sparse: {if: true, module: [ffn, mlp], layout: [deepseek-v4, deepseek]}
  moe:
    num_experts: =n_routed_experts
    top_k: =num_experts_per_tok
    expert: {bias: false}
    shared: {}
    score: =scoring_func
    renormalize: true
    scale: =routed_scaling_factor
    selection_bias: true
  when:
    =mlp_layer_types[layer] == 'hash_moe' if mlp_layer_types else layer < num_hash_layers:
      refuse: this layer looks up its experts by the token's id, which a block is not given
  defaults: {num_hidden_layers: 43, moe_intermediate_size: 2048, swiglu_limit: 10.0,
    n_routed_experts: 256, num_experts_per_tok: 6, scoring_func: sqrtsoftplus,
    routed_scaling_factor: 1.5, mlp_layer_types: null, num_hash_layers: 3}
  aliases: {n_routed_experts: num_local_experts, moe_intermediate_size: intermediate_size}
# SGLang's name for DeepSeek-V4. There is no config class, and Flash and Pro differ in their scale.
deepseek_ref:
  like: deepseek_v4
  classes: [DeepseekV4]
  when:
    =routed_scaling_factor is None or swiglu_limit is None:
      refuse: this config leaves out the experts' scale or limit; copy them from DeepSeek's
  defaults: {routed_scaling_factor: null, swiglu_limit: null}
glm_moe_dsa:
  like: deepseek_v32
  defaults: {num_hidden_layers: 78, hidden_size: 6144, intermediate_size: 12288,
    rms_norm_eps: 1.0e-5, n_group: 1, topk_group: 1}
glm4_moe_lite:
  like: deepseek_v3
  sparse: {if: "=mlp_layer_types[layer] == 'sparse' if mlp_layer_types else layer > 0"}
  defaults: {num_hidden_layers: 47, hidden_size: 2048, intermediate_size: 10240,
    rms_norm_eps: 1.0e-5, mlp_layer_types: null, n_routed_experts: 64, num_experts_per_tok: 4,
    moe_intermediate_size: 1536, routed_scaling_factor: 1.8, n_group: 1, topk_group: 1}
mimo_v2_flash:
  like: glm4_moe_lite
  moe: {shared: null, scale: =1 if routed_scaling_factor is None else routed_scaling_factor}
  defaults: {num_hidden_layers: 48, hidden_size: 4096, intermediate_size: 16384,
    n_routed_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 2048,
    routed_scaling_factor: 1.0}
exaone_moe:
  like: deepseek_v32
  sparse: {layout: [exaone-moe, deepseek]}
  moe: {num_experts: =num_experts, shared: {inner_dim: =moe_intermediate_size * num_shared_experts}}
  defaults: {num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 16384,
    rms_norm_eps: 1.0e-5, first_k_dense_replace: 1, num_experts: 64, moe_intermediate_size: 1024,
    num_shared_experts: 1, n_group: 1, topk_group: 1}
kimi_linear:
  like: deepseek_v32
  # transformers renames the dense layers too when it saves, and mlx-lm moves the selection bias.
  module: [mlp, block_sparse_moe]
  sparse: {layout: [kimi-linear, exaone-moe]}
  moe: {num_experts: =num_local_experts, score: =moe_router_activation_func}
  when:
    =hidden_act == 'situ':
      refuse: Kimi K3's activation, SiTU, puts soft caps on the gate and on up
  ignores: {use_grouped_topk: num_expert_group gives the groups}
  defaults: {moe_router_activation_func: sigmoid,
    first_k_dense_replace: 1, num_hidden_layers: 27, hidden_size: 2304,
    intermediate_size: 9216, rms_norm_eps: 1.0e-5, num_local_experts: 256,
    moe_intermediate_size: 1024, routed_scaling_factor: 2.446, n_group: 1, topk_group: 1}
  aliases: {num_local_experts: num_experts, num_experts_per_tok: num_experts_per_token,
    n_shared_experts: num_shared_experts, norm_topk_prob: moe_renormalize,
    n_group: num_expert_group}
afmoe:
  like: qwen2
  residual: {placement: sandwich}
  norms: [pre_mlp_layernorm, post_mlp_layernorm]
  sparse: {if: =layer >= num_dense_layers, layout: afmoe}
  moe:
    num_experts: =num_experts
    top_k: =num_experts_per_tok
    expert: {inner_dim: =moe_intermediate_size}
    shared: {inner_dim: =moe_intermediate_size * num_shared_experts}
    score: sigmoid
    renormalize: true
    scale: =route_scale
    selection_bias: true
  defaults: {hidden_size: 2048,
    intermediate_size: 6144, rms_norm_eps: 1.0e-5, num_dense_layers: 1, num_experts: 64,
    num_experts_per_tok: 6, moe_intermediate_size: 1408, num_shared_experts: 2, route_scale: 1.0}
laguna:
  like: qwen2
  sparse:
    if: "=mlp_layer_types[layer] == 'sparse' if mlp_layer_types else layer > 0"
    layout: laguna
  moe:
    num_experts: =num_experts
    top_k: =num_experts_per_tok
    expert: {inner_dim: =moe_intermediate_size}
    shared: {inner_dim: =shared_expert_intermediate_size}
    score: sigmoid
    renormalize: true
    scale: =moe_routed_scaling_factor
    selection_bias: true
  when:
    =moe_router_logit_softcapping > 0: {refuse: it caps the router's logits}
    =moe_apply_router_weight_on_input: {refuse: transformers does not implement this}
  ignores: {gating: it is attention's}
  defaults: {num_hidden_layers: 40, hidden_size: 2048, intermediate_size: 8192,
    mlp_layer_types: null, num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 512,
    shared_expert_intermediate_size: 512, moe_routed_scaling_factor: 1.0,
    moe_router_logit_softcapping: 0.0, moe_apply_router_weight_on_input: false}
lfm2_moe:
  like: qwen2
  ffn: {activation: silu}
  residual: {norm: {eps: =norm_eps}}
  module: feed_forward
  norms: [ffn_norm]
  layout: [meta, llama]
  sparse: {if: =layer >= num_dense_layers, layout: lfm2-moe}
  moe:
    num_experts: =num_experts
    top_k: =num_experts_per_tok
    expert: {inner_dim: =moe_intermediate_size}
    score: sigmoid
    renormalize: false
    scale: =routed_scaling_factor
    selection_bias: =use_expert_bias
  when:
    =norm_topk_prob: {moe: {renormalize: true, renormalize_eps: 1.0e-6}}
  defaults: {hidden_size: 2048, intermediate_size: 7168, norm_eps: 1.0e-5, num_dense_layers: 2,
    num_experts: 32, num_experts_per_tok: 4, moe_intermediate_size: 1792, norm_topk_prob: true,
    routed_scaling_factor: 1.0, use_expert_bias: true}
nemotron_h:
  like: arcee
  layers: =len(layers_block_type)
  ffn: {activation: =mlp_hidden_act}
  residual: {norm: {eps: =layer_norm_epsilon}}
  module: mixer
  norms: [norm]
  roots: {backbone: {}}
  sparse: {if: "=layers_block_type[layer] in ['moe', 'E']", layout: nemotron-moe}
  moe:
    num_experts: =n_routed_experts
    top_k: =num_experts_per_tok
    expert: {inner_dim: =moe_intermediate_size, bias: false}
    shared: {inner_dim: =moe_shared_expert_intermediate_size}
    score: sigmoid
    renormalize: =norm_topk_prob
    scale: =routed_scaling_factor
    selection_bias: true
    groups: {count: =n_group, top_k: =topk_group, by: top2}
  when:
    ? =layers_block_type[layer] not in ['moe', 'E', 'mlp', '-']
    : {has_ffn: false}
    ? =layers_block_type[layer] in ['moe', 'E'] and moe_latent_size is not None
    : {refuse: its experts work in a narrower space}
    ? =layers_block_type[layer] in ['moe', 'E'] and not n_shared_experts
    : {refuse: "mlx-lm then leaves out the shared expert, and transformers keeps it"}
  ignores: {use_bias: "it is the Mamba layers'"}
  defaults:
    layers_block_type: =hybrid_override_pattern
    hybrid_override_pattern: ME*-
    hidden_size: 4096
    intermediate_size: 21504
    mlp_hidden_act: relu2
    layer_norm_epsilon: 1.0e-5
    n_routed_experts: 8
    num_experts_per_tok: 2
    moe_intermediate_size: 7688
    moe_shared_expert_intermediate_size: 7688
    norm_topk_prob: true
    routed_scaling_factor: 1.0
    n_group: 1
    topk_group: 1
    moe_latent_size: null
    n_shared_experts: 1
  aliases: {layers_block_type: layer_types, n_routed_experts: num_local_experts}
bailing_hybrid:
  like: deepseek_v32
  classes: [BailingMoeV2_5, BailingMoeV3]
  sparse: {layout: [bailing, deepseek]}
  moe: {num_experts: =num_local_experts}
  when:
    =at_layer(expert_swiglu_limit_list, layer):
      moe: {expert: {clamp: "=at_layer(expert_swiglu_limit_list, layer)", clamp_on: activation}}
    =at_layer(share_expert_swiglu_limit_list, layer):
      moe:
        shared: {clamp: "=at_layer(share_expert_swiglu_limit_list, layer)", clamp_on: activation}
  ignores: {group_norm_size: it is attention's}
  defaults: {num_hidden_layers: 42, hidden_size: 2560,
    intermediate_size: 6144, first_k_dense_replace: 2, num_local_experts: 512,
    moe_intermediate_size: 768,
    expert_swiglu_limit_list: null, share_expert_swiglu_limit_list: null}
  aliases: {num_local_experts: num_experts, num_experts_per_tok: num_experts_per_token,
    n_shared_experts: num_shared_experts, norm_topk_prob: moe_renormalize,
    n_group: num_expert_group, expert_swiglu_limit_list: swiglu_limits,
    share_expert_swiglu_limit_list: swiglu_limits_shared}
minimax_m3_vl_text:
  like: minimax_m2
  ffn:
    inner_dim: =dense_intermediate_size
    activation: quick_gelu
    clamp: =swiglu_limit
    up_offset: 1
  residual: {norm: {offset: 1}}
  layout: [llama, phi3]
  classes: [MiniMaxM3, MiniMaxM3Sparse]
  ignores: {hidden_act: the activation is fixed}
  sparse:
    if: >-
      =mlp_layer_types[layer] == 'sparse' if mlp_layer_types
      else moe_layer_freq is None or moe_layer_freq[layer]
    layout: minimax-m3
  moe:
    expert: {inner_dim: =intermediate_size}
    shared: {inner_dim: =shared_intermediate_size}
    scale: =routed_scaling_factor
  when:
    =swiglu_alpha != 1.702: {refuse: "its activation is sigmoid(alpha * x) * x, with another alpha"}
  defaults: {moe_layer_freq: null, num_hidden_layers: 60, hidden_size: 6144,
    dense_intermediate_size: 12288, swiglu_limit: 7.0, mlp_layer_types: null,
    num_local_experts: 128, num_experts_per_tok: 4, intermediate_size: 3072,
    shared_intermediate_size: 3072, routed_scaling_factor: 2.0, swiglu_alpha: 1.702}
minimax_m3: {like: minimax_m3_vl_text}
step3p5:
  like: llama
  classes: [Step3p7]
  ffn: {activation: silu}
  residual: {norm: {offset: 1}}
  offset_stored_with: .switch_mlp.
  sparse:
    if: >-
      =mlp_layer_types[layer] == 'sparse' if mlp_layer_types
      else layer in numbers(moe_layers_enum) if moe_layers_enum is not None
      else moe_layer_freq[layer] if moe_layer_freq else layer >= 3
    module: ["", mlp]
    layout: [step, deepseek]
  moe:
    num_experts: =n_routed_experts
    top_k: =num_experts_per_tok
    expert: {inner_dim: =moe_intermediate_size, bias: false, clamp: null, clamp_on: null}
    shared: {inner_dim: =share_expert_dim}
    score: sigmoid
    renormalize: true
    scale: =moe_router_scaling_factor
    selection_bias: true
  when:
    =at_layer(swiglu_limits, layer):
      moe: {expert: {clamp: "=at_layer(swiglu_limits, layer)", clamp_on: activation}}
    # A dense layer has the shared FFN's limit.
    =at_layer(swiglu_limits_shared, layer):
      ffn: {clamp: "=at_layer(swiglu_limits_shared, layer)", clamp_on: activation}
  defaults: {num_hidden_layers: 45, intermediate_size: 11264, rms_norm_eps: 1.0e-5,
    mlp_layer_types: null, moe_layers_enum: null, moe_layer_freq: null, n_routed_experts: 288,
    num_experts_per_tok: 8, moe_intermediate_size: 1280, share_expert_dim: 1280,
    moe_router_scaling_factor: 1.0, swiglu_limits: null, swiglu_limits_shared: null}
  aliases: {n_routed_experts: [moe_num_experts, num_local_experts], num_experts_per_tok: moe_top_k,
    share_expert_dim: share_expert_dims}
# A config of Step 3.7 that was cut down to its language model's fields.
step3p7_text:
  like: step3p5
  classes: [Step3p7Flash]
  when:
    =layer >= 43 and None in [swiglu_limits, swiglu_limits_shared]:
      refuse: the released model clamps this layer, and the config leaves out its limits
dbrx:
  layers: =n_layers
  dim: =d_model
  ffn:
    type: gated
    inner_dim: =get(ffn_config, 'ffn_hidden_size', 3584)
    activation: =get(ffn_act_fn, 'name', 'silu') if ffn_act_fn else 'silu'
    bias: false
  residual: {norm: {type: layer, eps: 1.0e-5, bias: false}}
  block: blocks.{layer}
  module: ffn
  norms: [norm_attn_norm.norm_2]
  layout: dbrx
  sparse: {if: true}
  moe:
    num_experts: =get(ffn_config, 'moe_num_experts', 4)
    top_k: =get(ffn_config, 'moe_top_k', 1)
    expert: {}
    score: softmax
    renormalize: =moe_normalize_expert_weights is not None
  when:
    =moe_normalize_expert_weights not in [None, 1]: {refuse: it divides the scores by another norm}
  defaults:
    n_layers: 24
    d_model: 2048
    ffn_config: null
    ffn_act_fn: =get(ffn_config, 'ffn_act_fn', None)
    moe_normalize_expert_weights: =get(ffn_config, 'moe_normalize_expert_weights', 1)
  aliases: {n_layers: num_hidden_layers, d_model: hidden_size}
