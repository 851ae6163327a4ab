"""Which adapter applies, through each way of loading, and what is wrong with its files."""

import json
import shutil
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest
from checkpoint.support import bits, refusal, relative_error, write, write_json
from cli.support import cli
from formats.adapter_models import (
    TENSORS,
    X,
    assert_same,
    base_model,
    edit_json,
    edit_tensors,
    output_of,
    renamed,
    train,
)
from sharding.test_sharding import launch
from sources.conftest import hub  # noqa: F401

import blockforge as bf

SPEC = {"type": "gated", "activation": "silu", "dim": 32, "inner_dim": 64}
PREFIX = "model.layers.1.mlp"
UP = f"base_model.model.{PREFIX}.up_proj"
CONFIG = "adapter_config.json"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    model = base_model(folder / "base")
    targets, saved = ["up_proj", "down_proj", "q_proj"], ["post_attention_layernorm"]
    return folder, train(model, folder / "adapter", targets, modules_to_save=saved)


@pytest.fixture
def base(trained, tmp_path):
    return shutil.copytree(trained[0] / "base", tmp_path / "base")


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained[0] / "adapter", tmp_path / "adapter")


@pytest.fixture
def ffn(trained):
    return trained[1].get_submodule(f"base_model.model.{PREFIX}")


@pytest.fixture
def wrapped(trained, base):
    """The base's folder, with the state dict of PEFT's model for its weights."""
    write(base / "model.safetensors", trained[1].base_model.model.state_dict())
    return base


def without(part):
    return lambda tensors: {name: tensors[name] for name in tensors if part not in name}


def only(part):
    return lambda tensors: {name: tensors[name] for name in tensors if part in name}


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors.get(name))}


def test_the_commands(base, adapter, ffn, tmp_path):
    spec = write_json(tmp_path / "spec.json", SPEC)
    mx.save(x := tmp_path / "x.npy", mx.array(X))
    capture = write(tmp_path / "capture.safetensors", {"input": X, "output": output_of(ffn)})
    weights = "--weights", base, "--prefix", PREFIX
    out = tmp_path / "y.npy"
    assert (
        cli("run", spec, *weights, "--adapter", adapter, "--input", x, "--output", out).status == 0
    )
    assert relative_error(mx.load(str(out)), output_of(ffn)) < 1e-5
    assert cli("verify", spec, *weights, "--io", capture, "--adapter", adapter).status == 0
    assert cli("verify", spec, *weights, "--io", capture).status == 1
    assert cli("validate", spec, "--checkpoint", base, "--adapter", adapter).status == 0
    edit_json(adapter / CONFIG, r=5)
    result = cli("validate", spec, "--checkpoint", base, "--adapter", adapter)
    assert result.status == 1 and "has rank 4" in result.out + result.err


def test_validate_needs_no_mlx(base, adapter, tmp_path):
    program = "import sys; sys.modules['mlx'] = None; from blockforge.cli import main; exit(main())"
    arguments = write_json(tmp_path / "spec.json", SPEC), "--checkpoint", base, "--adapter", adapter
    subprocess.run([sys.executable, "-c", program, "validate", *arguments], check=True)


def test_one_beside_the_weights_is_used_as_transformers_does(base, adapter, ffn):
    from transformers import AutoModelForCausalLM

    plain = bits(bf.from_pretrained(base, 1))
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    theirs = AutoModelForCausalLM.from_pretrained(base).get_submodule(PREFIX)
    for source in (base, base / "config.json"):
        assert_same(bf.from_pretrained(source, 1), theirs)
    assert_same(bf.from_pretrained(base, 1, adapter=base), ffn)  # once, not twice
    assert bits(bf.from_pretrained(base / "model.safetensors", 1)) == plain
    assert "there are two" in refusal(SPEC, base, PREFIX, adapter=adapter)
    (base / TENSORS).unlink()
    assert "but not its adapter_model.safetensors" in refusal(SPEC, base, PREFIX)


def test_an_adapter_alone_loads_the_base_that_it_names(base, adapter, ffn):
    edit_json(adapter / CONFIG, base_model_name_or_path=str(base))
    assert_same(bf.from_pretrained(adapter, 1), ffn)
    for name, cause in ((None, "names no base"), ("/no/base", "'/no/base'"), (adapter, "too")):
        edit_json(adapter / CONFIG, base_model_name_or_path=name and str(name))
        message = refusal(SPEC, adapter, PREFIX)
        assert cause in message and "adapter=" in message
    assert "is an adapter, with no base weights" in refusal(SPEC, adapter / TENSORS, PREFIX)


