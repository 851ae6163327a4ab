import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from checkpoint.support import (
    GATED,
    MOE,
    PLAIN,
    PREFIX,
    RESIDUAL,
    WIDE,
    bits,
    refusal,
    relative_error,
    tensors_for,
    under,
    write,
    write_json,
    write_llama,
)
from hypothesis import given, settings
from safetensors import safe_open
from spec.strategies import specs

import blockforge as bf
from blockforge.backend import parameters_of
from blockforge.layouts.catalog import all_layouts

VERSION_1 = Path(__file__).with_name("format_1")
VERSION_2 = Path(__file__).with_name("format_2")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ffn.safetensors"


def assert_round_trip(block, path, **options):
    bf.save(block, path, **options)
    loaded = bf.load(path)
    assert loaded.spec == block.spec and bits(loaded) == bits(block) and not loaded.training
    return loaded


@settings(max_examples=60)
@given(spec=specs())
def test_any_spec_builds_with_its_shapes_and_survives_saving(tmp_path_factory, spec):
    block = bf.build(spec)
    assert {key: a.shape for key, a in parameters_of(block).items()} == spec.parameter_shapes()
    path = tmp_path_factory.getbasetemp() / "any.safetensors"
    assert assert_round_trip(block, path).spec == spec
    assert bits(bf.load_weights(bf.build(spec), path)) == bits(block)


@pytest.mark.parametrize("kind", ["plain", "gated", "moe", "residual", "quantized"])
def test_files_of_format_version_1(kind):
    io = mx.load(str(VERSION_1 / "io.safetensors"))
    block = bf.load(VERSION_1 / f"{kind}.safetensors")
    assert relative_error(block(io[f"{kind}.input"]), io[f"{kind}.output"]) < 1e-5


@pytest.mark.parametrize("kind", ["t5", "key_map"])
def test_files_of_format_version_2(kind):
    io = mx.load(str(VERSION_2 / "io.safetensors"))
    block = bf.load(VERSION_2 / f"{kind}.safetensors")
    assert relative_error(block(io[f"{kind}.input"]), io[f"{kind}.output"]) < 1e-5
    assert block.spec.ffn_spec.overflows_float16 == (kind == "t5")


@pytest.mark.parametrize("kind", ["t5_preset", "t5_names"])
def test_a_t5_of_format_version_1_gains_its_float32_result(kind, path):
    if kind == "t5_names":
        spec = {"type": "plain", "dim": 2, "inner_dim": 3, "activation": "relu", "bias": False}
        tensors, layout = {"wi.weight": mx.ones((3, 2)), "wo.weight": mx.ones((2, 3))}, "t5"
    else:
        spec = {"type": "plain", "dim": 512, "inner_dim": 2048, "activation": "relu", "bias": False}
        tensors, layout = tensors_for(spec), "blockforge"
    site = {"prefix": "", "layout": layout, "norms": []}
    metadata = {"format_version": "1", "spec": json.dumps(spec), "site": json.dumps(site)}
    metadata = {f"blockforge.{key}": value for key, value in metadata.items()}
    assert bf.load(write(path, tensors, metadata)).spec.to_dict() == spec | {
        "overflows_float16": True
    }
    assert not assert_round_trip(bf.build(spec), path, layout=layout).spec.overflows_float16


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.set_dtype(mx.bfloat16),
        lambda block: block.up_proj.set_dtype(mx.float16),
        lambda block: nn.quantize(block, 32, 3),
        lambda block: nn.quantize(block, mode="nvfp4", class_predicate=lambda p, _: "up" in p),
    ],
)
def test_the_file_describes_the_block_as_it_is_now(path, change):
    block = bf.build(WIDE, dtype="float32")
    before = block.spec
    change(block)
    assert assert_round_trip(block, path).spec != before


@pytest.mark.parametrize("layout", all_layouts())
def test_every_layout_reads_what_it_writes(path, layout):
    rich = {"expert": WIDE | {"bias": True}, "router_bias": True}
    choices = [
        PLAIN,
        WIDE | {"bias": True},
        WIDE | {"quantization": {}},
        MOE,
        MOE | {"expert": PLAIN},
        MOE | {"selection_bias": True, "shared": GATED},
        MOE | rich | {"quantization": {"mode": "mxfp4"}},
    ]
    written = 0
    for spec in choices:
        try:
            assert_round_trip(block := bf.build(spec), path, layout=layout, prefix="a.0")
        except bf.BlockforgeError as error:
            assert "has no place for" in str(error) and str(path) not in str(error)
            continue
        written += 1
        foreign = write(path.with_name("foreign"), mx.load(str(path)))
        assert bits(bf.load_weights(bf.build(spec), foreign, "a.0", layout=layout)) == bits(block)
    assert written


