"""Loading one LLaMA-7B FFN from each published format: the time, and the peak memory."""

import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.harness import Row, command_seconds
from benchmarks.startup import PROGRAMS

DIM, INNER, PREFIX = 4096, 11008, "model.layers.0.mlp"
SHAPES = {"gate_proj": (INNER, DIM), "up_proj": (INNER, DIM), "down_proj": (DIM, INNER)}
CONFIG = {"model_type": "llama", "hidden_size": DIM, "intermediate_size": INNER}
CONFIG |= {"num_hidden_layers": 1, "dtype": "bfloat16"}


def _layer(case, rows, columns):
    """One projection's tensors, with random codes."""
    import torch

    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)

    def fp8(*shape, dtype=torch.float8_e4m3fn):
        return (torch.randn(shape) * 60).clamp(-448, 448).to(dtype)

    def scales(*shape):
        return (torch.rand(shape) / 100 + 0.001).half()

    groups = torch.arange(columns, dtype=torch.int32) // 128
    grouped = {"qzeros": words(columns // 128, rows // 8), "scales": scales(columns // 128, rows)}
    return {
        "bfloat16": lambda: {"weight": torch.randn(rows, columns).bfloat16()},
        "FP8 E4M3 in blocks": lambda: {
            "weight": fp8(rows, columns),
            "weight_scale_inv": scales(rows // 128, columns // 128).float(),
        },
        "FP8 E5M2 in rows": lambda: {
            "weight": fp8(rows, columns, dtype=torch.float8_e5m2),
            "weight_scale": scales(rows, 1),
        },
        "NVFP4": lambda: {
            "weight": words(rows, columns // 8).view(torch.uint8),
            "weight_scale": fp8(rows, columns // 16).float().abs().to(torch.float8_e4m3fn),
            "weight_scale_2": torch.tensor(1e-4),
        },
        "GPTQ": lambda: {"qweight": words(columns // 8, rows), "g_idx": groups, **grouped},
        "GPTQ in act-order": lambda: {
            "qweight": words(columns // 8, rows),
            "g_idx": groups[torch.randperm(columns)],
            **grouped,
        },
        "AWQ": lambda: {"qweight": words(columns, rows // 8), **grouped},
        "compressed-tensors, 4 bits": lambda: {
            "weight_packed": words(rows, columns // 8),
            "weight_scale": scales(rows, columns // 128),
        },
    }[case]()


_INT4 = {"weights": {"num_bits": 4, "group_size": 128}}
SETTINGS = {
    "bfloat16": None,
    "FP8 E4M3 in blocks": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "FP8 E5M2 in rows": {"quant_method": "fbgemm_fp8"},
    "NVFP4": {"quant_method": "modelopt"},
    "GPTQ": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "GPTQ in act-order": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True},
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "compressed-tensors, 4 bits": {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": _INT4},
    },
}


def _write_safetensors(folder, case):
    from safetensors.torch import save_file

    tensors = {
        f"{PREFIX}.{name}.{part}": tensor
        for name, shape in SHAPES.items()
        for part, tensor in _layer(case, *shape).items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(CONFIG | {"quantization_config": SETTINGS[case]})
    )
    return folder, None


GGUF_TYPES = {  # of gate, up and down
    "GGUF Q4_0": ("Q4_0",) * 3,
    "GGUF Q8_0": ("Q8_0",) * 3,
    "GGUF Q4_K with Q6_K": ("Q4_K", "Q4_K", "Q6_K"),
    "GGUF MXFP4": ("MXFP4",) * 3,
}
# Where a block's float16 scales start. MXFP4 starts with an exponent instead.
_GGUF_SCALES = {"Q4_0": [0], "Q8_0": [0], "Q4_K": [0, 2], "Q6_K": [208], "MXFP4": []}


def _write_gguf(folder, case):
    """With random codes, since gguf cannot quantize to the K types."""
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(file := folder / "model.gguf", "llama")
    writer.add_block_count(1)
    writer.add_embedding_length(DIM)
    writer.add_feed_forward_length(INNER)
    writer.add_layer_norm_rms_eps(1e-5)
    for (name, (rows, columns)), kind in zip(SHAPES.items(), GGUF_TYPES[case], strict=True):
        number = gguf.GGMLQuantizationType[kind]
        values, size = gguf.GGML_QUANT_SIZES[number]
        blocks = np.random.default_rng(0).integers(0, 256, (rows, columns // values, size), "u1")
        for start in _GGUF_SCALES[kind]:
            blocks[..., start : start + 2] = np.float16([1e-4]).view("u1")
        if kind == "MXFP4":
            blocks[..., 0] = 120
        role = name.removesuffix("_proj")
        writer.add_tensor(f"blk.0.ffn_{role}.weight", blocks.reshape(rows, -1), raw_dtype=number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file, None


def _write_lora(folder, _case, rank=16):
    import torch
    from safetensors.torch import save_file

    (base := folder / "base").mkdir()
    (adapter := folder / "adapter").mkdir()
    _write_safetensors(base, "bfloat16")
    factors = {
        f"base_model.model.{PREFIX}.{name}.lora_{part}.weight": torch.randn(shape) / 100
        for name, (rows, columns) in SHAPES.items()
        for part, shape in {"A": (rank, columns), "B": (rows, rank)}.items()
    }
    save_file(factors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": [*SHAPES]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return base, adapter


WRITERS = dict.fromkeys(SETTINGS, _write_safetensors) | dict.fromkeys(GGUF_TYPES, _write_gguf)
WRITERS["bfloat16 with a PEFT LoRA of rank 16"] = _write_lora


def _load(source, adapter):
    """The seconds, the growth of the peak RSS over the block's bytes, and the block's spec."""
    from blockforge import from_pretrained
    from blockforge.backend import parameters_of
    from blockforge.cli.memory import peak_memory

    before, start = peak_memory(), time.perf_counter()
    block = from_pretrained(source, adapter=adapter)
    seconds, growth = time.perf_counter() - start, peak_memory() - before
    size = sum(array.nbytes for array in parameters_of(block).values())
    return seconds, growth / size, block.spec.to_dict()


def _in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def formats(_most_products):
    for case, write in WRITERS.items():
        with tempfile.TemporaryDirectory() as name:
            source, adapter = _in_new_process(write, Path(name), case)
            times, peaks, specs = zip(
                *(_in_new_process(_load, source, adapter) for _ in range(3)), strict=True
            )
            (spec := Path(name, "spec.json")).write_text(json.dumps(specs[0]))
            command = [PROGRAMS / "blockforge", "validate", spec, "--checkpoint", source]
            checking = command_seconds(command + (["--adapter", adapter] if adapter else []), 3)
        seconds, peak = median(times), max(peaks)
        measured = f"{seconds:.2f} s and {peak:.2f}x; `validate --checkpoint` {checking:.2f} s"
        print(case, measured, file=sys.stderr)
        is_met = seconds < 2 and peak <= 2
        yield Row(f"`from_pretrained`, {case}", "", "2 s and 2x its memory", measured, is_met)
