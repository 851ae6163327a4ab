# Models whose language model is described by a `text_config`. `wraps` is its family, unless that
# names its own `model_type`. `may_be_flat`: older configs have its fields at the top.

gemma3:
  wraps: gemma3_text
  towers:
    vision: &siglip
      {family: siglip_vision_model, any_family: true, config: vision_config, under: vision_tower}
gemma3n:
  wraps: gemma3n_text
  towers:
    vision: {refuse: "it is a MobileNet, whose blocks are convolutions"}
    audio: &conformer {family: gemma3n_audio, config: audio_config, under: audio_tower}
    audio_end: *conformer
gemma4:
  wraps: gemma4_text
  towers:
    vision: {family: gemma4_vision, config: vision_config, under: vision_tower}
    audio: &clipped_conformer {family: gemma4_audio, config: audio_config, under: audio_tower}
    audio_end: *clipped_conformer
gemma4_unified:
  wraps: gemma4_unified_text
  towers:
    vision: &no_layers {refuse: "it has no layers, as its input goes straight to the language model"}
    audio: *no_layers
kimi_k25:
  wraps: deepseek_v3
  # The released checkpoint says `layers`, and transformers saves `blocks`.
  changes: {block: ["layers.{layer}", "blocks.{layer}"]}
  towers:
    vision: {family: kimi_k25_vision, config: vision_config, under: vision_tower}
kimi_k3: {wraps: kimi_linear}
llama4:
  wraps: llama4_text
  towers:
    vision: {family: llama4_vision_model, config: vision_config, under: vision_model}
llava:
  wraps: llama
  towers:
    vision:
      <<: *siglip
      family: clip_vision_model
      under: &pixtrals [vision_tower, vision_encoder]  # the second in Mistral's own files
minimax_m3_vl:
  wraps: minimax_m3_vl_text
  classes: [MiniMaxM3Sparse]
  towers:
    vision: {family: minimax_m3_vl_vision, config: vision_config, under: vision_tower}
mistral3:
  wraps: mistral
  towers:
    vision: {<<: *siglip, family: pixtral_vision, under: *pixtrals}
muse_glimmer:
  wraps: muse_glimmer_text
  towers:
    vision: {family: muse_glimmer_vision, config: vision_config, under: vision_tower}
paligemma:
  wraps: gemma
  towers: {vision: *siglip}
pixtral:  # as mlx-lm and mlx-vlm use the name; in transformers it is the vision tower
  wraps: mistral
  without_text_config: pixtral_vision
  towers:
    vision:
      family: pixtral_vision
      config: vision_config
      under: *pixtrals
      changes: {defaults: {hidden_act: silu}}
qwen2_vl:
  wraps: qwen2_vl_text
  may_be_flat: true
  towers:
    vision: &qwen {family: qwen2_vl_vision, config: vision_config, under: [visual, vision_tower]}
qwen2_5_vl:
  wraps: qwen2_5_vl_text
  may_be_flat: true
  towers:
    vision: {<<: *qwen, family: qwen2_5_vl_vision}
qwen3_vl:
  wraps: qwen3_vl_text
  towers:
    vision: {<<: *qwen, family: qwen3_vl_vision}
qwen3_vl_moe:
  wraps: qwen3_vl_moe_text
  towers:
    vision: {<<: *qwen, family: qwen3_vl_moe_vision}
qwen3_5:
  wraps: qwen3_5_text
  towers:
    vision: {<<: *qwen, family: qwen3_5_vision}
qwen3_5_moe:
  wraps: qwen3_5_moe_text
  towers:
    vision: {<<: *qwen, family: qwen3_5_moe_vision}
step3p7:
  wraps: step3p5
  without_text_config: step3p7_text
  classes: [Step3p7Flash]
  towers:
    vision: {family: step3p5_vision, config: vision_config, under: vision_model}
