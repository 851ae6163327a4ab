"""Quantized experts and fused tensors, and each way into a quantized checkpoint."""

import json
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest
import torch
import transformers
from checkpoint.support import PREFIX, WIDE, bits, relative_error, under, write, write_json
from formats.quantizers import (
    FP8_CONFIG,
    NVFP4,
    compressed,
    error_beside,
    fp8,
    from_makers,
    quantized,
    shapes,
    write_model,
)
from mlx_lm.models import llama
from mlx_lm.models.switch_layers import SwitchGLU
from safetensors.torch import load_file, save_file

import blockforge as bf
from blockforge.backend import parameters_of
from blockforge.cli import main

FORMATS = {
    "fp8": (fp8(), FP8_CONFIG),
    "nvfp4": compressed("nvfp4-pack-quantized", 300.0, **NVFP4),
    "int4": compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}


def quantize_model(folder, model_type, case, **fields):
    """Writes a model with all its projections quantized. Returns it with their decoded floats."""
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **fields)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "floats")
    (quantize, settings), stored = FORMATS[case], {}
    floats = load_file(folder / "floats/model.safetensors")
    for name, weight in floats.items():
        parts = {"weight": weight.clone()}
        if name.endswith("_proj.weight"):
            parts, floats[name] = quantize(torch.randn(weight.shape) / 8)
        stored |= {name.removesuffix("weight") + n: t.contiguous() for n, t in parts.items()}
    save_file(stored, folder / "model.safetensors")
    write_json(folder / "config.json", config.to_dict() | {"quantization_config": settings})
    save_file(floats, folder / "floats/model.safetensors")
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "floats")


@torch.no_grad()
def error_beside_model(block, model):
    x = torch.randn(1, 9, 64)
    return relative_error(block(mx.array(x)), model.model.layers[0].mlp(x))


@pytest.mark.parametrize("case", FORMATS)
@pytest.mark.parametrize(("family", "fields"), [("qwen3_moe", EXPERTS), ("phi3", {})])
def test_experts_and_fused_tensors(tmp_path, family, fields, case):
    model = quantize_model(tmp_path, family, case, **fields)
    block = bf.load_blocks(tmp_path, dtype="float32")[PREFIX]
    assert error_beside_model(block, model) < 1e-5
    assert len(block.spec.packings()) == 3 * (case == "int4")


