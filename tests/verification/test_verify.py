import re

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from checkpoint.support import bits
from cli.support import cli
from families.upstream import tiny_config, tiny_model
from safetensors.torch import save_file
from transformers import T5EncoderModel
from verification.upstream import DIM, Gated, Mixture, Residual, capture, ported

import blockforge as bf

GATED = {"type": "gated", "activation": "silu", "inner_dim": 48}
RESIDUAL = {"type": "residual", "ffn": GATED, "norm": {"type": "rms", "eps": 1e-6}}
MOE = {
    "type": "moe",
    "num_experts": 16,
    "top_k": 2,
    "score": "softmax",
    "renormalize": True,
    "expert": GATED | {"inner_dim": 8},
}
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def changes(report):
    assert not report and not report.passed
    return [match.change for match in report.matches]


def swapped(module):
    return {"gate_proj.weight": module.up_proj.weight, "up_proj.weight": module.gate_proj.weight}


@every_dtype
@pytest.mark.parametrize("spec, kind", [(GATED, Gated), (RESIDUAL, Residual), (MOE, Mixture)])
def test_a_right_block_passes(spec, kind, dtype, both_ways):
    module = kind()
    io = capture(module, dtype, tokens=200)
    report = bf.verify(ported(spec, module), *io)
    assert report and not report.matches, report
    assert report.dtype == str(dtype).removeprefix("torch.")
    assert str(report).startswith("pass")


def test_the_wrong_gelu_is_named_in_float32():
    module = Gated("gelu_tanh")
    report = bf.verify(ported(GATED | {"activation": "gelu"}, module), *capture(module))
    assert changes(report) == ["activation: gelu_tanh"]
    line = r"matches with activation: gelu_tanh \(error \de-[78], was \de-[45]\)"
    assert re.fullmatch(line, str(report).splitlines()[1])


@pytest.mark.parametrize("widen", [False, True])
def test_bfloat16_is_too_coarse_for_the_wrong_gelu(widen):
    module = Gated("gelu_tanh")
    x, y = capture(module, torch.bfloat16)
    io = (x.float().numpy(), y.float().numpy()) if widen else (x, y)
    report = bf.verify(ported(GATED | {"activation": "gelu"}, module), *io)
    assert report.passed and report.dtype == "bfloat16"
    assert re.search("too coarse to tell .*activation: gelu_tanh", str(report))


@every_dtype
def test_activation_and_swap_are_named_in_every_dtype(dtype):
    module = Gated("relu")
    io = capture(module, dtype)
    assert changes(bf.verify(ported(GATED, module), *io)) == ["activation: relu"]
    report = bf.verify(ported(GATED | {"activation": "relu"}, module, **swapped(module)), *io)
    assert changes(report) == ["gate and up swapped"]
    assert "halves are reversed" in str(report)


def test_two_slips_at_once():
    module = Gated("gelu_tanh")
    block = ported(GATED | {"activation": "gelu"}, module, **swapped(module))
    report = bf.verify(block, *capture(module))
    assert changes(report) == ["gate and up swapped and activation: gelu_tanh"]


@pytest.mark.parametrize("stored", ["gate first", "up first", "not interleaved"])
def test_interleaving(stored):
    module = Gated()
    pair = [module.gate_proj.weight, module.up_proj.weight][:: -1 if stored == "up first" else 1]
    if stored == "not interleaved":
        gate, up = torch.cat(pair)[::2], torch.cat(pair)[1::2]
    else:
        gate, up = torch.stack(pair, 1).flatten(0, 1).chunk(2)
    block = ported(GATED, module, **{"gate_proj.weight": gate, "up_proj.weight": up})
    (change,) = changes(bf.verify(block, *capture(module)))
    assert "interleaved" in change and change.endswith(stored)


