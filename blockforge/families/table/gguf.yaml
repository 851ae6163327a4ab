# Models in GGUF, by `general.architecture`. The fields are the architecture's metadata keys, with _
# for each dot, and two that formats/gguf/config.py adds: `tensor_names`, the names within any layer,
# and `mixture_layers`, the layers that have a router.
#
# What the metadata leaves out is as in llama.cpp's src/models/, but for two places where llama.cpp
# departs from the released models: it has the tanh GELU for the exact one, and ranks DeepSeek-V2's
# groups as V3's. Its converter adds a norm's offset to the weight, so no entry has an offset.

# Any file that has no entry. Its layers are known, so that load_weights can check a spec.
gguf:
  layers: =block_count
  dim: =embedding_length
  block: ["blk.{layer}", "enc.blk.{layer}", "dec.blk.{layer}"]
  module: ""
  layout: gguf
  offset_stored_with: blk.
  when:
    # Each reads the architecture, so that the message names it.
    =architecture != '':
      refuse: its architecture is not in the table; write the spec by hand, and use load_weights
    =architecture != '' and not has_llama_cpp_names:
      refuse: >-
        no tensor has llama.cpp's names, such as blk.0.ffn_up. Put the model's config.json beside
        the file; or write the spec by hand, and use load_weights
  defaults: {architecture: null, has_llama_cpp_names: true, block_count: null,
    embedding_length: null}

gguf/qwen2:
  # llama.cpp does not run the layers that predict further tokens.
  layers: =block_count - nextn_predict_layers
  dim: =embedding_length
  ffn:
    type: gated
    inner_dim: =at_layer(feed_forward_length, layer)
    activation: silu
    bias: ='ffn_up.bias' in tensor_names
    out_bias: ='ffn_down.bias' in tensor_names
  residual: {norm: {type: rms, eps: =attention_layer_norm_rms_epsilon}}
  block: blk.{layer}
  module: ""
  norms: [ffn_norm]
  layout: gguf
  offset_stored_with: blk.
  defaults: {block_count: null, nextn_predict_layers: 0, embedding_length: null,
    feed_forward_length: null, attention_layer_norm_rms_epsilon: null, tensor_names: []}
gguf/ernie4_5: {like: gguf/qwen2}
gguf/eurobert: {like: gguf/qwen2}
gguf/exaone: {like: gguf/qwen2}
gguf/internlm2: {like: gguf/qwen2}
gguf/lfm2: {like: gguf/qwen2}
gguf/qwen2vl: {like: gguf/qwen2}
gguf/qwen3: {like: gguf/qwen2}
gguf/qwen3vl: {like: gguf/qwen2}
gguf/smollm3: {like: gguf/qwen2}
# The converter multiplies the weights by the model's `mlp_multipliers`.
gguf/falcon-h1: {like: gguf/qwen2}
gguf/hunyuan-dense:
  like: gguf/qwen2
  ignores: {expert_count: &dense no layer has a router, expert_used_count: *dense}
gguf/deci:
  like: gguf/qwen2
  when:
    =at_layer(feed_forward_length, layer) == 0: {has_ffn: false}
gguf/muse-glimmer: {like: gguf/qwen2, no_residual: its two norms differ in eps}
gguf/seed_oss: {like: gguf/qwen2, norms: [post_attention_norm]}
gguf/qwen35: {like: gguf/seed_oss}
gguf/minicpm3:
  like: gguf/qwen2
  residual: {scale: =1.4 / block_count ** 0.5}
gguf/command-r:
  like: gguf/qwen2
  no_residual: &parallel attention runs in parallel with the FFN
gguf/cohere2: {like: gguf/command-r}
gguf/olmo2:
  like: gguf/qwen2
  residual: {placement: output}
  norms: [post_ffw_norm]
gguf/exaone4: {like: gguf/olmo2}
gguf/stablelm:
  like: gguf/qwen2
  residual: {norm: {type: layer, eps: =attention_layer_norm_epsilon}}
  when:
    ="ffn_norm.weight" not in tensor_names: {no_residual: *parallel}
  ignores: {use_parallel_residual: "the converter's default is true, so the norm's tensor decides"}
  defaults: {attention_layer_norm_epsilon: null}
gguf/olmo:
  like: gguf/qwen2
  residual: {norm: {type: layer, eps: =attention_layer_norm_epsilon, affine: false}}
  defaults: {attention_layer_norm_epsilon: null}

# Gate and up in one tensor.
gguf/phi3: {like: gguf/qwen2, layout: gguf-gate-in-up}
gguf/chatglm: {like: gguf/phi3}
gguf/glm4:
  like: gguf/phi3
  residual: {placement: sandwich}
  norms: [ffn_norm, post_ffw_norm]
gguf/modern-bert:
  like: gguf/phi3
  ffn: {activation: =hidden_activation}
  residual: {norm: {type: layer, eps: =attention_layer_norm_epsilon, bias: false}}
  defaults: {hidden_activation: gelu,
    attention_layer_norm_epsilon: =attention_layer_norm_rms_epsilon}

