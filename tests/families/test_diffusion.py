"""The diffusion transformers against diffusers' own layers, under each of their published names."""

import json
import re
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
import yaml
from cli.support import cli
from diffusers import Transformer2DModel
from diffusers.loaders import single_file_utils
from diffusers.models.condition_embedders.condition_embedder_ltx2 import LTX2TransformerBlock1d
from diffusers.models.transformers.transformer_z_image import FeedForward as ZImageFeedForward
from families import diffusion_cases as cases
from families.diffusion_cases import DIM, EPS, Half, noise, observe
from families.support import choose_layer
from families.upstream import Seen, assert_computes, randomized
from safetensors.torch import save_file
from torch.nn.functional import rms_norm

import blockforge as bf
from blockforge.upstream.running import ffns_of


def family_of(value):
    return value.family if isinstance(value, cases.Case) else ""


def write(folder, tensors, config=None):
    folder.mkdir(exist_ok=True)
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def renamed(tensors, names):
    """Each pattern is replaced once in a key, so two names can be exchanged."""
    pattern = re.compile("|".join(map(re.escape, names)))
    return {pattern.sub(lambda old: names[old[0]], k): v for k, v in tensors.items()}


def config_of(model):
    return json.loads(model.to_json_string())


def spec_of(config, stack=None, residual=False):
    return choose_layer(config, None, stack, residual).spec(residual)


@torch.no_grad()
def assert_same_ffn(block, module):
    x = noise(5, block.spec.dim)
    assert_computes(block, Seen(x.numpy(), module(x).numpy()))


def assert_same_half(block, seen):
    assert block.spec.modulation_names == tuple(seen.modulation)
    modulation = {name: mx.array(value.numpy()) for name, value in seen.modulation.items()}
    assert_computes(lambda x: block(x, **modulation), Seen(seen.x.numpy(), seen.output.numpy()))


def assert_matches(case, model, source):
    for stack, half in case.halves.items():
        ffn = model.get_submodule(f"{half.layer}.{half.ffn}")
        assert_same_ffn(bf.from_pretrained(source, 1, stack=stack), ffn)
        whole = bf.from_pretrained(source, 1, stack=stack, residual=True)
        assert_same_half(whole, observe(model, half, case.run))


@pytest.mark.parametrize("case", cases.MODELS + cases.VARIANTS, ids=family_of)
def test_matches_diffusers(case, tmp_path):
    (model := case.model()).save_pretrained(tmp_path / "transformer")
    assert_matches(case, model, tmp_path)


@pytest.mark.parametrize("case", cases.MODELS, ids=family_of)
def test_each_ffn_that_the_code_has_is_given_or_left_with_its_cause(case, tmp_path):
    (model := case.model()).save_pretrained(tmp_path)
    blocks = bf.load_blocks(tmp_path)
    found = [one for one in ffns_of(model) if re.search(r"\.\d", one.path)]
    specs = {one.path: one.identified.spec for one in found if one.identified}
    if case.family == "ZImageTransformer2DModel":  # only its released weights show this
        specs = {path: spec.replace(overflows_float16=True) for path, spec in specs.items()}
    assert set(blocks) == {*specs, *case.others}
    assert {path: blocks[path].spec for path in specs} == specs
    for path in case.others:
        assert_same_ffn(blocks[path], model.get_submodule(path))
    assert list(blocks.left) == [one.path.removesuffix(".attn") for one in found if one.reason]
    assert all("shares a projection with attention" in why for why in blocks.left.values())

    done = cli("import", tmp_path, "--all")
    assert ("left out: single 0, 1:" in done.out) == bool(blocks.left)
    listed = [one for stack in yaml.safe_load(done.out).values() for one in stack]
    assert [one["prefix"].format(layer=n) for one in listed for n in one["layers"]] == list(blocks)
    (tmp_path / "model.yaml").write_text(done.out)
    assert cli("validate", tmp_path / "model.yaml", "--checkpoint", tmp_path).status == 0