def test_square_weights_transposed():
    module, spec = Gated(inner=DIM), GATED | {"inner_dim": DIM}
    io = capture(module)
    block = ported(spec, module, **{"down_proj.weight": module.down_proj.weight.T})
    assert changes(bf.verify(block, *io)) == ["down_proj.weight transposed"]
    block = ported(spec, module, **{key: w.T for key, w in module.state_dict().items()})
    assert changes(bf.verify(block, *io)) == ["every square weight transposed"]


def test_a_clamp_that_upstream_lacks():
    module = Gated()
    report = bf.verify(ported(GATED | {"clamp": 1}, module), *capture(module, size=10))
    assert changes(report) == ["no clamp"]


@every_dtype
def test_a_token_with_huge_outputs_does_not_hide_the_others(dtype):
    module = Gated().to(dtype)
    x, _ = capture(module, dtype)
    x[0] *= 60
    assert bf.verify(ported(GATED, module), x, module(x))
    report = bf.verify(ported(GATED | {"activation": "gelu"}, module), x, module(x))
    assert changes(report) == ["activation: silu"]


def test_biases():
    module = Gated(bias=True)
    block = ported(GATED | {"bias": True}, module)
    module.up_proj.bias = None
    assert changes(bf.verify(block, *capture(module))) == ["up_proj.bias dropped"]
    module.gate_proj.bias = None
    assert "the last bias is missing" in str(bf.verify(ported(GATED, module), *capture(module)))


@pytest.mark.parametrize(
    "upstream, ours, change",
    [
        ({"norm": torch.nn.LayerNorm}, {"norm": {"bias": True}}, "norm.type: layer"),
        ({}, {"norm": {"offset": 1}}, "norm.offset: 0"),
        ({"eps": 1e-5}, {}, "norm.eps: 1e-5"),
        ({"placement": "post"}, {}, "placement: post"),
        ({"scale": 0.22}, {}, "scale: 0.22"),
        ({"scale": 0.5, "placement": "post"}, {"placement": "post"}, "scale: 0.5"),
        ({"scale": 0.5, "eps": 1e-5}, {}, "norm.eps: 1e-5 and scale: 0.5"),
    ],
)
def test_residual_slips(upstream, ours, change):
    module = Residual(**upstream)
    spec = bf.build(RESIDUAL, dim=DIM).spec.replace(**ours)
    size = 0.01 if "eps" in upstream else 2
    assert changes(bf.verify(ported(spec, module), *capture(module, size=size))) == [change]


def test_a_slip_below_the_tolerance_still_fails():
    module = Residual()
    block = ported(RESIDUAL | {"norm": {"type": "rms", "eps": 1e-4}}, module)
    report = bf.verify(block, *capture(module, size=4))
    assert report.error < report.tolerance
    assert "norm.eps: 1e-6" in changes(report)


@pytest.mark.parametrize("placement", ["pre", "post"])
def test_the_skip_connection_does_not_dilute_the_error(placement):
    module = Residual(placement=placement)
    module.ffn = Gated("gelu_tanh")
    module.ffn.down_proj.weight.data *= 0.1
    io, spec = capture(module), RESIDUAL | {"placement": placement}
    assert bf.verify(ported(spec | {"ffn": GATED | {"activation": "gelu_tanh"}}, module), *io)
    report = bf.verify(ported(spec | {"ffn": GATED | {"activation": "gelu"}}, module), *io)
    assert report.error > report.tolerance
    assert changes(report) == ["activation: gelu_tanh"]


@every_dtype
@pytest.mark.parametrize("placement", ["pre", "post"])
@pytest.mark.parametrize("scale", [1e-2, 1e-5, 0])
def test_rounding_in_a_large_skip_connection_is_no_error(placement, scale, dtype):
    module = Residual(placement=placement, scale=scale)
    spec = RESIDUAL | {"placement": placement, "scale": scale}
    io = capture(module, dtype, tokens=200, size=30)
    report = bf.verify(ported(spec, module), *io)
    assert report, report


