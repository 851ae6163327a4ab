"""Which layout, prefix and norms a set of names points to."""

import pytest

import blockforge as bf
from blockforge.checkpoint import locating
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.saving import location_to_write
from blockforge.config.parse import parse_spec
from blockforge.layouts.catalog import find_layout
from blockforge.layouts.location import Location
from blockforge.layouts.names import TensorNames
from blockforge.layouts.prefixes import ffn_prefixes
from blockforge.sources.in_memory import InMemoryCheckpoint
from blockforge.sources.model_config import ModelConfig

GATED = parse_spec({"type": "gated", "dim": 4, "activation": "silu"})
PLAIN = parse_spec({"type": "plain", "dim": 4, "activation": "gelu", "bias": False})
LLAMA = "gate_proj up_proj down_proj"


def weights(prefix, modules):
    return {f"{prefix}.{module}.weight" for module in modules.split()}


def residual(ffn, **fields):
    return parse_spec({"type": "residual", "ffn": ffn, "norm": {"type": "rms", "eps": 1}} | fields)


def model_with(names, config=None):
    config = config and ModelConfig("config.json", config)
    return OpenModel(InMemoryCheckpoint(dict.fromkeys(names), config))


def locate(spec, names, prefix, layout=None, config=None):
    return locating.locate(model_with(names, config), spec, prefix, layout)


def stored(spec, location):
    return [one.names[0].removesuffix(".weight") for one in location.stored_tensors(spec).values()]


@pytest.mark.parametrize(
    ("spec", "modules"),
    [
        (GATED, LLAMA),
        (GATED, "w1 w3 w2"),
        (GATED, "wi_0 wi_1 wo"),
        (GATED, "gate_proj up_proj linear_fc2"),
        (GATED, "net.0.proj net.0.proj net.2"),
        (PLAIN, "net.0.proj net.2"),
        (PLAIN, "linear_fc1 linear_fc2"),
        (PLAIN, "intermediate.dense output.dense"),
        (PLAIN, "fc1 fc2"),
    ],
)
def test_names_that_settle_the_layout(spec, modules):
    location = locate(spec, weights("p", modules), "p")
    assert stored(spec, location) == [f"p.{module}" for module in modules.split()]


@pytest.mark.parametrize(
    ("spec", "modules", "layouts"),
    [
        (PLAIN, "c_fc c_proj", "gpt2 or gpt-bigcode"),
        (GATED, "gate_up_proj down_proj", "phi3"),
        (GATED, "linear_fc1 linear_fc2", "megatron"),
    ],
)
def test_names_that_leave_it_open(spec, modules, layouts):
    for config in (None, {"model_type": "unheard-of"}, {"model_type": "bert"}):
        with pytest.raises(bf.BlockforgeError, match=rf"state the layout \({layouts}\)"):
            locate(spec, weights("h.0.mlp", modules), "h.0.mlp", config=config)


@pytest.mark.parametrize(
    ("model_type", "prefix", "transposed"),
    [
        ("gpt2", "transformer.h.0.mlp", True),
        ("gpt2", "policy.net.mlp", True),
        ("gpt2", "model.h.0.mlp", False),  # as mlx-lm converts it
        ("gpt_bigcode", "transformer.h.0.mlp", False),
    ],
)
def test_the_config_settles_it(model_type, prefix, transposed):
    location = locate(
        PLAIN, weights(prefix, "c_fc c_proj"), prefix, config={"model_type": model_type}
    )
    assert location.stored_tensors(PLAIN)["proj_in.weight"].transposed == transposed


def test_a_language_models_layout_is_not_assumed_for_its_other_towers():
    config = {"model_type": "llava", "text_config": {"model_type": "phi3"}}
    with pytest.raises(bf.BlockforgeError, match="state the layout"):
        locate(GATED, weights("audio.0.mlp", "gate_up_proj down_proj"), "audio.0.mlp", None, config)


def test_a_wrong_prefix_lists_the_right_ones():
    names = {name for n in (10, 2) for name in weights(f"layers.{n}.mlp", LLAMA)}
    with pytest.raises(bf.BlockforgeError, match=r"are layers\.2\.mlp, layers\.10\.mlp$"):
        locate(GATED, names, "layers.3.mlp")


