"""Tiny diffusion transformers from diffusers, and what the FFN's half of a layer computes.

Nothing here reads blockforge's table. A layer is run as it is, and its modulation is read off what
it does to values that hooks put in place of the norm's and the FFN's outputs.
"""

from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import diffusers
import torch
from families.upstream import randomized

# As many tokens as samples, so that a modulation read along the wrong axis still broadcasts.
BATCH = TOKENS = 3
DIM, AUDIO_DIM, EPS = 24, 16, 3e-5


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def streams():
    image, text = noise(2, BATCH, TOKENS, DIM)
    return {"hidden_states": image, "encoder_hidden_states": text}


def per_sample(layer):
    return layer(**streams(), temb=noise(BATCH, DIM))


def run_ltx(layer):
    return layer(**streams(), temb=noise(BATCH, TOKENS, 6 * DIM))


def run_ltx2(layer):
    audio = noise(2, BATCH, TOKENS, AUDIO_DIM)
    widths = {"temb": 6 * DIM, "temb_ca_scale_shift": 4 * DIM, "temb_ca_gate": DIM}
    widths |= {"temb_audio": 6 * AUDIO_DIM, "temb_ca_audio_gate": AUDIO_DIM}
    widths |= {"temb_ca_audio_scale_shift": 4 * AUDIO_DIM}
    embeddings = {name: noise(BATCH, TOKENS, width) for name, width in widths.items()}
    return layer(
        **streams(),
        **embeddings,
        audio_hidden_states=audio[0],
        audio_encoder_hidden_states=audio[1],
    )


def run_ernie(layer):
    """Its tokens come before its samples."""
    dtype = layer.mlp.up_proj.weight.dtype
    return layer(noise(TOKENS, BATCH, DIM).to(dtype), None, noise(6, 1, BATCH, DIM).to(dtype))


def run_wan(layer):
    dtype = layer.ffn.net[2].weight.dtype
    inputs = {name: stream.to(dtype) for name, stream in streams().items()}
    return layer(**inputs, temb=noise(BATCH, TOKENS, 6, DIM), rotary_emb=None)


def run_basic(layer):
    if layer.norm_type == "ada_norm_single":
        return layer(**streams(), timestep=noise(BATCH, 6 * DIM))
    return layer(**streams(), timestep=torch.arange(BATCH), class_labels=torch.arange(BATCH))


def run_cogvideox(layer):
    """The text is shorter, which tells it from the video where one module takes both."""
    return layer(noise(BATCH, TOKENS, DIM), noise(BATCH, 2, DIM), noise(BATCH, 8))


def run_qwen(layer):
    index = torch.eye(BATCH, dtype=torch.int64)  # each token takes one of two modulations
    extra = {"encoder_hidden_states_mask": None, "modulate_index": index}
    return layer(**streams(), temb=noise(2 * BATCH, DIM), **extra)


def run_flux2(layer):
    image, text = noise(2, BATCH, 6 * DIM)
    return layer(**streams(), temb_mod_img=image, temb_mod_txt=text)


def run_hunyuan_video(layer):
    if hasattr(layer, "norm_out"):  # the token refiner's
        return layer(noise(BATCH, TOKENS, DIM), noise(BATCH, DIM))
    usual, first = noise(2, BATCH, DIM)
    return layer(**streams(), temb=usual, token_replace_emb=first, num_tokens=1)


def run_z_image(layer):
    noisy, clean = noise(2, BATCH, DIM)
    mask = torch.eye(BATCH, dtype=torch.int64)
    return layer(noise(BATCH, TOKENS, DIM), None, None, None, mask, noisy, clean)


class Half(NamedTuple):
    """Where the FFN's half of a layer is in upstream's model."""

    layer: str
    norm: str
    ffn: str
    output: int | None = None  # its place among the layer's results, if there are several
    out_norm: str | None = None


class Case(NamedTuple):
    family: str
    config: dict
    run: object
    halves: dict  # by stack
    others: tuple = ()  # the paths of FFNs that have no residual block

    def model(self):
        return randomized(getattr(diffusers, self.family)(**self.config))

    def changed(self, **config):
        return self._replace(config=self.config | config)


