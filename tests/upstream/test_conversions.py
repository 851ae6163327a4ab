"""Each way in which transformers rearranges an FFN's tensors as it loads them."""

import pytest
from transformers import conversion_mapping
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    Interleave,
    MergeModulelist,
    Transpose,
    WeightConverter,
)
from upstream.sweep import check, small_model

import blockforge as bf

DENSE, MIXTURE = "aimv2_vision_model", "sarvam_moe"
GATE_UP = ["gate_proj.weight", "up_proj.weight"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def each(names, *steps):
    return [(name, name, steps) for name in names]


def saved_with(converters, family, folder, monkeypatch):
    """A model that transformers has written with the reverse of these conversions."""

    def mapping(name):
        if name not in (family, "legacy"):
            return None
        return [WeightConverter(*one[:2], list(one[2])) for one in converters if name == family]

    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", mapping)
    (model := small_model(family)).save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "family, converters",
    [
        (DENSE, [("both.weight", GATE_UP, [Chunk(0)])]),
        (DENSE, [("both.weight", GATE_UP[::-1], [Chunk(0)])]),
        (DENSE, [("both.weight", GATE_UP, [Interleave(0), Chunk(0)])]),
        (DENSE, each([*GATE_UP, "down_proj.weight"], Transpose())),
        (MIXTURE, each(STACKS, Transpose(1, 2))),
        (MIXTURE, each(STACKS, Transpose(1, 2, check_dims=True))),
        (
            MIXTURE,
            each(STACKS[:1], Transpose(1, 2), Interleave(1)) + each(STACKS[1:], Transpose(1, 2)),
        ),
        (MIXTURE, [(["mlp.experts.a", "mlp.experts.b"], STACKS[0], [Concatenate(1)])]),
        (MIXTURE, [("mlp.experts.*.both.weight", STACKS[0], [MergeModulelist(0)])]),
    ],
)
def test_what_a_layout_describes_is_undone(family, converters, tmp_path, monkeypatch):
    assert len(check(saved_with(converters, family, tmp_path, monkeypatch), tmp_path)) == 2


def test_any_other_step_is_refused_by_name(tmp_path, monkeypatch):
    saved_with([("both.weight", GATE_UP, [Chunk(1)])], DENSE, tmp_path, monkeypatch)
    with pytest.raises(bf.BlockforgeError, match=r"gate_proj\.weight from .*both\.weight by Chunk"):
        bf.from_pretrained(tmp_path)
