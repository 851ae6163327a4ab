import json

import yaml
from cli.support import cli
from config.support import ROOT, write

from blockforge import preset
from blockforge.config.parse import parse_spec


def test_presets_is_an_aligned_table():
    lines = cli("presets").out.splitlines()
    assert len(lines) == 62 and len(set(map(len, lines))) == 1
    row = cli("presets", "LLAMA-2-7").out.splitlines()[1]
    assert " ".join(row.split()) == "llama-2-7b gated 4096 11008 silu no - 32 135.3M"


def test_presets_as_json():
    records = json.loads(cli("presets", "*mt5-xxl", "--json").out)
    assert [record["name"] for record in records] == ["mt5-xxl", "umt5-xxl"]
    assert parse_spec(records[0]["spec"]) == preset("mt5-xxl")


def test_a_pattern_that_matches_nothing():
    assert cli("presets", "lama3") == (
        1,
        "",
        "error: no preset matches 'lama3'; did you mean 'llama'?\n",
    )


def test_show_starts_with_yaml_that_reads_back():
    spec, costs, weights = cli("show", "llama-4-scout").out.split("\n\n")
    assert parse_spec(yaml.safe_load(spec)) == preset("llama-4-scout")
    assert "2,139,176,960 (2.1B)" in costs and "active parameters  251,740,160" in costs
    assert "16 x 8192 x 5120" in weights


def test_show_resolves_the_width():
    record = json.loads(
        cli("show", ROOT / "configs/examples/gated.yaml", "--dim", 4096, "--json").out
    )
    assert record["spec"]["inner_dim"] == 11008 and "mult" not in record["spec"]
    assert record["parameter_shapes"]["down_proj.weight"] == [4096, 11008]
    costs = [record[name] for name in ("num_parameters", "flops_per_token", "num_bytes")]
    assert costs == [135_266_304, 270_532_608, 541_065_216]


def test_show_without_dim_gives_what_it_can(tmp_path):
    path = write(tmp_path, "{type: plain, activation: relu, mult: 2}")
    status, out, err = cli("show", path)
    assert status == 0 and "proj_out(relu(proj_in(x)))" in out and "--dim" in err
    assert json.loads(cli("show", path, "--json").out)["num_parameters"] is None


def test_show_gives_the_validators_diagnostics(tmp_path):
    path = write(tmp_path, "type: plain\nactivation: gleu")
    status, _, err = cli("show", path)
    assert status == 1 and err == cli("validate", path).out.splitlines(keepends=True)[0]
