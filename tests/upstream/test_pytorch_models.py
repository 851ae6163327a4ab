"""`load_blocks` on a PyTorch model."""

import mlx.core as mx
import pytest
import torch
from checkpoint.support import bits
from families.upstream import Seen, assert_computes, layers_in, observe_ffn, tiny_config, tiny_model
from torch import nn

import blockforge as bf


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
