"""Modules that nearly are a spec. `from_torch` keeps each difference, or refuses."""

import copy
import functools
import random

import mlx.core as mx
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import blockforge as bf

DIM, INNER, EXPERTS = 16, 40, 8


class Module(nn.Module):
    """A module made of a function `forward(module, x)` and its parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def linear(inputs, outputs, bias=False):
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=1.5 * inputs**-0.5)
    return layer


def same(x):
    return x


def gated(before=same, gate=same, act=F.silu, up=same, hidden=same, after=same, bias=False):
    """SwiGLU, with a function to apply at any step."""

    def forward(m, x):
        x = before(x)
        return after(m.down(hidden(act(gate(m.gate(x))) * up(m.up(x)))))

    return gated_with(forward, bias)


def gated_with(forward, bias=False, **parts):
    layers = {"gate": (DIM, INNER), "up": (DIM, INNER), "down": (INNER, DIM)}
    return Module(forward, **{k: linear(*v, bias) for k, v in layers.items()} | parts)


def swiglu(m, x):
    return m.down(F.silu(m.gate(x)) * m.up(x))


def plain(act=F.gelu, inner=INNER):
    layers = {"a": linear(DIM, inner, True), "b": linear(inner, DIM, True)}
    return Module(lambda m, x: m.b(act(m.a(x))), **layers)


def vector(size, value):
    return nn.Parameter(torch.full((size,), float(value)))


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def residual(forward, **parts):
    return Module(forward, ffn=gated(), **parts)


def layer_scaled(change=same):
    return residual(lambda m, x: x + change(m.gamma) * m.ffn(rms(x)), gamma=vector(DIM, 1))


def softmax_top2(m, logits):
    return logits.softmax(-1).topk(2)


def mixture(route=softmax_top2, expert=lambda index: gated(), after=same, count=EXPERTS, **parts):
    """`route(module, logits)` gives each token's weights and experts."""

    def forward(m, x):
        tokens = x.reshape(-1, DIM)
        weights, chosen = route(m, m.router(tokens))
        y = torch.zeros_like(tokens)
        for index in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == index)
            y.index_add_(0, rows, m.experts[index](tokens[rows]) * weights[rows, ranks, None])
        return after(y).reshape(x.shape)

    experts = nn.ModuleList(expert(index) for index in range(count))
    return Module(forward, router=linear(DIM, count), experts=experts, **parts)


def renormalized(score, eps=0.0, floor=0.0):
    def route(m, logits):
        chosen = logits.topk(2).indices  # the scores of tiny logits may round to a tie
        weights = score(logits).gather(-1, chosen)
        return weights / (weights.sum(-1, keepdim=True) + eps).clamp(min=floor), chosen

    return route


def biased(merit):
    """Sigmoid routing that chooses by `merit(logits, bias)`, with a bias that is still zero."""

    def route(m, logits):
        chosen = merit(logits, m.balance).topk(2).indices
        return logits.sigmoid().gather(-1, chosen), chosen

    return mixture(route, balance=vector(EXPERTS, 0))


def grouped(count, open_groups, rank=lambda scores: scores.amax(-1), top_k=2):
    def route(m, logits):
        scores = logits.softmax(-1).unflatten(-1, (count, -1))
        best = rank(scores).topk(open_groups).indices
        is_open = torch.zeros(scores.shape[:2], dtype=torch.bool).scatter(1, best, True)
        return (scores * is_open[..., None]).flatten(1).topk(top_k)

    return route


def with_capacity(capacity):
    def route(m, logits):
        weights, chosen = softmax_top2(m, logits)
        arrivals = F.one_hot(chosen, EXPERTS).sum(1).cumsum(0).gather(1, chosen)
        return weights * (arrivals <= capacity(len(logits))), chosen

    return route


def reweighted(change):
    def route(m, logits):
        weights, chosen = softmax_top2(m, logits)
        return change(weights, chosen), chosen

    return route


def changed(module, change):
    change(module)
    return module


def only_unit(index, function):
    """Apply the function to one of the features."""
    return lambda x: torch.where(torch.arange(x.shape[-1]) == index, function(x), x)


def from_position(start, function):
    def apply(x):
        return torch.where(torch.arange(x.shape[-2])[:, None] >= start, function(x), x)

    return apply


def slightly_more(x):
    return 1.0005 * x


def counts_calls(m, x):
    m.calls += 1
    return swiglu(m, x) * (1.0 if m.calls < 1000 else 2.0)


