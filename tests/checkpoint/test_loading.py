import threading

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from checkpoint.support import (
    GATED,
    MOE,
    PLAIN,
    PREFIX,
    RESIDUAL,
    WIDE,
    bits,
    refusal,
    tensors_for,
    under,
    write,
    write_json,
    write_llama,
)
from mlx.utils import tree_flatten
from safetensors.numpy import save_file

import blockforge as bf
from blockforge.backend import parameters_of


def run(block, *x):
    return block(mx.array(x, mx.float32)).tolist()


@pytest.mark.parametrize("source", ["", "model-1.safetensors", "model.safetensors.index.json"])
@pytest.mark.parametrize("dot", ["", "."])
def test_a_folder_a_file_or_an_index(tmp_path, source, dot):
    tensors = write_llama(tmp_path)
    block = bf.load_weights(bf.build(GATED), tmp_path / source, f"model.layers.1.mlp{dot}")
    assert bits(block) == bits(under("model.layers.1.mlp", tensors))
    assert not block.training


def test_only_the_layers_shards_are_opened(tmp_path):
    tensors = write_llama(tmp_path)
    (tmp_path / "model-1.safetensors").write_text("damaged")
    (tmp_path / "model-2.safetensors").unlink()
    assert bits(bf.load_weights(bf.build(GATED), tmp_path, PREFIX)) == bits(under(PREFIX, tensors))


def test_only_the_layers_tensors_are_read(tmp_path):
    large = {"embed.weight": np.zeros(2**22, np.float32)}
    path = write(tmp_path / "w.safetensors", tensors_for(GATED, PREFIX) | large)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    bf.load_weights(bf.build(GATED), path, PREFIX)
    assert mx.get_peak_memory() - before < 2**20


def test_shards_without_an_index(tmp_path):
    tensors = write_llama(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    assert bits(bf.load_weights(bf.build(GATED), tmp_path, PREFIX)) == bits(under(PREFIX, tensors))
    write(tmp_path / "copy.safetensors", tensors)
    assert "is in both copy.safetensors and" in refusal(GATED, tmp_path, PREFIX)


def test_links_as_in_the_hubs_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    tensors = write_llama(blobs)
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / f"{number:040x}"))
    for source in (snapshot, snapshot / "model-0.safetensors"):
        assert bits(bf.from_pretrained(source, 0)) == bits(under(PREFIX, tensors))


def test_a_diffusers_pipeline(tmp_path):
    (tmp_path / "transformer").mkdir()
    write_json(tmp_path / "model_index.json", {})
    write_json(tmp_path / "transformer/config.json", {})
    write(tmp_path / "single-file.safetensors", {"other": mx.ones(1)})
    tensors = tensors_for(PLAIN)
    renamed = {
        "ff." + key.replace("proj_in", "net.0.proj").replace("proj_out", "net.2"): tensor
        for key, tensor in tensors.items()
    }
    write(tmp_path / "transformer/diffusion_pytorch_model.safetensors", renamed)
    assert bits(bf.load_weights(bf.build(PLAIN), tmp_path, "ff")) == bits(tensors)


def test_weights_are_contiguous_and_free_of_the_file_and_the_thread(tmp_path):
    weight = np.arange(96, dtype=np.float32).reshape(8, 12)
    stored = {"c_fc.weight": weight, "c_proj.weight": weight.T.copy()}
    path = write(tmp_path / "w.safetensors", stored)
    block = bf.load_weights(bf.build(PLAIN, bias=False), path, layout="gpt2")
    path.write_bytes(bytes(path.stat().st_size))
    seen = []
    thread = threading.Thread(target=lambda: seen.append(np.asarray(block.proj_in.weight)))
    thread.start(), thread.join()
    assert seen[0].flags.c_contiguous and np.array_equal(seen[0], weight.T)


@pytest.mark.parametrize(
    "asked, expected", [(None, "bfloat16"), ("float32", "float32"), ("float16", "float16")]
)
def test_the_checkpoints_dtype_is_kept_unless_one_was_asked_for(tmp_path, asked, expected):
    path = write(tmp_path / "w.safetensors", tensors_for(RESIDUAL, dtype=mx.bfloat16))
    block = bf.load_weights(bf.build(RESIDUAL, dtype=asked), path)
    assert {array.dtype for array in parameters_of(block).values()} == {getattr(mx, expected)}
    assert block.spec.dtype == expected


