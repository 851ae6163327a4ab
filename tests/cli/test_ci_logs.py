"""Text from users and files never reaches a CI log as a command."""

import json
import unicodedata

import numpy as np
import pytest
import yaml
from cli.support import cli
from config.support import FLOW, write
from safetensors.numpy import save_file

from blockforge.config.writing import to_yaml
from blockforge.errors import printable

COMMANDS = [
    "::notice::a",
    "  ::notice::a",
    "a\n::notice::a",
    "a\r::notice::a",
    "a ##[warning]a",
    "###[warning]##[error]",
    "##vso[task.complete]",
    "##teamcity[buildStop]",
    "#\u034f#[warning]",
    "\ufe0f:\ufe0f:notice::a",
]


def commands_in(log):
    """The lines that a runner would obey. .NET's comparison skips some combining marks."""
    lines = "".join(char for char in log if unicodedata.category(char) != "Mn").splitlines()
    return [
        line
        for line in lines
        if line.lstrip().startswith("::")
        or any(opening in line for opening in ("##[", "##vso[", "##teamcity["))
    ]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("text", COMMANDS, ids=ascii)
def test_names_keys_and_values_in_every_command(tmp_path, text):
    quoted = json.dumps(text, ensure_ascii=False)
    bad = write(tmp_path, f"{quoted}: {{ffn: {{preset: {quoted}, {quoted}: 1}}}}", f"{text}.yaml")
    host = write(tmp_path, f"{quoted}: {{ffn: t5-small}}\nffn: t5-base", f"{text}.yml")
    write(tmp_path, FLOW)
    write(tmp_path, json.dumps({"model_type": "llama"}), f"{text}/config.json")
    write(tmp_path, json.dumps({"model_type": text}), "config.json")
    shapes = {"gate_proj.weight": (96, 8), "up_proj.weight": (96, 8), "down_proj.weight": (8, 96)}
    tensors = {key: np.zeros(shape, np.float32) for key, shape in (shapes | {text: (1,)}).items()}
    save_file(tensors, "w.safetensors")
    for argv in (
        ["validate", bad.name],
        ["validate", bad.name, "--format", "json"],
        ["validate", "model.yaml", "--key", text],
        ["validate", "model.yaml", "--checkpoint", "w.safetensors"],
        ["validate", f"{text}.absent"],
        ["show", bad.name],
        ["show", host.name],
        ["show", host.name, "--json"],
        ["run", host.name],
        ["presets", text],
        ["import", text],
        ["import", "config.json"],
        [text],
    ):
        _, out, err = cli(*argv)
        assert out + err and commands_in(out + err) == [], argv

    records = json.loads(cli("validate", bad.name, "--format", "json").out)
    assert records[0]["file"] == bad.name and records[0]["message"].startswith(text)
    annotations = cli("validate", bad.name, "--format", "github").out.splitlines()
    assert len(annotations) == len(records)
    assert commands_in("\n".join(line.removeprefix("::error ") for line in annotations)) == []


@pytest.mark.parametrize("text", COMMANDS, ids=ascii)
def test_yaml_reads_back_the_same(text):
    data = {text: [text, {"prefix": f"{'long ' * 30}{text}"}]}
    written = to_yaml(data, text)
    assert commands_in(written) == [] and yaml.safe_load(written) == data
    assert all(printable(line) == line for line in written.splitlines())


@pytest.mark.parametrize(
    ("line", "marked"),
    [
        ('{"##[a]": {ffn: {preset: t5-small, bais: no}}}', "bais"),
        ('{preset: t5-small, "##vso[a]": 1}', r'"##vso\x5ba]"'),
        ("ffn: {preset: t5-small, dim: &a [1], bias: a##[1]}", r"\x5b"),
    ],
)
def test_carets_stay_under_the_mistake(tmp_path, line, marked):
    out = cli("validate", write(tmp_path, line).name).out
    _, excerpt, carets = out.splitlines()[:3]
    assert excerpt[carets.index("^") : len(carets)] == marked and commands_in(out) == []
