"""Each is refused with the file and the cause, and leaves the block as it was."""

import json
import os
import pickle

import mlx.core as mx
import pytest
import torch
from checkpoint.support import (
    GATED,
    MOE,
    PREFIX,
    bits,
    refusal,
    tensors_for,
    write,
    write_json,
    write_llama,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import blockforge as bf

INDEX = "model.safetensors.index.json"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda whole: whole[:-1], "truncated"),
        (lambda whole: whole[:30], "truncated"),
        (lambda whole: b"", "truncated"),
        (lambda whole: LFS, "git lfs pull"),
        (lambda whole: b"<!DOCTYPE html><html>", "not a safetensors file"),
        (lambda whole: b"GGUF" + bytes(40), "GGUF"),
        (lambda whole: whole.replace(b"F32", b"X32"), "damaged header"),
        (lambda whole: (2**40).to_bytes(8, "little") + whole[8:], "the limit is 32 MiB"),
    ],
)
def test_a_damaged_file(tmp_path, damage, cause):
    write_llama(tmp_path)
    path = tmp_path / "model-0.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(GATED, tmp_path, PREFIX)
    assert str(path) in message and cause in message


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("dump", [torch.save, lambda x, path: path.write_bytes(pickle.dumps(x))])
def test_a_pickle_is_never_unpickled(tmp_path, dump):
    path = tmp_path / "pytorch_model.bin"
    dump(Trap(tmp_path / "unpickled"), path)
    for source in (tmp_path, path):
        message = refusal(GATED, source)
        assert path.name in message and "pickle" in message and "save_file" in message
    assert not (tmp_path / "unpickled").exists()


def test_a_missing_shard(tmp_path):
    write_llama(tmp_path)
    (tmp_path / "model-0.safetensors").unlink()
    message = refusal(GATED, tmp_path, PREFIX)
    assert INDEX in message and "model-0.safetensors, which is missing" in message


def test_a_stale_index_beside_a_whole_file(tmp_path):
    path = write(tmp_path / "model.safetensors", tensors := tensors_for(GATED))
    homes = dict(zip(tensors, ["a.safetensors", "a.safetensors", "b.safetensors"], strict=True))
    write_json(tmp_path / INDEX, {"weight_map": homes})
    message = refusal(GATED, tmp_path)
    assert INDEX in message and "absent a.safetensors, b.safetensors" in message
    assert bits(bf.load_weights(bf.build(GATED), path)) == bits(tensors)


def test_an_index_that_disagrees_with_its_shard(tmp_path):
    write_llama(tmp_path)
    shard = tmp_path / "model-0.safetensors"
    write(shard, tensors_for(GATED | {"bias": True}, PREFIX))
    assert f"no place for {PREFIX}." in refusal(GATED, tmp_path, PREFIX)
    write(shard, {"other": mx.ones(1)})
    assert f"{INDEX} is stale: {shard.name} does not hold" in refusal(GATED, tmp_path, PREFIX)


@pytest.mark.parametrize("name", ["../w.safetensors", "a/../../w.safetensors", "{}/w.safetensors"])
def test_an_index_that_points_outside_its_folder(tmp_path, name):
    write(tmp_path / "w.safetensors", tensors := tensors_for(GATED))
    (folder := tmp_path / "model").mkdir()
    write_json(folder / INDEX, {"weight_map": dict.fromkeys(tensors, name.format(tmp_path))})
    assert "outside its folder" in refusal(GATED, folder)


@pytest.mark.parametrize("name", [INDEX, "config.json"])
@pytest.mark.parametrize(
    "content, cause",
    [
        (b'{"weight_map": {', "not valid JSON: Expecting"),
        (b"[]", "must hold a JSON object"),
        (b"[" * 200_000, "nested too deeply"),
        (b'{"a": 1, "a": 2}', "'a' is both 1 and 2"),
        (LFS, "git lfs pull"),
    ],
    ids=["cut", "list", "deep", "duplicate", "lfs"],
)
def test_bad_json(tmp_path, name, content, cause):
    write_llama(tmp_path)
    (tmp_path / name).write_bytes(content)
    message = refusal(GATED, tmp_path, PREFIX)
    assert name in message and cause in message


