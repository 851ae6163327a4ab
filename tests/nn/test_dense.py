import copy
import os
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from mlx_arsenal import ffn as arsenal
from nn.support import GATED, MOE, PLAIN, RESIDUAL, assert_close
from numpy.testing import assert_allclose
from transformers.activations import ACT2FN

import blockforge as bf
from blockforge.activations import ACTIVATIONS


def scalar_block(spec, **weights):
    block = bf.build(spec, dim=1, inner_dim=1)
    block.load_weights([(f"{k}.weight", mx.array([[v]])) for k, v in weights.items()], strict=False)
    return block


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("FeedForward", (16,), {}),
        ("FeedForward", (16, 5, 2.7), {"activation": "gelu_approx", "bias": False}),
        ("FeedForward", (100,), {"mult": 0.29, "activation": "relu"}),
        ("FeedForward", (16,), {"activation": mx.tanh}),
        ("GatedFFN", (16,), {"inner_dim": 23, "mult": 2, "bias": True}),
        ("GatedFFN", (16, 7), {"gate_activation": nn.mish}),
        ("GeGLU", (16, 8, 1.5), {}),
        ("SwiGLU", (16,), {"inner_dim": 40}),
    ],
)
def test_drop_in_for_mlx_arsenal(name, args, kwargs):
    mx.random.seed(1)
    theirs = getattr(arsenal, name)(*args, **kwargs)
    mx.random.seed(1)
    ours = getattr(bf, name)(*args, **kwargs)
    assert_close(ours.parameters(), theirs.parameters(), 0)
    x = 3 * mx.random.normal((2, 5, args[0]))
    assert_close(ours(x), theirs(x))


TRANSFORMERS_NAMES = {"gelu_tanh": "gelu_new", "identity": "linear"}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_and_its_gradient_match_transformers(name):
    block = scalar_block(PLAIN | {"activation": name, "bias": False}, proj_in=1.0, proj_out=1.0)
    x = torch.linspace(-6, 6, 241)[:, None].requires_grad_()
    expected = ACT2FN[TRANSFORMERS_NAMES.get(name, name)](x)
    (slope,) = torch.autograd.grad(expected.sum(), x)
    ours = mx.array(x.detach().numpy())
    assert_close(block(ours), expected.detach().numpy(), 1e-6)
    assert_close(mx.grad(lambda x: block(x).sum())(ours), slope.numpy())


@pytest.mark.parametrize("name", ["mish", "tanh", "hardswish", "relu6", "leaky_relu"])
def test_each_value_is_right_from_tiny_to_huge(name):
    block = scalar_block(PLAIN | {"activation": name, "bias": False}, proj_in=1.0, proj_out=1.0)
    sizes = torch.cat([torch.logspace(-20, 30, 101), torch.tensor([0, 3, 6, 20, 50])])
    x = torch.cat([sizes, -sizes])[:, None].double().requires_grad_()
    expected = ACT2FN[name](x)
    (slope,) = torch.autograd.grad(expected.sum(), x)
    ours = mx.array(x.detach().float().numpy())
    (y,), (our_slope,) = mx.vjp(block, [ours], [mx.ones_like(ours)])
    assert_allclose(np.array(y), expected.detach().numpy(), rtol=1e-5, atol=1e-30)
    assert_allclose(np.array(our_slope), slope.numpy(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name != "relu2"])
