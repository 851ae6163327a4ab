# yaml-language-server: $schema=../blockforge.schema.json
# LTX-2, with a video and an audio stream in each layer. Pick one with --key video_ffn or audio_ffn.
# The timestep modulates their norms, so the specs are the bare FFNs.
name: ltx-2
num_layers: 48
video_ffn:
  type: plain
  dim: 4096
  mult: 4
  activation: gelu_tanh
  bias: true # false in LTX-2.5
audio_ffn:
  type: plain
  dim: 2048
  mult: 4
  activation: gelu_tanh
  bias: true
