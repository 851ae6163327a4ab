import copy
from fractions import Fraction

import numpy as np
import pytest
from config.support import GATED, MOE, RESIDUAL

from blockforge import BlockforgeError, preset
from blockforge.config.parse import check_spec, parse_spec
from blockforge.presets import all_presets


def problems(data, **overrides):
    return [str(problem) for problem in check_spec(data, **overrides)[1]]


@pytest.mark.parametrize(
    ("field", "written", "value"),
    [
        *(("inner_dim", form, 11008) for form in ("11008", "11_008", 11008.0, " 11008 ")),
        ("inner_dim", np.int64(7), 7),
        ("dropout", "1e-5", 0.00001),
        ("dropout", np.float32(0.5), 0.5),
        ("mult", "8 / 3", Fraction(8, 3)),
        ("mult", Fraction(4, 2), 2.0),
        ("bias", "yes", True),
        ("bias", None, False),
        ("type", "Gated", "gated"),
        ("dtype", np.dtype("float16"), "float16"),
        ("dtype", "BFloat16", "bfloat16"),
        *(("activation", name, "silu") for name in ("SiLU", "swish")),
        *(
            ("activation", name, "gelu_tanh")
            for name in ("gelu_approx", "gelu_new", "gelu_pytorch_tanh", "gelu-approximate")
        ),
    ],
)
def test_ways_to_write_a_value(field, written, value):
    spec = parse_spec({"type": "gated", "activation": "relu", field: written})
    assert getattr(spec, field) == value and type(getattr(spec, field)) is type(value)


