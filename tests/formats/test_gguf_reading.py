"""Finding a model's GGUF files, on disk and on the Hub, and refusing damaged ones."""

import json
import struct
import subprocess
import sys
import time

import numpy as np
import pytest
from checkpoint.support import write_llama as write_safetensors
from cli.support import cli
from formats.gguf_files import (
    DIM,
    INNER,
    assert_computes,
    gated,
    layer_tensors,
    metadata_for,
    weights_of,
    write_gguf,
    write_llama,
)
from sources.conftest import hub  # noqa: F401

import blockforge as bf
from blockforge.formats.gguf import header
from blockforge.formats.opening import open_tensors

SPEC = {"type": "gated", "dim": DIM, "inner_dim": INNER, "activation": "silu", "bias": False}
VOCABULARY = {"tokenizer.ggml.tokens": [f"token {n}" for n in range(20_000)]}


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")


def assert_loads(source, tensors, layer=1):
    block = bf.from_pretrained(source, layer, dtype="float32")
    assert_computes(block, gated(*weights_of(tensors, f"blk.{layer}")))


def refusal(source):
    with pytest.raises(bf.BlockforgeError) as caught:
        bf.from_pretrained(source, 0)
    return str(caught.value)


def part(folder, number, stem="m"):
    return folder / f"{stem}-{number:05}-of-00003.gguf"


def write_split(folder, **options):
    """Layer 0's FFN is in the first two parts, and layer 1's in the last two."""
    return write_llama(folder / "m.gguf", split_max_tensors=4, **options)


def test_any_part_or_the_folder_names_a_split_model(tmp_path):
    tensors = write_split(tmp_path)
    for source in (tmp_path, part(tmp_path, 1), part(tmp_path, 3)):
        assert_loads(source, tensors)


def test_a_missing_part_is_named(tmp_path):
    write_split(tmp_path)
    part(tmp_path, 1).unlink()
    for source in (tmp_path, part(tmp_path, 3)):
        assert "lacks 1 of the model's 3 parts: m-00001-of-00003.gguf" in refusal(source)


def test_parts_must_be_those_that_their_names_say(tmp_path):
    write_split(tmp_path)
    part(tmp_path, 2).write_bytes(part(tmp_path, 3).read_bytes())
    assert "m-00002-of-00003.gguf is a part of a split model (split.no is 2" in refusal(tmp_path)
    assert "its name says otherwise" in refusal(part(tmp_path, 1).rename(tmp_path / "whole.gguf"))


def test_a_part_of_another_split_is_refused(tmp_path):
    write_split(tmp_path)
    (other := tmp_path / "other").mkdir()
    write_llama(other / "m.gguf", split_max_tensors=5)
    part(other, 3).replace(part(tmp_path, 3))
    assert "states 12 tensors, but its parts have 10" in refusal(tmp_path)
    part(other, 2).replace(part(tmp_path, 2))
    part(other, 1).unlink()
    write_llama(other / "m.gguf", layers=2, split_max_tensors=5)
    content = part(other, 1).read_bytes().replace(b"blk.0.ffn_up.weight", b"blk.1.ffn_up.weight")
    part(tmp_path, 1).write_bytes(content)
    assert "blk.1.ffn_up.weight is in both m-00001" in refusal(tmp_path)


def test_one_of_several_quantizations_must_be_named(tmp_path):
    tensors = write_llama(tmp_path / "m-Q4_K_M.gguf")
    for name in ("mmproj-F16.gguf", "m.MMPROJ.gguf", "._m-Q4_K_M.gguf", "config.json"):
        (tmp_path / name).write_bytes(b"never read")
    assert_loads(tmp_path, tensors)
    write_split(tmp_path)
    assert "(m-00001-of-00003.gguf, m-Q4_K_M.gguf); name one" in refusal(tmp_path)
    assert_loads(tmp_path / "m-Q4_K_M.gguf", tensors)


def test_safetensors_in_the_same_folder_win(tmp_path):
    tensors = write_llama(tmp_path / "m.gguf")
    write_safetensors(tmp_path)
    assert "model.layers.0.mlp" in bf.load_blocks(tmp_path)
    assert_loads(tmp_path / "m.gguf", tensors)


@pytest.mark.parametrize("name", ["sha256-0a1b", "M.GGUF"])
def test_the_suffix_may_be_absent_or_in_capitals(name, tmp_path):
    assert_loads(tmp_path / name, write_llama(tmp_path / name))


@pytest.mark.parametrize("alignment", [8, 4096])
def test_the_stated_alignment_is_followed(alignment, tmp_path):
    tensors = write_llama(tmp_path / "m.gguf", extra={"general.alignment": alignment})
    assert_loads(tmp_path, tensors)


