"""A spec written on one line goes wherever a preset's name does."""

import json

import pydantic
import pytest
from cli.support import cli
from config.support import MOE, RESIDUAL, diagnostics_of, write

import blockforge as bf
from blockforge.config.loading import resolve_spec

LINE = "type: gated, activation: silu, mult: 8/3"
DATA = {"type": "gated", "activation": "silu", "mult": "8/3"}
FORMS = [
    LINE,
    f"{{{LINE}}}",
    f"<{LINE}>",
    f"  < {LINE}, >\n",
    f"{LINE}  # as in LLaMA",
    json.dumps(DATA),
    LINE.replace(", ", ",\n  "),
    LINE.replace(", ", "\n"),
]


@pytest.mark.parametrize("text", FORMS)
def test_every_form_in_every_place(tmp_path, text):
    spec = resolve_spec(DATA)
    assert resolve_spec(text) == resolve_spec({"mlp": text}, "mlp") == spec
    assert pydantic.TypeAdapter(bf.FFNSpec).validate_python(text) == spec
    assert (
        resolve_spec(RESIDUAL, ffn=text).ffn == resolve_spec(MOE | {"expert": text}).expert == spec
    )
    path = write(tmp_path, json.dumps({"a_ffn": text, "b_ffn": RESIDUAL | {"ffn": text}}), "a.json")
    assert bf.load_specs(path)["a_ffn"] == bf.load_specs(path)["b_ffn"].ffn == spec
    shown = json.loads(cli("show", text, "--dim", 96, "--json").out)
    assert shown["spec"]["inner_dim"] == 256


def test_build_and_run():
    assert bf.build(LINE, dim=6).up_proj.weight.shape == (16, 6)
    assert "(1, 16, 6) float32" in cli("run", f"<{LINE}, dim: 6>").out


def test_presets_and_nested_parts():
    assert resolve_spec("preset: llama-2-7b, mult: 2").inner_dim == 8192
    spec = resolve_spec("type: residual, ffn: t5-small, norm: {type: rms, eps: 1e-6}")
    assert spec.ffn == bf.preset("t5-small") and spec.norm.eps == 1e-6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{LINE}, d_ff: 8", "error[unknown-field] no field 'd_ff'; did you mean 'inner_dim'?"),
        (f"{LINE}, mult: 2", "error[duplicate-key] 'mult' is written twice"),
        (f"{LINE}, quantization: {{bits: 4, bits: 8}}", "quantization: 'bits' is written twice"),
        (f"{LINE}, bias", "'bias' has no value"),
        (f"{LINE}, dim: 0100", "octal"),
        (f"{LINE}, dim: 4,096", "no field '096'"),
        (f"{LINE}, dim:4", "with a space after the colon"),
        ("type=gated, activation=silu", "write `field: value`"),
        ("type: gated activation: silu", "error[syntax]"),
        (f"<{LINE}", "no closing >"),
        (f"{{{LINE}", "error[syntax]"),
        (f"{{{LINE}}}\n---\n{{bias: true}}", "error[syntax]"),
        ("<>", "'type' or 'preset' is required"),
        ("type: residual, ffn: '{a'", "error[syntax] ffn: "),
    ],
)
def test_mistakes(text, message):
    status, _, err = cli("show", text)
    assert status == 1 and message in err


def test_a_mistake_in_a_file_is_reported_at_its_line_also_by_the_hook(tmp_path):
    for mistake in ("bais: true", "mult: 2"):
        path = write(tmp_path, f"name: a\nffn: '{LINE}, {mistake}'")
        assert [one.line for one in diagnostics_of(path)] == [2]
        assert cli("validate", path, "--skip-unrelated").status == 1


def test_a_bare_line_in_a_yaml_file_is_told_to_use_braces(tmp_path):
    assert "in {...}" in diagnostics_of(write(tmp_path, f"ffn: <{LINE}>"))[0].message


def test_a_file_whose_name_looks_like_a_spec_is_still_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "preset: t5-small", "lr=0.1/block")
    assert resolve_spec("lr=0.1/block") == bf.preset("t5-small")
    with pytest.raises(bf.BlockforgeError, match="no file"):
        resolve_spec("lr=0.2/block.yaml")
