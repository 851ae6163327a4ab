"""LoRA files for diffusion transformers, against diffusers' own loading of them."""

import mlx.core as mx
import pytest
import torch
from checkpoint.support import write
from formats.adapter_models import assert_same, edit_tensors, randomize, renamed

import blockforge as bf

FILE = "pytorch_lora_weights.safetensors"
LAYERS = "ff.net.0.proj", "ff.net.2", "attn1.to_q"


@pytest.fixture
def model(tmp_path):
    from diffusers import LTXVideoTransformer3DModel

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": 32}
    model = LTXVideoTransformer3DModel(**sizes, num_layers=1, caption_channels=8).eval()
    model.save_pretrained(tmp_path / "base")
    return model


def write_lora(model, path, root, alphas=(), metadata=None):
    """With no config, and a rank for each layer."""
    tensors = {}
    for rank, layer in enumerate(f"transformer_blocks.0.{name}" for name in LAYERS):
        outputs, inputs = model.get_submodule(layer).weight.shape
        tensors[f"{root}{layer}.lora_A.weight"] = 0.2 * torch.randn(rank + 2, inputs)
        tensors[f"{root}{layer}.lora_B.weight"] = 0.2 * torch.randn(outputs, rank + 2)
        tensors |= {f"{root}{layer}.alpha": torch.tensor(one) for one in alphas[rank : rank + 1]}
    return write(path, tensors, metadata)


def assert_merged(model, tmp_path, adapter):
    block = bf.from_pretrained(tmp_path / "base", adapter=adapter)
    assert_same(block, model.transformer_blocks[0].ff)


@pytest.mark.parametrize("writer", ["model", "pipeline"])
def test_the_config_in_the_metadata(model, tmp_path, writer):
    from diffusers.loaders import LTXVideoLoraLoaderMixin
    from peft import LoraConfig, get_peft_model_state_dict

    pattern = {r"^transformer_blocks\.0\.ff\.net\.2": 11}
    config = LoraConfig(r=4, lora_alpha=2, target_modules=list(LAYERS), alpha_pattern=pattern)
    model.add_adapter(config)
    randomize(one for name, one in model.named_parameters() if "lora_" in name)
    if writer == "model":
        model.save_lora_adapter(tmp_path / "lora")
    else:
        LTXVideoLoraLoaderMixin.save_lora_weights(
            tmp_path / "lora",
            get_peft_model_state_dict(model),
            transformer_lora_adapter_metadata=config.to_dict(),
        )
    for adapter in (tmp_path / "lora", tmp_path / "lora" / FILE):
        assert_merged(model, tmp_path, adapter)


@pytest.mark.parametrize("root", ["transformer.", "diffusion_model."])
def test_with_no_config_the_scale_is_one(model, tmp_path, root):
    from diffusers.loaders import LTXVideoLoraLoaderMixin

    file = write_lora(model, tmp_path / "style.safetensors", root)
    model.load_lora_adapter(LTXVideoLoraLoaderMixin.lora_state_dict(str(file)))
    other = {f"text_encoder.layers.0.mlp.fc1.lora_{part}.weight": mx.ones((2, 2)) for part in "AB"}
    edit_tensors(file, lambda tensors: tensors | other)
    assert_merged(model, tmp_path, file)


def test_an_alpha_for_each_layer(model, tmp_path):
    from diffusers.loaders import FluxLoraLoaderMixin

    file = write_lora(model, tmp_path / "style.safetensors", "transformer.", (1.0, 7.0, 7.0))
    tensors, alphas = FluxLoraLoaderMixin.lora_state_dict(str(file), return_alphas=True)
    model.load_lora_adapter(tensors, network_alphas=alphas)
    assert_merged(model, tmp_path, file)
    edit_tensors(file, renamed(("lora_A", "lora_down"), ("lora_B", "lora_up")))
    assert_merged(model, tmp_path, file)


@pytest.mark.parametrize(
    "root, alphas, metadata",
    [("transformer.", (1.0,), None), ("transformer.", (), {"alpha": "8"}), ("", (), None)],
)
def test_a_scale_that_is_not_certain(model, tmp_path, root, alphas, metadata):
    file = write_lora(model, tmp_path / "style.safetensors", root, alphas, metadata)
    with pytest.raises(bf.BlockforgeError, match=r"scale (of its LoRA )?is unknown"):
        bf.from_pretrained(tmp_path / "base", adapter=file)
