"""Blocks in PyTorch, to capture inputs and outputs from. They keep blockforge's weight keys."""

import mlx.core as mx
import torch
from torch import nn
from torch.nn import functional

import blockforge as bf

ACTIVATIONS = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
DIM = 32


class Gated(nn.Module):
    def __init__(self, activation="silu", inner=48, bias=False):
        super().__init__()
        self.activation = ACTIVATIONS[activation]
        self.gate_proj, self.up_proj = nn.Linear(DIM, inner, bias), nn.Linear(DIM, inner, bias)
        self.down_proj = nn.Linear(inner, DIM, bias)

    def forward(self, x):
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class Residual(nn.Module):
    def __init__(self, norm=nn.RMSNorm, eps=1e-6, placement="pre", scale=1):
        super().__init__()
        self.norm, self.ffn = norm(DIM, eps=eps), Gated()
        self.placement, self.scale = placement, scale
        for parameter in self.norm.parameters():
            nn.init.normal_(parameter, 0.5, 0.3)

    def forward(self, x):
        if self.placement == "post":
            return self.norm(x + self.scale * self.ffn(x))
        return x + self.scale * self.ffn(self.norm(x))


class Mixture(nn.Module):
    def __init__(self, score="softmax", renormalize=True, scale=1, bias=0, weight_on="output"):
        super().__init__()
        self.router = nn.Linear(DIM, 16, bias=False)
        self.experts = nn.ModuleList(Gated(inner=8) for _ in range(16))
        self.selection_bias = bias * torch.randn(16)
        self.score, self.renormalize, self.scale = score, renormalize, scale
        self.weight_on = weight_on

    def forward(self, x):
        logits = self.router(x).float()
        scores = logits.softmax(-1) if self.score == "softmax" else logits.sigmoid()
        chosen = (scores + self.selection_bias).topk(2).indices
        weights = scores.gather(-1, chosen)
        if self.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        weights = (weights * self.scale).to(x.dtype)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, ranks = torch.where(chosen == number)
            weight = weights[tokens, ranks, None]
            is_early = self.weight_on == "input"
            y[tokens] += expert(weight * x[tokens]) if is_early else weight * expert(x[tokens])
        return y

    def state_dict(self):
        stacked = {
            f"experts.{key}": torch.stack([expert.state_dict()[key] for expert in self.experts])
            for key in self.experts[0].state_dict()
        }
        bias = {"router.selection_bias": self.selection_bias}
        return stacked | {"router.weight": self.router.weight} | bias


def capture(module, dtype=torch.float32, tokens=24, size=2.0):
    x = (size * torch.randn(tokens, DIM)).to(dtype)
    with torch.no_grad():
        return x, module.to(dtype)(x)


def ported(spec, module, **replaced):
    """A block with the module's weights, or the replacements for some."""
    block = bf.build(spec, dim=DIM)
    weights = module.state_dict() | replaced
    block.load_weights([(key, mx.array(weights[key])) for key in block.spec.parameter_shapes()])
    return block