def test_a_pass_says_what_its_input_was_too_large_or_too_small_to_show():
    module = Residual()
    block = ported(RESIDUAL | {"norm": {"type": "rms", "eps": 1e-5}}, module)
    report = bf.verify(block, *capture(module, size=3000))
    assert report and "cannot tell this block from one with another norm.eps" in str(report)
    assert "eps" not in str(bf.verify(ported(RESIDUAL, module), *capture(module, size=0.01)))
    report = bf.verify(ported(GATED | {"clamp": 500}, module.ffn), *capture(module.ffn))
    assert report and "from one with no clamp" in str(report)
    assert bf.verify(ported(GATED, module.ffn), *capture(module.ffn)).notes == []


def test_no_match_is_printed_for_a_block_that_strays_from_its_spec():
    class Doubled(bf.GatedFFN):
        def __call__(self, x):
            return 2 * super().__call__(x)

    module = Gated()
    block = Doubled(DIM, inner_dim=48, gate_activation="silu")
    block.update(ported(GATED, module).parameters())
    report = bf.verify(block, *capture(module))
    assert changes(report) == [] and "not its spec's" in str(report)


def test_exact_weights_tell_rounding_from_a_slip():
    module = Gated()
    io, exact, block = capture(module), ported(GATED, module), ported(GATED, module)
    block.set_dtype(mx.bfloat16)
    assert changes(bf.verify(block, *io)) == []
    assert changes(bf.verify(block, *io, exact=exact)) == ["no dtype"]


def test_a_capture_of_another_part_of_the_layer():
    module = Residual()
    (change,) = changes(bf.verify(ported(RESIDUAL, module), *capture(module.ffn)))
    assert change.startswith("the FFN alone")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "upstream, change",
    [
        ({"score": "sigmoid"}, "score: sigmoid"),
        ({"renormalize": False}, "renormalize: false"),
        ({"scale": 2.5}, "scale: 2.5"),
        ({"weight_on": "input"}, "weight_on: input"),
        ({"renormalize": False, "scale": 16}, "renormalize: false and scale: 16"),
    ],
)
def test_routing_slips(upstream, change, dtype):
    module = Mixture(**upstream)
    io = capture(module, dtype, tokens=100)
    assert changes(bf.verify(ported(MOE, module), *io)) == [change]


def test_selection_bias():
    module = Mixture()
    biased = MOE | {"selection_bias": True}
    block = ported(biased, module, **{"router.selection_bias": 0.02 * torch.randn(16)})
    assert changes(bf.verify(block, *capture(module, tokens=100))) == ["selection_bias: false"]
    module = Mixture(bias=0.02)
    io = capture(module, tokens=100)
    assert bf.verify(ported(biased, module), *io)
    report = bf.verify(ported(MOE, module), *io)
    assert not report and re.search(r"\d+ of 100 tokens match.*selection_bias", str(report))


def test_one_wrong_token_in_a_long_capture_fails_and_matches_nothing():
    module = Gated()
    x, y = capture(module, tokens=600)
    y[417, 3] += 0.01
    assert changes(bf.verify(ported(GATED, module), x, y)) == []


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("where", ["input", "output", "weight"])
def test_nan_and_inf_never_pass(where, value):
    module = Gated()
    x, y = capture(module)
    {"input": x, "output": y, "weight": module.up_proj.weight.data}[where][0, 0] = value
    report = bf.verify(ported(GATED, module), x, y)
    assert not report and "NaN or inf" in str(report)
    assert ("up_proj.weight" in str(report)) == (where == "weight")


def test_a_block_that_overflows_float16_fails():
    spec = {"type": "plain", "activation": "relu", "dim": 1, "inner_dim": 1, "bias": False}
    for out_dtype in (None, "float32"):
        block = bf.build(spec, dtype="float16", out_dtype=out_dtype)
        block.apply(lambda weight: mx.full(weight.shape, 300, weight.dtype))
        report = bf.verify(block, [[1.0]], [[90000.0]])
        assert report.passed == bool(out_dtype)
        assert ("out_dtype: float32" in str(report)) != report.passed


