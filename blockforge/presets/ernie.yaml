# ERNIE-Image, ERNIE 4.5, and the Chinese ERNIE 3.0 encoders: three unrelated designs.

ernie-image:
  layers: 36
  source: https://github.com/Haoming02/sd-webui-forge-classic/blob/373859c3e5943704052691ba2d2e72b14166833f/backend/huggingface/baidu/ERNIE-Image/transformer/config.json
  spec: {type: gated, dim: 4096, inner_dim: 12288, activation: gelu, bias: false}
ernie-4.5-0.3b:
  layers: 18
  source: https://github.com/WCIS-Team/ERNIE-4.5-0.3B-PT4icraft430tai/blob/d452428294212ef1b1f34dc87d0d5a31ed87905e/export/ernie_fp16_cuda/config.json
  spec: {type: gated, dim: 1024, inner_dim: 3072, activation: silu, bias: false}
ernie-3.0-xbase:
  layers: 20
  source: &paddlenlp https://github.com/PaddlePaddle/PaddleNLP/blob/072eb18d758c2d78cef2423c7d68deb2eec2a1d3/paddlenlp/transformers/ernie/configuration.py
  spec: {type: plain, dim: 1024, inner_dim: 4096, activation: gelu, bias: true}
ernie-3.0-base:
  layers: 12
  source: *paddlenlp
  spec: {type: plain, dim: 768, inner_dim: 3072, activation: gelu, bias: true}
ernie-3.0-medium:
  layers: 6
  source: *paddlenlp
  spec: {type: plain, dim: 768, inner_dim: 3072, activation: gelu, bias: true}
ernie-3.0-mini:
  layers: 6
  source: *paddlenlp
  spec: {type: plain, dim: 384, inner_dim: 1536, activation: gelu, bias: true}
ernie-3.0-micro:
  layers: 4
  source: *paddlenlp
  spec: {type: plain, dim: 384, inner_dim: 1536, activation: gelu, bias: true}
ernie-3.0-nano:
  layers: 4
  source: *paddlenlp
  spec: {type: plain, dim: 312, inner_dim: 1248, activation: gelu, bias: true}
# Layer 0 is dense instead: gated, 12288 wide.
ernie-4.5-21b-a3b:
  layers: 28
  source: https://github.com/PaddlePaddle/ERNIE/blob/bb18727ba01a1666b474e922c860ce1467b242c9/examples/pre-training/model_configs/ERNIE-4p5-21B-A3B/model_config.json
  spec:
    type: moe
    dim: 2560
    num_experts: 64
    top_k: 6
    expert: {type: gated, inner_dim: 1536, activation: silu}
    shared: {type: gated, inner_dim: 3072, activation: silu}
    score: softmax
    renormalize: true
    selection_bias: true
# Layers 0 to 2 are dense instead: gated, 28672 wide. The sizes are the training config's.
ernie-4.5-300b-a47b:
  layers: 54
  source: https://github.com/PaddlePaddle/ERNIE/blob/fc29bba39b36a61b7b2ae4801bde8a0dfcd3abb9/examples/pre-training/model_configs/ERNIE-4p5-300B-A47B/model_config.json
  spec:
    type: moe
    dim: 8192
    num_experts: 64
    top_k: 8
    expert: {type: gated, inner_dim: 3584, activation: silu}
    score: softmax
    renormalize: true
    selection_bias: true
