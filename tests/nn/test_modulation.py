"""Residual blocks with a modulation or a layer scale, against the same formula in PyTorch."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten
from nn.support import GATED, MOE, as_float64, assert_close, error
from torch.nn import functional

import blockforge as bf
from blockforge.nn import modulation as steps
from blockforge.plain_mlx import parts

DIM = 32
ALL = ("shift", "scale", "gate")
RMS = {"type": "rms", "eps": 1e-3}


def build(norm=RMS, **fields):
    spec = {"type": "residual", "dim": DIM, "ffn": GATED, "norm": norm, "modulation": ALL}
    block = bf.build(spec | fields)
    for name in block.keys() - {"ffn"}:
        block[name].apply(lambda array: mx.random.normal(array.shape).astype(array.dtype))
    return block


def draw(shape, names=ALL):
    return {name: mx.random.normal(shape) for name in names}


def as_torch(arrays):
    return {key: torch.tensor(as_float64(a), requires_grad=True) for key, a in arrays.items()}


def in_pytorch(spec, weights, x, shift=0, scale=0, gate=1):
    def norm(name, x):
        y = getattr(functional, f"{spec.norm.type}_norm")(x, (DIM,), eps=spec.norm.eps)
        weight = weights.get(f"{name}.weight", 1) + spec.norm.offset
        return y * weight + weights.get(f"{name}.bias", 0)

    def ffn(x):
        gate, up, down = (weights[f"ffn.{name}_proj.weight"].T for name in ("gate", "up", "down"))
        return (functional.silu(x @ gate) * (x @ up)) @ down

    factor = spec.scale * gate * weights.get("layer_scale.weight", 1)
    if spec.placement == "post":
        return norm("norm", x + factor * ffn(x))
    if spec.placement == "output":
        return x + factor * norm("norm", ffn(x))
    branch = ffn(norm("norm", x) * (1 + scale) + shift)
    return x + factor * (norm("out_norm", branch) if spec.placement == "sandwich" else branch)


def expected(block, x, **modulation):
    arrays = as_torch({"x": x} | modulation)
    return in_pytorch(block.spec, as_torch(block.weights()), **arrays).detach().numpy()


@pytest.fixture
def in_parts(monkeypatch):
    for policy in ("ON_CPU", "ON_GPU", "TRANSFORMED_ON_GPU"):
        monkeypatch.setattr(parts, policy, parts.Policy(1, 4, 16))


@pytest.mark.parametrize(
    "fields",
    [
        {"norm": RMS | {"affine": False}},
        {"norm": RMS | {"offset": 1, "bias": True}, "layer_scale": True, "scale": 0.5},
        {"norm": {"type": "layer", "eps": 1e-3}, "modulation": ["shift"]},
        {"norm": {"type": "layer", "eps": 1e-3, "affine": False}, "modulation": ["scale"]},
        {"placement": "sandwich", "layer_scale": True},
        {"placement": "post", "modulation": ["gate"], "layer_scale": True},
        {"placement": "output", "modulation": ["gate"], "layer_scale": True},
        {"modulation": None, "layer_scale": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_long", [False, True])
def test_values_and_gradients(fields, is_long, request):
    if is_long:
        request.getfixturevalue("in_parts")
    block = build(**fields)
    shapes = {"shift": (3, 1, DIM), "scale": (3, 5, DIM), "gate": (1, 5, DIM)}
    inputs = {name: mx.random.normal(shapes[name]) for name in block.spec.modulation_names}
    inputs["x"] = mx.random.normal((3, 5, DIM))
    weights, tensors = as_torch(block.weights()), as_torch(inputs)
    y = in_pytorch(block.spec, weights, **tensors)
    y.sin().sum().backward()

    def loss(inputs):
        return mx.sin(block(**inputs)).sum()

    assert_close(block(**inputs), y.detach().numpy())
    assert_close(mx.grad(loss)(inputs), {key: one.grad.numpy() for key, one in tensors.items()})
    gradients = dict(tree_flatten(nn.value_and_grad(block, loss)(inputs)[1]))
    assert_close(gradients, {key: one.grad.numpy() for key, one in weights.items()})


@pytest.mark.parametrize(
    ("x_shape", "shape", "meant"),
    [
        ((), (DIM,), (DIM,)),
        ((9,), (DIM,), (1, DIM)),
        ((9,), (9, DIM), (9, DIM)),
        ((3, 3), (3, DIM), (3, 1, DIM)),
        ((3, 5), (1, DIM), (1, 1, DIM)),
        ((3, 3), (1, 3, DIM), (1, 3, DIM)),
        ((3, 5), (3, 5, 1), (3, 5, 1)),
        ((3, 3, 3), (3, DIM), (3, 1, 1, DIM)),
        ((2, 3, 4), (2, 1, 4, DIM), (2, 1, 4, DIM)),
        ((2, 3, 4), (1, 3, 1, DIM), (1, 3, 1, DIM)),
        ((2, 0), (2, DIM), (2, 1, DIM)),
    ],
    ids=str,
)
def test_what_each_shape_means_whole_and_in_parts(x_shape, shape, meant, request):
    block, x, given = build(layer_scale=True), mx.random.normal((*x_shape, DIM)), draw(shape)
    y = expected(block, x, **{name: array.reshape(meant) for name, array in given.items()})
    assert_close(block(x, **given), y)
    request.getfixturevalue("in_parts")
    assert_close(block(x, **given), y)


@pytest.mark.parametrize(
    ("x_shape", "shape"),
    [
        ((2, 5), (5, DIM)),  # it would broadcast along the tokens
        ((2, 5, 5), (2, 5, DIM)),
        ((1, 5), (2, 1, DIM)),  # these would enlarge x
        ((1, 5), (2, DIM)),
        ((5,), (1, 5, DIM)),
        ((), (1, DIM)),
        ((2, 5), (2, 3 * DIM)),
        ((2, 5), ()),
    ],
    ids=str,
)
def test_other_shapes_are_refused(x_shape, shape):
    given = draw((DIM,)) | {"scale": mx.ones(shape)}
    with pytest.raises(bf.BlockforgeError) as caught:
        build()(mx.ones((*x_shape, DIM)), **given)
    assert f"scale= has shape {shape}, and x has {(*x_shape, DIM)}; it must be" in str(caught.value)


@pytest.mark.parametrize(
    ("listed", "given", "message"),
    [
        (ALL, {}, r"needs shift= and scale= and gate=, .*\[shift, scale, gate\]"),
        (["shift", "gate"], {"shift": mx.ones(DIM), "gate": None}, "needs gate=,"),
        (["gate"], {"gate": mx.ones(DIM), "scale": mx.ones(DIM)}, r"takes no scale=, .*\[gate\]"),
        (None, {"gate": mx.ones(DIM)}, "takes no gate=, as its spec has no `modulation`"),
        (["gate"], {"gate": 0.5}, "gate= must be an mx.array, not float"),
        (["gate"], {"gate": np.ones(DIM)}, "gate= must be an mx.array, not ndarray"),
        (["gate"], {"gate": mx.ones(DIM, mx.complex64)}, "gate= is complex"),
    ],
)
def test_wrong_arguments_are_named(listed, given, message):
    with pytest.raises(bf.BlockforgeError, match=message):
        build(modulation=listed)(mx.ones((2, DIM)), **given)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
@pytest.mark.parametrize("given_dtype", [None, mx.float32])
def test_sixteen_bits_are_rounded_once_before_the_ffn_and_once_after(dtype, given_dtype):
    block, seen = build(RMS | {"offset": 1}, layer_scale=True, dtype=dtype), []
    x, branch = (mx.random.normal((2, 8, DIM)).astype(dtype) for _ in range(2))
    given = {name: a.astype(given_dtype or dtype) for name, a in draw((2, 1, DIM)).items()}
    block.ffn = lambda x: seen.append(x) or branch
    y = block(x, **given)
    x, branch, weight, layer_scale, shift, scale, gate = map(
        as_float64, (x, branch, block.norm.weight, block.layer_scale.weight, *given.values())
    )
    normed = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-3) * (1 + weight)
    for ours, exact in (
        (seen[0], normed * (1 + scale) + shift),
        (y, x + gate * layer_scale * branch),
    ):
        assert ours.dtype == dtype
        assert (ours == mx.array(exact).astype(dtype)).mean() > 0.99


def test_a_float32_result_stays_float32():
    block = build(ffn=GATED | {"out_dtype": "float32"}, dtype="float16", layer_scale=True)
    assert block(mx.ones((2, DIM), mx.float16), **draw((DIM,))).dtype == mx.float32


def test_the_fused_steps_of_a_gpu_give_the_same(monkeypatch):
    block = build(layer_scale=True, scale=0.5)
    monkeypatch.setattr(steps._Float32Step, "is_worth_fusing", True)
    for shape in (2, 3, DIM), (1, 1, DIM), (2, 1, DIM):
        x, given = mx.random.normal((2, 3, DIM)), draw(shape)
        assert_close(block(x, **given), expected(block, x, **given))


def second_derivative(weights, spec, x, shift, scale, gate):
    """Of the sum of the squared result: by the scale, and then by the gate."""
    scale, gate = (one.clone().requires_grad_() for one in (scale, gate))
    loss = in_pytorch(spec, weights, x, shift, scale, gate).square().sum()
    (slope,) = torch.autograd.grad(loss, scale, create_graph=True)
    return torch.autograd.grad(slope.sum(), gate)[0][:, 0].numpy()


@pytest.mark.parametrize("is_long", [False, True])
def test_compile_vmap_jvp_and_second_derivatives(is_long, request):
    if is_long:
        request.getfixturevalue("in_parts")
    block, x, given = build(layer_scale=True), mx.random.normal((3, 9, DIM)), draw((3, DIM))

    def call(x, shift, scale, gate):
        return block(x, shift=shift, scale=scale, gate=gate)

    arrays = [x, *given.values()]
    tensors = tuple(torch.tensor(as_float64(a.reshape(3, -1, DIM))) for a in arrays)
    weights = as_torch(block.weights())
    y, slope = torch.autograd.functional.jvp(
        lambda *a: in_pytorch(block.spec, weights, *a), tensors, tensors
    )
    second = mx.grad(lambda *a: mx.grad(lambda *a: call(*a).square().sum(), 2)(*a).sum(), 3)
    assert_close(second(*arrays), second_derivative(weights, block.spec, *tensors))
    assert_close(mx.compile(call)(*arrays), y.detach().numpy())
    assert_close(mx.vmap(call)(*arrays), y.detach().numpy())
    assert_close(mx.jvp(call, arrays, arrays)[1][0], slope.detach().numpy())


def test_a_shapeless_trace_serves_other_batches():
    block = build(layer_scale=True)
    mx.eval(block.parameters())
    compiled = mx.compile(lambda x, given: block(x, **given), shapeless=True)
    for shape in (2, 5), (3, 3):
        x, given = mx.random.normal((*shape, DIM)), draw((shape[0], DIM))
        assert_close(compiled(x, given), block(x, **given))


def test_gradients_reach_the_modulation_from_a_worker_thread():
    block, x, given = build(), mx.random.normal((2, 6, DIM)), draw((2, DIM))
    mx.eval(block.parameters(), x, given)
    slope = mx.grad(lambda given: block(x, **given).square().sum())

    def evaluated():
        mx.eval(found := slope(given))
        return found

    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(evaluated).result(), slope(given))


def peak_memory(run):
    mx.eval(run())
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(run())
    return mx.get_peak_memory() - before


@pytest.mark.parametrize("shape", [(DIM,), (4, DIM), (4, 256, DIM)])
def test_a_long_sequence_is_never_held_in_float32(shape, in_parts):
    block = build(dtype="bfloat16", layer_scale=True)
    x, given = mx.ones((4, 256, DIM), mx.bfloat16), draw(shape)
    # The FFN's input, its result and the block's, and room for the parts.
    assert peak_memory(lambda: block(x, **given)) < 4.5 * x.nbytes


def test_a_gradient_keeps_no_float32_copies_of_a_long_sequence(in_parts, monkeypatch):
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")
    block, x = build(dtype="bfloat16"), mx.ones((4, 256, DIM), mx.bfloat16)
    block.ffn, given = mx.negative, draw((4, DIM))

    def peak(layers):
        def loss(x, given):
            for _ in range(layers):
                x = block(x, **given)
            return x.sum()

        return peak_memory(lambda: mx.grad(loss, (0, 1))(x, given))

    assert (peak(24) - peak(8)) / 16 < 4 * x.nbytes


def test_a_mixture_routes_the_modulated_input():
    block, x, given = build(ffn=MOE), mx.random.normal((3, 3, DIM)), draw((3, DIM))
    seen = block.norm(x) * (1 + given["scale"][:, None]) + given["shift"][:, None]
    assert_close(block(x, **given), x + given["gate"][:, None] * block.ffn(seen))
    assert_close(list(block.route(x, **given)), list(block.ffn.route(seen)))
    del given["gate"]
    assert_close(block.load_balancing_loss(x, **given), block.ffn.load_balancing_loss(seen))
    with pytest.raises(bf.BlockforgeError, match="needs shift= and scale=,"):
        block.route(x)


def test_quantizing_casting_and_copying_keep_both_fields():
    block, x, given = build(layer_scale=True), mx.random.normal((2, 3, DIM)), draw((2, DIM))
    y = block(x, **given)
    for twin in pickle.loads(pickle.dumps(block)), copy.deepcopy(block):
        assert twin.spec == block.spec and mx.array_equal(twin(x, **given), y)
    nn.quantize(block, group_size=32, bits=8)
    block.set_dtype(mx.bfloat16)
    assert block.spec.modulation == ALL and block.layer_scale.weight.dtype == mx.bfloat16
    assert {key: a.shape for key, a in block.weights().items()} == block.spec.parameter_shapes()
    assert 0 < error(block(x.astype(mx.bfloat16), **given), y) < 3e-2


def test_a_fresh_layer_scale_is_one():
    block = build(layer_scale=True, dtype="bfloat16")
    block.reset_parameters()
    assert block.layer_scale.weight.dtype == mx.bfloat16 and (block.layer_scale.weight == 1).all()


def test_uses_kernels_takes_the_modulation():
    block, x = build(), mx.ones((2, 64, DIM))
    assert bf.uses_kernels(block, x, **draw((2, DIM))).parts == {
        "ffn": bf.uses_kernels(block.ffn, x).reason
    }
