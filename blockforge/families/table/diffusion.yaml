# Diffusion transformers, by the `_class_name` in their config.

ErnieImageTransformer2DModel:
  layers: =num_layers
  dim: =hidden_size
  ffn: {type: gated, inner_dim: =ffn_hidden_size, activation: gelu, bias: false}
  no_residual: &modulated the timestep shifts, scales and gates it
  block: layers.{layer}
  module: mlp
  layout: ernie-image
  defaults: {num_layers: 24, hidden_size: 3072, ffn_hidden_size: 8192}
LTXVideoTransformer3DModel:
  layers: =num_layers
  dim: =num_attention_heads * attention_head_dim
  ffn: {type: plain, inner_dim: =4 * num_attention_heads * attention_head_dim, bias: true}
  no_residual: *modulated
  block: transformer_blocks.{layer}
  module: ff
  layout: diffusers
  when:
    =activation_fn == 'gelu': {ffn: {activation: gelu}}
    =activation_fn == 'gelu-approximate': {ffn: {activation: gelu_tanh}}
    =activation_fn == 'geglu-approximate': {ffn: {activation: quick_gelu}}  # plain, despite its name
    =activation_fn == 'linear-silu': {ffn: {activation: silu}}
    =activation_fn == 'geglu': {ffn: {type: gated, activation: gelu}}
    =activation_fn == 'swiglu': {ffn: {type: gated, activation: silu}}
    ? =activation_fn not in
      ['gelu', 'gelu-approximate', 'geglu-approximate', 'linear-silu', 'geglu', 'swiglu']
    : {refuse: diffusers has no such activation}
  defaults: {num_layers: 28, num_attention_heads: 32, attention_head_dim: 64,
    activation_fn: gelu-approximate}
LTX2VideoTransformer3DModel:
  like: LTXVideoTransformer3DModel
  stacks:
    video: {ffn: {bias: =ff_bias}}
    audio:
      dim: =audio_num_attention_heads * audio_attention_head_dim
      ffn:
        inner_dim: =4 * audio_num_attention_heads * audio_attention_head_dim
        bias: =audio_ff_bias
      module: audio_ff
  default_stack: video
  defaults: {num_layers: 48, attention_head_dim: 128, audio_num_attention_heads: 32,
    audio_attention_head_dim: 64, ff_bias: true, audio_ff_bias: true}

# Lightricks' own configs of LTX-2 and LTX-Video.
AVTransformer3DModel:
  like: LTX2VideoTransformer3DModel
  recognise: [[standardization_norm, audio_num_attention_heads]]
  when:
    =share_ff: {refuse: the streams share one FFN}
  defaults: {share_ff: false}
Transformer3DModel:
  like: LTXVideoTransformer3DModel
  recognise: [[standardization_norm, attention_head_dim]]
  when:
    =standardization_norm is None: {refuse: "other projects use this class name too"}
  # diffusers' defaults are not those of this class, so the config has to state these.
  defaults: {num_layers: null, num_attention_heads: null, attention_head_dim: null,
    activation_fn: null, standardization_norm: null}
