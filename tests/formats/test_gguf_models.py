"""The spec of a model in GGUF, and the model through each way of loading."""

import json
from pathlib import Path

import gguf
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import yaml
from cli.support import cli
from families.upstream import assert_computes as assert_as_seen
from families.upstream import layers_in, observe_block, tiny_model
from formats.gguf_cases import CASES, config_of
from formats.gguf_files import (
    DIM,
    INNER,
    X,
    assert_computes,
    floats,
    gated,
    gelu_tanh,
    layer_tensors,
    metadata_for,
    random_tensor,
    weights_of,
    write_gguf,
    write_llama,
)
from sharding.test_sharding import launch

import blockforge as bf
from blockforge.checkpoint.agreement import spec_differences
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.plan import plan_block
from blockforge.config.parse import parse_spec
from blockforge.families.catalog import all_families
from blockforge.families.layers import stacks_of
from blockforge.formats.opening import open_tensors

# The headers that llama.cpp's converter wrote; gguf_sweep.py has compared their blocks' numbers.
CONVERSIONS = json.loads(Path(__file__).with_name("gguf_conversions.json").read_text())
SPEC = {"type": "gated", "dim": DIM, "inner_dim": INNER, "activation": "silu", "bias": False}
SPEC |= {"dtype": "float32"}


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")


def write_conversion(path, case, values=None, architecture=None, **changes):
    """A file with the converter's header, and with zeros for any values that are not given."""
    recorded, tensors = CONVERSIONS[case], {}
    for name, _, shape in (one.partition(":") for one in recorded["tensors"].split()):
        zeros = np.zeros([int(size) for size in shape.split("x")])
        tensors[name] = floats((values or {}).get(name, zeros))
    stated = (recorded["metadata"] | changes).items()
    metadata = {f".{key}": value for key, value in stated if value is not None}
    return write_gguf(path, architecture or recorded["architecture"], metadata, tensors)


def spec_or_none(layer, residual):
    try:
        return layer.spec(residual)
    except bf.BlockforgeError:
        return None


@pytest.mark.parametrize("case", CASES)
def test_the_spec_is_that_of_the_model_that_was_converted(case, tmp_path):
    model = OpenModel(open_tensors(write_conversion(tmp_path / "m.gguf", case)))
    stacks = stacks_of(config_of(case).to_dict())
    for ours, theirs in zip(model.stacks.values(), stacks.values(), strict=True):
        for layer, original in zip(ours, theirs, strict=True):
            has_residual = spec_or_none(original, True) is not None
            assert (spec_or_none(layer, True) is not None) == has_residual
            spec, expected = model.spec_of(layer, has_residual), original.spec(has_residual)
            if has_residual:  # the converter adds the offset to the weight
                expected = expected.replace(norm={"offset": 0})
            assert not list(spec_differences(spec, expected))
            assert spec.parameter_shapes() == expected.parameter_shapes()
            plan_block(model, spec, model.prefix_of(layer, spec))


@pytest.mark.parametrize(
    "case", ["bert", "gemma2", "glm4", "olmo2", "phi3", "seed_oss", "t5-gated", "nemotron"]
)
def test_a_residual_block_is_that_of_transformers(case, tmp_path):
    model = tiny_model(config_of(case))
    by_name = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(by_name[CONVERSIONS[case]["architecture"]], 2)
    values = {}
    for name, tensor in model.state_dict().items():
        offset = case in ("gemma2", "nemotron") and name.endswith("norm.weight")
        values[names.get_name(name.removeprefix("bert."), (".weight", ".bias"))] = tensor + offset
    path = write_conversion(tmp_path / "m.gguf", case, values)
    stack = "encoder" if model.config.is_encoder_decoder else None
    block = bf.from_pretrained(path, 1, residual=True)
    layers, run = layers_in(model, stack)
    assert_as_seen(
        block, observe_block(layers[1], run, block.spec.placement in ("pre", "sandwich"))
    )


