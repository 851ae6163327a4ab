import mlx.core as mx
import numpy as np
import pytest
import torch
from nn.support import GATED, MOE, RESIDUAL, as_float64, assert_close

import blockforge as bf
from blockforge.reference import llama_mlp_block

FORMULAS = {
    "pre": lambda x, ffn, norm, _: x + 0.5 * ffn(norm(x)),
    "post": lambda x, ffn, norm, _: norm(x + 0.5 * ffn(x)),
    "output": lambda x, ffn, norm, _: x + 0.5 * norm(ffn(x)),
    "sandwich": lambda x, ffn, norm, out_norm: x + 0.5 * out_norm(ffn(norm(x))),
}


def residual(norm, **fields):
    block = bf.build({"type": "residual", "dim": 16, "ffn": GATED, "norm": norm} | fields)
    for name in block.spec.norm_names:
        block[name].apply(lambda array: mx.random.normal(array.shape))
    return block


def test_against_the_numpy_reference():
    block, x = residual({"type": "rms", "eps": 1e-6}), 1e-3 * mx.random.normal((2, 3, 16))
    matrices = [as_float64(block.ffn[f"{name}_proj"].weight).T for name in ("gate", "up", "down")]
    assert_close(block(x), llama_mlp_block(as_float64(x), as_float64(block.norm.weight), *matrices))


@pytest.mark.parametrize("placement", FORMULAS)
@pytest.mark.parametrize(
    "norm",
    [
        {"type": "rms", "offset": 1},
        {"type": "rms", "affine": False},
        {"type": "rms", "bias": True},
        {"type": "layer"},
        {"type": "layer", "bias": False, "offset": 1},
        {"type": "layer", "affine": False},
    ],
    ids=str,
)
def test_placements_and_norms_against_pytorch(placement, norm):
    block = residual(norm | {"eps": 1e-2}, placement=placement, scale=0.5)

    def torch_norm(name):
        def apply(x):
            normalize = getattr(torch.nn.functional, f"{norm['type']}_norm")
            y = normalize(torch.tensor(np.array(x)), (16,), eps=1e-2).numpy()
            weight = block[name].get("weight", 1) + norm.get("offset", 0)
            return mx.array(y) * weight + block[name].get("bias", 0)

        return apply

    x = 0.3 * mx.random.normal((5, 16)) + 0.2
    expected = FORMULAS[placement](x, block.ffn, torch_norm("norm"), torch_norm("out_norm"))
    assert_close(block(x), expected)


def test_a_fresh_norm_with_an_offset_multiplies_by_one():
    block = bf.build(
        {
            "type": "residual",
            "dim": 2,
            "ffn": GATED,
            "norm": {"type": "rms", "eps": 1e-9, "offset": 1},
        }
    )
    assert block.norm(mx.array([3.0, 4.0])).tolist() == pytest.approx([0.8485, 1.1314], abs=1e-4)


@pytest.mark.parametrize("placement", ["pre", "post", "output", "sandwich"])
def test_a_residual_mixture_routes_what_its_ffn_is_given(placement, monkeypatch):
    block = bf.build(RESIDUAL | {"ffn": MOE, "placement": placement}, dim=32)
    block.norm.weight = mx.random.normal((32,))
    x, seen, mix = 5 * mx.random.normal((9, 32)), [], block.ffn._mix
    monkeypatch.setattr(type(block.ffn), "_mix", lambda _, x: seen.append(x) or mix(x))
    block(x)
    assert_close(list(block.route(x)), list(block.ffn.route(seen[0])))
    assert_close(block.load_balancing_loss(x), block.ffn.load_balancing_loss(seen[0]))
    assert not hasattr(bf.build(RESIDUAL, dim=32), "route")
