"""A repository's own code, which leaves a mark when it runs."""

import sys

import mlx.core as mx
import mlx.nn as nn
import pytest
from checkpoint.support import relative_error, write, write_json
from cli.support import cli
from transformers import dynamic_module_utils

import blockforge as bf

CODE = """
from pathlib import Path

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .parts import Activation

Path({mark!r}).touch()


class NovelConfig(PreTrainedConfig):
    model_type = "novel"


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(4, 6, False), nn.Linear(6, 4, False)
        self.act = Activation()

    def forward(self, x):
        return self.narrow(self.act(self.wide(x)))


class NovelModel(PreTrainedModel):
    config_class = NovelConfig

    def __init__(self, config):
        super().__init__(config)
        self.layers = nn.ModuleList([Mixer()])
"""
CLASSES = {"AutoConfig": "novel.NovelConfig", "AutoModel": "novel.NovelModel"}


@pytest.fixture
def mark(tmp_path, monkeypatch):
    """The code's mark. transformers copies code before it runs it, here to a folder of ours."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    yield tmp_path / "mark"
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def write_model(folder, mark, activation="SiLU", **fields):
    """Returns the two weights."""
    wide, narrow = mx.random.normal((6, 4)), mx.random.normal((4, 6))
    weights = {"layers.0.wide.weight": wide, "layers.0.narrow.weight": narrow}
    write(folder / "model.safetensors", weights)
    write_json(folder / "config.json", {"model_type": "novel", "auto_map": CLASSES} | fields)
    (folder / "novel.py").write_text(CODE.format(mark=str(mark)))
    (folder / "parts.py").write_text(f"from torch.nn import {activation} as Activation\n")
    return wide, narrow


def assert_is_silu(block, wide, narrow):
    x = mx.random.normal((3, 4))
    assert relative_error(block(x), nn.silu(x @ wide.T) @ narrow.T) < 1e-5


@pytest.mark.parametrize("model_type", ["novel", "ijepa"])
def test_it_runs_only_when_it_is_trusted(tmp_path, mark, model_type):
    weights = write_model(tmp_path, mark, model_type=model_type)
    for load in (bf.from_pretrained, bf.load_blocks):
        with pytest.raises(bf.BlockforgeError, match="trust_remote_code=True"):
            load(tmp_path)
    for options in ([], ["--all"]):
        assert "--trust-remote-code" in cli("import", tmp_path, *options).err
    assert not mark.exists()
    assert "activation: silu" in cli("import", tmp_path, "--trust-remote-code").out
    assert mark.exists()
    assert_is_silu(bf.load_blocks(tmp_path, trust_remote_code=True)["layers.0"], *weights)


def test_it_comes_from_the_commit_of_the_other_files(hub, mark):
    weights = write_model(hub.commit(), mark)
    hub.after_download = lambda: write_model(hub.commit(), mark, activation="ReLU")
    assert_is_silu(bf.from_pretrained("a/b", trust_remote_code=True), *weights)


def test_code_from_another_repository_is_not_run(tmp_path, mark):
    write_model(tmp_path, mark, auto_map={"AutoModel": "a/b--novel.NovelModel"})
    with pytest.raises(bf.BlockforgeError, match="another repository"):
        bf.from_pretrained(tmp_path, trust_remote_code=True)
    assert not mark.exists()