LAYER = "transformer_blocks.1"
HEADS = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 2, "in_channels": 4}
JOINT = HEADS | {"joint_attention_dim": 8}
SINGLE = {"num_single_layers": 2}
CROSS = HEADS | {"cross_attention_dim": DIM}
OTHER_NORM = {"norm_eps": EPS, "norm_elementwise_affine": True}
TEXT_FIRST = {
    "image": Half(LAYER, "norm2", "ff", 1),
    "text": Half(LAYER, "norm2_context", "ff_context", 0),
}

LTX = Case(
    "LTXVideoTransformer3DModel",
    CROSS | {"caption_channels": 8},
    run_ltx,
    {None: Half(LAYER, "norm2", "ff")},
)
LTX2 = Case(
    "LTX2VideoTransformer3DModel",
    LTX.config
    | {"audio_num_attention_heads": 2, "audio_attention_head_dim": 8}
    | {"audio_cross_attention_dim": AUDIO_DIM},
    run_ltx2,
    {"video": Half(LAYER, "norm3", "ff", 0), "audio": Half(LAYER, "audio_norm3", "audio_ff", 1)},
)
ERNIE = Case(
    "ErnieImageTransformer2DModel",
    {"hidden_size": DIM, "ffn_hidden_size": 40, "num_layers": 2, "num_attention_heads": 2}
    | {"text_in_dim": 8, "eps": EPS},
    run_ernie,
    {None: Half("layers.1", "adaLN_mlp_ln", "mlp")},
)
WAN = Case(
    "WanTransformer3DModel",
    HEADS | {"ffn_dim": 40, "text_dim": 8, "eps": EPS, "image_dim": 8},
    run_wan,
    {None: Half("blocks.1", "norm3", "ffn")},
    ("condition_embedder.image_embedder.ff",),
)
PIXART = Case(
    "PixArtTransformer2DModel", CROSS | {"sample_size": 4, "patch_size": 2}, run_basic, LTX.halves
)
LEGACY = PIXART._replace(family="Transformer2DModel", halves={None: Half(LAYER, "norm3", "ff")})
COGVIDEOX = Case(
    "CogVideoXTransformer3DModel",
    HEADS | {"time_embed_dim": 8, "text_embed_dim": 8} | {"use_rotary_positional_embeddings": True},
    run_cogvideox,
    {"video": Half(LAYER, "norm2.norm", "ff", 0), "text": Half(LAYER, "norm2.norm", "ff", 1)},
)
HUNYUAN_DIT = Case(
    "HunyuanDiT2DModel",
    CROSS
    | {"hidden_size": DIM, "patch_size": 2, "mlp_ratio": 4.3637}
    | {"cross_attention_dim_t5": 8, "pooled_projection_dim": 8},
    per_sample,
    {None: Half("blocks.1", "norm3", "ff")},
    ("text_embedder",),
)
QWEN = Case(
    "QwenImageTransformer2DModel",
    JOINT | {"axes_dims_rope": (4, 4, 4), "zero_cond_t": True},
    run_qwen,
    {
        "image": Half(LAYER, "img_norm2", "img_mlp", 1),
        "text": Half(LAYER, "txt_norm2", "txt_mlp", 0),
    },
)
SD3 = Case(
    "SD3Transformer2DModel",
    JOINT
    | {"num_layers": 3, "caption_projection_dim": DIM, "pooled_projection_dim": 8}
    | {"sample_size": 4, "pos_embed_max_size": 4},
    per_sample,
    TEXT_FIRST,
)
FLUX = Case(
    "FluxTransformer2DModel", JOINT | SINGLE | {"pooled_projection_dim": 8}, per_sample, TEXT_FIRST
)
FLUX2 = Case(
    "Flux2Transformer2DModel",
    JOINT | SINGLE | {"mlp_ratio": 2.6, "eps": EPS},
    run_flux2,
    TEXT_FIRST,
)
CHROMA = Case(
    "ChromaTransformer2DModel",
    JOINT | SINGLE | {"approximator_hidden_dim": 16, "approximator_layers": 2},
    lambda layer: layer(**streams(), temb=noise(BATCH, 12, DIM)),
    TEXT_FIRST,
    ("distilled_guidance_layer.layers.0", "distilled_guidance_layer.layers.1"),
)
HUNYUAN_VIDEO = Case(
    "HunyuanVideoTransformer3DModel",
    HEADS | SINGLE | {"mlp_ratio": 2.6, "text_embed_dim": 8, "pooled_projection_dim": 8},
    run_hunyuan_video,
    {
        "image": Half(LAYER, "norm2", "ff", 0),
        "text": Half(LAYER, "norm2_context", "ff_context", 1),
        "token_refiner": Half("context_embedder.token_refiner.refiner_blocks.1", "norm2", "ff"),
    },
)
_z_image_half = partial(Half, norm="ffn_norm1", ffn="feed_forward", out_norm="ffn_norm2")
Z_IMAGE = Case(
    "ZImageTransformer2DModel",
    {"dim": DIM, "n_layers": 3, "n_heads": 2, "n_kv_heads": 2, "axes_dims": [4, 4, 4]}
    | {"cap_feat_dim": 8, "siglip_feat_dim": 8, "norm_eps": EPS},
    run_z_image,
    {
        "image": _z_image_half("layers.1"),
        "text": _z_image_half("context_refiner.1"),
        "noise_refiner": _z_image_half("noise_refiner.1"),
        "siglip_refiner": _z_image_half("siglip_refiner.1"),
    },
    ("t_embedder.mlp",),
)

