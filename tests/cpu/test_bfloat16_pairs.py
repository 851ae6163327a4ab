"""The kernel for the bfloat16 instruction. A CPU that lacks that runs its portable stand-in."""

import os
import platform
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from cpu.support import in_float64, in_plain_mlx
from cpu.watch import use_pairs
from nn.support import GATED, MOE, PLAIN, as_float64, assert_close, error

import blockforge as bf
from blockforge.plain_mlx.copies import with_parameters

ROUNDING = 2**-8  # of one bfloat16


@pytest.fixture(autouse=True)
def pairs(kernels, monkeypatch):
    use_pairs(monkeypatch, True)


def rounded(array):
    return as_float64(mx.array(np.asarray(array, np.float32)).astype(mx.bfloat16))


def weight_of(layer):
    if "scales" not in layer:
        return as_float64(layer.weight)
    scales = [layer[n].astype(mx.float32) for n in ("scales", "biases") if "biases" in layer]
    packing = (layer.group_size, layer.bits, layer.mode)
    operands = scales or (layer.scales, None)
    return rounded(mx.dequantize(layer.weight, *operands, *packing, dtype=mx.float32))


@pytest.mark.parametrize(
    ("dim", "inner_dim", "quantization"),
    [
        (2, 6, None),
        (34, 102, None),
        (1058, 530, None),
        (576, 128, {}),
        (576, 96, {"mode": "mxfp4"}),
    ],
)
@pytest.mark.parametrize("tokens", [9, 17, 70])
def test_only_the_hidden_values_and_the_result_are_rounded(dim, inner_dim, quantization, tokens):
    fields = {"dim": dim, "inner_dim": inner_dim, "dim_out": 25, "quantization": quantization}
    block = bf.build(PLAIN, dtype="bfloat16", **fields)
    x = mx.random.normal((tokens, dim)).astype(mx.bfloat16)
    first, last = block.proj_in, block.proj_out
    hidden = rounded(np.maximum(as_float64(x) @ weight_of(first).T + as_float64(first.bias), 0))
    expected = rounded(hidden @ weight_of(last).T + as_float64(last.bias))
    # Float32 sums can tip a value that lies halfway, and no other.
    assert (as_float64(block(x)) == expected).mean() > 0.97
    assert_close(block(x), expected, 2 * ROUNDING)


def test_an_odd_width_and_a_float32_input_are_not_rounded():
    block = bf.build(GATED, dim=33, inner_dim=67, dtype="bfloat16")
    x = mx.random.normal((20, 33)).astype(mx.bfloat16)
    assert (as_float64(block(x)) == rounded(in_float64(block, x))).mean() > 0.99
    block, x = bf.build(GATED, dim=32, dtype="bfloat16"), mx.random.normal((20, 32))
    assert_close(block(x), in_float64(block, x))


def test_nan_stays_in_its_token():
    block, x = bf.build(GATED, dim=32, dtype="bfloat16"), mx.ones((20, 32), mx.bfloat16)
    x[3, 7] = mx.nan
    assert mx.isnan(block(x)).any(axis=1).tolist() == [token == 3 for token in range(20)]


WIDE, QUANTIZED = GATED | {"inner_dim": 610}, GATED | {"inner_dim": 384, "quantization": {}}


@pytest.mark.parametrize(("spec", "tokens"), [(WIDE, 3), (WIDE, 40), (QUANTIZED, 40), (MOE, 40)])
def test_gradients_are_as_near_as_those_of_plain_mlx(spec, tokens):
    block = bf.build(spec, dim=64, dtype="bfloat16")
    x, cotangent = mx.random.normal((2, tokens, 64)).astype(mx.bfloat16)

    def gradients(x):
        def loss(weights, x):
            return (with_parameters(block, weights)(x) * cotangent).sum()

        return dict(nn.utils.tree_flatten(mx.grad(loss, (0, 1))(block.trainable_parameters(), x)))

    ours, plain = gradients(x), in_plain_mlx(gradients, x)
    block.set_dtype(mx.float32)
    exact = in_plain_mlx(gradients, x.astype(mx.float32))
    worst = [max(error(found[key], exact[key]) for key in exact) for found in (ours, plain)]
    assert 0 < worst[0] <= max(worst[1], 3 * ROUNDING)


COMPILE = """
from blockforge.cpu.kernels.many_tokens import Format, Tiling, panel_kernel
for lanes in (16, 32):
    text = panel_kernel(Format(1), Tiling(lanes, True, False))._library.get_asm_str()
    assert "vdpbf16ps" in text and "vfmadd" not in text
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM here has no x86")
def test_it_compiles_to_the_instruction_for_a_cpu_that_has_it(tmp_path):
    features = "+avx2,+fma,+f16c,+sse4a,+avx512f,+avx512vl,+avx512bw,+avx512bf16"
    target = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": features}
    environment = os.environ | target | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", COMPILE], env=environment, check=True)
