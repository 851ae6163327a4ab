"""Blocks with LoRA, dropout and other steps that the kernels run in part, or not at all."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import pytest
from cpu.support import in_plain_mlx
from mlx_lm.models.phi3 import MLP as FusedMLP
from mlx_lm.models.switch_layers import SwitchGLU
from mlx_lm.tuner.dora import DoRALinear
from mlx_lm.tuner.lora import LoRALinear, LoRASwitchLinear
from nn.support import GATED, assert_close

import blockforge as bf
from blockforge.cpu import choice
from blockforge.plain_mlx import parts
from blockforge.plain_mlx.copies import with_parameters

ALL = ("gate_proj", "up_proj", "down_proj")


def wrapped(block, names=ALL, wrapper=LoRALinear, **options):
    block.freeze()
    for name in names:
        block[name] = layer = wrapper.from_base(block[name], **{"r": 3, "scale": 0.7} | options)
        layer.lora_b = mx.random.normal(layer.lora_b.shape)
    return block


def gated(**fields):
    return bf.build(GATED, dim=32, **fields)


def fused():
    model = nn.Sequential(FusedMLP(32, 48))
    bf.patch(model)
    return wrapped(model.layers[0], ["gate_up_proj", "down_proj"])


# Each with the number of kernel calls in its forward pass.
BLOCKS = {
    "lora": (lambda: wrapped(gated(bias=True)), 1),
    "one lora": (lambda: wrapped(gated(), ["up_proj"], r=20), 1),
    "quantized lora": (lambda: wrapped(gated(quantization={"group_size": 32})), 1),
    "mxfp4 lora": (lambda: wrapped(gated(quantization={"mode": "mxfp4"})), 1),
    "lora and its base trained": (lambda: wrapped(gated()).unfreeze(), 1),
    "lora with dropout": (lambda: wrapped(gated(), dropout=0.5), 3),
    "fused lora": (fused, 2),
    "dora": (lambda: wrapped(gated(), ["up_proj"], DoRALinear), 2),
    "dropout": (lambda: gated(dropout=0.5), 3),
    "inner norm": (lambda: gated(inner_norm={"type": "layer", "eps": 1e-5}), 3),
    "callable": (lambda: bf.FeedForward(32, activation=nn.PReLU()), 2),
}


def results_and_gradients(block, x, *others):
    def loss(weights, x):
        return mx.sin(with_parameters(block, weights)(x, *others)).sum()

    mx.random.seed(1)
    return [block(x, *others), mx.grad(loss, (0, 1))(block.trainable_parameters(), x)]


@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize("kind", BLOCKS)
def test_each_known_projection_runs_on_the_kernels(kind, tokens, kernels):
    make, calls = BLOCKS[kind]
    block, x = make(), mx.random.normal((tokens, 32))
    found = results_and_gradients(block, x)
    assert (len(kernels.forward), len(kernels.backward)) == (2 * calls, calls)
    assert_close(found, in_plain_mlx(results_and_gradients, block, x))
    assert bool(bf.uses_kernels(block, x)) == (kind != "dora")


@pytest.mark.parametrize("kind", ["lora with dropout", "fused lora", "dora", "inner norm"])
def test_the_activation_between_single_layers_runs_on_the_kernels(kind, monkeypatch):
    from blockforge.cpu import steps

    block, x = BLOCKS[kind][0](), mx.random.normal((4, 32))
    outputs, run = [], steps._run
    monkeypatch.setattr(steps, "_run", lambda *a: (outputs.append(a[-1]), run(*a))[1])
    found = results_and_gradients(block, x)
    bf.uses_kernels(block, x)  # a dry run adds none
    assert outputs == [1, 1, 2]
    assert_close(found, in_plain_mlx(results_and_gradients, block, x))


def test_activations_that_are_left_to_mlx(monkeypatch):
    def is_taken(*arrays, block=None):
        return callable(choice.activation_call((block or gated()).activation_step, arrays))

    x = mx.ones((2, 32))
    assert is_taken(x, x)
    assert not is_taken(x, x[:1]) and not is_taken(x, x.astype(mx.bfloat16))
    assert not is_taken(*[x.astype(mx.float64)] * 2)
    assert not is_taken(*[x[:, :31]] * 2)  # the last vector would reach past the arrays' ends
    assert not is_taken(x, block=BLOCKS["callable"][0]())
    monkeypatch.setattr(choice, "FEWEST_ACTIVATIONS", x.size + 1)
    assert not is_taken(x, x)


def test_an_activation_takes_cotangents_from_vmap():
    from blockforge.cpu.steps import activate_differentiably

    step, arrays = gated().activation_step, list(mx.random.normal((2, 4, 32)))
    cotangents = mx.random.normal((3, 4, 32))

    def gradients(function):
        return mx.vmap(lambda cotangent: mx.vjp(function, arrays, [cotangent])[1])(cotangents)

    found = gradients(lambda *a: activate_differentiably(step, *a))
    assert_close(found, gradients(lambda *a: step(mx, *a)))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_a_16_bit_activation_is_rounded_once(dtype):
    from blockforge.cpu.steps import activate_differentiably

    def with_gradients(function, *arrays):
        return mx.vjp(function, arrays[:2], arrays[2:])

    step, arrays = gated().activation_step, list(mx.random.normal((3, 300, 32)).astype(dtype))
    found = with_gradients(lambda *a: activate_differentiably(step, *a), *arrays)
    exact = with_gradients(lambda *a: step(mx, *a), *(one.astype(mx.float32) for one in arrays))
    assert {one.dtype for part in found for one in part} == {dtype}
    assert_close(found, exact, 1e-5 + mx.finfo(dtype).eps / 2)


@pytest.mark.parametrize("kind", ["dora", "inner norm", "callable"])
def test_a_long_sequence_in_parts(kind, kernels, monkeypatch):
    block, x = BLOCKS[kind][0](), mx.random.normal((2, 600, 32))
    expected = in_plain_mlx(results_and_gradients, block, x)
    monkeypatch.setattr(parts, "ON_CPU", parts.ON_CPU._replace(fewest_hidden_bytes=1))
    assert_close(results_and_gradients(block, x), expected)
    assert len(kernels.backward) > BLOCKS[kind][1]


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_jvp_second_derivatives_and_other_threads(kind):
    block, x = BLOCKS[kind][0](), mx.random.normal((4, 32))
    mx.eval(block.state, x)

    def derivatives():
        slope = mx.grad(lambda x: mx.sin(block(x)).sum())
        return [mx.jvp(block, [x], [x])[1], mx.grad(lambda x: slope(x).square().sum())(x), slope(x)]

    def in_thread():
        mx.eval(found := derivatives())
        return found

    expected = in_plain_mlx(derivatives)
    assert_close(derivatives(), expected)
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(in_thread).result(), expected)


def test_a_loras_scale_and_mode_are_read_on_each_call():
    block, x = wrapped(gated(), dropout=0.5), mx.ones((2, 32))
    block.eval()
    for scale in (0.7, -2, 0):
        block.up_proj.scale = scale
        assert_close(block(x), in_plain_mlx(block, x))


def test_a_lora_of_rank_0_adds_nothing():
    block, x = gated(), mx.ones((2, 32))
    expected = block(x)
    assert_close(wrapped(block, ["up_proj"], r=0)(x), expected)


def test_a_float32_lora_leaves_a_16_bit_block_its_dtype():
    block, x = wrapped(gated(dtype="bfloat16")), mx.random.normal((20, 32)).astype(mx.bfloat16)
    y, (gradients, _) = results_and_gradients(block, x)
    assert (y.dtype, gradients["up_proj"]["lora_a"].dtype) == (mx.bfloat16, mx.float32)
    assert_close(y, in_plain_mlx(block, x.astype(mx.float32)), 2**-7)


@pytest.mark.parametrize("tokens", [2, 40])
def test_experts_with_lora(tokens, kernels):
    model = nn.Sequential(SwitchGLU(32, 48, 4))
    bf.patch(model)
    experts = wrapped(model.layers[0], ["up_proj"], LoRASwitchLinear)
    x, chosen = mx.random.normal((tokens, 32)), mx.random.randint(0, 4, (tokens, 2))
    found = results_and_gradients(experts, x, chosen)
    assert (len(kernels.forward), len(kernels.backward)) == (6, 3)
    assert_close(found, in_plain_mlx(results_and_gradients, experts, x, chosen))


def test_a_gradient_does_not_run_the_last_projection_again(monkeypatch):
    from blockforge.cpu.kernels import pool
    from blockforge.cpu.kernels.many_tokens import Format, Tiling, panel_kernel
    from blockforge.cpu.kernels.vectors import WIDTH

    programs, run = [], pool.run
    monkeypatch.setattr(pool, "run", lambda jobs, at: (programs.append(jobs), run(jobs, at)))
    mx.grad(lambda x: gated().freeze()(x).sum())(mx.ones((40, 32)))
    forward = panel_kernel(Format(0), Tiling(WIDTH, False, False)).address.to_bytes(8, "little")
    assert [jobs.count(forward) for jobs in programs] == [3, 2]