gguf/gemma:
  like: gguf/qwen2
  ffn: {activation: gelu_tanh}
gguf/gemma2:
  like: gguf/gemma
  residual: {placement: sandwich}
  norms: [ffn_norm, post_ffw_norm]
gguf/gemma3: {like: gguf/gemma2}
gguf/gemma-embedding: {like: gguf/gemma2}
gguf/gemma3n:
  like: gguf/gemma2
  when:
    # The converter writes the cut-off in standard deviations, which is -inf where there is none.
    =activation_sparsity_scale[layer] > -100 if activation_sparsity_scale else layer < 10:
      refuse: this layer keeps only the largest of its gate's values
  defaults: {activation_sparsity_scale: null}
gguf/gemma4:
  like: gguf/gemma2
  when:
    =layer in mixture_layers: {refuse: its experts have norms of their own}
  ignores: {expert_count: &unused only a layer with a router has experts,
    expert_used_count: *unused, expert_feed_forward_length: *unused}
  defaults: {mixture_layers: []}

# Plain blocks.
gguf/arcee:
  like: gguf/qwen2
  ffn: {type: plain, activation: relu2}
gguf/nemotron:
  like: gguf/arcee
  residual: {norm: {type: layer, eps: =attention_layer_norm_epsilon}}
  defaults: {attention_layer_norm_epsilon: null}
gguf/jais2: {like: gguf/nemotron}
gguf/gpt2:
  like: gguf/nemotron
  ffn: {activation: gelu_tanh}
gguf/bloom: {like: gguf/gpt2}
gguf/starcoder: {like: gguf/gpt2}
gguf/starcoder2: {like: gguf/gpt2}
gguf/phi2: {like: gguf/gpt2, no_residual: *parallel}
gguf/falcon:
  like: gguf/phi2
  ffn: {activation: gelu}
gguf/gptneox:
  like: gguf/gpt2
  ffn: {activation: gelu}
  when:
    =use_parallel_residual: {no_residual: *parallel}
  defaults: {use_parallel_residual: true}
gguf/mpt:
  like: gguf/gpt2
  ffn: {activation: gelu}
  residual: {norm: {bias: ='ffn_norm.bias' in tensor_names}}
gguf/bert:
  like: gguf/gpt2
  ffn: {activation: gelu}
  residual: {placement: post}
  norms: [layer_output_norm]
gguf/t5encoder:
  like: gguf/qwen2
  ffn:
    type: ='gated' if 'ffn_gate.weight' in tensor_names else 'plain'
    activation: ='gelu_tanh' if 'ffn_gate.weight' in tensor_names else 'relu'
    overflows_float16: true
  stacks:
    encoder: {block: "enc.blk.{layer}"}
  default_stack: encoder
  layout: gguf-t5
gguf/t5:
  like: gguf/t5encoder
  stacks:
    decoder: {layers: =decoder_block_count, block: "dec.blk.{layer}"}
  defaults: {decoder_block_count: =block_count}

# Architectures that may have experts. `llama` is also Mistral's and Mixtral's.
gguf/llama:
  like: gguf/qwen2
  sparse: {if: =layer in mixture_layers}
  moe:
    num_experts: =expert_count
    top_k: =at_layer(expert_used_count, layer)
    expert: {inner_dim: "=at_layer(expert_feed_forward_length, layer)", bias: false,
      out_bias: false}
    shared:
      inner_dim: >-
        =expert_shared_feed_forward_length
        or expert_shared_count * at_layer(expert_feed_forward_length, layer)
      bias: false
      out_bias: false
    score: ='sigmoid' if (expert_gating_func or usual_gating_func) == 2 else 'softmax'
    renormalize: =expert_weights_norm
    scale: =expert_weights_scale or 1
    selection_bias: ='exp_probs_b.bias' in tensor_names
    groups: {count: =expert_group_count or 1, top_k: =expert_group_used_count or 1, by: top2}
  when:
    =layer in mixture_layers and expert_gating_func not in [0, 1, 2]:
      refuse: its router's scores are neither a softmax (1) nor a sigmoid (2)
  ignores: {leading_dense_block_count: &routers the layers that have a router are the mixtures,
    interleave_moe_layer_step: *routers, moe_every_n_layers: *routers}
  defaults: {mixture_layers: [], expert_count: null, expert_used_count: null,
    expert_feed_forward_length: =feed_forward_length, expert_shared_feed_forward_length: 0,
    expert_shared_count: 0, expert_gating_func: 0, usual_gating_func: 1, expert_weights_norm: true,
    expert_weights_scale: 1, expert_group_count: 1, expert_group_used_count: 1}
gguf/ernie4_5-moe: {like: gguf/llama}
gguf/hunyuan-moe: {like: gguf/llama}
gguf/llama-embed: {like: gguf/llama}
gguf/mellum: {like: gguf/llama}
gguf/mistral3: {like: gguf/llama}
gguf/qwen3moe: {like: gguf/llama}
gguf/qwen3vlmoe: {like: gguf/llama}
gguf/minimax-01:
  like: gguf/llama
  no_residual: the skip starts after the norm
