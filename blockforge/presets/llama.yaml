# LLaMA 1 to 4 and Code Llama. Instruct, chat and Python variants have the sizes of their base model.

llama-7b:
  layers: 32
  source: &easylm https://github.com/young-geng/EasyLM/blob/fe5b2c354e25d697fce7cd225e23bbbe72570da3/EasyLM/models/llama/llama_model.py
  spec: {type: gated, dim: 4096, inner_dim: 11008, activation: silu, bias: false}
llama-13b:
  layers: 40
  source: *easylm
  spec: {type: gated, dim: 5120, inner_dim: 13824, activation: silu, bias: false}
llama-33b:
  layers: 60
  source: *easylm
  spec: {type: gated, dim: 6656, inner_dim: 17920, activation: silu, bias: false}
llama-65b:
  layers: 80
  source: *easylm
  spec: {type: gated, dim: 8192, inner_dim: 22016, activation: silu, bias: false}
llama-2-7b:
  layers: 32
  source: &litgpt https://github.com/Lightning-AI/litgpt/blob/26857050fe3ff627cd714fe92f5838f51a3d5efa/litgpt/config.py
  spec: {type: gated, dim: 4096, inner_dim: 11008, activation: silu, bias: false}
llama-2-13b:
  layers: 40
  source: *litgpt
  spec: {type: gated, dim: 5120, inner_dim: 13824, activation: silu, bias: false}
llama-2-70b:
  layers: 80
  source: *litgpt
  spec: {type: gated, dim: 8192, inner_dim: 28672, activation: silu, bias: false}
codellama-7b:
  layers: 32
  source: *litgpt
  spec: {type: gated, dim: 4096, inner_dim: 11008, activation: silu, bias: false}
codellama-13b:
  layers: 40
  source: *litgpt
  spec: {type: gated, dim: 5120, inner_dim: 13824, activation: silu, bias: false}
codellama-34b:
  layers: 48
  source: *litgpt
  spec: {type: gated, dim: 8192, inner_dim: 22016, activation: silu, bias: false}
codellama-70b:
  layers: 80
  source: *litgpt
  spec: {type: gated, dim: 8192, inner_dim: 28672, activation: silu, bias: false}
llama-3-8b:
  layers: 32
  source: *litgpt
  spec: {type: gated, dim: 4096, inner_dim: 14336, activation: silu, bias: false}
llama-3-70b:
  layers: 80
  source: *litgpt
  spec: {type: gated, dim: 8192, inner_dim: 28672, activation: silu, bias: false}
llama-3.1-8b:
  layers: 32
  source: *litgpt
  spec: {type: gated, dim: 4096, inner_dim: 14336, activation: silu, bias: false}
llama-3.1-70b:
  layers: 80
  source: *litgpt
  spec: {type: gated, dim: 8192, inner_dim: 28672, activation: silu, bias: false}
llama-3.1-405b:
  layers: 126
  source: *litgpt
  spec: {type: gated, dim: 16384, inner_dim: 53248, activation: silu, bias: false}
llama-3.2-1b:
  layers: 16
  source: *litgpt
  spec: {type: gated, dim: 2048, inner_dim: 8192, activation: silu, bias: false}
llama-3.2-3b:
  layers: 28
  source: *litgpt
  spec: {type: gated, dim: 3072, inner_dim: 8192, activation: silu, bias: false}
llama-3.3-70b:
  layers: 80
  source: *litgpt
  spec: {type: gated, dim: 8192, inner_dim: 28672, activation: silu, bias: false}
llama-4-scout:
  layers: 48
  source: https://github.com/sgl-project/ome/blob/17b77edad23bae262e0c9adb7f12039397a5d33d/pkg/hfutil/modelconfig/testdata/llama4_scout_17b_16e.json
  spec:
    type: moe
    dim: 5120
    num_experts: 16
    top_k: 1
    expert: {type: gated, inner_dim: 8192, activation: silu}
    shared: {type: gated, inner_dim: 8192, activation: silu}
    score: sigmoid
    renormalize: false
    weight_on: input
# Even layers are dense instead: gated, 16384 wide.
llama-4-maverick:
  layers: 48
  source: https://github.com/sgl-project/ome/blob/17b77edad23bae262e0c9adb7f12039397a5d33d/pkg/hfutil/modelconfig/testdata/llama4.json
  spec:
    type: moe
    dim: 5120
    num_experts: 128
    top_k: 1
    expert: {type: gated, inner_dim: 8192, activation: silu}
    shared: {type: gated, inner_dim: 8192, activation: silu}
    score: sigmoid
    renormalize: false
    weight_on: input