GROUPS = {"count": 4, "top_k": 1, "by": "max"}
MISTAKES = [
    (GATED | {"bais": True}, "[unknown-field] no field 'bais'; did you mean 'bias'?"),
    *(
        (GATED | {name: 8}, f"no field {name!r}; did you mean 'inner_dim'?")
        for name in ("intermediate_size", "d_ff", "hidden_dim")
    ),
    ({"type": "gated", "activaton": "gelu"}, "did you mean 'activation'?"),
    ({"typ": "gated", "activation": "gelu"}, "did you mean 'type'?"),
    (GATED | {"zzz": None}, "no field 'zzz'; choose from type, dim,"),
    *(
        (spec | {key: value}, f"no field {key!r}; choose from")
        for spec, key, value in [
            ({"type": "gated", "activation": "silu"}, "inner_scaling", {"type": "rms", "eps": 1}),
            ({"type": "gated", "activation": "silu", "mult": 2}, "inner_act", "relu"),
            ({"type": "gated", "activation": "silu"}, "inner_bias", True),
            ({"preset": "t5-small"}, "activation_dropout", 0.1),
            (MOE, "router_scale", 2.5),
            (MOE, "shared_experts", 2),
            (MOE, "num_shared_experts", 2),
        ]
    ),
    (
        {key.removeprefix("num_"): value for key, value in MOE.items()},
        "no field 'experts'; did you mean 'num_experts'?",
    ),
    (GATED | {3: 1}, "no field 3"),
    (GATED | {"dim:4": None}, "with a space after the colon"),
    (GATED | {"_target_": "os.system"}, "no field '_target_'"),
    (GATED | {"type": "plain", "clamp": 7}, "'clamp' belongs to gated"),
    (MOE | {"d_ff": 8}, "'inner_dim' goes inside 'expert'"),
    (RESIDUAL | {"eps": 1}, "'eps' goes inside 'norm'"),
    (GATED | {"type": "gatd"}, "[unknown-type] type: no type 'gatd'; did you mean 'gated'?"),
    (GATED | {"type": "swiglu"}, "write `type: gated, activation: silu`"),
    (GATED | {"type": ["gated"]}, "no type ['gated']"),
    (GATED | {"activation": "swiglu"}, "write `type: gated, activation: silu`"),
    ("swiglu", "write `type: gated, activation: silu`"),
    (GATED | {"activation": "gleu"}, "no activation 'gleu'; did you mean 'gelu'?"),
    (GATED | {"activation": "gelu_fast"}, "gelu_tanh for transformers' gelu_fast"),
    ("llama2-7b", "[unknown-preset] preset: no preset 'llama2-7b'; did you mean 'llama-2-7b'?"),
    ({"activation": "silu"}, "[missing-field] 'type' or 'preset' is required"),
    ({"type": "plain"}, "[missing-field] 'activation' is required"),
    (RESIDUAL | {"norm": {"type": "rms"}}, "norm: 'eps' is required"),
    (RESIDUAL | {"norm": "rms"}, "norm: expected a mapping, not 'rms'"),
    (RESIDUAL | {"placement": "pree"}, "placement: can't be 'pree'; did you mean 'pre'?"),
    (RESIDUAL | {"ffn": RESIDUAL}, "ffn.type: a residual spec can't go here"),
    (RESIDUAL | {"ffn": 4}, "ffn: expected a spec's fields or a preset name, not 4"),
    (MOE | {"expert": "llama-4-scout"}, "a moe spec can't go here"),
    (
        RESIDUAL | {"ffn": MOE | {"expert": GATED | {"inner_dim": -1}}},
        "[out-of-range] ffn.expert.inner_dim: must be at least 1, not -1",
    ),
    (GATED | {"inner_dim": True}, "expected a number, not a flag"),
    (GATED | {"inner_dim": np.True_}, "expected a number"),
    (GATED | {"inner_dim": "0100"}, "octal"),
    (GATED | {"inner_dim": "11,008"}, "no comma"),
    (GATED | {"inner_dim": 4096.5}, "expected a whole number, not 4096.5"),
    (GATED | {"inner_dim": 10**5000}, "past the limit of 16,777,216"),
    (GATED | {"dropout": 1}, "must be less than 1, not 1"),
    (GATED | {"clamp_on": "activation"}, "there is no `clamp`"),
    (MOE | {"renormalize": False, "renormalize_eps": 1e-6}, "`renormalize` is false"),
    (GATED | {"clamp": float("nan")}, "expected a number, not nan"),
    (GATED | {"up_offset": 1e300}, "past the limit of 1e+38"),
    (GATED | {"bias": 2}, "expected true or false, not 2"),
    ({"type": "plain", "activation": "relu", "mult": "8/0"}, "a fraction such as 8/3"),
    ({"type": "plain", "activation": "relu", "mult": "999999999/1"}, "past the limit"),
    ({"type": "plain", "activation": "relu", "mult": 0.1, "dim": 4}, "a hidden width of 0"),
    (RESIDUAL | {"dim": 8, "ffn": "t5-small"}, "[dim-mismatch] ffn.dim: is 512"),
    (RESIDUAL | {"dim": 8, "ffn": GATED | {"dim_out": 4}}, "the skip connection needs dim (8)"),
    (MOE | {"expert": GATED | {"dim_out": 4}, "shared": GATED | {"dim_out": 5}}, "experts give 4"),
    (RESIDUAL | {"ffn": GATED | {"dtype": "float16"}}, "[misplaced-field] ffn.dtype"),
    (RESIDUAL | {"norm": {"type": "rms", "eps": 1, "affine": 0, "offset": 1}}, "needs a weight"),
    (MOE | {"top_k": 9}, "[bad-routing] top_k: is 9, more than num_experts (8)"),
    (MOE | {"num_experts": 10**6}, "past the limit of 65,536"),
    (MOE | {"groups": GROUPS | {"count": 3}}, "groups.count: 3 does not divide num_experts (8)"),
    (MOE | {"groups": GROUPS, "top_k": 3}, "leaves 2 experts to choose from"),
    (MOE | {"shared_gate": True}, "no `shared` FFN"),
    (GATED | {"quantization": {"bits": 7}}, "affine has no bits of 7"),
    (
        GATED | {"quantization": {"bit": 8, "group_size": 32}},
        "quantization: no field 'bit'; did you mean 'bits'?",
    ),
    (GATED | {"quantization": {"group_size": 32, "overrides": {"down": False}}}, "no projection"),
    (GATED | {"quantization": {"overrides": {1: False}}}, "expected a name, not 1"),
    (
        GATED | {"dim": 64, "quantization": {"group_size": 64}},
        "down_proj: group_size 64 does not divide the input width 96; use group_size: 32",
    ),
    ({"preset": "llama-2-7b", "dim": 64}, "also set inner_dim (or mult)"),
    ({"preset": "llama-4-scout", "dim": 64, "expert": {"mult": 2}}, "set shared.inner_dim"),
    (None, "expected a spec's fields or a preset name, not None"),
]


