"""`blockforge audit`."""

import json
import sys

import pytest
from auditing.models import LLAMA, saved
from cli.support import cli
from families.test_mlx_lm import converted

PORT = """
import blockforge as bf
import mlx.nn as nn

def load():
    print("loading")
    return nn.Sequential(bf.from_pretrained("upstream", 0))

def broken():
    return 1 / 0

def nothing():
    pass
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "small_port.py").write_text(PORT)
    yield saved("upstream", "llama", **LLAMA, head_dim=16)
    sys.modules.pop("small_port", None)


def test_the_port_is_by_default_what_mlx_lm_loads_from_upstream(model):
    status, out, _ = cli("audit", "upstream")
    assert status == 0 and out.startswith("pass: 2 FFNs")
    saved("gemma", "gemma", hidden_act="gelu_pytorch_tanh")
    status, out, _ = cli("audit", "gemma")
    assert status == 1 and out.startswith("FAIL") and out.endswith("activation: gelu_tanh\n")


def test_a_quantized_conversion_as_json(model, tmp_path):
    converted(model, tmp_path / "converted", group_size=32, bits=4)
    status, out, _ = cli("audit", "upstream", "converted", "--format", "json")
    path = "model.layers.1.mlp"
    row = {"upstream": path, "port": path, "status": "same", "error": 0, "cause": None}
    assert status == 0 and json.loads(out)["passed"] and json.loads(out)["rows"][1] == row


def test_a_function_that_returns_a_part_of_the_model(model):
    status, out, err = cli("audit", "upstream", "small_port:load", "--format", "json")
    assert status == 1 and "loading" in err
    assert [row["status"] for row in json.loads(out)["rows"]] == ["same", "missing"]
    assert cli("audit", "upstream", "small_port:load", "--only", "*.0.mlp").status == 0


@pytest.mark.parametrize(
    ("port", "status", "message"),
    [
        ("no_such_port:load", 2, "No module named 'no_such_port'"),
        ("small_port:absent", 2, "has no attribute 'absent'"),
        ("small_port:broken", 1, "small_port:broken() raised ZeroDivisionError"),
        ("small_port:nothing", 1, "must be an MLX model, not NoneType"),
        ("./absent", 2, "no file or folder"),
        (".", 1, "no config.json"),
    ],
)
def test_a_port_that_cannot_be_loaded(model, port, status, message):
    result = cli("audit", "upstream", port)
    assert result.status == status and message in result.err and not result.out


def test_a_folders_own_code_runs_only_if_it_is_trusted(model, tmp_path):
    config = tmp_path / "upstream/config.json"
    model.save_pretrained("port")
    changed = json.loads(config.read_text()) | {"model_file": "custom.py"}
    (tmp_path / "port/config.json").write_text(json.dumps(changed))
    (tmp_path / "port/custom.py").write_text(
        "open('mark', 'w').close()\nfrom mlx_lm.models.llama import Model, ModelArgs"
    )
    status, _, err = cli("audit", "upstream", "port")
    assert status == 1 and "mlx-lm cannot load port" in err and not (tmp_path / "mark").exists()
    assert cli("audit", "upstream", "port", "--trust-remote-code").status == 0
    assert (tmp_path / "mark").exists()
