"""Which modules `patch` takes for ours, on hosts that differ from one by a little."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from patching.support import assert_close

import blockforge as bf


class MLP(nn.Module):
    """`formula(self, x)`, with three layers named as Meta names them."""

    def __init__(self, formula, dim=32, inner_dim=64, **attributes):
        super().__init__()
        self.w1 = nn.Linear(dim, inner_dim)
        self.w2 = nn.Linear(inner_dim, dim)
        self.w3 = nn.Linear(dim, inner_dim)
        self.formula = formula
        for name, value in attributes.items():
            setattr(self, name, value)

    def __call__(self, x):
        return self.formula(self, x)


def gated(between, **arguments):
    return MLP(lambda m, x: m.w2(between(m.w1(x), m.w3(x))), **arguments)


def silu(x):
    return x * mx.sigmoid(x)


def erf_gelu(x):
    return x * (1 + mx.erf(x / 2**0.5)) / 2


def tanh_gelu(x):
    return x * (1 + mx.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2


def swiglu(m, x):
    return m.w2(silu(m.w1(x)) * m.w3(x))


def patched(*hosts):
    model = nn.Sequential(*hosts)
    return model.layers, bf.patch(model)


@pytest.mark.parametrize(
    ("between", "fields"),
    [
        (lambda g, u: silu(g) * u, {"activation": "silu"}),
        (lambda g, u: g * silu(u), {"activation": "silu"}),
        (lambda g, u: erf_gelu(g) * u, {"activation": "gelu"}),
        (lambda g, u: tanh_gelu(g) * u, {"activation": "gelu_tanh"}),
        (lambda g, u: g * mx.sigmoid(1.702 * g) * u, {"activation": "quick_gelu"}),
        (lambda g, u: mx.maximum(g, 0) * u, {"activation": "relu"}),
        (lambda g, u: mx.maximum(g, 0) ** 2 * u, {"activation": "relu2"}),
        (lambda g, u: mx.sigmoid(g) * u, {"activation": "sigmoid"}),
        (lambda g, u: g * u, {"activation": "identity"}),
        (lambda g, u: silu(g) * (u - 0.25), {"activation": "silu", "up_offset": -0.25}),
        (
            lambda u, g: silu(mx.minimum(g, 6.5)) * (mx.clip(u, -6.5, 6.5) + 1),
            {"activation": "silu", "clamp": 6.5, "up_offset": 1},
        ),
        (
            lambda g, u: mx.minimum(silu(g), 7) * mx.clip(u, -7, 7),
            {"activation": "silu", "clamp": 7, "clamp_on": "activation"},
        ),
    ],
)
def test_the_formula_is_read_from_the_host(between, fields):
    host = gated(between)
    (block,), _ = patched(host)
    widths = {"type": "gated", "dim": 32, "inner_dim": 64, "bias": True}
    assert block.spec == bf.build(widths | fields).spec
    x = 8 * mx.random.normal((3, 32))
    assert_close(block(x), host(x))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
@pytest.mark.parametrize("quantized", [False, True])
def test_the_two_gelus_are_told_apart_whatever_the_weights_are(dtype, quantized):
    model = nn.Sequential(gated(lambda g, u: erf_gelu(g) * u), gated(lambda g, u: tanh_gelu(g) * u))
    model.set_dtype(dtype)
    if quantized:
        nn.quantize(model, group_size=32)
    bf.patch(model)
    assert [block.spec.activation for block in model.layers] == ["gelu", "gelu_tanh"]
    assert [bool(block.spec.quantization) for block in model.layers] == [quantized] * 2


def top_half(h):
    return mx.where(h > mx.median(h, axis=-1, keepdims=True), h, 0)


def remembering(m, x):
    m.seen.append(x)
    return swiglu(m, x)


def in_training(change):
    return MLP(lambda m, x: m.w2(silu(m.w1(x)) * m.w3(x) * (change if m.training else 1))).eval()


def in_dtype(host, dtype):
    host.set_dtype(dtype)
    return host


def without_bias(host):
    del host.w1.bias
    return host


class CachedMLP(MLP):
    def __call__(self, x, cache=None):
        return swiglu(self, x)


class HookedMLP(MLP):
    def fuse(self, dequantize=False):
        return self


UNKNOWN = "none of our activations"
NEAR_MISSES = {
    "a slightly other SiLU": (lambda: gated(lambda g, u: g * mx.sigmoid(1.001 * g) * u), UNKNOWN),
    "a slight scale": (lambda: gated(lambda g, u: silu(g) * u * 1.0001), UNKNOWN),
    "a distant clamp": (lambda: gated(lambda g, u: silu(g) * mx.minimum(u, 65504)), UNKNOWN),
    "a small threshold": (lambda: gated(lambda g, u: g * (g > 0.01) * u), UNKNOWN),
    "a sum": (lambda: gated(lambda g, u: silu(g) + u), UNKNOWN),
    "sparsity": (lambda: gated(lambda g, u: top_half(silu(g)) * u), UNKNOWN),
    "a norm without weights": (
        lambda: gated(lambda g, u: mx.fast.rms_norm(silu(g) * u, None, 1e-5)),
        "a norm of its own",
    ),
    "a scaled input": (lambda: MLP(lambda m, x: swiglu(m, 2 * x)), "changes its input"),
    "a skip connection": (lambda: MLP(lambda m, x: x + swiglu(m, x)), "changes the result"),
    "a clamped output": (
        lambda: MLP(lambda m, x: mx.clip(swiglu(m, x), -65504, 65504)),
        "changes the result",
    ),
    "a widened output": (
        lambda: in_dtype(MLP(lambda m, x: swiglu(m, x).astype(mx.float32)), mx.bfloat16),
        "changes the result",
    ),
    "a guard for float16 alone": (
        lambda: in_dtype(
            gated(lambda g, u: mx.minimum(silu(g) * u, mx.finfo(g.dtype).max)), mx.float16
        ),
        "something else in float16",
    ),
    "a shortcut for one token": (
        lambda: gated(lambda g, u: (mx.maximum(g, 0) if g.shape[1] == 1 else silu(g)) * u),
        "for a single token",
    ),
    "a scale in training": (lambda: in_training(2), "in training mode"),
    "dropout": (
        lambda: MLP(lambda m, x: m.drop(swiglu(m, x)), drop=nn.Dropout(1e-7)).eval(),
        "draws random numbers",
    ),
    "dropout that is never called": (lambda: MLP(swiglu, dropout=nn.Dropout(0.5)), "dropout"),
    "a learned scale that is still 1": (
        lambda: MLP(lambda m, x: swiglu(m, x) * m.gain, gain=mx.ones(32)),
        "weights outside its linear layers: gain",
    ),
    "reads a weight": (
        lambda: MLP(lambda m, x: swiglu(m, x.astype(m.w1.weight.dtype))),
        "needs more than its layers' results",
    ),
    "an unused layer": (lambda: MLP(lambda m, x: m.w2(silu(m.w1(x)))), "each of its layers once"),
    "a tuple": (lambda: MLP(lambda m, x: (swiglu(m, x), None)), "returns a tuple"),
    "a record of inputs": (lambda: MLP(remembering, seen=[]), "keeps state"),
    "a second argument": (lambda: CachedMLP(None), "more arguments: cache"),
    "a method": (lambda: HookedMLP(swiglu), "rely on its 'fuse'"),
    "mixed biases": (lambda: without_bias(MLP(swiglu)), "only one of gate and up"),
    "an unknown layer": (lambda: MLP(swiglu, w1=nn.Identity(), w3=nn.Identity()), "Identity"),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_a_near_miss_is_left_and_its_neighbour_swapped(case):
    make, reason = NEAR_MISSES[case]
    host, neighbour = make(), MLP(swiglu)
    before = repr(host), [module.training for module in host.modules()], host.get("seen", [])[:]
    mx.random.seed(3)
    layers, report = patched(neighbour, host)
    draw = mx.random.uniform()
    assert list(report.swapped) == ["layers.0"]
    assert layers[0] is not neighbour and layers[1] is host
    assert reason in report.left["layers.1"]
    assert before == (repr(host), [m.training for m in host.modules()], host.get("seen", []))
    mx.random.seed(3)
    assert draw == mx.random.uniform()


class FusedMLP(nn.Module):
    def __init__(self, split):
        super().__init__()
        self.out, self.both, self.split = nn.Linear(64, 32), nn.Linear(32, 128), split

    def __call__(self, x):
        gate, up = self.split(self.both(x))
        return self.out(silu(gate) * up)


def test_only_a_gate_first_fused_layer_is_taken():
    splits = [
        lambda h: (h[..., :64], h[..., 64:]),
        lambda h: (h[..., 64:], h[..., :64]),
        lambda h: (h[..., ::2], h[..., 1::2]),
    ]
    hosts = [FusedMLP(split) for split in splits]
    layers, report = patched(*hosts)
    assert (list(report.swapped), list(report.left)) == (["layers.0"], ["layers.1", "layers.2"])
    assert layers[0].projection("gate_proj") is layers[0].projection("up_proj") is hosts[0].both
    x = mx.random.normal((3, 32))
    assert_close(layers[0](x), hosts[0](x))


def test_a_70b_layer_is_proved_without_its_weights():
    host = MLP(swiglu, dim=8192, inner_dim=28672)  # 2.8 GB, were it evaluated
    mx.reset_peak_memory()
    start = mx.get_active_memory()
    (block,), _ = patched(host)
    assert block.spec.inner_dim == 28672
    assert mx.get_peak_memory() - start < 20e6


def test_a_module_used_twice_stays_one_module():
    host = MLP(swiglu, hidden_size=64, act=nn.SiLU())
    (first, second), report = patched(host, host)
    assert first is second is not host
    assert len(report.swapped) == 2
    assert first.hidden_size == 64
    assert first.parameters().keys() == host.parameters().keys()


def test_a_last_layer_without_a_bias_is_kept_so():
    host, x = MLP(swiglu), mx.random.normal((3, 32))
    del host.w2.bias
    (block,), _ = patched(host)
    assert block is not host and (block.spec.bias, block.spec.out_bias) == (True, False)
    assert_close(block(x), host(x))


def test_ffns_without_a_class_of_their_own_are_accounted_for():
    sequential = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    _, report = patched(MLP(swiglu), sequential, nn.TransformerEncoderLayer(32, 2))
    assert str(report).startswith("swapped 1 of 3 FFNs")
    assert "in a list" in report.left["layers.1"]
    assert "no module of its own (linear1, linear2)" in report.left["layers.2"]


def test_the_report_groups_layers():
    _, report = patched(MLP(swiglu), CachedMLP(None), MLP(swiglu))
    assert str(report).splitlines() == [
        "swapped 2 of 3 FFNs",
        "  swapped layers.* (2): gated silu",
        "  left layers.1: it takes more arguments: cache",
    ]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ((nn.Identity(), "tokenizer"), r"returns \(model, tokenizer\)"),
        ("some/model", "not str"),
        (MLP(swiglu), "the model that holds this FFN"),
    ],
)
def test_what_is_no_model_is_an_error(wrong, message):
    with pytest.raises(bf.BlockforgeError, match=message):
        bf.patch(wrong)