FC = {"net.0.proj": "fc1", "net.2": "fc2"}
NUMBERED = {"net.0.proj": "0", "net.2": "2", "linear_in": "0", "linear_out": "2"}
DOUBLE = {"single_transformer_blocks": "single_blocks", "transformer_blocks": "double_blocks"}
DOUBLE |= {"ff_context.": "txt_mlp.", "ff.": "img_mlp."}
EXCHANGED_NORMS = {".norm2.": ".norm3.", ".norm3.": ".norm2."}
HUNYUAN_VIDEO = {"context_embedder.token_refiner.refiner_": "txt_in.individual_token_refiner."}
HUNYUAN_VIDEO |= {f"blocks.{n}.ff.": f"blocks.{n}.mlp." for n in (0, 1)}
HUNYUAN_DIT = {"ff.": "mlp.", "text_embedder.linear_1": "mlp_t5.0"}
HUNYUAN_DIT |= {"text_embedder.linear_2": "mlp_t5.2"}
SD3 = {"transformer_blocks": "joint_blocks"}
SD3 |= {"ff_context.": "context_block.mlp.", "ff.": "x_block.mlp."}
MFLUX_QWEN = {"_mlp.net.0.proj": "_ff.mlp_in", "_mlp.net.2": "_ff.mlp_out"}
PUBLISHED = [
    # The makers' single files
    (cases.FLUX, "model.diffusion_model.", DOUBLE | NUMBERED),
    (cases.FLUX2, "", DOUBLE | NUMBERED),
    (cases.CHROMA, "", DOUBLE | NUMBERED | {"linear_1": "in_layer", "linear_2": "out_layer"}),
    (cases.SD3, "model.diffusion_model.", SD3 | FC),
    (cases.WAN, "", NUMBERED | EXCHANGED_NORMS | {"condition_embedder": "img_emb"}),
    (cases.HUNYUAN_VIDEO, "", HUNYUAN_VIDEO | DOUBLE | FC),
    (cases.HUNYUAN_DIT, "model.", HUNYUAN_DIT | FC | EXCHANGED_NORMS),
    (cases.PIXART, "", {"transformer_blocks": "blocks", "ff.": "mlp."} | FC),
    (cases.ERNIE, "model.diffusion_model.", {"layers": "layers"}),
    # The MLX ports of LTX-2, and mflux
    (cases.LTX2, "transformer.", {"net.0.proj": "proj_in", "net.2": "proj_out"}),
    (cases.FLUX, "", {"net.0.proj": "linear1", "net.2": "linear2"}),
    (cases.QWEN, "", MFLUX_QWEN),
    (cases.Z_IMAGE, "", {"mlp.0": "linear1", "mlp.2": "linear2"}),
]


@pytest.mark.parametrize(("case", "root", "names"), PUBLISHED, ids=family_of)
def test_under_published_names(case, root, names, tmp_path):
    model = case.model()
    tensors = {root + k: v for k, v in renamed(model.state_dict(), names).items()}
    with_config = write(tmp_path / "with", tensors, config_of(model))
    assert_matches(case, model, with_config)

    alone = write(tmp_path / "alone", tensors)
    # Without a config, nothing says which of HunyuanDiT's norms is the FFN's.
    for residual in (False, case is not cases.HUNYUAN_DIT):
        for prefix, expected in bf.load_blocks(with_config, residual).items():
            # Names such as 0 and 2 don't say which half of a fused tensor is the gate.
            layout = "sequential" if case is cases.FLUX2 else None
            block = bf.load_weights(bf.build(expected.spec), alone, prefix, layout=layout)
            pairs = zip(block.weights().values(), expected.weights().values(), strict=True)
            assert all(mx.array_equal(*pair) for pair in pairs)