@pytest.mark.parametrize(("data", "message"), MISTAKES, ids=[text[:40] for _, text in MISTAKES])
def test_a_mistake_gets_one_message_that_says_what_to_write(data, message):
    spec, (problem,) = check_spec(data)
    assert spec is None and message in str(problem)


@pytest.mark.parametrize(
    ("data", "rules"),
    [
        ({"type": "gatd", "inner_dim": 0}, "unknown-type missing-field out-of-range"),
        ({"type": "zzz", "top_k": 0, "num_experts": 2}, "unknown-type out-of-range"),
        ({"inner_dim": 0, "zzz": 1}, "missing-field unknown-field out-of-range"),
        ({"preset": "zzz", "bais": 3}, "unknown-preset unknown-field wrong-type"),
        ({"preset": "llama2-7b", "dim": 8}, "unknown-preset missing-field"),
        (GATED | {"activation": "x", "quantization": {}}, "unknown-activation bad-quantization"),
        (
            RESIDUAL | {"dim": 8, "ffn": "t5-small", "norm": {"type": "rms"}},
            "missing-field dim-mismatch",
        ),
    ],
)
def test_one_mistake_does_not_hide_the_next(data, rules):
    assert [problem.rule for problem in check_spec(data)[1]] == rules.split()


def test_preset_overrides():
    assert parse_spec({"preset": "llama-2-7b", "bias": True}).bias
    assert parse_spec({"preset": "llama-2-7b", "mult": 2}).inner_dim == 8192
    assert parse_spec("llama-2-7b", dim=64, mult=2).inner_dim == 128
    assert parse_spec({"preset": "llama-2-7b", "inner_dim": 5}, dim=64).inner_dim == 5
    assert parse_spec({"preset": "t5-small", "bias": None, "dim": "512"}) == preset("t5-small")
    assert parse_spec("llama-4-scout", shared=None, expert={"bias": True}).to_dict()["expert"] == (
        {"type": "gated", "inner_dim": 8192, "activation": "silu", "bias": True}
    )
    assert parse_spec("llama-4-scout", shared=None).shared is None
    with pytest.raises(BlockforgeError, match="also set inner_dim"):
        parse_spec("llama-2-7b", dim=64)


def test_presets_and_specs_go_wherever_a_spec_does():
    by_name = parse_spec(RESIDUAL | {"ffn": "t5-small"})
    assert by_name.dim == 512 and by_name.ffn == preset("t5-small")
    assert parse_spec(RESIDUAL, ffn=preset("t5-small")) == by_name
    assert parse_spec(RESIDUAL | {"ffn": "t5-small"}, ffn={"bias": True}).ffn.bias


def test_neither_the_callers_data_nor_a_preset_is_changed():
    data = RESIDUAL | {"ffn": {"preset": "llama-4-scout", "expert": {"activaton": 1}}}
    before = copy.deepcopy((data, all_presets()))
    assert problems(data, norm={"eps": "x"})
    assert (data, all_presets()) == before


def test_mult_beside_inner_dim_is_a_warning_and_inner_dim_wins():
    with pytest.warns(UserWarning, match=r"warning\[no-effect\] mult"):
        assert parse_spec(GATED | {"dim": 8, "mult": 2}).inner_dim == 96
    assert problems(GATED, mult=2) == []
    assert "multiple_of" in problems("t5-small", multiple_of=64)[0]


def test_a_mapping_that_contains_itself():
    data = dict(RESIDUAL)
    data["ffn"] = data
    assert "limit" in problems(data)[0]
