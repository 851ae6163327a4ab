"""The vision and audio cases: a model type, with what its tiny config needs or should vary."""

import torch
import transformers
from families.cases import WRAPPED_CASES
from families.upstream import randomized, tiny_config, tiny_model

IMAGE = {"image_size": 8, "patch_size": 4}
SPEECH = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2]}
SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
PRE_NORM = SPEECH | {"do_stable_layer_norm": True}
SAM = IMAGE | {"mlp_ratio": 1.5, "output_channels": 32, "num_pos_feats": 16, "window_size": 0}
SAM_PARTS = {
    "vision_config": ("sam_vision_model", SAM | {"mlp_dim": 40, "intermediate_size": 64}),
    "mask_decoder_config": ("sam_mask_decoder", {"mlp_dim": 24}),
    "prompt_encoder_config": ("sam_prompt_encoder", IMAGE),
}


def two_towers(name):
    return {f"{part}_config": (f"{name}_{part}_model", {}) for part in ("text", "vision")}


# The class, its model type, changes to the config, and the stacks.
MODELS = [
    ("ViTForImageClassification", "vit", IMAGE, [None]),
    ("DeiTForImageClassificationWithTeacher", "deit", IMAGE, [None]),
    ("BeitForImageClassification", "beit", IMAGE | {"use_relative_position_bias": True}, [None]),
    ("BeitModel", "beit", IMAGE | {"layer_scale_init_value": 0.0}, [None]),
    ("Dinov2ForImageClassification", "dinov2", {"mlp_ratio": 3}, [None]),
    ("Dinov2Model", "dinov2", {"use_swiglu_ffn": True}, [None]),
    ("Dinov2WithRegistersForImageClassification", "dinov2_with_registers", {}, [None]),
    ("Dinov2WithRegistersBackbone", "dinov2_with_registers", {"use_swiglu_ffn": True}, [None]),
    ("DINOv3ViTModel", "dinov3_vit", {}, [None]),
    ("DINOv3ViTBackbone", "dinov3_vit", {"use_gated_mlp": True, "mlp_bias": True}, [None]),
    ("CLIPModel", "clip", two_towers("clip"), ["text", "vision"]),
    ("CLIPTextModelWithProjection", "clip_text_model", {}, ["text"]),
    ("CLIPVisionModel", "clip_vision_model", {}, ["vision"]),
    ("SiglipModel", "siglip", two_towers("siglip"), ["text", "vision"]),
    ("SiglipTextModel", "siglip_text_model", {}, ["text"]),
    ("SiglipVisionModel", "siglip_vision_model", {}, ["vision"]),
    ("Siglip2Model", "siglip2", two_towers("siglip2"), ["text", "vision"]),
    ("Siglip2TextModel", "siglip2_text_model", {}, ["text"]),
    ("Siglip2VisionModel", "siglip2_vision_model", {"vision_use_head": False}, ["vision"]),
    ("SamModel", "sam", SAM_PARTS, ["vision", "decoder"]),
    ("SamVisionModel", "sam_vision_model", SAM, ["vision"]),
    ("PixtralVisionModel", "pixtral", {}, ["vision"]),
    ("Wav2Vec2ForCTC", "wav2vec2", SPEECH, [None]),
    ("Wav2Vec2Model", "wav2vec2", PRE_NORM, [None]),
    ("HubertForCTC", "hubert", SPEECH, [None]),
    ("HubertModel", "hubert", PRE_NORM, [None]),
    ("WavLMForCTC", "wavlm", SPEECH, [None]),
    ("WavLMModel", "wavlm", PRE_NORM, [None]),
    ("Gemma3nAudioEncoder", "gemma3n_audio", {"conf_num_hidden_layers": 2}, ["audio", "audio_end"]),
    ("Gemma4AudioModel", "gemma4_audio", {"use_clipped_linears": False}, ["audio", "audio_end"]),
]
FIXED_EPS = {"layer_norm_eps": 1e-5}
# A multimodal model, the type of its vision tower, and changes to that one's config.
TOWERS = [
    ("gemma3", "siglip_vision_model", {"vision_use_head": False}),
    ("gemma4", "gemma4_vision", {}),
    ("kimi_k25", "kimi_k25_vision", {}),
    ("llama4", "llama4_vision_model", {"hidden_act": "gelu", "norm_eps": 1e-5}),
    ("llava", "clip_vision_model", {}),
    ("llava", "pixtral", {}),
    ("llava", "dinov2", {}),
    ("minimax_m3_vl", "minimax_m3_vl_vision", {}),
    ("mistral3", "pixtral", {}),
    ("muse_glimmer", "muse_glimmer_vision", FIXED_EPS),
    ("paligemma", "siglip_vision_model", {}),
    ("qwen2_vl", "qwen2_vl_vision", {"hidden_size": 16, "mlp_ratio": 3}),
    ("qwen2_5_vl", "qwen2_5_vl_vision", {}),
    ("qwen3_vl", "qwen3_vl_vision", {}),
    ("qwen3_vl_moe", "qwen3_vl_moe_vision", {}),
    ("qwen3_5", "qwen3_5_vision", {}),
    ("qwen3_5_moe", "qwen3_5_moe_vision", {}),
    ("step3p7", "step3p5_vision", {"mlp_ratio": 1.5}),
]
COVERED = {case[1] for case in MODELS + TOWERS} | {"pixtral_vision", "sam_mask_decoder"}


def model_for(class_name, model_type, changes):
    fields = {
        name: tiny_config(value[0], **value[1]) if name.endswith("_config") else value
        for name, value in changes.items()
    }
    return randomized(getattr(transformers, class_name)(tiny_config(model_type, **fields)))


def multimodal_model(name, tower, changes):
    _, text, text_changes = next(case for case in WRAPPED_CASES if case[0] == name)
    parts = {"text_config": tiny_config(text, **text_changes)}
    return tiny_model(tiny_config(name, vision_config=tiny_config(tower, **changes), **parts))


def layers_of(model, stack):
    """The first list of layers whose path or class shows that it is this stack."""
    words = {"vision": ("vision", "visual"), "text": ("text",), "decoder": ("mask_decoder",)}
    return next(
        module
        for path, module in model.named_modules(prefix=type(model).__name__)
        if isinstance(module, torch.nn.ModuleList)
        and len(module)
        and any(hasattr(module[0], name) for name in FFNS)
        and any(word in path.lower() for word in words.get(stack, [""]))
    )


FFNS = ["mlp", "feed_forward", "feed_forward1", "ffw_layer_start"]
