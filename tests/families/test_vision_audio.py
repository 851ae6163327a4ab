"""The vision and audio families against transformers, through `from_pretrained`."""

import copy
import inspect
import subprocess
import sys

import pytest
import torch
import transformers
import yaml
from checkpoint.support import bits, write_json
from cli.support import cli
from families.upstream import (
    Seen,
    assert_computes,
    layers_in,
    observe_block,
    observe_ffn,
    tiny_config,
    tiny_model,
)
from families.vision_audio_cases import (
    FFNS,
    MODELS,
    TOWERS,
    layers_of,
    model_for,
    multimodal_model,
)
from safetensors.torch import load_file, save_file

import blockforge as bf
from blockforge.families.catalog import UnknownFamily, find_family


class NoAttention(torch.nn.Module):
    """Stands in for attention, and adds nothing to the stream."""

    def __init__(self, results):
        super().__init__()
        self.results = results

    def forward(self, *args, **kwargs):
        zero = torch.zeros_like([*args, *kwargs.values()][0])
        return zero if self.results == 1 else (zero, *[None] * (self.results - 1))


@torch.no_grad()
def run_without_attention(layer, x, is_post_norm):
    """What enters the FFN's half of upstream's layer, and what the layer returns."""
    layer, entered = copy.deepcopy(layer), [x]
    source = inspect.getsource(type(layer))
    for name, child in list(layer.named_children()):
        if "Attention" in type(child).__name__:
            results = 1 if f"+ self.{name}(" in source else 2 + ("WavLM" in type(child).__name__)
            setattr(layer, name, NoAttention(results))
    if hasattr(layer, "relative_position_bias"):
        layer.relative_position_bias = None
    if is_post_norm:  # attention's norm has changed the stream
        ffn_of(layer).register_forward_pre_hook(lambda _, args: entered.append(args[0]))
    needed = inspect.signature(layer.forward).parameters.values()
    count = sum(one.default is one.empty and one.kind != one.VAR_KEYWORD for one in needed)
    y = layer(*[x] * count)
    return Seen(entered[-1].numpy(), (y[0] if isinstance(y, tuple) else y).numpy())


def ffn_of(layer, stack=None):
    names = ["feed_forward2", "ffw_layer_end"] if stack == "audio_end" else FFNS
    return next(getattr(layer, name) for name in names if hasattr(layer, name))


@torch.no_grad()
def assert_layer_matches(layer, stack, sources, number=1, **options):
    def load(source, residual):
        return bf.from_pretrained(source, number, stack=stack, residual=residual, **options)

    blocks, ffn = [load(source, True) for source in sources], ffn_of(layer, stack)
    x = torch.randn(1, 5, blocks[0].spec.dim, generator=torch.Generator().manual_seed(0))
    small = x * blocks[0].spec.norm.eps ** 0.5  # so that eps counts
    if hasattr(ffn, "pre_layer_norm"):  # a Conformer's module is the whole block
        wholes = [Seen(one.numpy(), ffn(one).numpy()) for one in (x, small)]
        ffn = torch.nn.Sequential(
            ffn.ffw_layer_1, getattr(ffn, "act_fn", torch.nn.SiLU()), ffn.ffw_layer_2
        )
    else:
        is_post_norm = blocks[0].spec.placement == "post"  # this only says where to listen
        wholes = [run_without_attention(layer, one, is_post_norm) for one in (x, small)]
    for source, block in zip(sources, blocks, strict=True):
        assert_computes(load(source, False), Seen(x.numpy(), ffn(x).numpy()))
        for seen in wholes:
            assert_computes(block, seen)


