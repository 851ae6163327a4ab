import math

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np
import pytest
from cpu.support import ACTIVATIONS, in_float64, in_plain_mlx
from hypothesis import given, settings
from hypothesis import strategies as st
from nn.support import GATED, PLAIN, as_float64, assert_close, error

import blockforge as bf

DTYPES = [mx.float32, mx.bfloat16, mx.float16]
# Around the edges of a vector, a tile, a block of weights and a chunk of tokens.
WIDTHS = st.sampled_from([1, 2, 5, 6, 7, 15, 16, 17, 33, 95, 96, 97, 255, 256, 257, 512, 531, 1061])
TOKENS = st.sampled_from([0, 1, 2, 3, 4, 5, 8, 11, 12, 13, 15, 16, 17, 33, 257, 530])
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: mx.contiguous(x.T).T,
    "strided": lambda x: mx.repeat(x, 2, axis=-1)[:, ::2],
    "reversed": lambda x: x[::-1],
    "offset": lambda x: x[1:],
    "broadcast": lambda x: mx.broadcast_to(x[:1], x.shape),
}


def one_rounding(dtype):
    """Sums are float32, so a 16-bit result is off by its own rounding alone."""
    return 1e-5 + mx.finfo(dtype).eps / 2


@settings(max_examples=150)
@given(
    fields=st.fixed_dictionaries(
        {
            "type": st.sampled_from(["plain", "gated"]),
            "activation": st.sampled_from(list(ACTIVATIONS)),
            "bias": st.booleans(),
            "dim": WIDTHS,
            "inner_dim": WIDTHS,
            "dim_out": WIDTHS,
            "dtype": st.sampled_from(DTYPES),
        }
    ),
    tokens=TOKENS,
    view=st.sampled_from(list(VIEWS)),
)
def test_float_blocks_match_float64(fields, tokens, view):
    block, dtype = bf.build(fields), fields["dtype"]
    x = mx.random.normal((tokens, fields["dim"])).astype(dtype)
    x = VIEWS[view](x) if tokens else x
    y = block(x)
    assert y.dtype == dtype
    assert_close(y, in_float64(block, x), one_rounding(dtype))


@pytest.mark.parametrize(
    ("quantization", "dtype"),
    [
        ({"bits": 1, "group_size": 32}, mx.float32),
        ({"bits": 2, "group_size": 128}, mx.float16),
        ({"bits": 3}, mx.bfloat16),
        ({"bits": 4}, mx.float32),
        ({"bits": 4}, mx.bfloat16),
        ({"bits": 5, "group_size": 32}, mx.float32),
        ({"bits": 6}, mx.float32),
        ({"bits": 8, "overrides": {"up_proj": False, "down_proj": {"bits": 4}}}, mx.float32),
        ({"bits": 8, "group_size": 32}, mx.bfloat16),
        ({"bits": 8, "group_size": 128}, mx.float16),
        ({"mode": "mxfp4"}, mx.float32),
        ({"mode": "mxfp8"}, mx.float32),
        ({"mode": "nvfp4"}, mx.float32),
        ({"mode": "nvfp4"}, mx.bfloat16),
    ],
    ids=str,
)
def test_quantized_blocks_match_float64(quantization, dtype):
    # Wide enough for whole steps of 1-bit words, and for some weights after them.
    widths = {"dim": 1152, "inner_dim": 128, "dim_out": 101}
    block = bf.build(GATED, **widths, bias=True, dtype=dtype, quantization=quantization)
    for tokens in (1, 2, 7, 21):
        x = mx.random.normal((tokens, 1152)).astype(dtype)
        assert_close(block(x), in_float64(block, x), one_rounding(dtype))


def test_a_group_size_that_mlx_does_not_make_is_left_to_it():
    block = bf.build(PLAIN, dim=1024, inner_dim=64, quantization={})
    layer = block.proj_in
    layer.group_size, layer.scales, layer.biases = 1024, layer.scales[:, :1], layer.biases[:, :1]
    assert "in groups of 1024" in bf.uses_kernels(block, mx.ones((1, 1024))).reason


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4", "mxfp8"])
def test_every_code_and_scale_of_the_float_modes(mode):
    block = bf.build(PLAIN, dim=256, inner_dim=32, activation="identity", bias=False)
    nn.quantize(block, mode=mode, class_predicate=lambda path, _: path == "proj_in")
    layer, block.proj_out.weight = block.proj_in, mx.eye(32)
    codes = mx.random.randint(0, 256, (32, layer.weight.shape[1] * 4)).astype(mx.uint8)
    layer.weight = mx.where((codes & 127) == 127, 0, codes).view(mx.uint32)  # that is FP8's NaN
    smallest, count = (0, 127) if mode == "nvfp4" else (60, 130)
    scales = smallest + mx.arange(layer.scales.size) % count
    layer.scales = scales.astype(mx.uint8).reshape(layer.scales.shape)
    expected = mx.dequantize(layer.weight, layer.scales, mode=mode, dtype=mx.float32).T
    for calls in (1, 64, 256):
        found = [block(rows) for rows in mx.split(mx.eye(256), calls)]
        assert mx.array_equal(mx.concatenate(found), expected)


