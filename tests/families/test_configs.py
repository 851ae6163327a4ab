"""Reading configs: defaults and other names of fields, released sizes, and what is refused."""

import dataclasses
import inspect

import diffusers
import numpy as np
import pytest
from checkpoint.support import write, write_json
from families.support import choose_layer
from transformers import CONFIG_MAPPING

import blockforge as bf
from blockforge.families.catalog import all_families
from blockforge.families.expressions import ConfigValues

TEXT_FAMILIES = [
    name for name, family in all_families().items() if name in CONFIG_MAPPING and "ffn" in family
]


def spec_of(config, *args, residual=False, **options):
    return choose_layer(config, *args, residual=residual, **options).spec(residual)


@pytest.mark.parametrize("name", TEXT_FAMILIES)
def test_defaults_and_aliases_are_the_config_classes(name):
    family, config_class = all_families()[name], CONFIG_MAPPING[name]
    theirs = {field.name: field.default for field in dataclasses.fields(config_class)}
    # Left out: what a class works out later (the next test has it), and what it stamps on saving.
    derived = {field for field, value in family["defaults"].items() if str(value).startswith("=")}
    read = fields_read_by(name)
    stated = (read & set(theirs)) - derived - {"transformers_version"}
    assert {field: family["defaults"][field] for field in stated} == {
        field: theirs[field] for field in stated
    }
    for pair in config_class.attribute_map.items():
        for field, other in (pair, pair[::-1]):
            if field in read and other not in read:
                aliases = family["aliases"][field]
                assert other in ([aliases] if isinstance(aliases, str) else aliases)


def fields_read_by(name):
    """The fields that importing a config with no values looks for, in any stack and layer."""
    asked = set()

    class Spy(dict):
        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

    for stack in all_families()[name].get("stacks", [None]):
        for residual in (False, True):
            outcome(Spy(model_type=name), stack=stack, residual=residual)
    return asked & set(all_families()[name]["defaults"])


def outcome(config, *args, **options):
    try:
        return spec_of(config, *args, **options)
    except bf.BlockforgeError:
        return "refused"


@pytest.mark.parametrize("name", TEXT_FAMILIES)
def test_what_a_config_class_derives_is_derived_alike(name):
    bare = {"model_type": name}
    written = CONFIG_MAPPING[name]().to_dict()
    for layer in range(12):
        assert outcome(bare, layer, residual=True) == outcome(written, layer, residual=True)
    assert outcome(bare, 0) == outcome(written, 0)


@pytest.mark.parametrize("name", [name for name in all_families() if hasattr(diffusers, name)])
def test_defaults_are_those_of_diffusers(name):
    parameters = inspect.signature(getattr(diffusers, name).__init__).parameters
    values = ConfigValues({}, all_families()[name])
    defaults = {field: values[field] for field in all_families()[name]["defaults"]}
    assert defaults == {field: parameters[field].default for field in defaults}


@pytest.mark.parametrize(
    ("dim", "multiple_of", "multiplier", "width"),
    [
        (4096, 256, None, 11008),
        (5120, 256, None, 13824),
        (4096, 1024, 1.3, 14336),
        (8192, 4096, 1.3, 28672),
        (16384, 4096, 1.2, 53248),
        (2048, 256, 1.5, 8192),
        (2048, 1, 1.5, 8191),
    ],
)
def test_width_in_metas_params(dim, multiple_of, multiplier, width):
    params = {"dim": dim, "multiple_of": multiple_of, "ffn_dim_multiplier": multiplier}
    assert spec_of(params).inner_dim == width


LTX_VIDEO = {"num_attention_heads": 32, "attention_head_dim": 128, "num_layers": 48}
LTX_VIDEO |= {"activation_fn": "gelu-approximate", "standardization_norm": "rms_norm"}
LTX_25 = {"transformer": {"_class_name": "AVTransformer3DModel", "ff_bias": False}}
FLUX_T5 = {"model_type": "t5", "d_model": 4096, "d_ff": 10240}
FLUX_T5 |= {"is_gated_act": True, "dense_act_fn": "gelu_new"}
MAVERICK = {"num_local_experts": 128, "interleave_moe_layer_step": 2}


@pytest.mark.parametrize(
    ("config", "options", "preset"),
    [
        (LTX_VIDEO, {}, "ltx-video-13b"),
        (LTX_25, {}, "ltx-2.5-video"),
        (LTX_25, {"stack": "audio"}, "ltx-2.5-audio"),
        (FLUX_T5, {}, "t5-v1.1-xxl"),
        ({"model_type": "ernie4_5_moe"}, {"layer": 27}, "ernie-4.5-21b-a3b"),
        (
            {"model_type": "llama4", "text_config": MAVERICK},
            {"layer": np.int64(1)},
            "llama-4-maverick",
        ),
    ],
)
def test_released_configs_give_their_presets(config, options, preset):
    assert spec_of(config, **options) == bf.preset(preset)


def test_gemmas_gelu_is_the_tanh_form():
    assert spec_of({"model_type": "gemma", "hidden_act": "gelu"}).activation == "gelu_tanh"


