# Vision transformers, and the towers of CLIP and of multimodal models. Where transformers renames
# tensors as it loads them, the released names come first, and its own are in `other_names`.

vit:
  layers: =num_hidden_layers
  dim: =hidden_size
  ffn: {type: plain, inner_dim: =intermediate_size, activation: =hidden_act, bias: true}
  residual: {norm: {type: layer, eps: =layer_norm_eps}}
  block: encoder.layer.{layer}
  module: ""
  norms: [layernorm_after]
  layout: [vit, bert]
  other_names: [{block: "layers.{layer}", module: mlp, layout: fc}]
  roots: {vit: {}}
  stack_aliases: {vision: null}
  defaults: {num_hidden_layers: 12, hidden_size: 768, intermediate_size: 3072, hidden_act: gelu,
    layer_norm_eps: 1.0e-12}
deit:
  like: vit
  roots: {deit: {}}
beit:
  like: vit
  residual: {layer_scale: =layer_scale_init_value > 0}
  layer_scale: lambda_2
  roots: {beit: {}}
  defaults: {layer_scale_init_value: 0.1}

dinov2:
  layers: =num_hidden_layers
  dim: =hidden_size
  ffn: {type: plain, inner_dim: =int(hidden_size * mlp_ratio), activation: =hidden_act, bias: true}
  residual: {norm: {type: layer, eps: =layer_norm_eps}, layer_scale: true}
  block: encoder.layer.{layer}
  module: mlp
  norms: [norm2]
  layer_scale: layer_scale2.lambda1
  layout: fc
  # Meta's own names, which timm and mlx-vlm keep.
  other_names: [{block: "blocks.{layer}", layer_scale: ls2.gamma, layout: [fc, dinov2-meta]}]
  roots: {dinov2: {}}
  stack_aliases: {vision: null}
  when:
    =use_swiglu_ffn:
      ffn:
        type: gated
        inner_dim: =round_up(int(int(hidden_size * mlp_ratio) * 2 / 3), 8)
        activation: silu
      layout: [dinov2, llama]
  defaults: {num_hidden_layers: 12, hidden_size: 768, mlp_ratio: 4, hidden_act: gelu,
    layer_norm_eps: 1.0e-6, use_swiglu_ffn: false}
  ignores: &dino
    layerscale_value: the layer scale starts from it, and is then stored
    apply_layernorm: it is about the features that a backbone returns
dinov2_with_registers:
  like: dinov2
  roots: {dinov2_with_registers: {}}
dinov3_vit:
  layers: =num_hidden_layers
  dim: =hidden_size
  ffn:
    type: ='gated' if use_gated_mlp else 'plain'
    inner_dim: =intermediate_size
    activation: =hidden_act
    bias: =mlp_bias
  residual: {norm: {type: layer, eps: =layer_norm_eps}, layer_scale: true}
  block: layer.{layer}
  module: mlp
  norms: [norm2]
  layer_scale: layer_scale2.lambda1
  layout: llama
  roots: {dinov3_vit: {}, dinov3_vit.model: {}}
  stack_aliases: {vision: null}
  defaults: {num_hidden_layers: 12, hidden_size: 384, intermediate_size: 1536, hidden_act: gelu,
    layer_norm_eps: 1.0e-5, use_gated_mlp: false, mlp_bias: true}
  ignores: *dino

clip:
  towers:
    # In old configs, a `_dict` replaces the whole of the tower's config.
    text: &text-tower
      family: clip_text_model
      config: [text_config_dict, text_config]
      under: text_model
      changes: &in-tower {block: "encoder.layers.{layer}"}
    vision: &vision-tower
      family: clip_vision_model
      config: [vision_config_dict, vision_config]
      under: vision_model
      changes: *in-tower
clip_text_model:
  like: clip_vision_model
  stacks: {vision: null, text: {}}
  block: ["text_model.encoder.layers.{layer}", "encoder.layers.{layer}"]
  classes: [CLIP]
  defaults: {hidden_size: 512, intermediate_size: 2048}
