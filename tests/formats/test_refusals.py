"""Quantized checkpoints that are damaged, or in a format that is not read."""

import pytest
import torch
from checkpoint.support import PREFIX, WIDE, refusal
from formats.quantizers import (
    E4M3,
    FP8_CONFIG,
    NVFP4,
    compressed,
    fp8,
    from_makers,
    quantized,
    write_model,
)

import blockforge as bf

SPEC = WIDE | {"inner_dim": 160}
QUANTIZERS = {
    "fp8": (fp8(), FP8_CONFIG),
    "nvfp4": compressed("nvfp4-pack-quantized", 300.0, **NVFP4),
    "packed": compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
    "int8": compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
}


def checkpoint(case):
    if case not in QUANTIZERS:
        return from_makers(case)[:2]
    return quantized(QUANTIZERS[case][0], inner=160)[0], QUANTIZERS[case][1]


NEEDED = [
    ("fp8", "weight_scale_inv"),
    *(("nvfp4", part) for part in ("weight_scale", "weight_global_scale")),
    *(("modelopt-nvfp4", part) for part in ("weight_scale", "weight_scale_2")),
    *((case, p) for case in ("packed", "int8") for p in ("weight_scale", "weight_zero_point")),
    *((case, part) for case in ("awq", "gptq-4") for part in ("scales", "qzeros")),
    ("gptq-4-act-order", "g_idx"),
]


@pytest.mark.parametrize(("case", "part"), NEEDED)
def test_a_missing_part_is_named(tmp_path, case, part):
    tensors, settings = checkpoint(case)
    del tensors[f"{PREFIX}.up_proj.{part}"]
    message = refusal(SPEC, write_model(tmp_path, tensors, settings), PREFIX)
    assert f"{PREFIX}.up_proj.{part} is missing" in message


@pytest.mark.parametrize("change", ["longer", "transposed"])
@pytest.mark.parametrize(("case", "part"), NEEDED)
def test_a_part_of_the_wrong_shape_is_named(tmp_path, case, part, change):
    tensors, settings = checkpoint(case)
    stored = torch.atleast_1d(tensors[name := f"{PREFIX}.up_proj.{part}"])
    is_longer = change == "longer" or stored.ndim < 2
    tensors[name] = torch.cat([stored, stored]) if is_longer else stored.T.contiguous()
    assert f"{name} has shape" in refusal(SPEC, write_model(tmp_path, tensors, settings), PREFIX)


@pytest.mark.parametrize("shape", [(), (8,), (4, 0)])
@pytest.mark.parametrize(
    ("case", "part"), [("fp8", "weight"), ("packed", "weight_packed"), ("awq", "qweight")]
)
def test_codes_that_are_no_matrix_are_named(tmp_path, case, part, shape):
    tensors, settings = checkpoint(case)
    name = f"{PREFIX}.up_proj.{part}"
    tensors[name] = torch.zeros(shape).to(tensors[name].dtype)
    assert f"{name} has shape" in refusal(SPEC, write_model(tmp_path, tensors, settings), PREFIX)


@pytest.mark.parametrize(
    ("case", "part"),
    [
        ("fp8", "weight_scale"),
        ("fp8", "weight_scale_2"),
        ("nvfp4", "weight_scale_2"),
        ("awq", "weight"),
        ("gptq-4", "weight_scale"),
        ("packed", "weight_global_scale"),
        ("modelopt-nvfp4", "svdquant_lora_a"),
    ],
)
def test_a_part_that_is_left_over_is_named(tmp_path, case, part):
    tensors, settings = checkpoint(case)
    tensors[f"{PREFIX}.up_proj.{part}"] = torch.ones(1)
    message = refusal(SPEC, write_model(tmp_path, tensors, settings), PREFIX)
    assert f"{PREFIX}.up_proj.{part}" in message


def test_a_scale_beside_a_float_weight_is_named(tmp_path):
    tensors, settings = checkpoint("fp8")
    tensors[f"{PREFIX}.up_proj.weight"] = tensors[f"{PREFIX}.up_proj.weight"].bfloat16()
    message = refusal(SPEC, write_model(tmp_path, tensors, settings), PREFIX)
    assert "up_proj.weight_scale_inv is left over" in message


