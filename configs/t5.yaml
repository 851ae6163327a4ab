# yaml-language-server: $schema=../blockforge.schema.json
# T5 v1.1 small, and so also Flan-T5 small. Pick a stack with --key encoder.ffn or decoder.ffn.
name: t5-v1.1-small
hidden_size: 512
encoder:
  num_layers: 8
  # Gated, 1024 wide, with gelu_tanh. In float16 the preset keeps its output from overflowing.
  ffn: &ffn
    preset: t5-v1.1-small
decoder:
  num_layers: 8
  ffn: *ffn
