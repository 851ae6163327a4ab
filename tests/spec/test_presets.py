from pathlib import Path

import pytest

from blockforge import list_presets, preset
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
    assert preset(name).to_dict() == expected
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