def test_flux2s_fused_halves_are_read_as_diffusers_converts_them(tmp_path):
    model = cases.FLUX2.model()
    stored = {"0.weight": noise(124, DIM) / 4, "2.weight": noise(DIM, 62) / 4}
    stored = {f"double_blocks.1.img_mlp.{key}": value for key, value in stored.items()}
    write(tmp_path, stored, config_of(model))
    converted = single_file_utils.convert_flux2_transformer_checkpoint_to_diffusers(dict(stored))
    assert model.load_state_dict(converted, strict=False).unexpected_keys == []
    block = bf.from_pretrained(tmp_path, 1, stack="image")
    assert_same_ffn(block, model.transformer_blocks[1].ff)
    (tmp_path / "config.json").unlink()
    with pytest.raises(bf.BlockforgeError, match=r"state the layout \(sequential\)"):
        bf.load_weights(block, tmp_path, "double_blocks.1.img_mlp")


def test_without_a_config_hunyuan_dits_norm_is_not_taken_for_cross_attentions(tmp_path):
    block = bf.build(spec_of(config_of(model := cases.HUNYUAN_DIT.model()), residual=True))
    bf.load_weights(block, write(tmp_path, model.state_dict()), "blocks.1.ff")
    assert_same_half(block, observe(model, cases.HUNYUAN_DIT.halves[None], cases.HUNYUAN_DIT.run))


def test_wans_own_config(tmp_path):
    model = cases.WAN.model()
    config = {"_class_name": "WanModel", "model_type": "t2v", "dim": DIM, "ffn_dim": 40, "eps": EPS}
    config |= {"num_heads": 2, "num_layers": 2, "freq_dim": 256, "in_dim": 4, "out_dim": 4}
    write(tmp_path, renamed(model.state_dict(), NUMBERED | EXCHANGED_NORMS), config)
    assert_matches(cases.WAN, model, tmp_path)


LIGHTRICKS = {"activation_fn": "gelu-approximate", "standardization_norm": "rms_norm"}
LIGHTRICKS |= {"norm_eps": EPS, "norm_elementwise_affine": False, "qk_norm": "rms_norm"}
LIGHTRICKS |= {"norm_num_groups": 32, "num_embeds_ada_norm": 1000}


def lightricks_file(path, tensors, config):
    """The transformer beside the other parts of its pipeline, with all their configs."""
    tensors = {f"model.diffusion_model.{key}": value for key, value in tensors.items()}
    tensors |= {f"vocoder.resblocks.0.convs1.{n}.weight": noise(2, 2, 3) for n in range(3)}
    tensors |= {"vae.decoder.conv_in.conv.weight": noise(2, 2, 3)}
    configs = {"transformer": config, "vae": {"_class_name": "CausalVideoAutoencoder"}}
    save_file(tensors, path, {"config": json.dumps(configs)})
    return path


@pytest.mark.parametrize("norm", ["rms_norm", "layer_norm"])
def test_lightricks_file_of_ltx_video(norm, tmp_path):
    model = cases.LTX.changed(norm_eps=EPS).model()
    if norm == "layer_norm":  # diffusers' class lacks this choice
        model.transformer_blocks[1].norm2 = torch.nn.LayerNorm(DIM, EPS, elementwise_affine=False)
    config = cases.LTX.config | LIGHTRICKS | {"standardization_norm": norm}
    file = lightricks_file(tmp_path / "ltx.safetensors", model.state_dict(), config)
    assert_matches(cases.LTX, model, file)


