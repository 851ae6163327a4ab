"""Tiny models with trained adapters, from transformers and PEFT."""

import json
import warnings

import mlx.core as mx
import torch
from checkpoint.support import relative_error, write, write_json

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 40}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
FFN = ["gate_proj", "up_proj", "down_proj"]
TENSORS = "adapter_model.safetensors"
X = torch.randn(1, 12, 32, generator=torch.Generator().manual_seed(0))


def randomize(parameters):
    with torch.no_grad():
        for parameter in parameters:
            parameter.add_(0.2 * torch.randn_like(parameter))


def base_model(folder, model_type="llama", auto="AutoModelForCausalLM", sizes=SIZES, **config):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | config)
    model = getattr(transformers, auto).from_config(config).eval()
    randomize(model.parameters())
    model.save_pretrained(folder)
    return model


def train(model, folder, targets=FFN, **options):
    """Wraps `model` in place, moves all that PEFT would train, and saves the adapter."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=targets, **{"r": 4, "lora_alpha": 6} | options)
    with warnings.catch_warnings(action="ignore"):
        wrapped = get_peft_model(model, config).eval()
        randomize(one for one in wrapped.parameters() if one.requires_grad)
        wrapped.save_pretrained(folder)
    return wrapped


def output_of(module):
    y = module(X)
    return (y[0] if isinstance(y, tuple) else y).detach().reshape(X.shape)


def assert_same(block, module):
    assert relative_error(block(mx.array(X)), output_of(module)) < 1e-5


def edit_json(path, **fields):
    write_json(path, json.loads(path.read_text()) | fields)


def edit_tensors(path, change):
    """`change` takes the dict of arrays, and returns a new one."""
    tensors, metadata = mx.load(str(path), return_metadata=True)
    mx.eval(tensors)
    write(path, change(tensors), metadata)


def renamed(*pairs):
    def rename(name):
        for old, new in pairs:
            name = name.replace(old, new)
        return name

    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}
