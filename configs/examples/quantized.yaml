# yaml-language-server: $schema=../../blockforge.schema.json
# 4-bit weights, with 8 bits for the down projection.
type: gated
dim: 256
inner_dim: 768
activation: silu
dtype: bfloat16
quantization:
  bits: 4
  group_size: 64
  overrides:
    down_proj: {bits: 8, group_size: 32}
