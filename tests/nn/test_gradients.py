"""Gradients that must be right and lean on the kernels, in parts and in plain MLX alike."""

import re
from io import StringIO

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.tuner.lora import LoRALinear
from nn.support import GATED, KINDS, MOE, assert_close

import blockforge as bf
from blockforge.nn.formula import ActivationStep
from blockforge.plain_mlx import parts, primitives
from blockforge.plain_mlx.copies import with_parameters

PACKED = {"group_size": 32}


@pytest.fixture(params=["whole", "in parts"])
def any_length(request, monkeypatch):
    if request.param == "in parts":
        for policy in ("ON_CPU", "ON_GPU", "TRANSFORMED_ON_GPU"):
            monkeypatch.setattr(parts, policy, parts.Policy(1, 4, 16))


def by_hand(block, x):
    gate = block.gate_proj(x)
    return block.down_proj(gate * mx.sigmoid(gate) * block.up_proj(x))


def slope_of(function):
    return mx.grad(lambda x: mx.sin(function(x)).sum())


def penalty_of(function):
    return mx.grad(lambda x: slope_of(function)(x).square().sum())


WIDE = GATED | {"inner_dim": 512}
WIDE_MOE = MOE | {"expert": WIDE, "shared": WIDE}
MANY_EXPERTS = MOE | {"num_experts": 1024, "expert": GATED | {"inner_dim": 1}}


@pytest.mark.parametrize(
    ("spec", "quantization"),
    [(WIDE, None), (WIDE, PACKED), (WIDE_MOE, None), (WIDE_MOE, PACKED), (MANY_EXPERTS, None)],
    ids=["dense", "quantized", "experts", "quantized experts", "router"],
)
def test_frozen_weights_get_no_gradient(spec, quantization, any_length):
    block, x = bf.build(spec, dim=512, quantization=quantization).freeze(), mx.ones((8, 512))
    mx.eval(block.state, slope_of(block)(x))
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(slope_of(block)(x))
    assert mx.get_peak_memory() - before < 512 * 512 * 4  # one gradient of the smallest matrix


def test_frozen_gradients_are_right_to_the_second_order_if_asked_for(any_length):
    block = bf.build(
        GATED, dim=32, bias=True, quantization=PACKED | {"overrides": {"up_proj": False}}
    )
    block.freeze().up_proj.unfreeze(keys="bias")
    asked = {"up_proj": dict(block.up_proj), "down_proj": {"scales": block.down_proj.scales}}
    x = mx.random.normal((9, 32))

    def derivatives(call):
        def loss(weights, x):
            x = 2 * x
            x += call(with_parameters(block, weights), x)  # in place, as models do
            return mx.sin(x).sum()

        def mixed(x):
            return mx.grad(loss)(asked, x)["up_proj"]["weight"].square().sum()

        def mixed_back(up):
            return mx.grad(loss, 1)({"up_proj": up}, x).square().sum()

        first = mx.grad(loss, (0, 1))(asked, x)
        return [first, mx.grad(mixed)(x), mx.grad(mixed_back)(asked["up_proj"])]

    assert_close(derivatives(lambda block, x: block(x)), derivatives(by_hand))


def test_a_frozen_mixture_gives_the_gradients_of_a_trainable_one(any_length):
    block, x = bf.build(MOE, dim=32), mx.random.normal((9, 32))
    weights = block.trainable_parameters()
    gradients = mx.grad(lambda w, x: mx.sin(with_parameters(block, w)(x)).sum(), (0, 1))
    expected = gradients(weights, x)
    block.freeze()
    assert_close(gradients(weights, x), expected)


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("shape", [(32,), (9, 32)])
def test_derivatives_of_a_quantized_block(mode, shape, any_length):
    block = bf.build(GATED, dim=32, quantization=PACKED if mode == "affine" else {"mode": mode})
    x = mx.random.normal(shape)

    def derivatives(call):
        return [slope_of(call)(x), penalty_of(call)(x), mx.jvp(call, [x], [x])]

    assert_close(derivatives(block), derivatives(lambda x: by_hand(block, x)))


def test_the_gradient_through_a_16_bit_quantized_mixture(any_length):
    block = bf.build(MOE, dim=32, dtype="bfloat16", quantization=PACKED)
    x = mx.random.normal((8, 32)).astype(mx.bfloat16)
    slope = slope_of(block)(x)
    block.set_dtype(mx.float32)
    assert_close(slope, slope_of(block)(x.astype(mx.float32)), 8 * mx.finfo(mx.bfloat16).eps)