def test_json_past_the_size_limit(tmp_path):
    write_llama(tmp_path)
    os.truncate(tmp_path / INDEX, 200 * 10**6)
    assert "limit of 32 MiB" in refusal(GATED, tmp_path, PREFIX)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    write_llama(tmp_path, hidden_act="relu2")
    config = tmp_path / "config.json"
    text = json.dumps(json.loads(config.read_text()), indent="\t")
    config.write_text(text, encoding, newline="\r\n")
    assert bf.from_pretrained(tmp_path).spec.activation == "relu2"


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"up_proj.weight": None}, "missing up_proj.weight"),
        ({"down_proj.bias": mx.ones(8)}, "no place for down_proj.bias"),
        ({"inner_norm.weight": mx.ones(12)}, "no place for inner_norm.weight"),
        ({"down_proj.weight": mx.ones((8, 13))}, "down_proj.weight has shape (8, 13), but"),
        ({"down_proj.weight": mx.ones((12, 8))}, "transposed"),
        ({"down_proj.weight": mx.ones((8, 12), mx.int8)}, "down_proj.weight is int8"),
        ({"down_proj.weight": mx.ones((8, 12), mx.uint8)}, "down_proj.weight is uint8"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, change, cause):
    tensors = {key: t for key, t in (tensors_for(GATED) | change).items() if t is not None}
    message = refusal(GATED, path := write(tmp_path / "w.safetensors", tensors))
    assert str(path) in message and cause in message


def test_missing_and_unused_names_are_both_listed(tmp_path):
    tensors = tensors_for(GATED)
    tensors["w1.weight"] = tensors.pop("gate_proj.weight")
    message = refusal(GATED, write(tmp_path / "w", tensors))
    assert "missing gate_proj.weight" in message and "no place for w1.weight" in message


def test_one_expert_too_many(tmp_path):
    bf.save(bf.build(MOE, num_experts=5), tmp_path / "saved", layout="qwen-moe")
    path = write(tmp_path / "w", mx.load(str(tmp_path / "saved"), format="safetensors"))
    assert "no place for experts.4." in refusal(MOE, path)


@pytest.mark.parametrize("prefix", ["", "layers.0.mlp", "model.layers.7.mlp"])
def test_a_wrong_prefix_lists_the_right_ones(tmp_path, prefix):
    write_llama(tmp_path)
    message = refusal(GATED, tmp_path, prefix)
    assert str(tmp_path) in message
    assert all(f"model.layers.{layer}.mlp" in message for layer in range(3))


def test_nothing_to_load(tmp_path):
    assert "has no .safetensors file" in refusal(GATED, tmp_path)
    assert "no file or folder" in refusal(GATED, str(tmp_path / "absent"))
    assert "no file or folder" in refusal(GATED, "absent.safetensors")
    assert "expected a file" in refusal(GATED, None)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "w.safetensors"
    bf.save(bf.build(MOE), path, layout="qwen-moe-stacked", prefix="mlp")
    return path, path.read_bytes()


@settings(max_examples=150)
@given(data=st.data())
def test_any_damage_to_a_header_loads_or_is_refused(saved, data):
    path, whole = saved
    damaged, end = bytearray(whole), 8 + int.from_bytes(whole[:8], "little")
    for _ in range(data.draw(st.integers(1, 2))):
        damaged[data.draw(st.integers(0, end))] = data.draw(st.sampled_from(b'0129ae.,"{[\\\xff'))
    path.write_bytes(damaged)
    try:
        block = bf.load(path)
    except bf.BlockforgeError as error:
        assert str(path) in str(error)
    else:
        assert bits(block).keys() == block.spec.parameter_shapes().keys()
