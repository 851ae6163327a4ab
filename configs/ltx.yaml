# yaml-language-server: $schema=../blockforge.schema.json
# LTX-2, with a video and an audio stream in each layer. Pick one with --key video_ffn or audio_ffn.
# These are the bare FFNs; examples/modulated-ltx.yaml adds the norm and the timestep's modulation.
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
