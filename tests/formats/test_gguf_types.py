"""Each GGML type against `gguf.dequantize`, as floats and in MLX's packing."""

import gguf
import mlx.core as mx
import numpy as np
import pytest
from formats.gguf_files import (
    DIM,
    Stored,
    X,
    assert_computes,
    floats,
    gated,
    layer_tensors,
    metadata_for,
    mixture,
    random_tensor,
    weights_of,
    write_gguf,
    write_llama,
)

import blockforge as bf
from blockforge.formats.opening import open_tensors

PACKED = {
    **dict.fromkeys(["Q4_0", "Q4_1", "Q4_K"], (32, 4, "affine")),
    **dict.fromkeys(["Q5_0", "Q5_1", "Q5_K"], (32, 5, "affine")),
    **dict.fromkeys(["TQ1_0", "TQ2_0"], (128, 2, "affine")),
    "Q8_0": (32, 8, "affine"),
    "Q1_0": (128, 1, "affine"),
    "MXFP4": (32, 4, "mxfp4"),
    "NVFP4": (16, 4, "nvfp4"),
}
AS_FLOATS = ["F32", "F16", "BF16", "Q2_K", "Q3_K", "Q6_K"]
AS_FLOATS += [kind.name for kind in gguf.GGMLQuantizationType if kind.name.startswith("IQ")]
EXPERTS = metadata_for(inner=DIM, expert_count=4, expert_used_count=2)


@pytest.fixture(autouse=True)
def in_many_chunks(monkeypatch):
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")
    monkeypatch.setattr("blockforge.formats.pieces.PIECE", 100 * DIM)  # divides no tensor or expert


@pytest.mark.parametrize("kind", [*PACKED, *AS_FLOATS])
def test_a_block_has_the_values_that_gguf_decodes(kind, tmp_path):
    tensors = write_llama(path := tmp_path / "m.gguf", [kind] * 3, layers=1)
    block = bf.from_pretrained(path, dtype="float32")
    assert block.spec.packings().get("down_proj") == PACKED.get(kind)
    assert_computes(block, gated(*weights_of(tensors)))

    expected, layer = tensors["blk.0.ffn_down.weight"].floats, block.down_proj
    as_floats = open_tensors(path).tensor("blk.0.ffn_down.weight", "float32")
    assert np.array_equal(as_floats, expected)
    if kind in PACKED:
        arrays = layer.weight, layer.scales, layer.get("biases")
        held = mx.dequantize(*arrays, *PACKED[kind], dtype=mx.float32)
        assert np.abs(np.array(held) - expected).max() <= 1e-6 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("Q4_K", mx.float16), ("Q6_K", mx.float16), ("BF16", mx.bfloat16), ("F32", mx.float32)],
)
def test_the_default_float_type(kind, dtype, tmp_path):
    tensors = write_llama(path := tmp_path / "m.gguf", [kind] * 3, layers=1)
    block = bf.from_pretrained(path, residual=True)
    assert block.ffn.up_proj.get("scales", block.ffn.up_proj.weight).dtype == dtype
    assert block.norm.weight.dtype == mx.float32
    assert_computes(block.ffn, gated(*weights_of(tensors)), 2e-3)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K"])
def test_the_smallest_scales_keep_their_precision_in_float16(kind, tmp_path):
    tensors = layer_tensors(kinds=["F32", "F32", kind])
    blocks = tensors["blk.0.ffn_down.weight"].data.reshape(2 * DIM, -1)
    fields = blocks[:, :4] if kind == "Q4_K" else blocks[:, 208:]
    fields.view("f2")[:] = 2.0**-24
    block = bf.from_pretrained(write_gguf(tmp_path / "m.gguf", "llama", metadata_for(), tensors))
    assert_computes(block, gated(*weights_of(tensors)), 1e-3)