def test_a_file_that_is_replaced_is_still_read_as_it_was(tmp_path):
    tensors = write_llama(path := tmp_path / "m.gguf")
    blocks = bf.load_blocks(path, dtype="float32")
    write_llama(tmp_path / "new", ["Q8_0"] * 3)
    (tmp_path / "new").replace(path)
    assert_computes(blocks["blk.0"], gated(*weights_of(tensors)))


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.type": "adapter"}, "is no model: its general.type is 'adapter'"),
        ({"prism.hadamard.version": 1}, "input rotated first"),
        ({".block_count": 0}, "damaged metadata: the layer count"),
        ({".block_count": "two"}, "damaged metadata"),
        ({".embedding_length": 128}, "has shape (512, 256)"),
        ({"comfy.gguf.orig_shape.blk.0.ffn_up.weight": [3, 5]}, "does not fit the stored shape"),
        ({"comfy.gguf.orig_shape.blk.0.ffn_up.weight": "wide"}, "does not fit the stored shape"),
    ],
)
def test_metadata_that_rules_the_weights_out(metadata, cause, tmp_path):
    write_llama(tmp_path / "m.gguf", extra=metadata)
    assert cause in refusal(tmp_path)


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind, layout, *values):
    return text(name) + struct.pack(f"<I{layout}", kind, *values)


