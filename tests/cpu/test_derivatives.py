from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import pytest
from cpu.support import in_plain_mlx
from mlx.utils import tree_flatten
from nn.support import GATED, KINDS, MOE, RESIDUAL, assert_close

import blockforge as bf
from blockforge.nn.ffn import FFN
from blockforge.plain_mlx.copies import with_parameters
from blockforge.plain_mlx.tracing import in_transform


def assert_same_as_plain_mlx(function, tolerance=1e-5):
    ours, expected = function(), in_plain_mlx(function)
    assert all(array.any() for _, array in tree_flatten([expected])), "a zero would prove nothing"
    assert_close(ours, expected, tolerance)


def loss_of(block):
    return lambda weights, x: mx.sin(with_parameters(block, weights)(x)).sum()


SPECS = KINDS | {
    "odd": GATED | {"inner_dim": 301, "dim_out": 7, "bias": True, "activation": "gelu"},
    "clamped after": GATED | {"clamp": 0.2, "clamp_on": "activation"},
    "clamped": GATED | {"clamp": 0.5, "up_offset": 1, "activation": "quick_gelu"},
    "quantized": GATED | {"bias": True, "quantization": {"group_size": 32}},
    "quantized moe": MOE | {"quantization": {"group_size": 32}},
}


@pytest.mark.parametrize("kind", SPECS)
@pytest.mark.parametrize("tokens", [1, 300])
def test_gradients(kind, tokens, kernels):
    block, x = bf.build(SPECS[kind], dim=32), mx.random.normal((tokens, 32))
    weights = block.trainable_parameters()
    assert_same_as_plain_mlx(lambda: mx.grad(loss_of(block), (0, 1))(weights, x))
    assert set(kernels.backward) == set(kernels.forward) != set()


@pytest.mark.parametrize(
    "quantization",
    [{}, {"bits": 8, "group_size": 128}, {"bits": 3}, {"mode": "mxfp4"}, {"mode": "nvfp4"}],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 20])
def test_gradients_through_quantized_layers_of_many_groups_and_tasks(quantization, tokens):
    """A task's share of a transposed row can begin within a group."""
    block = bf.build(GATED, dim=384, inner_dim=384, quantization=quantization)
    x = mx.random.normal((tokens, 384))
    assert_same_as_plain_mlx(lambda: mx.grad(lambda x: mx.sin(block(x)).sum())(x))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_16_bit_gradients_are_rounded_once(dtype):
    block = bf.build(GATED, dim=32, dtype=dtype)
    x, cotangent = mx.random.normal((2, 300, 32)).astype(dtype)

    def gradients(x):
        return nn.value_and_grad(block, lambda: (block(x) * cotangent).sum())()[1]

    ours = gradients(x)
    assert ours["up_proj"]["weight"].dtype == dtype
    block.set_dtype(mx.float32)
    assert_close(ours, in_plain_mlx(gradients, x.astype(mx.float32)), mx.finfo(dtype).eps)


def test_gradients_of_frozen_weights_and_scales_are_there_if_asked_for():
    overrides = {"up_proj": False}
    block = bf.build(
        GATED, dim=32, quantization={"group_size": 32, "overrides": overrides}
    ).freeze()
    asked = {"up_proj": dict(block.up_proj), "down_proj": {"scales": block.down_proj.scales}}
    x = mx.random.normal((9, 32))
    assert_same_as_plain_mlx(lambda: mx.grad(loss_of(block))(asked, x))


def test_a_fused_gate_and_up():
    layers = {"both": nn.Linear(32, 2 * 37), "down": nn.Linear(37, 32)}
    block = FFN(bf.build(GATED, dim=32, inner_dim=37).spec, layers)
    for x in (mx.random.normal((1, 32)), mx.random.normal((20, 32))):
        step = nn.value_and_grad(block, lambda x: mx.sin(block.forward(x)).sum())
        assert_same_as_plain_mlx(lambda x=x, step=step: step(x))


def test_the_second_derivative_through_a_quantized_mixture():
    block, x = bf.build(SPECS["quantized moe"], dim=32), mx.random.normal((9, 32))
    slope = mx.grad(lambda x: mx.sin(block(x)).sum())
    assert_same_as_plain_mlx(lambda: mx.grad(lambda x: slope(x).square().sum())(x))


@pytest.mark.parametrize("tokens", [9, 1100])
def test_a_call_in_another_thread_is_no_constant(tokens):
    block, x = bf.build(GATED, dim=32), mx.random.normal((tokens, 32))
    weights = block.parameters()
    mx.eval(weights, x)

    def loss(weights, x, call):
        x = 2 * x
        mx.eval(x)  # or else no other thread could use it
        return call(with_parameters(block, weights), x).sum()

    expected = in_plain_mlx(mx.grad(loss, (0, 1)), weights, x, lambda block, x: block(x))
    with ThreadPoolExecutor(1) as thread:
        found = mx.grad(loss, (0, 1))(weights, x, lambda *job: thread.submit(*job).result())
    assert_close(found, expected)