def test_no_activation_overflows_float16(name):
    block = scalar_block(PLAIN | {"activation": name, "bias": False}, proj_in=1.0, proj_out=1.0)
    sizes = mx.array([0, 1e-4, 1, 5.5, 12, 300, 30000, 65504])
    x = mx.concatenate([sizes, -sizes])[:, None]
    (y,), (slope,) = mx.vjp(block, [x], [mx.ones_like(x)])
    block.set_dtype(mx.float16)
    found = mx.vjp(block, [x := x.astype(mx.float16)], [mx.ones_like(x)])
    for (ours,), expected in zip(found, (y, slope), strict=True):
        assert_allclose(np.array(ours), np.array(expected), rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize(
    ("name", "value"), [("gelu", -0.009361), ("gelu_tanh", -0.008888), ("quick_gelu", -0.026993)]
)
def test_the_gelus_are_told_apart(name, value):
    block = scalar_block(PLAIN | {"activation": name, "bias": False}, proj_in=1.0, proj_out=1.0)
    assert block(mx.array([-2.7])).item() == pytest.approx(value, abs=1e-6)


def test_the_tanh_gelu_has_a_gradient_all_over_float16():
    block = scalar_block(PLAIN | {"activation": "gelu_tanh", "bias": False}, proj_in=1, proj_out=1)
    block.apply(lambda array: array.astype(mx.float16))
    x = mx.array([[-60000], [-2000], [2000], [60000]], mx.float16)
    (y,), (slope,) = mx.vjp(block, [x], [mx.ones_like(x)])
    assert (y[:, 0].tolist(), slope[:, 0].tolist()) == ([0, 0, 2000, 60000], [0, 0, 1, 1])


def test_clamp_and_up_offset():
    spec = GATED | {"activation": "identity", "clamp": 2, "up_offset": 1}
    block = scalar_block(spec, gate_proj=1.0, up_proj=-1.0, down_proj=1.0)
    assert block(mx.array([[5.0], [-5.0], [0.5]])).tolist() == [[-2], [-15], [0.25]]


def test_out_dtype_keeps_float16_from_overflowing():
    spec = PLAIN | {"bias": False, "out_dtype": "float32"}
    block = scalar_block(spec, proj_in=1.0, proj_out=300.0)
    block.set_dtype(mx.float16)
    y = block(mx.array([300], mx.float16))
    assert (y.dtype, y.item()) == (mx.float32, 90000)
    assert (block.proj_in.weight.dtype, block.proj_out.weight.dtype) == (mx.float16, mx.float32)


@pytest.mark.parametrize("residual", [False, True])
def test_a_block_gains_out_dtype_after_it_is_built(residual):
    def build(**fields):
        ffn = {"preset": "t5-small", "dim": 8, "inner_dim": 16} | fields
        return bf.build(RESIDUAL | {"ffn": ffn} if residual else ffn)

    declared, cast, by_parent = build(out_dtype="float32"), build(), build()
    declared.set_dtype(mx.float16)
    cast.set_dtype(mx.bfloat16), cast.set_dtype(mx.float16)
    nn.Sequential(by_parent).set_dtype(mx.float16)
    assert cast.get("ffn", cast).proj_out.weight.dtype == mx.float32
    for block in (cast, by_parent):
        assert block.spec == declared.spec
        assert block(mx.ones(8, mx.float16)).dtype == mx.float32


def test_dropout_acts_on_the_hidden_values_in_training_only():
    spec = PLAIN | {"activation": "identity", "bias": False, "dropout": 0.5}
    block = scalar_block(spec, proj_in=1.0, proj_out=1.0)
    x = mx.ones((200, 1))
    assert set(block(x).flatten().tolist()) == {0, 2}
    assert set(block.eval()(x).flatten().tolist()) == {1}


def test_the_gate_is_one_fused_kernel_in_plain_mlx(monkeypatch, tmp_path):
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")
    block, x, dot = bf.build(GATED, dim=8), mx.ones((2, 8)), tmp_path / "graph.dot"
    mx.eval(block.state, x)
    mx.export_to_dot(str(dot), block(x))
    assert dot.read_text().count('"Compiled') == 1
    assert '"Sigmoid"' not in dot.read_text()
    assert '"Multiply"' not in dot.read_text()


def test_eval_reaches_an_activation_that_is_a_module():
    def output(library):
        mx.random.seed(1)
        block = library.FeedForward(16, activation=nn.Sequential(nn.PReLU(), nn.Dropout(0.5)))
        return copy.deepcopy(block).eval()(mx.ones(16)), block.proj_in.parameters()

    assert_close(output(bf), output(arsenal))
    bf.FeedForward(16, activation=nn.PReLU()).reset_parameters()


def test_a_callable_activation_keeps_its_state_and_has_no_spec():
    slope = [1.0]
    block = bf.FeedForward(4, activation=lambda x: slope[0] * x, bias=False)
    before = block(mx.ones(4))
    slope[0] = 2.0
    assert_close(block(mx.ones(4)), 2 * before)
    with pytest.raises(bf.BlockforgeError, match="callable"):
        _ = block.spec


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bf.FeedForward(0), "dim"),
        (lambda: bf.SwiGLU(8, mult=0.01), "hidden width of 0"),
        (lambda: bf.GatedFFN(8, gate_activation="gleu"), "gelu"),
        (lambda: bf.build(GATED), "dim"),
        (lambda: bf.SwiGLU(8)(mx.ones((2, 7))), "last axis must be 8"),
        (lambda: nn.quantize(bf.build(MOE, dim=64), bits=7), "no bits of 7"),
        (lambda: nn.quantize(bf.build(MOE, dim=64), mode="nvfp4", quantize_input=True), "experts"),
        (lambda: bf.SwiGLU(2)([1.0, 2.0]), "mx.array"),
    ],
)
def test_mistakes_name_their_cause(call, cause):
    with pytest.raises(bf.BlockforgeError, match=cause):
        call()


def test_building_allocates_no_weights():
    before = mx.get_active_memory()
    block = bf.build({"type": "gated", "activation": "silu", "inner_dim": 11008}, dim=4096)
    quantized = bf.build("llama-4-scout", dtype="bfloat16", quantization={"bits": 4})
    assert mx.get_active_memory() - before < 2**20
    assert block.spec == bf.preset("llama-2-7b")
    assert quantized.experts.up_proj.weight.shape == (16, 8192, 640)


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="only the CPU uses a C++ compiler")
@pytest.mark.parametrize("compiler", [None, '#!/bin/sh\n[ "$1" = --version ]\n'])
def test_a_missing_or_broken_compiler_changes_nothing(compiler, tmp_path):
    if compiler:
        (tmp_path / "g++").write_text(compiler)
        (tmp_path / "g++").chmod(0o755)
    script = """
import mlx.core as mx, blockforge as bf
block = bf.FeedForward(1, inner_dim=1, activation="silu", bias=False)
block.apply(mx.ones_like)
print(*(f"{y:.3f}" for y in block(mx.array([[1.0], [2.0]])).flatten().tolist()))
"""
    env = os.environ | {"PATH": str(tmp_path), "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout == "0.731 1.762\n", done.stderr


def test_an_activation_with_weights_is_trained_cast_and_kept():
    block, x = bf.FeedForward(16, activation=nn.PReLU()), mx.random.normal((5, 16))

    def by_hand(slope):
        return block.proj_out(nn.prelu(block.proj_in(x), slope)).sum()

    gradients = nn.value_and_grad(block, lambda: block(x).sum())()[1]
    assert_close(gradients["activation"]["weight"], mx.grad(by_hand)(mx.array([0.25])))
    block.update({"activation": {"weight": mx.array([-2.0])}})
    assert_close(copy.deepcopy(block)(x).sum(), by_hand(mx.array([-2.0])))
    block.set_dtype(mx.bfloat16)
    assert block(x.astype(mx.bfloat16)).dtype == mx.bfloat16