def tensor(name=b"w", shape=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def file(keys=(), tensors=(), counts=None, start=b"GGUF\3\0\0\0"):
    counts = struct.pack("<QQ", *counts or (len(tensors), len(keys)))
    return b"".join([start, counts, *keys, *tensors, bytes(1024)])


DAMAGED = [
    (b"", "it has 0 bytes"),
    (b"GGU", "it has 3 bytes"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    (b"<!DOCTYPE html>", "is not a GGUF file: it starts with b'<!DOCTYP'"),
    (struct.pack("<Q", 9) + b'{"a": {}}', "rename it to end in .safetensors"),
    (file(start=b"tjgg\3\0\0\0"), "from before GGUF"),
    (file(start=b"GGUF\0\0\0\3"), "is big-endian"),
    (file(start=b"GGUF\1\0\0\0"), "is GGUF version 1"),
    (file(start=b"GGUF\4\0\0\0"), "is GGUF version 4"),
    (file(counts=(2**60, 0)), "tensors; the limit is 65,536"),
    (file(counts=(0, 2**60)), "metadata keys; the limit is 65,536"),
    (file([struct.pack("<Q", 2**63)]), "a name of 9,223,372,036,854,775,808 bytes"),
    (file([key(b"\xff", 4, "I", 1)]), "can't decode byte 0xff"),
    (file([key(b"a", 4, "I", 1)] * 2), "'a' is there twice"),
    (file([key(b"a", 13, "I", 1)]), "unknown type 13"),
    (file([key(b"a", 8, "Q", 2**64 - 1)]), "states more than the file holds"),
    (file([key(b"a", 9, "IQ", 6, 2**62)]), "states more than the file holds"),
    (file([key(b"a", 9, "IQ", 8, 2**62)]), "strings; the limit is"),
    (file([key(b"a", 9, "IQQ", 8, 2, 2**64 - 1)]), "states more than the file holds"),
    (file([key(b"a", 9, "IQ", 9, 1)]), "array of arrays"),
    (file([key(b"%d" % n, 9, "IQ1000x", 0, 1000) for n in range(300)]), "arrays have more than"),
    (file([key(b"general.alignment", 4, "I", 0)]), "power of 2, not 0"),
    (file([key(b"general.alignment", 4, "I", 24)]), "power of 2, not 24"),
    (file([key(b"general.alignment", 10, "Q", 2**63)], [tensor()]), "more than the file holds"),
    (file(tensors=[tensor(), tensor(offset=128)]), "'w' is there twice"),
    (file(tensors=[tensor(shape=(1,) * 9)]), "has 9 axes"),
    (file(tensors=[tensor(shape=(2**32, 2**32))]), "cannot have the shape"),
    (file(tensors=[tensor(shape=(0, 4))]), "cannot have the shape"),
    (file(tensors=[tensor(shape=(2**30, 2**30))]), "more than the file holds"),
    (file(tensors=[tensor(shape=(48,), kind=2)]), "a row of Q4_0 is a multiple of 32"),
    (file(tensors=[tensor(offset=8)]), "does not start at a multiple of 32"),
    (file(tensors=[tensor(offset=2**64 - 32)]), "more than the file holds"),
    (file(tensors=[tensor(), tensor(b"v", offset=96)]), "two tensors overlap: w, v"),
]


@pytest.mark.parametrize(("content", "cause"), DAMAGED, ids=[cause for _, cause in DAMAGED])
def test_a_damaged_header_is_refused(content, cause, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(content)
    assert cause in (message := refusal(path)) and message.startswith(str(path))


def test_version_2_is_read(tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(file(tensors=[tensor()], start=b"GGUF\2\0\0\0"))
    assert open_tensors(path).entry("w")[:2] == ((32,), "float32")


def test_a_string_beyond_the_limit_is_not_read():
    content, asked = file([key(b"a", 8, "Q", 2**32)]), []

    def read(offset, count):
        asked.append(count)
        return content[offset : offset + count]

    with pytest.raises(bf.BlockforgeError, match="longer than the limit of 128 MiB"):
        header.parse_gguf_header("m", 2**40, read)
    assert sum(asked) < 2**20


def test_a_file_cut_anywhere_is_refused(tmp_path):
    write_llama(path := tmp_path / "m.gguf", layers=1, extra={"tokens": ["a", "b"]})
    content = path.read_bytes()
    for size in [*range(800), len(content) - 1]:
        with pytest.raises(bf.BlockforgeError, match="is truncated"):
            header.parse_gguf_header("m", size, lambda at, n, cut=content[:size]: cut[at : at + n])


def test_a_file_whose_line_endings_were_converted_is_refused(tmp_path):
    write_llama(path := tmp_path / "m.gguf")
    content = path.read_bytes()
    path.write_bytes(content[:2000] + content[2000:].replace(b"\n", b"\r\n"))
    assert "the file goes on after its last tensor" in refusal(path)


def test_no_changed_byte_of_a_header_gives_a_traceback(tmp_path):
    write_gguf(path := tmp_path / "m.gguf", "llama", metadata_for(), layer_tensors(inner=32))
    content, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for place in range(0, content.index(b"blk.0.attn_norm"), 3):
        changed = bytes([content[place] ^ random.choice([1, 2, 8, 128, 255])])
        path.write_bytes(content[:place] + changed + content[place + 1 :])
        try:
            bf.from_pretrained(path, 0, residual=True)
        except bf.BlockforgeError:
            refused += 1
    assert refused > 100


def test_a_large_vocabulary_is_passed_over_quickly():
    content = file([key(b"tokens", 9, "IQ", 8, 500_000) + text(b"token") * 500_000], [tensor()])
    start = time.process_time()
    found = header.parse_gguf_header("m", len(content), lambda at, n: content[at : at + n])
    assert list(found.tensors) == ["w"] and time.process_time() - start < 2


def test_import_and_validate_need_no_download_and_no_mlx(hub, tmp_path):  # noqa: F811
    write_split(hub.commit(), extra=VOCABULARY)
    (bad := tmp_path / "bad.json").write_text(json.dumps(SPEC | {"activation": "gelu"}))
    (good := tmp_path / "good.json").write_text(json.dumps(SPEC))
    code = (
        "import sys; sys.modules['mlx'] = None; from blockforge.cli import main;"
        "assert main(['import', 'a/b', '--all']) == 0; exit(main(['validate', *sys.argv[1:]]))"
    )
    command = [sys.executable, "-c", code, good, bad, "--checkpoint", "a/b"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "prefix: blk.{layer}" in done.stdout, done.stderr
    assert done.returncode == 1 and "good.json" not in done.stdout
    assert "is gelu, but a/b/m-00001-of-00003.gguf gives silu" in done.stdout
    assert hub.downloads == [] and len(hub.ranges) < 12


@pytest.mark.parametrize("obeys_ranges", [True, False])
def test_only_the_parts_that_hold_the_layer_are_downloaded(hub, obeys_ranges):  # noqa: F811
    hub.obeys_ranges = obeys_ranges
    (folder := hub.commit() / "Q4_K_M").mkdir()
    tensors = write_split(folder, extra=VOCABULARY)
    write_llama(folder.parent / "m-Q8_0.gguf", ["Q8_0"] * 3)
    assert "name one, as in a/b/Q4_K_M/m-00001-of-00003.gguf" in refusal("a/b")
    for source in ("a/b/Q4_K_M", "a/b/Q4_K_M/m-00001-of-00003.gguf"):
        assert_loads(source, tensors)
        assert sorted(hub.downloads) == [f"Q4_K_M/{part(folder, n).name}" for n in (2, 3)]


def test_gguf_is_imported_only_for_a_gguf_file(tmp_path):
    write_safetensors(tmp_path)
    code = "import sys; from blockforge.cli import main; exit(main() or 'gguf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, "import", tmp_path]).returncode == 0


def test_audit_asks_for_a_port(tmp_path):
    write_llama(path := tmp_path / "m.gguf", layers=1)
    result = cli("audit", path)
    assert result.status == 2 and "mlx-lm does not load GGUF" in result.err
