import pytest

from blockforge.upstream.stacks import stacks_among


@pytest.mark.parametrize(
    "paths, expected",
    [
        ("layers.0.mlp layers.2.moe head", {"blocks": [0, 2], "head": [0]}),
        (
            "encoder.block.0.layer.1 encoder.block.1.layer.1 decoder.h.0",
            {"encoder": [0, 1], "decoder": [0]},
        ),
        (
            "visual.blocks.0 visual.mergers.0 llm.h.0",
            {"vision": [0], "visual.mergers": [0], "text": [0]},
        ),
        ("text.encoder.0 text.adder.0", {"text.encoder": [0], "text.adder": [0]}),
        ("h.0.ff1 h.0.ff2 h.1.ff1", {"h.ff1": [0, 1], "h.ff2": [0]}),
        ("stages.0.h.0 stages.1.h.0 stages.1.h.1", {"stages.0.h": [0], "stages.1.h": [0, 1]}),
    ],
)
def test_names_and_layer_numbers(paths, expected):
    stacks = stacks_among(paths.split())
    assert [(name, list(stack.ffns)) for name, stack in stacks.items()] == list(expected.items())
