"""`load_blocks` on a PyTorch model."""

import mlx.core as mx
import mlx.nn
import pytest
import torch
from checkpoint.support import bits
from families.upstream import Seen, assert_computes, layers_in, observe_ffn, tiny_config, tiny_model
from torch import nn
from transformers import T5Config, T5EncoderModel

import blockforge as bf
from blockforge.identify import finding


@pytest.mark.parametrize(
    "family, path",
    [
        ("llama", "model.layers.{}.mlp"),
        ("mixtral", "model.layers.{}.mlp"),
        ("bert", "bert.encoder.layer.{}"),
        ("opt", "model.decoder.layers.{}"),
    ],
)
def test_modules_and_inline_ffns_compute_what_the_model_does(family, path):
    model = tiny_model(tiny_config(family))
    layers, run = layers_in(model)
    blocks = bf.load_blocks(model.train())
    assert model.training and not blocks.left
    assert list(blocks) == [path.format(number) for number in range(2)]
    model.eval()
    for block, layer in zip(blocks.values(), layers, strict=True):
        assert_computes(block, observe_ffn(layer, run))


def mlp(activation):
    return nn.Sequential(nn.Linear(8, 16), activation, nn.Linear(16, 8))


def test_what_no_spec_expresses_is_left():
    model = nn.ModuleDict({"odd": mlp(nn.Softsign()), "usual": mlp(nn.ReLU())})
    blocks = bf.load_blocks(model, dtype="bfloat16")
    assert list(blocks) == ["usual"] and list(blocks.left) == ["odd"]
    weights = bits(blocks["usual"])
    expected = mx.array(model["usual"][0].weight.detach().numpy()).astype(mx.bfloat16)
    assert weights["proj_in.weight"] == bits({"w": expected})["w"]
    with pytest.raises(bf.BlockforgeError, match="activation"):
        blocks["odd"]
    with pytest.raises(bf.BlockforgeError, match="leave residual off"):
        bf.load_blocks(model, residual=True)
    with pytest.raises(bf.BlockforgeError, match="found no FFN in this Linear"):
        bf.load_blocks(nn.Linear(2, 2))


class TwoInline(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 16), nn.Linear(16, 8)
        self.c, self.d = nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return self.d(self.c(self.b(self.a(x).relu())).tanh())


class WithSkip(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.a, self.b = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.b(self.a(self.norm(x)).relu())


@torch.no_grad()
def test_each_block_is_one_bare_ffn():
    two, skip, x = TwoInline(), WithSkip(), torch.randn(4, 8)
    expected = {
        "two.a": two.b(two.a(x).relu()),
        "two.c": two.d(two.c(x).tanh()),
        "skip": skip.b(skip.a(x).relu()),
    }
    blocks = bf.load_blocks(nn.ModuleDict({"two": two, "skip": skip}))
    assert list(blocks) == list(expected)
    for path, y in expected.items():
        assert_computes(blocks[path], Seen(x.numpy(), y.numpy()))


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.a, self.b, self.factor = nn.Linear(8, 16), nn.Linear(16, 8), factor

    def forward(self, x):
        return self.b(self.a(x).relu() * self.factor)


def test_alike_layers_are_tried_once_and_no_others_are_taken_for_them(monkeypatch):
    trials, identify = [], finding.identify
    monkeypatch.setattr(finding, "identify", lambda one: trials.append(one) or identify(one))
    layers = [mlp(nn.GELU()), mlp(nn.GELU()), mlp(nn.GELU("tanh")), Scaled(1), Scaled(2)]
    layers += [Scaled(torch.tensor(1.0)), Scaled(torch.tensor(2.0))]
    blocks = bf.load_blocks(nn.ModuleList(layers))
    activations = [block.spec.activation for block in blocks.values()]
    assert activations == ["gelu", "gelu", "gelu_tanh", "relu", "relu"]
    assert list(blocks.left) == ["4", "6"] and len(trials) == 6


class InlineWith(nn.Module):
    """A layer that has a step with weights between its two projections."""

    def __init__(self, step):
        super().__init__()
        self.attention, self.a, self.b = nn.Identity(), nn.Linear(8, 16), nn.Linear(16, 8)
        self.prelu, self.conv = nn.PReLU(), nn.Conv1d(16, 16, 3, padding=1, bias=False)
        self.register_buffer("shift", torch.ones(16), persistent=False)
        self.step = step

    def forward(self, x, mask):
        return self.b(self.step(self, self.a(x)))


@pytest.mark.parametrize(
    "step",
    [
        lambda layer, h: layer.prelu(h),
        lambda layer, h: (h + layer.shift).relu(),
        lambda layer, h: (h + layer.conv(h.mT).mT).relu(),
    ],
)
def test_a_weight_on_the_meta_device_is_not_taken_for_zero(step):
    with torch.device("meta"):
        model = nn.ModuleList([InlineWith(step), InlineWith(lambda _, h: h.relu())])
    blocks = bf.load_blocks(model)
    assert list(blocks) == ["1"] and list(blocks.left) == ["0"]


T5_FFN = "encoder.block.0.layer.1.DenseReluDense"


@pytest.mark.parametrize("kind", ["relu", "gated-gelu"])
@pytest.mark.parametrize("held_in", ["float32", "float16", "float16 but for wo"])
def test_t5_does_not_overflow_float16_by_any_route(kind, held_in, tmp_path):
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 1}
    model = T5EncoderModel(T5Config(**sizes, vocab_size=8, feed_forward_proj=kind)).eval()
    ffn, x = model.get_submodule(T5_FFN), torch.randn(4, 16).half()
    for name, weight in ffn.named_parameters():
        weight.data = (weight.data * (1e4 if name == "wo.weight" else 30)).half().float()
    expected = ffn(x.float()).detach().numpy()
    assert abs(expected).max() > 2**16
    if held_in != "float32":
        model.half()
    if held_in == "float16 but for wo":  # as `from_pretrained` leaves it
        ffn.wo.float()
    model.save_pretrained(tmp_path)
    stored = bf.load_blocks(tmp_path, dtype="float16")[T5_FFN]
    blocks = [bf.from_torch(ffn), bf.load_blocks(model)[T5_FFN]]
    blocks.append(bf.from_torch(model.encoder.block[0].layer[1]).ffn)
    for block in blocks:
        assert block.spec == bf.load_blocks(tmp_path)[T5_FFN].spec
        block.set_dtype(mx.float16)
    for block in [*blocks, bf.load_blocks(model, dtype="float16")[T5_FFN]]:
        assert block.spec == stored.spec and bits(block) == bits(stored)
        y = block(mx.array(x.numpy()))
        assert mx.abs(y - mx.array(expected)).max() < 2e-3 * abs(expected).max()


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_last_projection_in_float32_stays_so(dtype):
    module = mlp(nn.ReLU())
    module[0].half()
    block, expected = bf.load_blocks(module, dtype=dtype)[""], bf.from_torch(module)
    assert block.spec.out_dtype == "float32"
    assert block.spec == expected.spec and bits(block) == bits(expected)


