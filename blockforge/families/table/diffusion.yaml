# Diffusion transformers, by the `_class_name` in their config.
#
# In a list of names, diffusers' comes first. The others are those of the makers' single files and
# of the MLX ports.

ErnieImageTransformer2DModel:
  layers: =num_layers
  dim: =hidden_size
  ffn: {type: gated, inner_dim: =ffn_hidden_size, activation: gelu, bias: false}
  residual: {norm: {type: rms, eps: =eps}, modulation: &by-timestep [shift, scale, gate]}
  block: layers.{layer}
  module: mlp
  norms: [adaLN_mlp_ln]
  layout: ernie-image
  stack_aliases: {image: null}
  defaults: {num_layers: 24, hidden_size: 3072, ffn_hidden_size: 8192, eps: 1.0e-6}

LTXVideoTransformer3DModel:
  layers: =num_layers
  dim: &heads-wide =num_attention_heads * attention_head_dim
  ffn: &four-times
    {type: plain, inner_dim: =4 * num_attention_heads * attention_head_dim, bias: true}
  residual:
    norm: {type: rms, eps: =norm_eps, affine: =norm_elementwise_affine}
    modulation: *by-timestep
  block: transformer_blocks.{layer}
  module: ff
  norms: [norm2]
  layout: [diffusers, proj-in-out]
  stack_aliases: {video: null, image: null}
  when: &activation-fn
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
    activation_fn: gelu-approximate, norm_eps: 1.0e-6, norm_elementwise_affine: false}
LTX2VideoTransformer3DModel:
  like: LTXVideoTransformer3DModel
  stacks:
    video: {ffn: {bias: =ff_bias}, norms: [norm3]}
    audio:
      dim: =audio_num_attention_heads * audio_attention_head_dim
      ffn:
        inner_dim: =4 * audio_num_attention_heads * audio_attention_head_dim
        bias: =audio_ff_bias
      module: audio_ff
      norms: [audio_norm3]
  default_stack: video
  defaults: {num_layers: 48, attention_head_dim: 128, audio_num_attention_heads: 32,
    audio_attention_head_dim: 64, ff_bias: true, audio_ff_bias: true}