def test_lightricks_file_of_ltx_2_with_its_connectors(tmp_path):
    case = cases.LTX2.changed(norm_eps=EPS, ff_bias=False)
    model = case.model()
    for stream, count, heads in (("video", 2, 3), ("audio", 3, 2)):
        layers = torch.nn.ModuleList(
            LTX2TransformerBlock1d(4 * heads, heads, 4) for _ in range(count)
        )
        connector = torch.nn.ModuleDict({"transformer_1d_blocks": layers})
        model.add_module(f"{stream}_embeddings_connector", randomized(connector))
    config = case.config | LIGHTRICKS | {"_class_name": "AVTransformer3DModel"}
    config |= {"av_cross_ada_norm": True, "text_encoder_norm_type": "PER_TOKEN_RMS"}
    config |= {"use_embeddings_connector": True, "connector_attention_head_dim": 4}
    config |= {"connector_num_attention_heads": 3, "audio_connector_num_attention_heads": 2}
    config |= {"audio_connector_num_layers": 3}
    file = lightricks_file(tmp_path / "ltx.safetensors", model.state_dict(), config)
    assert_matches(case, model, file)

    halves = {
        f"{stream}_connector": Half(
            f"{stream}_embeddings_connector.transformer_1d_blocks.1", "norm2", "ff"
        )
        for stream in ("video", "audio")
    }
    connectors = case._replace(
        halves=halves, run=lambda layer: layer(noise(3, 3, *layer.norm2.normalized_shape))
    )
    assert_matches(connectors, model, file)
    blocks = bf.load_blocks(file, residual=True)
    assert len(blocks) == 2 + 2 + 2 + 3 and not blocks.left
    stacks = yaml.safe_load(cli("import", file, "--all", "--residual").out)
    assert list(stacks) == ["video", "audio", *halves]
    assert (
        stacks["audio"][0]["prefix"] == "model.diffusion_model.transformer_blocks.{layer}.audio_ff"
    )


@pytest.mark.parametrize(
    ("adaptive_norm", "modulation"), [("single_scale", ("scale", "gate")), ("none", ())]
)
def test_lightricks_other_modulations(adaptive_norm, modulation):
    config = cases.LTX.config | LIGHTRICKS | {"adaptive_norm": adaptive_norm}
    assert spec_of(config, residual=True).modulation_names == modulation


@pytest.mark.parametrize("norm_type", ["ada_norm_single", "ada_norm_zero"])
def test_the_older_class_name_takes_the_defaults_of_the_class_that_diffusers_picks(norm_type):
    config = {"_class_name": "Transformer2DModel", "norm_type": norm_type, "num_attention_heads": 1}
    with torch.device("meta"):
        layers = Transformer2DModel.from_config(config).transformer_blocks
    spec, norm = spec_of(config, residual=True), getattr(layers[0], "norm3", layers[0].norm2)
    assert (spec.dim, spec.norm.eps, spec.norm.affine) == (
        *norm.normalized_shape,
        norm.eps,
        norm.elementwise_affine,
    )
    assert (spec.ffn.activation, layers[0].ff.net[0].approximate) == ("gelu_tanh", "tanh")


@pytest.mark.parametrize(
    ("family", "fields", "stack", "cause"),
    [
        ("FluxTransformer2DModel", {}, None, "choose from image, text, single"),
        ("FluxTransformer2DModel", {}, "single", "shares a projection with attention"),
        ("FluxTransformer2DModel", {"mlp_ratio": 3}, "image", "mlp_ratio: 3"),
        ("SD3Transformer2DModel", {"activation_fn": "geglu"}, "text", "activation_fn: 'geglu'"),
        ("WanTransformer3DModel", {"ffn_bias": False}, None, "ffn_bias: False"),
        ("WanTransformer3DModel", {}, "image_embedder", "image_dim: None"),
        ("QwenImageTransformer2DModel", {"eps": 1e-5}, "image", "eps: 1e-05"),
        ("PixArtTransformer2DModel", {"norm_type": "ada_norm"}, None, "norm_type: 'ada_norm'"),
        ("Transformer2DModel", {"norm_type": "ada_norm_continuous"}, None, "ada_norm_continuous"),
        ("HunyuanDiT2DModel", {"norm_type": "rms_norm"}, None, "norm_type: 'rms_norm'"),
        ("AVTransformer3DModel", {"standardization_norm": "layer_norm"}, None, "'layer_norm'"),
        ("Transformer3DModel", cases.LTX.config | LIGHTRICKS | {"adaptive_norm": "x"}, None, "'x'"),
        ("ChromaTransformer2DModel", {}, "approximator", "eps changes with the dtype"),
        ("CogVideoXTransformer3DModel", {}, "audio", "single stack"),
    ],
)
def test_refusals_name_the_cause(family, fields, stack, cause):
    with pytest.raises(bf.BlockforgeError, match=cause):
        spec_of({"_class_name": family} | fields, stack, residual=True)


