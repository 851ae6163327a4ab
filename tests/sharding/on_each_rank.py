"""The sharding checks. `mlx.launch` runs this on every rank, and each writes down its failures."""

import copy
import json
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import blockforge as bf
from blockforge.formats.gguf.tensor import GGUFTensor
from blockforge.plain_mlx import parts

WORLD = mx.distributed.init()
RANK, RANKS = WORLD.rank(), WORLD.size()
FOLDER = Path(sys.argv[1])
sys.path[0] = str(Path(__file__).parents[1])  # as under pytest

PLAIN = {"type": "plain", "activation": "relu", "inner_dim": 24, "dim": 8}
GATED = {"type": "gated", "activation": "silu", "inner_dim": 24, "dim": 8, "bias": True}
MOE = {
    "type": "moe",
    "num_experts": 4,
    "top_k": 2,
    "score": "softmax",
    "renormalize": True,
    "router_bias": True,
    "expert": GATED,
}
SHARED = MOE | {"shared": GATED | {"inner_dim": 12}, "shared_gate": True, "selection_bias": True}
RESIDUAL = {"type": "residual", "norm": {"type": "layer", "eps": 1e-5}, "placement": "sandwich"}
MODULATION = ["shift", "scale", "gate"]
WIDE = GATED | {"dim": 32, "inner_dim": 128}
LARGE = GATED | {"dim": 256, "inner_dim": 2048, "bias": False}
MIXED = {"group_size": 32, "overrides": {"up_proj": False, "down_proj": {"bits": 3}}}

SPECS = {
    "plain": PLAIN | {"dim_out": 5},
    "gated": GATED,
    "no bias": GATED | {"bias": False},
    "clamped": GATED | {"clamp": 0.3, "up_offset": 1},
    "dropout": GATED | {"dropout": 0.5},
    "residual": RESIDUAL | {"ffn": GATED},
    "moe": MOE,
    "plain experts": MOE | {"expert": PLAIN, "weight_on": "input"},
    "residual moe with a shared FFN": RESIDUAL | {"ffn": SHARED},
    "modulated": RESIDUAL | {"ffn": SHARED, "layer_scale": True, "modulation": MODULATION},
    "mixed packings": WIDE | {"quantization": MIXED},
    "mixed moe": SHARED | {"expert": WIDE, "shared": WIDE, "quantization": MIXED},
    "affine": WIDE | {"quantization": {"group_size": 32}},
    **{mode: WIDE | {"quantization": {"mode": mode}} for mode in ("mxfp4", "mxfp8", "nvfp4")},
}


def weights(module):
    return dict(tree_flatten(module.parameters()))


def built(spec, seed=0):
    """A block in which no weight is at a value, such as 0 or 1, that would hide a mistake."""
    mx.random.seed(seed)
    block = bf.build(spec)
    vectors = {key: array for key, array in weights(block).items() if array.ndim == 1}
    block.load_weights(
        [(key, mx.random.normal(a.shape).astype(a.dtype)) for key, a in vectors.items()], False
    )
    return block


def tokens(block, count=5):
    return mx.random.normal((2, count, block.spec.dim), key=mx.random.key(1))


def share_of(whole, shape):
    for axis, (full, part) in enumerate(zip(whole.shape, shape, strict=True)):
        if full != part:
            return mx.split(whole, RANKS, axis)[RANK]
    return whole


def assert_close(got, want, what="output", tolerance=1e-5):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), what
    assert mx.abs(want).max() > 0, f"{what} is all zeros"
    assert mx.abs(got - want).max() <= tolerance * mx.abs(want).max(), what


def output_and_gradients(block, x):
    def loss(arguments):
        block.update(arguments["weights"])
        y = block(arguments["x"], **arguments["modulation"])
        return mx.sin(y).sum(), y

    mx.random.seed(2)
    trainable = block.trainable_parameters()
    modulation = {name: mx.random.normal(x[:, 0].shape) for name in block.spec.modulation_names}
    arguments = {"x": x, "weights": trainable, "modulation": modulation}
    (_, y), gradients = mx.value_and_grad(loss)(arguments)
    block.update(trainable)
    mx.eval(y, gradients)
    return dict(tree_flatten(gradients)) | {"y": y}


