# Speech encoders. Whisper is in seq2seq.yaml.

wav2vec2:
  layers: =num_hidden_layers
  dim: =hidden_size
  ffn: {type: plain, inner_dim: =intermediate_size, activation: =hidden_act, bias: true}
  residual: {placement: post, norm: {type: layer, eps: =layer_norm_eps}}
  block: encoder.layers.{layer}
  module: feed_forward
  norms: [final_layer_norm]
  layout: wav2vec2
  roots: {wav2vec2: {}}
  stack_aliases: {audio: null}
  when:
    =do_stable_layer_norm: {residual: {placement: pre}}
  defaults: {num_hidden_layers: 12, hidden_size: 768, intermediate_size: 3072, hidden_act: gelu,
    layer_norm_eps: 1.0e-5, do_stable_layer_norm: false}
  ignores:
    feat_extract_activation: &convolutions it belongs to the convolutions before the layers
    feat_extract_norm: *convolutions
    feat_proj_layer_norm: *convolutions
    adapter_attn_dim: the adapter follows the block
hubert:
  like: wav2vec2
  roots: {hubert: {}}
wavlm:
  like: wav2vec2
  roots: {wavlm: {}}

# A Conformer's layer starts with one FFN and ends with another.
gemma3n_audio:
  layers: =conf_num_hidden_layers
  dim: =hidden_size
  ffn: {type: plain, inner_dim: =4 * hidden_size, activation: silu, bias: false}
  residual: {placement: sandwich, norm: {type: rms, eps: 1.0e-6}, scale: =conf_residual_weight}
  stacks:
    audio:
      module: ffw_layer_start
      norms: [ffw_layer_start.pre_layer_norm, ffw_layer_start.post_layer_norm]
    audio_end:
      module: ffw_layer_end
      norms: [ffw_layer_end.pre_layer_norm, ffw_layer_end.post_layer_norm]
  block: conformer.{layer}
  layout: gemma3n-audio
  classes: [Gemma3nAudioEncoder]
  when: &unclipped
    # No activation comes near the released bound.
    =gradient_clipping < 1.0e10: {no_residual: it clips its input and its branch}
  defaults: {conf_num_hidden_layers: 12, hidden_size: 1536, conf_residual_weight: 0.5,
    gradient_clipping: 1.0e+10}
  ignores:
    rms_norm_eps: &fixed the FFN's norms have an eps of their own
    sscp_conv_group_norm_eps: *convolutions
gemma4_audio:
  layers: =num_hidden_layers
  dim: =hidden_size
  ffn: {type: plain, inner_dim: =4 * hidden_size, activation: =hidden_act, bias: false}
  residual: {placement: sandwich, norm: {type: rms, eps: 1.0e-6}, scale: =residual_weight}
  stacks:
    audio:
      module: feed_forward1
      norms: [feed_forward1.pre_layer_norm, feed_forward1.post_layer_norm]
    audio_end:
      module: feed_forward2
      norms: [feed_forward2.pre_layer_norm, feed_forward2.post_layer_norm]
  block: layers.{layer}
  layout: gemma4-audio
  when:
    <<: *unclipped
    =use_clipped_linears: {refuse: each projection clips its input and its output to stored bounds}
  defaults: {num_hidden_layers: 12, hidden_size: 1024, hidden_act: silu, residual_weight: 0.5,
    gradient_clipping: 1.0e+10, use_clipped_linears: true}
  ignores: {rms_norm_eps: *fixed}