@pytest.mark.parametrize("kind", ["Q8_0", "IQ4_NL"])
def test_values_beyond_float16_are_refused_unless_another_type_is_asked_for(kind, tmp_path):
    tensors = layer_tensors(kinds=["F32", "F32", kind])
    tensors["blk.0.ffn_down.weight"].data[0, :2].view("f2")[:] = 60000
    path = write_gguf(tmp_path / "m.gguf", "llama", metadata_for(), tensors)
    with pytest.raises(bf.BlockforgeError, match="too large for float16; use bfloat16 or float32"):
        bf.from_pretrained(path)
    assert_computes(bf.from_pretrained(path, dtype="float32"), gated(*weights_of(tensors)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["Q4_0", "IQ4_NL"])
@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_a_scale_that_is_not_finite_is_named(kind, scale, tmp_path):
    tensors = layer_tensors(kinds=["F32", kind, "F32"])
    tensors["blk.0.ffn_up.weight"].data[7, :2].view("f2")[:] = scale
    with pytest.raises(bf.BlockforgeError, match=r"NaN or inf in blk\.0\.ffn_up\.weight"):
        bf.from_pretrained(write_gguf(tmp_path / "m.gguf", "llama", metadata_for(), tensors))


def test_each_projection_keeps_its_own_type(tmp_path):
    tensors = write_llama(path := tmp_path / "m.gguf", ["Q4_K", "Q8_0", "Q6_K"], layers=1)
    block = bf.from_pretrained(path, dtype="float32")
    assert {path: one.bits for path, one in block.spec.packings().items()} == {
        "gate_proj": 4,
        "up_proj": 8,
    }
    assert_computes(block, gated(*weights_of(tensors)))


@pytest.mark.parametrize("form", ["stacked", "fused", "separate"])
@pytest.mark.parametrize("kinds", [("Q4_K", "Q4_K", "Q6_K"), ("MXFP4", "MXFP4", "Q5_0")])
def test_experts(form, kinds, tmp_path):
    tensors = layer_tensors(kinds=kinds, inner=DIM, experts=(4,))
    router = tensors["blk.0.ffn_gate_inp.weight"].floats
    expected = mixture(router, *weights_of(tensors, ending="_exps"))
    if form == "fused":
        gate, up = (tensors.pop(f"blk.0.ffn_{role}_exps.weight") for role in ("gate", "up"))
        both = np.concatenate([gate.data, up.data], axis=1)
        tensors["blk.0.ffn_gate_up_exps.weight"] = Stored(both, gate.type)
    for role in ("gate", "up", "down") if form == "separate" else ():
        data, kind = tensors.pop(f"blk.0.ffn_{role}_exps.weight")
        tensors |= {f"blk.0.ffn_{role}.{e}.weight": Stored(data[e], kind) for e in range(4)}
    path = write_gguf(tmp_path / "m.gguf", "llama", EXPERTS, tensors)
    block = bf.from_pretrained(path, dtype="float32")
    assert block.spec.packings()["experts.up_proj"].bits == 4
    assert_computes(block, expected)
    assert bf.from_pretrained(path).router.weight.dtype == mx.float32


@pytest.mark.parametrize("kind", ["NVFP4", "TQ2_0", "Q4_K", "Q6_K", "F16", "BF16"])
def test_a_scale_tensor_multiplies_its_weight(kind, tmp_path):
    tensors = layer_tensors(kinds=[kind] * 3)
    gate, up, down = weights_of(tensors)
    tensors |= {"blk.0.ffn_gate.scale": floats([0.3]), "blk.0.ffn_down.scale": floats([1e-9])}
    tensors["blk.0.ffn_up.input_scale"] = floats([7])
    path = write_gguf(tmp_path / "m.gguf", "llama", metadata_for(), tensors)
    expected = gated(0.3 * gate, up, 1e-9 * down)
    assert_computes(bf.from_pretrained(path, dtype="float32"), expected)
    assert_computes(bf.from_pretrained(path), expected, 2e-2)  # float16 would give zeros


@pytest.mark.parametrize("kind", ["NVFP4", "Q4_0"])
def test_each_expert_has_its_own_scale(kind, tmp_path):
    tensors = layer_tensors(kinds=[kind] * 3, inner=DIM, experts=(4,))
    gate, up, down = weights_of(tensors, ending="_exps")
    tensors["blk.0.ffn_up_exps.scale"] = factors = floats([0.5, 1, 2, 3])
    path = write_gguf(tmp_path / "m.gguf", "llama", EXPERTS, tensors)
    router = tensors["blk.0.ffn_gate_inp.weight"].floats
    expected = mixture(router, gate, up * factors.data[:, None, None], down)
    assert_computes(bf.from_pretrained(path, dtype="float32"), expected)


@pytest.mark.parametrize(
    ("name", "length"), [("ffn_up.scale", DIM), ("ffn_up_exps.scale", 1), ("ffn.act.scales", 512)]
)
def test_any_other_scale_is_refused_by_name(name, length, tmp_path):
    tensors = layer_tensors() | {f"blk.0.{name}": floats(np.ones(length))}
    with pytest.raises(bf.BlockforgeError, match=f"no place for blk.0.{name}"):
        bf.from_pretrained(write_gguf(tmp_path / "m.gguf", "llama", metadata_for(), tensors))


def test_a_type_that_gguf_lacks_is_refused_only_where_it_is_needed(tmp_path):
    tensors = write_llama(path := tmp_path / "m.gguf")
    content = bytearray(path.read_bytes())
    content[content.index(b"blk.1.ffn_up.weight") + 19 + 4 + 16] = 142
    path.write_bytes(content)
    assert_computes(bf.from_pretrained(path, 0, dtype="float32"), gated(*weights_of(tensors)))
    with pytest.raises(bf.BlockforgeError, match=r"blk\.1\.ffn_up\.weight has the GGML type 142"):
        bf.from_pretrained(path, 1)


def test_integers_are_no_weights(tmp_path):
    codes = Stored(np.ones((512, DIM), np.int8), gguf.GGMLQuantizationType.I8)
    tensors = layer_tensors() | {"blk.0.ffn_up.weight": codes}
    with pytest.raises(bf.BlockforgeError, match=r"ffn_up\.weight is int8, not floats"):
        bf.from_pretrained(write_gguf(tmp_path / "m.gguf", "llama", metadata_for(), tensors))


@pytest.mark.parametrize(("kind", "dim", "is_packed"), [("Q4_K", 96, True), ("Q8_0", 80, False)])
def test_comfyui_stores_short_rows_reshaped(kind, dim, is_packed, tmp_path):
    stored = {name: random_tensor((dim, DIM), kind, len(name)) for name in ("0.proj", "2")}
    shapes = {"0.proj": [DIM, dim], "2": [dim, DIM]}
    path = write_gguf(
        tmp_path / "m.gguf",
        "flux",
        {f"comfy.gguf.orig_shape.ff.net.{name}.weight": shape for name, shape in shapes.items()},
        {f"ff.net.{name}.weight": one for name, one in stored.items()},
    )
    spec = {"type": "plain", "dim": dim, "inner_dim": DIM, "activation": "relu", "bias": False}
    block = bf.load_weights(bf.build(spec | {"dtype": "float32"}), path, "ff")
    assert ("proj_in" in block.spec.packings()) == is_packed
    first, last = (stored[name].floats.reshape(shape) for name, shape in shapes.items())
    expected = np.maximum(X[:, :dim] @ first.T, 0) @ last.T
    error = np.abs(np.array(block(mx.array(X[:, :dim]))) - expected).max()
    assert error <= 1e-5 * np.abs(expected).max()