def remembers_its_input(m, x):
    y = swiglu(m, x) + 1e-3 * m.memory
    m.memory.copy_(x.mean((0, 1)))
    return y


class LoRA(nn.Module):
    def __init__(self, base, trained):
        super().__init__()
        self.base, self.a = base, linear(base.in_features, 4)
        self.b = linear(4, base.out_features)
        if not trained:
            nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.b(self.a(x))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class OwnLinear(nn.Linear):
    """A subclass that a reader of types would take for nn.Linear."""

    def __init__(self, forward):
        super().__init__(DIM, INNER, bias=False)
        self.function = forward

    def forward(self, x):
        return self.function(x, self.weight)


BEFORE = "changes its input before the first layer"
BETWEEN = "between its layers is none of our activations"
AFTER = "changes the result of its last layer"
ROUTING = "chooses or weighs its experts"
COMPUTED = "and does not just multiply by it"
POSITION = "depends on its position or on the other tokens"
LOOSE_WEIGHTS = "weights outside its linear layers"
STEPS = {"before": BEFORE, "gate": BETWEEN, "up": BETWEEN, "hidden": BETWEEN, "after": AFTER}
AT_ANY_STEP = {
    "a clamp at 50,000": lambda x: x.clamp(-50_000, 50_000),
    "a factor of 1.0005": slightly_more,
    "an offset of 1e-4": lambda x: x + 1e-4,
    "a dead zone": lambda x: x * (x.abs() > 1e-3),
    "a soft cap": lambda x: 3000 * torch.tanh(x / 3000),
    "mixing of tokens": lambda x: x + 1e-4 * x.roll(1, -2),
    "mixing of the batch": lambda x: x + 1e-4 * x.roll(1, 0),
    "mixing of features": lambda x: x + 1e-4 * x.roll(1, -1),
    "a factor on one feature": only_unit(11, slightly_more),
    "rounding to 16 bits": lambda x: x.bfloat16().float(),
    "noise": lambda x: x * (1 + 1e-4 * torch.randn_like(x)),
}

