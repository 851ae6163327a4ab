"""Checkpoints of families that are not in the table."""

import json
import re
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest
import torch
import transformers
import yaml
from checkpoint.support import bits, write, write_json
from cli.support import cli
from families.upstream import Seen, assert_computes, tiny_config, tiny_model
from upstream.sweep import check, small_model

import blockforge as bf


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's tiny model and its folder, each made once."""
    made = {}

    def get(family):
        if family not in made:
            made[family] = small_model(family), tmp_path_factory.mktemp(family)
            made[family][0].save_pretrained(made[family][1])
        return made[family]

    return get


def copy_of(folder, to, change_tensors=lambda tensors: tensors, **fields):
    write_json(to / "config.json", json.loads((folder / "config.json").read_text()) | fields)
    write(to / "model.safetensors", change_tensors(mx.load(str(folder / "model.safetensors"))))
    return to


@pytest.mark.parametrize(
    "family, last",
    [
        ("ijepa", "encoder.layer.1"),  # transformers renames it to layers.1.mlp
        ("layoutlm", "layoutlm.encoder.layer.1"),  # inline
        ("imagegpt", "h.1.mlp"),  # transposed
        ("sarvam_moe", "model.layers.1.mlp"),  # experts are stacked and fused on loading
        ("nomic_bert", "nomic_bert.encoder.layers.1.mlp"),  # up comes before gate
        ("SD3ControlNetModel", "transformer_blocks.1.ff"),
    ],
)
def test_each_block_and_the_advice_for_it_are_right(saved, family, last):
    blocks = check(*saved(family))
    assert last in blocks and not blocks.left


@pytest.mark.parametrize("family", ["ijepa", "xlnet"])
def test_the_call_that_import_prints_loads_the_block(saved, family, tmp_path):
    _, folder = saved(family)
    done = cli("import", folder, "--layer", "1")
    assert "read off upstream's code" in done.out
    names = {"load_weights": bf.load_weights, "block": bf.build(yaml.safe_load(done.out))}
    block = eval(re.search(r"load_weights\(.*", done.out)[0], names | {"source": folder})
    assert bits(block) == bits(bf.from_pretrained(folder, 1)) != bits(bf.from_pretrained(folder))
    (file := tmp_path / "model.yaml").write_text(cli("import", folder, "--all").out)
    assert cli("validate", file, "--strict").status == 0
    alone = cli("import", folder / "config.json", "--all").out
    assert yaml.safe_load(alone) == yaml.safe_load(file.read_text())


def test_a_base_models_names_under_a_head_and_the_reverse(saved, tmp_path):
    _, folder = saved("ijepa")
    expected = bits(bf.from_pretrained(folder, 1))
    copy_of(folder, tmp_path, architectures=["IJepaForImageClassification"])
    assert bits(bf.from_pretrained(tmp_path, 1)) == expected
    copy_of(folder, tmp_path, lambda tensors: {f"ijepa.{k}": v for k, v in tensors.items()})
    assert bits(bf.load_blocks(tmp_path)["ijepa.encoder.layer.1"]) == expected


@pytest.mark.parametrize("wrapper", ["_orig_mod", "module._orig_mod.base_model.model"])
@pytest.mark.parametrize("family", ["ijepa", "sarvam_moe"])  # renamed, and stacked
def test_names_under_a_training_wrapper(saved, family, wrapper, tmp_path):
    _, folder = saved(family)
    copy_of(folder, tmp_path, lambda tensors: {f"{wrapper}.{k}": v for k, v in tensors.items()})
    expected = {f"{wrapper}.{at}": bits(block) for at, block in bf.load_blocks(folder).items()}
    assert {at: bits(block) for at, block in bf.load_blocks(tmp_path).items()} == expected


def test_weights_that_mlx_has_quantized(saved, tmp_path):
    _, folder = saved("unispeech")
    expected = bf.from_pretrained(folder)
    nn.quantize(expected, 32, class_predicate=lambda path, _: path == "proj_in")
    layer = "encoder.layers.0.feed_forward.intermediate_dense"
    packed = {f"{layer}.{name}": array for name, array in expected.proj_in.items()}
    copy_of(folder, tmp_path, lambda t: t | packed, quantization={"bits": 4, "group_size": 32})
    assert bits(bf.from_pretrained(tmp_path)) == bits(expected)


def test_a_stored_tensor_that_upstream_has_no_use_for_is_not_passed_over(saved, tmp_path):
    stray = {"encoder.layer.0.output.dense.gain": mx.ones(1)}
    with pytest.raises(bf.BlockforgeError, match=r"no place for .*gain"):
        bf.from_pretrained(copy_of(saved("ijepa")[1], tmp_path, lambda tensors: tensors | stray))


def test_an_absent_tensor_is_named(saved, tmp_path):
    gone = "encoder.layer.1.output.dense.bias"
    copy_of(saved("ijepa")[1], tmp_path, lambda t: {k: v for k, v in t.items() if k != gone})
    blocks = bf.load_blocks(tmp_path)
    assert list(blocks) == ["encoder.layer.0"] and "fc2.bias" in blocks.left["encoder.layer.1"]