def test_on_the_hub_the_weights_beside_an_adapter_are_not_its_base(hub, base, adapter, ffn):  # noqa: F811
    edit_json(adapter / CONFIG, base_model_name_or_path="a/b", revision="base")
    shutil.copytree(base, hub.commit("base"), dirs_exist_ok=True)
    edit_tensors(base / "model.safetensors", lambda all_: {n: 2 * all_[n] for n in all_})
    shutil.copytree(
        base, shutil.copytree(adapter, hub.commit(), dirs_exist_ok=True), dirs_exist_ok=True
    )
    assert_same(bf.from_pretrained("a/b", 1), ffn)
    assert_same(bf.from_pretrained("a/b@base", 1, adapter="a/b"), ffn)


@pytest.mark.filterwarnings("error")
def test_one_that_changes_no_ffn(base, adapter):
    plain = bits(bf.from_pretrained(base, 1))
    edit_tensors(adapter / TENSORS, only("q_proj"))
    edit_json(adapter / CONFIG, target_modules=["q_proj"], modules_to_save=None)
    with pytest.warns(UserWarning, match="changes no FFN"):
        assert bits(bf.from_pretrained(base, 1, adapter=adapter)) == plain
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    assert bits(bf.from_pretrained(base, 1)) == plain
    (base / TENSORS).rename(base / "adapter_model.bin")
    block = bf.from_pretrained(base, 1)
    assert bits(block) == plain
    with pytest.raises(bf.BlockforgeError, match="is a pickle"):
        bf.sanitize(block, base, {"": PREFIX})


def test_the_command_line_says_that_one_changes_no_ffn(base, adapter, tmp_path):
    edit_tensors(adapter / TENSORS, only("q_proj"))
    write_json(spec := tmp_path / "spec.json", SPEC)
    result = cli("run", spec, "--weights", base, "--prefix", PREFIX, "--adapter", adapter)
    assert result.status == 0 and result.err.count("changes no FFN") == 1
    assert result.err.startswith(f"warning: {adapter}")
    command = "validate", spec, "--checkpoint", base, "--adapter", adapter
    result = cli(*command)
    assert result.status == 0 and result.err == "1 spec in 1 file: 1 warning\n"
    assert f"{spec}:1:1: warning[no-effect] {adapter}" in result.out
    assert cli(*command, "--strict").status == 1


def test_sanitizing_again_does_not_merge_again(base, adapter, ffn, tmp_path):
    def sanitize(weights, adapter):
        return bf.sanitize(model, weights, adapter=adapter)

    model = nn.Module()
    model.model = {"layers": [{"mlp": bf.build(SPEC)} for _ in range(2)]}
    stored = mx.load(str(base / "model.safetensors"))
    for weights in (base, stored, stored):
        once = sanitize(weights, adapter)
        by_folder = sanitize(once, adapter), sanitize(sanitize(once, None), f"{adapter}/")
        for again in (*by_folder, sanitize(once, adapter / TENSORS)):
            assert again.keys() == once.keys()
            assert all(mx.array_equal(again[name], once[name]) for name in once)
        model.load_weights(list(again.items()), strict=False)
        assert_same(model.model["layers"][1]["mlp"], ffn)
    query = "model.layers.0.self_attn.q_proj.weight"
    second = sanitize(once, shutil.copytree(adapter, tmp_path / "second"))
    assert mx.allclose(second[query], 2 * once[query] - stored[query], atol=1e-5)
    with pytest.raises(bf.BlockforgeError, match=r"merged .* but not into .*q_proj"):
        sanitize(once | {query: stored[query]}, adapter)


def test_sanitizing_does_not_merge_again_the_adapter_that_was_beside_the_weights(base, adapter):
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    model = nn.Module()
    model.model = {"layers": [{"mlp": bf.build(SPEC)} for _ in range(2)]}
    once = bf.sanitize(model, base)
    assert bits(bf.sanitize(model, once, adapter=base)) == bits(once)


