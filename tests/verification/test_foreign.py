"""`verify` on modules and functions that are not our blocks."""

import mlx.core as mx
import mlx.nn as nn
import pytest
import torch
from checkpoint.support import bits
from patching.support import tiny_model
from verification.upstream import DIM, Gated, Residual, capture

import blockforge as bf


class Port(nn.Module):
    def __init__(self, upstream, formula):
        super().__init__()
        self.formula, self.drop = formula, nn.Dropout(0.5)
        for ours, theirs in {"a": "gate_proj", "b": "up_proj", "c": "down_proj"}.items():
            self[ours] = nn.Linear(1, 1, bias=False)
            self[ours].weight = mx.array(getattr(upstream, theirs).weight.detach())

    def __call__(self, x):
        return self.drop(self.formula(self, x))


def right(m, x):
    return m.c(nn.gelu_approx(m.a(x)) * m.b(x))


@pytest.fixture
def upstream():
    torch.manual_seed(0)
    return Gated("gelu_tanh").bfloat16().float()


def changes(report):
    assert not report
    return [match.change for match in report.matches]


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize(
    "formula, change",
    [
        (lambda m, x: m.c(nn.gelu(m.a(x)) * m.b(x)), "activation: gelu_tanh"),
        (lambda m, x: m.c(nn.gelu_approx(m.b(x)) * m.a(x)), "gate and up swapped"),
    ],
)
def test_the_cause_is_named_whatever_the_layers_are_called(upstream, formula, change, dtype):
    good, bad, io = Port(upstream, right), Port(upstream, formula), capture(upstream)
    good.set_dtype(dtype), bad.set_dtype(dtype)
    before = bits(bad)
    assert bf.verify(good, *io)
    assert changes(report := bf.verify(bad, *io)) == [change]
    assert "down_proj is c" in str(report)
    assert bad.training and bits(bad) == before


def test_a_module_with_its_norm_and_skip_connection():
    upstream = Residual(eps=1e-5)
    port = Port(upstream.ffn, lambda m, x: x + m.c(nn.silu(m.a(h := m.norm(x))) * m.b(h)))
    port.norm = nn.RMSNorm(DIM, eps=1e-6)
    port.norm.weight = mx.array(upstream.norm.weight.detach())
    assert changes(bf.verify(port, *capture(upstream, size=0.01))) == ["norm.eps: 1e-5"]


def test_a_mixture_of_mlx_lm():
    theirs, port = (tiny_model("qwen2_moe").layers[0].mlp for _ in range(2))
    port.top_k, x = 1, mx.random.normal((2, 20, 32))
    assert changes(bf.verify(port, x, theirs(x))) == ["top_k: 2"]


def test_a_module_that_no_spec_expresses_gets_a_verdict_and_the_reason(upstream):
    port, (x, y) = Port(upstream, lambda m, x: 1.0005 * right(m, x)), capture(upstream)
    assert bf.verify(port, x, 1.0005 * y)
    assert changes(report := bf.verify(port, x, y)) == []
    assert "changes the result of its last layer" in str(report)


def test_the_module_itself_is_run_on_the_whole_input(upstream):
    port = Port(upstream, lambda m, x: right(m, x) * (1 if x.shape[-2] < 100 else 2))
    assert bf.verify(port, *capture(upstream, tokens=50))
    assert changes(bf.verify(port, *capture(upstream, tokens=200))) == []


def test_a_function_gets_the_verdict_alone(upstream):
    port, io = Port(upstream, right), capture(upstream)
    assert bf.verify(lambda x: right(port, x), *io)
    report = bf.verify(lambda x: port.c(nn.gelu(port.a(x)) * port.b(x)), *io)
    assert changes(report) == [] and str(report).count("\n") == 0
    coarse = bf.verify(lambda x: right(port, x).astype(mx.bfloat16), *io)
    assert coarse and "its own result is bfloat16" in str(coarse)


def test_nan_is_named_for_a_function_too(upstream):
    port, (x, y) = Port(upstream, right), capture(upstream)
    report = bf.verify(lambda x: right(port, x), x, y * float("nan"))
    assert not report and "the capture holds NaN" in str(report)
    report = bf.verify(lambda x: right(port, x) * float("nan"), x, y)
    assert not report and "output holds NaN" in str(report)


@pytest.mark.parametrize("x, y", [(mx.array(1.0), mx.ones(1)), (mx.ones((2, 3)), mx.ones((2, 0)))])
def test_a_capture_without_a_width(x, y):
    with pytest.raises(bf.BlockforgeError, match="no tokens"):
        bf.verify(lambda _: y, x, y)


@pytest.mark.parametrize(
    "subject, cause",
    [
        ("ffn.yaml", "no MLX module or function"),
        (torch.nn.Linear(DIM, DIM), "no MLX module or function"),
        (nn.Linear(5, 5), r"failed on an input of shape \(24, 32\)"),
        (lambda x: None, "must give an MLX array"),
        (lambda x: x[:, :3], r"the block gives \(24, 3\)"),
    ],
)
def test_what_cannot_be_verified(upstream, subject, cause):
    with pytest.raises(bf.BlockforgeError, match=cause):
        bf.verify(subject, *capture(upstream))
