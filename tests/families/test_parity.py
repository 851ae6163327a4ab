"""Every family against the library that defines it, through `from_pretrained`."""

import json

import pytest
import torch
from families import diffusion_cases, vision_audio_cases
from families.cases import (
    CASES,
    DEEPSEEK_V4,
    MINIMAX_M3,
    STEP,
    WRAPPED_CASES,
    assert_matches,
    config_for,
)
from families.support import choose_layer
from families.upstream import (
    Seen,
    assert_computes,
    layers_in,
    observe_ffn,
    randomized,
    tiny_config,
    tiny_model,
)
from safetensors.torch import load_file, save_file
from transformers.activations import ACT2FN
from transformers.integrations.bitnet import pack_weights
from transformers.models.llama.modeling_llama import LlamaMLP

import blockforge as bf
from blockforge.families.catalog import all_families

META_NAMES = {
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
    "post_attention_layernorm": "ffn_norm",
    "model.": "",
}
META_PARAMS = {"dim": 32, "n_layers": 2, "n_heads": 4, "norm_eps": 0.03}
META_PARAMS |= {"multiple_of": 16, "ffn_dim_multiplier": 1.3}
# ChatGLM's own code, as Kolors and others have copied it, computes what transformers' GLM does.
CHATGLM_NAMES = {"gate_up_proj": "dense_h_to_4h", "down_proj": "dense_4h_to_h"}
CHATGLM = {"model_type": "chatglm", "num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 48}
CHATGLM |= {"layernorm_epsilon": 0.03, "rmsnorm": True, "post_layer_norm": True}
DEEPSEEK_REF = {"model_type": "deepseek_ref", "architectures": ["DeepseekV4ForCausalLM"]}
# Families that transformers can't build as they are released: the model that computes the same,
# how its tensors are renamed, and the config file.
RELABELLED_CASES = [
    (
        "meta-params",
        ("llama", {"intermediate_size": 112, "hidden_act": "silu", "mlp_bias": False}),
        META_NAMES,
        lambda _: ("params.json", META_PARAMS),
    ),
    ("kimi_k2", ("deepseek_v3", {}), {}, lambda c: ("config.json", c | {"model_type": "kimi_k2"})),
    *[
        (
            "chatglm",
            ("glm", {"hidden_act": "silu"}),
            CHATGLM_NAMES | {"model.layers": layers},
            lambda _: ("config.json", CHATGLM),
        )
        for layers in ("transformer.encoder.layers", "encoder.layers")  # Kolors has no head
    ],
    ("deepseek_ref", ("deepseek_v4", DEEPSEEK_V4), {}, lambda c: ("config.json", c | DEEPSEEK_REF)),
    (
        "minimax_m3",
        ("minimax_m3_vl_text", MINIMAX_M3),
        {},
        lambda config: ("config.json", config | {"model_type": "minimax_m3"}),
    ),
    (
        "step3p7_text",
        ("step3p7", {"text_config": ("step3p5", STEP)}),
        {},
        lambda config: ("config.json", config["text_config"] | {"model_type": "step3p7"}),
    ),
    (
        "gemma3n",  # its vision tower needs timm
        ("gemma3n_text", {}),
        {"model.": "model.language_model."},
        lambda config: ("config.json", {"model_type": "gemma3n", "text_config": config}),
    ),
    (
        "pixtral",
        ("mistral", {}),
        {"model.": "language_model.model."},
        lambda config: ("config.json", {"model_type": "pixtral", "text_config": config}),
    ),
    (
        "qwen2_vl",
        ("qwen2", {}),
        {},
        lambda config: ("config.json", config | {"model_type": "qwen2_vl"}),
    ),
    (
        "bert",
        ("bert", {}),
        {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"},
        lambda config: ("config.json", config),
    ),
]


def test_every_family_has_a_case():
    covered = {case.values[0] for case in CASES} | {text for _, text, _ in WRAPPED_CASES}
    covered |= {case[0] for case in RELABELLED_CASES} | diffusion_cases.FAMILIES
    covered |= {"jina_bert", "mimo", "nemotron-nas", "mistral-params"}  # with tests of their own
    covered |= {"kimi_k3"}  # only there to name the cause of its refusal
    covered |= {name for name in all_families() if name.startswith("gguf")}  # in tests/formats
    covered |= vision_audio_cases.COVERED
    assert covered == set(all_families())


@pytest.mark.parametrize(("model_type", "changes"), CASES)
def test_matches_transformers(model_type, changes, tmp_path):
    model = tiny_model(config_for(model_type, changes))
    model.save_pretrained(tmp_path / "saved")
    folders = [tmp_path / "saved"]
    if any("experts" in name for name in model.state_dict()):
        # transformers splits the experts when it saves; in memory they are stacked.
        model.config.save_pretrained(tmp_path / "stacked")
        _save_renamed(model, {}, tmp_path / "stacked" / "model.safetensors")
        folders.append(tmp_path / "stacked")
    assert_matches(model, *folders)


@pytest.mark.parametrize(
    ("case", "renames", "config_file"),
    [pytest.param(*case[1:], id=case[0]) for case in RELABELLED_CASES],
)
def test_matches_under_released_names(case, renames, config_file, tmp_path):
    model = tiny_model(config_for(*case))
    _save_renamed(model, renames, tmp_path / "model.safetensors")
    name, config = config_file(model.config.to_dict())
    (tmp_path / name).write_text(json.dumps(config))
    assert_matches(model, tmp_path)


@pytest.mark.parametrize("kind", ["geglu", "reglu"])
@pytest.mark.parametrize(
    "names",
    [("gated_layers", "wo", "mlp.layernorm"), ("up_gated_layer", "down_layer", "layer_norm_2")],
)
@torch.no_grad()
def test_jinas_bert_matches_torch(kind, names, tmp_path):
    """Its code is in no library, so this restates both versions."""
    layers = [
        torch.nn.Linear(8, 24, bias=False),
        torch.nn.Linear(12, 8),
        torch.nn.LayerNorm(8, 0.03),
    ]
    fused, down, norm = map(randomized, layers)
    paths = [f"mlp.{names[0]}", f"mlp.{names[1]}", names[2]]
    tensors = {}
    for path, layer in zip(paths, layers, strict=True):
        tensors |= layer.state_dict(prefix=f"encoder.layer.0.{path}.")
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"model_type": "bert", "architectures": ["JinaBertForMaskedLM"], "hidden_act": "gelu"}
    config |= {"auto_map": {"AutoModel": "jinaai/implementation--modeling_bert.JinaBertModel"}}
    config |= {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    config |= {"layer_norm_eps": 0.03, "feed_forward_type": kind}
    (tmp_path / "config.json").write_text(json.dumps(config))
    x = torch.randn(5, 8)
    gate, up = fused(x).chunk(2, -1)[:: 1 if names[0] == "gated_layers" else -1]
    y = down(ACT2FN["gelu" if kind == "geglu" else "relu"](gate) * up)
    assert_computes(bf.from_pretrained(tmp_path, 0), Seen(x.numpy(), y.numpy()))
    whole = bf.from_pretrained(tmp_path, 0, residual=True)
    assert_computes(whole, Seen(x.numpy(), norm(x + y).numpy()))


@pytest.mark.parametrize("model_type", ["bitnet", "llama"])  # Falcon-E calls itself a Llama
@pytest.mark.parametrize("mode", ["online", "offline"])
def test_bitnets_ternary_layers_are_refused(model_type, mode, tmp_path):
    model = tiny_model(tiny_config(model_type))
    model.save_pretrained(tmp_path)
    if mode == "offline":  # otherwise the stored weights are float, and rounded on each call
        for layer in model.model.layers[0].mlp.children():
            if isinstance(layer, torch.nn.Linear):
                packed = pack_weights(layer.weight.detach().sign())
                layer.weight = torch.nn.Parameter(packed, requires_grad=False)
                layer.register_buffer("weight_scale", torch.ones(1))
        _save_renamed(model, {}, tmp_path / "model.safetensors")
    method = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": mode}
    config = model.config.to_dict() | {"quantization_config": method}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(bf.BlockforgeError, match="'bitnet'"):
        choose_layer(config).spec(residual=False)
    with pytest.raises(bf.BlockforgeError, match="'bitnet'"):
        bf.from_pretrained(tmp_path, 0)
    block = bf.build(choose_layer(model.config.to_dict()).spec(residual=False))
    with pytest.raises(bf.BlockforgeError, match="'bitnet'"):
        bf.load_weights(block, tmp_path, "model.layers.0.mlp")


@torch.no_grad()
def test_chatglm_with_biases_and_a_layer_norm(tmp_path):
    """Its code is in no library, so this restates its `MLP` and `GLMBlock`."""
    layers = {"mlp.dense_h_to_4h": torch.nn.Linear(32, 96)}
    layers |= {"mlp.dense_4h_to_h": torch.nn.Linear(48, 32)}
    layers |= {"post_attention_layernorm": torch.nn.LayerNorm(32, 0.03)}
    fused, down, norm = map(randomized, layers.values())
    tensors = {}
    for path, layer in layers.items():
        tensors |= layer.state_dict(prefix=f"transformer.encoder.layers.1.{path}.")
    save_file(tensors, tmp_path / "model.safetensors")
    config = CHATGLM | {"add_bias_linear": True, "rmsnorm": False}
    (tmp_path / "config.json").write_text(json.dumps(config))
    x = torch.randn(5, 32)
    gate, up = fused(norm(x)).chunk(2, -1)
    y = x + down(ACT2FN["silu"](gate) * up)
    assert_computes(bf.from_pretrained(tmp_path, 1, residual=True), Seen(x.numpy(), y.numpy()))


def test_deepseek_v4_under_its_own_names_and_with_hashed_layers(tmp_path):
    changes = DEEPSEEK_V4 | {"mlp_layer_types": ["hash_moe", "moe"], "mlp_bias": False}
    model = tiny_model(tiny_config("deepseek_v4", **changes))
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    released = {name.removeprefix("model."): tensor.clone() for name, tensor in saved.items()}
    ends = ["gate.bias", "experts.0.w1.weight", "shared_experts.w3.weight"]
    assert {f"layers.1.ffn.{end}" for end in ends} <= released.keys()
    save_file(released, tmp_path / "model.safetensors")
    blocks = bf.load_blocks(tmp_path)
    layers, run = layers_in(model)
    assert_computes(blocks["layers.1.ffn"], observe_ffn(layers[1], run))
    assert "by the token's id" in blocks.left["layers.0.ffn"]


@pytest.mark.parametrize("model_type", ["granitemoe", "granitemoeshared"])
@pytest.mark.parametrize(
    ("expert", "router"),
    [
        ("experts.{number}.{name}", "router.layer"),  # as GPTQModel unstacks them
        ("experts.{number}.{name}", "router"),
        ("{name}.experts.{number}", "router.layer"),  # as llm-compressor does
    ],
)
def test_granites_experts_stored_one_by_one(model_type, expert, router, tmp_path):
    model = tiny_model(tiny_config(model_type))
    model.config.save_pretrained(tmp_path)
    tensors = {key: one for key, one in model.state_dict().items() if "_moe." not in key}
    for index, layer in enumerate(model.model.layers):
        start, mixture = f"model.layers.{index}.block_sparse_moe", layer.block_sparse_moe
        fused, down = mixture.experts.gate_up_proj, mixture.experts.down_proj
        stacks = {"input_linear": fused, "output_linear": down}
        if expert.startswith("experts"):
            gate, up = fused.chunk(2, dim=1)
            stacks = {"gate_proj": gate, "up_proj": up, "down_proj": down}
        tensors[f"{start}.{router}.weight"] = mixture.router.weight
        for name, stack in stacks.items():
            for number, weight in enumerate(stack):
                tensors[f"{start}.{expert.format(name=name, number=number)}.weight"] = weight
    save_file({key: one.clone() for key, one in tensors.items()}, tmp_path / "model.safetensors")
    assert_matches(model, tmp_path)


def test_qwen3_vl_experts_as_transformers_4_stored_them(tmp_path):
    wrapper, text, changes = next(case for case in WRAPPED_CASES if case[0] == "qwen3_vl_moe")
    model = tiny_model(config_for(wrapper, {"text_config": (text, changes)}))
    tensors = {
        name: (tensor.mT if ".experts." in name else tensor).contiguous().clone()
        for name, tensor in model.state_dict().items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    config = model.config.to_dict() | {"transformers_version": "4.57.0.dev0"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches(model, tmp_path)


def _save_renamed(model, renames, path):
    tensors = {}
    for name, tensor in model.state_dict().items():
        for old, new in renames.items():
            name = name.replace(old, new)
        tensors[name] = tensor.contiguous().clone()
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("ffn_config", "activation"),
    [
        ({"ffn_act_fn": {"name": "relu"}}, "relu"),
        ({"ffn_act_fn": {"name": "gelu", "approximate": "tanh"}}, "gelu_pytorch_tanh"),
        ({"ffn_type": "mptglu", "ffn_hidden_size": 48}, "gelu"),
    ],
)
def test_mpts_ffn_config(ffn_config, activation, tmp_path):
    # transformers' MPT has no `ffn_config`, so its modules are arranged as MPT's own code has them.
    model = tiny_model(tiny_config("mpt", ffn_config=ffn_config))
    layer, x = model.transformer.blocks[1], torch.linspace(-2, 2, 5 * 32).reshape(5, 32)
    if "ffn_type" in ffn_config:
        layer.ffn = randomized(
            LlamaMLP(tiny_config("llama", hidden_act=activation, mlp_bias=False))
        )
        expected = layer.ffn(x)
    else:
        layer.ffn.act = ACT2FN[activation]
        expected = layer.ffn(x, torch.zeros_like(x))
    model.save_pretrained(tmp_path)
    assert_computes(bf.from_pretrained(tmp_path, 1), Seen(x.numpy(), expected.detach().numpy()))
