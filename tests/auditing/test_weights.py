"""Weights are judged to the precision in which they are held, and no more loosely."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from auditing.support import GATED, MOE, blocks_of, causes, noisy, port_of, statuses, swap

import blockforge as bf

AFFINE = [{"bits": bits, "group_size": 32} for bits in (1, 2, 3, 4, 5, 6, 8)]
PACKINGS = [*AFFINE, {"bits": 4}, *({"mode": mode} for mode in ("mxfp4", "mxfp8", "nvfp4"))]
STORAGE = [None, {"bits": 4}, {"mode": "mxfp4"}]


def stored(port, packing, dtype=mx.bfloat16):
    port.set_dtype(dtype)
    if packing:
        nn.quantize(port, **packing)
    return port


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("packing", [None, *PACKINGS], ids=str)
def test_a_right_port_passes_however_it_is_stored(packing, dtype):
    upstream = blocks_of(GATED | {"bias": True}, 2) | blocks_of(MOE, 1, "moe")
    for block in list(upstream.values())[:2]:  # real weights have outliers
        block.down_proj.weight *= mx.exp(mx.random.normal(block.down_proj.weight.shape))
    report = bf.audit(stored(port_of(upstream), packing, dtype), upstream)
    assert report
    assert [row.port for row in report.rows] == ["blocks.0.ff", "blocks.1.ff", "blocks.2.ff"]


@pytest.mark.parametrize("packing", [None, {"bits": 8}, {"mode": "nvfp4"}], ids=str)
@pytest.mark.parametrize("dtypes", [(mx.bfloat16, mx.float32), (mx.float32, mx.bfloat16)], ids=str)
def test_a_port_that_was_cast_again_passes(packing, dtypes):
    upstream = blocks_of(GATED)
    port = stored(port_of(upstream), packing, dtypes[0])
    port.set_dtype(dtypes[1])
    assert bf.audit(port, upstream)


@pytest.mark.parametrize("packing", STORAGE, ids=str)
def test_upstream_may_be_the_coarser(packing):
    upstream = blocks_of(GATED)
    port = port_of(upstream)
    assert bf.audit(port, {path: stored(block, packing) for path, block in upstream.items()})


@pytest.mark.parametrize("packing", STORAGE, ids=str)
def test_gate_and_up_swapped(packing):
    upstream = blocks_of(GATED | {"bias": True})
    port = port_of(upstream)
    swap(port.blocks[1].ff.gate_proj, port.blocks[1].ff.up_proj)
    report = bf.audit(stored(port, packing), upstream)
    assert causes(report) == [None, "gate and up swapped", None]
    assert report.rows[1].error > 0.1 and not report


def test_the_factors_of_a_bare_product_may_be_swapped():
    upstream = blocks_of(GATED | {"activation": "identity"}, 1)
    port = port_of(upstream)
    swap(port.blocks[0].ff.gate_proj, port.blocks[0].ff.up_proj)
    assert bf.audit(port, upstream)


def test_an_interleaved_tensor_that_was_cut_in_halves():
    upstream = blocks_of(GATED, 1)
    ffn = (port := port_of(upstream)).blocks[0].ff
    whole = mx.stack([ffn.gate_proj.weight, ffn.up_proj.weight], axis=1).flatten(0, 1)
    ffn.gate_proj.weight, ffn.up_proj.weight = mx.split(whole, 2)
    expected = "gate and up interleaved in a fused tensor, gate first"
    assert causes(bf.audit(port, upstream)) == [expected]


@pytest.mark.parametrize("packing", STORAGE, ids=str)
def test_square_weights_transposed(packing):
    upstream = blocks_of(GATED | {"inner_dim": 64})
    port = port_of(upstream)
    for layer in (port.blocks[0].ff.down_proj, *port.blocks[2].ff.children().values()):
        layer.weight = layer.weight.T
    expected = ["down_proj.weight transposed", None, "every square weight transposed"]
    assert causes(bf.audit(stored(port, packing), upstream)) == expected


@pytest.mark.parametrize(
    ("packing", "dtype", "share"),
    [(None, mx.float32, 1e-5), (None, mx.bfloat16, 0.005), ({"bits": 4}, mx.float16, 0.15)],
    ids=str,
)
def test_a_change_just_above_the_rounding_is_seen(packing, dtype, share):
    upstream = blocks_of(GATED, 1)
    port = port_of(upstream)
    port.blocks[0].ff.up_proj.weight = noisy(port.blocks[0].ff.up_proj.weight, share)
    (cause,) = causes(bf.audit(stored(port, packing, dtype), upstream))
    assert cause.startswith("up_proj.weight has other values")


@pytest.mark.parametrize(
    ("packing", "dtype", "factor"),
    [(None, mx.float32, 1.00005), (None, mx.bfloat16, 1.001), ({"bits": 4}, mx.float16, 1.03)],
    ids=str,
)
def test_a_factor_below_the_rounding_is_seen(packing, dtype, factor):
    upstream = blocks_of(GATED, 1)
    port = port_of(upstream)
    port.blocks[0].ff.down_proj.weight *= factor
    (cause,) = causes(bf.audit(stored(port, packing, dtype), upstream))
    name, _, gain, *_ = cause.split()
    assert name == "down_proj.weight" and float(gain) - 1 == pytest.approx(factor - 1, rel=0.2)


def test_one_wrong_row_of_a_quantized_weight_is_seen():
    upstream = blocks_of(GATED | {"inner_dim": 1024}, 1)
    port = port_of(upstream)
    port.blocks[0].ff.up_proj.weight[700] = port.blocks[0].ff.up_proj.weight[701]
    assert statuses(bf.audit(stored(port, {"bits": 4}), upstream)) == ["differs"]


def test_wrong_experts_are_named():
    upstream = blocks_of(MOE, 1)
    layer = (port := port_of(upstream)).blocks[0].ff.experts.down_proj
    layer.weight = layer.weight[mx.array([0, 1, 2, 5, 4, 3, 6, 7])]
    expected = "experts.down_proj.weight has other values in experts 3, 5"
    assert causes(bf.audit(port, upstream)) == [expected]


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_weight_that_is_not_finite_never_passes(value):
    upstream = blocks_of(GATED, 1)
    port = port_of(upstream)
    port.blocks[0].ff.up_proj.weight[0, 0] = value
    report = bf.audit(port, upstream)
    assert not report and "NaN or inf" in report.rows[0].cause
