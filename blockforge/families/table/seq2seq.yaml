# Models with an encoder and a decoder.

t5:
  dim: =d_model
  ffn:
    type: ='gated' if is_gated_act else 'plain'
    inner_dim: =d_ff
    activation: =dense_act_fn
    bias: false
    overflows_float16: true
  residual: {norm: {type: rms, eps: =layer_norm_epsilon}}
  stacks:
    encoder: {layers: =num_layers, block: "encoder.block.{layer}.layer.1"}
    decoder: {layers: =num_decoder_layers or num_layers, block: "decoder.block.{layer}.layer.2"}
  default_stack: encoder
  module: DenseReluDense
  norms: [layer_norm]
  layout: t5
  defaults:
    is_gated_act: =starts_with(feed_forward_proj, 'gated-')
    dense_act_fn: >-
      ='gelu_new' if feed_forward_proj == 'gated-gelu'
      else remove_prefix(feed_forward_proj, 'gated-')
    d_model: 512
    d_ff: 2048
    layer_norm_epsilon: 1.0e-6
    num_layers: 6
    num_decoder_layers: null
    feed_forward_proj: relu
  aliases: {d_model: hidden_size, num_layers: num_hidden_layers}
mt5:
  like: t5
  defaults: {d_ff: 1024, num_layers: 8, feed_forward_proj: gated-gelu}
umt5:
  like: t5
  defaults: {d_ff: 1024, num_layers: 8, feed_forward_proj: gated-gelu}
longt5: {like: t5}

bart:
  dim: =d_model
  ffn: {type: plain, activation: =activation_function, bias: true}
  residual: {placement: post, norm: {type: layer, eps: 1.0e-5}}
  stacks:
    encoder:
      layers: =encoder_layers
      ffn: {inner_dim: =encoder_ffn_dim}
      block: encoder.layers.{layer}
    decoder:
      layers: =decoder_layers
      ffn: {inner_dim: =decoder_ffn_dim}
      block: decoder.layers.{layer}
  default_stack: encoder
  module: ""
  norms: [final_layer_norm]
  layout: fc
  defaults: {d_model: 1024, activation_function: gelu, encoder_layers: 12, encoder_ffn_dim: 4096,
    decoder_layers: 12, decoder_ffn_dim: 4096}
  aliases: {d_model: hidden_size, encoder_layers: num_hidden_layers}
blenderbot-small:
  like: bart
  ignores: &parlai {layernorm_variant: the family fixes it, do_blenderbot_90_layernorm: likewise}
  defaults: {d_model: 512, encoder_layers: 8, encoder_ffn_dim: 2048, decoder_layers: 8,
    decoder_ffn_dim: 2048}
marian: {like: bart, classes: [MarianMT]}
mvp: {like: bart}
plbart:
  like: bart
  defaults: {d_model: 768, encoder_layers: 6, encoder_ffn_dim: 3072, decoder_layers: 6,
    decoder_ffn_dim: 3072}
mbart:
  like: bart
  residual: {placement: pre}
blenderbot:
  like: mbart
  ignores: *parlai
  defaults: {d_model: 2560, encoder_layers: 2, encoder_ffn_dim: 10240, decoder_layers: 24,
    decoder_ffn_dim: 10240}
m2m_100:
  like: mbart
  defaults: {activation_function: relu}
pegasus: {like: mbart}
whisper:
  like: mbart
  # MLX's conversions have OpenAI's own fields, and an FFN four times as wide as the model.
  recognise: [[n_audio_state, n_text_state]]
  stacks:
    encoder:
      other_names: [{block: "encoder.blocks.{layer}", norms: [mlp_ln], layout: mlx-whisper}]
    decoder:
      dim: =n_text_state or d_model
      other_names: [{block: "decoder.blocks.{layer}", norms: [mlp_ln], layout: mlx-whisper}]
  defaults:
    d_model: =n_audio_state or 384
    encoder_layers: =n_audio_layer or 4
    encoder_ffn_dim: =4 * (n_audio_state or 384)
    decoder_layers: =n_text_layer or 4
    decoder_ffn_dim: =4 * (n_text_state or 384)
    n_audio_state: null
    n_audio_layer: null
    n_text_state: null
    n_text_layer: null
