"""Checkpoints whose names all start with what a training or export wrapper adds."""

import pytest
from checkpoint.support import bits, under, write, write_llama

import blockforge as bf


@pytest.mark.parametrize(
    "wrapper",
    [
        "_orig_mod",
        "module",
        "base_model.model",
        "diffusion_model",
        "model.diffusion_model",
        "model._orig_mod",
        "module._orig_mod.base_model.model",
    ],
)
def test_a_wrapped_model_loads(tmp_path, wrapper):
    tensors = write_llama(tmp_path, layers=2)
    for file in tmp_path.glob("model*"):
        file.rename(file.with_name(f"{file.name}.old"))
    write(tmp_path / "model.safetensors", {f"{wrapper}.{n}": t for n, t in tensors.items()})
    block = bf.from_pretrained(tmp_path, 1, residual=True)
    assert bits(block.ffn) == bits(under("model.layers.1.mlp", tensors))
    assert bits(block.norm) == bits(under("model.layers.1.post_attention_layernorm", tensors))
    assert list(bf.load_blocks(tmp_path)) == [f"{wrapper}.model.layers.{n}.mlp" for n in (0, 1)]
