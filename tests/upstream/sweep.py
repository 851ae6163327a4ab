"""Save a tiny random model of each family that is not in the table, and check `load_blocks` on it.

    PYTHONPATH=tests python -m upstream.sweep [FAMILY ...]

Each block must match the PyTorch model at 1e-5, and so must the one that `load_weights` gives by
following `import --all`. The exit status is 1 if any is wrong.
"""

import dataclasses
import inspect
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress

import diffusers
import mlx.core as mx
import torch
import transformers
from checkpoint.support import bits
from families.upstream import HEADS, SMALL, Seen, assert_computes, randomized

import blockforge as bf
from blockforge.checkpoint.describing import describe_model
from blockforge.families.catalog import UnknownFamily, find_family
from blockforge.identify.finding import common_path
from blockforge.upstream.layers import UpstreamLayer
from blockforge.upstream.model import UpstreamModel
from blockforge.upstream.quiet import quietly
from blockforge.upstream.running import run_layers

MOST_PARAMETERS = 30_000_000
SHALLOW = {name: 2 for name, value in SMALL.items() if "layer" in name and value == 2}
DIFFUSERS = {
    "num_layers num_single_layers num_refiner_layers n_layers n_refiner_layers depth": 2,
    "num_mmdit_layers num_single_dit_layers num_double_layers num_attention_heads": 2,
    "ffn_dim": 48,
    "joint_attention_dim text_dim caption_channels text_embed_dim pooled_projection_dim": 16,
}
DIFFUSERS = {field: value for fields, value in DIFFUSERS.items() for field in fields.split()}
WIDTHS = (
    "dim hidden_size model_dim caption_projection_dim cross_attention_dim approximator_hidden_dim"
)
NARROW = dict.fromkeys(WIDTHS.split(), 256) | {"attention_head_dim": 128, "in_channels": 32}
NARROW |= dict.fromkeys(["n_heads", "n_kv_heads", "num_heads", "num_kv_heads"], 2)
NARROW |= dict.fromkeys(["intermediate_size", "ff_dim"], 384)


def small_config(config_class, sizes):
    default, fields = config_class(), {field.name for field in dataclasses.fields(config_class)}
    changes = {
        k: v
        for k, v in sizes.items()
        if k in fields and not isinstance(getattr(default, k, None), list | tuple)
    }
    for name in config_class.sub_configs:
        if isinstance(inner := getattr(default, name, None), transformers.PreTrainedConfig):
            changes[name] = small_config(type(inner), sizes).to_dict()
    return config_class(**changes)


def builders(family):
    """Ways to build a small model of a family, the smallest first."""
    if family in transformers.CONFIG_MAPPING:
        names = next(head[family] for head in HEADS if family in head)
        model_class = getattr(transformers, names if isinstance(names, str) else names[0])
        for sizes in (SMALL, SHALLOW | {"vocab_size": 64, "pad_token_id": 1}, {}):
            yield lambda s=sizes: model_class(small_config(transformers.CONFIG_MAPPING[family], s))
    else:
        model_class = getattr(diffusers, family)
        fields = inspect.signature(model_class.__init__).parameters
        sizes = {k: v for k, v in DIFFUSERS.items() if k in fields}
        narrow = {k: v for k, v in NARROW.items() if k in fields}
        yield lambda: model_class(**sizes)
        yield lambda: model_class(**sizes | narrow)
        yield model_class


def small_model(family):
    """None if no small one can be built."""
    for build in builders(family):
        with suppress(Exception):
            with torch.device("meta"):
                count = sum(one.numel() for one in build().parameters())
            if count <= MOST_PARAMETERS:
                return randomized(build())
    return None


class NotObserved(Exception):
    """The small model does not run as far as an FFN, so there is nothing to compare with."""


class Observed(BaseException):
    """Ends a forward pass early."""


@torch.no_grad()
def observe(model, path, identified):
    """An input and an output of the FFN, from the model's own code and weights."""
    ffn, module = identified.spec.ffn_spec, model.get_submodule(path)
    if ffn.type == "moe":
        x = torch.randn(1, 12, ffn.dim)
        y = module(x.clone())
        return Seen(x[0].numpy(), (y[0] if isinstance(y, tuple) else y).reshape(12, -1).numpy())
    names = [
        identified.tensors[f"{role}.weight"].names[0] for role in identified.spec.projections()
    ]
    first, *_, last = (model.get_submodule(name.rpartition(".")[0]) for name in names)
    seen, axis = {}, 1 if first.weight.ndim > 2 else -1

    def keep(name, value):
        value = value.movedim(axis, -1)
        seen.setdefault(name, value.reshape(-1, value.shape[-1])[:16].numpy().copy())
        if len(seen) == 2:
            raise Observed

    with (
        first.register_forward_pre_hook(lambda _, args: keep("input", args[0])),
        last.register_forward_hook(lambda _, args, y: keep("output", y)),
        suppress(Observed),
    ):
        with suppress(Exception):
            module(torch.randn(1, 12, ffn.dim))
        seen.clear()
        run_layers(model, [common_path([name.rpartition(".")[0] for name in names])])
    if len(seen) < 2:
        raise NotObserved(path)
    return Seen(**seen)


def check(model, folder):
    """Raises AssertionError for a wrong block. Returns the blocks."""
    blocks, opened = bf.load_blocks(folder), UpstreamModel(folder)
    layers = [one for stack in opened.stacks.values() for one in stack]
    read_off_code = [one for one in layers if isinstance(one, UpstreamLayer)]
    assert read_off_code
    for layer in (one for one in read_off_code if one.prefix in blocks):
        found = layer.found
        assert_computes(blocks[layer.prefix], observe(model, found.path, found.identified))
    prefixes = []
    for entry in (entry for stack in describe_model(opened, False)[0].values() for entry in stack):
        for number in entry["layers"]:
            prefixes.append(prefix := entry["prefix"].format(layer=number))
            options = {"layout": entry["layout"], "key_map": entry.get("key_map")}
            block = bf.load_weights(bf.build(entry["ffn"]), folder, prefix, **options)
            assert block.spec == blocks[prefix].spec and bits(block) == bits(blocks[prefix])
    assert set(prefixes) == set(blocks)
    return blocks


def outcome(family):
    with tempfile.TemporaryDirectory() as folder:
        try:
            (model := small_model(family)).save_pretrained(folder)
        except Exception:
            return "not built", ""
        try:
            blocks = check(model, folder)
        except NotObserved as path:
            return "not compared", str(path)
        except bf.BlockforgeError as error:
            return "no FFN" if "found no FFN" in str(error) else "refused", str(error)
        except Exception as error:
            return "WRONG", repr(error)
        left = "; ".join(
            f"{prefix}: {why}" for why, prefix in {v: k for k, v in blocks.left.items()}.items()
        )
        return "some left" if left else "all right", f"{len(blocks)} blocks {left}"


def families():
    configs = transformers.CONFIG_MAPPING
    names = [name for name in configs if any(name in head for head in HEADS)]
    names += [name for name in dir(diffusers) if "Transformer" in name and name.endswith("Model")]
    for name in names:
        try:
            find_family({"model_type": configs[name].model_type if name in configs else name})
        except UnknownFamily:
            yield name
        except bf.BlockforgeError:
            pass


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for family in sys.argv[1:] or families():
        start = time.monotonic()
        with quietly():
            result, detail = outcome(family)
        mx.clear_cache()
        counts[result] += 1
        print(f"{family}: {result} ({time.monotonic() - start:.0f} s) {detail}", flush=True)
    print(dict(counts))
    sys.exit("WRONG" in counts)
