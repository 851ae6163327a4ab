"""An adapter on weights that another library quantized, against its decoder's floats."""

import mlx.core as mx
import pytest
import torch
from checkpoint.support import PREFIX, write, write_json
from formats.quantizers import FP8_CONFIG, compressed, error_beside, fp8, quantized, write_model

import blockforge as bf

INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}


def add_lora(folder, floats, prefix=PREFIX):
    """Writes an adapter for up_proj, and adds it to `floats`. Returns its tensors."""
    a, b = torch.randn(2, 64) / 8, torch.randn(128, 2) / 8
    floats["up_proj"] = floats["up_proj"] + 1.5 * b @ a
    factors = {f"{prefix}.up_proj.lora_A.weight": a, f"{prefix}.up_proj.lora_B.weight": b}
    folder.mkdir()
    write(folder / "adapter_model.safetensors", factors)
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 3})
    return factors


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("packed", [[], ["gate_proj", "down_proj"]], ids=["fp8", "int4"])
def test_the_adapted_layer_alone_becomes_floats(tmp_path, packed, is_wrapped):
    quantize, settings = compressed("pack-quantized", **INT4) if packed else (fp8(), FP8_CONFIG)
    tensors, floats = quantized(quantize)
    factors = add_lora(adapter := tmp_path / "adapter", floats)
    if is_wrapped:
        tensors = {n.replace("up_proj", "up_proj.base_layer"): tensors[n] for n in tensors}
        tensors |= factors
    write_model(tmp_path, tensors, settings)
    block = bf.from_pretrained(tmp_path, adapter=adapter, dtype="float32")
    assert error_beside(block, floats) < 1e-5
    assert list(block.spec.packings()) == packed


def test_one_adapted_expert_makes_floats_of_its_stack(tmp_path):
    spec = {"type": "moe", "dim": 64, "num_experts": 2, "top_k": 1, "score": "softmax"}
    spec |= {
        "renormalize": False,
        "expert": {"type": "gated", "activation": "silu", "inner_dim": 128},
    }
    block = bf.build(spec | {"quantization": {"group_size": 32}})
    bf.save(block, file := tmp_path / "w.safetensors", layout="qwen-moe", prefix=PREFIX)
    stored = block.experts.up_proj
    expected = mx.dequantize(stored.weight, stored.scales, stored.biases, 32)
    floats = {"up_proj": torch.tensor(expected[1].tolist())}
    add_lora(tmp_path / "adapter", floats, f"{PREFIX}.experts.1")
    expected[1] = mx.array(floats["up_proj"])
    bf.load_weights(merged := bf.build(spec), file, PREFIX, adapter=tmp_path / "adapter")
    assert mx.allclose(merged.experts.up_proj.weight, expected, atol=1e-6)
    assert mx.array_equal(merged.experts.down_proj.weight, block.experts.down_proj.weight)
