"""`verify` on blocks, modules and functions with a modulation or a layer scale."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from cli.support import cli
from safetensors.torch import save_file
from verification.upstream import DIM, Gated, Mixture, Residual, ported

import blockforge as bf
from blockforge.verification import search

ALL = ["shift", "scale", "gate"]
GATED = {"type": "gated", "activation": "silu", "inner_dim": 48}
SPEC = {"type": "residual", "ffn": GATED, "norm": {"type": "rms", "eps": 1e-6}, "modulation": ALL}


def right(x, norm, ffn, shift, scale, gate):
    return x + gate * ffn(norm(x) * (1 + scale) + shift)


def with_arguments(change):
    return lambda x, norm, ffn, shift, scale, gate: right(x, norm, ffn, *change(shift, scale, gate))


SLIPS = {
    "shift and scale swapped": lambda shift, scale, gate: (scale, shift, gate),
    "scale and gate swapped": lambda shift, scale, gate: (shift, gate, scale),
    "shift and gate swapped": lambda shift, scale, gate: (gate, scale, shift),
    "scale in place of 1 + scale": lambda shift, scale, gate: (shift, scale - 1, gate),
    "1 + gate in place of gate": lambda shift, scale, gate: (shift, scale, 1 + gate),
    "tanh(gate) in place of gate": lambda shift, scale, gate: (shift, scale, gate.tanh()),
    "sigmoid(gate) in place of gate": lambda shift, scale, gate: (shift, scale, gate.sigmoid()),
    "the shift added before the scale": lambda a, scale, gate: (a * (1 + scale), scale, gate),
    "no gate": lambda shift, scale, gate: (shift, scale, 1),
    "no shift": lambda shift, scale, gate: (0, scale, gate),
    "no modulation": lambda shift, scale, gate: (0, 0, 1),
}


@pytest.fixture
def module(monkeypatch):
    monkeypatch.setattr(search, "_MOST_PAIRS", 0)  # trying hundreds of pairs takes seconds
    torch.manual_seed(0)
    return Residual()


@torch.no_grad()
def capture(module, formula=right, dtype=torch.float32, shape=(6, 1, DIM), gate_size=1):
    """As many tokens as samples."""
    x, given = torch.randn(6, 6, DIM).to(dtype), {n: torch.randn(shape).to(dtype) for n in ALL}
    given["gate"] *= gate_size
    module.to(dtype)
    y = formula(x, module.norm, lambda h: module.ffn(h.flatten(0, 1)).view_as(h), **given)
    return x, y, given


def changes(report):
    assert not report
    return [match.change for match in report.matches]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(DIM,), (6, 1, DIM), (6, 6, DIM)], ids=str)
def test_a_right_block_passes(module, dtype, shape):
    x, y, given = capture(module, dtype=dtype, shape=shape)
    report = bf.verify(ported(SPEC, module), x, y, **given)
    assert report, report


def test_a_vector_for_each_sample_may_be_a_numpy_matrix(module):
    x, y, given = capture(module)
    assert bf.verify(ported(SPEC, module), x, y, **{n: a[:, 0].numpy() for n, a in given.items()})


@pytest.mark.parametrize(
    ("change", "dtype"),
    [(change, torch.float32) for change in SLIPS] + [("shift and scale swapped", torch.bfloat16)],
)
def test_each_slip_is_named(module, change, dtype):
    x, y, given = capture(module, with_arguments(SLIPS[change]), dtype)
    assert changes(bf.verify(ported(SPEC, module), x, y, **given)) == [change]


def test_two_slips_at_once(module, monkeypatch):
    monkeypatch.undo()
    module.ffn = Gated("gelu")
    x, y, given = capture(module, with_arguments(SLIPS["shift and scale swapped"]))
    report = bf.verify(ported(SPEC, module), x, y, **given)
    assert changes(report) == ["shift and scale swapped and activation: gelu"]


def test_the_ffn_of_a_modulated_mixture_is_searched_too(module):
    ffn = Mixture(renormalize=False)
    module.ffn.forward = ffn.to(torch.bfloat16).forward
    weights = {f"ffn.{key}": weight for key, weight in ffn.state_dict().items()}
    routing = {"num_experts": 16, "top_k": 2, "score": "softmax", "renormalize": True}
    spec = SPEC | {"ffn": {"type": "moe", "expert": GATED | {"inner_dim": 8}, **routing}}
    x, y, given = capture(module, dtype=torch.bfloat16, gate_size=4)
    report = bf.verify(ported(spec, module, **weights), x, y, **given)
    assert changes(report) == ["renormalize: false"]


def layer_scaled(module, size, dtype=torch.float32):
    weight = (size * (0.5 + torch.rand(DIM))).to(dtype)
    x, y, _ = capture(module, lambda x, norm, ffn, **_: x + weight * ffn(norm(x)), dtype)
    return x, y, {"layer_scale.weight": weight}


@pytest.mark.parametrize("size", [1, 1e-5])
def test_a_layer_scale_that_is_missing_extra_or_not_loaded(module, size):
    bare, scaled = SPEC | {"modulation": None}, SPEC | {"modulation": None, "layer_scale": True}
    x, y, weight = layer_scaled(module, size)
    assert bf.verify(ported(scaled, module, **weight), x, y)
    assert changes(bf.verify(ported(bare, module), x, y)) == ["layer_scale: true"]
    fresh = ported(scaled, module, **{"layer_scale.weight": torch.ones(DIM)})
    assert changes(bf.verify(fresh, x, y)) == ["other values in layer_scale.weight"]
    report = bf.verify(ported(scaled, module, **weight), x, module(x))
    assert changes(report) == ["layer_scale: false"]


def test_a_gate_that_the_spec_lacks(module):
    x, y, given = capture(module)
    block = ported(SPEC | {"modulation": ["shift", "scale"]}, module)
    with pytest.raises(bf.BlockforgeError, match="takes no gate="):
        bf.verify(block, x, y, **given)
    report = bf.verify(block, x, y, shift=given["shift"], scale=given["scale"])
    assert changes(report) == ["a gate for each sample"]


@pytest.mark.parametrize(("theirs", "ours"), [("silu", "relu"), ("gelu_tanh", "gelu")])
def test_a_tiny_layer_scale_or_gate_hides_no_slip_in_float32(module, theirs, ours):
    module.ffn, spec = Gated(theirs), SPEC | {"ffn": GATED | {"activation": ours}}
    module.norm.weight.data *= 3  # hidden values where the GELUs differ most
    x, y, given = capture(module, gate_size=1e-5)
    assert changes(bf.verify(ported(spec, module), x, y, **given)) == [f"activation: {theirs}"]
    x, y, weight = layer_scaled(module, 1e-5)
    block = ported(spec | {"modulation": None, "layer_scale": True}, module, **weight)
    assert changes(bf.verify(block, x, y)) == [f"activation: {theirs}"]


def test_a_pass_names_what_a_tiny_layer_scale_may_have_hidden(module):
    module.ffn, spec = Gated("gelu"), SPEC | {"ffn": GATED | {"activation": "gelu"}}
    x, y, weight = layer_scaled(module, 3e-6)
    block = ported(spec | {"modulation": None, "layer_scale": True}, module, **weight)
    report = bf.verify(block, x, y)
    assert report and "cannot tell this block from one with activation: gelu_tanh" in str(report)


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1e-5), (torch.float32, 0)])
def test_a_capture_in_which_the_branch_is_lost_passes_nothing(module, dtype, size):
    x, y, given = capture(module, dtype=dtype, gate_size=size)
    block = ported(SPEC | {"ffn": GATED | {"activation": "relu"}}, module)
    reports = [bf.verify(one, x, y, **given) for one in (block, lambda x, **m: block(x, **m))]
    x, y, weight = layer_scaled(module, size, dtype)
    block = ported(block.spec.replace(modulation=None, layer_scale=True), module, **weight)
    for report in [*reports, bf.verify(block, x, y)]:
        assert not report and "proves nothing about the FFN" in str(report)


def test_a_function_is_judged_by_its_branch_too(module):
    x, y, weight = layer_scaled(module, 1e-5)
    spec = SPEC | {"modulation": None, "layer_scale": True}
    wrong = ported(spec | {"ffn": GATED | {"activation": "relu"}}, module, **weight)
    assert not bf.verify(lambda x: wrong(x), x, y)
    assert bf.verify(lambda x: ported(spec, module, **weight)(x), x, y)


class Port(nn.Module):
    def __init__(self, module, formula, activation=nn.silu):
        super().__init__()
        block = ported(SPEC, module)
        self.formula, self.activation, self.n = formula, activation, nn.RMSNorm(DIM, eps=1e-6)
        self.n.weight = block.norm.weight
        self.a, self.b, self.c = block.ffn.gate_proj, block.ffn.up_proj, block.ffn.down_proj

    def __call__(self, x, shift, scale, gate):
        def ffn(x):
            return self.c(self.activation(self.a(x)) * self.b(x))

        return self.formula(x, self.n, ffn, shift, scale, gate)


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize(
    ("slip", "change"),
    [
        ("shift and scale swapped", "shift and scale swapped"),
        ("scale in place of 1 + scale", "1 + scale in place of scale"),
        ("no gate", "the gate on the branch"),
    ],
)
def test_slips_of_someone_elses_port(module, slip, change, as_function):
    x, y, given = capture(module)
    good, bad = Port(module, right), Port(module, with_arguments(SLIPS[slip]))
    if as_function:
        good, bad = good.__call__, bad.__call__
    assert bf.verify(good, x, y, **given)
    assert changes(bf.verify(bad, x, y, **given)) == [change]


def test_other_faults_of_such_a_port(module):
    x, y, given = capture(module)
    assert changes(bf.verify(Port(module, right, nn.relu), x, y, **given)) == ["activation: silu"]
    report = bf.verify(Port(module, with_arguments(SLIPS["no shift"])), x, y, **given)
    assert not report and "does not depend on the shift" in str(report)
    report = bf.verify(Port(module, right), x, y, **{n: a[:, 0] for n, a in given.items()})
    assert changes(report) == ["(batch, dim) as one vector a sample, not one a token"]
    x, y, _ = layer_scaled(module, 0.1)
    bare = ported(SPEC | {"modulation": None}, module)
    assert changes(bf.verify(lambda x: bare(x), x, y)) == ["a layer scale on the branch"]


def test_unusable_modulations(module):
    (x, y, given), block = capture(module), ported(SPEC, module)
    for changed, cause in [
        ({"gate": None}, "needs gate="),
        ({"gate": "gate.npy"}, "the gate must be an array"),
        ({"shift": np.ones((5, DIM))}, r"shift= has shape \(5, 32\)"),
    ]:
        with pytest.raises(bf.BlockforgeError, match=cause):
            bf.verify(block, x, y, **given | changed)
    report = bf.verify(block, x, y, **given | {"scale": mx.full(DIM, mx.nan)})
    assert not report and "holds NaN" in str(report)


def test_a_capture_file_holds_the_modulation(module, tmp_path):
    x, y, given = capture(module)
    bf.save(ported(SPEC | {"modulation": None}, module), tmp_path / "w.safetensors")

    def run(listed, held):
        save_file({"input": x, "output": y} | held, tmp_path / "io.safetensors")
        files = ["--weights", tmp_path / "w.safetensors", "--io", tmp_path / "io.safetensors"]
        return cli("verify", str(SPEC | {"modulation": listed}), *files)

    assert run(ALL, given).status == 0
    result = run(ALL, given | {"shift": given["scale"], "scale": given["shift"]})
    assert result.status == 1 and "matches with shift and scale swapped" in result.out
    result = run(["shift", "scale"], given)
    assert result.status == 1 and "holds `gate`, which the spec's modulation does not" in result.out
    result = run(ALL, {"gate": given["gate"]})
    assert result.status == 1 and "must also hold `shift` and `scale`" in result.err