@torch.no_grad()
def test_several_stacks_are_named_and_one_must_be_chosen(saved):
    model, folder = saved("metaclip_2")
    with pytest.raises(bf.BlockforgeError, match=r"several stacks.*text, vision$"):
        bf.from_pretrained(folder)
    mlp, x = model.vision_model.encoder.layers[1].mlp, torch.randn(4, 32)
    for stack in ("vision", "vision_model.encoder.layers"):
        assert_computes(bf.from_pretrained(folder, 1, stack=stack), Seen(x.numpy(), mlp(x).numpy()))
    assert list(yaml.safe_load(cli("import", folder, "--all").out)) == ["text", "vision"]
    streams = yaml.safe_load(cli("import", saved("SD3ControlNetModel")[1], "--all").out)
    assert list(streams) == ["time_text_embed.timestep_embedder", "image", "text"]


def test_the_other_towers_of_a_family_in_the_table(tmp_path, monkeypatch):
    parts = {
        "text_config": tiny_config("llama"),
        "vision_config": tiny_config("aimv2_vision_model"),
    }
    (model := tiny_model(transformers.LlavaConfig(**parts))).save_pretrained(tmp_path)
    blocks = check(model, tmp_path)
    text, vision = (bf.from_pretrained(tmp_path, stack=stack) for stack in ("text", "vision"))
    assert bits(text) == bits(bf.from_pretrained(tmp_path)) == bits(next(iter(blocks.values())))
    assert bits(vision) == bits(blocks[next(prefix for prefix in blocks if "vision" in prefix)])
    assert not blocks.left
    monkeypatch.setitem(sys.modules, "torch", None)
    without = bf.load_blocks(tmp_path)
    assert list(without) == list(blocks)[:2]
    assert len(without.left) == 2 and all("[torch]" in why for why in without.left.values())


@pytest.mark.parametrize(
    "fields, options, cause",
    [
        ({}, {"residual": True}, "leave residual off"),
        ({}, {"layer": 2}, "numbered 0 to 1"),
        ({}, {"stack": "audio"}, "no stack 'audio'"),
        ({}, {"trust_remote_code": "false"}, "must be True or False"),
        ({"architectures": ["IJepaPlusModel"]}, {}, "'IJepaPlusModel', which is another model"),
        ({"architectures": ["DeiTModel"]}, {}, "'DeiTModel', which is another model"),
        ({"auto_map": {"AutoModel": "modeling.IJepaModel"}}, {}, "trust_remote_code=True"),
        ({"backbone_config": {"auto_map": {"AutoModel": "m.M"}}}, {}, "trust_remote_code=True"),
        ({"hidden_act": "no_such"}, {}, "cannot build this model: .*no_such"),
        ({"num_hidden_layers": 10**9}, {}, "above the limit"),
        ({"quantization_config": {"quant_method": "aqlm"}}, {}, "aqlm"),
    ],
)
def test_refusals(saved, tmp_path, fields, options, cause):
    with pytest.raises(bf.BlockforgeError, match=cause):
        bf.from_pretrained(copy_of(saved("ijepa")[1], tmp_path, **fields), **options)


def test_a_mixture_that_drops_tokens_is_left(saved):
    blocks = bf.load_blocks(saved("switch_transformers")[1])
    assert not any("expert" in prefix for prefix in [*blocks, *blocks.left])
    assert "capacity" in blocks.left["decoder.block.1.layer.2.mlp"]


def test_infinity_as_transformers_writes_it(saved, tmp_path):
    copy_of(saved("ijepa")[1], tmp_path, layer_norm_eps={"__float__": "Infinity"})
    assert bits(bf.from_pretrained(tmp_path)) == bits(bf.from_pretrained(saved("ijepa")[1]))


def test_a_model_too_large_for_any_memory(tmp_path):
    sizes = {"hidden_size": 12288, "intermediate_size": 2**18, "num_hidden_layers": 96}
    done = cli("import", write_json(tmp_path / "config.json", {"model_type": "ijepa"} | sizes))
    assert yaml.safe_load(done.out)["inner_dim"] == 2**18


@pytest.mark.parametrize(
    "family, library",
    [("ijepa", "torch"), ("ijepa", "transformers"), ("SD3ControlNetModel", "diffusers")],
)
def test_without_a_library_the_error_names_the_extra(saved, family, library, monkeypatch):
    _, folder = saved(family)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(bf.BlockforgeError, match=rf"needs {library}.*blockforge\[torch\]"):
        bf.load_blocks(folder)


def test_validate_and_load_weights_import_no_pytorch(saved, tmp_path):
    _, folder = saved("ijepa")
    (file := tmp_path / "ffn.yaml").write_text(cli("import", folder).out)
    program = f"""
import sys, blockforge as bf
from blockforge.cli import main
assert main(["validate", {str(file)!r}, "--checkpoint", {str(folder)!r}]) == 0
bf.load_weights(bf.build({str(file)!r}), {str(folder)!r}, "encoder.layer.0")
bf.load_blocks, bf.from_pretrained
assert not sys.modules.keys() & {{"torch", "transformers", "diffusers"}}
"""
    subprocess.run([sys.executable, "-c", program], check=True)