def same_output_and_gradients(spec, count):
    whole, block = built(spec), built(spec)
    assert bf.shard(block) is block
    assert block.spec == whole.spec
    for path, projection in whole.spec.projections().items():
        held, full = (b.projection(path).weight.size for b in (block, whole))
        assert held == (full if projection.is_router else full // RANKS), path
    x = tokens(block, count)
    got, want = output_and_gradients(block, x), output_and_gradients(whole, x)
    assert got.keys() == want.keys()
    for key in want:
        assert_close(got[key], share_of(want[key], got[key].shape), key)


def long_sequences_run_in_parts():
    with pytest.MonkeyPatch.context() as patch:
        for policy in ("ON_CPU", "ON_GPU"):
            patch.setattr(parts, policy, parts.Policy(1, 4, 16))
        same_output_and_gradients(SHARED, 150)


def bias_is_added_once():
    """Partial outputs of 1 and 2 and a bias of 10 give 13, not 23."""
    one = {"type": "plain", "activation": "identity", "dim": 1, "inner_dim": 4}
    values = {
        "proj_in.weight": [[1.0], [0.0], [2.0], [0.0]],
        "proj_in.bias": [0.0] * 4,
        "proj_out.weight": [[1.0] * 4],
        "proj_out.bias": [10.0],
    }
    dense = bf.build(one).load_weights([(k, mx.array(v)) for k, v in values.items()])
    moe = bf.build(MOE | {"num_experts": 1, "top_k": 1, "expert": one})
    moe.experts.load_weights([(k, mx.array([v])) for k, v in values.items()])
    last = bf.build(one | {"bias": False, "out_bias": True})
    last.load_weights([(key, dense.weights()[key]) for key in last.weights()])
    assert [bf.shard(block)(mx.ones((1, 1))).item() for block in (dense, moe, last)] == [13] * 3


def trains_like_the_whole_block():
    whole, block = built(RESIDUAL | {"ffn": SHARED}), bf.shard(built(RESIDUAL | {"ffn": SHARED}))
    x = tokens(block)
    before = whole(x)
    for each in (whole, block):
        optimizer = optim.SGD(0.1)
        for _ in range(3):
            optimizer.update(each, nn.value_and_grad(each, lambda m: m(x).var())(each)[1])
            mx.eval(each.parameters())
    assert mx.abs(whole(x) - before).max() > 0.1
    assert_close(block(x), whole(x))


def compiles_and_has_forward_derivatives():
    whole, block = built(GATED), bf.shard(built(GATED))
    x = tokens(block)
    assert_close(mx.compile(block)(x), whole(x))
    assert_close(mx.jvp(block, [x], [x])[1][0], mx.jvp(whole, [x], [x])[1][0])


def keeps_dtypes_mode_and_what_is_frozen():
    wide_output = GATED | {"out_dtype": "float32", "dtype": "float16"}
    for spec in (SHARED | {"dtype": "bfloat16"}, wide_output, WIDE | {"quantization": MIXED}):
        whole, block = (built(spec).eval().freeze(keys="bias") for _ in range(2))
        bf.shard(block)
        for tree in (nn.Module.parameters, nn.Module.trainable_parameters):
            got, want = (tree_map(lambda a: a.dtype, tree(b)) for b in (block, whole))
            assert got == want
        assert not any(module.training for module in block.modules())
        x = tokens(block).astype(getattr(mx, spec.get("dtype", "float32")))
        assert_close(block(x), whole(x), tolerance=2e-2)


def ranks_seeded_differently_take_rank_zeros_weights():
    for spec in (RESIDUAL | {"ffn": SHARED}, WIDE | {"quantization": MIXED}):
        with pytest.warns(UserWarning, match="now all use rank 0's"):
            block = bf.shard(built(spec, seed=RANK))
        assert_close(block(tokens(block)), built(spec, seed=0)(tokens(block)))


def one_differing_number_is_noticed():
    block = built(GATED)
    if RANK == RANKS - 1:
        block.down_proj.weight[-1, -1] = 50
    with pytest.warns(UserWarning, match="different weights"):
        bf.shard(block)
    assert_close(block(tokens(block)), built(GATED)(tokens(block)))


def sharding_again_changes_nothing():
    spec = RESIDUAL | {"ffn": SHARED}
    block = built(spec)
    bf.shard(block.ffn.shared)
    once = weights(bf.shard(block))
    assert all(array is once[key] for key, array in weights(bf.shard(block)).items())
    assert_close(block(tokens(block)), built(spec)(tokens(block)))


def refused(block, message):
    before, types = weights(block), [type(module) for module in block.modules()]
    with pytest.raises(bf.BlockforgeError, match=message):
        bf.shard(block)
    assert all(array is before[key] for key, array in weights(block).items())
    assert types == [type(module) for module in block.modules()]


def refusals_leave_the_block_unchanged():
    refused(built(GATED | {"inner_dim": 9}), f"{RANKS} ranks: the hidden width 9 of down_proj")
    refused(built(SHARED | {"shared": PLAIN | {"inner_dim": 7}}), "width 7 of shared.proj_out")
    refused(built(GATED | {"activation": "relu" if RANK else "silu"}), "rank 1 has another spec")
    refused(built(GATED | {"inner_dim": 24 + RANK}), "rank 1 has another spec")
    refused(bf.FeedForward(8, activation=mx.softmax), "Python callable")
    normed = GATED | {"inner_norm": {"type": "rms", "eps": 1e-5}}
    refused(built(SHARED | {"shared": normed}), "shared.inner_norm needs the whole hidden width")
    wrapped = built(GATED)
    wrapped.up_proj = nn.Sequential(wrapped.up_proj)
    refused(wrapped, "up_proj is a Sequential")


def a_share_must_be_whole_groups():
    """1376 is 21.5 groups of 64, as when 11008 is split over 8 ranks."""
    spec = GATED | {"dim": 64, "inner_dim": 1376 * RANKS, "quantization": {"group_size": 64}}
    refused(bf.build(spec), "down_proj .* 64 does not divide .* 1376; use group_size: 32")


def what_must_come_first_is_an_error_afterwards():
    path = FOLDER / f"whole-{RANK}.safetensors"
    for spec in (WIDE, MOE | {"expert": WIDE}):
        bf.save(built(spec), path)
        block = bf.shard(built(spec))
        before = weights(block)
        with pytest.raises(bf.BlockforgeError, match="before shard"):
            nn.quantize(block, group_size=32)
        with pytest.raises(bf.BlockforgeError, match="before shard"):
            block.reset_parameters()
        for action in (bf.save, bf.load_weights):
            with pytest.raises(bf.BlockforgeError, match="sharded"):
                action(block, path)
        assert all(array is before[key] for key, array in weights(block).items())


def a_patched_block_with_a_fused_layer():
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.both, self.out = nn.Linear(8, 48), nn.Linear(24, 8)

        def __call__(self, x):
            gate, up = mx.split(self.both(x), 2, axis=-1)
            return self.out(nn.silu(gate) * up)

    mx.random.seed(0)
    model = nn.Sequential(Fused())
    host = copy.deepcopy(model)
    bf.patch(model)
    block = bf.shard(model.layers[0])
    assert block.both.weight.shape == (48 // RANKS, 8)
    assert_close(block(tokens(block)), host(tokens(block)))


def lazy_block(spec, stored):
    path = str(FOLDER / f"lazy-{RANK}.safetensors")
    mx.save_safetensors(path, {key: stored(a) for key, a in weights(built(spec)).items()})
    block = bf.build(spec)
    return block.update(tree_unflatten({key: stored(a) for key, a in mx.load(path).items()}))


def peak_of_sharding(spec, stored=lambda array: array):
    block = lazy_block(spec, stored)
    assert_peak(lambda: bf.shard(block))


def peak_of_from_pretrained(model_type, layout, prefix, spec, dtype=None):
    folder = FOLDER / f"{layout}-{RANK}"
    folder.mkdir(exist_ok=True)
    width = spec.get("expert", spec)["inner_dim"]
    config = {"model_type": model_type, "hidden_size": 256, "num_hidden_layers": 1}
    is_gpt2 = model_type == "gpt2"
    config |= {"n_inner": width, "activation_function": "relu"} if is_gpt2 else {}
    config |= {} if is_gpt2 else {"intermediate_size": width}
    if "quantization" in spec:
        config["quantization"] = spec["quantization"]
    (folder / "config.json").write_text(json.dumps(config))
    bf.save(built(spec), path := folder / "model.safetensors", layout=layout, prefix=prefix)
    largest = max(array.nbytes for array in mx.load(str(path)).values())
    block = assert_peak(lambda: bf.from_pretrained(folder, dtype=dtype, shard=True), largest)
    whole = bf.from_pretrained(folder, dtype=dtype)
    for key, array in weights(block).items():
        assert mx.array_equal(array, share_of(weights(whole)[key], array.shape)), key
    assert_close(block(tokens(block, 1)), whole(tokens(block, 1)))


def peak_of_computed_tensors():
    """GGUF's tensors are decoded, and an adapter is added, as soon as they are asked for."""
    (folder := FOLDER / f"gguf-{RANK}").mkdir()
    from formats.gguf_files import layer_tensors, metadata_for, write_gguf

    tensors = layer_tensors(kinds=("Q8_0", "Q4_K", "Q6_K"), inner=2048)
    file = write_gguf(folder / "m.gguf", "llama", metadata_for(inner=2048), tensors)
    factors = {"A": mx.full((2, 256), 0.1), "B": mx.full((2048, 2), 0.1)}
    factors = {f"{MLP}.gate_proj.lora_{part}.weight": one for part, one in factors.items()}
    mx.save_safetensors(str(folder / "adapter_model.safetensors"), factors)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    for adapter in (None, folder):
        load = partial(bf.from_pretrained, file, dtype="float32", adapter=adapter)
        # One stored tensor, and the pieces that it is computed from.
        block, whole = assert_peak(partial(load, shard=True), 2 * 4 * 256 * 2048), load()
        for key, array in weights(block).items():
            assert mx.array_equal(array, share_of(weights(whole)[key], array.shape)), key
        with patch.object(GGUFTensor, "values", autospec=True, side_effect=GGUFTensor.values) as f:
            load(shard=True)
        assert len(f.call_args_list) == (2 if adapter else 1)


def ranks_with_different_checkpoints_take_rank_zeros():
    folder = FOLDER / f"different-{RANK}"
    folder.mkdir()
    config = {"model_type": "llama", "hidden_size": 8, "intermediate_size": 24, "mlp_bias": True}
    (folder / "config.json").write_text(json.dumps(config))
    spec = RESIDUAL | {"ffn": GATED, "norm": {"type": "rms", "eps": 1e-6}, "placement": "pre"}
    bf.save(built(spec, RANK), folder / "model.safetensors", layout="llama", prefix=MLP)
    with pytest.warns(UserWarning, match="now all use rank 0's"):
        block = bf.from_pretrained(folder, residual=True, shard=True)
    assert_close(block(tokens(block)), built(spec)(tokens(block)))


def assert_peak(make, largest=None):
    """`make` must keep its share of the weights, and hold little but one tensor besides."""
    mx.synchronize()
    start = mx.get_active_memory()
    mx.reset_peak_memory()
    block = make()
    mx.eval(block.parameters())
    mx.synchronize()
    held, peak = mx.get_active_memory() - start, mx.get_peak_memory() - start
    sizes = [array.nbytes for array in weights(bf.build(block.spec)).values()]
    share = sum(sizes) / RANKS
    assert share <= held <= 1.05 * share, (held, share)
    # Stacking a share of each expert holds that share twice.
    allowed = max(largest or max(sizes), max(sizes) / RANKS)
    assert peak <= 1.05 * (share + allowed), (peak, share, allowed)
    return block


MLP = "model.layers.0.mlp"
MIXTRAL = MOE | {"num_experts": 8, "router_bias": False, "expert": LARGE | {"inner_dim": 512}}
CHECKPOINTS = {
    "usual": ("llama", "llama", MLP, LARGE),
    "cast": ("llama", "llama", MLP, LARGE, "bfloat16"),
    "quantized": ("llama", "llama", MLP, LARGE | {"quantization": {"group_size": 32}}),
    "fused": ("phi3", "phi3", MLP, LARGE),
    "transposed": ("gpt2", "gpt2", "h.0.mlp", PLAIN | {"dim": 256, "inner_dim": 2048}),
    "per expert": ("mixtral", "mixtral", MLP, MIXTRAL),
    "stacked and fused": ("mixtral", "mixtral-stacked", MLP, MIXTRAL),
}
CASES = {
    **{name: partial(same_output_and_gradients, spec, 5) for name, spec in SPECS.items()},
    "tokens sorted by expert": partial(same_output_and_gradients, SHARED, 40),
    **{f"loading, {k}": partial(peak_of_from_pretrained, *v) for k, v in CHECKPOINTS.items()},
    "peak": partial(peak_of_sharding, LARGE),
    "peak, transposed": partial(peak_of_sharding, LARGE, mx.transpose),
    "peak, experts": partial(peak_of_sharding, MOE | {"expert": LARGE | {"inner_dim": 512}}),
} | {
    case.__name__: case
    for case in (
        long_sequences_run_in_parts,
        bias_is_added_once,
        trains_like_the_whole_block,
        compiles_and_has_forward_derivatives,
        keeps_dtypes_mode_and_what_is_frozen,
        ranks_seeded_differently_take_rank_zeros_weights,
        one_differing_number_is_noticed,
        sharding_again_changes_nothing,
        refusals_leave_the_block_unchanged,
        a_share_must_be_whole_groups,
        what_must_come_first_is_an_error_afterwards,
        a_patched_block_with_a_fused_layer,
        ranks_with_different_checkpoints_take_rank_zeros,
        peak_of_computed_tensors,
    )
}

if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    failures = {}
    for name in sys.argv[2:] or CASES:
        try:
            CASES[name]()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    (FOLDER / f"rank-{RANK}-of-{RANKS}.json").write_text(json.dumps(failures))