MODELS = [LTX, LTX2, ERNIE, WAN, PIXART, COGVIDEOX, HUNYUAN_DIT, QWEN, SD3, FLUX, FLUX2, CHROMA]
MODELS += [HUNYUAN_VIDEO, Z_IMAGE]
VARIANTS = [
    *[
        LTX.changed(activation_fn=name, **OTHER_NORM)
        for name in ["gelu", "geglu", "geglu-approximate", "swiglu", "linear-silu"]
    ],
    LTX2.changed(ff_bias=False, **OTHER_NORM),
    LTX2.changed(audio_ff_bias=False, activation_fn="geglu"),
    PIXART.changed(activation_fn="geglu", **OTHER_NORM),
    LEGACY.changed(norm_type="ada_norm_single", num_embeds_ada_norm=9)._replace(halves=LTX.halves),
    LEGACY.changed(norm_type="ada_norm_zero", num_embeds_ada_norm=9),
    LEGACY.changed(norm_type="layer_norm", patch_size=None, norm_num_groups=2),
    COGVIDEOX.changed(activation_fn="swiglu", norm_eps=EPS, norm_elementwise_affine=False),
    HUNYUAN_DIT.changed(activation_fn="geglu"),
    SD3.changed(dual_attention_layers=(1,), qk_norm="rms_norm"),
    HUNYUAN_VIDEO.changed(image_condition_type="token_replace"),
]
# The makers' own configs are tested on the weights of diffusers' class for the same model.
FAMILIES = {case.family for case in MODELS + VARIANTS}
FAMILIES |= {"Transformer3DModel", "AVTransformer3DModel", "WanModel"}


class Observed(NamedTuple):
    x: torch.Tensor
    modulation: dict  # those of shift, scale and gate that have any effect
    output: torch.Tensor


@torch.no_grad()
def observe(model, half, run):
    layer = model.get_submodule(half.layer)
    norm, ffn = layer.get_submodule(half.norm), layer.get_submodule(half.ffn)
    last = layer.get_submodule(half.out_norm or half.ffn)

    def once(module=None, value=None):
        """The half's input, the FFN's input and the output, with a module's result replaced."""
        inputs, fed = [], []

        def shrink(_, args):
            # A small input makes eps count. In place, so that the skip connection carries it too.
            inputs.append(args[0].div_(300 * args[0].std()).clone())

        with ExitStack() as hooks:
            hooks.enter_context(norm.register_forward_pre_hook(shrink))
            hooks.enter_context(ffn.register_forward_pre_hook(lambda _, args: fed.append(args[0])))
            if module:
                replace = module.register_forward_hook(lambda *a: torch.full_like(a[-1], value))
                hooks.enter_context(replace)
            output = run(layer)
        output = output if half.output is None else output[half.output]
        tokens = output.shape[1]  # CogVideoX gives its FFN the text and then the video
        x = next(one for one in inputs if one.shape[1] == tokens)
        return x, fed[0][:, :tokens] if half.output else fed[0][:, -tokens:], output

    x, _, output = once()
    shift = once(norm, 0)[1]
    found = {"shift": shift, "scale": once(norm, 1)[1] - shift - 1, "gate": once(last, 1)[2] - x}
    modulation = {
        name: value[:, 0] if torch.allclose(value, value[:, :1], atol=1e-5) else value
        for name, value in found.items()
        if (value - float(name == "gate")).abs().max() > 1e-5
    }
    return Observed(x, modulation, output)
