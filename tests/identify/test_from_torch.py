"""`from_torch` on the modules of real models, and on each way to write the same FFN."""

import mlx.core as mx
import pytest
import torch
from families.upstream import layers_in, randomized, tiny_config, tiny_model
from nn.support import assert_close
from torch import nn
from torch.nn import functional as F
from transformers.models.dinov2.modeling_dinov2 import Dinov2Config, Dinov2Layer

import blockforge as bf
from blockforge.activations import ACTIVATIONS


class Written(nn.Module):
    def __init__(self, formula, **parts):
        super().__init__()
        self.formula = formula
        for name, part in parts.items():
            setattr(
                self, name, nn.Parameter(torch.empty(part)) if isinstance(part, tuple) else part
            )

    def forward(self, x):
        return self.formula(self, x)


def assert_same(block, module):
    x = torch.randn(3, 7, block.spec.dim, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        y = module(x)
    y = y[0] if isinstance(y, tuple) else y
    assert_close(block(mx.array(x.numpy())), y.reshape(3, 7, -1).numpy())
    assert not block.training


def two(formula, hidden=12, **parts):
    return Written(formula, a=nn.Linear(8, hidden), b=nn.Linear(12, 8), **parts)


def ffn(m, x):
    return m.b(F.relu(m.a(x)))


def fused(pick):
    def formula(m, x):
        gate, up = pick(m.a(x))
        return m.b(F.silu(gate) * up)

    return two(formula, 24)


FORMS = {
    "sequential": (lambda: nn.Sequential(nn.Linear(8, 8), nn.Mish(), nn.Linear(8, 8)), "mish"),
    "transposed": (
        lambda: Written(lambda m, x: (x @ m.a + m.c).tanh() @ m.b, a=(8, 8), b=(8, 8), c=(8,)),
        "tanh",
    ),
    "einsum": (
        lambda: Written(
            lambda m, x: torch.einsum("bth,dh->btd", (x @ m.a.T).relu(), m.b), a=(12, 8), b=(5, 12)
        ),
        "relu",
    ),
    "from the left": (
        lambda: Written(lambda m, x: (m.b @ (m.a @ x.mT).relu()).mT, a=(12, 8), b=(8, 12)),
        "relu",
    ),
    "convolutions": (
        lambda: Written(
            lambda m, x: m.b(m.a(x.mT).relu()).mT, a=nn.Conv1d(8, 12, 1), b=nn.Conv1d(12, 8, 1)
        ),
        "relu",
    ),
    "gate first": (lambda: fused(lambda h: h.chunk(2, -1)), "silu"),
    "up first": (lambda: fused(lambda h: h.chunk(2, -1)[::-1]), "silu"),
    "interleaved": (lambda: fused(lambda h: (h[..., ::2], h[..., 1::2])), "silu"),
    "interleaved, up first": (lambda: fused(lambda h: (h[..., 1::2], h[..., ::2])), "silu"),
    "clamped": (
        lambda: fused(lambda h: (h[..., 12:].clamp(max=5e4), h[..., :12].clamp(-5e4, 5e4) + 1)),
        "min(gate_proj(x), 50000)",
    ),
    "inner norm": (
        lambda: two(lambda m, x: m.b(m.n(F.gelu(m.a(x)))), n=nn.LayerNorm(12)),
        "inner_norm",
    ),
    "pre": (
        lambda: two(lambda m, x: x + 0.5 * ffn(m, m.n(x)), n=nn.RMSNorm(8)),
        "x + 0.5 * ffn(norm(x))",
    ),
    "post": (
        lambda: two(lambda m, x: m.n(x + 1.0005 * ffn(m, x)), n=nn.LayerNorm(8, 1e-12)),
        "norm(x + 1.0005 * ffn(x))",
    ),
    "output": (
        lambda: two(lambda m, x: x + 2 * m.n(ffn(m, x)), n=nn.LayerNorm(8, bias=False)),
        "x + 2 * norm(ffn(x))",
    ),
    "sandwich": (
        lambda: two(
            lambda m, x: x + m.n(ffn(m, m.o(x))), n=nn.RMSNorm(8, 1e-6), o=nn.RMSNorm(8, 1e-6)
        ),
        "out_norm",
    ),
    "offset": (
        lambda: two(lambda m, x: x + ffn(m, F.rms_norm(x, (8,), eps=1e-3) * (1 + m.w)), w=(8,)),
        "ffn(norm(x))",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_write_an_ffn(form):
    make, formula = FORMS[form]
    block = bf.from_torch(module := randomized(make()))
    assert formula in block.spec.formula
    assert_same(block, module)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation(name):
    from transformers.activations import ACT2FN

    theirs = {"gelu_tanh": "gelu_new", "identity": "linear"}.get(name, name)
    module = randomized(nn.Sequential(nn.Linear(8, 12), ACT2FN[theirs], nn.Linear(12, 8)))
    assert bf.from_torch(module).spec.activation == name


@pytest.mark.parametrize(
    "family",
    [
        *("llama", "gpt2", "phi3", "mixtral", "qwen2_moe", "deepseek_v2", "deepseek_v3"),
        *("gpt_oss", "llama4_text", "granitemoe", "ernie4_5_moe", "nemotron_h"),
    ],
)
def test_a_models_ffn_has_the_spec_that_its_config_gives(family, tmp_path):
    changes = {"layers_block_type": ["mlp", "moe"]} if family == "nemotron_h" else {}
    changes |= {"use_bias": False} if family == "ernie4_5_moe" else {}
    changes |= {"norm_topk_prob": False} if family == "deepseek_v2" else {}
    model = tiny_model(tiny_config(family, **changes))
    model.save_pretrained(tmp_path)
    layer = layers_in(model)[0][1]
    module = next(
        getattr(layer, n)
        for n in ("mlp", "feed_forward", "block_sparse_moe", "mixer")
        if hasattr(layer, n)
    )
    block = bf.from_torch(module)
    assert block.spec == bf.from_pretrained(tmp_path, 1).spec
    assert_same(block, module)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_block_has_the_modules_dtype(dtype):
    block = bf.from_torch(randomized(two(ffn)).to(dtype))
    assert block.spec.dtype == str(dtype).removeprefix("torch.")


def test_a_last_projection_in_float32_stays_so():
    module = randomized(two(lambda m, x: m.b(m.a(x).relu().to(m.b.weight.dtype))))
    module.a.half()
    spec = bf.from_torch(module).spec
    assert (spec.dtype, spec.out_dtype) == ("float16", "float32")


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: "some/model", "takes a PyTorch module, not str"),
        (lambda: nn.Linear(8, 8), "a single projection"),
        (lambda: nn.ReLU(), "multiplies by none"),
        (lambda: nn.MultiheadAttention(8, 2), "more arguments: key, value"),
        (lambda: two(ffn).to("meta"), "meta device"),
        (lambda: two(lambda m, x: ffn(m, m.n(x)), n=nn.LayerNorm(8)), "no skip connection"),
        (lambda: two(lambda m, x: x + ffn(m, x)), "but no norm"),
        (lambda: two(lambda m, x: m.b(F.softplus(m.a(x)))), "none of our activations"),
    ],
)
def test_what_is_refused(make, cause):
    with pytest.raises(bf.BlockforgeError, match=cause):
        bf.from_torch(make())