@pytest.mark.parametrize("placement", ["pre", "sandwich"])
@pytest.mark.parametrize("ffn", [GATED, MOE], ids=["gated", "moe"])
def test_a_residual_block_in_another_thread_gives_the_gradient_or_mlxs_error(
    ffn, placement, kernels
):
    block = bf.build(RESIDUAL | {"ffn": ffn, "placement": placement}, dim=32)
    mx.eval(block.state, x := mx.random.normal((9, 32)))

    def loss(x):
        mx.eval(x)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(block, x).result().sum()

    try:
        mx.eval(found := mx.grad(loss)(x))
    except RuntimeError as error:
        assert "no Stream" in str(error) and kernels.forward
        kernels.is_strict = False  # the error may come before any gradient is computed
    else:
        assert_close(found, in_plain_mlx(mx.grad(lambda x: block(x).sum()), x))


def test_a_worker_thread_frees_what_came_before_a_residual_block():
    def leak():
        block, state = bf.build(RESIDUAL, dim=32), mx.zeros((2**13, 32))
        mx.eval(block.state, state)
        before = mx.get_active_memory()
        for _ in range(20):
            state = mx.sin(state) + mx.cos(state)
            mx.eval(block(state[:9]))
        return (mx.get_active_memory() - before) / state.nbytes

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(leak).result() < 3


@pytest.mark.parametrize("wrap", [lambda loss: loss, mx.checkpoint], ids=["as is", "checkpoint"])
def test_gradients_that_are_constants_of_a_compiled_function(wrap):
    block, x = bf.build(GATED, dim=64), mx.random.normal((520, 64))  # beyond a small allocation
    gradients = mx.grad(wrap(loss_of(block)), (0, 1))

    def scaled(factor):
        return [factor * array for _, array in tree_flatten(gradients(block.parameters(), x))]

    assert_same_as_plain_mlx(lambda: mx.compile(scaled)(mx.array(2.0)))


def test_transforms_are_noticed_and_plain_calls_are_not():
    def calls():
        seen, x = [], mx.ones(1)

        def note(x):
            seen.append(in_transform())
            return x.sum()

        note(x), mx.grad(note)(x), mx.jvp(note, [x], [x]), mx.vmap(note)(x), mx.compile(note)(x)
        note(x)
        return seen

    assert calls() == [False, True, True, True, True, False]
    with ThreadPoolExecutor() as thread:
        assert thread.submit(calls).result() == calls()
    mx.disable_compile()  # as on a machine with no C++ compiler, where nothing is traced for it
    try:
        assert calls() == [False, True, True, True, False, False]
    finally:
        mx.enable_compile()


def transforms(block, x):
    loss, weights = loss_of(block), block.parameters()

    def of_x(x):
        return loss(weights, x)

    def of_weight(weight):
        return loss({"down_proj": {"weight": weight}}, x)

    def squared_slope(weights, x):
        return mx.grad(loss, 1)(weights, x).square().sum()

    weight, stack = block.down_proj.weight, mx.stack([x, 2 * x])
    return {
        "jvp": lambda: mx.jvp(block, [x], [mx.cos(x)]),
        "jvp of a weight": lambda: mx.jvp(of_weight, [weight], [mx.cos(weight)]),
        "grad of grad": lambda: mx.grad(squared_slope, (0, 1))(weights, x),
        "jvp of grad": lambda: mx.jvp(mx.grad(of_x), [x], [x]),
        "grad of jvp": lambda: mx.grad(lambda x: mx.jvp(of_x, [x], [x])[1][0])(x),
        "vmap of grad": lambda: mx.vmap(mx.grad(of_x))(stack),
        "vmap of cotangents": lambda: mx.vmap(lambda c: mx.vjp(block, [x], [c])[1][0])(stack),
        "vmap of weights": lambda: mx.vmap(of_weight)(mx.stack([weight, 2 * weight])),
        "compile of grad": lambda: mx.compile(lambda x: mx.grad(of_x)(x))(x),
        "checkpoint": lambda: mx.grad(mx.checkpoint(of_x))(x),
        "twice": lambda: mx.grad(lambda w: loss(w, with_parameters(block, w)(x)))(weights),
    }


WITH_GRADIENT_KERNELS = {"grad of grad", "jvp of grad", "grad of jvp", "checkpoint", "twice"}


@pytest.mark.parametrize("name", transforms(bf.build(GATED, dim=1), mx.ones(1)))
@pytest.mark.parametrize("frozen", [False, True])
def test_transforms(name, frozen, kernels):
    block = bf.build(GATED, dim=32, bias=True)
    if frozen:
        block.freeze()
    kernels.is_strict = name != "vmap of cotangents"  # its gradient is asked for on placeholders
    assert_same_as_plain_mlx(transforms(block, mx.random.normal((9, 32)))[name])
    assert bool(kernels.backward) == (name in WITH_GRADIENT_KERNELS)


@pytest.mark.parametrize(("tokens", "most"), [(20, 1.2), (300, 1.7)])
def test_a_16_bit_model_does_not_hold_float32_gradients(tokens, most):
    model = nn.Sequential(*(bf.build(GATED, dim=32, inner_dim=4096) for _ in range(6)))
    model.set_dtype(mx.bfloat16)
    x = mx.ones((tokens, 32), mx.bfloat16)
    mx.eval(model.state, x)
    size, before = sum(a.nbytes for _, a in tree_flatten(model.state)), mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(nn.value_and_grad(model, lambda: model(x).sum())())
    assert mx.get_peak_memory() - before < most * size
