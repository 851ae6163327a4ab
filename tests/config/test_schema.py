import json

import jsonschema
import pytest
import yaml
from cli.support import cli
from config.support import GATED, MOE, RESIDUAL, ROOT, SHIPPED, write
from config.test_any_input import changed_specs
from hypothesis import given, settings
from spec.strategies import spec_data

from blockforge import load_specs
from blockforge.config.parse import check_spec

COMMITTED = ROOT / "blockforge.schema.json"
SCHEMA = json.loads(COMMITTED.read_text())
VALIDATOR = jsonschema.Draft7Validator(SCHEMA)
QUICK = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def test_the_committed_schema_is_current():
    assert cli("schema").out == COMMITTED.read_text(), "blockforge schema > blockforge.schema.json"
    jsonschema.Draft7Validator.check_schema(SCHEMA)


def test_every_field_is_described():
    fields = [
        (name, field)
        for definition in SCHEMA["definitions"].values()
        for name, field in definition.get("properties", {}).items()
    ]
    assert len(fields) > 50
    assert [name for name, field in fields if not field.get("description")] == []


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_shipped_configs_point_at_the_schema_and_pass_it(path):
    first = path.read_text().splitlines()[0]
    target = first.removeprefix("# yaml-language-server: $schema=")
    assert (path.parent / target).resolve() == COMMITTED.resolve()
    VALIDATOR.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    "data",
    [
        GATED | {"type": "Gated", "activation": "GELU-Approximate", "bias": "yes", "dim": None},
        GATED | {"inner_dim": "11_008", "dim": 4096.0, "dropout": "1e-5", "preset": None},
        {"$schema": "x.json", "type": "plain", "activation": "swish", "mult": "8/3"},
        {"preset": "LLaMA-2-7b", "type": "plain", "mult": 2},
        {"preset": "llama-4-scout", "expert": {"bias": True}, "shared": None, "top_k": 2},
        {"preset": "llama-4-scout", "shared": {"preset": "llama-2-13b", "bias": True}},
        RESIDUAL | {"ffn": {"preset": "t5-small", "bias": True}},
        MOE | {"expert": "t5-small", "quantization": {"overrides": {"router": True, "x": None}}},
        {"type": "transformer", "use_ffn": True, "d_ffn": "1e3", "a": [{"ffn": ["t5-small", 3]}]},
        {"n": 8, "base": GATED, "a_ffn": "${base}", "ffn": GATED | {"dim": "${n}"}},
        {"ffn": GATED, "b_ffn": {"ffn_type": "geglu", "ffn_dim": 640}},
        {"ffn": GATED, "preset": "slow", "defaults": ["_self_", {"ffn": "wide"}]},
        {"ffn": "type: gated, activation: silu", "b_ffn": MOE | {"expert": "<preset: t5-small>"}},
        {"type": "moe", "name": "a", "layers": 4, "ffn": GATED},
        {"ffn": GATED, "b_ffn": {"_target_": "blockforge.SwiGLU", "dim": 8}},
    ],
)
def test_it_accepts_what_validate_accepts(tmp_path, data):
    assert load_specs(write(tmp_path, json.dumps(data), "a.json"))
    VALIDATOR.validate(data)


@QUICK
@given(spec_data() | changed_specs)
def test_it_accepts_any_valid_spec(data):
    if check_spec(data)[0] is not None:
        VALIDATOR.validate(data)
        VALIDATOR.validate({"ffn": data})


@pytest.mark.parametrize(
    ("data", "path", "message"),
    [
        (GATED | {"activaton": 1}, "$", "'activaton' was unexpected"),
        ({"type": "gated"}, "$", "'activation' is a required property"),
        (GATED | {"type": "plain", "clamp": 1}, "$", "'clamp' was unexpected"),
        (GATED | {"activation": "gleu"}, "$.activation", "is not one of ['gelu',"),
        (GATED | {"inner_dim": True}, "$.inner_dim", "is not of type"),
        (GATED | {"inner_dim": "wide"}, "$.inner_dim", "does not match"),
        (MOE | {"expert": GATED | {"inner_dim": 0}}, "$.expert.inner_dim", "minimum of 1"),
        (RESIDUAL | {"norm": {"type": "rms"}}, "$.norm", "'eps' is a required"),
        ({"preset": "t5-smal"}, "$.preset", "is not one of"),
        ({"preset": "t5-small", "bais": 1}, "$", "'bais' was unexpected"),
        ({"a": [{"b_ffn": GATED | {"type": "gatd"}}]}, "$.a[0].b_ffn.type", "is not one of"),
        ({"ffn": "t5-smal"}, "$.ffn", "is not one of"),
        (RESIDUAL | {"ffn": 3}, "$.ffn", "is not of type"),
    ],
)
def test_an_editor_gets_one_complaint_about_the_right_branch(data, path, message):
    (error,) = VALIDATOR.iter_errors(data)
    assert error.json_path == path and message in error.message