def save_as(model, folder, renames=(), config=None):
    """With the names that the model has in memory, each part of `renames` replaced in turn."""
    folder.mkdir(exist_ok=True)
    tensors = {}
    for name, tensor in model.state_dict().items():
        for old, new in dict(renames).items():
            name = name.replace(old, new)
        tensors[name] = tensor.contiguous().clone()
    save_file(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", config or model.config.to_dict())
    return folder


def saved_both_ways(model, tmp_path):
    model.save_pretrained(tmp_path / "released")
    return [tmp_path / "released", save_as(model, tmp_path / "in-memory")]


@pytest.fixture
def table_alone(monkeypatch):
    monkeypatch.setattr("blockforge.upstream.model.build_on_meta", None)


@pytest.mark.parametrize("case", MODELS, ids=lambda case: case[0])
def test_matches_transformers(case, tmp_path, table_alone):
    model = model_for(*case[:3])
    sources = saved_both_ways(model, tmp_path)
    for stack in case[3]:
        assert_layer_matches(layers_of(model, stack)[1], stack, sources)
    blocks = bf.load_blocks(sources[0], residual=True)
    has_head = any(name.endswith("head.probe") for name in model.state_dict())
    assert len(blocks) == 2 * len(case[3]) + has_head


# How mlx-vlm's modules rename transformers' own.
IN_MLX_VLM = {
    "clip_vision_model": {"model.vision_tower": "vision_tower.vision_model"},
    "siglip_vision_model": {"model.vision_tower": "vision_tower.vision_model"},
    "pixtral": {"model.vision_tower": "vision_tower.vision_model"},
    "kimi_k25_vision": {"model.vision_tower.layers": "vision_tower.blocks"}
    | {"norm1": "norm0", "norm2": "norm1", "fc1": "fc0", "fc2": "fc1"},
    "minimax_m3_vl_vision": {"model.vision_tower": "vision_tower.vision_model.encoder"},
    "step3p5_vision": {"model.vision_model.layers": "vision_model.transformer"}
    | {"fc1": "c_fc", "fc2": "c_proj", "layernorm_after": "ln_2", "lambda_2": "ls_2.gamma"},
}


@pytest.mark.parametrize("case", TOWERS, ids=lambda case: "-".join(case[:2]))
def test_a_multimodal_models_vision_tower(case, tmp_path, table_alone):
    model = multimodal_model(*case)
    usual = {"model.visual": "vision_tower", "model.vision_tower": "vision_tower"}
    converted = save_as(model, tmp_path / "mlx-vlm", IN_MLX_VLM.get(case[1], usual))
    sources = [*saved_both_ways(model, tmp_path), converted]
    assert_layer_matches(layers_of(model, "vision")[1], "vision", sources)
    text = bf.from_pretrained(sources[0], 1, stack="text")
    assert bits(text) == bits(bf.from_pretrained(sources[0], 1))


@pytest.mark.parametrize("case", MODELS[-2:], ids=lambda case: case[1])
def test_a_multimodal_models_audio_tower(case, tmp_path, table_alone):
    tower = model_for(*case[:3])
    config = {"model_type": case[1].removesuffix("_audio"), "audio_config": tower.config.to_dict()}
    config["text_config"] = {"hidden_size": 8}
    model = torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"audio_tower": tower})})
    for stack in case[3]:
        assert_layer_matches(
            layers_of(tower, stack)[1], stack, [save_as(model, tmp_path, (), config)]
        )


@torch.no_grad()
def test_siglips_pooling_head(tmp_path):
    model = model_for(*next(case[:3] for case in MODELS if case[1] == "siglip"))
    model.save_pretrained(tmp_path)
    head, attended = model.vision_model.head, []
    head.attention.register_forward_hook(lambda _, __, out: attended.append(out[0][:, 0]))
    y = head(torch.randn(3, 5, 32))
    block = bf.from_pretrained(tmp_path, stack="vision_head", residual=True)
    assert_computes(block, Seen(attended[0].numpy(), y.numpy()))