def test_a_config_that_names_a_field_otherwise_is_read():
    assert spec_of({"model_type": "qwen3_moe", "num_local_experts": 10}).num_experts == 10


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (
            {"model_type": "apertus", "hidden_size": 8},
            {},
            "'apertus' is not supported by the table",
        ),
        ({"model_type": "llava", "text_config": {"model_type": "x"}}, {}, "'x' is not supported"),
        ({"model_type": "gemma3"}, {}, "no `text_config`"),
        ({"hidden_size": 8, "intermediate_size": 16}, {}, "no `model_type`"),
        ({"model_type": "llama", "hidden_act": "xielu"}, {}, "hidden_act: 'xielu'"),
        (
            {"model_type": "llama", "intermediate_size": None},
            {},
            "no value for `intermediate_size`",
        ),
        ({"model_type": "llama", "intermediate_size": True}, {}, "intermediate_size: True"),
        ({"model_type": "llama", "num_hidden_layers": 10**9}, {}, "num_hidden_layers"),
        (
            {"model_type": "llama", "per_layer_config": {"1": {"hidden_act": "relu"}}},
            {},
            "hidden_act",
        ),
        ({"model_type": "llama"}, {"layer": 32}, "numbered 0 to 31"),
        ({"model_type": "llama"}, {"layer": -1}, "no layer -1"),
        ({"model_type": "llama"}, {"stack": "decoder"}, "single stack"),
        ({"model_type": "t5"}, {"stack": "decodr"}, "did you mean 'decoder'"),
        ({"model_type": "t5", "is_gated_act": "false"}, {}, "is_gated_act: 'false'"),
        ({"model_type": "t5", "feed_forward_proj": "odd-gelu"}, {}, "odd-gelu"),
        ({"model_type": "deepseek_v3"}, {}, r"0, 1, 2: gated, 18432 wide; 3, 4, \.\.\., 60: moe"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, {"layer": 3}, "'softmax'"),
        ({"model_type": "deepseek_v2", "norm_topk_prob": True}, {}, "norm_topk_prob: True"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, {}, "num_experts_per_tok: 9"),
        ({"model_type": "gpt_oss", "swiglu_alpha": 1.0}, {}, "swiglu_alpha: 1.0"),
        ({"model_type": "falcon_h1", "mlp_multipliers": [0.5, 1]}, {}, "mlp_multipliers"),
        ({"model_type": "gemma3n_text"}, {"layer": 9}, "keeps only the largest"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, {}, "enable_moe_block"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M-"}, {"layer": 0}, "no FFN"),
        ({"model_type": "ernie", "rms_norm_eps": 1e-5}, {}, "ERNIE 4.5"),
        ({"dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}, {}, "hidden_dim: 24"),
        (LTX_VIDEO | {"activation_fn": "relu"}, {}, "activation_fn: 'relu'"),
        (
            {"_class_name": "Transformer3DModel"} | LTX_VIDEO | {"standardization_norm": None},
            {},
            "class name",
        ),
    ],
)
def test_refusals_name_the_cause(config, options, cause):
    with pytest.raises(bf.BlockforgeError, match=cause):
        spec_of(config, **options)


@pytest.mark.parametrize(
    "value", [None, "x", -1, 0, 2.5, [], {"a": 1}, 10**400, float("nan")], ids=lambda v: str(v)[:8]
)
def test_any_value_in_any_field_gives_a_spec_or_our_error(value):
    outcomes = set()
    for name in [
        "gpt2",
        "lfm2",
        "minicpm3",
        "t5",
        "deepseek_v32",
        "llama4_text",
        "nemotron_h",
        "gemma3n_text",
        "meta-params",
        "LTX2VideoTransformer3DModel",
    ]:
        for field in [*all_families()[name]["defaults"], "model_type"]:
            config = {"model_type": name, "num_hidden_layers": 4, field: value}
            outcomes.add(outcome(config, 3, residual=True) == "refused")
    assert True in outcomes


def test_t5_is_wider_in_float16_alone():
    spec = spec_of({"model_type": "t5"}, residual=True)
    assert spec.replace(dtype="float16").ffn.out_dtype == "float32"
    assert spec.replace(dtype="bfloat16").ffn.out_dtype is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with 'hqq'"),
        ({"quantization": {"bits": 7, "group_size": 64}}, "not one that MLX has"),
        ({"quantization": "4bit"}, "not a mapping"),
        ({}, "no `quantization`"),
    ],
)
def test_quantization_that_would_be_misread_is_refused(settings, cause, tmp_path):
    names = [
        f"model.layers.0.mlp.{p}_proj.{t}"
        for p in ("gate", "up", "down")
        for t in ("weight", "scales")
    ]
    write(tmp_path / "model.safetensors", {name: [0.0] for name in names})
    write_json(tmp_path / "config.json", {"model_type": "llama"} | settings)
    with pytest.raises(bf.BlockforgeError, match=cause):
        bf.from_pretrained(tmp_path)
