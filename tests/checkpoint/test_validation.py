import subprocess
import sys

import mlx.core as mx
import pytest
from checkpoint.support import GATED, MOE, PLAIN, RESIDUAL, tensors_for, write, write_llama

import blockforge as bf
from blockforge.checkpoint.validation import checkpoint_problems
from blockforge.config.parse import parse_spec
from blockforge.sources.checkpoint import Checkpoint


def problems(source, *specs, **options):
    return checkpoint_problems(list(map(parse_spec, specs)), Checkpoint(source), **options)


def without_dim(spec):
    return {key: value for key, value in spec.items() if key != "dim"}


@pytest.mark.parametrize("prefix", ["", "model.layers.2.mlp"])
@pytest.mark.parametrize("spec", [GATED, RESIDUAL, without_dim(GATED)])
def test_a_spec_that_fits(tmp_path, spec, prefix):
    write_llama(tmp_path)
    assert problems(tmp_path, spec, prefix=prefix) == [[]]


@pytest.mark.parametrize(
    "spec, rule, path",
    [
        (GATED | {"inner_dim": 16}, "tensor-shape", ("inner_dim",)),
        (without_dim(GATED) | {"inner_dim": 16}, "tensor-shape", ("inner_dim",)),
        (GATED | {"dim": 16}, "tensor-shape", ("dim",)),
        (RESIDUAL | {"ffn": GATED | {"bias": True}}, "missing-tensor", ("ffn", "bias")),
        (PLAIN | {"bias": False}, "extra-tensor", ()),
        (MOE, "checkpoint-layout", ()),
    ],
)
def test_a_spec_that_does_not_fit(tmp_path, spec, rule, path):
    write_llama(tmp_path)
    (found,) = problems(tmp_path, spec)
    assert {(problem.rule, problem.path) for problem in found} == {(rule, path)}


def test_without_a_prefix_every_layer_must_fit_some_spec(tmp_path):
    odd = GATED | {"inner_dim": 16}
    tensors = tensors_for(GATED, "layers.0.mlp") | tensors_for(odd, "layers.1.mlp")
    path = write(tmp_path / "w", tensors)
    assert "layers.1.mlp.gate_proj.weight has shape" in problems(path, GATED)[0][0].message
    assert problems(path, GATED, odd) == [[], []]
    assert problems(path, GATED, prefix="layers.0.mlp") == [[]]


def test_other_stacks_and_other_types_of_layer_are_left_alone(tmp_path):
    tensors = tensors_for(GATED, "layers.0.mlp") | tensors_for(MOE, "layers.1.mlp")
    path = write(tmp_path / "w", tensors | tensors_for(GATED | {"dim": 4}, "vision.0.mlp"))
    assert problems(path, GATED) == problems(path, MOE) == [[]]


def test_a_file_with_one_block(tmp_path):
    bf.save(bf.build(RESIDUAL), tmp_path / "saved", prefix="block")
    write(tmp_path / "plain", tensors_for(RESIDUAL, dtype=mx.bfloat16))
    assert problems(tmp_path / "saved", RESIDUAL) == problems(tmp_path / "plain", RESIDUAL) == [[]]


def test_no_mlx_is_imported(tmp_path):
    write_llama(tmp_path)
    code = f"""
import sys
from blockforge.sources.checkpoint import Checkpoint
from blockforge.checkpoint.validation import checkpoint_problems
from blockforge.config.parse import parse_spec
print(checkpoint_problems([parse_spec({GATED})], Checkpoint(sys.argv[1])))
print([name for name in ("mlx", "huggingface_hub") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path]) == b"[[]]\n[]\n"
