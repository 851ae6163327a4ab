"""Write the files in this folder with the quantizers' own code, which the tests can't install.

Unpack the wheels of auto-gptq 0.7.1, autoawq 0.2.7.post3 and nvidia-modelopt 0.49.0 into one
folder, with what ModelOpt imports, and give its path. Each file has one FFN as its quantizer packs
it, the config's `quantization_config`, an input, and the quantizer's own output in float32.
"""

import json
import sys
import types
from importlib import import_module
from pathlib import Path

import torch
from safetensors.torch import save_file

DIM, INNER = 64, 160
SHAPES = {"gate_proj": (INNER, DIM), "up_proj": (INNER, DIM), "down_proj": (DIM, INNER)}


def module(name):
    """One module of a package, without the package's `__init__`, which needs a GPU's libraries."""
    parts = name.split(".")
    for count in range(1, len(parts)):
        package = sys.modules.setdefault(key := ".".join(parts[:count]), types.ModuleType(key))
        package.__path__ = [str(Path(sys.argv[1], *parts[:count]))]
    return import_module(name)


def grid(weight, groups, bits, symmetric):
    """Scales and zeros for each output and group. No zero is 0, which AutoGPTQ can't pack."""
    largest = torch.stack([weight[:, groups == n].abs().amax(1) for n in groups.unique()], 1)
    middle = 2 ** (bits - 1)
    zeros = middle + torch.randint(-1, 1, largest.shape) * (not symmetric)
    return (largest / (middle - 0.75 if symmetric else max(middle - 2, 1))).half(), zeros.float()


def linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight.half()
    return layer


def gptq(weight, bits, group_size, desc_act, sym):
    outputs, inputs = weight.shape
    layer = module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
        bits, group_size, inputs, outputs, bias=False
    )
    groups = layer.g_idx[torch.randperm(inputs)] if desc_act else layer.g_idx
    layer.pack(linear(weight), *grid(weight, groups, bits, sym), groups)
    stored = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    return stored, layer.float()


def awq(weight, bits, group_size, **_):
    scales, zeros = grid(weight, torch.arange(weight.shape[1]) // group_size, bits, False)
    sys.modules["awq.utils.utils"] = types.SimpleNamespace(get_best_device=lambda: "cpu")
    gemm = module("awq.modules.linear.gemm")
    layer = gemm.WQLinear_GEMM.from_linear(
        linear(weight), bits, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    floats = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size)
    return layer.state_dict(), lambda x: x @ floats


def modelopt(weight, **_):
    sys.path.insert(0, sys.argv[1])
    tensor = import_module("modelopt.torch.quantization.qtensor").NVFP4QTensor
    codes, scale, second = tensor.quantize(weight, 16)
    floats = codes.dequantize(torch.float32, scale=scale, double_scale=second, block_sizes={-1: 16})
    stored = {"weight": codes._quantized_data, "weight_scale": scale, "weight_scale_2": second}
    return stored | {"input_scale": torch.tensor(0.3)}, lambda x: x @ floats.T


CASES = {
    "gptq-4": (gptq, {"bits": 4, "group_size": 32, "desc_act": False, "sym": False}),
    "gptq-4-symmetric": (gptq, {"bits": 4, "group_size": 64, "desc_act": False, "sym": True}),
    "gptq-4-act-order": (gptq, {"bits": 4, "group_size": 32, "desc_act": True, "sym": False}),
    "gptq-4-narrow": (gptq, {"bits": 4, "group_size": 16, "desc_act": False, "sym": False}),
    "gptq-2": (gptq, {"bits": 2, "group_size": 32, "desc_act": False, "sym": True}),
    "gptq-3": (gptq, {"bits": 3, "group_size": 32, "desc_act": False, "sym": False}),
    "gptq-8-rows": (gptq, {"bits": 8, "group_size": -1, "desc_act": True, "sym": False}),
    "awq": (awq, {"bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}),
    "awq-narrow": (awq, {"bits": 4, "group_size": 16, "version": "GEMM", "zero_point": True}),
    "modelopt-nvfp4": (modelopt, {"quant_algo": "NVFP4"}),
}

if __name__ == "__main__":
    for case, (quantize, settings) in CASES.items():
        torch.manual_seed(0)
        tensors, layers, x = {}, {}, torch.randn(3, DIM)
        for name, shape in SHAPES.items():
            stored, layers[name] = quantize(torch.randn(shape) / 8, **settings)
            tensors |= {f"model.layers.0.mlp.{name}.{n}": t.contiguous() for n, t in stored.items()}
        hidden = torch.nn.functional.silu(layers["gate_proj"](x)) * layers["up_proj"](x)
        tensors |= {"input": x, "output": layers["down_proj"](hidden)}
        settings = json.dumps({"quant_method": quantize.__name__, **settings})
        save_file(tensors, Path(__file__).with_name(f"{case}.safetensors"), {"settings": settings})