def test_weights_with_their_lora_layers(wrapped, adapter, ffn):
    message = refusal(SPEC, wrapped, PREFIX)
    assert "scale of its LoRA is unknown" in message and "key_map" not in message
    for given in (adapter, adapter / CONFIG):
        assert_same(bf.from_pretrained(wrapped, 1, adapter=given), ffn)
    edit_tensors(adapter / TENSORS, changed(f"{UP}.lora_B.weight", lambda b: b * 1.1))
    assert "differs from the one in" in refusal(SPEC, wrapped, PREFIX, adapter=adapter)
    edit_tensors(adapter / TENSORS, without("up_proj"))
    assert "only one of" in refusal(SPEC, wrapped, PREFIX, adapter=adapter)
    shutil.copy(adapter / CONFIG, wrapped)
    for source in (wrapped, wrapped / "model.safetensors"):
        assert_same(bf.from_pretrained(source, 1), ffn)


def test_a_whole_peft_model_keeps_its_trained_norm(trained, base, adapter, ffn):
    write(base / "model.safetensors", trained[1].state_dict())
    norm = trained[1].base_model.model.model.layers[1].post_attention_layernorm
    block = bf.from_pretrained(base, 1, adapter=adapter, residual=True)
    assert_same(block, lambda x: x + ffn(norm(x)))


def test_weights_with_two_adapters_layers(wrapped, adapter):
    second = renamed((".default.", ".other."))
    edit_tensors(wrapped / "model.safetensors", lambda all_: all_ | second(only("lora_")(all_)))
    message = refusal(SPEC, wrapped, PREFIX, adapter=adapter / CONFIG)
    assert "several adapters (default, other)" in message


@pytest.mark.parametrize(
    "fields, cause",
    [
        *(({"init_lora_weights": init}, init) for init in ("pissa_niter_4", "olora", "loftq")),
        ({"alora_invocation_tokens": [1]}, "`alora_invocation_tokens`"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "`layer_replication`"),
        ({"use_qalora": True}, "`use_qalora`"),
        ({"use_something_new": 1}, "`use_something_new`"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": "4"}, "`r` is '4'"),
        ({"r": 0}, "`r` is 0"),
        pytest.param({"r": 2**1024}, "`r` is", id="a rank beyond floats"),
        ({"r": 8}, "has rank 4, but"),
        ({"lora_alpha": None}, "`lora_alpha` is None"),
        ({"lora_alpha": float("nan")}, "`lora_alpha` is nan"),
        ({"use_rslora": "false"}, "`use_rslora` is 'false'"),
        ({"alpha_pattern": {"up(": 1}}, "not a regular expression"),
        ({"alpha_pattern": {"up_proj": "1"}}, "`alpha_pattern.up_proj`"),
        ({"use_dora": True}, "without the magnitude"),
    ],
    ids=str,
)
def test_a_config_that_is_refused(base, adapter, fields, cause):
    edit_json(adapter / CONFIG, **fields)
    message = refusal(SPEC, base, PREFIX, adapter=adapter)
    assert cause in message and CONFIG in message


def test_no_option_of_pefts_is_unknown_while_it_has_its_default(base, adapter, ffn):
    from peft import LoraConfig

    LoraConfig(r=4, lora_alpha=6).save_pretrained(adapter)
    assert "megatron_core" in json.loads((adapter / CONFIG).read_text())
    assert_same(bf.from_pretrained(base, 1, adapter=adapter), ffn)


A, B = f"{UP}.lora_A.weight", f"{UP}.lora_B.weight"
NORM = "base_model.model.model.layers.1.post_attention_layernorm.weight"


@pytest.mark.parametrize(
    "change, cause",
    [
        (without(A), f"{B} is stored without the LoRA's A"),
        (without(B), f"{A} is stored without the LoRA's B"),
        (changed(A, lambda a: a[:3]), f"{A} has rank 3"),
        (changed(A, lambda a: a[:, :16]), "an update of (64, 16)"),
        (changed(A, lambda a: a[0]), f"{A} and its B have the shapes"),
        (changed(A, lambda a: a[..., None, None]), "not a linear layer's"),
        (changed(A, lambda a: a.astype(mx.int8)), f"{A} is int8"),
        (changed(B, lambda b: b * mx.nan), f"{B} has NaN or inf"),
        (changed(f"{UP}.lora_B.bias", lambda _: mx.ones(64)), "lora_B.bias has no place"),
        (changed(f"{UP}.lora_magnitude_vector", lambda _: mx.ones(64)), "vector has no place"),
        (changed(f"{UP}.alpha", lambda _: mx.array(1.0)), "alpha has no place"),
        (changed(f"{UP}.lora_E", lambda _: mx.ones(4)), f"for {UP}.lora_E"),
        (changed(f"{UP}.lora_up.weight", lambda _: mx.ones((64, 4))), "found nothing"),
        (changed(NORM, lambda norm: norm[:5]), f"{NORM} has shape (5,)"),
        (changed(NORM, lambda norm: norm * mx.inf), f"{TENSORS}: there is NaN or inf"),
        (
            renamed(("up_proj", "swap"), ("down_proj", "up_proj"), ("swap", "down_proj")),
            "another model",
        ),
        (renamed(("layers.0.mlp", "layers.2.mlp")), "for base_model.model.model.layers.2.mlp"),
        (renamed(("up_proj", "fc1")), "mlp.fc1.lora_A"),
        (renamed((".model.layers", ".vision_tower.layers")), "vision_tower.layers"),
        (
            renamed((".model.layers.0.mlp", ".other.layers.1.mlp")),
            "a stack that the checkpoint lacks",
        ),
        (renamed(("model.model.layers.0.mlp", "layers.1.mlp")), "for the same weight"),
        (renamed(("base_model.model.", "lora_unet_")), "kohya's format"),
        (renamed(("lora_A.weight", "lokr_w1")), "LyCORIS' format"),
        (without("lora_"), "holds no LoRA"),
    ],
)
def test_tensors_that_are_refused(base, adapter, change, cause):
    edit_tensors(adapter / TENSORS, change)
    with pytest.raises(bf.BlockforgeError) as caught:
        bf.from_pretrained(base, 1, adapter=adapter, residual=True)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    "file, content, cause",
    [
        (TENSORS, lambda whole: whole[:-9], "truncated"),
        (CONFIG, lambda whole: whole[:-9], "not valid JSON"),
        (CONFIG, lambda _: b"{}", "neither PEFT's `peft_type`"),
        (
            CONFIG,
            lambda _: b'{"lora_parameters": {"rank": 4}}',
            "`lora_parameters.scale` is missing",
        ),
        (CONFIG, lambda _: b'{"fine_tune_type": "qlora"}', "`fine_tune_type` is 'qlora'"),
        (CONFIG, None, "scale of its LoRA is unknown"),
        (TENSORS, None, "but not its adapter_model.safetensors"),
    ],
)
def test_files_that_are_refused(base, adapter, file, content, cause):
    whole = (adapter / file).read_bytes()
    (adapter / file).unlink()
    if content:
        (adapter / file).write_bytes(content(whole))
    assert cause in refusal(SPEC, base, PREFIX, adapter=adapter)


