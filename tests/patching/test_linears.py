"""`patch(model, linears=True)`, and `blockforge lora`."""

import copy
import json
import pickle
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest
from cpu.watch import watched_kernels
from mlx_lm.models import llama
from mlx_lm.tuner.utils import linear_to_lora_layers
from nn.support import assert_close
from patching.support import TOKENS, tiny_config

import blockforge as bf
from blockforge import dispatch
from blockforge.backend import parameters_of
from blockforge.cli import main
from blockforge.cpu import choice

X = mx.array(TOKENS)


@pytest.fixture
def kernels(monkeypatch):
    with mx.stream(mx.cpu):
        yield from watched_kernels(monkeypatch)


def models(**changes):
    """One to patch, and its twin."""
    model = llama.Model(llama.ModelArgs.from_dict(tiny_config("llama", **changes)))
    mx.eval(model.state)
    return model, copy.deepcopy(model)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("quantized", [None, "before", "after"])
def test_every_projection_and_the_head_run_on_the_kernels(kernels, is_tied, quantized):
    model, twin = models(tie_word_embeddings=is_tied)
    for one in (model, twin) if quantized == "before" else ():
        nn.quantize(one, 32)
    layer, report = model.layers[0].self_attn.q_proj, bf.patch(model, linears=True)
    assert layer is model.layers[0].self_attn.q_proj
    assert "model.layers.1.self_attn.o_proj" in report.linears
    assert str(report).endswith(f"put {10 - is_tied} other layers on the CPU kernels")
    for one in (model, twin) if quantized == "after" else ():
        nn.quantize(one, 32)
    kernels.forward.clear()
    assert_close(model(X), twin(X))
    assert len(kernels.forward) == 2 * 5 + 1
    assert_close(parameters_of(model), parameters_of(twin), 0)
    head, report = "model.embed_tokens" if is_tied else "lm_head", bf.uses_kernels(model, X)
    assert report and report.parts[head] is None


@pytest.mark.parametrize("is_lora", [False, True])
def test_gradients_with_a_tied_head(kernels, is_lora):
    model, twin = models(tie_word_embeddings=True)
    bf.patch(model, linears=True)
    for one in (model, twin) if is_lora else ():
        one.freeze()
        mx.random.seed(0)
        linear_to_lora_layers(one, 2, {"rank": 2, "scale": 2.0, "dropout": 0.0})
        one.apply(lambda array: array + 0.01, one.trainable_parameter_filter)
    ours, expected = (
        nn.value_and_grad(one, lambda one=one: mx.sin(one(X)).sum())() for one in (model, twin)
    )
    assert_close(ours, expected)
    assert len(kernels.backward) >= 2 * 2 + 1


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_lora_on_attention_runs_on_the_kernels(kernels, is_quantized, dropout):
    def results(model):
        if is_quantized:
            nn.quantize(model, 32)
        model.freeze()
        mx.random.seed(0)
        settings = {"rank": 2, "scale": 2.0, "dropout": dropout, "keys": ["self_attn.q_proj"]}
        linear_to_lora_layers(model, 2, settings)
        model.apply(lambda array: array + 0.01, model.trainable_parameter_filter)
        step = nn.value_and_grad(model, lambda: mx.sin(model(X)).sum())
        found = step()
        model = pickle.loads(pickle.dumps(model)).eval()
        layer = model.layers[0].self_attn.q_proj
        return [found, model(X), mx.compile(model)(X), layer.fuse(dequantize=True).weight]

    model, twin = models()
    bf.patch(model, linears=True)
    assert_close(results(model), results(twin))
    assert sum(call.lora_scales == (2.0,) for call in kernels.backward) == (0 if dropout else 2)


def test_it_still_compiles_pickles_and_is_audited(kernels):
    model, twin = models()
    bf.patch(model, linears=True)
    assert_close(mx.compile(model)(X), twin(X))
    assert_close(pickle.loads(pickle.dumps(model))(X), twin(X))
    blocks = {f"model.layers.{n}.mlp": layer.mlp for n, layer in enumerate(model.layers)}
    assert bf.audit(model, blocks)
    assert bf.patch(model, linears=True).swapped == {}


