"""How long each thing that users call takes, at a usual size and at ten times that."""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import blockforge as bf
from benchmarks.harness import Row, command_seconds, in_process_of, seconds_per_call
from benchmarks.startup import PROGRAMS

# (dim, inner_dim, shards, captured tokens): the larger has ten times the weights of each kind.
SIZES = [(576, 1536, 20, 64), (1824, 4864, 200, 640)]


def _write_checkpoint(folder, dim, inner_dim, shards, tokens):
    """A LLaMA folder with a layer in each shard. Only layer 3 is full-size, to spare the disk."""
    import mlx.core as mx

    config = {"model_type": "llama", "hidden_size": dim, "intermediate_size": inner_dim}
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": shards}))
    block, index = bf.SwiGLU(dim, inner_dim=inner_dim), {}
    for layer in range(shards):
        name, source = f"model-{layer:05}.safetensors", block if layer == 3 else bf.SwiGLU(8)
        tensors = {f"model.layers.{layer}.mlp.{k}.weight": v.weight for k, v in source.items()}
        mx.save_safetensors(str(folder / name), tensors)
        index |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "spec.json").write_text(json.dumps(block.spec.to_dict()))
    specs = {f"layer_{layer}": {"ffn": block.spec.to_dict()} for layer in range(shards)}
    (folder / "specs.json").write_text(json.dumps(specs))
    (unlisted := folder / "unlisted").mkdir()  # a family that is not in the table
    config |= {"model_type": "unispeech", "num_hidden_layers": shards}
    (unlisted / "config.json").write_text(json.dumps(config))
    x = mx.random.normal((tokens, dim))
    mx.save_safetensors(str(folder / "io"), {"input": x, "output": block(x)})
    return block, x


def _calls_on_other_modules(block, x, y):
    import mlx.nn as nn
    from mlx_lm.models.llama import MLP
    from transformers.models.llama.modeling_llama import LlamaMLP

    sizes = {"hidden_size": block.spec.dim, "intermediate_size": block.spec.inner_dim}
    config = SimpleNamespace(**sizes, mlp_bias=False, hidden_act="silu")
    upstream, port = LlamaMLP(config), MLP(config).update(block.parameters())
    return {
        "`from_torch`": lambda: bf.from_torch(upstream),
        "`verify`, mlx-lm's module": lambda: bf.verify(port, x, y),
        "`audit`, one FFN": lambda: bf.audit(nn.Sequential(port), {"mlp": block}),
        "`patch`, one FFN": lambda: bf.patch(nn.Sequential(port), linears=True),
    }


def _modulated_calls(block, x):
    norm, names = {"type": "rms", "eps": 1e-6}, ["shift", "scale", "gate"]
    spec = {"type": "residual", "ffn": block.spec.to_dict(), "norm": norm, "modulation": names}
    modulated, (shift, scale, gate) = bf.build(spec), x[:3]
    y = modulated(x, shift=shift, scale=scale, gate=gate)
    return {
        "`verify`, shift and scale swapped": lambda: bf.verify(
            modulated, x, y, shift=scale, scale=shift, gate=gate
        )
    }


def _measure(_library, size):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        block, x = _write_checkpoint(folder, *size)
        y, saved = block(x), folder / "saved.safetensors"
        swapped = bf.build(block.spec)
        swapped.update(block.parameters())
        swapped.gate_proj, swapped.up_proj = swapped.up_proj, swapped.gate_proj
        calls = {
            "`build`": lambda: bf.build(block.spec.to_dict()),
            "`build`, from one line": lambda: bf.build(
                "type: plain, activation: silu, mult: 4", dim=size[0]
            ),
            "`from_pretrained`": lambda: bf.from_pretrained(folder, layer=3),
            "`save`": lambda: bf.save(block, saved),
            "`load`": lambda: bf.load(saved),
            "`verify`, a match": lambda: bf.verify(block, x, y),
            "`verify`, gate and up swapped": lambda: bf.verify(swapped, x, y),
            "`verify`, nothing matches": lambda: bf.verify(block, x, x),
        }
        calls |= _calls_on_other_modules(block, x, y) | _modulated_calls(block, x)
        spec, prefix = folder / "spec.json", ["--prefix", "model.layers.3.mlp"]
        commands = {
            "presets": [],
            "schema": [],
            "show": [spec],
            "show, a spec for each layer": [folder / "specs.json"],
            "import": [folder],
            "import, from upstream's code": [folder / "unlisted"],
            "validate --checkpoint": [folder, *prefix, spec],
            "run": [spec, "--weights", folder, *prefix],
            "verify": [spec, "--weights", folder, *prefix, "--io", folder / "io.safetensors"],
        }
        times = {
            "`import blockforge`": command_seconds([sys.executable, "-c", "import blockforge"])
        }
        times |= {what: seconds_per_call(call)[0] for what, call in calls.items()}
        for what, rest in commands.items():
            words, comma, case = what.partition(",")
            command = [PROGRAMS / "blockforge", *words.split(), *rest]
            times[f"`blockforge {words}`{comma}{case}"] = command_seconds(command, repeats=3)
        return times


def interfaces(_most_products):
    usual, large = (in_process_of("blockforge", _measure, size) for size in SIZES)
    for what in usual:
        measured = f"{usual[what] * 1e3:,.1f} ms; at ten times the size {large[what] * 1e3:,.1f} ms"
        yield Row(what, "", "", measured)
