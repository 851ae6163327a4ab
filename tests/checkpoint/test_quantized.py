import json

import mlx.core as mx
import pytest
from checkpoint.support import (
    MOE,
    PREFIX,
    WIDE,
    bits,
    refusal,
    relative_error,
    tensors_for,
    write,
    write_json,
)

import blockforge as bf
from blockforge.backend import parameters_of

EIGHT_BIT_DOWN = {"overrides": {"down_proj": {"bits": 8, "group_size": 32}}}


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "mxfp8", "nvfp4"])
def test_float_weights_are_quantized_on_the_way_in(tmp_path, mode):
    tensors = tensors_for(WIDE, dtype=mx.bfloat16)
    quantization = {"mode": mode, "overrides": {"up_proj": False}}
    block = bf.build(WIDE, quantization=quantization)
    bf.load_weights(block, write(tmp_path / "w", tensors))
    expected = dict(tensors)
    for layer in ("gate_proj", "down_proj"):
        parts = mx.quantize(tensors[f"{layer}.weight"], mode=mode)
        names = [f"{layer}.{name}" for name in ("weight", "scales", "biases")]
        expected |= zip(names, parts, strict=False)
    assert bits(block) == bits(expected)


def test_an_override_survives_renaming_and_reloading(tmp_path):
    block = bf.build(WIDE, quantization=EIGHT_BIT_DOWN)
    bf.save(block, path := tmp_path / "w", layout="meta", prefix="layers.0.feed_forward")
    for loaded in (bf.load(path), bf.load_weights(bf.build(WIDE), path)):
        assert loaded.down_proj.weight.shape == (64, 32)
        assert loaded.down_proj.scales.shape == (64, 4)
        assert bits(loaded) == bits(block) and loaded.spec == block.spec


def test_packings_of_equal_shapes_are_not_mixed_up(tmp_path):
    narrow = WIDE | {"dim_out": 8, "quantization": {"bits": 8, "group_size": 32}}
    overrides = {"down_proj": narrow["quantization"]}
    wide = narrow | {"dim": 128, "quantization": {"bits": 4, "overrides": overrides}}
    block = bf.build(narrow)
    assert block.spec.parameter_shapes() == bf.build(wide).spec.parameter_shapes()
    bf.save(block, tmp_path / "saved")
    assert "is 8-bit affine in groups of 32, but" in refusal(wide, tmp_path / "saved")
    write(tmp_path / "model.safetensors", parameters_of(block))
    write_json(tmp_path / "config.json", {"quantization": narrow["quantization"]})
    assert "is 8-bit affine in groups of 32, but" in refusal(wide, tmp_path)


def test_with_no_record_of_the_packing_the_spec_must_state_it(tmp_path):
    spec = WIDE | {"quantization": {"mode": "mxfp4"}}
    block = bf.build(spec)
    path = write(tmp_path / "w", parameters_of(block))
    assert bits(bf.load_weights(bf.build(spec), path)) == bits(block)
    assert "give the spec its `quantization`" in refusal(WIDE, path)
    assert "scales is uint8" in refusal(WIDE | {"quantization": {"group_size": 32}}, path)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """By mlx-lm: one down_proj overridden, and one up_proj skipped."""
    import mlx_lm
    import transformers
    from tokenizers import Tokenizer, models

    folder = tmp_path_factory.mktemp("mlx-lm")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=8, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "float")
    words = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "float")
    exceptions = {f"{PREFIX}.down_proj": {"bits": 8, "group_size": 32}, f"{PREFIX}.up_proj": False}
    mlx_lm.convert(
        str(folder / "float"),
        str(folder / "packed"),
        quantize=True,
        quant_predicate=lambda path, _: exceptions.get(path, True),
    )
    return folder / "packed", mlx_lm.load(str(folder / "packed"))[0]


@pytest.mark.parametrize("layer", [0, 1])
def test_an_mlx_lm_checkpoint_loads_as_it_is(converted, layer):
    folder, model = converted
    theirs, x = model.layers[layer].mlp, mx.random.normal((3, 64))
    by_hand = bf.load_weights(bf.build(WIDE), folder, f"model.layers.{layer}.mlp")
    for block in (bf.from_pretrained(folder, layer), by_hand):
        assert bits(block) == bits(theirs)
        assert relative_error(block(x), theirs(x)) < 1e-5
        if layer == 0:
            packings = {"gate_proj": (64, 4, "affine"), "down_proj": (32, 8, "affine")}
            assert block.spec.packings() == packings


def test_a_spec_that_contradicts_the_checkpoint_is_told_what_to_write(converted):
    folder, model = converted
    message = refusal(WIDE | {"quantization": {"bits": 4}}, folder, PREFIX)
    assert f"{PREFIX}.down_proj is 8-bit" in message
    block = bf.build(WIDE, quantization=json.loads(message[message.index("{") :]))
    assert bits(bf.load_weights(block, folder, PREFIX)) == bits(model.layers[0].mlp)


def test_a_dtype_casts_the_scales_alone(converted):
    folder, model = converted
    block = bf.load_weights(bf.build(WIDE, dtype="float16"), folder, PREFIX)
    assert block.gate_proj.scales.dtype == block.up_proj.weight.dtype == mx.float16
    assert mx.array_equal(block.gate_proj.weight, model.layers[0].mlp.gate_proj.weight)


def test_gpt_oss_blocks_mean_what_they_do_in_transformers(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, floats = {"router.weight": mx.ones((2, 64))}, {}
    for name, rows, groups in (("gate_up_proj", 256, 2), ("down_proj", 64, 4)):
        blocks = torch.randint(0, 256, (2, rows, groups, 16), dtype=torch.uint8)
        scales = torch.randint(120, 130, (2, rows, groups), dtype=torch.uint8)
        stored |= {f"experts.{name}_blocks": blocks, f"experts.{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    spec = MOE | {"num_experts": 2, "expert": WIDE, "quantization": {"mode": "mxfp4"}}
    experts = bf.load_weights(bf.build(spec), write(tmp_path / "w", stored)).experts
    gate, up = floats["gate_up_proj"][:, ::2], floats["gate_up_proj"][:, 1::2]
    for name, expected in {
        "gate_proj": gate,
        "up_proj": up,
        "down_proj": floats["down_proj"],
    }.items():
        weight = mx.dequantize(experts[name].weight, experts[name].scales, mode="mxfp4")
        assert relative_error(weight, expected) == 0
