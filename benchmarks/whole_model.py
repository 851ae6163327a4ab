"""Opening a model of very many tensors: DeepSeek-V3's names and counts, at a tiny width."""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

import blockforge as bf
from benchmarks.harness import Row, command_seconds, in_process_of
from benchmarks.startup import PROGRAMS

LAYERS, EXPERTS, DIM = 61, 256, 32
CONFIG = {
    "model_type": "deepseek_v3",
    "hidden_size": DIM,
    "moe_intermediate_size": DIM,
    "n_routed_experts": EXPERTS,
    "first_k_dense_replace": 0,
}


def _write_checkpoint(folder, layers, is_sharded):
    """Each expert's projection has a weight and a scale. Returns the number of tensors."""
    import mlx.core as mx

    config = CONFIG | {"num_hidden_layers": layers, "quantization": {"mode": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    expert = {"type": "gated", "activation": "silu", "inner_dim": DIM}
    routing = {"top_k": 8, "score": "sigmoid", "renormalize": True, "selection_bias": True}
    spec = {"type": "moe", "num_experts": EXPERTS, "expert": expert, "shared": expert, **routing}
    block = bf.build(spec, dim=DIM, quantization={"mode": "mxfp4"})
    bf.save(block, folder / "block", layout="deepseek")
    tensors, files = mx.load(str(folder / "block"), format="safetensors"), {}
    for layer in range(layers):
        name = f"model-{layer}.safetensors" if is_sharded else "model.safetensors"
        stored = {f"model.layers.{layer}.mlp.{key}": array for key, array in tensors.items()}
        files.setdefault(name, {}).update(stored)
    for name, stored in files.items():
        mx.save_safetensors(str(folder / name), stored)
    if is_sharded:
        index = {key: name for name, stored in files.items() for key in stored}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return layers * len(tensors)


def _seconds(call):
    def once():
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return median(once() for _ in range(3))


def _measure(_library, layers, is_sharded):
    import mlx.core as mx
    import mlx.nn as nn

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        count = _write_checkpoint(folder, layers, is_sharded)
        port = nn.Sequential(*(bf.build(one.spec) for one in bf.load_blocks(folder).values()))
        prefixes = {"layers.*": "model.layers.*.mlp"}

        def read_all():
            for file in folder.glob("*.safetensors"):
                mx.eval(mx.load(str(file)))

        times = {
            "`mx.load` and `mx.eval` of every tensor": _seconds(read_all),
            "`load_blocks`, each block in turn": _seconds(
                lambda: all(block.spec for block in bf.load_blocks(folder).values())
            ),
            "`sanitize`": _seconds(lambda: bf.sanitize(port, folder, prefixes)),
        }
        program, spec = PROGRAMS / "blockforge", folder / "model.yaml"
        spec.write_text(json.dumps(port.layers[0].spec.to_dict()))
        commands = {"import --all": [folder], "validate --checkpoint": [folder, spec]}
        for words, rest in commands.items():
            times[f"`blockforge {words}`"] = command_seconds([program, *words.split(), *rest], 3)
        return count, times


def whole_model(_most_products):
    for is_sharded in (True, False):
        (few, small), (many, large) = (
            in_process_of("blockforge", _measure, layers, is_sharded) for layers in (6, LAYERS)
        )
        files = "a shard for each layer" if is_sharded else "one file"
        for what in small:
            measured = f"{few:,} tensors {small[what]:.2f} s; {many:,} tensors {large[what]:.2f} s"
            yield Row(f"{what}, {files}", "", "", measured)
