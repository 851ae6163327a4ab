# Vision and speech models. text.yaml explains the fields.

dense:
  timm: {gate: fc1_g, up: fc1_x, down: fc2, inner_norm: norm}
  # Its projections have Meta's names in another order, so only the norm shows which it is.
  eva-02: {in: fc1, out: fc2, gate: w1, up: w2, down: w3, inner_norm: ffn_ln, on_request: true}
  # BERT's names, in a layer with other norms.
  vit:
    in: intermediate.dense
    down: output.dense
    siblings: [layernorm_before, layernorm_after, lambda_1, lambda_2]
    on_request: true
  dinov2: {fused: weights_in, down: weights_out, distinctive: true}
  dinov2-meta: {fused: w12, down: w3, distinctive: true}
  moonvit: {in: fc0, down: fc1}
  gemma4-vision: {gate: gate_proj.linear, up: up_proj.linear, down: down_proj.linear}
  wav2vec2: {in: intermediate_dense, down: output_dense}
  mlx-whisper: {in: mlp1, down: mlp2, siblings: [mlp_ln]}
  gemma3n-audio: {in: ffw_layer_1, down: ffw_layer_2, siblings: [pre_layer_norm, post_layer_norm]}
  gemma4-audio:
    {in: ffw_layer_1.linear, down: ffw_layer_2.linear, siblings: [pre_layer_norm, post_layer_norm]}