def test_a_float32_stream_may_be_too_large_for_float16():
    module = Residual().half().float()
    block = ported(RESIDUAL | {"ffn": GATED | {"out_dtype": "float32"}}, module)
    block.set_dtype(mx.float16)
    report = bf.verify(block, *capture(module, size=1e5))
    assert report, report


@pytest.mark.parametrize("upstream", [torch.float16, torch.float32])
def test_a_residual_t5_block_in_float16(upstream, tmp_path):
    """Its input and output are float32 even where the model is float16."""
    config = tiny_config("t5", feed_forward_proj="gated-gelu")
    tiny_model(config).half().save_pretrained(tmp_path)
    layer = T5EncoderModel.from_pretrained(tmp_path, dtype=upstream).encoder.block[1].layer[1]
    x = torch.randn(40, config.d_model)
    y = layer(x).detach()
    block = bf.from_pretrained(tmp_path, 1, residual=True)
    report = bf.verify(block, x, y)
    assert y.dtype == torch.float32 and report, report
    assert report.dtype == str(upstream).removeprefix("torch.")
    wrong = "relu" if upstream == torch.float16 else "gelu"
    block = bf.build(block.spec, ffn={"activation": wrong})
    bf.load_weights(block, tmp_path, "encoder.block.1.layer.1")
    assert "activation: gelu_tanh" in changes(bf.verify(block, x, y))


@pytest.mark.parametrize(("activation", "status"), [("gelu_tanh", 0), ("gelu", 1)])
def test_a_float16_t5_spec_does_not_hide_the_wrong_gelu(activation, status, tmp_path):
    config = tiny_config("t5", feed_forward_proj="gated-gelu")
    tiny_model(config).save_pretrained(tmp_path)
    ffn = T5EncoderModel.from_pretrained(tmp_path).encoder.block[1].layer[1].DenseReluDense
    x = torch.randn(40, config.d_model)
    save_file({"input": x, "output": ffn(x).detach()}, tmp_path / "io")
    spec = tmp_path / "spec.yaml"
    spec.write_text(
        f"{{type: gated, activation: {activation}, inner_dim: {config.d_ff}, dtype: float16}}"
    )
    prefix = "encoder.block.1.layer.1.DenseReluDense"
    done = cli("verify", spec, "--weights", tmp_path, "--prefix", prefix, "--io", tmp_path / "io")
    assert done.status == status, done
    assert ("matches with activation: gelu_tanh" in done.out) == bool(status)


def test_the_block_is_run_in_eval_mode_and_left_as_it_was():
    module = Gated()
    block = ported(GATED | {"dropout": 0.5}, module)
    before = bits(block)
    assert bf.verify(block, *capture(module))
    assert block.training and block.dropout.training and bits(block) == before


def test_quantized_callable_and_lora_blocks():
    from mlx_lm.tuner.lora import LoRALinear

    right = bf.GatedFFN(64, inner_dim=64, gate_activation=mx.tanh)
    mlx.nn.quantize(right)
    x = mx.random.normal((2, 3, 64))
    y = right(x)
    assert bf.verify(right, x, y)
    right.gate_proj, right.up_proj = right.up_proj, right.gate_proj
    assert changes(bf.verify(right, x, y)) == ["gate and up swapped"]
    right.up_proj = LoRALinear.from_base(right.up_proj)
    assert bf.verify(right, x, right(x))
    assert "LoRALinear" in str(bf.verify(right, x, y))


@pytest.mark.parametrize(
    "x, y, cause",
    [
        (np.ones((2, 5)), np.ones((2, DIM)), "last axis must be 32"),
        (np.ones((2, DIM)), np.ones((1, DIM)), r"the block gives \(2, 32\)"),
        (np.ones((0, DIM)), np.ones((0, DIM)), "no tokens"),
        ("io.safetensors", None, "must be an array"),
    ],
)
def test_unusable_captures(x, y, cause):
    with pytest.raises(bf.BlockforgeError, match=cause):
        bf.verify(bf.build(GATED, dim=DIM), x, y)


