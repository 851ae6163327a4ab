"""The fields `modulation` and `layer_scale`, as users write them."""

import pytest
import yaml
from cli.support import cli
from config.support import RESIDUAL, diagnostics_of, write
from config.test_schema import VALIDATOR
from omegaconf import OmegaConf

import blockforge as bf
from blockforge.config.parse import parse_spec

START = yaml.safe_dump(RESIDUAL)


def test_order_and_case_mean_nothing():
    spec = parse_spec(RESIDUAL, modulation=["shift", "gate"])
    data = RESIDUAL | {"modulation": ["Gate", "shift"]}
    VALIDATOR.validate(data)
    for written in (data, OmegaConf.create(data), RESIDUAL | {"modulation": {"gate", "shift"}}):
        assert parse_spec(written) == spec and hash(parse_spec(written)) == hash(spec)
    assert spec.to_dict()["modulation"] == ["shift", "gate"]


def test_unset_fields_leave_no_trace():
    spec = parse_spec(RESIDUAL, modulation=["gate"], layer_scale=True)
    for bare in (spec.replace, lambda **fields: parse_spec(spec, **fields)):
        assert bare(modulation=None, layer_scale=False).to_dict().keys() == RESIDUAL.keys()


@pytest.mark.parametrize(
    ("text", "rule", "column", "message"),
    [
        ("modulation: true", "wrong-type", 13, "list some or all of [shift, scale, gate]"),
        ("modulation: false", "wrong-type", 13, "leave it out"),
        ("modulation: gate", "wrong-type", 13, "write [gate]"),
        ("modulation: shift, scale", "wrong-type", 13, "write [shift, scale]"),
        ("modulation: {gate: true}", "wrong-type", 1, "expected a list"),
        ("modulation: []", "no-effect", 1, "lists nothing"),
        ("modulation: [shift, scael]", "unknown-value", 21, "did you mean 'scale'?"),
        ("modulation: [gate, [1]]", "unknown-value", 20, "choose from shift, scale, gate"),
        ("modulation: [gate, gate]", "duplicate-key", 20, "'gate' is listed twice"),
        ("modulations: [gate]", "unknown-field", 1, "did you mean 'modulation'?"),
        ("layer_scale: 1.0e-5", "wrong-type", 14, "expected true or false"),
        ("layerscale: true", "unknown-field", 1, "did you mean 'layer_scale'?"),
    ],
)
def test_mistakes_are_pointed_at_and_fail_the_schema(tmp_path, text, rule, column, message):
    (found,) = diagnostics_of(write(tmp_path, START + text))
    assert (found.rule, found.line, found.column) == (rule, START.count("\n") + 1, column)
    assert message in found.message
    assert not VALIDATOR.is_valid(yaml.safe_load(START + text))


@pytest.mark.parametrize("placement", ["post", "output"])
def test_only_a_norm_before_the_ffn_can_be_shifted_or_scaled(placement):
    assert parse_spec(RESIDUAL, placement=placement, modulation=["gate"], layer_scale=True)
    with pytest.raises(bf.BlockforgeError, match=f"lists scale, .* {placement!r} has none"):
        parse_spec(RESIDUAL, placement=placement, modulation=["scale", "gate"])


def test_show_gives_the_formula_and_counts_the_layer_scale(tmp_path):
    text = "placement: sandwich\nlayer_scale: true\nmodulation: [gate, scale]"
    out = cli("show", write(tmp_path, START + text), "--dim", 8).out
    assert "x + gate * layer_scale * out_norm(ffn(norm(x) * (1 + scale)))" in out
    assert "modulation: [scale, gate]" in out and "layer_scale.weight" in out
    assert f"{3 * 8 * 96 + 3 * 8:,}" in out
