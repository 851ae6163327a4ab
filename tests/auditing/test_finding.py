"""FFNs are found however a model arranges them, and what can't be read never passes."""

import mlx.core as mx
import mlx.nn as nn
import pytest
import torch
from auditing.models import InlineLayer, linear_like
from auditing.support import GATED, MOE, Holder, blocks_of, causes, port_of, statuses, swap
from families.upstream import tiny_config, tiny_model
from mlx_lm.models.switch_layers import SwitchGLU

import blockforge as bf

X = mx.ones((1, 5, 32))


class TheirMLP(torch.nn.Module):
    def __init__(self, dim_out=32):
        super().__init__()
        self.fc1, self.fc2 = torch.nn.Linear(32, 48), torch.nn.Linear(48, dim_out)

    def forward(self, x):
        return self.fc2(torch.nn.functional.gelu(self.fc1(x)))


def upstream_of(count, **options):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(TheirMLP(**options) for _ in range(count)))


class Bare(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.a, self.b = linear_like(theirs.fc1), linear_like(theirs.fc2)

    def __call__(self, x):
        return self.b(nn.gelu(self.a(x)))


class Normed(Bare):
    def __init__(self, theirs):
        super().__init__(theirs)
        self.norm = nn.RMSNorm(32)

    def __call__(self, x):
        return super().__call__(self.norm(x))


class WithSkip(Normed):
    def __call__(self, x):
        return x + super().__call__(x)


class Pooling(WithSkip):
    def __call__(self, x):
        return super().__call__(x + x.mean(axis=1, keepdims=True))


class AttentionPoolHead(Bare):
    pass


@pytest.mark.parametrize("kind", [Bare, Normed, WithSkip, AttentionPoolHead])
def test_a_module_may_hold_the_norm_too_and_have_any_name(kind):
    upstream = upstream_of(3)
    port = nn.Sequential(*map(kind, upstream))
    assert statuses(bf.audit(port, upstream)) == ["same"] * 3
    port.layers[1].b.bias += 1
    assert statuses(bf.audit(port, upstream)) == ["same", "differs", "same"]


def test_a_layer_scale_with_three_axes_is_no_stack_of_experts():
    class ScaledMLP(TheirMLP):
        def __init__(self):
            super().__init__()
            self.norm, self.gamma = torch.nn.LayerNorm(32), torch.nn.Parameter(torch.ones(1, 1, 32))

        def forward(self, x):
            return x + self.gamma * super().forward(self.norm(x))

    assert bf.audit(Bare(upstream := ScaledMLP()), upstream)


def test_an_ffn_that_ends_at_another_width():
    upstream = upstream_of(1, dim_out=10)
    assert bf.audit(Holder(head=Bare(upstream[0])), upstream)


def test_a_layer_that_does_more_than_its_ffn_is_watched():
    upstream = upstream_of(2)
    port = nn.Sequential(*map(Pooling, upstream))
    assert statuses(bf.audit(port, upstream)) == ["unchecked"] * 2
    assert bf.audit(port, upstream, lambda: port(X))


def test_a_run_does_not_excuse_what_an_ffn_module_does():
    upstream = upstream_of(1)
    port = nn.Sequential(type("PoolingMLP", (Pooling,), {})(upstream[0]))
    assert statuses(bf.audit(port, upstream, lambda: port(X))) == ["unchecked"]


def test_two_inline_ffns_in_a_layer_that_is_in_training_mode():
    class Macaron(Holder):
        def __call__(self, x, mask):
            x = x + self.b(self.drop(nn.gelu(self.a(x))))
            return x + self.d(self.act(self.c(x)))

    upstream = upstream_of(2)
    layers = [linear_like(layer) for mlp in upstream for layer in (mlp.fc1, mlp.fc2)]
    layer = Macaron(**dict(zip("abcd", layers, strict=True)), drop=nn.Dropout(), act=nn.relu)
    report = bf.audit(port := Holder(layer=layer), upstream, lambda: layer(X, None))
    assert [row.port for row in report.rows] == ["layer.a", "layer.c"]
    assert causes(report) == [None, "activation: gelu"] and port.layer.drop.training


def test_a_run_shows_the_order_of_layers_without_numbers():
    upstream = upstream_of(2)
    port = Holder(last=Bare(upstream[1]), first=Bare(upstream[0]))
    assert bf.audit(port, upstream, lambda: port.last(port.first(X)))
    swap(port.first, port.last)
    report = bf.audit(port, upstream, lambda: port.last(port.first(X)))
    assert causes(report) == ["loaded in the place of 1", "loaded in the place of 0"]


def test_a_run_clears_a_list_that_is_used_backwards():
    upstream = upstream_of(2)
    port = Holder(layers=[InlineLayer(mlp.fc1, mlp.fc2, nn.gelu) for mlp in upstream[::-1]])
    assert bf.audit(port, upstream, lambda: [layer(X, None) for layer in port.layers[::-1]])


def test_a_mixture_that_no_spec_expresses_has_a_row():
    sizes = {"expert_ffn_hidden_size": 16, "zero_expert_num": 4, "num_hidden_layers": 4}
    report = bf.audit(Holder(), tiny_model(tiny_config("longcat_flash", **sizes)))
    unchecked = [row.upstream for row in report.rows if row.status == "unchecked"]
    assert unchecked == [f"model.layers.{number}.mlp.experts" for number in range(2)]


def test_a_capacity_that_no_trial_reaches_is_not_passed_over():
    class Mixture(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.experts, self.router = torch.nn.ModuleList(upstream_of(3)), torch.nn.Linear(32, 3)

        def forward(self, x):
            x = x.flatten(0, -2)
            (scores, chosen), y = self.router(x).softmax(-1).max(-1), torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                tokens = (chosen == number).nonzero()[: getattr(self, "capacity", None), 0]
                y[tokens] = scores[tokens, None] * expert(x[tokens])
            return y

    port = bf.from_torch(upstream := Mixture())
    assert bf.audit(port, upstream)
    upstream.capacity = 4096
    (row,) = bf.audit(port, upstream).rows
    assert row.status == "unchecked" and "capacity" in row.cause
    assert "capacity" in bf.load_blocks(upstream).left[""]


def test_a_gate_in_blocks_is_no_stack_of_experts():
    report = bf.audit(Holder(), tiny_model(tiny_config("recurrent_gemma")))
    assert [row.upstream for row in report.rows] == [f"model.layers.{n}.mlp_block" for n in (0, 1)]


def test_experts_in_a_list_do_not_pass_without_their_routing():
    upstream = torch.nn.Module()
    upstream.experts, upstream.gate = torch.nn.ModuleList(upstream_of(3)), torch.nn.Linear(32, 5)
    port = Holder(ffns=[Bare(expert) for expert in upstream.experts])
    assert statuses(bf.audit(port, upstream)) == ["unchecked"]


@pytest.mark.parametrize("mode", [None, "mxfp4"])
def test_experts_that_the_layer_routes_are_unchecked(mode):
    upstream = blocks_of(MOE | {"shared": None}, 1)
    experts = SwitchGLU(64, 64, 8).update(upstream["model.layers.0.mlp"].experts.parameters())
    if mode:
        nn.quantize(experts, mode=mode)
    (row,) = bf.audit(Holder(switch=experts), upstream).rows
    assert (row.status, row.port) == ("unchecked", "switch") and "no mixture" in row.cause


def test_experts_with_a_second_scale_are_not_taken_for_ours():
    experts = SwitchGLU(64, 64, 8)
    for name in ("gate_proj", "up_proj", "down_proj"):
        experts[name] = experts[name].to_quantized(16, 4, "nvfp4", global_scale=True)
    assert not bf.patch(Holder(switch=experts)).swapped


def test_a_block_with_other_code_is_not_taken_at_its_word():
    def doubled(cls):
        return type("Doubled", (cls,), {"__call__": lambda self, x: 2 * cls.__call__(self, x)})

    upstream = blocks_of(GATED)
    port = port_of(upstream)
    for module in (port.blocks[0].ff, port.blocks[1].ff.up_proj):
        module.__class__ = doubled(type(module))
    assert statuses(bf.audit(port, upstream)) == ["unchecked", "unchecked", "same"]


def test_narrow_layers_and_small_routers_are_not_paired_by_chance():
    expert = {"type": "gated", "activation": "silu", "inner_dim": 48}
    upstream = blocks_of(MOE | {"dim": 4, "num_experts": 2, "expert": expert, "shared": None}, 24)
    port = port_of(upstream)
    for layer in port.blocks[::2]:
        layer.ff.reset_parameters()
    assert statuses(bf.audit(port, upstream)) == ["missing", "same"] * 12


def test_an_ffn_that_shares_a_projection_with_attention_is_unchecked():
    from diffusers import FluxTransformer2DModel

    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    flux = FluxTransformer2DModel(num_layers=1, num_single_layers=2, **sizes)
    block = flux.transformer_blocks[0]
    port = Holder(image=bf.from_torch(block.ff), text=bf.from_torch(block.ff_context))
    assert bf.audit(port, flux, only="transformer_blocks")
    report = bf.audit(port, flux, only="*transformer_blocks")
    assert statuses(report) == ["same", "same", "unchecked", "unchecked"]
    assert report.rows[3].upstream == "single_transformer_blocks.1"
    assert "shares a projection" in report.rows[3].cause