def test_a_dtype_from_one_checkpoint_does_not_round_the_next(tmp_path):
    block, tensors = bf.build(GATED), tensors_for(GATED)
    bf.load_weights(block, write(tmp_path / "a.safetensors", tensors_for(GATED, dtype=mx.float16)))
    assert bits(bf.load_weights(block, write(tmp_path / "b.safetensors", tensors))) == bits(tensors)


def test_what_is_pinned_to_float32_is_never_rounded(tmp_path):
    spec = MOE | {"selection_bias": True, "expert": GATED | {"out_dtype": "float32"}}
    tensors = tensors_for(spec)
    block = bf.load_weights(bf.build(spec, dtype="float16"), write(tmp_path / "w", tensors))
    unchanged = {key for key, value in bits(block).items() if value == bits(tensors)[key]}
    assert unchanged == {"router.selection_bias", "experts.down_proj.weight"}


def test_values_too_large_for_float16_are_refused(tmp_path):
    tensors = tensors_for(GATED) | {"up_proj.weight": mx.full((12, 8), 1e5)}
    message = refusal(GATED | {"dtype": "float16"}, write(tmp_path / "w", tensors))
    assert "up_proj.weight has values too large for float16" in message


@pytest.mark.parametrize("value", [mx.nan, mx.inf, -mx.inf])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16])
@pytest.mark.parametrize("quantization", [None, {"bits": 4}, {"mode": "mxfp4"}])
def test_nan_and_inf_are_refused_by_name(tmp_path, value, dtype, quantization):
    tensors = tensors_for(WIDE, PREFIX, dtype)
    tensors[f"{PREFIX}.up_proj.weight"][:, ::7] = value
    message = refusal(WIDE | {"quantization": quantization}, write(tmp_path / "w", tensors), PREFIX)
    assert f"NaN or inf in {PREFIX}.up_proj.weight" in message


def test_nan_in_a_router_or_in_one_expert_is_refused_by_name(tmp_path):
    bf.save(bf.build(MOE), tmp_path / "saved", layout="qwen-moe")
    for name in ("gate.weight", "experts.2.down_proj.weight"):
        tensors = mx.load(str(tmp_path / "saved"), format="safetensors")
        tensors[name][1] = mx.nan
        assert refusal(MOE, write(tmp_path / "w", tensors)).endswith(f"NaN or inf in {name}")


def test_a_selection_bias_may_switch_an_expert_off(tmp_path):
    spec = MOE | {"selection_bias": True}
    tensors = tensors_for(spec) | {"router.selection_bias": mx.array([0, -mx.inf, 0, 0])}
    block = bf.load_weights(bf.build(spec), write(tmp_path / "w", tensors))
    assert 1 not in block.route(mx.random.normal((50, 8)))[0].flatten().tolist()


def test_a_weight_that_float16_loses_is_refused_before_it_is_quantized(tmp_path):
    tensors = tensors_for(WIDE)
    tensors["up_proj.weight"][0, 0] = 1e5
    spec = WIDE | {"dtype": "float16", "quantization": {"mode": "mxfp4"}}
    assert "too large for float16" in refusal(spec, write(tmp_path / "w", tensors))


def test_float64_which_mlx_cannot_open(tmp_path):
    tensors = tensors_for(GATED)
    save_file({key: np.array(t, np.float64) for key, t in tensors.items()}, tmp_path / "w")
    assert bits(bf.load_weights(bf.build(GATED), tmp_path / "w")) == bits(tensors)


def test_a_callable_activation(tmp_path):
    tensors = tensors_for(GATED)
    block = bf.GatedFFN(8, inner_dim=12, gate_activation=mx.tanh)
    assert bits(bf.load_weights(block, write(tmp_path / "w", tensors))) == bits(tensors)


