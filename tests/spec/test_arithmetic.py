import copy
import pickle

import pytest
import yaml
from config.support import GATED, MOE, RESIDUAL
from hypothesis import given, settings
from spec.strategies import specs

from blockforge import BlockforgeError, load_spec, preset
from blockforge.config.parse import parse_spec
from blockforge.config.writing import to_yaml


def gated(**fields):
    return parse_spec({"type": "gated", "activation": "silu"} | fields)


@pytest.mark.parametrize(
    ("fields", "inner_dim"),
    [
        ({"dim": 10}, 40),
        ({"dim": 10, "mult": 2.59}, 25),
        ({"dim": 4096, "mult": "8/3", "multiple_of": 256}, 11008),
        ({"dim": 5120, "mult": "8/3", "multiple_of": 256}, 13824),
        ({"dim": 49, "mult": "1/49"}, 1),  # 49 * (1 / 49) is below 1 in floats
        ({"inner_dim": 7}, 7),
        ({"mult": 2}, None),
    ],
)
def test_hidden_width(fields, inner_dim):
    assert gated(**fields).inner_dim == inner_dim


def test_a_width_from_mult_follows_dim_and_a_stated_one_stays():
    assert gated(dim=8, mult=2).replace(dim=16).inner_dim == 32
    assert gated(dim=8, inner_dim=16).replace(dim=16).inner_dim == 16
    assert gated(dim=8, inner_dim=16).replace(mult=3).inner_dim == 24
    assert gated(dim=8, mult=2).model_copy(update={"dim": 4}).inner_dim == 8


def test_dense_shapes_and_costs():
    spec = parse_spec({"type": "plain", "activation": "relu", "dim": 4, "dim_out": 3, "mult": 2})
    assert spec.parameter_shapes() == {
        "proj_in.weight": (8, 4),
        "proj_in.bias": (8,),
        "proj_out.weight": (3, 8),
        "proj_out.bias": (3,),
    }
    assert (spec.num_parameters, spec.flops_per_token, spec.num_bytes) == (67, 112, 268)
    assert spec.replace(dtype="float16", out_dtype="float32").num_bytes == 40 * 2 + 27 * 4


def test_moe_counts_all_experts_but_computes_with_top_k():
    spec = parse_spec(MOE, dim=4, shared=GATED, shared_gate=True, selection_bias=True)
    one, routers = 3 * 4 * 96, 8 * 4 + 4
    assert spec.parameter_shapes()["experts.down_proj.weight"] == (8, 4, 96)
    assert spec.num_parameters == 9 * one + routers + 8
    assert spec.num_active_parameters == 3 * one + routers + 8
    assert spec.flops_per_token == 2 * (3 * one + routers)


@pytest.mark.parametrize(
    ("norm", "keys"),
    [
        ({"type": "rms"}, ["norm.weight"]),
        ({"type": "layer"}, ["norm.weight", "norm.bias"]),
        ({"type": "layer", "bias": False}, ["norm.weight"]),
        ({"type": "layer", "affine": False}, []),
    ],
)
def test_norm_weights(norm, keys):
    shapes = parse_spec(RESIDUAL, dim=4, norm=norm).parameter_shapes()
    assert [key for key in shapes if "norm" in key] == keys


def test_either_level_may_state_dim_and_a_keyword_replaces_it_at_both():
    inner = RESIDUAL | {"ffn": MOE | {"expert": GATED | {"dim": 4}}}
    assert parse_spec(inner) == parse_spec(RESIDUAL | {"ffn": MOE, "dim": 4})
    assert parse_spec(inner, dim=8).ffn.expert.dim == 8


def test_an_override_packs_its_own_projection():
    overrides = {"down_proj": {"bits": 8, "group_size": 32}, "up_proj": False}
    spec = gated(dim=64, inner_dim=128, quantization={"overrides": overrides})
    shapes = spec.parameter_shapes()
    assert (shapes["down_proj.weight"], shapes["down_proj.scales"]) == ((64, 32), (64, 4))
    assert (shapes["gate_proj.weight"], shapes["gate_proj.biases"]) == ((128, 8), (128, 1))
    assert shapes["up_proj.weight"] == (128, 64)
    assert spec.num_parameters == 3 * 64 * 128


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [("ffn", "experts"), ("experts", "up_proj"), ("up_proj", "experts.up_proj")],
)
def test_the_most_specific_override_wins_in_any_order(wide, narrow):
    overrides = [(wide, False), (narrow, {"bits": 8})]
    for written in (overrides, overrides[::-1]):
        quantization = {"group_size": 32, "overrides": dict(written)}
        spec = parse_spec(RESIDUAL | {"ffn": MOE}, dim=32, quantization=quantization)
        assert spec.packings()["ffn.experts.up_proj"].bits == 8


def test_routers_stay_float_unless_named():
    spec = parse_spec(RESIDUAL | {"ffn": MOE}, dim=32, quantization={"group_size": 32})
    assert "ffn.router" not in spec.packings()
    for name, is_packed in [("ffn", False), ("router", True)]:
        named = spec.replace(quantization={"group_size": 32, "overrides": {name: {"bits": 8}}})
        assert ("ffn.router" in named.packings()) == is_packed


def test_questions_that_need_dim_ask_for_it():
    with pytest.raises(BlockforgeError, match="set `dim`"):
        gated().parameter_shapes()


def test_replace_checks_and_unsets():
    assert gated(dtype="float16", clamp=7).replace(dtype=None, clamp=None) == gated()
    with pytest.raises(BlockforgeError, match=r"expert\.inner_dim: must be at least 1, not 0"):
        preset("llama-4-scout").replace(expert={"inner_dim": 0})


def test_specs_are_frozen():
    with pytest.raises(ValueError, match="frozen"):
        gated().dim = 3


def test_yaml_keeps_eps_a_float_and_a_comment_a_comment():
    text = to_yaml(parse_spec(RESIDUAL).to_dict(), "from a\nscale: 9\u2028bias: 1\x1b[2J")
    assert yaml.safe_load(text) == RESIDUAL | {"ffn": GATED | {"bias": False}}
    assert "\x1b" not in text


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(specs())
def test_any_spec_round_trips(tmp_path_factory, spec):
    path = tmp_path_factory.getbasetemp() / "round-trip.yaml"
    path.write_text(to_yaml(spec.to_dict()))
    copies = [
        load_spec(path),
        parse_spec(yaml.safe_load(path.read_text())),
        parse_spec(spec.model_dump()),
        type(spec).model_validate_json(spec.model_dump_json()),
        pickle.loads(pickle.dumps(spec)),
        copy.deepcopy(spec),
    ]
    for other in copies:
        assert other == spec and hash(other) == hash(spec)
        assert other.parameter_shapes() == spec.parameter_shapes()
