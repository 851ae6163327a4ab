"""A formula that is not upstream's is named as `verify` names it."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from auditing.support import EXPERT, GATED, MOE, Holder, blocks_of, causes, port_of

import blockforge as bf

GELU = {"activation": "gelu"}
GROUPS = {"count": 4, "top_k": 1, "by": "max"}


@pytest.mark.parametrize(
    ("spec", "changes", "cause"),
    [
        (GATED | {"activation": "gelu_tanh"}, GELU, "activation: gelu_tanh"),
        (GATED, {"clamp": 0.5}, "no clamp"),
        (GATED | {"clamp": 0.5}, {"clamp_on": "activation"}, "clamp_on: gate"),
        (GATED | {"up_offset": 1}, {"up_offset": 0}, "up_offset: 1"),
        (MOE, {"expert": GELU, "shared": GELU}, "activation: silu"),
        (MOE, {"score": "sigmoid"}, "score: softmax"),
        (MOE, {"renormalize": False}, "renormalize: true"),
        (MOE, {"top_k": 3}, "top_k: 2"),
        (MOE, {"groups": GROUPS}, "no groups"),
        (MOE | {"scale": 2.5}, {"scale": 1}, "scale: 2.5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_and_the_error_are_those_of_verify(spec, changes, cause):
    upstream = blocks_of(spec, 1)
    port = port_of(upstream, **changes)
    (row,) = bf.audit(port, upstream).rows
    assert (row.status, row.cause) == ("differs", cause)
    x = mx.array(np.random.default_rng(0).standard_normal((32, 64), np.float32))
    verdict = bf.verify(port.blocks[0].ff, x, upstream["model.layers.0.mlp"](x))
    assert cause in [match.change for match in verdict.matches]
    assert row.error == pytest.approx(verdict.error, rel=0.02)


def test_quantizing_hides_neither_the_cause_nor_its_size():
    upstream = blocks_of(GATED | {"activation": "gelu_tanh"}, 1)
    port = port_of(upstream, **GELU)
    exact = bf.audit(port, upstream)
    nn.quantize(port, bits=2)
    assert bf.audit(port, upstream).rows == exact.rows and 1e-5 < exact.rows[0].error < 1e-3


def test_a_clamp_so_high_that_its_place_makes_no_difference():
    upstream = blocks_of(GATED | {"clamp": 16}, 1)
    assert bf.audit(port_of(upstream, clamp_on="activation"), upstream)


def test_a_clamp_that_usual_inputs_never_reach():
    upstream = blocks_of(GATED | {"clamp": 50_000}, 1)
    (row,) = bf.audit(port_of(upstream, clamp=None), upstream).rows
    assert row.cause == "clamp: 50000" and row.error > 1


def test_biases_count_unless_the_port_only_adds_zeros():
    biased, plain = blocks_of(GATED | {"bias": True}, 1), blocks_of(GATED, 1)
    assert causes(bf.audit(port_of(biased, bias=False), biased)) == ["bias: true"]
    port = port_of(plain, bias=True)
    assert causes(bf.audit(port, plain)) == ["bias: false"]
    port.apply(lambda array: mx.zeros_like(array) if array.ndim == 1 else array)
    assert bf.audit(port, plain)


@pytest.mark.parametrize(
    ("routing", "changes"),
    [
        ({"top_k": 1}, {"score": "sigmoid"}),
        ({"top_k": 8}, {"renormalize": False}),
        ({}, {"groups": GROUPS | {"top_k": 2}}),
    ],
    ids=str,
)
def test_other_ways_to_write_the_same_routing(routing, changes):
    upstream = blocks_of(MOE | routing, 1)
    port, x = port_of(upstream, **changes), mx.random.normal((64, 64))
    assert mx.allclose(port.blocks[0].ff(x), upstream["model.layers.0.mlp"](x), atol=1e-6)
    assert bf.audit(port, upstream)


def test_a_shared_expert_may_be_beside_the_mixture_on_either_side():
    whole = blocks_of(MOE, 1)
    apart = port_of(whole, shared=None)
    assert causes(bf.audit(apart, whole)) == ["a shared expert"]
    routed = {"layers.0.moe": apart.blocks[0].ff}
    assert causes(bf.audit(port_of(whole), routed)) == ["no shared expert"]
    apart.blocks[0].dense = shared = whole["model.layers.0.mlp"].shared
    assert bf.audit(apart, whole)
    assert bf.audit(port_of(whole), routed | {"layers.0.shared": shared})
    apart.blocks[0].dense = bf.build(EXPERT | GELU, dim=64).update(shared.parameters())
    assert causes(bf.audit(apart, whole)) == ["shared.activation: silu"]


def test_a_gate_that_the_port_lacks():
    upstream = blocks_of(GATED, 1)
    gated = upstream["model.layers.0.mlp"]
    plain = bf.build(GATED | {"type": "plain", "bias": False})
    plain.proj_in.weight, plain.proj_out.weight = gated.up_proj.weight, gated.down_proj.weight
    assert causes(bf.audit(Holder(ff=plain), upstream)) == ["type: gated"]