def test_each_architecture_is_named_as_in_gguf():
    ours = {name.removeprefix("gguf/") for name in all_families() if name.startswith("gguf/")}
    # llama.cpp has these, and the gguf package does not yet.
    newer = {"bailingmoe3", "deepseek32", "laguna", "mellum", "minimax-01", "minimax-m3"}
    newer |= {"granite_swa", "muse-glimmer"}
    assert ours - set(gguf.MODEL_ARCH_NAMES.values()) <= newer


def spec_of(path, layer=1, **options):
    return bf.from_pretrained(path, layer, **options).spec


def test_a_t5_encoder_keeps_its_last_projection_in_float32(tmp_path):
    tensors = layer_tensors("enc.blk.0", ["Q5_K", "Q5_K", "Q6_K"])
    path = write_gguf(tmp_path / "m.gguf", "t5encoder", metadata_for(), tensors)
    expected = gated(*weights_of(tensors, "enc.blk.0"), activation=gelu_tanh)
    assert_computes(bf.load_blocks(path, dtype="float32")["enc.blk.0"], expected)
    by_hand = bf.build(SPEC | {"activation": "gelu_tanh", "dtype": None})
    for block in (bf.from_pretrained(path), bf.load_weights(by_hand, path, "enc.blk.0")):
        assert block(mx.array(X, mx.float16)).dtype == mx.float32
        assert_computes(block, expected, 2e-3)


def test_each_layer_has_its_own_width_and_those_that_predict_tokens_are_left(tmp_path):
    widths, tensors = [64, 32, 32], {}
    for layer, width in enumerate(widths):
        tensors |= layer_tensors(f"blk.{layer}", inner=width)
    tensors["blk.2.nextn.enorm.weight"] = floats(np.ones(DIM))
    metadata = metadata_for(3, widths, nextn_predict_layers=1)
    blocks = bf.load_blocks(write_gguf(tmp_path / "m.gguf", "qwen3", metadata, tensors))
    assert {prefix: one.spec.inner_dim for prefix, one in blocks.items()} == {
        "blk.0": 64,
        "blk.1": 32,
    }
    assert list(blocks.left) == ["blk.2"]


@pytest.mark.parametrize(("architecture", "kind"), [("deci", "gated"), ("nemotron_h", "plain")])
def test_a_layer_of_width_0_has_no_ffn(architecture, kind, tmp_path):
    tensors = layer_tensors("blk.1", inner=32) | {"blk.0.attn_norm.weight": floats(np.ones(DIM))}
    if kind == "plain":
        del tensors["blk.1.ffn_gate.weight"], tensors["blk.1.ffn_norm.weight"]
    path = write_gguf(tmp_path / "m.gguf", architecture, metadata_for(2, [0, 32]), tensors)
    blocks = bf.load_blocks(path, residual=True)
    assert {prefix: one.ffn.spec.type for prefix, one in blocks.items()} == {"blk.1": kind}


def test_a_stored_float32_gives_the_decimal_that_was_meant(tmp_path):
    write_llama(tmp_path / "m.gguf")
    assert spec_of(tmp_path, residual=True).norm.eps == 1e-5


