"""GPTQ, AWQ and compressed-tensors' integers, beside their makers' decoders."""

import json

import mlx.core as mx
import pytest
import torch
from checkpoint.support import PREFIX, WIDE, refusal, relative_error
from formats.quantizers import compressed, error_beside, from_makers, quantized, write_model

import blockforge as bf

SPEC = WIDE | {"inner_dim": 160}
# The group size and bits that gate_proj and down_proj get.
PACKINGS = {
    "gptq-4": [(32, 4), (32, 4)],
    "gptq-4-symmetric": [(64, 4), (32, 4)],  # the last of down_proj's groups is cut off
    "gptq-4-act-order": [],
    "gptq-4-narrow": [],
    "gptq-2": [(32, 2), (32, 2)],
    "gptq-3": [(32, 3), (32, 3)],
    "gptq-8-rows": [(64, 8), (32, 8)],
    "awq": [(32, 4), (32, 4)],
    "awq-narrow": [],
}


def load(folder, tensors, settings, **options):
    write_model(folder, tensors, settings, inner=160)
    return bf.from_pretrained(folder, **{"dtype": "float32"} | options)


@pytest.mark.parametrize("piece", [2**18, 500])
@pytest.mark.parametrize("case", PACKINGS)
def test_gptq_and_awq(tmp_path, monkeypatch, case, piece):
    monkeypatch.setattr("blockforge.formats.pieces.PIECE", piece)
    tensors, settings, x, expected = from_makers(case)
    block = load(tmp_path, tensors, settings)
    assert relative_error(block(x), expected) < 1e-5
    assert [p[:2] for n, p in block.spec.packings().items() if n != "up_proj"] == PACKINGS[case]


def test_the_codes_and_the_scales_are_the_stored_ones(tmp_path):
    tensors, settings, *_ = from_makers("gptq-4")
    layer = load(tmp_path, tensors, settings, dtype=None).up_proj
    assert layer.scales.dtype == layer.biases.dtype == mx.float16
    for ours, theirs in (layer.weight.view(mx.int32), "qweight"), (layer.scales, "scales"):
        assert mx.array_equal(ours.T, mx.array(tensors[f"{PREFIX}.up_proj.{theirs}"]))
    bf.save(block := bf.from_pretrained(tmp_path), tmp_path / "saved")
    assert bf.load(tmp_path / "saved").spec == block.spec


def in_second_format(tensors):
    return {n: t + 0x11111111 if n.endswith("qzeros") else t for n, t in tensors.items()}


@pytest.mark.parametrize("field", ["checkpoint_format", "format"])
def test_gptqs_second_format_stores_the_zeros_as_they_are(tmp_path, field):
    tensors, settings, x, expected = from_makers("gptq-4")
    block = load(tmp_path, in_second_format(tensors), settings | {field: "gptq_v2"})
    assert relative_error(block(x), expected) < 1e-5


def test_a_zero_of_0_is_stored_as_the_largest_code(tmp_path):
    tensors, settings, *_ = from_makers("gptq-4")
    tensors[f"{PREFIX}.up_proj.qzeros"].fill_(-1)
    assert not load(tmp_path, tensors, settings).up_proj.biases.any()


def test_the_order_of_the_columns_is_read_whatever_the_config_says(tmp_path):
    tensors, settings, x, expected = from_makers("gptq-4-act-order")
    block = load(tmp_path, tensors, settings | {"desc_act": False})
    assert relative_error(block(x), expected) < 1e-5
    tensors, settings, *_ = from_makers("gptq-4")
    assert load(tmp_path, tensors, settings | {"desc_act": True}).spec.quantization.bits == 4


def test_gptqs_settings_may_be_in_its_own_file(tmp_path):
    tensors, settings, x, expected = from_makers("gptq-4")
    del settings["quant_method"]
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    assert relative_error(load(tmp_path, tensors, None)(x), expected) < 1e-5


def test_gptqmodel_may_give_a_layer_its_own_bits(tmp_path):
    tensors, settings, *_ = from_makers("gptq-4")
    tensors |= {n: t for n, t in from_makers("gptq-8-rows")[0].items() if "down_proj" in n}
    dynamic = {r"+:.*down_proj": {"bits": 8, "group_size": -1}}
    packings = load(tmp_path, tensors, settings | {"dynamic": dynamic}).spec.packings()
    assert [packing.bits for packing in packings.values()] == [4, 4, 8]


@pytest.mark.parametrize("case", ["awq", "gptq-4-symmetric", "second format", "gptq-4"])
def test_without_a_config_only_what_is_certain_loads(tmp_path, case):
    tensors, _, x, expected = from_makers(case.replace("second format", "gptq-4-symmetric"))
    tensors = in_second_format(tensors) if case == "second format" else tensors
    if case == "gptq-4":
        assert "may or may not be stored less one" in refusal(
            SPEC, write_model(tmp_path, tensors), PREFIX
        )
    else:
        assert relative_error(load(tmp_path, tensors, None)(x), expected) < 1e-5


def test_the_zero_biases_of_older_gptq_are_passed_over(tmp_path):
    tensors, settings, x, expected = from_makers("gptq-4")
    tensors[f"{PREFIX}.down_proj.bias"] = torch.zeros(64).half()
    assert relative_error(load(tmp_path, tensors, settings)(x), expected) < 1e-5
    tensors[f"{PREFIX}.down_proj.bias"][5] = 1
    message = refusal(SPEC, write_model(tmp_path, tensors, settings), PREFIX)
    assert "down_proj.bias, which is not zero" in message