@pytest.mark.parametrize(
    ("case", "part", "value"),
    [
        ("fp8", "weight", "nan"),
        ("fp8", "weight_scale_inv", "inf"),
        ("nvfp4", "weight_scale", "nan"),
        ("nvfp4", "weight_global_scale", "inf"),
        ("modelopt-nvfp4", "weight_scale_2", "0"),
        ("awq", "scales", "nan"),
        ("gptq-4", "g_idx", "9"),
    ],
)
def test_a_value_that_makes_no_weight_is_refused(tmp_path, case, part, value):
    tensors, settings = checkpoint(case)
    stored = tensors[name := f"{PREFIX}.up_proj.{part}"]
    changed = stored.float()
    changed.view(-1)[0] = float(value)
    tensors[name] = changed.to(stored.dtype)
    assert name in refusal(SPEC, write_model(tmp_path, tensors, settings), PREFIX)


BYTES = torch.zeros(4, 4, dtype=torch.uint8)
ONLINE = {"config_groups": {"R4": {"apply": [{"location": "input", "targets": ["down_proj"]}]}}}


@pytest.mark.parametrize(
    ("settings", "parts", "name"),
    [
        ({"quant_method": "bitsandbytes"}, ["weight"], "bitsandbytes"),
        ({"load_in_8bit": True}, ["weight"], "bitsandbytes"),
        (None, ["weight", "weight.absmax"], "bitsandbytes"),
        (None, ["weight", "SCB"], "bitsandbytes"),
        (None, ["codes", "codebooks", "scales"], "AQLM"),
        (None, ["q_weight", "q_invperm", "q_groups"], "EXL2"),
        ({"quant_method": "exl2"}, ["q_weight", "q_invperm"], "EXL2"),
        ({"quant_method": "new"}, ["bits"], "'new'"),
        ({"quant_method": "auto-round"}, ["qweight", "qzeros", "scales"], "auto-round"),
        ({"quant_method": "awq", "version": "gemv"}, ["qweight", "qzeros", "scales"], "gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, ["B", "s"], "marlin"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, ["weight"], "marlin-24"),
        ({"quant_method": "compressed-tensors", "transform_config": ONLINE}, ["weight"], "R4"),
        ({"quant_algo": "INT4_AWQ"}, ["weight", "weight_scale"], "INT4_AWQ"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, settings, parts, name):
    layers = [f"{PREFIX}.{layer}_proj" for layer in ("gate", "up", "down")]
    write_model(
        tmp_path, {f"{n}.{part}": BYTES.clone() for n in layers for part in parts}, settings
    )
    message = refusal(WIDE, tmp_path, PREFIX)
    assert name in message and "key_map" not in message
    with pytest.raises(bf.BlockforgeError, match=f"(?i){name}"):
        bf.from_pretrained(tmp_path)


def test_amds_fp8_is_not_taken_for_the_usual_one(tmp_path):
    tensors, settings = checkpoint("fp8")
    tensors = {
        n: t.view(torch.float8_e4m3fnuz) if t.dtype == E4M3 else t for n, t in tensors.items()
    }
    assert "F8_E4M3FNUZ" in refusal(SPEC, write_model(tmp_path, tensors, settings), PREFIX)


def test_the_float_layers_of_such_a_file_still_load(tmp_path):
    tensors, _ = quantized(lambda weight: ({"weight": weight}, weight))
    tensors |= {"a.weight": BYTES, "a.weight.absmax": torch.ones(1)}
    write_model(tmp_path, tensors, {"quant_method": "bitsandbytes"})
    weight = bf.load_weights(bf.build(WIDE), tmp_path, PREFIX).up_proj.weight
    assert weight.tolist() == tensors[f"{PREFIX}.up_proj.weight"].tolist()


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitnet"}, "bitnet"),
        ({"quant_method": "compressed-tensors", "transform_config": ONLINE}, "R4"),
    ],
)
def test_floats_are_refused_where_the_method_changes_each_call(tmp_path, settings, name):
    tensors, _ = quantized(lambda weight: ({"weight": weight}, weight))
    assert name in refusal(WIDE, write_model(tmp_path, tensors, settings), PREFIX)


@pytest.mark.parametrize("name", ["input_scale", "output_scale"])
def test_a_scale_of_the_ffn_itself_is_not_taken_for_a_quantizers(tmp_path, name):
    tensors, settings = checkpoint("fp8")
    tensors[f"{PREFIX}.{name}"] = torch.ones(64)
    assert f"{PREFIX}.{name}" in refusal(SPEC, write_model(tmp_path, tensors, settings), PREFIX)
