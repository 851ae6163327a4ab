import pytest
import torch
from families.upstream import assert_computes, layers_in, observe_block, observe_ffn
from transformers import AutoModel

import blockforge as bf


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "stack"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
        ("google/flan-t5-small", "encoder"),
        ("google-t5/t5-small", "decoder"),
        ("openai-community/gpt2", None),
    ],
)
def test_matches_transformers(name, stack):
    layers, run = layers_in(AutoModel.from_pretrained(name, dtype=torch.float32), stack)
    options = {"layer": 3, "stack": stack, "dtype": "float32"}
    assert_computes(bf.from_pretrained(name, **options), observe_ffn(layers[3], run))
    block = bf.from_pretrained(name, residual=True, **options)
    assert_computes(block, observe_block(layers[3], run, starts_with_norm=True))
