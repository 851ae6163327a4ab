# yaml-language-server: $schema=../../blockforge.schema.json
# SwiGLU with LLaMA's rule for the width: 8/3 of dim, rounded up to a multiple, which gives 768.
type: gated
dim: 256
mult: 8/3
multiple_of: 256
activation: silu