# Each case is the module and a part of the refusal.
REFUSED = {
    f"{what}, {step}": (functools.partial(gated, **{step: function}), cause)
    for what, function in AT_ANY_STEP.items()
    for step, cause in STEPS.items()
    if (what, step) != ("an offset of 1e-4", "up")  # that is `up_offset`
} | {
    # Activations
    "a clamp at 1e9": (
        lambda: plain(lambda x: F.relu(x).clamp(max=1e9)),
        "computes something else for extreme values",
    ),
    "a clamp from below alone": (lambda: gated(up=lambda x: x.clamp(min=-50_000)), BETWEEN),
    "two limits": (
        lambda: gated(gate=lambda x: x.clamp(max=7), up=lambda x: x.clamp(-7.01, 7.01)),
        BETWEEN,
    ),
    "a clamp on both sides of the activation": (
        lambda: gated(act=lambda x: F.silu(x).clamp(-0.1, 7), up=lambda x: x.clamp(-7, 7)),
        BETWEEN,
    ),
    "a dead zone of 1e-6": (
        lambda: plain(lambda x: F.threshold(x, 1e-6, 0)),
        "computes something else for extreme values",
    ),
    "a notch": (lambda: plain(lambda x: F.gelu(x) * ((x - 2.5).abs() > 0.01)), BETWEEN),
    "a slope of 1e-6": (lambda: plain(lambda x: F.leaky_relu(x, 1e-6)), BETWEEN),
    "a slope of 0.0101": (lambda: plain(lambda x: F.leaky_relu(x, 0.0101)), BETWEEN),
    "quick GELU with 1.7": (lambda: plain(lambda x: x * torch.sigmoid(1.7 * x)), BETWEEN),
    "half of each GELU": (
        lambda: plain(lambda x: (F.gelu(x) + F.gelu(x, approximate="tanh")) / 2),
        BETWEEN,
    ),
    "another GELU on one unit": (
        lambda: plain(
            lambda x: torch.where(
                torch.arange(INNER) == 7, F.gelu(x, approximate="tanh"), F.gelu(x)
            )
        ),
        BETWEEN,
    ),
    "an activation on both branches": (lambda: gated(up=F.silu), BETWEEN),
    "only the largest units": (
        lambda: gated(hidden=lambda x: x * (x.abs() > x.abs().amin(-1, keepdim=True))),
        BETWEEN,
    ),
    "a limit on a token's norm": (
        lambda: gated(after=lambda x: x / (x.norm(dim=-1, keepdim=True) / 1e5).clamp(min=1)),
        AFTER,
    ),
    "dropout in eval mode": (lambda: gated(hidden=lambda x: F.dropout(x, 1e-4)), BETWEEN),
    # Position, shape and state
    "the first token differs": (lambda: gated(after=from_position(1, slightly_more)), AFTER),
    "tokens from 512 on differ": (lambda: gated(after=from_position(512, slightly_more)), POSITION),
    "a single token differs": (
        lambda: gated(after=lambda x: slightly_more(x) if x.shape[-2] == 1 else x),
        AFTER,
    ),
    "a batch of one differs": (
        lambda: gated(after=lambda x: slightly_more(x) if len(x) == 1 else x),
        AFTER,
    ),
    "a late change": (lambda: gated_with(counts_calls, calls=0), "keeps state"),
    "a memory": (
        lambda: gated_with(remembers_its_input, memory=nn.Buffer(torch.zeros(DIM))),
        LOOSE_WEIGHTS,
    ),
    # Weights that have no effect yet
    "an output scale of one": (
        lambda: gated_with(lambda m, x: swiglu(m, x) * m.gain, gain=vector(DIM, 1)),
        LOOSE_WEIGHTS,
    ),
    "a scalar of one": (
        lambda: gated_with(lambda m, x: swiglu(m, x * m.gain), gain=vector(1, 1)),
        LOOSE_WEIGHTS,
    ),
    "a buffer of ones": (
        lambda: gated_with(lambda m, x: swiglu(m, x) * m.gain, gain=nn.Buffer(torch.ones(DIM))),
        LOOSE_WEIGHTS,
    ),
    "a skip connection that is still shut": (
        lambda: gated_with(lambda m, x: swiglu(m, x) + m.alpha * x, alpha=vector(1, 0)),
        LOOSE_WEIGHTS,
    ),
    "a learned slope that is still zero": (
        lambda: gated_with(lambda m, x: m.down(m.act(m.gate(x)) * m.up(x)), act=nn.PReLU(init=0.0)),
        LOOSE_WEIGHTS,
    ),
    "a second bias of zero": (
        lambda: gated_with(lambda m, x: swiglu(m, x) + m.more, bias=True, more=vector(DIM, 0)),
        LOOSE_WEIGHTS,
    ),
    "a zero bias on the gate alone": (
        lambda: gated_with(
            lambda m, x: m.down(F.silu(m.gate(x) + m.shift) * m.up(x)), shift=vector(INNER, 0)
        ),
        "only one of gate and up has a bias",
    ),
    "a fresh batch norm": (
        lambda: gated_with(
            lambda m, x: m.norm(swiglu(m, x).mT).mT, norm=nn.BatchNorm1d(DIM, eps=1e-12)
        ),
        LOOSE_WEIGHTS,
    ),
    "an unused parameter": (lambda: gated_with(swiglu, spare=vector(DIM, 1)), LOOSE_WEIGHTS),
    "an unused layer": (
        lambda: gated_with(swiglu, spare=linear(DIM, DIM)),
        "does not call each of its layers once",
    ),
    # Wrappers and hooks
    "a trained LoRA": (
        lambda: gated_with(swiglu, up=LoRA(linear(DIM, INNER), True)),
        "5 projections are not one or two, and then a last",
    ),
    "a fresh LoRA": (
        lambda: gated_with(swiglu, up=LoRA(linear(DIM, INNER), False)),
        "5 projections are not one or two, and then a last",
    ),
    "a hook on a layer": (
        lambda: changed(gated(), lambda m: m.up.register_forward_hook(lambda _, x, y: 1.0005 * y)),
        BETWEEN,
    ),
    "a hook before the module": (
        lambda: changed(
            gated(), lambda m: m.register_forward_pre_hook(lambda _, x: x[0].clamp(max=50_000))
        ),
        BEFORE,
    ),
    "weight norm": (
        lambda: changed(gated(), lambda m: parametrizations.weight_norm(m.up)),
        COMPUTED,
    ),
    "spectral norm": (
        lambda: changed(gated(), lambda m: parametrizations.spectral_norm(m.up)),
        COMPUTED,
    ),
    "a parametrized weight": (
        lambda: changed(
            gated(), lambda m: parametrize.register_parametrization(m.up, "weight", Doubled())
        ),
        COMPUTED,
    ),
    "a pruned weight": (
        lambda: changed(gated(), lambda m: prune.l1_unstructured(m.up, "weight", 1)),
        COMPUTED,
    ),
    "a layer that scales its weight": (
        lambda: gated_with(swiglu, up=OwnLinear(lambda x, w: F.linear(x, 1.0005 * w))),
        COMPUTED,
    ),
    "a layer that clamps its weight": (
        lambda: gated_with(swiglu, up=OwnLinear(lambda x, w: F.linear(x, w.clamp(-50, 50)))),
        COMPUTED,
    ),
    "a layer that reverses its rows": (
        lambda: gated_with(swiglu, up=OwnLinear(lambda x, w: F.linear(x, w.flip(0)))),
        COMPUTED,
    ),
    "a layer that rounds its weight": (
        lambda: gated_with(swiglu, up=OwnLinear(lambda x, w: F.linear(x, w.half().float()))),
        COMPUTED,
    ),
    "a product with a factor": (
        lambda: gated_with(
            lambda m, x: torch.addmm(
                m.down.bias,
                (F.silu(m.gate(x)) * m.up(x)).flatten(0, -2),
                m.down.weight.T,
                alpha=1.0005,
            ).view(x.shape),
            bias=True,
        ),
        COMPUTED,
    ),
    "an FFN applied twice": (
        lambda: gated_with(lambda m, x: swiglu(m, swiglu(m, x))),
        "does not call each of its layers once",
    ),
    # Norms and skip connections
    "a faint skip connection": (lambda: gated_with(lambda m, x: swiglu(m, x) + 1e-4 * x), AFTER),
    "a skip connection times 1.0005": (
        lambda: residual(lambda m, x: 1.0005 * x + m.ffn(rms(x))),
        AFTER,
    ),
    "a skip connection from the norm": (
        lambda: residual(lambda m, x: rms(x) + m.ffn(rms(x))),
        AFTER,
    ),
    "a clamp after the sum": (
        lambda: residual(lambda m, x: (x + m.ffn(rms(x))).clamp(-50_000, 50_000)),
        AFTER,
    ),
    "a clamp on the branch": (
        lambda: residual(lambda m, x: x + m.ffn(rms(x)).clamp(-50_000, 50_000)),
        AFTER,
    ),
    "a clamp after the norm": (
        lambda: residual(lambda m, x: x + m.ffn(m.norm(x).clamp(-50, 50)), norm=nn.RMSNorm(DIM)),
        "computes something else when its norm's weights are large",
    ),
    "eps outside the root": (
        lambda: residual(lambda m, x: x + m.ffn(x / (x.square().mean(-1, True).sqrt() + 1e-6))),
        BEFORE,
    ),
    "eps as a floor": (
        lambda: residual(lambda m, x: x + m.ffn(x * x.square().mean(-1, True).clamp(1e-6).rsqrt())),
        BEFORE,
    ),
    "the unbiased variance": (
        lambda: residual(
            lambda m, x: x + m.ffn((x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt())
        ),
        BEFORE,
    ),
    "a norm over each half": (
        lambda: residual(lambda m, x: x + m.ffn(rms(x.unflatten(-1, (2, -1))).flatten(-2))),
        BEFORE,
    ),
    "one plus a layer scale": (lambda: layer_scaled(lambda gamma: 1 + gamma), AFTER),
    "a layer scale on the skip connection": (
        lambda: residual(lambda m, x: m.gamma * x + m.ffn(rms(x)), gamma=vector(DIM, 1)),
        AFTER,
    ),
    "the size of a layer scale": (lambda: layer_scaled(torch.abs), "values of its layer scale"),
    "a floor on a layer scale": (
        lambda: layer_scaled(lambda gamma: gamma.sign() * gamma.abs().clamp(min=1e-4)),
        "values of its layer scale",
    ),
    "two norms with different eps": (
        lambda: residual(lambda m, x: x + rms(m.ffn(rms(x, 1e-6)), 1e-8)),
        "two norms are not of one kind",
    ),
    # Routing
    "capped logits": (
        lambda: mixture(lambda m, logits: softmax_top2(m, 500 * torch.tanh(logits / 500))),
        ROUTING,
    ),
    "clamped logits": (
        lambda: mixture(lambda m, logits: softmax_top2(m, logits.clamp(-50_000, 50_000))),
        "computes something else for large values",
    ),
    "a temperature of 1.0005": (
        lambda: mixture(lambda m, logits: softmax_top2(m, logits / 1.0005)),
        ROUTING,
    ),
    "a capacity of 64 tokens": (lambda: mixture(with_capacity(lambda tokens: 64)), POSITION),
    "a capacity of 1,000 tokens": (lambda: mixture(with_capacity(lambda tokens: 1000)), POSITION),
    "a capacity beyond any trial": (lambda: mixture(with_capacity(lambda tokens: 10**6)), POSITION),
    "a capacity of three fair shares": (
        lambda: mixture(with_capacity(lambda tokens: max(8, 3 * 2 * tokens / EXPERTS))),
        POSITION,
    ),
    "a floor under the sum of sigmoids": (
        lambda: mixture(renormalized(torch.sigmoid, floor=1e-6)),
        ROUTING,
    ),
    "an epsilon in the sum of a softmax": (
        lambda: mixture(renormalized(lambda logits: logits.softmax(-1), 1e-4)),
        ROUTING,
    ),
    "faint experts are dropped": (
        lambda: mixture(reweighted(lambda w, _: w * (w > 1e-3))),
        ROUTING,
    ),
    "one expert counts more": (
        lambda: mixture(reweighted(lambda w, chosen: w * (1 + 5e-4 * (chosen == 5)))),
        ROUTING,
    ),
    "the second choice counts more": (
        lambda: mixture(reweighted(lambda w, _: w * torch.tensor([1, 1.0005]))),
        ROUTING,
    ),
    "a zero bias on the logits, for choosing": (
        lambda: biased(lambda logits, bias: logits + bias),
        ROUTING,
    ),
    "a selection bias that is halved": (
        lambda: biased(lambda logits, bias: logits.sigmoid() + bias / 2),
        ROUTING,
    ),
    "a constant preference": (
        lambda: biased(lambda logits, bias: logits.sigmoid() + bias + 1e-4 * torch.arange(EXPERTS)),
        ROUTING,
    ),
    "groups ranked by their sum": (
        lambda: mixture(grouped(2, 1, lambda scores: scores.sum(-1))),
        ROUTING,
    ),
    "one expert has another GELU": (
        lambda: mixture(expert=lambda i: plain(nn.GELU("tanh" if i == 6 else "none"))),
        BETWEEN,
    ),
    "one expert clamps": (
        lambda: mixture(expert=lambda i: gated(up=lambda x: x.clamp(max=5e4) if i == 6 else x)),
        BETWEEN,
    ),
    "one expert is wider": (
        lambda: mixture(expert=lambda i: plain(inner=INNER + (i == 6))),
        "fails on an array of tokens by width",
    ),
    "a clamp on the mixture": (
        lambda: mixture(after=lambda y: y.clamp(-50_000, 50_000)),
        "computes something else for large values",
    ),
    "a mixture that mixes tokens": (
        lambda: mixture(after=lambda y: y + 1e-4 * y.roll(1, 0)),
        ROUTING,
    ),
}


def fused(split):
    def forward(m, x):
        gate, up = split(m.both(x))
        return m.down(F.silu(gate) * up)

    return Module(forward, both=linear(DIM, 2 * INNER, True), down=linear(INNER, DIM, True))


def with_zero_biases(module):
    for name, weight in module.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(weight)
    return module


def square_matrices(forward):
    return Module(forward, **{name: nn.Parameter(torch.randn(DIM, DIM) / 3) for name in "ab"})


# Each case is the module and fields of its spec, by their path.
KEPT = {
    "SwiGLU": (gated, {"type": "gated", "activation": "silu", "bias": False}),
    "a clamp at 50,000": (
        lambda: gated(gate=lambda x: x.clamp(max=50_000), up=lambda x: x.clamp(-50_000, 50_000)),
        {"clamp": 50_000},
    ),
    "a clamp after the activation": (
        lambda: gated(act=lambda x: F.silu(x).clamp(max=7), up=lambda x: x.clamp(-7, 7)),
        {"clamp": 7, "clamp_on": "activation"},
    ),
    "an offset of 1e-4": (lambda: gated(up=lambda x: x + 1e-4), {"up_offset": 1e-4}),
    "a GELU written out": (
        lambda: plain(
            lambda x: x * (1 + torch.tanh(0.7978845608 * x * (1 + 0.044715 * x * x))) / 2
        ),
        {"activation": "gelu_tanh"},
    ),
    "an activation in place": (lambda: gated(act=nn.SiLU(inplace=True)), {"activation": "silu"}),
    "factors that cancel": (
        lambda: gated(up=lambda x: 2 * x, hidden=lambda x: x / 2),
        {"activation": "silu"},
    ),
    "zero biases": (lambda: with_zero_biases(gated(bias=True)), {"bias": True}),
    "a zero bias outside its layer": (
        lambda: gated_with(lambda m, x: swiglu(m, x) + m.shift, shift=vector(DIM, 0)),
        {"bias": False, "out_bias": True},
    ),
    "a last layer of zeros": (
        lambda: changed(gated(act=F.gelu), lambda m: nn.init.zeros_(m.down.weight)),
        {"activation": "gelu"},
    ),
    "names that are swapped": (
        lambda: Module(
            lambda m, x: m.gate_proj(F.silu(m.up_proj(x)) * m.down_proj(x)),
            gate_proj=linear(INNER, DIM),
            up_proj=linear(DIM, INNER),
            down_proj=linear(DIM, INNER),
        ),
        {"type": "gated"},
    ),
    "an activation that is never called": (
        lambda: gated_with(swiglu, act_fn=nn.GELU(), hidden_act="gelu"),
        {"activation": "silu"},
    ),
    "up before gate": (lambda: fused(lambda y: y.chunk(2, -1)[::-1]), {"inner_dim": INNER}),
    "up and gate in turns": (
        lambda: fused(lambda y: (y[..., 1::2], y[..., ::2])),
        {"inner_dim": INNER},
    ),
    "square weights, one transposed": (
        lambda: square_matrices(lambda m, x: F.relu(x @ m.a) @ m.b.T),
        {"activation": "relu"},
    ),
    "einsum": (
        lambda: square_matrices(
            lambda m, x: torch.einsum("...i,oi->...o", torch.einsum("...i,io", x, m.a).relu(), m.b)
        ),
        {"activation": "relu"},
    ),
    "a hook that only looks": (
        lambda: changed(gated(), lambda m: m.up.register_forward_hook(lambda *_: None)),
        {"activation": "silu"},
    ),
    "a hook that activates": (
        lambda: changed(plain(same), lambda m: m.a.register_forward_hook(lambda _, x, y: y.relu())),
        {"activation": "relu"},
    ),
    "dropout in training mode": (
        lambda: nn.Sequential(linear(DIM, INNER), nn.ReLU(), nn.Dropout(0.5), linear(INNER, DIM)),
        {"activation": "relu"},
    ),
    "a norm's weight of one": (
        lambda: residual(lambda m, x: x + m.ffn(rms(x) * m.gain), gain=vector(DIM, 1)),
        {"norm.affine": True, "norm.offset": 0, "norm.eps": 1e-6},
    ),
    "a norm's weight of zero, plus one": (
        lambda: residual(lambda m, x: x + m.ffn(rms(x) * (1 + m.gain)), gain=vector(DIM, 0)),
        {"norm.affine": True, "norm.offset": 1},
    ),
    "a fresh layer norm with eps 1e-12": (
        lambda: residual(lambda m, x: m.norm(x + m.ffn(x)), norm=nn.LayerNorm(DIM, eps=1e-12)),
        {"placement": "post", "norm.type": "layer", "norm.bias": True, "norm.eps": 1e-12},
    ),
    "an eps of 1.05e-5": (
        lambda: residual(lambda m, x: x + m.ffn(rms(x, 1.05e-5))),
        {"norm.affine": False, "norm.eps": 1.05e-5},
    ),
    "a layer scale of one": (layer_scaled, {"layer_scale": True, "norm.affine": False}),
    "a tiny layer scale, as a row, and a half": (
        lambda: residual(
            lambda m, x: x + 0.5 * m.gamma * m.ffn(m.norm(x)),
            gamma=nn.Parameter(1e-5 * torch.randn(1, DIM)),
            norm=nn.LayerNorm(DIM),
        ),
        {"layer_scale": True, "scale": 0.5, "norm.bias": True},
    ),
    "a layer scale before the last norm": (
        lambda: residual(
            lambda m, x: m.norm(x + m.gamma * m.ffn(x)),
            gamma=nn.Parameter(torch.randn(DIM)),
            norm=nn.LayerNorm(DIM),
        ),
        {"layer_scale": True, "placement": "post"},
    ),
    "a layer scale after a norm of the branch": (
        lambda: residual(
            lambda m, x: x + m.gamma * m.norm(m.ffn(x)),
            gamma=nn.Parameter(torch.randn(DIM)),
            norm=nn.LayerNorm(DIM),
        ),
        {"layer_scale": True, "placement": "output"},
    ),
    "a layer scale after norms that have no weights": (
        lambda: residual(lambda m, x: x + m.gamma * rms(m.ffn(rms(x))), gamma=vector(DIM, 0.1)),
        {"layer_scale": True, "placement": "sandwich", "norm.affine": False},
    ),
    "a branch times 1.0005": (
        lambda: residual(lambda m, x: x + 1.0005 * m.ffn(rms(x))),
        {"scale": 1.0005},
    ),
    "a fresh inner norm": (
        lambda: gated_with(
            lambda m, x: m.down(m.norm(F.silu(m.gate(x)) * m.up(x))), norm=nn.RMSNorm(INNER, 1e-5)
        ),
        {"inner_norm.type": "rms", "inner_norm.affine": True, "inner_norm.eps": 1e-5},
    ),
    "a mixture": (mixture, {"top_k": 2, "score": "softmax", "renormalize": False, "groups": None}),
    "a mixture times 1.0005": (lambda: mixture(after=slightly_more), {"scale": 1.0005}),
    "a router of zeros": (
        lambda: changed(
            mixture(lambda m, logits: logits.softmax(-1).topk(EXPERTS)),
            lambda m: nn.init.zeros_(m.router.weight),
        ),
        {"top_k": EXPERTS, "score": "softmax"},
    ),
    "an epsilon that float32 cannot see": (
        lambda: mixture(renormalized(lambda logits: logits.softmax(-1), 1e-12)),
        {"renormalize": True},
    ),
    "an epsilon in the sum of sigmoids": (
        lambda: mixture(renormalized(torch.sigmoid, 1e-6)),
        {"score": "sigmoid", "renormalize_eps": 1e-6, "scale": 1},
    ),
    "the root of a softplus": (
        lambda: mixture(renormalized(lambda logits: F.softplus(logits).sqrt(), 1e-20)),
        {"score": "sqrtsoftplus", "renormalize": True, "renormalize_eps": None},
    ),
    "a selection bias of zero": (
        lambda: biased(lambda logits, bias: logits.sigmoid() + bias),
        {"score": "sigmoid", "selection_bias": True},
    ),
    "groups that rarely bind": (
        lambda: mixture(grouped(8, 7, top_k=8), count=16),
        {"groups.count": 8, "groups.top_k": 7, "groups.by": "max"},
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def snapshot(module):
    """All that a caller could find changed."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    return {
        "tensors": {k: (id(v), v.dtype, v.requires_grad, v.tolist()) for k, v in tensors.items()},
        "attributes": [
            {k: copy.copy(v) for k, v in vars(part).items() if is_plain(k, v)}
            for part in module.modules()
        ],
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]),
        "MLX's random": mx.random.state[0].tolist(),
        "grad": torch.is_grad_enabled(),
    }


def is_plain(name, value):
    return "hooks" in name or name == "forward" or isinstance(value, int | float | str)


@pytest.mark.parametrize("case", REFUSED)
def test_what_no_spec_expresses_is_refused(case):
    build, cause = REFUSED[case]
    module = build()
    before = snapshot(module)
    with pytest.raises(bf.BlockforgeError, match=cause):
        bf.from_torch(module)
    assert snapshot(module) == before


@pytest.mark.parametrize("case", KEPT)
def test_what_a_spec_expresses_is_kept(case):
    build, fields = KEPT[case]
    module = build()
    before = snapshot(module)
    block = bf.from_torch(module)
    assert snapshot(module) == before

    for path, value in fields.items():
        assert functools.reduce(getattr, path.split("."), block.spec) == value
    assert block.spec.num_parameters == sum(weight.numel() for weight in module.parameters())
    for magnitude in [1e-4, 1, 3] if block.spec.type == "moe" else [1e-4, 1, 1e5]:
        x = magnitude * torch.randn(3, 50, DIM)
        expected = module.eval()(x).detach().numpy()
        error = np.abs(np.array(block(mx.array(x.numpy()))) - expected).max()
        assert error <= 1e-5 * np.abs(expected).max()
