llama:
  defaults: {hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, hidden_act: silu, mlp_bias: false, rms_norm_eps: 1.0e-6}
  layers: =num_hidden_layers
  dim: =hidden_size
  ffn: {type: gated, inner_dim: =intermediate_size, activation: =hidden_act, bias: =mlp_bias}
  residual: {norm: {type: rms, eps: =rms_norm_eps}}
  block: layers.{layer}
  module: mlp
  norms: [post_attention_layernorm]
  layout: llama
