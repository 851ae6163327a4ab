"""What holds for every kind of block."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import pytest
from nn.support import GATED, KINDS, MOE, assert_close, error

import blockforge as bf
from blockforge.backend import parameters_of

every_kind = pytest.mark.parametrize("spec", KINDS.values(), ids=KINDS)


def sample(*leading):
    return mx.random.normal((*leading, 32))


@every_kind
@pytest.mark.parametrize("quantization", [None, {"group_size": 32}, {"mode": "nvfp4"}])
def test_the_spec_describes_the_block(spec, quantization):
    block = bf.build(spec, dim=32, dtype="bfloat16", quantization=quantization)
    arrays = parameters_of(block)
    assert {key: array.shape for key, array in arrays.items()} == block.spec.parameter_shapes()
    assert sum(array.nbytes for array in arrays.values()) == block.spec.num_bytes


@every_kind
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
@pytest.mark.parametrize("tokens", [1, 40])
def test_the_output_keeps_the_dtype(spec, dtype, tokens):
    block, x = bf.build(spec, dim=32), sample(tokens).astype(dtype)
    block.set_dtype(dtype)
    y = block(x)
    assert y.dtype == dtype
    block.set_dtype(mx.float32)
    assert_close(y, block(x.astype(mx.float32)), 4 * mx.finfo(dtype).eps)


@every_kind
@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3, 4)])
def test_any_leading_axes(spec, leading):
    block, x = bf.build(spec, dim=32), sample(*leading)
    y = block(x)
    assert y.shape == x.shape
    assert_close(y.reshape(x.size // 32, 32), block(x.reshape(x.size // 32, 32)))


@every_kind
def test_it_learns(spec):
    block, x = bf.build(spec, dim=32), sample(16)
    target, optimizer = mx.sin(x), optimizers.Adam(1e-2)
    step = nn.value_and_grad(block, lambda: nn.losses.mse_loss(block(x), target))
    first = step()[0].item()
    for _ in range(40):
        loss, gradients = step()
        optimizer.update(block, gradients)
        mx.eval(block.state, optimizer.state)
    assert loss.item() < first / 10


@every_kind
def test_compile_sees_new_weights(spec):
    block, x = bf.build(spec, dim=32), sample(3)
    compiled = mx.compile(block.__call__, inputs=block.state)
    assert_close(compiled(x), block(x))
    block.reset_parameters()
    assert_close(compiled(x), block(x))


@pytest.mark.parametrize("kind", ["plain", "gated", "residual"])
def test_vmap(kind):
    block, x = bf.build(KINDS[kind], dim=32), sample(3, 5)
    assert_close(mx.vmap(block, in_axes=1, out_axes=1)(x), block(x))


@every_kind
def test_copies_are_equal_and_independent(spec):
    block, x = bf.build(spec, dim=32), sample(3)
    y = block(x)
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert_close(twin(x), y)
        assert twin.spec == block.spec
        twin.reset_parameters()
        assert error(twin(x), y) > 0.01
    assert_close(block(x), y)


@every_kind
def test_calls_from_several_threads(spec):
    block, inputs = bf.build(spec, dim=32), [sample(n) for n in (1, 3, 20, 70)] * 6
    expected = [block(x) for x in inputs]
    mx.eval(block.state, expected)

    def call(x):
        y = block(x)
        mx.eval(y)
        return y

    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(call, inputs)), expected)


@every_kind
@pytest.mark.parametrize("mode", ["affine", "mxfp4", "mxfp8", "nvfp4"])
def test_nn_quantize_gives_the_block_that_the_spec_gives(spec, mode):
    settings = {"mode": mode} | ({"group_size": 32} if mode == "affine" else {})
    mx.random.seed(1)
    declared = bf.build(spec, dim=32, quantization=settings)
    mx.random.seed(1)
    block = bf.build(spec, dim=32)
    x = sample(5)
    exact = block(x)
    nn.quantize(block, **settings)
    assert block.spec == declared.spec
    assert_close(block(x), declared(x))
    assert 0 < error(block(x), exact) < 0.4


def test_the_spec_follows_partial_quantization_and_dtype():
    block = bf.build(GATED, dim=32)
    settings = {"down_proj": {"group_size": 64, "bits": 8}, "up_proj": {"group_size": 32}}
    nn.quantize(block, class_predicate=lambda path, _: settings.get(path, False))
    nn.Sequential(block).set_dtype(mx.float16)
    assert block.spec.packings() == {"down_proj": (64, 8, "affine"), "up_proj": (32, 4, "affine")}
    assert block.spec.dtype == "float16"


def test_reset_keeps_dtypes_packing_and_frozen_state():
    spec = {"type": "residual", "ffn": MOE, "norm": {"type": "layer", "eps": 1e-5}}
    block = bf.build(spec, dim=32, dtype="float16", quantization={"group_size": 32})
    block.apply(mx.zeros_like)
    before, trainable = parameters_of(block), block.trainable_parameters()
    block.reset_parameters()
    for key, array in parameters_of(block).items():
        assert (array.shape, array.dtype) == (before[key].shape, before[key].dtype)
        assert array.any().item() == (key not in ("norm.bias", "ffn.router.selection_bias")), key
    assert block.trainable_parameters()["ffn"]["experts"] == trainable["ffn"]["experts"]