def test_a_block_goes_back_under_its_models_names(tmp_path, path):
    tensors = write_llama(tmp_path)
    block = bf.from_pretrained(tmp_path, 0, residual=True)
    assert_round_trip(block, path, layout="llama", prefix=PREFIX)
    stored = mx.load(str(path))
    assert len(stored) == 4 and bits(stored) == bits({name: tensors[name] for name in stored})
    assert bits(bf.load_weights(bf.build(GATED), path, PREFIX)) == bits(under(PREFIX, tensors))


def test_a_norm_with_an_unusual_name(path):
    assert_round_trip(bf.build(RESIDUAL), path, layout="llama", prefix="a.mlp", norms="a.odd")
    assert "a.odd.weight" in mx.load(str(path))
    for norms in (["a", "b"], [1], 1):
        with pytest.raises(bf.BlockforgeError, match="each of the block's 1"):
            bf.save(bf.build(RESIDUAL), path, layout="llama", prefix="a.mlp", norms=norms)


NAMES = {"gate_proj": "g", "up_proj": "u", "down_proj": "d"}


@pytest.mark.parametrize(
    "spec, options, names",
    [
        (GATED, {"key_map": NAMES}, "net.ff.g net.ff.u net.ff.d"),
        (GATED, {"key_map": {"g": "gate_proj"}}, "net.ff.g net.ff.up_proj net.ff.down_proj"),
        (GATED, {"key_map": NAMES | {"up_proj": "g"}, "layout": "up-first"}, "net.ff.g net.ff.d"),
        (GATED, {"key_map": NAMES, "layout": "transposed"}, "net.ff.g net.ff.u net.ff.d"),
        (
            RESIDUAL,
            {"key_map": {f"ffn.{key}": name for key, name in NAMES.items()} | {"norm": "net.ln"}},
            "net.ff.g net.ff.u net.ff.d net.ln",
        ),
        (
            MOE | {"num_experts": 2},
            {"key_map": {f"experts.{key}": f"e{{expert}}.{name}" for key, name in NAMES.items()}},
            "net.ff.router " + " ".join(f"net.ff.e{n}.{name}" for n in "01" for name in "gud"),
        ),
    ],
)
def test_key_map_writes_what_it_reads(path, spec, options, names):
    block = bf.build(spec)
    for _ in range(2):  # the second replaces the first
        assert_round_trip(block, path, prefix="net.ff", **options)
    stored = mx.load(str(path))
    assert stored.keys() == {f"{name}.weight" for name in names.split()}
    for source in (path, write(path.with_name("foreign"), stored)):
        assert bits(bf.load_weights(bf.build(spec), source, "net.ff", **options)) == bits(block)
    assert bits(bf.load_weights(bf.build(spec), path)) == bits(block)


def test_key_map_mistakes_write_nothing(path):
    for spec, key_map, cause in [
        (GATED, {"gate_prj": "g"}, "did you mean 'gate_proj'"),
        (GATED, NAMES | {"up_proj": "g"}, "to both"),
        (PLAIN, {"proj_in": "c_fc", "proj_out": "c_proj"}, r"layout \(gpt2 or gpt-bigcode\)"),
    ]:
        with pytest.raises(bf.BlockforgeError, match=cause):
            bf.save(bf.build(spec), path, key_map=key_map)
    with pytest.raises(bf.BlockforgeError, match="cannot hold both"):
        bf.save(bf.build(GATED), path, layout="phi3", key_map=NAMES)
    assert not path.exists()


def test_a_block_with_nan_is_saved_and_opened_whole(path):
    block = bf.build(GATED)
    block.up_proj.weight[0] = mx.nan
    assert_round_trip(block, path)


def test_the_ffn_of_a_saved_residual_block(path):
    bf.save(block := bf.build(RESIDUAL), path)
    assert bits(bf.load_weights(bf.build(GATED), path, "ffn")) == bits(block.ffn)


