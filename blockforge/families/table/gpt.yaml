# GPT-2, and the decoders of its time.

gpt2:
  layers: =n_layer
  dim: =n_embd
  ffn:
    type: plain
    inner_dim: =4 * n_embd if n_inner is None else n_inner
    activation: =activation_function
    bias: true
  residual: {norm: {type: layer, eps: =layer_norm_epsilon}}
  block: h.{layer}
  module: mlp
  norms: [ln_2]
  layout: gpt2
  # mlx-lm transposes the weights when it converts them, and puts `model.` in front.
  roots: {model: {layout: gpt-bigcode}}
  defaults: {n_layer: 12, n_embd: 768, n_inner: null, activation_function: gelu_new,
    layer_norm_epsilon: 1.0e-5}
  aliases: {n_layer: num_hidden_layers, n_embd: hidden_size}
gpt_bigcode:
  like: gpt2
  layout: gpt-bigcode
  defaults: {activation_function: gelu_pytorch_tanh}
gpt_neo:
  like: gpt_bigcode
  layers: =num_layers
  dim: =hidden_size
  ffn: {inner_dim: =4 * hidden_size if intermediate_size is None else intermediate_size}
  defaults: {num_layers: 24, hidden_size: 2048, intermediate_size: null,
    activation_function: gelu_new}
  aliases: {num_layers: num_hidden_layers}
gptj:
  like: gpt2
  layout: gptj
  roots: null
  no_residual: attention runs in parallel with the FFN
  defaults: {n_layer: 28, n_embd: 4096}
codegen: {like: gptj}
bloom:
  like: gpt2
  dim: =n_embed or hidden_size
  ffn: {inner_dim: =4 * (n_embed or hidden_size), activation: gelu_tanh}
  norms: [post_attention_layernorm]
  layout: gpt-neox
  roots: null
  when:
    =apply_residual_connection_post_layernorm: {no_residual: the skip starts after the norm}
    =slow_but_exact and pretraining_tp > 1: {refuse: transformers then drops the last bias}
  defaults: {n_embed: null, n_layer: 2, hidden_size: 64,
    apply_residual_connection_post_layernorm: false, slow_but_exact: false, pretraining_tp: 1}
falcon:
  like: bloom
  layers: =num_hidden_layers
  ffn:
    inner_dim: =ffn_hidden_size or 4 * (n_embed or hidden_size)
    activation: =activation
    bias: =bias
  when:
    =apply_residual_connection_post_layernorm: null
    =slow_but_exact and pretraining_tp > 1: null
    =parallel_attn or new_decoder_architecture:
      no_residual: attention runs in parallel with the FFN
  defaults: {num_hidden_layers: 32, hidden_size: 4544, ffn_hidden_size: null, activation: gelu,
    bias: false, parallel_attn: true, new_decoder_architecture: false}
mpt:
  layers: =n_layers
  dim: =d_model
  # MPT's own code obeys `ffn_config`, which transformers does not have.
  ffn:
    type: ='gated' if ffn_type == 'mptglu' else 'plain'
    inner_dim: =get(ffn_config, 'ffn_hidden_size', None) or 4 * d_model
    activation: >-
      ='gelu_tanh' if get(ffn_act_fn, 'approximate', None) == 'tanh'
      else get(ffn_act_fn, 'name', 'gelu')
    bias: false
  residual: {norm: {type: layer, eps: =layer_norm_epsilon, bias: false}}
  block: blocks.{layer}
  module: ffn
  norms: [norm_2]
  layout: llama
  when:
    =expansion_ratio != 4 or not no_bias: {refuse: transformers ignores these fields}
    =ffn_type not in ['mptmlp', 'mptglu']: {refuse: this kind of FFN is unknown}
  defaults:
    n_layers: 24
    d_model: 2048
    layer_norm_epsilon: 1.0e-5
    expansion_ratio: 4
    no_bias: true
    ffn_config: null
    ffn_type: =get(ffn_config, 'ffn_type', 'mptmlp')
    ffn_act_fn: =get(ffn_config, 'ffn_act_fn', None)
  aliases: {n_layers: num_hidden_layers, d_model: hidden_size}
opt:
  layers: =num_hidden_layers
  dim: =hidden_size
  ffn: {type: plain, inner_dim: =ffn_dim, activation: =activation_function, bias: =enable_bias}
  residual: {norm: {type: layer, eps: 1.0e-5, affine: =layer_norm_elementwise_affine}}
  block: decoder.layers.{layer}
  module: ""
  norms: [final_layer_norm]
  layout: fc
  when:
    =not do_layer_norm_before: {residual: {placement: post}}
  defaults: {num_hidden_layers: 12, hidden_size: 768, ffn_dim: 3072, activation_function: relu,
    enable_bias: true, layer_norm_elementwise_affine: true, do_layer_norm_before: true}
xglm:
  layers: =num_layers
  dim: =d_model
  ffn: {type: plain, inner_dim: =ffn_dim, activation: =activation_function, bias: true}
  residual: {norm: {type: layer, eps: 1.0e-5}}
  block: layers.{layer}
  module: ""
  norms: [final_layer_norm]
  layout: fc
  defaults: {num_layers: 24, d_model: 1024, ffn_dim: 4096, activation_function: gelu}
  aliases: {num_layers: num_hidden_layers, d_model: hidden_size}
biogpt:
  like: xglm
  layers: =num_hidden_layers
  dim: =hidden_size
  ffn: {inner_dim: =intermediate_size, activation: =hidden_act}
  roots: {biogpt: {}}
  ignores: {layer_norm_eps: no norm reads it}
  defaults: {num_hidden_layers: 24, hidden_size: 1024, intermediate_size: 4096, hidden_act: gelu}
