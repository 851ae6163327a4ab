# yaml-language-server: $schema=../../blockforge.schema.json
# x + gate * ffn(norm(x) * (1 + scale) + shift): the second half of an ERNIE-Image layer.
# diffusers gives this model (tokens, batch, dim), so its modulation is (1, batch, dim).
type: residual
dim: 4096
norm:
  type: rms
  eps: 1.0e-6
modulation: [shift, scale, gate]
ffn:
  preset: ernie-image