clip_vision_model:
  layers: =num_hidden_layers
  dim: =hidden_size
  ffn: {type: plain, inner_dim: =intermediate_size, activation: =hidden_act, bias: true}
  residual: {norm: {type: layer, eps: =layer_norm_eps}}
  stacks: {vision: {}}
  block: ["vision_model.encoder.layers.{layer}", "encoder.layers.{layer}"]
  module: mlp
  norms: [layer_norm2]
  layout: fc
  classes: [CLIP, CLIPVision]
  defaults: {num_hidden_layers: 12, hidden_size: 768, intermediate_size: 3072,
    hidden_act: quick_gelu, layer_norm_eps: 1.0e-5}
siglip:
  towers:
    text: {<<: *text-tower, family: siglip_text_model, config: text_config}
    vision: &siglip {<<: *vision-tower, family: siglip_vision_model, config: vision_config}
    vision_head: *siglip
siglip_text_model:
  like: clip_text_model
  classes: [Siglip]
  defaults:
    {hidden_size: 768, intermediate_size: 3072, hidden_act: gelu_pytorch_tanh, layer_norm_eps: 1.0e-6}
siglip_vision_model:
  like: clip_vision_model
  stacks:
    vision_head:
      {layers: =1 if vision_use_head else 0, block: [head, vision_model.head], norms: [layernorm]}
  default_stack: vision
  classes: [Siglip, SiglipVision]
  defaults: {hidden_act: gelu_pytorch_tanh, layer_norm_eps: 1.0e-6, vision_use_head: true}
siglip2:
  like: siglip
  towers:
    text: {family: siglip2_text_model}
    vision: {family: siglip2_vision_model}
    vision_head: {family: siglip2_vision_model}
siglip2_text_model: {like: siglip_text_model, classes: [Siglip2]}
siglip2_vision_model: {like: siglip_vision_model, classes: [Siglip2, Siglip2Vision]}

sam:
  towers:
    vision: {family: sam_vision_model, config: vision_config, under: vision_encoder}
    decoder: {family: sam_mask_decoder, config: mask_decoder_config, under: mask_decoder}
sam_vision_model:
  layers: =num_hidden_layers
  dim: =hidden_size
  ffn:
    type: plain
    inner_dim: =int(hidden_size * mlp_ratio) if mlp_dim is None else mlp_dim
    activation: =hidden_act
    bias: true
  residual: {norm: {type: layer, eps: =layer_norm_eps}}
  stacks: {vision: {}}
  block: layers.{layer}
  module: mlp
  norms: [layer_norm2]
  layout: distilbert
  roots: {vision_encoder: {}}
  classes: [SamVision]
  ignores: {intermediate_size: "the released configs have it, but the width is mlp_dim"}
  defaults: {num_hidden_layers: 12, hidden_size: 768, mlp_ratio: 4.0, mlp_dim: null,
    hidden_act: gelu, layer_norm_eps: 1.0e-6}
sam_mask_decoder:
  like: sam_vision_model
  ffn: {inner_dim: =mlp_dim}
  residual: {placement: post}
  stacks: {vision: null, decoder: {}}
  block: transformer.layers.{layer}
  norms: [layer_norm3]
  roots: null
  defaults: {num_hidden_layers: 2, hidden_size: 256, mlp_dim: 2048, hidden_act: relu}

# transformers calls it `pixtral`, which in mlx-lm is the whole model.
pixtral_vision:
  layers: =num_hidden_layers
  dim: =hidden_size
  ffn: {type: gated, inner_dim: =intermediate_size, activation: =hidden_act, bias: false}
  residual: {norm: {type: rms, eps: 1.0e-5}}
  stacks: {vision: {}}
  block: transformer.layers.{layer}
  module: feed_forward
  norms: [ffn_norm]
  layout: [llama, meta]
  roots: {vision_model: {}}
  classes: [Pixtral]
  defaults: {num_hidden_layers: 24, hidden_size: 1024, intermediate_size: 4096, hidden_act: gelu}