def test_a_square_weight_is_not_transposed_twice(path):
    spec = {"type": "plain", "activation": "identity", "dim": 2, "inner_dim": 2, "bias": False}
    stored = {"c_fc.weight": [[1.0, 3.0], [2.0, 4.0]], "c_proj.weight": mx.eye(2)}
    block = bf.load_weights(bf.build(spec), write(path.with_name("gpt2"), stored), layout="gpt2")
    for layout in (None, "gpt2", "gpt-bigcode", "gpt2"):
        bf.save(block, path, layout=layout)
        block = bf.load_weights(bf.build(spec), path)
        assert block(mx.array([1.0, 0.0])).tolist() == [1, 3]
    assert "was saved in layout 'gpt2'" in refusal(spec, path, layout="gpt-bigcode")


def test_saving_over_a_lazily_loaded_file(path):
    weights = {"proj_in.weight": [[1.0, 2.0], [3.0, 4.0]], "proj_out.weight": mx.eye(2)}
    block = bf.build(PLAIN, dim=2, inner_dim=2, bias=False)
    block.load_weights(str(write(path, weights)))
    assert assert_round_trip(block, path).proj_in.weight.flatten().tolist() == [1, 2, 3, 4]


def assert_is_not_replaced(target, cause, spec=GATED, **options):
    before = {file: file.read_bytes() for file in target.parent.iterdir()}
    with pytest.raises(bf.BlockforgeError, match=cause):
        bf.save(bf.build(spec), target, **options)
    assert {file: file.read_bytes() for file in target.parent.iterdir()} == before


def test_a_model_is_not_replaced_by_a_block(tmp_path):
    write_llama(tmp_path)
    shard = tmp_path / "model-0.safetensors"
    assert_is_not_replaced(shard, "would be lost .*q_proj", layout="llama", prefix=PREFIX)


@pytest.mark.parametrize("spec", [GATED, MOE | {"num_experts": 128}])
def test_a_file_with_few_tensors_is_not_replaced(path, spec):
    names = ["lm_head.weight", "model.norm.weight", f"{PREFIX}.down_proj.weight"]
    write(path, dict.fromkeys(names, mx.ones(2)))
    layout = "llama" if spec is GATED else "qwen-moe"
    assert_is_not_replaced(path, "lm_head.weight", spec, layout=layout, prefix=PREFIX)


@pytest.mark.parametrize("content", [b"PK\x03\x04 a pickle", b'{"model_type": "llama"}', b"x"])
def test_a_file_of_another_kind_is_not_replaced(path, content):
    path.write_bytes(content)
    assert_is_not_replaced(path, "not a safetensors file")


def test_a_saved_file_that_someone_has_added_to_is_not_replaced(path):
    bf.save(bf.build(GATED), path)
    tensors, metadata = mx.load(str(path), return_metadata=True)
    mx.eval(tensors)
    write(path, tensors | {"lm_head.weight": mx.ones(2)}, metadata)
    assert_is_not_replaced(path, "tensors that would be lost .lm_head.weight")
    write(path, tensors, metadata | {"licence": "MIT"})
    assert_is_not_replaced(path, "metadata that would be lost .licence")


@pytest.mark.parametrize("exists", [True, False])
def test_a_shard_is_not_replaced_even_if_it_holds_the_block_alone(tmp_path, path, exists):
    tensors = tensors_for(GATED)
    homes = dict.fromkeys(tensors, path.name)
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": homes})
    if exists:
        write(path, tensors)
    assert_is_not_replaced(path, "lists it as a shard")


def test_what_may_be_replaced(path):
    path.touch()
    assert_round_trip(bf.build(MOE), path, layout="qwen-moe", prefix=PREFIX)
    assert_round_trip(bf.build(PLAIN), path)
    write(path, tensors_for(GATED), {"format": "pt"})
    assert_round_trip(bf.build(GATED), path)


def test_no_index_is_left_stale(tmp_path):
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": {}})
    with pytest.raises(bf.BlockforgeError, match=r"index\.json would be left stale"):
        bf.save(bf.build(GATED), tmp_path / "model.safetensors")


@pytest.fixture(params=["nameless", "named"])
def either_temporary(request, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def test_permissions_are_the_umasks_or_the_old_files(path, either_temporary):
    umask = os.umask(0o027)
    try:
        bf.save(bf.build(GATED), path)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o600)
    bf.save(bf.build(GATED), path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]