def test_a_residual_block_takes_the_layers_norm(tmp_path):
    tensors = write_llama(tmp_path)
    for prefix in (PREFIX, "model.layers.0"):
        block = bf.load_weights(bf.build(RESIDUAL), tmp_path, prefix)
        assert mx.array_equal(
            block.norm.weight, tensors["model.layers.0.post_attention_layernorm.weight"]
        )
        assert bits(block.ffn) == bits(under(PREFIX, tensors))


@pytest.mark.parametrize(
    "layout, name, expected",
    [("phi3", "gate_up_proj", [2.193, 7.046]), ("diffusers", "net.0.proj", [2.858, 7.856])],
)
def test_fused_halves_are_read_in_the_layouts_order(tmp_path, layout, name, expected):
    down = "down_proj" if layout == "phi3" else "net.2"
    tensors = {f"{name}.weight": [[1.0], [2.0], [3.0], [4.0]], f"{down}.weight": mx.eye(2)}
    block = bf.build(GATED, dim=1, inner_dim=2, dim_out=2)
    bf.load_weights(block, write(tmp_path / "w", tensors), layout=layout)
    assert run(block, 1) == pytest.approx(expected, abs=1e-3)


def test_interleaved_halves(tmp_path):
    tensors = {
        "router.weight": [[1.0]],
        "experts.gate_up_proj": [[[1.0, 2.0, 3.0, 4.0]]],
        "experts.down_proj": mx.eye(2)[None],
    }
    expert = GATED | {"dim": 1, "inner_dim": 2, "dim_out": 2}
    block = bf.build(MOE | {"num_experts": 1, "top_k": 1, "expert": expert})
    bf.load_weights(block, write(tmp_path / "w", tensors), layout="gpt-oss")
    assert run(block, 1) == pytest.approx([1.462, 11.431], abs=1e-3)


@pytest.mark.parametrize("form", ["separate", "stacked", "switch_mlp"])
def test_experts_in_each_form(tmp_path, form):
    ours = tensors_for(MOE)
    experts = under("experts", ours)
    if form == "separate":
        stored = {f"experts.{n}.{key}": t[n] for key, t in experts.items() for n in range(4)}
    elif form == "stacked":
        both = mx.concatenate([experts["gate_proj.weight"], experts["up_proj.weight"]], 1)
        stored = {"experts.gate_up_proj": both, "experts.down_proj": experts["down_proj.weight"]}
    else:
        stored = {f"switch_mlp.{key}": tensor for key, tensor in experts.items()}
    path = write(tmp_path / "w", stored | {"gate.weight": ours["router.weight"]})
    layout = "qwen-moe-stacked" if form == "stacked" else None
    assert bits(bf.load_weights(bf.build(MOE), path, layout=layout)) == bits(ours)


NAMES = {"gate_proj": "g", "up_proj": "u", "down_proj": "d"}


@pytest.fixture
def renamed(tmp_path):
    tensors = tensors_for(GATED)
    stored = {f"net.ff.{NAMES[key[:-7]]}.weight": tensor for key, tensor in tensors.items()}
    stored |= {"net.ln.gamma": mx.arange(8.0), "net.attention.weight": mx.ones(1)}
    return tensors, stored, write(tmp_path / "w", stored)


@pytest.mark.parametrize(
    "prefix, key_map",
    [
        ("net.ff", NAMES),
        ("net.ff", {stored: key for key, stored in NAMES.items()}),
        ("net.ff", {f"{key}.weight": f"{stored}.weight" for key, stored in NAMES.items()}),
        ("net", {key: f"ff.{stored}" for key, stored in NAMES.items()}),
        (None, {key: f"net.ff.{stored}" for key, stored in NAMES.items()}),
    ],
)
def test_key_map(renamed, prefix, key_map):
    tensors, _, path = renamed
    assert bits(bf.load_weights(bf.build(GATED), path, prefix, key_map=key_map)) == bits(tensors)


