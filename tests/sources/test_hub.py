import json
import os
import subprocess
import sys
import time

import mlx.core as mx
import pytest
from checkpoint.support import GATED, PREFIX, bits, refusal, under, write, write_json, write_llama
from huggingface_hub import constants, hf_hub_download

import blockforge as bf
from blockforge.sources.checkpoint import Checkpoint

INDEX = "model.safetensors.index.json"
UP = f"{PREFIX}.up_proj.weight"


def loads(source, tensors, layer=0):
    block = bf.from_pretrained(source, layer)
    return bits(block) == bits(under(f"model.layers.{layer}.mlp", tensors))


@pytest.mark.parametrize(
    "inside, source", [("", "a/b"), ("transformer/", "a/b"), ("text/", "a/b/text")]
)
def test_only_the_layers_shard_is_fetched(hub, inside, source):
    (folder := hub.commit() / inside).mkdir(exist_ok=True)
    tensors = write_llama(folder)
    for _ in range(2):  # the second time, all comes from the cache
        assert loads(source, tensors, layer=1)
        assert hub.downloads == [inside + n for n in ("config.json", INDEX, "model-1.safetensors")]
        assert hub.ranges == [f"{inside}model-1.safetensors"]


@pytest.mark.parametrize(
    "config, cause",
    [
        ({"model_type": "lookalike"}, r"a/b/config\.json"),
        ({"intermediate_size": 16}, r"a/b/model-0\.safetensors: .* has shape"),
    ],
)
def test_no_weights_are_fetched_for_a_model_that_is_refused(hub, config, cause):
    write_llama(hub.commit(), **config)
    with pytest.raises(bf.BlockforgeError, match=cause):
        bf.from_pretrained("a/b")
    assert set(hub.downloads) <= {"config.json", INDEX}


def test_several_checkpoints_in_a_repository_are_not_all_fetched(hub):
    tensors = write_llama(folder := hub.commit("v1"))
    (folder / INDEX).unlink()
    assert "name one, as in a/b/model-0.safetensors@v1" in refusal(GATED, "a/b@v1", PREFIX)
    assert set(hub.downloads) <= {"config.json"} and not hub.ranges
    block = bf.load_weights(bf.build(GATED), "a/b/model-0.safetensors@v1", PREFIX)
    assert bits(block) == bits(under(PREFIX, tensors))


@pytest.mark.parametrize("revision", ["main", "v1.0", "refs/pr/1", f"{2:040x}"])
@pytest.mark.parametrize("inside", ["", "/text/encoder"])
def test_a_revision_comes_last_and_then_works_offline(hub, monkeypatch, revision, inside):
    write_llama(hub.commit())
    (folder := hub.commit(revision) / inside[1:]).mkdir(parents=True, exist_ok=True)
    tensors, source = write_llama(folder), f"a/b{inside}@{revision}"
    assert loads(source, tensors)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert loads(source, tensors)
    # The client finds it by that name too.
    assert hf_hub_download("a/b", f"{inside}/config.json"[1:], revision=revision)
    assert "Only cached files can be used: offline" in refusal(GATED, source, "model.layers.1.mlp")
    assert "as a Hub id it failed: offline" in refusal(GATED, "a/b@other", PREFIX)


@pytest.mark.parametrize(
    "source, cause",
    [
        ("a/c", "no such model"),
        ("a/b@v2", "no such revision"),
        ("a/b@main/text", "it comes last, as in owner/name/folder@revision"),
        ("a/b/text@main", "has no file or folder 'text'"),
    ],
)
def test_what_the_hub_lacks(hub, source, cause):
    write_llama(hub.commit())
    assert cause in refusal(GATED, source, PREFIX)


@pytest.mark.parametrize("source", ["a/b@", "a/b@../x", "a/b@x/../y", "block@2.safetensors"])
def test_what_is_no_hub_id(hub, source):
    assert refusal(GATED, source) == f"no file or folder {source!r}"


def test_a_push_during_a_load_is_not_mixed_in(hub, monkeypatch):
    old = write_llama(hub.commit())
    new = write_llama(hub.commit("next"), hidden_act="relu")
    hub.after_download = lambda: hub.refs.update(main=hub.refs["next"])
    assert loads("a/b", old) and loads("a/b", new)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert loads("a/b", new)