@pytest.mark.parametrize("model_type", ["qwen3_next", "falcon_h1"])
def test_pefts_adapter_on_weights_that_mlx_lm_has_rescaled(base, adapter, model_type):
    edit_json(base / "config.json", model_type=model_type)
    kernel = "model.layers.0.mixer.conv1d.weight"
    edit_tensors(base / "model.safetensors", changed(kernel, lambda _: mx.ones((8, 1, 4))))
    bf.load_weights(bf.build(SPEC), base, PREFIX, adapter=adapter)
    edit_tensors(base / "model.safetensors", changed(kernel, lambda _: mx.ones((8, 4, 1))))
    assert "as transformers stores them" in refusal(SPEC, base, PREFIX, adapter=adapter)


ON_EACH_RANK = """
import sys
import mlx.core as mx
import blockforge as bf

base, adapter, folder = sys.argv[1:]
block = bf.from_pretrained(base, 1, adapter=adapter, shard=True)
assert block.up_proj.weight.shape == (32, 32)
mx.save(f"{folder}/y{mx.distributed.init().rank()}.npy", block(mx.load(f"{folder}/x.npy")))
"""


def test_sharded_loading(base, adapter, ffn, tmp_path):
    mx.save(tmp_path / "x.npy", mx.array(X))
    (script := tmp_path / "on_each_rank.py").write_text(ON_EACH_RANK)
    output = launch(2, script, base, adapter, tmp_path)
    for result in (tmp_path / "y0.npy", tmp_path / "y1.npy"):
        assert result.exists(), output
        assert relative_error(mx.load(str(result)), output_of(ffn)) < 1e-5


def test_a_model_is_not_taken_for_an_adapter(base):
    assert "holds no LoRA" in refusal(SPEC, base, PREFIX, adapter=base)
