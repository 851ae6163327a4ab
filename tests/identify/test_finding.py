"""The FFNs of whole models, in both frameworks."""

import mlx.core as mx
import mlx.nn as nn
import pytest
import torch
from checkpoint.support import bits
from families.upstream import tiny_config, tiny_model
from nn.support import assert_close
from patching import support as mlx_lm_models

import blockforge as bf
from blockforge.identify.blocks import block_of
from blockforge.identify.finding import find_ffns


@pytest.mark.parametrize("form", ["float", "quantized", "patched"])
@pytest.mark.parametrize(
    "family", ["llama", "phi3", "mixtral", "qwen2_moe", "deepseek_v3", "gpt_oss"]
)
def test_an_mlx_models_ffns_are_found_whole(family, form):
    model = mlx_lm_models.tiny_model(family)
    if form == "quantized":
        nn.quantize(
            model, 32, class_predicate=lambda p, m: "mlp" in p and hasattr(m, "to_quantized")
        )
    if form == "patched":
        bf.patch(model)
    found, modules = find_ffns(model), dict(model.named_modules())
    assert [one.path.split(".")[2] for one in found] == ["0", "1"]
    x = mx.random.normal((2, 5, 32))
    for path, identified, reason in found:
        assert identified, reason
        assert_close(block_of(identified, model)(x), modules[path](x))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "gpt_oss", "t5", "bert", "opt"])
def test_a_torch_models_ffns_are_those_of_its_checkpoint(family, device, tmp_path):
    model = tiny_model(tiny_config(family))
    model.save_pretrained(tmp_path)
    expected, before = list(bf.load_blocks(tmp_path).values()), repr(model)
    model.to(device)
    run = (lambda: model(torch.ones(1, 5, dtype=int))) if family in ("bert", "opt") else None
    found = [one for one in find_ffns(model, run) if "cls" not in one.path]
    for (_, identified, reason), block in zip(found, expected, strict=True):
        assert identified, reason
        assert identified.spec == block.spec.replace_in_ffn(
            **({"overflows_float16": False} if family == "t5" else {})
        )
        if device == "cpu":
            assert bits(block_of(identified, model)) == bits(block)
    assert repr(model) == before and next(model.parameters()).device.type == device


def test_an_inline_ffn_is_reported_without_a_run_and_identified_with_one():
    model = nn.TransformerEncoder(2, 32, 2, activation=nn.gelu_approx)
    model.set_dtype(mx.bfloat16)
    assert [(one.path, one.identified) for one in find_ffns(model)] == [
        (f"layers.{n}", None) for n in "01"
    ]
    found = find_ffns(model, lambda: model(mx.ones((1, 5, 32), mx.bfloat16), None))
    assert [one.identified.spec.activation for one in found] == ["gelu_tanh"] * 2
    assert type(model.layers[0].linear1) is nn.Linear
