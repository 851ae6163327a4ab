# yaml-language-server: $schema=../blockforge.schema.json
# The bare FFN of ERNIE-Image; examples/modulated-ernie.yaml adds the norm and the modulation.
# For the ERNIE 4.5 and 3.0 language models, see `blockforge presets ernie`.
name: ernie-image
num_layers: 36
hidden_size: &dim 4096
ffn:
  type: gated
  dim: *dim
  inner_dim: 12288
  activation: gelu # the exact one, with erf
  bias: false
