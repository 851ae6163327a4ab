# yaml-language-server: $schema=../../blockforge.schema.json
# proj_out(gelu(proj_in(x))), as in BERT.
type: plain
dim: 256
mult: 4
activation: gelu
dropout: 0.1