def test_prefixes_are_of_whole_ffns():
    moe = weights("a.mlp.experts.0", LLAMA) | weights("a.mlp.shared_experts", LLAMA)
    bert = weights("b", "intermediate.dense output.dense attention.output.dense")
    ltx = weights("c.ff", "net.0.proj net.2") | weights("c.audio_ff", "net.0.proj net.2")
    granite = weights("d.block_sparse_moe", "input_linear output_linear")
    expected = ["a.mlp", "b", "c.audio_ff", "c.ff", "d.block_sparse_moe"]
    assert ffn_prefixes(moe | bert | ltx | granite) == expected


def test_a_models_own_projections_do_not_hide_its_layers():
    model = weights("dit", "proj_in proj_out") | weights("dit.blocks.0.ff", "net.0.proj net.2")
    assert ffn_prefixes(model) == ["dit.blocks.0.ff"]


def test_numbered_projections_are_an_ffn_only_under_such_a_name():
    assert ffn_prefixes(weights("a.img_mlp", "0 2") | weights("a.convs", "0 1 2")) == ["a.img_mlp"]


def test_siblings_are_not_the_blocks_but_strays_are():
    own = weights("b", "intermediate.dense output.dense intermediate.norm")
    others = weights("b", "attention.output.dense output.LayerNorm") | weights("b2", "output.dense")
    assert (
        set(Location("b", find_layout("bert")).claimed_names(PLAIN, TensorNames(own | others)))
        == own
    )


@pytest.mark.parametrize("prefix", ["layers.0.mlp", "layers.0"])
@pytest.mark.parametrize(
    ("placement", "present", "norms"),
    [
        ("pre", "input_layernorm", "post_attention_layernorm"),
        ("output", "post_attention_layernorm", "post_feedforward_layernorm"),
        (
            "sandwich",
            "post_attention_layernorm",
            "pre_feedforward_layernorm post_feedforward_layernorm",
        ),
    ],
)
def test_norms_are_found_by_placement(placement, present, norms, prefix):
    names = weights("layers.0.mlp", LLAMA) | weights("layers.0", f"{present} {norms}")
    location = locate(residual(GATED, placement=placement), names, prefix)
    assert location.norms == tuple(f"layers.0.{norm}" for norm in norms.split())


def test_two_norms_that_may_be_the_one_need_the_config():
    norms = weights("layers.0", "post_attention_layernorm pre_feedforward_layernorm")
    names = weights("layers.0.mlp", LLAMA) | norms
    with pytest.raises(bf.BlockforgeError, match="cannot tell which tensors are the norm"):
        locate(residual(GATED), names, "layers.0.mlp")
    location = locate(residual(GATED), names, "layers.0.mlp", config={"model_type": "vaultgemma"})
    assert location.norms == ("layers.0.pre_feedforward_layernorm",)


@pytest.mark.parametrize(
    ("layout", "prefix", "norm"),
    [
        ("llama", "model.layers.0.mlp", "model.layers.0.post_attention_layernorm"),
        ("gpt-bigcode", "transformer.h.0.mlp", "transformer.h.0.ln_2"),
        ("gpt-bigcode", "model.layers.0.mlp", "model.layers.0.post_attention_layernorm"),
        ("fc", "model.layers.0.mlp", "model.layers.0.post_attention_layernorm"),
        ("fc", "decoder.layers.0", "decoder.layers.0.final_layer_norm"),
        ("meta", "layers.0.feed_forward", "layers.0.ffn_norm"),
        ("t5", "block.0.layer.1.DenseReluDense", "block.0.layer.1.layer_norm"),
    ],
)
def test_a_norm_is_written_where_the_layouts_model_keeps_it(layout, prefix, norm):
    ffn = GATED if find_layout(layout).holds(GATED) else PLAIN
    assert location_to_write(residual(ffn), prefix, layout).norms == (norm,)


def test_a_layout_without_a_place_says_for_what():
    with pytest.raises(bf.BlockforgeError, match="'gpt2' has no place for gate_proj"):
        location_to_write(GATED, "p", "gpt2")
    with pytest.raises(bf.BlockforgeError, match="did you mean 'llama'"):
        location_to_write(GATED, "p", "lama")


def test_a_layer_that_is_stored_twice_is_refused():
    names = weights("layers.0.mlp", LLAMA) | weights("model.layers.0.mlp", LLAMA)
    model = model_with(names, {"model_type": "llama"})
    with pytest.raises(bf.BlockforgeError, match="more than once"):
        model.prefix_of(model.stacks[None][0], GATED)
