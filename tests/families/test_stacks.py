"""Entries with several stacks."""

import pytest
import yaml
from checkpoint.support import PLAIN, tensors_for, write, write_json

import blockforge as bf
from blockforge.cli import main
from blockforge.families import catalog

ENTRY = yaml.safe_load("""
dim: =width
ffn: {type: plain, activation: gelu, inner_dim: 12}
module: mlp
layout: blockforge
stacks:
  left: {layers: =left_layers, block: "left.{layer}", dim: =left_width}
  right: {layers: =right_layers, block: "right.{layer}"}
  single: {layers: =1, block: "single.{layer}", refuse: it shares a projection}
defaults: {width: 8, left_width: 8, left_layers: 2, right_layers: 1}
""")


@pytest.fixture
def model(tmp_path, monkeypatch):
    entry = ENTRY | {"name": "forked", "kind": "test", "recognise": [], "classes": []}
    families = catalog.all_families() | {"forked": entry}
    monkeypatch.setattr(catalog, "all_families", lambda: families)

    def written(right_layers):
        prefixes = ["left.0", "left.1", "single.0", *["right.0"] * right_layers]
        tensors = {k: t for at in prefixes for k, t in tensors_for(PLAIN, f"{at}.mlp").items()}
        write(tmp_path / "model.safetensors", tensors)
        write_json(tmp_path / "config.json", {"model_type": "forked", "right_layers": right_layers})
        return tmp_path

    return written


def test_without_a_default_the_error_lists_the_stacks(model):
    with pytest.raises(bf.BlockforgeError, match="choose from left, right, single"):
        bf.from_pretrained(model(1))


def test_a_refused_stack_leaves_the_others(model):
    blocks = bf.load_blocks(model(1))
    assert list(blocks) == ["left.0.mlp", "left.1.mlp", "right.0.mlp"]
    assert "it shares a projection" in blocks.left["single.0.mlp"]


def test_an_empty_stack_leaves_the_others(model, capsys):
    folder = model(0)
    assert list(bf.load_blocks(folder)) == ["left.0.mlp", "left.1.mlp"]
    with pytest.raises(bf.BlockforgeError, match=r"right stack has no layers .*right_layers: 0"):
        bf.from_pretrained(folder, stack="right")
    assert main(["import", str(folder), "--all"]) == 0
    assert list(yaml.safe_load(capsys.readouterr().out)) == ["left"]


def test_an_empty_stack_is_not_suggested(model, tmp_path, capsys):
    with pytest.raises(bf.BlockforgeError, match="choose from left, single"):
        bf.from_pretrained(model(0))
    for image_dim in (None, 1280):
        config = {"_class_name": "WanTransformer3DModel", "image_dim": image_dim}
        write_json(tmp_path / "wan.json", config)
        assert main(["import", str(tmp_path / "wan.json")]) == 0
        assert ("--stack image_embedder" in capsys.readouterr().err) == bool(image_dim)
