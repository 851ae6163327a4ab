# yaml-language-server: $schema=../../blockforge.schema.json
# x + ffn(norm(x)): the second half of a LLaMA layer.
type: residual
dim: 256
placement: pre
norm:
  type: rms
  eps: 1.0e-5
ffn:
  type: gated
  inner_dim: 768
  activation: silu