def test_key_map_reaches_a_norm_outside_the_prefix(renamed):
    tensors, _, path = renamed
    key_map = {f"ffn.{key}": stored for key, stored in NAMES.items()}
    block = bf.build(RESIDUAL)
    bf.load_weights(block, path, "net.ff", key_map=key_map | {"norm.weight": "net.ln.gamma"})
    assert bits(block.ffn) == bits(tensors) and block.norm.weight.tolist() == list(range(8))


def test_key_map_for_the_norm_alone(tmp_path):
    path = write(tmp_path / "w", tensors_for(GATED, "mlp") | {"odd.weight": mx.arange(8.0)})
    block = bf.load_weights(bf.build(RESIDUAL), path, "mlp", key_map={"norm": "odd"})
    assert block.norm.weight.tolist() == list(range(8))


def test_key_map_for_separate_experts(tmp_path):
    ours = tensors_for(MOE)
    stored = {
        f"e{n}.{NAMES[key[:-7]]}.weight": tensor[n]
        for key, tensor in under("experts", ours).items()
        for n in range(4)
    }
    path = write(tmp_path / "w", stored | {"router.weight": ours["router.weight"]})
    key_map = {f"experts.{key}": f"e{{expert}}.{name}" for key, name in NAMES.items()}
    assert bits(bf.load_weights(bf.build(MOE), path, key_map=key_map)) == bits(ours)


def test_key_map_mistakes(renamed):
    _, stored, path = renamed
    assert "did you mean 'gate_proj'" in refusal(GATED, path, "net.ff", key_map={"gate_prj": "g"})
    message = refusal(GATED, path, "net.ff", key_map=NAMES | {"up_proj": "g"})
    assert "'net.ff.g.weight' to both" in message
    write(path, stored | {"net.ff.d.bias": mx.ones(8)})
    assert "no place for net.ff.d.bias" in refusal(GATED, path, "net.ff", key_map=NAMES)


def test_key_map_in_a_layer_whose_ffn_has_no_module(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 12)
    layer.ln2.weight = mx.arange(8.0)
    stored = dict(tree_flatten(layer.parameters()))
    names = {"proj_in": "linear1", "proj_out": "linear2"}
    block = bf.load_weights(bf.build(PLAIN), write(tmp_path / "w", stored), key_map=names)
    assert bits(block.proj_out) == bits(layer.linear2)
    block = bf.build(RESIDUAL | {"ffn": PLAIN, "norm": {"type": "layer", "eps": 1e-5}})
    key_map = {f"ffn.{key}": name for key, name in names.items()} | {"norm": "ln2"}
    assert bits(bf.load_weights(block, tmp_path / "w", key_map=key_map).norm) == bits(layer.ln2)
    path = write(tmp_path / "w", stored | {"ffn_layernorm.weight": mx.ones(12)})
    assert "no place for ffn_layernorm.weight" in refusal(PLAIN, path, key_map=names)


def test_key_map_does_not_undo_a_transposition(tmp_path):
    spec = PLAIN | {"dim": 2, "inner_dim": 2, "bias": False}
    stored = {"h.0.mlp.c_fc.weight": [[1.0, 3.0], [2.0, 4.0]], "h.0.mlp.c_proj.weight": mx.eye(2)}
    path, names = write(tmp_path / "w", stored), {"proj_in": "c_fc", "proj_out": "c_proj"}
    assert "state the layout" in refusal(spec, path, "h.0.mlp", key_map=names)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    block = bf.load_weights(bf.build(spec), path, "h.0.mlp", key_map=names)
    assert block.proj_in.weight.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    "layout, gate, up",
    [
        ("phi3", [1, 2], [3, 4]),
        ("up-first", [3, 4], [1, 2]),
        ("interleaved", [1, 3], [2, 4]),
        ("interleaved-up-first", [2, 4], [1, 3]),
    ],
)
def test_key_map_for_a_fused_tensor_in_any_order(tmp_path, layout, gate, up):
    spec = GATED | {"dim": 1, "inner_dim": 2}
    path = write(tmp_path / "w", {"a.weight": mx.arange(1.0, 5)[:, None], "b.weight": [[1.0, 1]]})
    names = {"gate_proj": "a", "up_proj": "a", "down_proj": "b"}
    assert "to both gate_proj.weight and up_proj.weight" in refusal(spec, path, key_map=names)
    block = bf.load_weights(bf.build(spec), path, layout=layout, key_map=names)
    assert [block[name].weight[:, 0].tolist() for name in ("gate_proj", "up_proj")] == [gate, up]


