# yaml-language-server: $schema=../blockforge.schema.json
# HuggingFaceTB/SmolLM2-135M-Instruct. Layer N's weights are under model.layers.N.mlp.
name: smollm2-135m
num_layers: 30
hidden_size: &dim 576
ffn:
  type: gated
  dim: *dim
  inner_dim: 1536
  activation: silu
  bias: false
