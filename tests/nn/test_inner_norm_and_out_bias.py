import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten
from nn.support import GATED, MOE, PLAIN, RESIDUAL, assert_close
from torch.nn import functional

import blockforge as bf
from blockforge.config.parse import parse_spec

RMS = {"type": "rms", "eps": 1e-5}
LAYER = {"type": "layer", "eps": 1e-6}
SPECS = {
    "out_bias alone": GATED | {"out_bias": True},
    "no out_bias": PLAIN | {"out_bias": False},
    "rms": GATED | {"activation": "relu2", "inner_norm": RMS},
    "layer": PLAIN | {"inner_norm": LAYER},
    "offset": GATED | {"inner_norm": RMS | {"offset": 1}, "out_bias": True},
    "no weight": GATED | {"inner_norm": LAYER | {"affine": False}},
}


def built(spec, dim=32):
    """With no norm weight left at 0 or 1."""
    block = bf.build(spec, dim=dim)
    return block.apply(lambda a: a + mx.random.normal(a.shape) / 4 if a.ndim == 1 else a)


def in_torch(data, weights, x):
    def project(name, x):
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    if data["type"] == "plain":
        hidden = project("proj_in", x).relu()
    else:
        gate = project("gate_proj", x)
        gate = gate.relu().square() if data["activation"] == "relu2" else functional.silu(gate)
        hidden = gate * project("up_proj", x)
    if norm := data.get("inner_norm"):
        weight = weights.get("inner_norm.weight", torch.ones(64)) + norm.get("offset", 0)
        if norm["type"] == "rms":
            hidden = functional.rms_norm(hidden, [64], weight, norm["eps"])
        else:
            bias = weights.get("inner_norm.bias")
            hidden = functional.layer_norm(hidden, [64], weight, bias, norm["eps"])
    return project("proj_out" if data["type"] == "plain" else "down_proj", hidden)


@pytest.mark.parametrize("name", SPECS)
def test_values_and_gradients_match_torch(name):
    block = built(SPECS[name])
    assert {key: a.shape for key, a in block.weights().items()} == block.spec.parameter_shapes()
    weights = {k: torch.tensor(np.array(a)).requires_grad_() for k, a in block.weights().items()}
    for size in (1e-3, 1, 1e3):
        x, cotangent = size * mx.random.normal((5, 32)), mx.random.normal((5, 32))
        given = torch.tensor(np.array(x)).requires_grad_()
        y = in_torch(SPECS[name], weights, given)
        expected = torch.autograd.grad(
            y, [given, *weights.values()], torch.tensor(np.array(cotangent))
        )
        assert_close(block(x), y.detach().numpy())

        def loss(x, parameters, cotangent=cotangent):
            return (block.update(parameters)(x) * cotangent).sum()

        before = block.parameters()
        of_x, of_weights = mx.grad(loss, (0, 1))(x, before)
        block.update(before)
        found = [of_x, *map(dict(tree_flatten(of_weights)).get, weights)]
        assert_close(found, [gradient.numpy() for gradient in expected])


def test_which_projections_have_a_bias():
    def biased(spec):
        return [key for key in bf.build(spec, dim=8).weights() if key.endswith(".bias")]

    assert biased(GATED | {"out_bias": True}) == ["down_proj.bias"]
    assert biased(PLAIN | {"out_bias": False}) == ["proj_in.bias"]
    moe = MOE | {"expert": GATED | {"out_bias": True}}
    assert biased(RESIDUAL | {"ffn": moe}) == ["ffn.experts.down_proj.bias"]


def test_equal_specs_compare_equal_and_state_no_more_than_they_need():
    usual = parse_spec(PLAIN)
    assert usual.out_bias and usual == parse_spec(PLAIN | {"out_bias": True})
    assert not {"out_bias", "inner_norm"} & usual.model_dump().keys()
    spec = parse_spec(GATED | {"out_bias": True, "inner_norm": LAYER | {"bias": True}}, dim=8)
    assert spec.to_dict() == GATED | {
        "dim": 8,
        "bias": False,
        "out_bias": True,
        "inner_norm": LAYER,
    }
    assert spec.formula == "down_proj(inner_norm(silu(gate_proj(x)) * up_proj(x)))"
    assert spec.num_parameters == 3 * 8 * 64 + 8 + 2 * 64
    assert spec.replace(inner_norm={"eps": 1}).inner_norm.type == "layer"
    assert spec.replace(inner_norm=None, out_bias=None) == parse_spec(GATED, dim=8)


def test_routed_experts_cannot_have_an_inner_norm():
    with pytest.raises(bf.BlockforgeError, match=r"ffn.expert.inner_norm.*routed experts can't"):
        parse_spec(RESIDUAL | {"ffn": MOE | {"expert": SPECS["rms"]}})


def test_hidden_values_beyond_float16_are_normed_first():
    block, x = built(SPECS["rms"]), 100 * mx.random.normal((3, 32))
    assert (block.gate_proj(x) ** 2 * block.up_proj(x)).max() > 65504
    (y,), (slope,) = mx.vjp(block, [x], [x])
    block.set_dtype(mx.float16)
    found = mx.vjp(block, [x := x.astype(mx.float16)], [x])
    assert block(x).dtype == block.inner_norm.weight.dtype == mx.float16
    assert_close(found, [[y], [slope]], 1e-2)


def test_quantizing_keeps_the_norm_and_fresh_weights_reset_it():
    block = built(MOE | {"shared": SPECS["layer"]})
    before = block.shared.inner_norm.weight
    nn.quantize(block, 32, 8)
    assert block.weights()["shared.inner_norm.weight"] is before
    assert {key: a.shape for key, a in block.weights().items()} == block.spec.parameter_shapes()
    block.reset_parameters()
    assert [set(a.tolist()) for a in block.shared.inner_norm.values()] == [{1}, {0}]
