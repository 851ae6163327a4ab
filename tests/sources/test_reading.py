"""Headers and tensors: from one version of a file, with little memory and few open files."""

import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
import torch
from checkpoint.support import GATED, PREFIX, bits, tensors_for, under, write, write_json
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize
from safetensors.torch import save_file

import blockforge as bf
from blockforge.sources.checkpoint import Checkpoint
from blockforge.sources.headers import parse_header, read_header
from blockforge.sources.tensor_file import TensorFile


@pytest.fixture(autouse=True, params=["small", "large"])
def tensors_of_either_size(request, monkeypatch):
    """Small tensors are read directly, and large ones by MLX."""
    if request.param == "large":
        monkeypatch.setattr("blockforge.sources.checkpoint._SMALL_TENSOR", 0)


@pytest.fixture
def before_reading(monkeypatch):
    """A list of functions to call after the header is read, and before any tensor is."""
    actions, start = [], TensorFile.__init__

    def watched(*args):
        for action in actions:
            action()
        start(*args)

    monkeypatch.setattr(TensorFile, "__init__", watched)
    return actions


def test_load_while_another_block_is_saved_over_the_file(tmp_path, before_reading):
    first, second = bf.build(GATED), bf.build(GATED, activation="relu")
    bf.save(first, path := tmp_path / "w")
    before_reading.append(lambda: bf.save(second, path))
    block = bf.load(path)
    assert block.spec == first.spec and bits(block) == bits(first)
    assert bits(bf.load(path)) == bits(second)


def test_a_config_in_the_metadata_goes_with_its_own_weights(tmp_path):
    def replace(activation):
        config = {"model_type": "llama", "hidden_act": activation}
        tensors = tensors_for(GATED, PREFIX)
        os.replace(write(tmp_path / "new", tensors, {"config": json.dumps(config)}), path)
        return tensors

    path = tmp_path / "model.safetensors"
    tensors, checkpoint = replace("silu"), Checkpoint(path)
    assert checkpoint.config.data["hidden_act"] == "silu"
    replace("relu")
    assert bits({name: checkpoint.tensor(name) for name in checkpoint.names}) == bits(tensors)


def test_load_weights_gets_the_tensors_whose_shapes_it_checked(tmp_path, before_reading):
    path = write(tmp_path / "w", tensors := tensors_for(GATED, PREFIX))
    other = tensors_for(GATED | {"inner_dim": 4}, PREFIX)
    before_reading.append(lambda: os.replace(write(tmp_path / "new", other), path))
    assert bits(bf.load_weights(bf.build(GATED), path, PREFIX)) == bits(under(PREFIX, tensors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # MLX cannot open the second
def test_a_tensor_file_reads_the_file_that_its_header_came_from(tmp_path, dtype):
    for name, value in {"w": 1, "new": 2}.items():
        save_file({"input": torch.full((2,), value, dtype=dtype)}, tmp_path / name)
    header = read_header(tmp_path / "w")
    os.replace(tmp_path / "new", tmp_path / "w")
    assert TensorFile(header)["input"].tolist() == [1, 1]


def write_shards(folder, count):
    for number in range(count):
        tensors = {f"{number}.w": mx.array([number]), f"{number}.unused": mx.ones(1)}
        write(folder / f"{number}.safetensors", tensors)
    files = {f"{number}.w": f"{number}.safetensors" for number in range(count)}
    write_json(folder / "model.safetensors.index.json", {"weight_map": files})
    return Checkpoint(folder)


def test_a_file_that_can_no_longer_be_read_as_it_was_is_refused(tmp_path):
    checkpoint = write_shards(tmp_path, 40)
    for name in checkpoint.names:
        checkpoint.entry(name)
    write(tmp_path / "0.safetensors", {"0.w": mx.array([7])})  # in place
    # There are too many shards to keep this one open.
    os.replace(write(tmp_path / "new", {"39.w": mx.array([7])}), tmp_path / "39.safetensors")
    for number in (0, 39, 0):
        with pytest.raises(bf.BlockforgeError, match=f"/{number}.safetensors changed while"):
            checkpoint.tensor(f"{number}.w")


def open_files():
    return len(os.listdir("/dev/fd"))


def test_hundreds_of_shards_with_few_open_files(tmp_path):
    before, limits = open_files(), resource.getrlimit(resource.RLIMIT_NOFILE)
    checkpoint = write_shards(tmp_path, 300)
    assert [checkpoint.tensor(name).item() for name in checkpoint.names] == list(range(300))
    assert open_files() < before + 64
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 200, limits[1]))
    try:
        unread = [checkpoint.tensor(name) for name in checkpoint.names]
        assert [array.item() for array in unread] == list(range(300))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    del checkpoint
    assert open_files() < before + 5