def test_other_ffns_stay_in_float16():
    assert not bf.load_blocks(mlp(nn.ReLU()), dtype="float16")[""].spec.has_float32_result


def never(graph, inputs):
    raise AssertionError("reading a module must compile nothing")


def wrapped(module):
    return torch.compile(module, backend=never)


def in_place(module):
    module.compile(backend=never)
    return module


@pytest.mark.parametrize("compiled", [wrapped, in_place])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_compiled_module_is_read_as_it_is_written_and_left_as_it_was(compiled, is_inside):
    module = Scaled(1)
    module.register_buffer("mask", torch.ones(2, dtype=torch.bool))
    expected, outer = bf.from_torch(module), compiled(module)
    block = bf.from_torch(nn.Sequential(outer) if is_inside else outer)
    assert block.spec == expected.spec and bits(block) == bits(expected)
    assert module.training and "mask" in module.state_dict()


def test_a_compiled_module_is_refused_for_its_own_reason():
    with pytest.raises(bf.BlockforgeError, match="this InlineWith: it takes more arguments: mask"):
        bf.from_torch(wrapped(InlineWith(None)))
    hooked = wrapped(Scaled(1))
    hooked.register_forward_hook(lambda module, inputs, y: 2 * y)
    with pytest.raises(bf.BlockforgeError, match="changes the result of its last layer"):
        bf.from_torch(hooked)


@pytest.mark.parametrize("compiled", [wrapped, in_place])
@pytest.mark.parametrize("part", ["model", "layers"])
@pytest.mark.parametrize("family", ["llama", "opt"])
def test_a_compiled_model_is_loaded_and_audited(family, part, compiled):
    model = tiny_model(tiny_config(family)).train()
    expected = dict(bf.load_blocks(model))
    if part == "model":
        model = compiled(model)
    else:
        layers = getattr(model.model, "decoder", model.model).layers
        for number, layer in enumerate(layers):
            layers[number] = compiled(layer)
    blocks = bf.load_blocks(model)
    assert [path.replace("._orig_mod", "").removeprefix("_orig_mod.") for path in blocks] == list(
        expected
    )
    assert list(map(bits, blocks.values())) == list(map(bits, expected.values()))
    port = mlx.nn.Sequential(*expected.values())
    report = bf.audit(port, model, run_upstream=lambda: model(torch.ones(1, 4, dtype=torch.long)))
    assert report and len(report.rows) == 2
    assert all(module.training for module in model.modules())