def test_a_silent_server_does_not_hang_a_cached_model(hub, monkeypatch):
    assert loads("a/b", tensors := write_llama(hub.commit()))
    hub.failures = {"/": None}
    monkeypatch.setattr("blockforge.sources.hub.SECONDS_IF_CACHED", 0.1)
    start = time.monotonic()
    assert loads("a/b", tensors) and time.monotonic() - start < 4
    assert "timed out" in refusal(GATED, "a/b", "model.layers.1.mlp")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    assert "timed out" in refusal(GATED, "a/c", PREFIX)


@pytest.mark.parametrize("answer", ["403 Forbidden", "429 Too Many Requests", "502 Bad Gateway"])
@pytest.mark.parametrize("step", ["/api/", "config.json", "model-0.safetensors"])
def test_a_refusal_is_reported_as_what_it_is(hub, monkeypatch, answer, step):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # the client waits between its tries
    write_llama(hub.commit())
    hub.failures = {step: int(answer[:3])}
    message = refusal(GATED, "a/b", PREFIX)
    assert f"the Hub answered {answer}" in message and "connection" not in message


def test_a_refusal_is_named_when_the_cache_lacks_a_file(hub):
    assert loads("a/b", tensors := write_llama(hub.commit()))
    hub.failures = {"/": 429}
    assert loads("a/b", tensors)
    message = refusal(GATED, "a/b", "model.layers.1.mlp")
    assert "429 Too Many Requests" in message and "stale" not in message


def test_validate_downloads_no_shard_and_imports_no_mlx(hub, tmp_path):
    write_llama(hub.commit("v1"))
    good = write_json(tmp_path / "good.json", GATED)
    bad = write_json(tmp_path / "bad.json", GATED | {"inner_dim": 16})
    code = "import sys; sys.modules['mlx'] = None; from blockforge.cli import main; exit(main())"
    command = [sys.executable, "-c", code, "validate", good, bad, "--checkpoint", "a/b@v1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "has shape" in done.stdout, done.stderr
    assert "good.json" not in done.stdout
    assert set(hub.downloads) == {"config.json", INDEX}
    assert sorted(hub.ranges) == [f"model-{layer}.safetensors" for layer in range(3)]


@pytest.mark.parametrize("obeys_ranges", [True, False])
def test_a_long_header_is_the_same_from_afar(hub, obeys_ranges):
    tensors, metadata = {"w": mx.ones((3, 2**16), mx.bfloat16)}, {"notes": "x" * 300_000}
    path = write(hub.commit() / "model.safetensors", tensors, metadata)
    hub.obeys_ranges = obeys_ranges
    remote = Checkpoint("a/b")
    assert remote.entry("w") == Checkpoint(path).entry("w") and remote.metadata == metadata
    assert not hub.downloads and len(hub.ranges) == 2
    assert bits({"w": remote.tensor("w")}) == bits(tensors) and hub.downloads == [path.name]


def test_a_config_inside_the_weights_needs_no_download(hub):
    config = {"model_type": "llama"}
    write(hub.commit() / "ltx.safetensors", {"w": mx.ones(1)}, {"config": json.dumps(config)})
    assert Checkpoint("a/b/ltx.safetensors").config.data == config and not hub.downloads


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda whole: whole[:-1], "truncated"),
        (lambda whole: whole[:30], "truncated"),
        (lambda whole: b"", "truncated"),
        (lambda whole: b"GGUF" + bytes(40), "GGUF"),
        (lambda whole: whole.replace(b"F32", b"X32"), "damaged header"),
        (lambda whole: (2**26).to_bytes(8, "little") + whole[8:], "the limit is 32 MiB"),
    ],
)
def test_a_damaged_shard_is_told_from_its_header(hub, damage, cause):
    write_llama(folder := hub.commit())
    path = folder / "model-0.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(bf.BlockforgeError, match=f"a/b/{path.name} .*{cause}"):
        Checkpoint("a/b").entry(UP)
    assert path.name not in hub.downloads and len(hub.ranges) == 1


@pytest.mark.hub
def test_a_real_models_header_is_read_without_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    checkpoint = Checkpoint("google/flan-t5-small@main")
    entry = checkpoint.entry("encoder.block.0.layer.1.DenseReluDense.wo.weight")
    assert (entry.shape, entry.dtype) == ((512, 1024), "float32")
    assert sum(os.lstat(path).st_size for path in tmp_path.rglob("*")) < 2**20
