"""PEFT's adapters, against its own forward pass with the adapter unmerged."""

import mlx.core as mx
import pytest
import torch
from checkpoint.support import bits, relative_error, write
from formats.adapter_models import (
    FFN,
    SIZES,
    TENSORS,
    X,
    assert_same,
    base_model,
    edit_json,
    edit_tensors,
    output_of,
    renamed,
    train,
)

import blockforge as bf

STACKED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Several to a matrix, with one that spans both halves of a fused weight."""
    monkeypatch.setattr("blockforge.formats.pieces.PIECE", 32 * 23)


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


PATTERNS = {
    "rank_pattern": {r"^model\.layers\.1\.mlp.up_proj": 2, "proj": 7, "down_proj": 3},
    "alpha_pattern": {"^layers.*": 99, "1.mlp.gate_proj": 1.5, "(gate|down)_proj": 20},
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        PATTERNS,
        PATTERNS | {"use_rslora": True},
        {"use_dora": True},
        {"lora_bias": True},
        {"bias": "lora_only"},
        {"bias": "all", "targets": ["up_proj"], "modules_to_save": ["down_proj"]},
        {"targets": ["q_proj"], "modules_to_save": ["mlp", "post_attention_layernorm"]},
        {"targets": "all-linear", "layers_to_transform": None, "lora_dropout": 0.5},
        {"targets": [], "target_parameters": ["up_proj.weight"], "alpha_pattern": {"weight": 1}},
        {"fan_in_fan_out": True},
        *({"init_lora_weights": init} for init in ("gaussian", "orthogonal", "mica", "nora")),
    ],
    ids=str,
)
def test_options(base, adapter, options):
    model = base_model(base, mlp_bias=True)
    train(model, adapter, **options)
    for number, layer in enumerate(model.model.layers):
        block = bf.from_pretrained(base, number, adapter=adapter, residual=True)
        assert_same(block, lambda x, layer=layer: x + layer.mlp(layer.post_attention_layernorm(x)))
    assert relative_error(bf.from_pretrained(base, 1)(mx.array(X)), output_of(layer.mlp)) > 0.01


@pytest.mark.parametrize("inner", [32, 48])
@pytest.mark.parametrize("is_dora", [False, True])
@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("model_type", ["gpt2", "gpt_bigcode"])
def test_the_layers_class_overrules_fan_in_fan_out(base, adapter, model_type, flag, is_dora, inner):
    sizes = {"n_embd": 32, "n_inner": inner, "n_layer": 1, "n_head": 2, "vocab_size": 8}
    model = base_model(base, model_type, sizes=sizes, bos_token_id=0, eos_token_id=0)
    edit_tensors(base / "model.safetensors", renamed(("transformer.", "")))  # as GPT-2 is published
    train(model, adapter, ["c_fc", "c_proj"], use_dora=is_dora)
    edit_json(adapter / "adapter_config.json", fan_in_fan_out=flag)
    assert_same(bf.from_pretrained(base, adapter=adapter), model.transformer.h[0].mlp)


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("is_dora", [False, True])
def test_a_fused_layer(base, adapter, is_dora, is_split):
    model = base_model(base, "phi3")
    train(model, adapter, ["gate_up_proj"], use_dora=is_dora)
    block = bf.build({"type": "gated", "activation": "silu", "dim": 32, "inner_dim": 64})
    tensors = mx.load(str(base / "model.safetensors"))
    for name in [name for name in tensors if "gate_up" in name and is_split]:
        gate, up = (name.replace("gate_up", role) for role in ("gate", "up"))
        tensors[gate], tensors[up] = mx.split(tensors.pop(name), 2)
    file, layout = write(base / "w.safetensors", tensors), "llama" if is_split else "phi3"
    bf.load_weights(block, file, "model.layers.1.mlp", layout=layout, adapter=adapter)
    assert_same(block, model.model.layers[1].mlp)


@pytest.mark.parametrize(
    "model_type, config, options",
    [
        ("qwen3_moe", MOE, {"target_parameters": STACKED, "rank_pattern": {"down_proj": 2}}),
        ("qwen3_moe", MOE | {"moe_intermediate_size": 16}, {"target_parameters": STACKED[:1]}),
        ("qwen3_moe", MOE | {"moe_intermediate_size": 32}, {"target_parameters": STACKED}),
        ("qwen3_moe", MOE, {"targets": [*FFN, "gate"]}),
        ("qwen3_moe", MOE, {"targets": ["q_proj"], "modules_to_save": ["mlp"]}),
        ("qwen2_moe", MOE | {"shared_expert_intermediate_size": 24}, {"targets": "all-linear"}),
        ("mixtral", LOCAL, {"target_parameters": [*STACKED, "mlp.gate.weight"]}),
        ("mixtral", LOCAL, {"targets": ["q_proj"], "modules_to_save": ["gate"]}),
        ("gpt_oss", LOCAL | {"intermediate_size": 32}, {"target_parameters": STACKED}),
        ("gpt_oss", LOCAL | {"intermediate_size": 32}, {"target_parameters": STACKED[1:]}),
        (
            "granitemoe",
            LOCAL,
            {"target_parameters": ["gate_up_proj", "down_proj", "router.weight"]},
        ),
        (
            "llama4_text",
            LOCAL,
            {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        ),
        (
            "llama4_text",
            LOCAL,
            {"target_parameters": ["experts.down_proj"], "targets": ["up_proj"]},
        ),
    ],
    ids=lambda value: str(value)[:60],
)
def test_experts(base, adapter, tmp_path, model_type, config, options):
    model = base_model(base, model_type, **config)
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    train(model, adapter, **{"targets": []} | options)
    layer = model.model.layers[1]
    (ffn,) = (
        getattr(layer, n) for n in ("mlp", "feed_forward", "block_sparse_moe") if hasattr(layer, n)
    )
    for source in (base, tmp_path / "stacked"):
        assert_same(bf.from_pretrained(source, 1, adapter=adapter), ffn)


@pytest.mark.parametrize("inner", [16, 32, 64])
def test_stacked_experts_as_peft_wrote_them_before_0_19(base, adapter, inner):
    """It took the first axis of each expert's matrix for the inputs, so A and B change places."""
    model = base_model(base, "qwen3_moe", **MOE | {"moe_intermediate_size": inner})
    train(model, adapter, [], target_parameters=STACKED)

    def exchange(tensors):
        for name in [name for name in tensors if "lora_A" in name]:
            a, b = tensors[name], tensors[partner := name.replace("lora_A", "lora_B")]
            tensors[name] = b.reshape(-1, 4, 4).transpose(2, 1, 0).reshape(16, -1)
            tensors[partner] = a.reshape(4, 4, -1).transpose(2, 1, 0).reshape(-1, 16)
        return tensors

    edit_tensors(adapter / TENSORS, exchange)
    edit_json(adapter / "adapter_config.json", peft_version="0.18.1")
    assert_same(bf.from_pretrained(base, 1, adapter=adapter), model.model.layers[1].mlp)


