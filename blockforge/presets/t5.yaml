# T5, T5 v1.1, Flan-T5, mT5 and umT5. `layers` counts the encoder; the decoder has the same FFN.
# They were trained in bfloat16, and their FFNs' outputs pass float16's largest value.

t5-small:
  layers: 6
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/t5_1_0/small.gin
  spec: {type: plain, dim: 512, inner_dim: 2048, activation: relu, bias: false,
    overflows_float16: true}
t5-base:
  layers: 12
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/t5_1_0/base.gin
  spec: {type: plain, dim: 768, inner_dim: 3072, activation: relu, bias: false,
    overflows_float16: true}
t5-large:
  layers: 24
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/t5_1_0/large.gin
  spec: {type: plain, dim: 1024, inner_dim: 4096, activation: relu, bias: false,
    overflows_float16: true}
t5-3b:
  layers: 24
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/t5_1_0/3B.gin
  spec: {type: plain, dim: 1024, inner_dim: 16384, activation: relu, bias: false,
    overflows_float16: true}
t5-11b:
  layers: 24
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/t5_1_0/11B.gin
  spec: {type: plain, dim: 1024, inner_dim: 65536, activation: relu, bias: false,
    overflows_float16: true}
t5-v1.1-small:
  layers: 8
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/t5_1_1/small.gin
  spec: {type: gated, dim: 512, inner_dim: 1024, activation: gelu_tanh, bias: false,
    overflows_float16: true}
t5-v1.1-base:
  layers: 12
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/t5_1_1/base.gin
  spec: {type: gated, dim: 768, inner_dim: 2048, activation: gelu_tanh, bias: false,
    overflows_float16: true}
t5-v1.1-large:
  layers: 24
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/t5_1_1/large.gin
  spec: {type: gated, dim: 1024, inner_dim: 2816, activation: gelu_tanh, bias: false,
    overflows_float16: true}
t5-v1.1-xl:
  layers: 24
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/t5_1_1/xl.gin
  spec: {type: gated, dim: 2048, inner_dim: 5120, activation: gelu_tanh, bias: false,
    overflows_float16: true}
t5-v1.1-xxl:
  layers: 24
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/t5_1_1/xxl.gin
  spec: {type: gated, dim: 4096, inner_dim: 10240, activation: gelu_tanh, bias: false,
    overflows_float16: true}
flan-t5-small:
  layers: 8
  source: &t5x-models https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/docs/models.md
  spec: {type: gated, dim: 512, inner_dim: 1024, activation: gelu_tanh, bias: false,
    overflows_float16: true}
flan-t5-base:
  layers: 12
  source: *t5x-models
  spec: {type: gated, dim: 768, inner_dim: 2048, activation: gelu_tanh, bias: false,
    overflows_float16: true}
flan-t5-large:
  layers: 24
  source: *t5x-models
  spec: {type: gated, dim: 1024, inner_dim: 2816, activation: gelu_tanh, bias: false,
    overflows_float16: true}
flan-t5-xl:
  layers: 24
  source: *t5x-models
  spec: {type: gated, dim: 2048, inner_dim: 5120, activation: gelu_tanh, bias: false,
    overflows_float16: true}
flan-t5-xxl:
  layers: 24
  source: *t5x-models
  spec: {type: gated, dim: 4096, inner_dim: 10240, activation: gelu_tanh, bias: false,
    overflows_float16: true}
mt5-small:
  layers: 8
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/mt5/small.gin
  spec: {type: gated, dim: 512, inner_dim: 1024, activation: gelu_tanh, bias: false,
    overflows_float16: true}
mt5-base:
  layers: 12
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/mt5/base.gin
  spec: {type: gated, dim: 768, inner_dim: 2048, activation: gelu_tanh, bias: false,
    overflows_float16: true}
mt5-large:
  layers: 24
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/mt5/large.gin
  spec: {type: gated, dim: 1024, inner_dim: 2816, activation: gelu_tanh, bias: false,
    overflows_float16: true}
mt5-xl:
  layers: 24
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/mt5/xl.gin
  spec: {type: gated, dim: 2048, inner_dim: 5120, activation: gelu_tanh, bias: false,
    overflows_float16: true}
mt5-xxl:
  layers: 24
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/t5/mt5/xxl.gin
  spec: {type: gated, dim: 4096, inner_dim: 10240, activation: gelu_tanh, bias: false,
    overflows_float16: true}
umt5-small:
  layers: 8
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/scalable_t5/umt5/pretrain_small.gin
  spec: {type: gated, dim: 512, inner_dim: 1024, activation: gelu_tanh, bias: false,
    overflows_float16: true}
umt5-base:
  layers: 12
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/scalable_t5/umt5/pretrain_base.gin
  spec: {type: gated, dim: 768, inner_dim: 2048, activation: gelu_tanh, bias: false,
    overflows_float16: true}
umt5-xl:
  layers: 24
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/scalable_t5/umt5/pretrain_xl.gin
  spec: {type: gated, dim: 2048, inner_dim: 5120, activation: gelu_tanh, bias: false,
    overflows_float16: true}
umt5-xxl:
  layers: 24
  source: https://github.com/google-research/t5x/blob/cc342d419ec3e3e9c4bf1df33c82330cafdc1e16/t5x/examples/scalable_t5/umt5/pretrain_xxl.gin
  spec: {type: gated, dim: 4096, inner_dim: 10240, activation: gelu_tanh, bias: false,
    overflows_float16: true}