gguf/granite:
  like: gguf/llama
  residual: {scale: =residual_scale or 1}
  defaults: {residual_scale: 1}
gguf/granite_swa: {like: gguf/granite}
gguf/granitehybrid: {like: gguf/granite}
gguf/granitemoe: {like: gguf/granite}
gguf/dbrx:
  like: gguf/llama
  residual: {norm: {type: layer, eps: =attention_layer_norm_epsilon, bias: false}}
  norms: [attn_output_norm]
  defaults: {attention_layer_norm_epsilon: null}
gguf/gpt-oss:
  like: gguf/llama
  ffn: {activation: quick_gelu, clamp: 7.0, up_offset: 1}
  moe: {expert: {bias: true, out_bias: true}, router_bias: true}
  norms: [post_attention_norm]
gguf/olmoe:
  like: gguf/llama
  defaults: {expert_weights_norm: false}
gguf/jamba: {like: gguf/olmoe}
gguf/qwen2moe:
  like: gguf/olmoe
  moe: {shared_gate: true}
  defaults: {expert_feed_forward_length: =feed_forward_length // expert_used_count,
    expert_shared_feed_forward_length: =feed_forward_length}
gguf/qwen3next:
  like: gguf/qwen2moe
  norms: [post_attention_norm]
  defaults: {expert_weights_norm: true}
gguf/qwen35moe: {like: gguf/qwen3next}
gguf/llama4:
  like: gguf/olmoe
  moe: {weight_on: input}
  defaults: {usual_gating_func: 2, expert_shared_count: 1}
gguf/deepseek2:
  like: gguf/olmoe
  when:
    ="exp_probs_b.bias" not in tensor_names: {moe: {groups: {by: max}}}
    # These are the released DeepSeek-V2 and V3. Later conversions always state the groups.
    =layer in mixture_layers and expert_group_count is None and expert_count in [160, 256]:
      refuse: >-
        DeepSeek chooses experts within groups, which this file does not state; convert the model
        again, or write the spec by hand, with the `groups` of its config.json, and use load_weights
  defaults: {usual_gating_func: =2 if 'exp_probs_b.bias' in tensor_names else 1,
    expert_group_count: null}
gguf/mistral4: {like: gguf/olmoe}
gguf/deepseek32:
  like: gguf/olmoe
  defaults: {usual_gating_func: 2}
gguf/dots1: {like: gguf/deepseek32}
gguf/exaone-moe: {like: gguf/deepseek32}
gguf/glm-dsa: {like: gguf/deepseek32}
gguf/laguna:
  like: gguf/deepseek32
  defaults: {expert_shared_count: 1}
gguf/glm4moe: {like: gguf/deepseek32, norms: [post_attention_norm]}
gguf/afmoe:
  like: gguf/minimax-m2
  residual: {placement: sandwich}
  norms: [ffn_norm, post_ffw_norm]
gguf/minimax-m2:
  like: gguf/llama
  defaults: {usual_gating_func: 2}
gguf/kimi-linear: {like: gguf/minimax-m2}
gguf/mimo2: {like: gguf/minimax-m2}
gguf/step35:
  like: gguf/minimax-m2
  moe: {expert: {clamp: null, clamp_on: null}}
  when:
    =at_layer(swiglu_clamp_exp, layer):
      moe: {expert: {clamp: "=at_layer(swiglu_clamp_exp, layer)", clamp_on: activation}}
    # A dense layer has the shared FFN's limit.
    =at_layer(swiglu_clamp_shexp, layer):
      ffn: {clamp: "=at_layer(swiglu_clamp_shexp, layer)", clamp_on: activation}
  defaults: {swiglu_clamp_exp: 0, swiglu_clamp_shexp: 0}
gguf/bailingmoe3: {like: gguf/step35}
gguf/minimax-m3:
  like: gguf/deepseek32
  ffn: {activation: quick_gelu, clamp: 7.0, up_offset: 1}
gguf/lfm2moe:
  like: gguf/minimax-m2
  moe: {renormalize_eps: 1.0e-6}
gguf/nemotron_h:
  like: gguf/deepseek32
  ffn: {type: plain, activation: relu2}
  # Each layer is attention, Mamba or an FFN, with one norm. Under `roots`, that name is not
  # offered for the FFNs of other architectures.
  roots: {"": {norms: [attn_norm]}}
  when:
    =at_layer(feed_forward_length, layer) == 0: {has_ffn: false}
    =layer in mixture_layers and moe_latent_size: {refuse: its experts work in a narrower space}
  defaults: {moe_latent_size: 0, attention_layer_norm_rms_epsilon: =attention_layer_norm_epsilon,
    attention_layer_norm_epsilon: null}
gguf/nemotron_h_moe: {like: gguf/nemotron_h}