def test_a_link_is_replaced_and_its_target_left_alone(tmp_path, path):
    blob = write(tmp_path / "blob", tensors_for(GATED))
    before = blob.read_bytes()
    path.symlink_to(blob)
    assert_round_trip(bf.build(GATED), path)
    assert blob.read_bytes() == before


FILL_THE_DISK = f"""
import resource, signal, sys
import blockforge as bf
if sys.argv[2] == "killed":
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
save, block = bf.save, bf.build({WIDE})
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    save(block, sys.argv[1])
except bf.BlockforgeError as error:
    print(error)
"""


@pytest.mark.parametrize("how", ["full", "killed"])
def test_a_full_disk_or_a_kill_leaves_the_old_file_whole(path, how):
    bf.save(bf.build(GATED), path)
    before = path.read_bytes()
    command = [sys.executable, "-B", "-c", FILL_THE_DISK, path, how]
    done = subprocess.run(command, capture_output=True, text=True)
    if how == "killed":
        assert done.returncode < 0
    else:
        assert done.stdout == f"cannot write {path}: File too large\n", done.stderr
    assert path.read_bytes() == before
    if how != "killed":
        assert list(path.parent.iterdir()) == [path]


def test_what_cannot_be_saved(tmp_path, path):
    from mlx_lm.tuner.lora import LoRALinear

    adapted, sliced = bf.build(GATED), bf.build(GATED)
    adapted.up_proj = LoRALinear.from_base(adapted.up_proj)
    sliced.up_proj.weight = sliced.up_proj.weight[:6]
    for block, target, cause in [
        (bf.FeedForward(4, activation=mx.tanh), path, "Python callable"),
        (adapted, path, "up_proj is a LoRALinear"),
        (sliced, path, "does not describe up_proj.weight. It is sharded"),
        (nn.Linear(2, 2), path, "not a block"),
        (bf.build(GATED), tmp_path, "it is a folder"),
        (bf.build(GATED), path / "below", "No such file"),
    ]:
        with pytest.raises(bf.BlockforgeError, match=cause):
            bf.save(block, target)
    assert not list(tmp_path.iterdir())
    with pytest.raises(bf.BlockforgeError, match="It is sharded"):
        bf.load_weights(sliced, write(path, tensors_for(GATED)))


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"blockforge.format_version": "3"}, "format version '3'.*upgrade blockforge"),
        ({"blockforge.spec": '{"type": "gated"}'}, "damaged metadata"),
        ({"blockforge.site": "[]"}, "damaged metadata"),
        (None, "holds no spec"),
    ],
)
def test_what_cannot_be_loaded(tmp_path, path, change, cause):
    bf.save(block := bf.build(GATED), path)
    with safe_open(path, "numpy") as file:
        metadata = change and file.metadata() | change
    with pytest.raises(bf.BlockforgeError, match=cause):
        bf.load(write(tmp_path / "changed", parameters_of(block), metadata))


def test_the_ffn_of_a_saved_residual_block_keeps_its_key_map(path):
    exchanged = {"ffn.gate_proj": "up_proj", "ffn.up_proj": "gate_proj"}
    bf.save(block := bf.build(RESIDUAL), path, layout="llama", prefix="mlp", key_map=exchanged)
    assert bits(bf.load_weights(bf.build(GATED), path, "mlp")) == bits(block.ffn)


def test_a_file_in_which_an_override_of_ffn_hid_a_later_one(tmp_path):
    expert = {"type": "plain", "activation": "relu"}
    moe = {"type": "moe", "num_experts": 2, "top_k": 1, "score": "softmax", "renormalize": True}
    spec = {"type": "residual", "norm": {"type": "rms", "eps": 1}, "ffn": moe | {"expert": expert}}
    overrides, path = {"ffn": {"bits": 8}, "experts": {"bits": 2}}, tmp_path / "ffn.safetensors"
    block = bf.build(spec, dim=64, quantization={"overrides": overrides})
    bf.save(block, path)
    assert bf.load(path).spec == block.spec

    block = bf.build(spec, dim=64, quantization={"overrides": {"ffn": overrides["ffn"]}})
    bf.save(block, path)
    tensors, metadata = mx.load(str(path), return_metadata=True)
    written = block.spec.to_dict() | {"quantization": {"overrides": overrides}}
    old = tmp_path / "old.safetensors"
    mx.save_safetensors(old, tensors, metadata | {"blockforge.spec": json.dumps(written)})
    assert bf.load(old).spec == block.spec