def with_sparse_weight():
    module = two(ffn)
    module.a.weight = nn.Parameter(module.a.weight.detach().to_sparse())
    return module


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("read", [bf.from_torch, lambda module: bf.load_blocks(module)[""]])
@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: two(ffn).to(torch.float8_e4m3fn), "a.weight is torch.float8_e4m3fn"),
        (with_sparse_weight, "a.weight is torch.sparse_coo"),
        (lambda: two(ffn, lazy=nn.LazyLinear(8)), "lazy.weight has no shape yet"),
        (lambda: two(ffn, act=torch.jit.script(nn.ReLU())), "TorchScript"),
        (lambda: torch.jit.script(FORMS["sequential"][0]()), "TorchScript"),
    ],
)
def test_what_pytorch_holds_in_another_way_is_named(read, make, cause):
    with pytest.raises(bf.BlockforgeError, match=cause):
        read(make())


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("form", ["einsum", "convolutions", "offset"])
def test_the_callers_mode_changes_nothing(mode, form):
    module = randomized(FORMS[form][0]())
    with mode():
        block = bf.from_torch(module)
    assert_same(block, module)


def test_dinov2s_layer_scale_is_kept_with_its_values():
    layer = Dinov2Layer(Dinov2Config(hidden_size=8, num_attention_heads=2, layer_norm_eps=1e-6))
    half = Written(
        lambda m, x: x + m.scale(m.mlp(m.norm(x))),
        norm=layer.norm2,
        mlp=layer.mlp,
        scale=layer.layer_scale2,
    )
    assert bf.from_torch(half).layer_scale.weight.tolist() == [1] * 8
    block = bf.from_torch(randomized(half))
    assert block.layer_scale.weight.tolist() == layer.layer_scale2.lambda1.tolist()
    assert_same(block, half)


def test_a_layer_scale_is_not_taken_for_the_weight_of_the_norm_beside_it():
    parts = {"norm": nn.RMSNorm(8, 1e-6), "out_norm": nn.RMSNorm(8, 1e-6)}
    parts |= {
        "a": nn.Linear(8, 12),
        "b": nn.Linear(12, 8),
        "scale": nn.ParameterList([torch.rand(8)]),
    }
    module = Written(lambda m, x: x + m.scale[0] * m.out_norm(m.b(m.a(m.norm(x)).relu())), **parts)
    assert bf.from_torch(module).layer_scale.weight.tolist() == module.scale[0].tolist()


def test_a_layer_scale_with_axes_for_the_batch_and_the_tokens():
    module = two(
        lambda m, x: x + m.gamma * ffn(m, m.norm(x)), norm=nn.LayerNorm(8), gamma=(1, 1, 8)
    )
    block = bf.from_torch(randomized(module))
    assert block.layer_scale.weight.tolist() == module.gamma.flatten().tolist()
    assert_same(block, module)