qwen2_vl_vision:
  layers: =depth
  dim: =embed_dim
  ffn: {type: plain, inner_dim: =int(embed_dim * mlp_ratio), activation: =hidden_act, bias: true}
  residual: {norm: {type: layer, eps: 1.0e-6}}
  stacks: {vision: {}}
  block: blocks.{layer}
  module: mlp
  norms: [norm2]
  layout: fc
  defaults: {depth: 32, embed_dim: 1280, mlp_ratio: 4, hidden_act: quick_gelu}
  aliases: {depth: num_hidden_layers}
  ignores: {hidden_size: it is the language model's width}
qwen2_5_vl_vision:
  like: qwen3_vl_vision
  ffn: {type: gated}
  residual: {norm: {type: rms}}
  layout: llama
  defaults: {depth: 32, hidden_size: 3584, intermediate_size: 3420, hidden_act: silu}
qwen3_vl_vision:
  layers: =depth
  dim: =hidden_size
  ffn: {type: plain, inner_dim: =intermediate_size, activation: =hidden_act, bias: true}
  residual: {norm: {type: layer, eps: 1.0e-6}}
  stacks: {vision: {}}
  block: blocks.{layer}
  module: mlp
  norms: [norm2]
  layout: megatron
  defaults: {depth: 27, hidden_size: 1152, intermediate_size: 4304, hidden_act: gelu_pytorch_tanh}
  aliases: {depth: num_hidden_layers}
qwen3_vl_moe_vision: {like: qwen3_vl_vision}
qwen3_5_vision: {like: qwen3_vl_vision}
qwen3_5_moe_vision: {like: qwen3_vl_vision}

gemma4_vision:
  layers: =num_hidden_layers
  dim: =hidden_size
  ffn: {type: gated, inner_dim: =intermediate_size, activation: =hidden_activation, bias: false}
  residual: {placement: sandwich, norm: {type: rms, eps: =rms_norm_eps}}
  stacks: {vision: {}}
  block: encoder.layers.{layer}
  module: mlp
  norms: [pre_feedforward_layernorm, post_feedforward_layernorm]
  layout: gemma4-vision
  when:
    =use_clipped_linears: {refuse: each projection clips its input and its output to stored bounds}
  defaults: {num_hidden_layers: 16, hidden_size: 768, intermediate_size: 3072,
    hidden_activation: gelu_pytorch_tanh, rms_norm_eps: 1.0e-6, use_clipped_linears: false}
kimi_k25_vision:
  like: clip_vision_model
  residual: {norm: {eps: 1.0e-5}}
  block: ["encoder.blocks.{layer}", "blocks.{layer}"]
  norms: [norm1]  # the release counts from 0, and transformers from 1
  layout: moonvit
  other_names: [{block: "layers.{layer}", norms: [norm2], layout: fc}]
  defaults: {num_hidden_layers: 27, hidden_size: 1152, intermediate_size: 4304,
    hidden_act: gelu_pytorch_tanh}
  aliases: {num_hidden_layers: vt_num_hidden_layers, hidden_size: vt_hidden_size,
    intermediate_size: vt_intermediate_size}
llama4_vision_model:
  like: clip_vision_model
  ffn: {activation: gelu}
  residual: {norm: {eps: 1.0e-5}}
  block: model.layers.{layer}
  norms: [post_attention_layernorm]
  classes: [Llama4Vision]
  defaults: {num_hidden_layers: 34, intermediate_size: 5632}
minimax_m3_vl_vision:
  like: clip_vision_model
  block: ["vision_model.encoder.layers.{layer}", "layers.{layer}"]
  defaults: {num_hidden_layers: 32, hidden_size: 1280, intermediate_size: 5120, hidden_act: gelu}
muse_glimmer_vision:
  like: clip_vision_model
  residual: {norm: {eps: 1.0e-5}}
  block: layers.{layer}
  norms: [norm2]
  defaults: {num_hidden_layers: 50, hidden_size: 1536, intermediate_size: 8960, hidden_act: gelu}
step3p5_vision:
  like: clip_vision_model
  ffn: {inner_dim: =int(hidden_size * mlp_ratio)}
  residual: {layer_scale: true}
  block: ["transformer.resblocks.{layer}", "transformer.{layer}"]
  norms: [ln_2]
  layer_scale: ls_2.gamma
  layout: gpt-bigcode
  other_names:
    - {block: "layers.{layer}", norms: [layernorm_after], layer_scale: lambda_2, layout: fc}
  classes: [Step3p7Vision]
  defaults: {num_hidden_layers: 47, hidden_size: 1536, mlp_ratio: 5.833333333333333}
  aliases: {num_hidden_layers: layers, hidden_size: width}
  ignores:
    intermediate_size: transformers replaces it with the width times mlp_ratio
    layer_scale_init_value: the layer scale starts from it, and is then stored
    use_ln_pre: &outside that norm lies outside the layers
    use_ln_post: *outside
