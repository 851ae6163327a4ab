import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from nn.support import GATED, MOE, assert_close
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import blockforge as bf
from blockforge.backend import parameters_of

BARE = {key: MOE[key] for key in ("type", "num_experts", "top_k", "score", "renormalize")}


def routed(logits, bias=None, **fields):
    fields |= {"num_experts": len(logits), "selection_bias": bias is not None}
    block = bf.build(BARE | {"dim": 1, "expert": GATED} | fields)
    block.router.weight = mx.array(logits, mx.float32)[:, None]
    if bias is not None:
        block.router.selection_bias = mx.array(bias, mx.float32)
    experts, weights = block.route(mx.ones(1))
    return experts.tolist(), pytest.approx(weights.tolist(), abs=1e-3)


def test_renormalising_and_scale():
    assert routed([2, 1, 0, -1], renormalize=False) == ([0, 1], [0.644, 0.237])
    assert routed([2, 1, 0, -1]) == ([0, 1], [0.731, 0.269])
    assert routed([2, 1, 0, -1], scale=2) == ([0, 1], [1.462, 0.538])


def test_an_epsilon_in_the_sum():
    assert routed([0, -1], score="sigmoid", top_k=1, renormalize_eps=1.5) == ([0], [0.25])


def test_the_root_of_a_softplus_has_a_finite_gradient_where_it_is_zero():
    block = bf.build(BARE, dim=1, expert=GATED, num_experts=3, top_k=3, score="sqrtsoftplus")
    block.router.weight = mx.array([[2.0], [-3.0], [-500.0]])
    roots = torch.nn.functional.softplus(torch.tensor([2.0, -3.0, -500.0])).sqrt()
    assert_close(block.route(mx.ones(1))[1], (roots / roots.sum()).numpy())
    gradients = nn.value_and_grad(block, lambda: block(mx.ones((1, 1))).sum())()[1]
    assert mx.isfinite(gradients["router"]["weight"]).all()


def test_the_selection_bias_chooses_but_does_not_weigh():
    assert routed([2, 1, 0, -1], bias=[0, 0, 0, 1]) == ([3, 0], [0.047, 0.953])


def test_saturated_sigmoids_still_rank_by_logit():
    assert routed([30, 50, 40], score="sigmoid", top_k=1) == ([1], [1])


@pytest.mark.parametrize(("by", "chosen"), [("max", [0, 1]), ("top2", [2, 3])])
def test_groups(by, chosen):
    groups = {"count": 2, "top_k": 1, "by": by}
    assert routed([3, -9, 2, 1], score="sigmoid", groups=groups)[0] == chosen


@pytest.mark.parametrize("weight_on", ["output", "input"])
@pytest.mark.parametrize("tokens", [1, 50])
def test_it_is_the_weighted_sum_of_dense_blocks(weight_on, tokens):
    block, x = bf.build(MOE, dim=32, weight_on=weight_on), mx.random.normal((tokens, 32))
    dense = [bf.build(MOE["expert"], dim=32) for _ in range(4)]
    for index, one in enumerate(dense):
        one.load_weights([(k, array[index]) for k, array in parameters_of(block.experts).items()])
    expected = block.shared(x) * mx.sigmoid(x @ block.shared_gate.weight.T)
    for token, (experts, weights) in enumerate(zip(*block.route(x), strict=True)):
        for expert, w in zip(experts.tolist(), weights, strict=True):
            on_input = weight_on == "input"
            expected[token] += (
                dense[expert](w * x[token]) if on_input else w * dense[expert](x[token])
            )
    assert_close(block(x), expected)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
@pytest.mark.parametrize("tokens", [1, 5])
def test_16_bit_experts_run_on_any_device(dtype, tokens):
    expert = {"type": "plain", "activation": "identity", "inner_dim": 4, "bias": False}
    block = bf.build(BARE, dim=4, num_experts=2, top_k=1, expert=expert, dtype=dtype)
    block.experts.proj_in.apply(mx.ones_like)
    block.experts.proj_out.weight = mx.stack([mx.eye(4, dtype=dtype)] * 2)
    y = block(mx.ones((tokens, 4), dtype))
    assert (y.dtype, y.tolist()) == (dtype, [[4, 4, 4, 4]] * tokens)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradients_reach_the_router_and_just_the_chosen_experts(dtype):
    block = bf.build(MOE, dim=32, dtype=dtype)
    x = mx.random.normal((1, 32)).astype(getattr(mx, dtype))
    gradients = nn.value_and_grad(block, lambda: block(x).square().sum())()[1]
    assert list(gradients["router"]) == ["weight"]
    assert gradients["router"]["weight"].any()
    reached = np.flatnonzero(gradients["experts"]["up_proj"]["weight"].any(axis=(1, 2)))
    assert set(reached) == set(block.route(x)[0][0].tolist())


def test_load_balancing_loss_matches_transformers():
    block, x = bf.build(BARE, dim=32, expert=GATED), 3 * mx.random.normal((2, 9, 32))
    weight = torch.tensor(np.array(block.router.weight), requires_grad=True)
    expected = load_balancing_loss_func((torch.tensor(np.array(x)).flatten(0, 1) @ weight.T,), 4, 2)
    expected.backward()
    loss, gradients = nn.value_and_grad(block, block.load_balancing_loss)(x)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_close(gradients["router"]["weight"], weight.grad.numpy())


def test_the_selection_bias_stays_float32_and_routers_stay_float():
    block = bf.build(MOE, dim=32, dtype="bfloat16", quantization={"group_size": 32})
    assert block.router.selection_bias.dtype == mx.float32
    assert block.router.weight.dtype == block.shared_gate.weight.dtype == mx.bfloat16
    named = bf.build(
        MOE, dim=32, quantization={"group_size": 32, "overrides": {"router": {"bits": 8}}}
    )
    assert named.router.weight.shape == (4, 8)
    assert named(mx.ones(32)).shape == (32,)