def test_stacked_experts_saved_inside_their_wrappers(base, adapter):
    model = base_model(base, "qwen3_moe", **MOE)
    wrapped = train(model, adapter, [], target_parameters=[*STACKED, "gate.weight"])
    write(base / "model.safetensors", wrapped.state_dict())
    assert_same(bf.from_pretrained(base, 1, adapter=adapter), model.model.layers[1].mlp)


def test_one_square_stack_from_an_early_peft_is_refused(base, adapter):
    model = base_model(base, "qwen3_moe", **MOE | {"moe_intermediate_size": 32})
    train(model, adapter, [], target_parameters=STACKED[1:])
    edit_json(adapter / "adapter_config.json", peft_version="0.18.1")
    with pytest.raises(bf.BlockforgeError, match="which way round"):
        bf.from_pretrained(base, 1, adapter=adapter)


def test_experts_adapted_one_by_one(base, adapter, tmp_path):
    """As with transformers 4. PEFT converts such an adapter as it loads it."""
    from peft import LoraConfig, PeftModel

    model = base_model(base, "mixtral", **LOCAL)
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    LoraConfig(r=2, lora_alpha=5, target_modules=["w1", "w2", "w3"]).save_pretrained(adapter)
    factors = {}
    for name, weight in mx.load(str(base / "model.safetensors")).items():
        if ".experts." in name:
            layer = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{layer}.lora_A.weight"] = 0.2 * mx.random.normal((2, weight.shape[1]))
            factors[f"{layer}.lora_B.weight"] = 0.2 * mx.random.normal((weight.shape[0], 2))
    write(adapter / TENSORS, factors)
    PeftModel.from_pretrained(model, adapter)
    for source in (base, tmp_path / "stacked"):
        assert_same(bf.from_pretrained(source, 1, adapter=adapter), model.model.layers[1].mlp)
    edit_tensors(adapter / TENSORS, renamed(("experts.3", "experts.4")))
    for source in (base, tmp_path / "stacked"):
        with pytest.raises(bf.BlockforgeError, match=r"experts\.4\.w"):
            bf.from_pretrained(source, 1, adapter=adapter)