def test_one_expert_that_needs_floats_makes_that_projection_float(tmp_path):
    model = quantize_model(tmp_path, "qwen3_moe", "int4", **EXPERTS)
    tensors = {n: t.clone() for n, t in load_file(tmp_path / "model.safetensors").items()}
    layer, floats = f"{PREFIX}.experts.2.up_proj", load_file(tmp_path / "floats/model.safetensors")
    tensors = {n: t for n, t in tensors.items() if not n.startswith(layer)}
    save_file(tensors | {f"{layer}.weight": floats[f"{layer}.weight"]}, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    block = bf.from_pretrained(tmp_path, dtype="float32")
    assert list(block.spec.packings()) == ["experts.gate_proj", "experts.down_proj"]
    assert error_beside_model(block, model) < 1e-5


def modelopt_with_inputs_first(weight):
    """ModelOpt transposes such experts, quantizes them, and transposes codes and scales back."""
    divisor = 300 + 100 * torch.rand(1).item()
    parts, floats = compressed("nvfp4-pack-quantized", divisor, **NVFP4)[0](weight.T.contiguous())
    stored = {"weight": parts["weight_packed"].T, "weight_scale": parts["weight_scale"].T}
    return stored | {"weight_scale_2": torch.tensor(1 / divisor)}, floats.T


MIXTURE = {"type": "moe", "num_experts": 3, "top_k": 2, "score": "softmax", "renormalize": True}
INPUTS_FIRST, OUTPUTS_FIRST = "qwen-vl-moe", "qwen-moe-stacked"
PER_COLUMN, FBGEMM = (None, 1), {"quant_method": "fbgemm_fp8"}


@pytest.mark.parametrize(
    ("quantize", "layout", "inner", "settings"),
    [
        (fp8(name="scale_inv"), OUTPUTS_FIRST, 80, None),
        (fp8(name="scale_inv"), INPUTS_FIRST, 80, None),
        (fp8(PER_COLUMN, name="scale"), INPUTS_FIRST, 80, None),
        # transformers gives down_proj's scales for its columns the shape of scales for rows.
        (fp8(PER_COLUMN, name="scale", shape=lambda _, n: (n, 1)), INPUTS_FIRST, 64, FBGEMM),
        (fp8(PER_COLUMN, name="weight_scale", shape=lambda _, n: (n,)), INPUTS_FIRST, 80, None),
        (fp8((None, None), name="weight_scale", shape=lambda *_: ()), OUTPUTS_FIRST, 80, None),
        (modelopt_with_inputs_first, INPUTS_FIRST, 64, None),
    ],
)
def test_stacked_experts(tmp_path, quantize, layout, inner, settings):
    spec = MIXTURE | {"expert": WIDE | {"inner_dim": inner}, "dtype": "float32"}
    bf.save(bf.build(spec), tmp_path / "saved", layout=layout)
    floats = load_file(tmp_path / "saved")
    stored = {"gate.weight": floats["gate.weight"].clone()}
    for name in ("experts.gate_up_proj", "experts.down_proj"):
        experts, decoded = zip(*map(quantize, floats[name]), strict=True)
        floats[name] = torch.stack(decoded)
        for part in experts[0]:
            stack = torch.stack([expert[part] for expert in experts])
            stored[name if part == "weight" else f"{name}_{part}"] = stack
    save_file(floats, tmp_path / "floats")
    ours, expected = (
        parameters_of(bf.load_weights(bf.build(spec), source, layout=layout))
        for source in (write_model(tmp_path, stored, settings), tmp_path / "floats")
    )
    tolerance = 1e-6 if quantize is modelopt_with_inputs_first else 0  # its reference divides
    assert all(relative_error(ours[key], one) <= tolerance for key, one in expected.items())


def test_mlx_lms_nvfp4_experts_with_a_global_scale(tmp_path):
    experts = SwitchGLU(64, 96, 3)
    for name in shapes(1, 1):
        experts[name].weight *= mx.array([1, 5, 30])[:, None, None]
        experts[name] = experts[name].to_quantized(16, 4, "nvfp4", global_scale=True)
    tensors = {f"switch_mlp.{key}": array for key, array in parameters_of(experts).items()}
    write_model(tmp_path, {}, quantization={"mode": "nvfp4", "bits": 4, "group_size": 16})
    write(tmp_path / "model.safetensors", tensors | {"gate.weight": mx.ones((3, 64))})
    block = bf.build(MIXTURE, expert=WIDE | {"inner_dim": 96}, dtype="float32")
    bf.load_weights(block, tmp_path)
    for name in shapes(1, 1):
        layer = experts[name]  # only a GPU can call it
        expected = [
            mx.dequantize(codes, scales, mode="nvfp4", global_scale=largest, dtype=mx.float32)
            for codes, scales, largest in zip(
                layer.weight, layer.scales, layer.global_scale, strict=True
            )
        ]
        assert relative_error(block.experts[name].weight, mx.stack(expected)) < 1e-5


def port_of(model):
    port = llama.Model(llama.ModelArgs.from_dict(model.config.to_dict()))
    port.layers[0].mlp = bf.build(WIDE, inner_dim=96, dtype="float32")
    return port


@pytest.mark.parametrize("case", FORMATS)
def test_sanitize_loads_a_whole_port_and_audit_passes_it(tmp_path, case):
    model = quantize_model(tmp_path, "llama", case, dtype="float32")
    port = port_of(model)
    if case == "int4":  # a layer that the port has quantized alike keeps its codes
        nn.quantize(port, 32, 4, class_predicate=lambda path, _: path.endswith("q_proj"))
    weights = bf.sanitize(port, tmp_path)
    port.load_weights(list(weights.items()))
    expected = model(torch.tensor([[1, 2, 3]])).logits.detach()
    assert relative_error(port(mx.array([[1, 2, 3]])), expected) < 1e-5
    assert bits(bf.sanitize(port, weights)) == bits(weights)
    assert bf.audit(port, tmp_path)


def test_sanitize_leaves_the_layers_that_the_model_lacks_as_they_are(tmp_path):
    quantize_model(tmp_path, "llama", "int4")
    arrays = mx.load(str(tmp_path / "model.safetensors"))
    result = bf.sanitize(bf.build(WIDE, inner_dim=96), arrays, {"": PREFIX})
    assert all(result[name] is array for name, array in arrays.items() if PREFIX not in name)


def test_sanitize_never_hands_on_fp8_as_integers(tmp_path):
    tensors, _ = quantized(fp8())
    other, floats = quantized(fp8(), prefix="other")
    write_model(tmp_path, tensors | other, FP8_CONFIG, dtype="float32")
    result = bf.sanitize(bf.build(WIDE), tmp_path, {"": PREFIX})
    assert relative_error(result["other.up_proj.weight"], floats["up_proj"]) == 0
    assert not any("scale" in name for name in result)


def test_sanitize_drops_the_zero_biases_of_older_gptq(tmp_path):
    tensors, settings, *_ = from_makers("gptq-4")
    tensors[f"{PREFIX}.up_proj.bias"] = torch.zeros(160)
    tensors |= {n.replace(PREFIX, "layers.1"): t.clone() for n, t in tensors.items()}
    others = nn.Module()
    for name, (rows, columns) in shapes(64, 160).items():
        others[name] = nn.Linear(columns, rows, bias=False)
    port = nn.Sequential(bf.build(WIDE, inner_dim=160), others)
    weights = bf.sanitize(port, write_model(tmp_path, tensors, settings), {"layers.0": PREFIX})
    assert weights.keys() == parameters_of(port).keys()


def test_sanitize_keeps_the_codes_of_another_layer_with_smaller_groups(tmp_path):
    tensors, settings, *_ = from_makers("gptq-8-rows")
    tensors |= {n.replace(PREFIX, "layers.1"): t.clone() for n, t in tensors.items()}
    other = nn.Module()
    other.up_proj = nn.QuantizedLinear(64, 160, bias=False, group_size=32, bits=8)
    block = bf.build(WIDE, inner_dim=160, quantization={"bits": 8, "group_size": 32})
    write_model(tmp_path, tensors, settings)
    weights = bf.sanitize(nn.Sequential(block, other), tmp_path, {"layers.0": PREFIX})
    ours, theirs = (under(f"layers.{n}.up_proj", weights) for n in (0, 1))
    assert bits(theirs) == bits(ours)


def test_sanitize_reads_nothing_until_it_is_needed(tmp_path):
    write_model(tmp_path, quantized(fp8(), 512, 512)[0], FP8_CONFIG)
    block, before = bf.build(WIDE, dim=512, inner_dim=512), mx.get_active_memory()
    weights = bf.sanitize(block, tmp_path, {"": PREFIX})
    assert mx.get_active_memory() - before < 512 * 512 < weights["up_proj.weight"].nbytes


WITHOUT_MLX = "import sys; sys.modules['mlx'] = None; from blockforge.cli import main; exit(main())"


@pytest.mark.parametrize("case", ["gptq-4", "modelopt-nvfp4"])
def test_validate_needs_only_the_headers(tmp_path, case, capsys):
    tensors, settings, *_ = from_makers(case)
    spec = write_json(tmp_path / "ffn.json", WIDE | {"inner_dim": 160})
    arguments = ["validate", str(spec), "--checkpoint", str(tmp_path)]
    write_model(tmp_path, tensors, settings, inner=160)
    subprocess.run([sys.executable, "-c", WITHOUT_MLX, *arguments], check=True)
    name = next(
        name for name in tensors if name.endswith(("up_proj.scales", "up_proj.weight_scale"))
    )
    write_model(tmp_path, tensors | {name: tensors[name][1:]}, settings, inner=160)
    assert main(arguments) == 1 and f"{name} has shape" in "".join(capsys.readouterr())


def mlx_tensors(**packings):
    block = bf.build(WIDE, quantization={"overrides": packings})
    return block, {f"{PREFIX}.{key}": array for key, array in parameters_of(block).items()}


@pytest.mark.parametrize("packing", [{"bits": 6}, {"bits": 8, "group_size": 32}, {"mode": "mxfp8"}])
@pytest.mark.parametrize("listed_as", ["model.layers.0.old_name.down_proj", None])
def test_mlx_bits_that_the_config_does_not_list_come_from_the_shapes(tmp_path, packing, listed_as):
    block, tensors = mlx_tensors(down_proj=packing)
    settings = {"bits": 4, "group_size": 64} | ({listed_as: packing} if listed_as else {})
    write_model(tmp_path, {}, quantization=settings)
    write(tmp_path / "model.safetensors", tensors)
    assert bf.from_pretrained(tmp_path).spec.packings() == block.spec.packings()


def test_mlx_tensors_under_the_method_mxfp8(tmp_path):
    block, tensors = mlx_tensors(**{name: {"mode": "mxfp8"} for name in shapes(1, 1)})
    write(write_model(tmp_path, {}, {"quant_method": "mxfp8"}) / "model.safetensors", tensors)
    assert bits(bf.from_pretrained(tmp_path)) == bits(block)


@pytest.mark.parametrize("has_index", [False, True])
def test_mflux_marks_its_files_in_their_metadata(tmp_path, has_index):
    block, tensors = mlx_tensors(down_proj={"bits": 8})
    home = {name: f"{int('down' in name)}.safetensors" for name in tensors}
    for file in set(home.values()):
        own = {name: array for name, array in tensors.items() if home[name] == file}
        write(tmp_path / file, own, {"quantization_level": "4", "mflux_version": "0.24.0"})
    if has_index:
        write_json(tmp_path / "model.safetensors.index.json", {"weight_map": home})
    assert bits(bf.load_weights(bf.build(WIDE), tmp_path, PREFIX)) == bits(block)


def test_only_the_shard_of_the_layer_is_needed(tmp_path):
    tensors, floats = quantized(fp8())
    write_model(tmp_path, tensors, FP8_CONFIG, num_hidden_layers=2)
    (tmp_path / "model.safetensors").rename(tmp_path / "0.safetensors")
    home = dict.fromkeys(tensors, "0.safetensors")
    home |= {name.replace("layers.0", "layers.1"): "absent.safetensors" for name in tensors}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": home}))
    assert error_beside(bf.from_pretrained(tmp_path, 0, dtype="float32"), floats) < 1e-5


@pytest.mark.parametrize("name", ["input_scale", "k_scale"])
def test_sanitize_keeps_a_scale_for_activations_only_if_the_model_has_it(tmp_path, name):
    tensors, _ = quantized(fp8())
    for layer in ("mine", "other"):
        tensors |= {f"{layer}.weight": torch.ones(2, 2), f"{layer}.{name}": torch.full([2], 3.0)}
    model = nn.Module()
    model.ffn = bf.build(WIDE)
    model.mine, model.other = (nn.Linear(2, 2, bias=False) for _ in range(2))
    model.mine[name] = mx.ones(2)
    weights = bf.sanitize(model, write_model(tmp_path, tensors, FP8_CONFIG), {"ffn": PREFIX})
    assert model.load_weights(list(weights.items())).mine[name].tolist() == [3, 3]
