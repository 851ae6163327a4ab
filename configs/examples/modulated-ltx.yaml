# yaml-language-server: $schema=../../blockforge.schema.json
# x + gate * ffn(norm(x) * (1 + scale) + shift): the end of an LTX-2 layer's video stream.
# Call it as block(x, shift=shift, scale=scale, gate=gate).
type: residual
dim: 4096
norm:
  type: rms
  eps: 1.0e-6
  affine: false
modulation: [shift, scale, gate]
ffn:
  preset: ltx-2-video
