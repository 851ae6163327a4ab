import subprocess
import sys

import mlx.core as mx
import pytest
from checkpoint.support import (
    GATED,
    MOE,
    PLAIN,
    RESIDUAL,
    tensors_for,
    write,
    write_json,
    write_llama,
)
from cli.support import cli

import blockforge as bf
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.validation import checkpoint_problems
from blockforge.config.parse import parse_spec
from blockforge.sources.checkpoint import Checkpoint


def problems(source, *specs, **options):
    return checkpoint_problems(
        list(map(parse_spec, specs)), OpenModel(Checkpoint(source)), **options
    )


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


@pytest.mark.parametrize("prefix", ["", "model.layers.2.mlp"])
@pytest.mark.parametrize(
    "spec, path, text",
    [
        (GATED | {"activation": "gelu"}, ("activation",), "is gelu, but"),
        (without_dim(GATED) | {"activation": "gelu"}, ("activation",), "gives silu for model."),
        (GATED | {"clamp": 7}, ("clamp",), "gives none"),
        (RESIDUAL | {"ffn": GATED | {"activation": "relu"}}, ("ffn", "activation"), "gives silu"),
        (RESIDUAL | {"norm": {"type": "rms", "eps": 1e-5}}, ("norm", "eps"), "gives 1e-06"),
        (RESIDUAL | {"norm": RESIDUAL["norm"] | {"offset": 1}}, ("norm", "offset"), "gives 0"),
        (RESIDUAL | {"scale": 0.5}, ("scale",), "gives 1"),
    ],
)
def test_a_spec_that_contradicts_the_config(tmp_path, spec, path, text, prefix):
    write_llama(tmp_path)
    ((problem,),) = problems(tmp_path, spec, prefix=prefix)
    assert (problem.rule, problem.path, problem.severity) == ("checkpoint-config", path, "error")
    assert text in problem.message and "config.json" in problem.message


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"top_k": 1},
        {"score": "sigmoid"},
        {"renormalize": False, "scale": 2},
        {"groups": {"count": 2, "top_k": 1, "by": "max"}},
    ],
)
def test_routing_is_compared_with_the_config_or_the_saved_spec(tmp_path, change):
    bf.save(bf.build(MOE), tmp_path / "saved", layout="mixtral", prefix="model.layers.0.mlp")
    write(tmp_path / "model.safetensors", mx.load(str(tmp_path / "saved"), format="safetensors"))
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    write_json(tmp_path / "config.json", {"model_type": "mixtral", "num_local_experts": 4} | sizes)
    for source in (tmp_path, tmp_path / "saved"):
        (found,) = problems(source, MOE | change)
        assert [problem.path for problem in found] == [(field,) for field in change]


def test_what_is_the_users_choice_or_unknown_is_not_compared(tmp_path):
    write_llama(tmp_path)
    own = {"dtype": "float16", "dropout": 0.1, "out_dtype": "float32"}
    assert problems(tmp_path, GATED | own) == [[]]
    write_llama(tmp_path, model_type="unheard-of")
    assert problems(tmp_path, GATED | {"activation": "gelu"}) == [[]]


def test_the_ffn_is_compared_where_import_refuses_the_residual_block(tmp_path):
    write_llama(tmp_path, model_type="cohere")
    ((problem,),) = problems(tmp_path, RESIDUAL | {"ffn": GATED | {"activation": "gelu"}})
    assert problem.path == ("ffn", "activation")


def test_the_command_points_at_the_line(tmp_path):
    write_llama(tmp_path, hidden_act="gelu_pytorch_tanh")
    (spec := tmp_path / "ffn.yaml").write_text("type: gated\nactivation: gelu\ninner_dim: 12\n")
    done = cli("validate", spec, "--checkpoint", tmp_path)
    assert done.status == 1 and "ffn.yaml:2:13: error[checkpoint-config]" in done.out


def test_no_mlx_is_imported(tmp_path):
    write_llama(tmp_path)
    code = f"""
import sys
from blockforge.sources.checkpoint import Checkpoint
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.validation import checkpoint_problems
from blockforge.config.parse import parse_spec
print(checkpoint_problems([parse_spec({GATED})], OpenModel(Checkpoint(sys.argv[1]))))
print([name for name in ("mlx", "huggingface_hub") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path]) == b"[[]]\n[]\n"
