# yaml-language-server: $schema=../blockforge.schema.json
# Llama 3.1 8B. blockforge reads `ffn`; the other keys are for the model around it.
name: llama-3.1-8b
num_layers: 32
hidden_size: &dim 4096
ffn:
  type: gated
  dim: *dim
  inner_dim: 14336
  activation: silu
  bias: false