@pytest.fixture
def command(tmp_path):
    module = Gated("gelu_tanh")
    x, y = capture(module)
    save_file(module.state_dict(), tmp_path / "w.safetensors")

    def run(fields, io=None):
        (tmp_path / "spec.yaml").write_text(f"{{type: gated, inner_dim: 48, {fields}}}")
        save_file(io or {"input": x.double(), "output": y}, tmp_path / "io.safetensors")
        files = ["--weights", tmp_path / "w.safetensors", "--io", tmp_path / "io.safetensors"]
        return cli("verify", tmp_path / "spec.yaml", *files)

    return run


@pytest.mark.parametrize(
    "fields, status, text",
    [
        ("activation: gelu_tanh", 0, "pass: "),
        ("activation: gelu", 1, "\nmatches with activation: gelu_tanh (error "),
        ("activation: gelu_tanh, dtype: bfloat16", 1, "\nmatches with no dtype (error "),
        ("activation: relu, dtype: bfloat16", 1, "with no dtype and activation: gelu_tanh"),
    ],
)
def test_command(command, fields, status, text):
    result = command(fields)
    assert result.status == status and text in result.out


def test_command_names_what_a_wrong_capture_file_holds(command):
    result = command("activation: gelu", {"x": torch.ones(1), "y": torch.ones(1)})
    assert result.status == 1 and "io.safetensors must hold `input` and `output`" in result.err


INNER_NORM = {"type": "layer", "eps": 1e-5}
NORMED = GATED | {"inner_norm": INNER_NORM, "out_bias": True}
CLAMPED = GATED | {"clamp": 0.5}


def around(ffn):
    return {"type": "residual", "ffn": ffn, "norm": {"type": "rms", "eps": 1e-6}}


def sharing(ffn, expert=GATED):
    routing = {"num_experts": 2, "top_k": 2, "score": "softmax", "renormalize": False}
    return {"type": "moe", "expert": expert, "shared": ffn} | routing


SUM_WITH_EPS = sharing(GATED) | {"score": "sigmoid", "renormalize": True, "renormalize_eps": 0.5}


@pytest.mark.parametrize(
    ("ours", "theirs", "change"),
    [
        (NORMED, NORMED, None),
        (NORMED, NORMED | {"out_bias": False}, "down_proj.bias dropped"),
        (NORMED, NORMED | {"inner_norm": INNER_NORM | {"eps": 1e-3}}, "inner_norm.eps: 0.001"),
        (NORMED, NORMED | {"inner_norm": INNER_NORM | {"type": "rms"}}, "inner_norm.type: rms"),
        (around(NORMED), around(NORMED | {"inner_norm": None}), "no inner_norm"),
        (sharing(NORMED), sharing(NORMED | {"inner_norm": None}), "no inner_norm in shared"),
        (around(CLAMPED), around(GATED), "no clamp"),
        (CLAMPED, CLAMPED | {"clamp_on": "activation"}, "clamp_on: activation"),
        (CLAMPED | {"clamp_on": "activation"}, GATED, "no clamp"),
        (sharing(GATED), sharing(GATED) | {"score": "sqrtsoftplus"}, "score: sqrtsoftplus"),
        (SUM_WITH_EPS, SUM_WITH_EPS | {"renormalize_eps": None}, "no renormalize_eps"),
        (sharing(CLAMPED, CLAMPED), sharing(GATED), "no clamp"),
        *(
            (GATED, GATED | {"activation": name}, f"activation: {name}")
            for name in ("mish", "tanh", "hardswish", "relu6", "leaky_relu")
        ),
    ],
)
def test_a_field_is_named_at_any_depth(ours, theirs, change):
    block, upstream = (bf.build(spec, dim=64) for spec in (ours, theirs))
    block.apply(lambda a: a + mx.random.normal(a.shape) / 4 if a.ndim == 1 else a)
    upstream.load_weights(list(block.weights().items()), strict=False)
    x = 5 * mx.random.normal((16, 64))
    report = bf.verify(block, x, upstream(x))
    assert changes(report)[0] == change if change else report