def test_step_clamps_its_experts_and_its_shared_ffn_apart(tmp_path):
    limits = {"swiglu_clamp_exp": [0.0, 7.0], "swiglu_clamp_shexp": [0.0, 0.0]}
    spec = spec_of(write_conversion(tmp_path / "a", "dots1", None, "step35", **limits))
    assert (spec.expert.clamp, spec.expert.clamp_on, spec.shared.clamp) == (7, "activation", None)
    limits = {"swiglu_clamp_exp": [0.0, 0.0], "swiglu_clamp_shexp": [0.0, 16.0]}
    spec = spec_of(write_conversion(tmp_path / "b", "dots1", None, "step35", **limits))
    assert (spec.expert.clamp, spec.shared.clamp) == (None, 16)


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("deepseek_v3", {"expert_count": 256, "expert_group_count": None}, "within groups"),
        ("deepseek_v3", {"expert_gating_func": 9}, "neither a softmax"),
        ("deepseek_v3", {"expert_used_count": None}, "gives no value for .*expert_used_count"),
        ("mixtral", {"swiglu_clamp_exp": [7.0, 7.0]}, "the config has swiglu_clamp_exp"),
        ("llama", {"hidden_activation": "relu"}, "the config has hidden_activation"),
        ("gemma3n_text", {"activation_sparsity_scale": [-np.inf, 1.64]}, "only the largest"),
    ],
)
def test_what_no_entry_expresses_is_refused(case, changes, cause, tmp_path):
    with pytest.raises(bf.BlockforgeError, match=cause):
        spec_of(write_conversion(tmp_path / "m.gguf", case, **changes))


def rms_norm(x, weight):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weight


@pytest.mark.parametrize("architecture", ["gemma", "brand-new"])
def test_a_spec_written_by_hand_cannot_add_the_offset_again(architecture, tmp_path):
    tensors = layer_tensors(kinds=["Q8_0"] * 3)
    path = write_gguf(tmp_path / "m.gguf", architecture, metadata_for(), tensors)
    ffn = {"type": "gated", "inner_dim": INNER, "activation": "gelu_tanh", "bias": False}
    spec = parse_spec(
        {"type": "residual", "dim": DIM, "dtype": "float32", "ffn": ffn}
        | {"norm": {"type": "rms", "eps": 1e-5}}
    )
    with pytest.raises(bf.BlockforgeError, match=r"llama\.cpp.* remove `offset`"):
        bf.load_weights(bf.build(spec.replace(norm={"offset": 1})), path, "blk.0")
    arrays = {name: mx.array(tensor.floats) for name, tensor in tensors.items()}
    with pytest.raises(bf.BlockforgeError, match=r"llama\.cpp.* remove `offset`"):
        bf.sanitize(bf.build(spec.replace(norm={"offset": 1})), arrays, {"": "blk.0"})
    assert "norm.weight" in bf.sanitize(bf.build(spec), arrays, {"": "blk.0"})
    normed = rms_norm(X, tensors["blk.0.ffn_norm.weight"].floats)
    expected = X + gated(*weights_of(tensors), normed, gelu_tanh)
    assert_computes(bf.load_weights(bf.build(spec), path, "blk.0"), expected)


def test_an_unknown_architecture_is_refused_by_name_and_loads_by_hand(tmp_path):
    tensors = layer_tensors("blk.3", ["Q4_0"] * 3)
    path = write_gguf(tmp_path / "m.gguf", "brand-new", {}, tensors)
    for load in (bf.from_pretrained, bf.load_blocks):
        with pytest.raises(
            bf.BlockforgeError, match=r"not in the table.*load_weights.*'brand-new'"
        ):
            load(path)
    block = bf.load_weights(bf.build(SPEC), path, "blk.3")
    assert_computes(block, gated(*weights_of(tensors, "blk.3")))