def test_gptq_undoes_gpt2s_transposition(tmp_path):
    tensors, settings, x, _ = from_makers("gptq-4")
    llama, renamed = load(tmp_path, tensors, settings), {}
    for ours, theirs, width in (("up_proj", "c_fc", 160), ("down_proj", "c_proj", 64)):
        start = f"transformer.h.0.mlp.{theirs}"
        renamed |= {
            n.replace(f"{PREFIX}.{ours}", start): t for n, t in tensors.items() if ours in n
        }
        renamed[f"{start}.bias"] = torch.zeros(width)
    config = {"model_type": "gpt2", "n_embd": 64, "n_inner": 160, "n_layer": 1}
    write_model(tmp_path, renamed)
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    block = bf.from_pretrained(tmp_path, dtype="float32")
    assert mx.array_equal(block.proj_in(x), llama.up_proj(x))


@pytest.mark.parametrize("module", ["act", "gelu_impl"])
def test_awq_divides_the_activation_of_a_plain_ffn(tmp_path, module):
    """As in AutoAWQ's `ScaledActivation`, which is `act(x) / scales`."""
    tensors, settings, x, _ = from_makers("awq")
    layers, scales = load(tmp_path, tensors, settings), (torch.rand(160) + 0.5).half()
    expected = layers.down_proj(mx.maximum(layers.up_proj(x), 0) / mx.array(scales))
    tensors = {name: tensor for name, tensor in tensors.items() if "gate_proj" not in name}
    write_model(tmp_path, tensors | {f"{PREFIX}.{module}.scales": scales}, settings)
    block = bf.build(SPEC, type="plain", activation="relu", bias=False, dtype="float32")
    assert relative_error(bf.load_weights(block, tmp_path, PREFIX)(x), expected) < 1e-5


def test_a_spec_that_states_another_packing_is_told_what_to_write(tmp_path):
    tensors, settings, x, expected = from_makers("awq")
    write_model(tmp_path, tensors, settings)
    message = refusal(SPEC | {"quantization": {"bits": 8, "group_size": 32}}, tmp_path, PREFIX)
    assert "gate_proj is 4-bit affine in groups of 32" in message
    block = bf.build(SPEC, dtype="float32", quantization=json.loads(message[message.index("{") :]))
    assert relative_error(bf.load_weights(block, tmp_path, PREFIX)(x), expected) < 1e-5


def test_a_spec_may_state_smaller_groups_which_repeat_their_scale(tmp_path):
    quantize, settings = compressed("pack-quantized", num_bits=4, group_size=64, symmetric=False)
    tensors, floats = quantized(quantize)
    block = bf.build(WIDE, dtype="float32", quantization={"bits": 4, "group_size": 32})
    bf.load_weights(block, write_model(tmp_path, tensors, settings), PREFIX)
    assert block.down_proj.scales.shape == (64, 128 // 32) and error_beside(block, floats) < 1e-5


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("format", "weights", "packing"),
    [
        ("pack-quantized", {"num_bits": 4, "group_size": 32}, (32, 4)),
        ("pack-quantized", {"num_bits": 4, "group_size": 16}, None),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel"}, (64, 8)),
        ("pack-quantized", {"num_bits": 4, "strategy": "tensor"}, (64, 4)),
        ("pack-quantized", {"num_bits": 3, "group_size": 64}, (64, 3)),
        ("pack-quantized", {"num_bits": 6, "group_size": 8}, None),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}, (64, 8)),
        ("int-quantized", {"num_bits": 8, "strategy": "tensor"}, (64, 8)),
        ("int-quantized", {"num_bits": 4, "group_size": 16}, None),
    ],
)
def test_compressed_tensors(tmp_path, format, weights, packing, symmetric):
    quantize, settings = compressed(format, symmetric=symmetric, **weights)
    tensors, floats = quantized(quantize)
    block = bf.from_pretrained(write_model(tmp_path, tensors, settings), dtype="float32")
    assert error_beside(block, floats) < 1e-5
    assert block.spec.packings().get("up_proj") == (packing and (*packing, "affine"))


def test_schemes_of_equal_shapes_go_by_their_targets_and_ignored_layers_stay_float(tmp_path):
    four, settings = compressed("pack-quantized", num_bits=4, group_size=64)
    eight, others = compressed("pack-quantized", num_bits=8, group_size=32)
    settings["config_groups"]["b"] = others["config_groups"]["group_0"] | {"targets": ["re:.*down"]}
    tensors, floats = quantized(four, layers={"gate_proj": (128, 64)})
    for quantize, layer in (
        (eight, {"down_proj": (64, 128)}),
        (lambda weight: ({"weight": weight}, weight), {"up_proj": (128, 64)}),
    ):
        more = quantized(quantize, layers=layer)
        tensors, floats = tensors | more[0], floats | more[1]
    block = bf.from_pretrained(write_model(tmp_path, tensors, settings))
    assert block.spec.packings() == {"gate_proj": (64, 4, "affine"), "down_proj": (32, 8, "affine")}
    assert error_beside(block, floats) < 1e-5


def test_compressed_tensors_with_reordered_columns(tmp_path):
    """`weight_g_idx` names the group whose scale each column has."""
    quantize, settings = compressed("pack-quantized", num_bits=4, group_size=32)
    tensors, floats = quantized(quantize)
    for name, weight in floats.items():
        in_order, scale = (
            torch.arange(weight.shape[1]) // 32,
            tensors[f"{PREFIX}.{name}.weight_scale"],
        )
        groups = tensors[f"{PREFIX}.{name}.weight_g_idx"] = in_order[torch.randperm(len(in_order))]
        floats[name] = weight / scale[:, in_order] * scale[:, groups]
    assert error_beside(bf.from_pretrained(write_model(tmp_path, tensors, settings)), floats) < 1e-5
