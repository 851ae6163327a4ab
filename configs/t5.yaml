# yaml-language-server: $schema=../blockforge.schema.json
# T5 v1.1 small, and so also Flan-T5 small. Pick a stack with --key encoder.ffn or decoder.ffn.
name: t5-v1.1-small
hidden_size: &dim 512
encoder:
  num_layers: 8
  ffn: &ffn
    type: gated
    dim: *dim
    inner_dim: 1024
    activation: gelu_tanh # what T5's config calls gated-gelu
    bias: false
decoder:
  num_layers: 8
  ffn: *ffn
