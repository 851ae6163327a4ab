"""`load_blocks` on a PyTorch model."""

import mlx.core as mx
import pytest
import torch
from checkpoint.support import bits
from families.upstream import Seen, assert_computes, layers_in, observe_ffn, tiny_config, tiny_model
from torch import nn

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