@pytest.mark.parametrize("config_is", ["beside", "inside", "absent"])
def test_a_diffusion_model_keeps_its_own_names_and_config(config_is, tmp_path):
    shapes = {"0.proj": (4 * DIM, DIM), "2": (DIM, 4 * DIM)}
    prefix, tensors = "model.diffusion_model.transformer_blocks.0.ff", {}
    for name, shape in shapes.items():
        tensors[f"{prefix}.net.{name}.weight"] = random_tensor(shape, "Q4_K")
        tensors[f"{prefix}.net.{name}.bias"] = random_tensor(shape[:1])
    config = {"_class_name": "LTXVideoTransformer3DModel", "num_layers": 1}
    config = json.dumps(config | {"num_attention_heads": 4, "attention_head_dim": DIM // 4})
    metadata = {"config": config} if config_is == "inside" else {}
    path = write_gguf(tmp_path / "m.gguf", "ltxv", metadata, tensors)
    if config_is == "beside":
        (tmp_path / "config.json").write_text(config)
    if config_is == "absent":
        with pytest.raises(bf.BlockforgeError, match=r"Put the model's config\.json.*'ltxv'"):
            bf.from_pretrained(path)
        spec = {"type": "plain", "dim": DIM, "activation": "gelu_tanh", "dtype": "float32"}
        block = bf.load_weights(bf.build(spec), path, prefix)
    else:
        block = bf.from_pretrained(path, dtype="float32")
    first, first_bias, last, last_bias = (one.floats for one in tensors.values())
    assert_computes(block, gelu_tanh(X @ first.T + first_bias) @ last.T + last_bias)


class Port(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layers = [bf.build(spec) for _ in range(2)]


def test_sanitize_and_audit(tmp_path):
    tensors = write_llama(path := tmp_path / "m.gguf")
    for activation in ("silu", "relu"):
        port = Port(SPEC | {"activation": activation})
        weights = bf.sanitize(port, path, {"layers.*": "blk.*"})
        assert np.array_equal(weights["blk.1.ffn_norm.weight"], tensors["blk.1.ffn_norm.weight"][0])
        port.load_weights([item for item in weights.items() if item[0].startswith("layers")])
        report = bf.audit(port, path)
        assert [row.upstream for row in report.rows] == ["blk.0", "blk.1"]
        assert bool(report) == (activation == "silu")
        if report:
            assert_computes(port.layers[1], gated(*weights_of(tensors, "blk.1")))


def test_what_import_prints_is_valid_for_the_file(tmp_path):
    path = write_conversion(tmp_path / "m.gguf", "deepseek_v3")
    printed = cli("import", path, "--all", "--residual").out
    assert [one["layout"] for one in yaml.safe_load(printed)["blocks"]] == ["gguf", "gguf"]
    (specs := tmp_path / "model.yaml").write_text(printed)
    assert cli("validate", specs, "--checkpoint", path).status == 0
    specs.write_text(printed.replace("sigmoid", "softmax"))
    assert "is softmax, but" in cli("validate", specs, "--checkpoint", path).out


def test_a_loaded_block_is_saved_with_its_codes(tmp_path):
    tensors = write_llama(tmp_path / "m.gguf", ["Q5_K", "Q4_0", "MXFP4"])
    bf.save(bf.from_pretrained(tmp_path, dtype="float32"), tmp_path / "ffn.safetensors")
    assert_computes(bf.load(tmp_path / "ffn.safetensors"), gated(*weights_of(tensors)))


ON_EACH_RANK = """
import sys, mlx.core as mx, numpy as np, blockforge as bf
block = bf.from_pretrained(sys.argv[1], 1, dtype="float32", shard=True)
y = block(mx.array(np.load(sys.argv[1] + "/x.npy")))
np.savez(f"{sys.argv[1]}/{mx.distributed.init().rank()}", y=y, scales=block.up_proj.scales)
"""


def test_each_rank_loads_its_share(tmp_path):
    tensors = write_llama(tmp_path / "m.gguf", ["Q4_K", "Q5_K", "Q6_K"])
    np.save(tmp_path / "x.npy", X)
    (script := tmp_path / "rank.py").write_text(ON_EACH_RANK)
    output, expected = launch(2, script, tmp_path), gated(*weights_of(tensors, "blk.1"))
    for rank in (tmp_path / "0.npz", tmp_path / "1.npz"):
        assert rank.exists(), output
        with np.load(rank) as result:
            assert result["scales"].shape == (INNER // 2, DIM // 32)
            assert np.abs(result["y"] - expected).max() <= 1e-5 * np.abs(expected).max()


def test_an_absent_layer_is_named_as_the_others_are(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "llama", metadata_for(layers=2), layer_tensors())
    with pytest.raises(bf.BlockforgeError, match=r"under the prefix 'blk\.1'"):
        bf.from_pretrained(path, layer=1)