def test_a_multimodal_model_that_transformers_renames(base, adapter):
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    tower |= {"model_type": "clip_vision_model", "num_attention_heads": 2, "image_size": 32}
    sizes = {"text_config": SIZES | {"model_type": "llama"}, "vision_config": tower}
    model = base_model(base, "llava", "AutoModelForImageTextToText", sizes)
    train(model, adapter, "all-linear")
    assert "language_model.model.layers.0.mlp.up_proj.weight" in mx.load(
        str(base / "model.safetensors")
    )
    assert_same(
        bf.from_pretrained(base, 1, adapter=adapter), model.model.language_model.layers[1].mlp
    )
    (seeing,) = (
        one for name, one in model.model.vision_tower.named_modules() if name.endswith("1.mlp")
    )
    assert_same(bf.from_pretrained(base, 1, adapter=adapter, stack="vision"), seeing)


def test_metas_names(base, adapter):
    model = base_model(base)
    train(model, adapter, "all-linear")
    names = ("model.", ""), ("mlp.", "feed_forward."), ("self_attn.q_proj", "attention.wq")
    names += ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")
    edit_tensors(base / "model.safetensors", renamed(*names))
    block = bf.SwiGLU(32, inner_dim=64)
    bf.load_weights(block, base, "layers.1.feed_forward", adapter=adapter)
    assert_same(block, model.model.layers[1].mlp)


def test_each_of_t5s_stacks_gets_its_own(base, adapter):
    sizes = {"d_model": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2, "vocab_size": 8}
    model = base_model(base, "t5", "AutoModelForSeq2SeqLM", sizes, feed_forward_proj="gated-gelu")
    train(model, adapter, ["wi_0", "wo"])
    for stack in ("encoder", "decoder"):
        ffn = getattr(model, stack).block[0].layer[-1].DenseReluDense
        assert_same(bf.from_pretrained(base, stack=stack, adapter=adapter), ffn)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_sum_is_rounded_once(base, adapter, dtype):
    model = base_model(base).to(getattr(torch, dtype))
    model.save_pretrained(base)
    train(model.float(), adapter)
    exact = bf.from_pretrained(base, adapter=adapter, dtype="float32")
    assert_same(exact, model.model.layers[0].mlp)
    rounded = {key: one.astype(getattr(mx, dtype)) for key, one in exact.weights().items()}
    assert bits(bf.from_pretrained(base, adapter=adapter)) == bits(rounded)


def test_a_live_model_is_refused_with_the_advice_to_merge(base, adapter):
    model = base_model(base)
    wrapped = train(model, adapter)
    with pytest.raises(bf.BlockforgeError, match=r"LoRA.*merge_and_unload"):
        bf.from_torch(model.model.layers[0].mlp)
    with pytest.raises(bf.BlockforgeError, match=r"LoRA.*merge_and_unload"):
        bf.load_blocks(wrapped)["base_model.model.model.layers.0.mlp"]
    assert_same(
        bf.from_torch(wrapped.merge_and_unload().model.layers[0].mlp), model.model.layers[0].mlp
    )


def test_the_error_points_to_the_subfolder_of_a_named_adapter(base, adapter):
    train(base_model(base), adapter / "chat")
    with pytest.raises(bf.BlockforgeError, match=r"name one, as in .*adapter/chat$"):
        bf.from_pretrained(base, adapter=adapter)
    with pytest.raises(bf.BlockforgeError, match=r"name one, as in .*adapter/chat$"):
        bf.from_pretrained(adapter)
