# Diffusion transformers. text.yaml explains the fields.

dense:
  diffusers: {in: net.0.proj, fused: net.0.proj, order: [up, gate], down: net.2, distinctive: true}
  ernie-image: {gate: gate_proj, up: up_proj, down: linear_fc2}
