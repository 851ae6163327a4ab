import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.tuner.lora import LoRALinear
from nn.support import GATED, KINDS, PLAIN, assert_close

import blockforge as bf
from blockforge.plain_mlx import parts
from blockforge.plain_mlx.copies import with_parameters


@pytest.fixture
def in_parts(monkeypatch):
    def start():
        for policy in ("ON_CPU", "ON_GPU", "TRANSFORMED_ON_GPU"):
            monkeypatch.setattr(parts, policy, parts.Policy(1, 4, 16))

    return start


def with_lora():
    block = bf.build(GATED, dim=32, quantization={"group_size": 32})
    block.up_proj = LoRALinear.from_base(block.up_proj)
    block.up_proj.lora_b += 0.01
    return block


MAKERS = {kind: lambda spec=spec: bf.build(spec, dim=32) for kind, spec in KINDS.items()}
MAKERS |= {"inner_norm": lambda: bf.build(GATED, dim=32, inner_norm={"type": "layer", "eps": 1})}
MAKERS |= {"lora": with_lora, "callable": lambda: bf.GatedFFN(32, gate_activation=mx.tanh)}


@pytest.mark.parametrize("kind", MAKERS)
def test_parts_change_no_value_and_no_derivative(kind, in_parts):
    block, x = MAKERS[kind](), mx.random.normal((2, 11, 32))
    slope = mx.grad(lambda x: block(x).square().sum())

    def results():
        found = [block(x), slope(x), nn.value_and_grad(block, lambda: block(x).square().sum())()]
        if kind in ("gated", "callable", "inner_norm"):
            second = mx.grad(lambda x: slope(x).square().sum())
            found += [mx.vmap(slope)(x), mx.jvp(slope, [x], [x]), mx.compile(lambda x: slope(x))(x)]
            found += [mx.vmap(block)(x), mx.jvp(block, [x], [x]), second(x), mx.compile(block)(x)]
        return found

    whole = results()
    in_parts()
    assert_close(results(), whole)


def test_mapping_over_the_last_weight_alone(in_parts):
    block, x = bf.build(GATED, dim=8), mx.random.normal((20, 8))

    @mx.grad
    def slope(weight):
        return mx.sin(with_parameters(block, {"down_proj": {"weight": weight}})(x)).sum()

    weights = mx.random.normal((2, 8, 64))
    whole = mx.stack(list(map(slope, weights)))
    in_parts()
    assert_close(mx.vmap(slope)(weights), whole)


def test_a_layer_that_records_its_input_sees_every_token(in_parts):
    class Counting(nn.Linear):
        tokens = 0

        def __call__(self, x):
            self.tokens += len(x)
            return super().__call__(x)

    in_parts()
    block = bf.build(GATED, dim=8)
    block.down_proj = Counting(64, 8)
    block(mx.ones((40, 8)))
    assert block.down_proj.tokens == 40


class Masked(nn.Linear):
    def __call__(self, x):
        return super().__call__(x) * mx.random.bernoulli(0.5, x.shape)


LAST_LAYERS = {
    "linear": lambda: nn.Linear(1, 1, bias=False),
    "masked": lambda: Masked(1, 1, bias=False),
    "lora": lambda: LoRALinear(1, 1, r=1, dropout=0.5),
}


@pytest.mark.parametrize(("dropout", "layer"), [(0.5, "linear"), (0, "masked"), (0, "lora")])
def test_the_gradient_uses_the_random_mask_of_the_forward_pass(dropout, layer, in_parts):
    in_parts()
    block = bf.build(PLAIN, dim=1, inner_dim=1, bias=False, dropout=dropout)
    block.proj_out = LAST_LAYERS[layer]()
    block.apply(mx.ones_like)
    x = mx.ones((40, 1))
    (y,), (gradient,) = mx.vjp(block, [x], [x])
    assert gradient.tolist() == y.tolist()


def test_a_gradient_keeps_no_hidden_values(in_parts):
    block, x = bf.build(PLAIN, dim=2, inner_dim=512), mx.ones((4096, 2))
    block.proj_in = LoRALinear.from_base(block.proj_in, r=2)  # with its Dropout of 0
    step = nn.value_and_grad(block, lambda: block(x).square().sum())

    def peak():
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(step())
        return mx.get_peak_memory() - before

    whole = peak()
    in_parts()
    assert peak() < whole / 2


def test_the_hidden_values_are_never_all_in_memory(in_parts):
    in_parts()
    block, x = bf.build(PLAIN, dim=2, inner_dim=512), mx.ones((8192, 2))
    mx.eval(block(x[:64]), x)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(block(x))
    assert mx.get_peak_memory() - before < 8192 * 512 * 4 / 4