def test_dinov2_under_metas_names(tmp_path):
    model = model_for("Dinov2Model", "dinov2", {"use_swiglu_ffn": True})
    model.save_pretrained(tmp_path)
    names = {"encoder.layer": "blocks", "weights_in": "w12", "weights_out": "w3"}
    tensors = load_file(tmp_path / "model.safetensors")
    for old, new in (names | {"layer_scale2.lambda1": "ls2.gamma"}).items():
        tensors = {name.replace(old, new): tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert "blocks.1.mlp.w12.weight" in tensors
    assert_layer_matches(layers_of(model, None)[1], None, [tmp_path])


def test_an_old_clip_configs_dict_replaces_the_towers_config(tmp_path):
    config = {"model_type": "clip", "text_config": {"hidden_size": 32, "hidden_act": "relu"}}
    config |= {"text_config_dict": {"hidden_size": 64}, "vision_config_dict": None}
    file = write_json(tmp_path / "config.json", config)
    theirs = transformers.CLIPConfig(**copy.deepcopy(config))
    stacks = yaml.safe_load(cli("import", file, "--all").out)
    for stack, tower in {"text": theirs.text_config, "vision": theirs.vision_config}.items():
        ffn = stacks[stack][0]["ffn"]
        assert (ffn["dim"], ffn["activation"]) == (tower.hidden_size, tower.hidden_act)


def test_whisper_as_mlx_stores_it(tmp_path):
    sizes = {"encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "max_source_positions": 6}
    model = tiny_model(tiny_config("whisper", activation_function="gelu", **sizes))
    names = {"model.": "", "layers": "blocks", "fc": "mlp", "final_layer_norm": "mlp_ln"}
    names |= {"_layer_norm": "_ln", "self_attn": "attn", "encoder_attn": "cross_attn"}
    config = {"n_audio_state": 32, "n_audio_layer": 2, "n_text_state": 32, "n_text_layer": 2}
    save_as(model, tmp_path, names, config | {"model_type": "whisper"})
    (tmp_path / "model.safetensors").rename(tmp_path / "weights.safetensors")
    for stack in ("encoder", "decoder"):
        layers, run = layers_in(model, stack)
        ffn = bf.from_pretrained(tmp_path, 1, stack=stack)
        assert_computes(ffn, observe_ffn(layers[1], run))
        whole = bf.from_pretrained(tmp_path, 1, stack=stack, residual=True)
        assert_computes(whole, observe_block(layers[1], run, starts_with_norm=True))
    (tmp_path / "config.json").unlink()
    for block in (ffn, whole):
        assert bits(bf.load_weights(bf.build(block.spec), tmp_path, "decoder.blocks.1")) == bits(
            block
        )


TEXT = {"text_config": {"hidden_size": 8}}


@pytest.mark.parametrize(
    ("config", "stack", "cause"),
    [
        ({"model_type": "clip"}, None, "choose from text, vision$"),
        ({"model_type": "sam"}, "text", "no stack 'text'; choose from vision, decoder"),
        ({"model_type": "clip", "text_config": 3}, "text", "`text_config` must be a mapping"),
        ({"model_type": "clip", "architectures": ["LongCLIPModel"]}, "text", "another model"),
        ({"model_type": "clip", "text_config": {"use_glu": True}}, "text", "use_glu: True"),
        ({"model_type": "clip_text_model"}, "vision", "no stack 'vision'; choose from text"),
        (
            {"model_type": "siglip_vision_model", "vision_use_head": False},
            "vision_head",
            "no layers",
        ),
        ({"model_type": "gemma3", **TEXT}, "vision", "has no `vision_config`"),
        ({"model_type": "gemma3n", **TEXT}, "vision", "MobileNet"),
        ({"model_type": "gemma4_unified", **TEXT}, "audio", "has no layers"),
        ({"model_type": "gemma4", "audio_config": {}, **TEXT}, "audio", "clips its input"),
        ({"model_type": "gemma4_vision", "use_clipped_linears": True}, None, "clips its input"),
    ],
)
def test_refusals(config, stack, cause, tmp_path, table_alone):
    with pytest.raises(bf.BlockforgeError, match=cause):
        bf.from_pretrained(write_json(tmp_path / "config.json", config).parent, stack=stack)


def test_a_broken_tower_leaves_the_language_model(tmp_path):
    config = {"model_type": "llava", "vision_config": {"num_hidden_layers": "many"}, **TEXT}
    done = cli("import", write_json(tmp_path / "config.json", config), "--all")
    assert list(yaml.safe_load(done.out)) == ["text"]


def test_a_config_alone_gives_the_released_prefixes(tmp_path):
    file = write_json(
        tmp_path / "config.json", {"model_type": "llava", "vision_config": {}, **TEXT}
    )
    vision = yaml.safe_load(cli("import", file, "--all").out)["vision"][0]
    assert vision["prefix"] == "vision_tower.vision_model.encoder.layers.{layer}.mlp"


def test_a_projector_is_read_off_upstreams_code(tmp_path):
    multimodal_model("llava", "clip_vision_model", {}).save_pretrained(tmp_path)
    *layers, last = (blocks := bf.load_blocks(tmp_path))
    assert len(layers) == 4 and last == "multi_modal_projector" and not blocks.left


def test_a_tower_needs_no_pytorch(tmp_path):
    multimodal_model(*TOWERS[0]).save_pretrained(tmp_path)
    program = f"""
import sys, blockforge as bf
sys.modules["torch"] = None
blocks = bf.load_blocks({str(tmp_path)!r}, residual=True)
assert len(blocks) == 4 and not blocks.left and all(blocks.values())
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("lama", "llama"),
        ("Wav2Vec2", "wav2vec2"),
        ("dinvo2", "dinov2"),
        ("qwen9", None),
        ("blip", None),
        ("vit_mae", None),
        ("OvisImageTransformer9DModel", None),
        ("BriaImageTransformer2DModel", None),
    ],
)
def test_only_a_misspelt_family_gets_a_hint(name, hint):
    with pytest.raises(UnknownFamily) as caught:
        find_family({"model_type": name})
    assert str(caught.value).partition("table")[2] == (f" (did you mean {hint!r}?)" if hint else "")


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["google/vit-base-patch16-224", "facebook/dinov2-small", "facebook/wav2vec2-base-960h"]
)
def test_released_weights(name, table_alone):
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    assert_layer_matches(layers_of(model, None)[7], None, [name], 7, dtype="float32")
    assert len(blocks := bf.load_blocks(name, residual=True)) == 12 and not blocks.left


@pytest.mark.hub
@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_released_whisper(stack):
    name = "openai/whisper-tiny"
    layers, run = layers_in(transformers.AutoModel.from_pretrained(name), stack)
    assert_computes(bf.from_pretrained(name, 3, stack=stack), observe_ffn(layers[3], run))
    block = bf.from_pretrained(name, 3, stack=stack, residual=True)
    assert_computes(block, observe_block(layers[3], run, starts_with_norm=True))
