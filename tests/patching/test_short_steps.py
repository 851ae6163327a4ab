"""The RMS norms and RoPE of a model that is patched with `linears=True`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import pytest
from cpu.support import in_plain_mlx
from cpu.watch import watched_kernels
from nn.support import assert_close

import blockforge as bf
from blockforge.patching import short_steps

DTYPES = [mx.float32, mx.bfloat16, mx.float16]


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    with mx.stream(mx.cpu):
        mx.random.seed(0)
        yield from watched_kernels(monkeypatch)


def patched_and_plain(layer):
    plain = copy.deepcopy(layer)
    bf.patch(nn.Sequential(layer), linears=True)
    assert type(layer) is not type(plain) and isinstance(layer, type(plain))
    return layer, plain


def norms(width, dtype=mx.float32):
    layer = nn.RMSNorm(width, eps=0.1)
    layer.weight = mx.random.normal((width,)).astype(dtype)
    return patched_and_plain(layer)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(96,), (2, 5, 96)])
def test_a_norm_runs_on_the_kernels(dtype, shape, monkeypatch):
    ours, plain = norms(96, dtype)
    x = mx.random.normal(shape[::-1]).astype(dtype).T
    expected = plain(x)
    monkeypatch.delattr(mx.fast, "rms_norm")
    assert ours(x).dtype == dtype
    assert_close(ours(x), expected, max(1e-6, mx.finfo(dtype).eps))
    # 16 bits are rounded where MLX rounds them. Float32 sums can tip a value that lies halfway.
    assert dtype == mx.float32 or (ours(x) == expected).mean() > 0.97


@pytest.mark.parametrize(
    ("width", "rows", "dtype"), [(40, 3, mx.float32), (32, 3, mx.bfloat16), (32, 0, mx.float32)]
)
def test_other_norms_are_left_to_mlx(width, rows, dtype):
    (ours, plain), x = norms(width), mx.random.normal((rows, width)).astype(dtype)
    assert ours(x).dtype == mx.float32 and mx.array_equal(ours(x), plain(x))
    with pytest.raises(ValueError, match="rms_norm"):
        ours(mx.ones((2, 64)))


def test_a_float64_norm_is_left_to_mlx():
    (ours, plain), x = norms(32, mx.float64), mx.random.normal((3, 32)).astype(mx.float64)
    assert mx.array_equal(ours(x), plain(x))


def test_a_rope_without_a_batch_axis_is_mlxs_error():
    with pytest.raises(ValueError, match="at least 3 dimensions"):
        patched_and_plain(nn.RoPE(8))[0](mx.ones((5, 8)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 3, 5, 8), (2, 1, 8), (1, 2, 2, 3, 8)])
def test_rope_gives_the_same_bits_and_shares_its_factors(dtype, shape, monkeypatch):
    x = mx.random.normal(shape).astype(dtype)
    for settings, offset in [({}, 0), ({}, 700), ({"base": 50.0}, 700), ({"scale": 0.3}, 700)]:
        ours, plain = patched_and_plain(nn.RoPE(8, **settings))
        assert ours(x, offset).dtype == dtype
        assert mx.array_equal(ours(x, offset), expected := plain(x, offset))
    monkeypatch.delattr(mx.fast, "rope")
    assert mx.array_equal(patched_and_plain(nn.RoPE(8, scale=0.3))[0](x, offset=700), expected)


@pytest.mark.parametrize(
    ("settings", "offset"),
    [
        ({"dims": 8, "traditional": True}, 3),
        ({"dims": 4}, 3),
        ({"dims": 8, "partial_rotary_factor": 0.5}, 3),
        ({"dims": 8}, [3, 9]),
    ],
)
def test_other_ropes_are_left_to_mlx(settings, offset):
    (ours, plain), x = patched_and_plain(nn.RoPE(**settings)), mx.random.normal((2, 3, 5, 8))
    offset = mx.array(offset) if isinstance(offset, list) else offset
    assert mx.array_equal(ours(x, offset), plain(x, offset))


def test_transforms_see_mlxs_own_steps(monkeypatch):
    def results(layer):
        slope = mx.grad(lambda x: mx.sin(layer(x)).sum())
        return [slope(x), mx.vmap(layer)(x), mx.compile(layer)(x)]

    x = mx.random.normal((2, 3, 5, 32))
    monkeypatch.delattr(short_steps, "_factors")  # a shapeless trace would keep their length
    for ours, plain in (norms(32), patched_and_plain(nn.RoPE(32))):
        assert_close(results(ours), results(plain))


def test_a_norm_stays_lazy_in_a_dry_run_in_a_worker_thread_and_without_the_kernels(monkeypatch):
    """The thread can't see whether its caller is inside `mx.grad`."""
    from blockforge.cpu.kernels import pool

    layer, x = norms(32)[0], mx.ones((2, 32))
    monkeypatch.delattr(pool, "run")
    assert not bf.uses_kernels(layer, x)
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(lambda: layer(x).shape).result() == x.shape
    assert in_plain_mlx(layer, x).shape == x.shape
