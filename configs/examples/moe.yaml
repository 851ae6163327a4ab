# yaml-language-server: $schema=../../blockforge.schema.json
# Routing in the manner of DeepSeek-V3: 4 of 16 experts, from the best 2 of 4 groups.
type: moe
dim: 256
num_experts: 16
top_k: 4
expert:
  type: gated
  inner_dim: 128
  activation: silu
shared:
  type: gated
  inner_dim: 128
  activation: silu
score: sigmoid
renormalize: true
scale: 2.5
selection_bias: true
groups: {count: 4, top_k: 2, by: top2}
