"""Small checkpoints from other libraries' quantizers, each with the floats that they decode to."""

import json
from pathlib import Path

import mlx.core as mx
import torch
from checkpoint.support import PREFIX, relative_error
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8_CONFIG = {"quant_method": "fp8", "weight_block_size": [32, 32]}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


def shapes(dim, inner):
    return {"gate_proj": (inner, dim), "up_proj": (inner, dim), "down_proj": (dim, inner)}


def quantized(quantize, dim=64, inner=128, prefix=PREFIX, layers=None):
    """The stored tensors of some layers, and the floats of each."""
    tensors, floats = {}, {}
    for name, shape in (layers or shapes(dim, inner)).items():
        stored, floats[name] = quantize(torch.randn(shape) / 8)
        tensors |= {f"{prefix}.{name}.{n}": t.contiguous() for n, t in stored.items()}
    return tensors, floats


def write_model(folder, tensors, settings=None, dim=64, inner=128, metadata=None, **more):
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2}
    config |= {"hidden_size": dim, "intermediate_size": inner, **more}
    if settings:
        config["quantization_config"] = settings
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata)
    return folder


def error_beside(block, floats):
    x = torch.randn(3, floats["up_proj"].shape[1])
    hidden = torch.nn.functional.silu(x @ floats["gate_proj"].T) * (x @ floats["up_proj"].T)
    return relative_error(block(mx.array(x)), hidden @ floats["down_proj"].T)


def fp8(block=(32, 32), dtype=E4M3, name="weight_scale_inv", shape=None, **others):
    """With unequal scales, decoded by transformers. None in `block` is the whole axis."""

    def quantize(weight):
        sizes = [size or whole for size, whole in zip(block, weight.shape, strict=True)]
        grid = [-(-whole // size) for size, whole in zip(sizes, weight.shape, strict=True)]
        codes = (weight / weight.abs().max() * torch.finfo(dtype).max).to(dtype)
        scale = (0.5 + torch.rand(grid)) / torch.finfo(dtype).max
        stored = scale.clone() if shape is None else scale.reshape(shape(*grid)).clone()
        floats = _dequantize_fp8_weight(codes, scale, sizes, torch.float32)
        return {"weight": codes, name: stored} | {n: t.clone() for n, t in others.items()}, floats

    return quantize


def compressed(format, global_scale=None, **weights):
    """compressed-tensors' own quantizer and decoder for a scheme, and the config that it writes."""
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, format=format)
    compressor, args = BaseCompressor.get_value_from_registry(format), scheme.weights

    def quantize(weight):
        rows, columns = weight.shape
        block = args.block_structure or (1, args.group_size or columns)
        grid = (-(-rows // block[0]), -(-columns // block[1]))
        grid = (1,) if args.strategy == "tensor" else grid
        largest = 2 ** (args.num_bits - 1) if args.type == "int" else {4: 6, 8: 448}[args.num_bits]
        scale = (0.5 + torch.rand(grid)) * 0.4 / largest
        state = {"weight": weight, "weight_scale": scale}
        if format.startswith("mx"):
            state["weight_scale"] = scale.log2().round().exp2()
        if global_scale:
            state["weight_scale"] = (scale * global_scale).to(E4M3).float()
            state["weight_global_scale"] = torch.tensor([global_scale])
        if not args.symmetric:
            state["weight_zero_point"] = torch.randint(-largest, largest, grid, dtype=torch.int8)
        stored = compressor.compress(state, scheme)
        if not global_scale:
            return stored, compressor.decompress(stored, scheme)["weight"].float()
        # Its `decompress` rounds NVFP4 to bfloat16, so its two steps are taken in float32.
        codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, columns, torch.float32)
        scales = {"scale": state["weight_scale"], "global_scale": state["weight_global_scale"]}
        return stored, dequantize(codes, args=args, **scales)

    groups = {"group_0": json.loads(scheme.model_dump_json())}
    return quantize, {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": groups,
    }


def from_makers(case):
    """The tensors, settings, input and output of a file that from_makers/make.py wrote."""
    path = Path(__file__).with_name("from_makers") / f"{case}.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    with safe_open(path, "pt") as file:
        settings = json.loads(file.metadata()["settings"])
    x, expected = tensors.pop("input"), tensors.pop("output")
    return tensors, settings, mx.array(x), expected
