"""FP8, NVFP4 and the MX formats, beside their makers' decoders."""

import json

import mlx.core as mx
import pytest
import torch
from checkpoint.support import PREFIX, WIDE, refusal, relative_error
from formats.quantizers import (
    E4M3,
    E5M2,
    FP8_CONFIG,
    NVFP4,
    compressed,
    error_beside,
    fp8,
    from_makers,
    quantized,
    write_model,
)
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import blockforge as bf

ONE = torch.tensor(0.3)
PER_TENSOR, PER_ROW = (None, None), (1, None)
MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}


def scalar(*_):
    return ()


def float8(**weights):
    return compressed("float-quantized", num_bits=8, type="float", **weights)


SCALED = {
    "blocks": (fp8(), FP8_CONFIG),
    "oblong blocks": (fp8((16, 64)), FP8_CONFIG | {"weight_block_size": [16, 64]}),
    "e5m2": (fp8(dtype=E5M2), FP8_CONFIG),
    "mistral": (
        fp8(PER_TENSOR, shape=scalar, activation_scale=ONE),
        {"quant_method": "fp8", "weight_block_size": None},
    ),
    "mistral's own": (fp8(PER_TENSOR, name="qscale_weight", shape=scalar, qscale_act=ONE), None),
    "fbgemm": (fp8(PER_ROW, name="weight_scale"), {"quant_method": "fbgemm_fp8"}),
    "modelopt": (
        fp8(PER_TENSOR, E4M3, "weight_scale", scalar, input_scale=ONE),
        {"quant_algo": "FP8"},
    ),
    "modelopt's rows": (fp8(PER_ROW, E4M3, "weight_scale", lambda r, _: (r,)), None),
    "modelopt's blocks": (fp8((32, 32), E4M3, "weight_scale", lambda r, c: (r, 1, c, 1)), None),
    "comfyui": (fp8(PER_TENSOR, E5M2, "scale_weight", scalar, scale_input=ONE), None),
    "compressed tensor": float8(strategy="tensor"),
    "compressed rows": float8(strategy="channel"),
    "compressed blocks": float8(strategy="block", block_structure=[32, 32]),
}


@pytest.mark.parametrize("sizes", [(64, 128), (80, 144)], ids=["whole blocks", "cut off"])
@pytest.mark.parametrize("case", SCALED)
def test_fp8(tmp_path, case, sizes):
    quantize, settings = SCALED[case]
    tensors, floats = quantized(quantize, *sizes)
    block = bf.from_pretrained(write_model(tmp_path, tensors, settings, *sizes), dtype="float32")
    assert block.spec.quantization is None
    for name, expected in floats.items():
        assert relative_error(block[name].weight, expected) == 0


def test_a_large_weight_is_decoded_in_pieces_with_the_same_result(tmp_path, monkeypatch):
    monkeypatch.setattr("blockforge.formats.pieces.PIECE", 64 * 7)
    tensors, floats = quantized(fp8())
    block = bf.from_pretrained(write_model(tmp_path, tensors, FP8_CONFIG), dtype="float32")
    assert all(relative_error(block[name].weight, w) == 0 for name, w in floats.items())


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({}, torch.bfloat16),
        ({"torch_dtype": "float16"}, torch.float16),
        ({"dtype": "float32"}, None),
    ],
)
def test_fp8_is_rounded_once_to_the_configs_dtype(tmp_path, config, dtype):
    tensors, floats = quantized(fp8())
    weight = bf.from_pretrained(write_model(tmp_path, tensors, FP8_CONFIG, **config)).up_proj.weight
    assert str(weight.dtype).endswith(str(dtype or torch.float32)[5:])
    assert relative_error(weight, floats["up_proj"].to(dtype).float()) == 0


def test_fp8_is_quantized_as_the_spec_says(tmp_path):
    tensors, floats = quantized(fp8())
    block = bf.build(WIDE, dtype="float32", quantization={"bits": 8})
    bf.load_weights(block, write_model(tmp_path, tensors, FP8_CONFIG), PREFIX)
    assert mx.array_equal(block.up_proj.weight, mx.quantize(mx.array(floats["up_proj"]), bits=8)[0])