@pytest.mark.parametrize("times", [1, 3])
def test_tensors_are_lazy_and_not_kept_yet_parsed_once(tmp_path, monkeypatch, times):
    checkpoint = Checkpoint(write(tmp_path / "w", {str(n): mx.ones(2**18) for n in range(12)}))
    parses, start = [], mx.get_active_memory()
    load = mx.load
    monkeypatch.setattr(mx, "load", lambda *a, **k: parses.append(1) or load(*a, **k))
    for name in sorted(list(checkpoint.names) * times):
        array = checkpoint.tensor(name)
        assert mx.get_active_memory() < start + 2**19
        mx.eval(array)
        mx.synchronize()
    assert len(parses) == times


def test_each_thread_can_evaluate_the_tensors_that_it_asks_for(tmp_path):
    checkpoint = Checkpoint(write(tmp_path / "w", {str(n): mx.array([n]) for n in range(9)}))
    assert checkpoint.tensor("8").item() == 8
    with ThreadPoolExecutor(2) as pool:
        values = pool.map(lambda n: checkpoint.tensor(str(n)).item(), range(8))
    assert list(values) == list(range(8))


def test_shards_are_found_after_the_working_folder_changes(tmp_path, monkeypatch):
    write_shards(tmp_path, 2)
    monkeypatch.chdir(tmp_path)
    checkpoint = Checkpoint(".")
    monkeypatch.chdir(tmp_path.parent)
    assert checkpoint.tensor("1.w").item() == 1


def test_every_tensor_of_a_file_that_mlx_cannot_open(tmp_path):
    values = torch.tensor([[0.0, 1.0, 2.0]])
    dtypes = [torch.float64, torch.bfloat16, torch.bool, torch.int16, torch.float8_e5m2]
    save_file({str(dtype): values.to(dtype) for dtype in dtypes}, tmp_path / "w")
    checkpoint = Checkpoint(tmp_path / "w")
    for dtype in dtypes:
        stored = values.to(dtype)
        expected = stored.view(torch.uint8) if dtype == torch.float8_e5m2 else stored
        assert checkpoint.tensor(str(dtype)).tolist() == expected.tolist()


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "w")
    with pytest.raises(bf.BlockforgeError, match="a pipe"):
        bf.load(tmp_path / "w")


ODD_VALUES = st.sampled_from(
    [
        None,
        0,
        "",
        "F16",
        "F4",
        "I32",
        {},
        {"a": 1},
        [],
        [0],
        [2],
        [4],
        [-2],
        [2.0],
        [True, 2],
        [[2]],
    ]
) | st.lists(st.sampled_from([-8, 0, 4, 8, 8.0, 16, "8"]), min_size=1, max_size=3)


@settings(max_examples=400)
@given(
    name=st.sampled_from(["a", "b", "__metadata__"]),
    field=st.sampled_from([None, "dtype", "shape", "data_offsets"]),
    value=ODD_VALUES,
    size=st.sampled_from([16, 16, 16, 8, 17]),
)
def test_a_header_is_accepted_just_when_safetensors_accepts_it(name, field, value, size):
    header = {
        "__metadata__": {},
        "b": {"dtype": "F32", "shape": [2], "data_offsets": [8, 16]},
        "a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
    }
    header[name] = header[name] | {field: value} if field else value
    text = json.dumps(header).encode()
    whole = len(text).to_bytes(8, "little") + text + bytes(size)
    try:
        theirs = {name: tuple(tensor["shape"]) for name, tensor in deserialize(whole)}
    except SafetensorError:
        theirs = None
    try:
        entries = parse_header("w", len(whole), lambda at, count: whole[at : at + count]).entries
        ours = {name: entry.shape for name, entry in entries.items()}
    except bf.BlockforgeError:
        ours = None
    assert ours == theirs