T5 = {"type": "plain", "activation": "relu", "dim": 1, "inner_dim": 1, "bias": False}


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(
    "stored, asked, result",
    [
        (mx.float16, None, 90000),
        (mx.float32, "float16", 90000),
        (mx.float16, "bfloat16", 90112),
        (mx.bfloat16, None, 90112),
    ],
)
def test_t5_weights_never_overflow_float16(tmp_path, stored, asked, result, residual, both_ways):
    weights = {"DenseReluDense.wi": [[300]], "DenseReluDense.wo": [[300]], "layer_norm": [1]}
    path = write(tmp_path / "w", {f"{k}.weight": mx.array(v, stored) for k, v in weights.items()})
    block = bf.build(RESIDUAL | {"ffn": T5} if residual else T5, dtype=asked)
    bf.load_weights(block, path, "DenseReluDense")
    is_wide = result == 90000
    bf.save(block, tmp_path / "saved")
    again = bf.build(RESIDUAL | {"ffn": T5} if residual else T5, dtype=asked)
    for one in (block, bf.load(tmp_path / "saved"), bf.load_weights(again, tmp_path / "saved")):
        y = one(mx.ones(1, mx.float16 if is_wide else mx.bfloat16))
        assert y.dtype == (mx.float32 if is_wide else mx.bfloat16)
        assert y.item() == result + (residual and is_wide)
        assert bool((one.spec.ffn if residual else one.spec).out_dtype) == is_wide


def test_a_t5_preset_is_widened_under_any_names(tmp_path):
    block = bf.build("t5-small", dim=1, inner_dim=1)
    weights = dict.fromkeys(["proj_in.weight", "proj_out.weight"], mx.array([[300]], mx.float16))
    bf.load_weights(block, write(tmp_path / "w", weights))
    assert block(mx.ones(1, mx.float16)).item() == 90000


def test_a_failed_load_does_not_widen(tmp_path):
    path = write(tmp_path / "w", {"wi.weight": [[1e6]], "wo.weight": [[1.0]]})
    assert "too large for float16" in refusal(T5 | {"dtype": "float16"}, path)


@pytest.mark.parametrize("inner_dim", [12, 2**13 + 4], ids=["small", "large"])
@pytest.mark.parametrize("spread", ["one file", "a file each", "two dtypes"])
def test_experts_of_any_size_and_in_any_files(tmp_path, inner_dim, spread):
    block = bf.build(MOE, expert={"inner_dim": inner_dim})
    block.set_dtype(mx.bfloat16), block.set_dtype(mx.float32)
    bf.save(block, tmp_path / "saved", layout="qwen-moe")
    files = {}
    for name, tensor in mx.load(str(tmp_path / "saved"), format="safetensors").items():
        is_narrow = spread == "two dtypes" and name.startswith("experts.0")
        file = name[:9] if spread == "a file each" else "model"
        files.setdefault(file, {})[name] = tensor.astype(mx.bfloat16) if is_narrow else tensor
    for file, tensors in files.items():
        write(tmp_path / f"{file}.safetensors", tensors)
    assert bits(bf.load_weights(bf.build(block.spec), tmp_path)) == bits(block)


def test_key_map_passes_over_what_is_mapped_to_none(tmp_path):
    ours, others = tensors_for(GATED), {"ff.conv.weight": mx.ones(2), "ff.scale": mx.ones(1)}
    path = write(tmp_path / "w", {f"ff.{key}": array for key, array in ours.items()} | others)
    assert "no place for ff.scale" in refusal(GATED, path, "ff", key_map={"conv": None})
    block = bf.load_weights(bf.build(GATED), path, "ff", key_map={"conv": None, "scale": None})
    assert bits(block) == bits(ours)
    assert bf.sanitize(block, path, {"": "ff"}, key_map={"conv": None, "scale": None}).keys() == {
        *ours,
        *others,
    }
