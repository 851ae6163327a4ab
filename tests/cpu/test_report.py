import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.switch_layers import SwitchGLU
from mlx_lm.tuner.dora import DoRALinear
from nn.support import GATED, KINDS, MOE, RESIDUAL

import blockforge as bf
from blockforge.cpu import choice
from blockforge.plain_mlx import parts


@pytest.mark.parametrize(
    ("spec", "paths"),
    [
        (GATED, {""}),
        (RESIDUAL, {"ffn"}),
        (RESIDUAL | {"ffn": MOE}, {"ffn.router", "ffn.experts", "ffn.shared", "ffn.shared_gate"}),
    ],
)
def test_it_covers_each_part_and_runs_none(spec, paths, kernels):
    block, x = bf.build(spec, dim=32), mx.ones((3, 32))
    report = bf.uses_kernels(block, x)
    assert (bool(report), report.reason, report.parts) == (True, None, dict.fromkeys(paths))
    assert str(report).endswith("the CPU kernels")
    assert not kernels.forward
    block(x)
    assert len(kernels.forward) == len(paths)


def with_dora():
    block = bf.build(GATED, dim=32)
    block.up_proj = DoRALinear.from_base(block.up_proj)
    return block


@pytest.mark.parametrize(
    ("make", "dtype", "cause"),
    [
        (lambda: bf.build(GATED, dim=32), mx.float64, "float64"),
        (lambda: nn.Linear(32, 32), mx.float32, "bf.patch"),
    ],
)
def test_it_names_the_cause(make, dtype, cause, kernels):
    block, x = make(), mx.ones((3, 32), dtype)
    report = bf.uses_kernels(block, x)
    assert not report and cause in report.reason
    assert str(report).endswith(f"plain MLX, because {report.reason}")
    block(x)
    assert not kernels.forward


def test_it_follows_the_switch_and_the_transform_around_it(monkeypatch):
    block, x, reasons = bf.build(GATED, dim=32), mx.ones((3, 32)), []

    def ask(x):
        reasons.append(bf.uses_kernels(block, x).reason)
        return x.sum()

    mx.grad(ask)(x), mx.vmap(ask)(x)
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")
    ask(x)
    assert reasons == [None, "the call is inside mx.compile or mx.vmap", "BLOCKFORGE_KERNELS is 0"]


def test_a_small_part_is_listed_but_only_another_cause_makes_it_false(monkeypatch):
    monkeypatch.setattr(choice, "FEWEST_PRODUCTS", 1000)
    block, x = bf.build(MOE, dim=32), mx.ones((1, 32))
    report = bf.uses_kernels(block, x)
    assert report
    assert str(report).splitlines() == [
        f"router, shared_gate: plain MLX, because {choice.TOO_SMALL}",
        "experts, shared: the CPU kernels",
    ]
    block.shared = with_dora()
    assert bf.uses_kernels(block, x).reason.startswith("shared.up_proj: the kernels don't know")
    assert bf.uses_kernels(bf.SwiGLU(2), mx.ones(2)).reason == choice.TOO_SMALL


def test_a_patched_model():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [SwitchGLU(32, 32, 4) for _ in range(6)]

        def __call__(self, x):
            return sum(layer(x, mx.array([[0, 1]])) for layer in self.layers)

    model = Model()
    bf.patch(model)
    report = bf.uses_kernels(model, mx.ones((1, 32)))
    assert str(report) == "layers.0, layers.1, layers.2, layers.3 and 2 more: the CPU kernels"


@pytest.mark.parametrize("kind", KINDS)
def test_asking_about_a_long_sequence_computes_nothing(kind, monkeypatch):
    monkeypatch.setattr(parts, "ON_CPU", parts.Policy(1, 4, 16))
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")
    block = bf.build(KINDS[kind], dim=32)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    assert not bf.uses_kernels(block, mx.ones((2**15, 32)))
    assert mx.get_peak_memory() - before < 2**16


def test_asking_leaves_the_next_dropout_mask_alone():
    block, x = bf.build(GATED, dim=32, dropout=0.5), mx.ones(32)
    mx.random.seed(1)
    expected = block(x)
    mx.random.seed(1)
    bf.uses_kernels(block, x)
    assert mx.array_equal(block(x), expected)


@pytest.mark.parametrize(
    ("block", "x", "cause"), [("t5-small", mx.ones(2), "a block"), (bf.SwiGLU(2), [1], "mx.array")]
)
def test_mistakes_name_their_cause(block, x, cause):
    with pytest.raises(bf.BlockforgeError, match=cause):
        bf.uses_kernels(block, x)
