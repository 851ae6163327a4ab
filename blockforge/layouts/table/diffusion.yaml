# Diffusion transformers. text.yaml explains the fields.

dense:
  diffusers: {in: net.0.proj, fused: net.0.proj, order: [up, gate], down: net.2, distinctive: true}
  ernie-image: {gate: gate_proj, up: up_proj, down: linear_fc2}
  flux2: {fused: linear_in, down: linear_out, distinctive: true}
  # An nn.Sequential, as in the single files of FLUX, Chroma and Wan.
  sequential: {in: "0", fused: "0", down: "2", found_under: (mlp|mlp_t5|ffn?)$}
  # The MLX ports of LTX-2. Unlike our own layout, it has no `ffn` below a residual block's prefix.
  proj-in-out: {in: proj_in, down: proj_out}
  # mflux saves FLUX.1 and Qwen-Image under these two.
  linear-1-2: {in: linear1, down: linear2}
  mlp-in-out: {in: mlp_in, down: mlp_out}
  # Most layers with these names embed a timestep, and are no part of a stack.
  embedder: {in: linear_1, down: linear_2, found_under: ^text_embedder|guidance_layer}
  flux-embedder: {in: in_layer, down: out_layer, found_under: guidance_layer}
