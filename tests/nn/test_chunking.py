import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.tuner.lora import LoRALinear
from nn.support import GATED, KINDS, PLAIN, assert_close

import blockforge as bf
from blockforge.nn import chunking


@pytest.fixture
def in_parts(monkeypatch):
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")

    def start():
        for policy in ("ON_CPU", "ON_GPU", "TRANSFORMED_ON_GPU"):
            monkeypatch.setattr(chunking, policy, chunking.Policy(1, 4, 16))

    return start


def with_lora():
    block = bf.build(GATED, dim=32, quantization={"group_size": 32})
    block.up_proj = LoRALinear.from_base(block.up_proj)
    block.up_proj.lora_b += 0.01
    return block


MAKERS = {kind: lambda spec=spec: bf.build(spec, dim=32) for kind, spec in KINDS.items()}
MAKERS |= {"lora": with_lora, "callable": lambda: bf.GatedFFN(32, gate_activation=mx.tanh)}


@pytest.mark.parametrize("kind", MAKERS)
def test_parts_change_no_value_and_no_derivative(kind, in_parts):
    block, x = MAKERS[kind](), mx.random.normal((2, 11, 32))
    slope = mx.grad(lambda x: block(x).square().sum())

    def results():
        found = [block(x), slope(x), nn.value_and_grad(block, lambda: block(x).square().sum())()]
        if kind in ("gated", "callable"):
            second = mx.grad(lambda x: slope(x).square().sum())
            found += [mx.vmap(slope)(x), mx.jvp(slope, [x], [x]), mx.compile(lambda x: slope(x))(x)]
            found += [mx.vmap(block)(x), mx.jvp(block, [x], [x]), second(x), mx.compile(block)(x)]
        return found

    whole = results()
    in_parts()
    assert_close(results(), whole)


def test_the_gradient_uses_the_dropout_mask_of_the_forward_pass(in_parts):
    in_parts()
    block = bf.build(PLAIN, dim=1, inner_dim=1, bias=False, dropout=0.5)
    block.apply(mx.ones_like)
    x = mx.ones((40, 1))
    (y,), (gradient,) = mx.vjp(block, [x], [x])
    assert gradient.tolist() == y.tolist()


def test_the_hidden_values_are_never_all_in_memory(in_parts):
    in_parts()
    block, x = bf.build(PLAIN, dim=2, inner_dim=512), mx.ones((8192, 2))
    mx.eval(block(x[:64]), x)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(block(x))
    assert mx.get_peak_memory() - before < 8192 * 512 * 4 / 4