# Lightricks' own configs of LTX-2 and LTX-Video.
AVTransformer3DModel:
  like: LTX2VideoTransformer3DModel
  recognise: [[standardization_norm, audio_num_attention_heads]]
  # The connectors prepare the text for each stream. diffusers keeps them in a model of their own.
  stacks:
    video_connector: &connector
      layers: =connector_num_layers if use_embeddings_connector else 0
      dim: =connector_num_attention_heads * connector_attention_head_dim
      ffn:
        inner_dim: =4 * connector_num_attention_heads * connector_attention_head_dim
        activation: gelu_tanh
        bias: =connector_ff_bias
      residual: {norm: {eps: 1.0e-6, affine: false}, modulation: null}
      block: video_embeddings_connector.transformer_1d_blocks.{layer}
      when: null
    audio_connector:
      <<: *connector
      layers: =audio_connector_num_layers if use_embeddings_connector else 0
      dim: =audio_connector_num_attention_heads * audio_connector_attention_head_dim
      ffn:
        inner_dim: =4 * audio_connector_num_attention_heads * audio_connector_attention_head_dim
        activation: gelu_tanh
        bias: =connector_ff_bias
      block: audio_embeddings_connector.transformer_1d_blocks.{layer}
  when:
    =share_ff: {refuse: the streams share one FFN}
    =standardization_norm != 'rms_norm': {no_residual: LTX-2's code has no such norm}
  ignores:
    <<: &unused-norm-fields
      norm_num_groups: it is for a group norm outside the layers
      num_embeds_ada_norm: it is for the embedding that gives the modulation
    av_cross_ada_norm: it is for the attention between the streams
    caption_proj_input_norm: it is for the text's projection
    text_encoder_norm_type: it is for the text encoder's output
  defaults: {share_ff: false, standardization_norm: rms_norm, use_embeddings_connector: false,
    connector_num_layers: 2, connector_num_attention_heads: 30, connector_attention_head_dim: 128,
    connector_ff_bias: true, audio_connector_num_layers: =connector_num_layers,
    audio_connector_num_attention_heads: =connector_num_attention_heads,
    audio_connector_attention_head_dim: =connector_attention_head_dim}
Transformer3DModel:
  like: LTXVideoTransformer3DModel
  recognise: [[standardization_norm, attention_head_dim]]
  when:
    =standardization_norm is None: {refuse: "other projects use this class name too"}
    =standardization_norm == 'layer_norm': {residual: {norm: {type: layer}}}
    =standardization_norm not in ['rms_norm', 'layer_norm']:
      {no_residual: LTX-Video's code has no such norm}
    =adaptive_norm == 'single_scale': {residual: {modulation: [scale, gate]}}
    =adaptive_norm == 'none': {residual: {modulation: null}}
    =adaptive_norm not in ['single_scale_shift', 'single_scale', 'none']:
      {no_residual: LTX-Video's code has no such modulation}
  ignores: *unused-norm-fields
  # diffusers' defaults are not those of this class, so the config has to state the null ones.
  defaults: {num_layers: null, num_attention_heads: null, attention_head_dim: null,
    activation_fn: null, standardization_norm: null, adaptive_norm: single_scale_shift,
    norm_eps: 1.0e-5, norm_elementwise_affine: true}

PixArtTransformer2DModel:
  layers: =num_layers
  dim: *heads-wide
  ffn: *four-times
  residual:
    norm: {type: layer, eps: =norm_eps, affine: =norm_elementwise_affine}
    modulation: *by-timestep
  block: ["transformer_blocks.{layer}", "blocks.{layer}"]
  module: [ff, mlp]
  norms: [norm2]
  layout: [diffusers, fc]
  stack_aliases: {image: null}
  when:
    <<: *activation-fn
    =norm_type != 'ada_norm_single': {no_residual: PixArt's code has no such norm}
  ignores: *unused-norm-fields
  defaults: {num_layers: 28, num_attention_heads: 16, attention_head_dim: 72,
    activation_fn: gelu-approximate, norm_type: ada_norm_single, norm_eps: 1.0e-6,
    norm_elementwise_affine: false}
# The released PixArt and DiT configs have this older name. diffusers then picks their class by
# `norm_type`, and that class's defaults apply.
Transformer2DModel:
  like: PixArtTransformer2DModel
  when:
    =norm_type != 'ada_norm_single': null
    =norm_type == 'ada_norm_zero': {norms: [norm3]}
    =norm_type in ['layer_norm', 'ada_norm']: {norms: [norm3], residual: {modulation: null}}
    =norm_type not in ['ada_norm_single', 'ada_norm_zero', 'layer_norm', 'ada_norm']:
      {no_residual: its norm is none of the four that released models have}
  defaults:
    norm_type: layer_norm
    num_layers: =28 if norm_type in ['ada_norm_single', 'ada_norm_zero'] else 1
    attention_head_dim: =72 if norm_type in ['ada_norm_single', 'ada_norm_zero'] else 88
    activation_fn: ='gelu-approximate' if norm_type in ['ada_norm_single', 'ada_norm_zero'] else 'geglu'
    norm_elementwise_affine: =norm_type not in ['ada_norm_single', 'ada_norm_zero']
    norm_eps: =1e-6 if norm_type == 'ada_norm_single' else 1e-5

# The text and the video go through one FFN and one norm, each with a modulation of its own.
CogVideoXTransformer3DModel:
  like: LTXVideoTransformer3DModel
  residual: {norm: {type: layer}}
  norms: [norm2.norm]
  layout: diffusers
  stack_aliases: {text: null}
  ignores: {timestep_activation_fn: it is for the timestep's embedding}
  defaults: {num_layers: 30, num_attention_heads: 30, norm_eps: 1.0e-5,
    norm_elementwise_affine: true}

HunyuanDiT2DModel:
  stacks:
    blocks:
      layers: =num_layers
      dim: *heads-wide
      ffn: {inner_dim: =int(num_attention_heads * attention_head_dim * mlp_ratio)}
      block: blocks.{layer}
      module: ff
      # Tencent's files exchange the names of this norm and the cross-attention's.
      other_names: [{module: mlp, norms: [norm2], layout: fc}]
      when: *activation-fn
    text_embedder:
      layers: =1
      dim: =cross_attention_dim_t5
      ffn: {inner_dim: =4 * cross_attention_dim_t5, dim_out: =cross_attention_dim, activation: silu}
      no_residual: &outside-the-layers it is a projection outside the layers
      block: ""
      module: [text_embedder, mlp_t5]
      norms: []
      layout: [embedder, sequential]
      ignores: {hidden_size: it is the layers' width}
  default_stack: blocks
  stack_aliases: {image: null}
  ffn: {type: plain, bias: true}
  residual: {norm: {type: layer, eps: 1.0e-6}}
  norms: [norm3]
  layout: diffusers
  defaults: {num_layers: 28, num_attention_heads: 16, attention_head_dim: 88, mlp_ratio: 4.0,
    activation_fn: gelu-approximate, cross_attention_dim: 1024, cross_attention_dim_t5: 2048}

WanTransformer3DModel:
  layers: =num_layers
  dim: *heads-wide
  ffn: {type: plain, inner_dim: =ffn_dim, activation: gelu_tanh, bias: true}
  residual: {norm: {type: layer, eps: =eps, affine: false}, modulation: *by-timestep}
  block: blocks.{layer}
  module: ffn
  # The FFN's norm is `norm3` in diffusers and `norm2` in Wan's files. In each, the other name is
  # the cross-attention's norm, which does have weights.
  norms: []
  layout: [diffusers, sequential]
  stacks:
    blocks: {}
    image_embedder:
      layers: =0 if image_dim is None else 1
      dim: =image_dim
      ffn:
        inner_dim: =image_dim
        dim_out: *heads-wide
        activation: gelu
      no_residual: *outside-the-layers
      block: condition_embedder.image_embedder
      module: ff
  default_stack: blocks
  stack_aliases: {video: null, image: null}
  defaults: {num_layers: 40, num_attention_heads: 40, attention_head_dim: 128, ffn_dim: 13824,
    eps: 1.0e-6, image_dim: null}
# Wan's own config.
WanModel:
  layers: =num_layers
  dim: =dim
  ffn: {type: plain, inner_dim: =ffn_dim, activation: gelu_tanh, bias: true}
  residual: {norm: {type: layer, eps: =eps, affine: false}, modulation: *by-timestep}
  block: blocks.{layer}
  module: ffn
  norms: []
  layout: sequential
  stack_aliases: {video: null, image: null}
  defaults: {num_layers: 32, dim: 2048, ffn_dim: 8192, eps: 1.0e-6}

# Models with an FFN for the image and one for the text in each layer.
QwenImageTransformer2DModel:
  layers: =num_layers
  dim: *heads-wide
  ffn: {<<: *four-times, activation: gelu_tanh}
  residual: {norm: {type: layer, eps: 1.0e-6, affine: false}, modulation: *by-timestep}
  block: transformer_blocks.{layer}
  layout: [diffusers, mlp-in-out]
  stacks:
    image: {module: [img_mlp, img_ff], norms: [img_norm2]}
    text: {module: [txt_mlp, txt_ff], norms: [txt_norm2]}
  defaults: {num_layers: 60, num_attention_heads: 24, attention_head_dim: 128}
SD3Transformer2DModel:
  like: QwenImageTransformer2DModel
  layout: [diffusers, fc]
  block: ["transformer_blocks.{layer}", "joint_blocks.{layer}"]
  stacks:
    image: {module: [ff, x_block.mlp], norms: [norm2]}
    text:
      layers: =num_layers - 1  # nothing reads the text after the last layer's attention
      module: [ff_context, context_block.mlp]
      norms: [norm2_context]
  defaults: {num_layers: 18, num_attention_heads: 18, attention_head_dim: 64}
FluxTransformer2DModel:
  like: QwenImageTransformer2DModel
  block: ["transformer_blocks.{layer}", "double_blocks.{layer}"]
  layout: [diffusers, sequential, linear-1-2]
  stacks:
    image: {module: [ff, img_mlp], norms: [norm2]}
    text: {module: [ff_context, txt_mlp], norms: [norm2_context]}
    single:
      layers: =num_single_layers
      refuse: it shares a projection with attention
      block: ["single_transformer_blocks.{layer}", "single_blocks.{layer}"]
      module: ""
      norms: []
  defaults: {num_layers: 19, num_single_layers: 38}
Flux2Transformer2DModel:
  like: FluxTransformer2DModel
  ffn:
    type: gated
    inner_dim: &by-mlp-ratio =int(num_attention_heads * attention_head_dim * mlp_ratio)
    activation: silu
    bias: false
  residual: {norm: {eps: =eps}}
  layout: [flux2, sequential]
  defaults: {num_layers: 8, num_single_layers: 48, num_attention_heads: 48, mlp_ratio: 3.0,
    eps: 1.0e-6}
ChromaTransformer2DModel:
  like: FluxTransformer2DModel
  stacks:
    approximator:  # it computes the other layers' modulation
      layers: =approximator_layers
      dim: =approximator_hidden_dim
      ffn: {inner_dim: =approximator_hidden_dim, activation: silu}
      no_residual: in diffusers, its norm's eps changes with the dtype
      block: distilled_guidance_layer.layers.{layer}
      module: ""
      norms: []
      layout: [embedder, flux-embedder]
  defaults: {approximator_layers: 5, approximator_hidden_dim: 5120}
HunyuanVideoTransformer3DModel:
  like: FluxTransformer2DModel
  ffn: {inner_dim: *by-mlp-ratio}
  layout: [diffusers, fc]
  stacks:
    token_refiner:
      layers: =num_refiner_layers
      ffn: {<<: *four-times, activation: silu}  # whatever `mlp_ratio` is
      residual: {norm: {affine: true}, modulation: [gate]}
      block:
        - context_embedder.token_refiner.refiner_blocks.{layer}
        - txt_in.individual_token_refiner.blocks.{layer}
      module: [ff, mlp]
      norms: [norm2]
  stack_aliases: {video: image, refiner: token_refiner}
  defaults: {num_layers: 20, num_single_layers: 40, num_refiner_layers: 2, mlp_ratio: 4.0}

# The image's layers also take the text's tokens, after each kind has been through its refiner.
ZImageTransformer2DModel:
  dim: =dim
  ffn: {type: gated, inner_dim: =int(dim / 3 * 8), activation: silu, bias: false,
    overflows_float16: true}  # its hidden values reach 3e5, and its result 1e6
  residual: {placement: sandwich, norm: {type: rms, eps: =norm_eps}, modulation: [scale, gate]}
  module: feed_forward
  norms: [ffn_norm1, ffn_norm2]
  layout: meta
  stacks:
    image:
      layers: =n_layers
      block: layers.{layer}
    text:
      layers: =n_refiner_layers
      residual: {modulation: null}
      block: context_refiner.{layer}
    noise_refiner:
      layers: =n_refiner_layers
      block: noise_refiner.{layer}
    siglip_refiner:
      layers: =0 if siglip_feat_dim is None else n_refiner_layers
      residual: {modulation: null}
      block: siglip_refiner.{layer}
    t_embedder:
      layers: =1
      dim: =256
      ffn: {type: plain, inner_dim: 1024, dim_out: =dim if dim < 256 else 256, bias: true,
        overflows_float16: false}
      no_residual: *outside-the-layers
      block: t_embedder
      module: [mlp, ""]
      norms: []
      layout: [sequential, linear-1-2]
      ignores: {cap_feat_dim: it is the text's width}
  stack_aliases: {layers: image, context_refiner: text}
  defaults: {dim: 3840, n_layers: 30, n_refiner_layers: 2, norm_eps: 1.0e-5, siglip_feat_dim: null}