def test_verify_runs_a_copy_of_a_module_on_the_kernels(kernels):
    module, x = nn.Sequential(nn.Linear(32, 7), nn.Softmax()), mx.random.normal((5, 32))
    assert bf.verify(module, x, module(x))
    assert kernels.forward and type(module.layers[0]) is nn.Linear


def test_a_subclass_keeps_its_own_call(kernels):
    class Doubled(nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), Doubled(4, 7))
    assert bf.patch(model, linears=True).linears == ["layers.0"]
    assert type(model.layers[2]) is Doubled


def test_without_the_kernels_it_changes_nothing(monkeypatch):
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")
    model, _ = models()
    assert bf.patch(model, linears=True).linears == []
    assert type(model.lm_head) is nn.Linear


def test_a_tiny_call_goes_straight_to_mlx(kernels, monkeypatch):
    model, twin = models(tie_word_embeddings=True)
    bf.patch(model, linears=True)
    monkeypatch.setattr(choice, "FEWEST_PRODUCTS", 2**16)
    assert bf.uses_kernels(model, X).parts["model.embed_tokens"] == choice.TOO_SMALL
    monkeypatch.delattr(dispatch, "project")
    assert_close(model(X), twin(X))
    for one in (model, twin):
        nn.quantize(one, 32)
    assert_close(model(X), twin(X))


TRAIN = "--model . --data . --train --iters 2 --batch-size 2 --num-layers 2 --optimizer sgd"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with a model and its data."""
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers import models as tokenizer_models
    from transformers import PreTrainedTokenizerFast

    monkeypatch.chdir(tmp_path)
    words = Tokenizer(tokenizer_models.WordLevel({w: n for n, w in enumerate("abcde")}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="e").save_pretrained(".")
    models()[0].save_weights("model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(tiny_config("llama")))
    for name in ("train", "valid"):
        (tmp_path / f"{name}.jsonl").write_text('{"text": "a b c d b a c"}\n' * 2)
    return tmp_path


def test_the_command_trains_the_adapter_that_mlx_lm_does(kernels, folder, monkeypatch, capsys):
    from mlx_lm import lora

    options = [*TRAIN.split(), "--learning-rate", "0.01", "--adapter-path"]
    assert main(["lora", *options, "ours"]) == 0
    assert "swapped 2 of 2 FFNs" in capsys.readouterr().err and kernels.backward
    monkeypatch.setattr("sys.argv", ["mlx_lm.lora", *options, "theirs"])
    lora.main()
    assert_close(*(mx.load(f"{name}/adapters.safetensors") for name in ("ours", "theirs")))


@pytest.mark.parametrize(
    ("options", "files", "status", "message"),
    [
        ("--model . --data .", {}, 1, "at least one of --train or --test"),
        (f"{TRAIN} --nope", {}, 2, "unrecognized arguments: --nope"),
        (f"{TRAIN} -c a.yaml", {"a.yaml": "a: ["}, 1, "could not read its --config file"),
        (f"{TRAIN} -c a.yaml", {"a.yaml": ""}, 1, "could not read its --config file"),
        (f"{TRAIN} -c a.yaml", {"a.yaml": "lora_parameters: {rank: 2}"}, 1, "key 'scale'"),
        (TRAIN, {"config.json": "{}"}, 1, "could not load the model"),
        (TRAIN, {"train.jsonl": ""}, 1, "could not read the data in '.'"),
        (f"{TRAIN} --data typo", {}, 1, "could not fetch 'typo', which is no folder here"),
        (f"{TRAIN} --resume-adapter-file no.safetensors", {}, 1, "no.safetensors"),
    ],
)
def test_the_command_names_bad_input(folder, monkeypatch, capsys, options, files, status, message):
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")
    monkeypatch.setitem(sys.modules, "datasets", None)  # so that nothing is fetched
    for name, text in files.items():
        (folder / name).write_text(text)
    assert main(["lora", *options.split()]) == status
    assert message in capsys.readouterr().err
