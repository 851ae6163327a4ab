from pathlib import Path

import mlx.core as mx
import pytest
from config.support import MOE as MIXTURE
from config.support import RESIDUAL, ROOT

from blockforge import build, list_presets, load_spec, preset
from blockforge.config.parse import parse_spec
from blockforge.presets import all_presets

TABLE = Path(__file__).with_name("dense_presets.txt")
DENSE = [line.split() for line in TABLE.read_text().splitlines()[1:]]

LLAMA_4 = {"top_k": 1, "score": "sigmoid", "renormalize": False, "weight_on": "input"}
ERNIE = {"num_experts": 64, "score": "softmax", "renormalize": True, "selection_bias": True}
# layers, dim, the experts' width, the shared FFN's width, routing
MOE = {
    "llama-4-scout": (48, 5120, 8192, 8192, LLAMA_4 | {"num_experts": 16}),
    "llama-4-maverick": (48, 5120, 8192, 8192, LLAMA_4 | {"num_experts": 128}),
    "ernie-4.5-21b-a3b": (28, 2560, 1536, 3072, ERNIE | {"top_k": 6}),
    "ernie-4.5-300b-a47b": (54, 8192, 3584, None, ERNIE | {"top_k": 8}),
}


def test_the_tables_hold_every_preset_and_each_has_a_source():
    assert sorted(list_presets()) == sorted([*(row[0] for row in DENSE), *MOE])
    assert len(list_presets()) == 61
    assert all(entry.source.startswith("https://") for entry in all_presets().values())


@pytest.mark.parametrize("row", DENSE, ids=lambda row: row[0])
def test_dense_figures(row):
    name, type, dim, inner_dim, layers, activation, bias = row
    widths = {"dim": int(dim), "inner_dim": int(inner_dim)}
    expected = {"type": type, "activation": activation, "bias": bias == "yes"} | widths
    assert preset(name).to_dict() == expected | (
        {"overflows_float16": True} if "t5" in name else {}
    )
    assert all_presets()[name].layers == int(layers)


@pytest.mark.parametrize("name", MOE)
def test_moe_figures(name):
    layers, dim, expert, shared, routing = MOE[name]
    ffns = {
        part: {"type": "gated", "inner_dim": width, "activation": "silu", "bias": False}
        for part, width in {"expert": expert, "shared": shared}.items()
        if width
    }
    assert preset(name).to_dict() == {"type": "moe", "dim": dim} | ffns | routing
    assert all_presets()[name].layers == layers


def test_llama_7b_has_its_known_size():
    assert preset(" LLaMA-7B").num_parameters == 135_266_304


def test_in_float16_the_t5_presets_and_no_others_have_a_wide_output():
    for name, *_ in DENSE:
        assert (parse_spec(name, dtype="float16").out_dtype == "float32") == ("t5" in name), name
        assert parse_spec(name, dtype="bfloat16").out_dtype is None


@pytest.mark.parametrize("t5", ["t5-small", {"preset": "t5-small", "mult": 2}, preset("t5-small")])
def test_t5_is_widened_wherever_it_and_the_dtype_are_given(t5):
    half = {"dtype": "float16"}
    nested = RESIDUAL | {"ffn": MIXTURE | {"expert": t5}}
    kept = parse_spec(nested)
    widened = [
        parse_spec(t5, dtype=mx.float16),
        parse_spec(t5).replace(bias=True).replace(**half),
        parse_spec(RESIDUAL | {"ffn": t5} | half).ffn,
        parse_spec(nested | half).ffn.expert,
        parse_spec(kept, **half).ffn.expert,
        load_spec(ROOT / "configs/t5.yaml", "decoder.ffn", **half),
    ]
    assert [spec.to_dict().get("out_dtype") for spec in widened] == ["float32"] * len(widened)
    assert kept.ffn.expert.out_dtype is None and kept == parse_spec(kept.to_dict())
    assert widened[0].replace(out_dtype=None).out_dtype is None


def test_a_t5_preset_does_not_overflow_in_float16():
    block = build("t5-small", dim=1, inner_dim=1, dtype="float16")
    block.apply(lambda weight: mx.full(weight.shape, 300, weight.dtype))
    assert block(mx.ones(1, mx.float16)).item() == 90000
