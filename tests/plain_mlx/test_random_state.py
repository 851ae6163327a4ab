"""With an MLX in which a draw can't be told from the key's identity, the numbers stay right."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_arsenal.ffn import SwiGLU
from mlx_lm.tuner.lora import LoRALinear
from nn.support import PLAIN

import blockforge as bf
from blockforge.plain_mlx import parts
from blockforge.plain_mlx.random_state import draws_replace_the_key


@pytest.fixture(autouse=True)
def checked_afresh():
    draws_replace_the_key.cache_clear()
    yield
    draws_replace_the_key.cache_clear()


@pytest.fixture
def key_that_stays(monkeypatch):
    monkeypatch.setattr(mx.random, "state", [mx.random.key(0)])


def test_the_check_leaves_the_random_numbers_alone():
    mx.random.seed(2**40 + 3)
    expected = mx.random.uniform()
    mx.random.seed(2**40 + 3)
    assert draws_replace_the_key()
    assert mx.random.uniform() == expected


def test_the_check_passes_inside_a_compiled_training_step():
    seen = []

    def step(x):
        seen.append(draws_replace_the_key())
        return x + mx.random.uniform()

    compiled = mx.compile(step, inputs=[mx.random.state], outputs=[mx.random.state])
    assert compiled(mx.array(0.0)) != compiled(mx.array(0.0))
    assert all(seen)


def test_a_gradient_in_parts_keeps_the_mask_of_the_forward_pass(key_that_stays, monkeypatch):
    for policy in ("ON_CPU", "TRANSFORMED_ON_GPU"):
        monkeypatch.setattr(parts, policy, parts.Policy(1, 4, 16))
    block, x = bf.build(PLAIN, dim=1, inner_dim=1, bias=False), mx.ones((40, 1))
    block.proj_out = LoRALinear.from_base(block.proj_out, r=1, dropout=0.5)
    block.apply(mx.ones_like)
    with pytest.warns(UserWarning, match="more memory"):
        (y,), (gradient,) = mx.vjp(block, [x], [x])
    assert gradient.tolist() == y.tolist()


def test_patch_leaves_a_module_that_may_be_random(key_that_stays):
    model = nn.Sequential(SwiGLU(8))
    with pytest.warns(UserWarning, match="swaps nothing"):
        report = bf.patch(model)
    assert not report.swapped
    assert "can't tell whether it draws random numbers" in report.left["layers.0"]