@pytest.mark.parametrize(
    ("family", "name", "other"),
    [
        ("HunyuanVideoTransformer3DModel", "image", "video"),
        ("LTX2VideoTransformer3DModel", "video", "image"),
        ("WanTransformer3DModel", "blocks", "video"),
        ("LTXVideoTransformer3DModel", None, "video"),
        ("ZImageTransformer2DModel", "text", "context_refiner"),
    ],
)
def test_a_stacks_other_name(family, name, other):
    assert choose_layer({"_class_name": family}, 0, other).stack.name == name


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("ltx", {"_class_name": cases.LTX2.family}),
        (
            "ernie",
            {"_class_name": cases.ERNIE.family, "hidden_size": 4096, "ffn_hidden_size": 12288},
        ),
    ],
)
def test_the_shipped_examples_are_the_released_models_blocks(name, config):
    example = Path(__file__).parents[2] / f"configs/examples/modulated-{name}.yaml"
    assert bf.load_spec(example) == spec_of(config, residual=True)


def test_sd3s_last_layer_has_no_ffn_for_the_text():
    config = {"_class_name": "SD3Transformer2DModel", "num_layers": 24}
    assert spec_of(config, "text") == spec_of(config, "image")
    with pytest.raises(bf.BlockforgeError, match="numbered 0 to 22"):
        choose_layer(config, 23, "text")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", [cases.ERNIE, cases.WAN], ids=family_of)
def test_in_16_bits_it_is_as_near_to_float32_as_diffusers_is(case, dtype, tmp_path):
    (half,) = case.halves.values()
    model = case.model().to(getattr(torch, dtype))
    model.save_pretrained(tmp_path)
    layer, inputs = model.get_submodule(half.layer), []
    layer.get_submodule(half.norm).register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    with torch.no_grad():
        theirs = case.run(layer).float().numpy()
        if case is cases.WAN:  # its modulation is float32
            arrays = (layer.scale_shift_table + noise(3, 3, 6, DIM)).unbind(2)[3:]
        else:
            arrays = noise(6, 1, 3, DIM).to(model.dtype)[3:]
    modulation = dict(zip(["shift", "scale", "gate"], map(mx.array, arrays), strict=True))
    x = mx.array(inputs[0]).astype(getattr(mx, dtype))
    ours = bf.from_pretrained(tmp_path, 1, residual=True)(x, **modulation)
    wide = bf.from_pretrained(tmp_path, 1, residual=True, dtype="float32")
    exact = np.array(wide(x.astype(mx.float32), **modulation))
    assert ours.dtype == x.dtype
    error = np.linalg.norm(np.array(ours.astype(mx.float32)) - exact)
    assert error <= 1.5 * np.linalg.norm(theirs - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize("residual", [False, True])
def test_z_images_product_and_result_may_pass_what_float16_holds(residual):
    config = {"_class_name": "ZImageTransformer2DModel", "dim": DIM}
    block = bf.build(spec_of(config, "image", residual), dtype="float16")
    upstream = randomized(ZImageFeedForward(DIM, 64))
    ffn, x = block.get("ffn", block), noise(5, DIM).half().float()
    for ours, theirs in [(ffn.gate_proj, upstream.w1), (ffn.up_proj, upstream.w3)]:
        theirs.weight.data = (600 * theirs.weight / theirs.weight.norm(dim=1).mean()).half().float()
        ours.weight = mx.array(theirs.weight.detach().half().numpy())
    ffn.down_proj.weight = mx.array(upstream.w2.weight.detach().numpy())
    expected = upstream(x).detach()
    assert expected.abs().max() > 65504
    keywords = {}
    if residual:
        expected = x + rms_norm(upstream(rms_norm(x, [DIM])), [DIM]).detach()
        keywords = {"scale": mx.zeros(DIM), "gate": mx.ones(DIM)}
    y = block(mx.array(x.half().numpy()), **keywords)
    assert np.abs(np.array(y) - expected.numpy()).max() < 4e-3 * expected.abs().max()