@pytest.mark.parametrize("change", ["mode", "LoRA scale"])
def test_derivatives_are_those_of_the_block_as_it_was_called(change, any_length):
    block, x = bf.build(GATED, dim=32, dropout=0.5).eval(), mx.random.normal((9, 32))
    if change == "LoRA scale":
        block.up_proj = LoRALinear.from_base(block.up_proj, scale=1.0)
        block.up_proj.lora_b += 0.1

    def call_and_change(x):
        block.eval().up_proj.scale = 1.0
        y = block(x)
        block.train().up_proj.scale = 5.0
        return y

    def derivatives(call):
        return [slope_of(call)(x), mx.jvp(call, [x], [x])]

    expected = derivatives(lambda x: by_hand(block, x))
    assert_close(derivatives(call_and_change), expected)


def test_a_layer_may_use_an_array_that_is_no_parameter(any_length):
    class Steered(nn.Linear):
        def __call__(self, x):
            return super().__call__(x) * self._strength

    block, x = bf.build(GATED, dim=32), mx.random.normal((9, 32))
    block.up_proj = Steered(32, 64)

    def loss(strength, call):
        block.up_proj._strength = strength
        return mx.sin(call(x)).sum()

    expected = mx.grad(loss)(mx.array(2.0), lambda x: by_hand(block, x))
    assert_close(mx.grad(loss)(mx.array(2.0), block), expected)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::-1]], ids=["whole", "strided"])
def test_a_call_after_a_nested_gradient_keeps_the_outer_graph(view, any_length):
    block, x = bf.build(GATED, dim=32), mx.random.normal((9, 32))

    def with_penalty(weight, call):
        slope = mx.grad(lambda x: call(x @ weight).sum())(x)
        return slope.square().sum() + call(view(2 * x @ weight)).square().sum()

    weight = mx.random.normal((32, 32))
    expected = mx.grad(with_penalty)(weight, lambda x: by_hand(block, x))
    assert_close(mx.grad(with_penalty)(weight, block), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_no_tokens_give_zero_gradients(kind):
    block, x = bf.build(KINDS[kind], dim=32), mx.zeros((2, 0, 32))
    balance = getattr(block, "load_balancing_loss", lambda x: 0)
    loss, gradients = nn.value_and_grad(block, lambda: block(x).sum() + balance(x))()
    assert loss.item() == 0
    assert_close(gradients, nn.utils.tree_map(mx.zeros_like, block.trainable_parameters()), 0)
    assert_close(slope_of(block)(x), x)


@pytest.mark.parametrize("kind", KINDS)
def test_no_tokens_reach_no_matmul(kind):
    """MLX's crashes the process on large strided weights."""
    graph = StringIO()
    mx.export_to_dot(graph, bf.build(KINDS[kind], dim=32)(mx.zeros((0, 32))))
    assert "label" in graph.getvalue()
    assert not re.search("Matmul|MM", graph.getvalue())


def test_shapeless_compilation_of_any_length_and_of_a_constant_input(any_length):
    block, constant = bf.build(GATED, dim=32), mx.random.normal((9, 32))
    expected = by_hand(block, constant).sum(axis=0)
    mx.eval(block.state, constant, expected)
    compiled = mx.compile(lambda x: block(x) + block(constant).sum(axis=0), shapeless=True)
    for tokens in (20, 3):
        x = mx.random.normal((tokens, 32))
        assert_close(compiled(x), by_hand(block, x) + expected)


def test_a_broken_cpu_compiler_is_noticed_after_a_call_on_a_gpu(monkeypatch):
    def broken(*_arrays):
        raise RuntimeError("failed to compile")

    step, x = ActivationStep("relu", gated=True, clamp=123.0), mx.ones(2)
    primitives._fused.cache_clear()
    with monkeypatch.context() as on_gpu:
        on_gpu.setattr(mx, "default_device", lambda: mx.gpu)
        on_gpu.setattr(mx, "compile", lambda *_, **__: broken)
        with pytest.raises(RuntimeError):
            primitives.elementwise(step, x, x)
        on_gpu.setattr(mx, "default_device", lambda: mx.cpu)
        assert primitives.elementwise(step, x, x).tolist() == [1, 1]
    primitives._fused.cache_clear()
