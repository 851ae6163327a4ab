"""Saving, loading and checking blocks with a modulation and a layer scale."""

import mlx.core as mx
import pytest
from checkpoint.support import RESIDUAL, bits
from checkpoint.test_validation import problems

import blockforge as bf

SPEC = RESIDUAL | {"layer_scale": True, "modulation": ["shift", "gate"]}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_saved_block_comes_back(tmp_path, dtype):
    block = bf.build(SPEC, dtype=dtype)
    block.layer_scale.apply(lambda weight: mx.random.normal(weight.shape).astype(weight.dtype))
    bf.save(block, tmp_path / "block.safetensors")
    loaded = bf.load(tmp_path / "block.safetensors")
    assert loaded.spec == block.spec and bits(loaded) == bits(block)


def test_another_modulation_than_the_saved_one_is_reported(tmp_path):
    bf.save(bf.build(SPEC), tmp_path / "block.safetensors")
    assert problems(tmp_path / "block.safetensors", SPEC) == [[]]
    ((found,),) = problems(tmp_path / "block.safetensors", SPEC | {"modulation": ["gate"]})
    assert found.path == ("modulation",) and "is [gate], but" in found.message
    assert "gives [shift, gate]" in found.message
