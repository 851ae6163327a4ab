"""An adapter's files, read into updates and whole tensors."""

import re
from typing import NamedTuple

from blockforge.errors import BlockforgeError, listed, shown
from blockforge.formats.adapters.fitting import model_type_of
from blockforge.formats.adapters.lora import Lora, configure, find_loras
from blockforge.formats.adapters.settings import AdapterSettings, read_settings
from blockforge.sources.adapter_files import ADAPTER_CONFIG
from blockforge.sources.model_config import ModelConfig, parse_json
from blockforge.sources.tensors import Tensors

_METADATA = "lora_adapter_metadata"
_DENOISER = ("transformer.", "diffusion_model.", "model.diffusion_model.", "unet.")
_TEXT_ENCODER = re.compile(r"text_encoder(_\d)?\.")
# With `bias: all`, PEFT saves a trained module's bias two more times, before and after training.
_BIAS_COPY = re.compile(r"\.(original_module|modules_to_save)\..*bias$")
_SHIFTED_NORMS = ("qwen3_5", "qwen3_next", "step3p5")
_OTHER_FORMATS = {
    "LyCORIS'": re.compile(r"^lycoris_|\.(hada_[wt]|lokr_[wt]|oft_)|\.dora_scale$|\.lora_mid\."),
    "kohya's": re.compile(r"^lora_(unet|te\d?|transformer)_"),
    "XLabs'": re.compile(r"\.processor\.\w*lora"),
}


class Adapter(NamedTuple):
    source: Tensors
    settings: AdapterSettings | None
    loras: list[Lora]
    whole: list[str]  # the tensors that take the place of the base's


def read_adapter(source: Tensors, config: ModelConfig | None, base: Tensors) -> Adapter:
    """`config` is the one beside the file. It may have one of its own, as diffusers writes it."""
    names = list(source.names)
    for kind, pattern in _OTHER_FORMATS.items():
        if found := next(filter(pattern.search, names), None):
            raise BlockforgeError(
                f"{source.label} is in {kind} format ({listed([found])}), which is not read; load "
                "it in diffusers, and save it with save_lora_adapter() or after fuse_lora()"
            )
    root, settings = "", None
    if config and _METADATA not in source.metadata:
        settings = read_settings(config)
    else:
        root = _denoisers_root(names, base)
        # A pipeline's other models have checkpoints of their own.
        names = [name for name in names if not (root and _TEXT_ENCODER.match(name))]
        settings, root = _embedded_settings(source, root)
    loras = find_loras(source, names)
    if not (loras or (names and settings and settings.is_full)):
        raise BlockforgeError(
            f"{source.label} holds no LoRA, such as `lora_A.weight` or `lora_a`; it has "
            + (listed(names) or "no tensors")
        )
    if not settings:
        _require_certain_scale(source, loras, is_diffusers=bool(root))
    configure(loras, settings, root)
    used = {name for lora in loras for name in lora.names.values()}
    whole = [name for name in names if name not in used and not _BIAS_COPY.search(name)]
    if whole and settings and not (settings.peft or settings.is_full):
        raise BlockforgeError(f"{source.label}: mlx-lm's LoRA has no place for {listed(whole)}")
    _require_same_units(source, base, whole, is_mlx_lms=bool(settings and not settings.peft))
    return Adapter(source, settings, loras, whole)


def unknown_scale(label: str) -> BlockforgeError:
    return BlockforgeError(
        f"{label} has no {ADAPTER_CONFIG} beside it, so the scale of its LoRA is unknown. Put the "
        "training run's there, or for weights that still have their LoRA layers, name it with "
        'adapter= or --adapter. For PEFT, {"peft_type": "LORA", "r": R, "lora_alpha": ALPHA} will '
        'do; for mlx-lm, {"lora_parameters": {"rank": R, "scale": SCALE}}'
    )


def _require_same_units(source: Tensors, base: Tensors, whole: list[str], is_mlx_lms: bool) -> None:
    """mlx-lm adds 1 to some models' norms as it converts them, and scales Falcon-H1's layers."""
    if (model_type := model_type_of(base)) == "gguf/falcon-h1":
        raise BlockforgeError(
            f"llama.cpp scales this model's weights as it converts them, so {source.label} does "
            f"not fit {base.label}; name the weights that it was trained on"
        )
    kernel = next((name for name in base.names if name.endswith(".conv1d.weight")), "")
    has_shifted_norms = model_type.startswith(_SHIFTED_NORMS) or ".linear_attn." in kernel
    if model_type != "falcon_h1" and not (has_shifted_norms and any("norm" in n for n in whole)):
        return
    is_converted = any(".switch_mlp." in name for name in base.names)
    if kernel:  # mlx-lm moves its channels to the last axis
        is_converted = base.entry(kernel).shape[-1:] == (1,)
    if is_converted != is_mlx_lms:
        wanted = "that mlx_lm.convert wrote" if is_mlx_lms else "as transformers stores them"
        raise BlockforgeError(
            f"mlx-lm changes this model's values as it converts them, so {source.label} fits only "
            f"weights {wanted}, and not {base.label}"
        )


def _denoisers_root(names: list[str], base: Tensors) -> str:
    config = base.config.data if base.config else {}
    if "architectures" in config and "_class_name" not in config:  # GPT-2 has a `transformer.` too
        return ""
    return next((root for root in _DENOISER for name in names if name.startswith(root)), "")


def _embedded_settings(source: Tensors, root: str) -> tuple[AdapterSettings | None, str]:
    """The config in the metadata, and the root that the patterns in it leave out."""
    if _METADATA not in source.metadata:
        return None, root
    label = f"the config in {source.label}"
    data = parse_json(source.metadata[_METADATA], label)
    if not any("." in key for key in data):  # one model wrote it, and not a pipeline
        return read_settings(ModelConfig(label, {"peft_type": "LORA"} | data)), ""
    own = {key.removeprefix(root): data[key] for key in data if root and key.startswith(root)}
    if not own:
        raise BlockforgeError(f"{label} has no settings for this model, only {listed(data)}")
    return read_settings(ModelConfig(label, {"peft_type": "LORA"} | own)), root


def _require_certain_scale(source: Tensors, loras: list[Lora], is_diffusers: bool) -> None:
    """With no config, diffusers scales by a layer's `alpha` over its rank, or else by 1."""
    if not (without := [lora for lora in loras if "alpha" not in lora.names]):
        return
    if not is_diffusers or without[0].is_mlx:
        raise unknown_scale(source.label)
    # In these two cases, diffusers' pipelines differ.
    if len(without) < len(loras):
        raise without[0].error("has no `alpha` as other layers do, so its scale is unknown")
    if (alpha := source.metadata.get("alpha")) is not None:
        ranks = {str(size) for lora in loras if "A" in lora.names for size in lora.shape("A")[:1]}
        if ranks != {alpha.removesuffix(".0")}:
            raise BlockforgeError(
                f"{source.label} has the `alpha` {shown(alpha)} in its metadata, which only some "
                f"pipelines obey, so its scale is unknown; state it in an {ADAPTER_CONFIG}"
            )