@pytest.mark.parametrize("tokens", [1, 4])
def test_codes_and_offsets_cancel_over_a_long_row(tokens):
    """With one zero point, as in GPTQ, and inputs of one sign, both parts far exceed their sum."""
    widths = {"dim": 2**15, "inner_dim": 64, "dim_out": 64}
    block = bf.build(PLAIN, **widths, activation="relu", bias=False, quantization={})
    layer = block.proj_in
    layer.weight = mx.random.randint(0, 256, (64, 2**14)).astype(mx.uint8).view(mx.uint32)
    layer.scales = mx.random.uniform(1, 2, layer.scales.shape)
    layer.biases = -7.5 * layer.scales
    x = mx.random.uniform(1, 2, (tokens, 2**15))
    assert_close(block(x), in_float64(block, x))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [2, 10, 24])
def test_the_error_is_no_larger_than_plain_mlx(dtype, tokens):
    block = bf.build(GATED, dim=1024, inner_dim=1024, dtype=dtype)
    x = mx.random.normal((tokens, 1024)).astype(dtype)
    exact = in_float64(block, x)
    assert 0 < error(block(x), exact) <= error(in_plain_mlx(block, x), exact)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("tokens", [5, 19])
@np.errstate(invalid="ignore")
def test_nan_and_inf_spread_as_in_numpy_and_stay_in_their_token(dtype, activation, tokens):
    block = bf.build(PLAIN, dim=20, inner_dim=1, activation=activation, dtype=dtype)
    x = mx.random.normal((tokens, 20)).astype(dtype)
    x[1, 3], x[2, 19], x[4, 0] = mx.nan, mx.inf, -mx.inf
    expected = in_float64(block, x)
    np.testing.assert_allclose(as_float64(block(x)), expected, atol=0.02, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_value_passes_through_unchanged(dtype):
    block = bf.build(PLAIN, dim=1, inner_dim=1, activation="identity", bias=False, dtype=dtype)
    block.apply(mx.ones_like)
    x = mx.arange(2**16).astype(mx.uint16).view(dtype)[:, None]
    assert mx.array_equal(block(x), x, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "exact", "reach"),
    [
        ("exp", math.exp, 86),
        ("tanh", math.tanh, 1e6),
        ("erf", math.erf, 1e6),
        ("sigmoid", lambda x: 1 / (1 + math.exp(-x)), 86),
    ],
)
def test_the_functions_are_good_to_a_few_last_bits(name, exact, reach):
    from blockforge.cpu.kernels.operands import MatrixView
    from blockforge.cpu.kernels.program import Program, address_of, buffer
    from blockforge.cpu.kernels.weights import Format

    x = np.geomspace(1e-30, reach, 20_000, dtype=np.float32)
    x = np.concatenate([x, -x, np.linspace(-6, 6, 20_000, dtype=np.float32)])
    y, program, row = x.copy(), Program(), MatrixView(buffer(0), 1, len(x), Format(0))
    program.write(program.elementwise(lambda f, x: getattr(f, name)(x), program.read(row, 1)), row)
    program.run([address_of(y)])
    np.testing.assert_allclose(y, [exact(value) for value in x.tolist()], rtol=5e-7)


def test_changed_weights_are_never_stale():
    block, x = bf.build(GATED, dim=32), mx.random.normal((3, 32))

    def in_place():
        block.up_proj.weight[3] = 1
        block.down_proj.weight *= 2

    def column_major():
        block.up_proj.weight = mx.random.normal((32, 64)).T

    for change in (
        lambda: optimizers.SGD(0.5).update(
            block, nn.value_and_grad(block, lambda: block(x).sum())()[1]
        ),
        in_place,
        column_major,
        lambda: block.set_dtype(mx.bfloat16),
        lambda: nn.quantize(block, 32),
        block.reset_parameters,
    ):
        before = block(x)
        change()
        assert error(block(x), before) > 1e-4
        assert_close(block(x), in_float64(block, x))


def test_the_switch_and_what_the_kernels_leave_to_mlx(monkeypatch):
    from blockforge.cpu.kernels import pool

    class Doubled(nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    jobs, run = [], pool.run
    monkeypatch.setattr(pool, "run", lambda *job: (jobs.append(job), run(*job)))
    block, x = bf.build(GATED, dim=32), mx.ones((2, 32))
    expected = block(x)
    assert jobs
    jobs.clear()
    in_plain_mlx(block, x), mx.compile(block)(x), mx.vmap(block)(x), block(x.astype(mx.float64))
    assert not jobs
    block.down_proj.__class__ = Doubled
    assert_close(block(x), 2 * expected)
    assert len(jobs) == 3  # for gate, up and the activation


@pytest.mark.parametrize(
    ("name", "shape"), [("up_proj", (64, 31)), ("up_proj", (65, 32)), ("down_proj", (32, 70))]
)
def test_weights_of_the_wrong_shape_are_an_error(name, shape):
    block = bf.build(GATED, dim=32)
    block[name].weight = mx.ones(shape)
    with pytest.raises(bf.BlockforgeError, match="shapes don't fit"):
        block(mx.ones(32))
