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


MODEL = """\
encoder:
- {layers: [0, 1, 2], prefix: "encoder.{layer}.mlp", layout: t5, ffn: t5-small}
- layers: [3]
  prefix: encoder.{layer}.moe
  ffn:
    {type: moe, dim: 8, num_experts: 4, top_k: 1, score: softmax, renormalize: true,
     expert: {type: gated, activation: silu, mult: 2}}
head: {layers: [64, 32], ffn: t5-small}
"""
T5, ROUTER, EXPERT = 2 * 512 * 2048, 4 * 8, 3 * 8 * 16


def test_show_gives_a_row_for_each_spec_and_totals(tmp_path):
    assert cli("show", write(tmp_path, MODEL)).out == (
        "spec           type   dim  inner_dim  layers  parameters  active  FLOPs/token     bytes\n"
        "encoder.0.ffn  plain  512       2048       3        2.1M    2.1M         4.2M   8.0 MiB\n"
        "encoder.1.ffn  moe      8         16       1        1.6K     416          832   6.1 KiB\n"
        "head.ffn       plain  512       2048       1        2.1M    2.1M         4.2M   8.0 MiB\n"
        "total                                      5        8.4M    8.4M        16.8M  32.0 MiB\n"
    )


def test_totals_count_a_spec_once_for_each_of_its_layers(tmp_path):
    path = write(tmp_path, MODEL)
    shown = json.loads(cli("show", path, "--json").out)
    assert [one["layers"] for one in shown["specs"]] == [3, 1, 1]
    assert shown["specs"][1]["spec"]["expert"]["inner_dim"] == 16
    total, active = 4 * T5 + ROUTER + 4 * EXPERT, 4 * T5 + ROUTER + EXPERT
    assert shown["totals"] == {
        "layers": 5,
        "num_parameters": total,
        "num_active_parameters": active,
        "flops_per_token": 2 * active,
        "num_bytes": 4 * total,
    }
    encoder = json.loads(cli("show", path, "--key", "encoder.*.ffn", "--json").out)
    assert encoder["totals"]["num_parameters"] == total - T5


def test_one_spec_for_all_layers_has_totals_unless_a_key_picks_it(tmp_path):
    path = write(tmp_path, "blocks: [{layers: [0, 1], prefix: a, ffn: t5-small}]")
    assert json.loads(cli("show", path, "--json").out)["totals"]["num_parameters"] == 2 * T5
    picked = json.loads(cli("show", path, "--key", "blocks.0.ffn", "--json").out)
    assert picked["num_parameters"] == T5


def test_totals_are_left_out_while_a_width_is_unknown(tmp_path):
    path = write(tmp_path, "a_ffn: t5-small\nb_ffn: {type: plain, activation: relu, bias: false}")
    _, out, err = cli("show", path)
    assert out.splitlines()[-1].split() == ["total", "2", "-", "-", "-", "-"] and "--dim" in err
    totals = json.loads(cli("show", path, "--dim", 512, "--json").out)["totals"]
    assert totals["num_parameters"] == 2 * T5
