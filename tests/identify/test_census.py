"""A seeded sample of the census, and checks that the census can tell wrong from right."""

import random

import pytest
import torch

import blockforge as bf
from census import judging
from census.classes import FFNClass, named_like_ffns
from census.judging import Result, judge
from census.report import report, shortfalls

GEMMA = FFNClass("transformers.models.gemma.modeling_gemma", "GemmaMLP")


def test_a_sample_is_right_or_refused():
    results = [judge(one) for one in random.Random(0).sample(named_like_ffns(), 60)]
    kinds = [one.kind for one in results]
    assert kinds.count("dense") >= 40 and kinds.count("mixture") >= 6
    # The whole census must reach 93% and 75%. These leave room for the luck of a small draw.
    assert not shortfalls(results, {"dense": 0.87, "mixture": 0.6}), report(results)


def test_the_other_gelu_is_wrong(monkeypatch):
    read = bf.from_torch

    def with_the_exact_gelu(module):
        block = read(module)
        other = bf.build(block.spec.replace(activation="gelu"))
        other.update(block.parameters())
        return other

    assert judge(GEMMA).status == "right"
    monkeypatch.setattr(bf, "from_torch", with_the_exact_gelu)
    assert judge(GEMMA).status == "wrong"


@pytest.mark.parametrize(
    ("from_torch", "cause"),
    [(lambda module: lambda x: x * float("nan"), "off by nan"), (lambda module: {}[0], "KeyError")],
)
def test_nan_and_a_crash_are_wrong(monkeypatch, from_torch, cause):
    monkeypatch.setattr(bf, "from_torch", from_torch)
    result = judge(GEMMA)
    assert result.status == "wrong" and cause in result.cause


def test_no_weight_is_left_at_zero_or_one():
    glm = FFNClass("transformers.models.glm4_moe.modeling_glm4_moe", "Glm4MoeMoE")
    t5 = FFNClass("transformers.models.t5.modeling_t5", "T5LayerFF")
    for ffn_class in [glm, t5]:
        for tensor in judging.small_instance(ffn_class.load()).module.state_dict().values():
            assert not torch.isin(tensor, torch.tensor([0.0, 1.0])).any()


def test_one_wrong_class_or_too_many_refusals_fall_short():
    right, refused = Result(GEMMA, "right", "dense"), Result(GEMMA, "refused", "dense")
    assert not shortfalls([right] * 93 + [refused] * 7)
    assert shortfalls([right] * 92 + [refused] * 8)
    assert shortfalls([right] * 99 + [Result(GEMMA, "wrong", "dense")])