def deepseek_v4(is_fp4):
    def quantize(weight):
        rows, columns = weight.shape
        codes = (weight * 500).to(E4M3)
        grid = (rows, columns // 32) if is_fp4 else (rows // 32, columns // 32)
        if is_fp4:
            codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
        scale = torch.randint(117, 123, grid, dtype=torch.uint8).view(torch.float8_e8m0fnu)
        floats = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
        return {"weight": codes, "scale": scale}, floats

    return quantize


def mxfp8_by_name(weight):
    codes, scale = (weight * 500).to(E4M3), torch.randint(115, 120, weight[:, ::32].shape).byte()
    floats = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
    return {"weight": codes, "weight_scale_inv": scale}, floats


@pytest.mark.parametrize(
    ("quantize", "settings", "mode"),
    [
        (*compressed("nvfp4-pack-quantized", 300.0, **NVFP4), None),
        (*compressed("nvfp4-pack-quantized", 1.0, **NVFP4), "nvfp4"),
        (*compressed("mxfp4-pack-quantized", num_bits=4, **MX), "mxfp4"),
        (*compressed("mxfp8-quantized", num_bits=8, **MX), "mxfp8"),
        (mxfp8_by_name, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "mxfp8"),
        (deepseek_v4(is_fp4=True), FP8_CONFIG, "mxfp4"),
        (deepseek_v4(is_fp4=False), FP8_CONFIG, None),
    ],
)
def test_codes_stay_packed_where_that_is_exact(tmp_path, quantize, settings, mode):
    tensors, floats = quantized(quantize)
    block = bf.from_pretrained(write_model(tmp_path, tensors, settings), dtype="float32")
    assert (block.spec.quantization and block.spec.quantization.mode) == mode
    assert error_beside(block, floats) < 1e-5
    # In a dict from `mx.load`, FP8 is bytes, and there is no config.
    block, arrays = bf.build(WIDE, dtype="float32"), mx.load(str(tmp_path / "model.safetensors"))
    block.load_weights(list(bf.sanitize(block, arrays, {"": PREFIX}).items()))
    assert error_beside(block, floats) < 1e-5


@pytest.mark.parametrize("has_own_file", [False, True])
def test_modelopt_multiplies_by_its_global_scale(tmp_path, has_own_file):
    tensors, settings, x, expected = from_makers("modelopt-nvfp4")
    write_model(tmp_path, tensors, None if has_own_file else settings, inner=160)
    if has_own_file:
        (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert relative_error(bf.from_pretrained(tmp_path, dtype="float32")(x), expected) < 1e-5


def test_modelopts_factors_for_the_input_are_applied(tmp_path):
    tensors, settings, x, expected = from_makers("modelopt-nvfp4")
    factors = torch.rand(64) + 0.5
    tensors |= {f"{PREFIX}.{n}_proj.pre_quant_scale": factors.clone() for n in ("gate", "up")}
    block = bf.from_pretrained(write_model(tmp_path, tensors, settings, inner=160), dtype="float32")
    assert relative_error(block(x / mx.array(factors)), expected) < 1e-5


def cast(weight):
    return {"weight": weight.to(E4M3)}, weight.to(E4M3).float()


def test_fp8_that_was_only_cast_needs_no_scale(tmp_path):
    tensors, floats = quantized(cast)
    tensors["model.layers.0.post_attention_layernorm.weight"] = torch.full((64,), 1.5).to(E4M3)
    block = bf.from_pretrained(write_model(tmp_path, tensors), residual=True, dtype="float32")
    assert error_beside(block.ffn, floats) < 1e-5 and (block.norm.weight == 1.5).all()


def comfy_list(**layers):
    listed = {f"layers.0.mlp.{name}": settings for name, settings in layers.items()}
    return {"_quantization_metadata": json.dumps({"layers": listed})}


def test_comfyuis_list_shows_which_layers_have_no_scale(tmp_path):
    tensors, floats = quantized(cast)
    tensors[f"{PREFIX}.up_proj.weight_scale"], floats["up_proj"] = ONE, floats["up_proj"] * ONE
    write_model(tmp_path, tensors, metadata=comfy_list(up_proj={"format": "float8_e4m3fn"}))
    assert error_beside(bf.from_pretrained(tmp_path, dtype="float32"), floats) < 1e-5
    write_model(tmp_path, tensors, metadata=comfy_list(gate_proj="float8_e4m3fn"))
    assert "gate_proj.weight_scale is missing" in refusal(WIDE, tmp_path, PREFIX)


@pytest.mark.parametrize(
    ("settings", "others"),
    [
        (FP8_CONFIG, {}),
        (None, {"scaled_fp8": torch.zeros(2).to(E4M3)}),
        (None, {"a.weight": torch.ones(2, 2).to(E4M3), "a.weight_scale": ONE}),
    ],
)
def test_fp8_with_no_scale_is_refused_where_one_is_meant(tmp_path, settings, others):
    write_model(tmp_path, quantized(cast)[0] | others, settings)
    assert "gate_proj.weight cannot be decoded" in refusal(WIDE, tmp_path, PREFIX)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_fp8_whose_scales_were_all_dropped_is_refused(tmp_path, dtype):
    tensors = {n: t for n, t in quantized(fp8(dtype=dtype))[0].items() if n.endswith("weight")}
    assert "as large as scaled ones" in refusal(WIDE, write_model(tmp_path, tensors), PREFIX)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_comfyuis_nvfp4_is_not_taken_for_modelopts(tmp_path, as_tensor):
    tensors, marked = from_makers("modelopt-nvfp4")[0], {"format": "nvfp4"}
    if as_tensor:
        text = torch.tensor(list(json.dumps(marked).encode()), dtype=torch.uint8)
        tensors[f"{PREFIX}.gate_proj.comfy_quant"] = text
    write_model(tmp_path, tensors, metadata=None if as_tensor else comfy_list(gate_proj=marked))
    assert "ComfyUI's format 'nvfp4'" in refusal(WIDE | {"inner_dim": 160}, tmp_path, PREFIX)


def test_blocks_that_only_a_config_can_tell_apart_are_refused(tmp_path):
    tensors, _ = quantized(fp8((128, 128)), 192, 192)
    spec = WIDE | {"dim": 192, "inner_dim": 192}
    assert "blocks of 128 and of 96" in refusal(spec, write_model(tmp_path, tensors), PREFIX)
