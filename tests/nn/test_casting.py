"""Casting a block, by its own `set_dtype` or by that of the model around it."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.tuner.lora import LoRALinear
from nn.support import GATED, KINDS, MOE, PLAIN, RESIDUAL, assert_close

import blockforge as bf

every_kind = pytest.mark.parametrize("spec", KINDS.values(), ids=KINDS)
CASTS = {
    "own": lambda block, dtype: block.set_dtype(dtype),
    "parent's": lambda block, dtype: nn.Sequential(block).set_dtype(dtype),
    "apply": lambda block, dtype: nn.Sequential(block).apply(lambda array: array.astype(dtype)),
}
every_cast = pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)


def as_built(block, path):
    return block


def saved_and_loaded(block, path):
    bf.save(block, path)
    return bf.load(path)


def rebuilt_from_its_dict(block, path):
    return bf.build(block.spec.to_dict()).update(block.parameters())


def by_hand_from_t5_names(block, path):
    names = {"gate_proj": "wi_0", "up_proj": "wi_1", "down_proj": "wo"}
    mx.save_safetensors(str(path), {f"{v}.weight": block[k].weight for k, v in names.items()})
    spec = {"type": "gated", "activation": "gelu_tanh", "dim": 64, "inner_dim": 128}
    return bf.load_weights(bf.build(spec), path)


@every_cast
@pytest.mark.parametrize(
    "route", [as_built, saved_and_loaded, rebuilt_from_its_dict, by_hand_from_t5_names]
)
def test_t5_stays_finite_in_float16(route, cast, tmp_path):
    block = bf.build("t5-v1.1-small", dim=64, inner_dim=128)
    block.down_proj.weight *= 3000
    x = 15 * mx.random.normal((20, 64))
    exact = block(x)
    assert mx.abs(exact).max() > 65504
    block = route(block, tmp_path / "t5.safetensors")
    cast(block, mx.float16)
    assert_close(block(x.astype(mx.float16)), exact, 4e-3)
    assert block.spec == bf.preset("t5-v1.1-small").replace(dim=64, inner_dim=128, dtype="float16")


def test_specs_that_behave_differently_are_not_equal():
    by_hand = {"type": "gated", "activation": "gelu_tanh", "dim": 512, "inner_dim": 1024}
    assert bf.build(by_hand).spec != bf.preset("t5-v1.1-small")
    assert bf.build(by_hand, overflows_float16=True).spec == bf.preset("t5-v1.1-small")


@every_cast
def test_t5_in_bfloat16_is_bfloat16_throughout(cast):
    cast(block := bf.build("t5-small", dim=8, inner_dim=16), mx.bfloat16)
    assert block(mx.ones(8, mx.bfloat16)).dtype == block.proj_out.weight.dtype == mx.bfloat16


@every_cast
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_no_cast_rounds_the_selection_bias(cast, dtype):
    bias, x = 3 + 0.05 * mx.random.normal((64,)), mx.random.normal((200, 32)).astype(dtype)
    block = bf.build(MOE, dim=32, num_experts=64, top_k=4, score="sigmoid")
    block.router.weight = block.router.weight.astype(dtype).astype(mx.float32)
    block.router.selection_bias = bias
    before = block.route(x)[0]
    cast(block, dtype)
    assert mx.array_equal(block.router.selection_bias, bias)
    assert mx.array_equal(block.route(x)[0], before)


def test_a_new_selection_bias_in_16_bits_is_taken():
    block = bf.build(MOE, dim=32)
    block.load_weights([("router.selection_bias", mx.arange(4, dtype=mx.bfloat16))], strict=False)
    assert block.router.selection_bias.dtype == mx.float32
    assert block.router.selection_bias.tolist() == [0, 1, 2, 3]


@every_cast
@pytest.mark.parametrize("value", [1e5, -1e5])
def test_a_weight_too_large_for_float16_is_named(cast, value):
    block = bf.build(RESIDUAL, dim=32)
    block.ffn.down_proj.weight[3, 5] = value
    with pytest.raises(bf.BlockforgeError, match=r"ffn\.down_proj\.weight has values too large"):
        cast(block, mx.float16)
        block(mx.ones(32, mx.float16))


def test_a_refused_cast_changes_nothing():
    block = bf.build(GATED, dim=32)
    block.down_proj.weight[3, 5] = 1e5
    with pytest.raises(bf.BlockforgeError):
        block.set_dtype(mx.float16)
    assert block.spec.dtype is None and block.gate_proj.weight.dtype == mx.float32


@every_kind
@every_cast
def test_a_cast_to_integers_is_an_error(spec, cast):
    block = bf.build(spec, dim=32)
    with pytest.raises(bf.BlockforgeError, match=r"int8.*nn\.quantize"):
        cast(block, mx.int8)
        block(mx.ones(32))


def test_no_predicate_makes_a_cast_reach_packed_weights():
    block, x = bf.build(GATED, dim=32, quantization={"group_size": 32}), mx.ones(32)
    before = block(x)
    block.set_dtype(mx.float32, lambda dtype: True)
    assert_close(block(x), before)


def test_building_in_float16_draws_no_weights():
    before = mx.get_active_memory()
    block = bf.build("llama-2-7b", dtype="float16")
    assert block.spec.dtype == "float16" and mx.get_active_memory() - before < 2**20


@pytest.mark.parametrize("spec", [*KINDS.values(), MOE | {"weight_on": "input"}])
def test_integer_input_is_read_as_floats(spec):
    block, x = bf.build(spec, dim=32), mx.random.randint(-3, 4, (5, 32))
    assert_close(block(x), block(x.astype(mx.float32)))
    with pytest.raises(bf.BlockforgeError, match="complex"):
        block(x.astype(mx.complex64))


@pytest.mark.parametrize("case", ["a second cast", "lora"])
def test_a_parents_overflowing_cast_is_noticed_after(case):
    block, x = bf.build(GATED, dim=32), mx.ones(32)
    parent = nn.Sequential(block)
    if case == "lora":
        block.gate_proj = LoRALinear.from_base(block.gate_proj)
    else:
        parent.set_dtype(mx.float16)
        block(x)
        parent.set_dtype(mx.float32)
    block.up_proj.weight[0, 0] = 1e5
    parent.set_dtype(mx.float16)
    with pytest.raises(bf.BlockforgeError, match=r"up_proj\.weight has values too large"):
        block(x)


def test_a_parents_cast_to_integers_is_noticed_beside_mxfp4_weights():
    block = bf.build(PLAIN, dim=32, quantization={"mode": "mxfp4"})
    nn.Sequential(block).set_dtype(mx.int8)
    with pytest.raises(bf.BlockforgeError, match="cast to int8"):
        block(mx.ones(32))


@pytest.mark.parametrize("score", ["sigmoid", "softmax"])
@pytest.mark.parametrize(
    ("broken", "has_bias"), [("weight", False), ("weight", True), ("selection_bias", True)]
)
def test_nan_in_a_router_does_not_just_retire_an_expert(broken, has_bias, score):
    block = bf.build(MOE, dim=32, score=score, selection_bias=has_bias)
    block.router[broken][1] = mx.nan
    assert mx.isnan(block(mx.random.normal((5, 32)))).all()
