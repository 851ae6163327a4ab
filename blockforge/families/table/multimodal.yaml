# Models whose language model is described by a `text_config`. `wraps` is its family, unless that
# names its own `model_type`. `may_be_flat`: older configs have its fields at the top.

gemma3: {wraps: gemma3_text}
gemma3n: {wraps: gemma3n_text}
gemma4: {wraps: gemma4_text}
gemma4_unified: {wraps: gemma4_unified_text}
kimi_k25:
  wraps: deepseek_v3
  # The released checkpoint says `layers`, and transformers saves `blocks`.
  changes: {block: ["layers.{layer}", "blocks.{layer}"]}
llama4: {wraps: llama4_text}
llava: {wraps: llama}
minimax_m3_vl: {wraps: minimax_m3_vl_text, classes: [MiniMaxM3Sparse]}
mistral3: {wraps: mistral}
muse_glimmer: {wraps: muse_glimmer_text}
paligemma: {wraps: gemma}
pixtral: {wraps: mistral}  # as mlx-lm uses the name; in transformers it is the vision tower
qwen2_vl: {wraps: qwen2_vl_text, may_be_flat: true}
qwen2_5_vl: {wraps: qwen2_5_vl_text, may_be_flat: true}
qwen3_vl: {wraps: qwen3_vl_text}
qwen3_vl_moe: {wraps: qwen3_vl_moe_text}
qwen3_5: {wraps: qwen3_5_text}
qwen3_5_moe: {wraps: qwen3_5_moe_text}
step3p7: {wraps: step3p5, classes: [Step3p7Flash]}
