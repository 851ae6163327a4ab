import json
import os

import numpy as np
import pytest
from cli.support import cli
from config.support import FLOW, ROOT, write
from safetensors.numpy import save_file

BAD = "encoder:\n  ffn:\n    type: gated\n    activation: silu\n    inner_dims: 8\n"
WARNS = "preset: t5-small\nmultiple_of: 8"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_shipped_configs_are_clean():
    status, out, err = cli("validate", "--strict", ROOT / "configs")
    assert (status, out) == (0, "") and "no problems" in err


def test_each_format(tmp_path):
    write(tmp_path, BAD)
    message = "encoder.ffn: no field 'inner_dims'; did you mean 'inner_dim'?"
    assert cli("validate", "model.yaml") == (
        1,
        f"model.yaml:5:5: error[unknown-field] {message}\n"
        "    5 |     inner_dims: 8\n"
        "      |     ^^^^^^^^^^\n",
        "1 spec in 1 file: 1 error\n",
    )
    place = {"file": "model.yaml", "line": 5, "column": 5}
    assert json.loads(cli("validate", "model.yaml", "--format", "json").out) == [
        place | {"severity": "error", "rule": "unknown-field", "message": message}
    ]
    assert cli("validate", "--format", "github", "model.yaml").out == (
        f"::error file=model.yaml,line=5,col=5,title=unknown-field::{message}\n"
    )


def found(*argv):
    status, out, _ = cli("validate", *argv, "--format", "json")
    return status, [f"{one['file']} {one['rule']}" for one in json.loads(out)]


def test_warnings_fail_only_with_strict(tmp_path):
    write(tmp_path, WARNS)
    assert found("model.yaml") == (0, ["model.yaml no-effect"])
    assert found("model.yaml", "--strict") == (1, ["model.yaml no-effect"])


def test_a_folder_is_checked_to_the_end_and_each_file_once(tmp_path):
    files = {"a.yaml": "ffn: [", "b/c.yml": BAD, "b/d.json": '{"ffn": "t5"}', "other.yaml": "a: 1"}
    files |= {".hidden/e.yaml": BAD, "node_modules/f.yaml": BAD, "notes.txt": BAD}
    for name, text in files.items():
        write(tmp_path, text, name)
    os.mkfifo("pipe.yaml")
    os.symlink(".", "loop")
    os.symlink("absent", "link.yaml")
    assert found(".", "a.yaml", "b") == (
        1,
        [
            "a.yaml syntax",
            "link.yaml unreadable",
            "b/c.yml unknown-field",
            "b/d.json unknown-preset",
        ],
    )


def test_a_renamed_key_does_not_turn_ci_green(tmp_path):
    write(tmp_path, f"mlp: {FLOW}", "in/a.yaml")
    assert found("in/a.yaml") == (1, ["in/a.yaml no-spec"])
    assert found("in/a.yaml", "--skip-unrelated") == (1, ["in/a.yaml no-spec"])
    assert found("in") == (1, ["in/a.yaml no-spec", "in no-spec"])
    assert found("in", "--key", "mlp") == (0, [])
    write(tmp_path, FLOW, "in/b.yaml")
    assert found("in") == (0, ["in/a.yaml no-spec"])


def test_a_hook_passes_over_unrelated_files(tmp_path):
    files = {"ci.yaml": "on: push", "chart.yaml": "{{ if a }}: [", "broken.yaml": "ffn: ["}
    files["blockforge.schema.json"] = cli("schema").out
    names = [write(tmp_path, text, name).name for name, text in files.items()]
    assert found(*names, "--skip-unrelated") == (1, ["broken.yaml syntax"])
    assert found("ci.yaml") == (1, ["ci.yaml no-spec"])


@pytest.mark.parametrize("format", ["text", "json", "github"])
def test_users_text_stays_text(tmp_path, format):
    key = r"a\n::error::b\r%0A\e[2J\u202e"
    text = f'"{key}": {{ffn: {{preset: t5-small, "{key}": 1}}}} # \u202e\t'
    name = write(tmp_path, text, "x,\n::y\x1b.yaml").name
    status, out, _ = cli("validate", name, "--format", format)
    assert status == 1 and all(line.isprintable() for line in out.split("\n"))
    assert sum(line.lstrip().startswith("::") for line in out.split("\n")) == (format == "github")
    if format == "github":
        assert out.startswith(r"::error file=x%2C%0A%3A%3Ay\x1b.yaml,") and "%250A" in out


@pytest.fixture
def checkpoint(tmp_path):
    shapes = {"gate_proj": (96, 8), "up_proj": (96, 8), "down_proj": (8, 96)}
    tensors = {f"layers.0.mlp.{k}.weight": np.zeros(s, np.float32) for k, s in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    return ["--checkpoint", "model.safetensors", "--prefix", "layers.0.mlp"]


def test_a_checkpoint_is_checked_at_the_specs_line(tmp_path, checkpoint):
    write(tmp_path, f"name: x\nffn: {FLOW}", "good.yaml")
    write(tmp_path, "name: x\nffn: {type: gated, activation: silu, dim: 8, inner_dim: 64}")
    assert found("good.yaml", *checkpoint) == (0, [])
    status, out, _ = cli("validate", "model.yaml", *checkpoint)
    assert status == 1 and out.startswith("model.yaml:2:") and "[tensor-shape]" in out


def test_a_damaged_checkpoint_is_a_diagnostic(tmp_path, checkpoint):
    write(tmp_path, FLOW)
    os.truncate("model.safetensors", 500)
    assert found("model.yaml", *checkpoint) == (1, ["model.yaml bad-checkpoint"])


@pytest.mark.parametrize("command", ["validate", "show", "run"])
@pytest.mark.parametrize(("name", "advice"), [("x.gguf", "import`"), ("x.safetensors", "load()")])
def test_weights_in_place_of_a_spec(command, name, advice, tmp_path):
    (tmp_path / name).write_bytes(b"GGUF\x03\0\0\0\xff")
    status, out, err = cli(command, name)
    assert status and "holds weights, not a spec" in out + err and advice in out + err
