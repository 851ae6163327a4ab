"""The hook and a folder scan pass over other programs' files, and never over a misspelt spec."""

import json
from itertools import combinations

import pytest
from cli.support import cli
from config.support import FLOW, GATED, MOE, RESIDUAL, write

from blockforge import load_spec
from blockforge.config.parse import parse_spec

HOSTS_OWN = [
    "ffn: {ffn_type: geglu, ffn_dim: 640}",
    "head_ffn: !new:mylib.Stack\n  input_size: 4\n  activation: relu",
    "preset: slow",
    "preset: small\ncrf: 23",
    "preset: {name: a}",
    "preset: llama3\nlr: 1\nepochs: 2",
    "defaults: [_self_, {ffn: wide}]",
    "type: moe\nname: a\nlayers: 4",
    "type: plain\ntext: hello",
    "ffn: {hidden_dim: 2048, activation: gelu, dropout: 0.1}",
    "ffn: {inter_dim: 2048, activation: gelu}",
    "model: {name: t5-small, preset: t5-small, lr: 1}",
]
# These have a spec's form, so that beside a real spec they get a warning.
DOUBTFUL = [
    "d_ffn: !ref <d_ffn>",
    "d_ffn: ${model.width}",
    "head_ffn: !new:mylib.Stack",
    "ffn: wide",
    "ffn: mistral-7b",
    "ffn: {}",
    "ffn: {activation: gelu, dropout: 0.1}",
    "ffn: {type: swiglu, d_ff: 768}",
    "ffn: {type: File, outputSource: prokka/ffn}",
    "ffn: {type: AsymmetricFFN, embed_dims: 256, num_fcs: 2}",
    "ffn: {type: moe, n_experts: 8, top_k: 2, expert_hidden: 4, capacity: 1, aux_loss: 1}",
]
UNPARSED = [
    "{% if a %}\nffn:\n  ffn_type: geglu\nactivation: relu\n{% endif %}",
    '{"preset": "ts-jest", // a comment\n"activationEvents": []',
    "preset: slow\nname: caf\xe9".encode("latin-1"),
    "[" * 200,
]


@pytest.mark.parametrize("text", [*HOSTS_OWN, *DOUBTFUL, *UNPARSED], ids=lambda text: text[:40])
def test_another_programs_file_is_passed_over_unless_it_is_named(tmp_path, text):
    path = write(tmp_path, text)
    write(tmp_path, FLOW, "ours.yaml")
    assert cli("validate", path, "--skip-unrelated", "--strict")[:2] == (0, "")
    assert cli("validate", tmp_path, "--strict")[:2] == (0, "")
    assert cli("validate", path).status == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", HOSTS_OWN)
def test_a_hosts_own_values_beside_a_spec(tmp_path, text):
    assert load_spec(write(tmp_path, f"{text}\nour_ffn: {FLOW}")) == parse_spec(GATED)


@pytest.mark.parametrize("text", DOUBTFUL)
def test_what_might_be_a_second_spec_is_not_passed_over_in_silence(tmp_path, text):
    with pytest.warns(UserWarning, match="ffn: not checked"):
        assert load_spec(write(tmp_path, f"{text}\nour_ffn: {FLOW}")) == parse_spec(GATED)


def misspellings(data):
    """The spec with a slip in any one or two of its keys and its type or preset."""
    places = [*data, None]
    for slip in (lambda word: word[:-1], lambda word: word[1] + word[0] + word[2:]):
        for wrong in (*combinations(places, 1), *combinations(places, 2)):
            yield {
                slip(key) if key in wrong and key != "ffn" else key: (
                    slip(value) if None in wrong and key in ("type", "preset") else value
                )
                for key, value in data.items()
            }


@pytest.mark.parametrize("data", [GATED, MOE, RESIDUAL, {"preset": "llama-2-7b", "mult": 2}])
def test_a_misspelt_spec_fails_the_hook(tmp_path, data):
    texts = [
        json.dumps(document)
        for wrong in misspellings(data)
        if wrong != data
        for document in (wrong, {"name": "a", "ffn": wrong})
    ]
    paths = [write(tmp_path, text, f"{number}.json") for number, text in enumerate(texts)]
    found = json.loads(cli("validate", *paths, "--skip-unrelated", "--format", "json").out)
    failed = {one["file"] for one in found if one["severity"] == "error"}
    assert [text for text, path in zip(texts, paths, strict=True) if str(path) not in failed] == []


@pytest.mark.parametrize(
    "text",
    [
        "ffn: llama2-7b",
        "ffn: meta-llama/Llama-2-7b-hf",
        "ffn: t5-huge",
        "fnn: t5-small",
        "mlp: {preset: t5-small, bais: true}",
        "ffn: {type: gated}",
        "ffn: {type: swiglu, inner_dim: 8}",
        "ffn: {activation: silu, inner_dim: 8}",
        "ffn: {kind: gated, hidden_act: silu, d_ff: 8, a: 1, b: 2, c: 3}",
        f"ffn: {{encoder: {FLOW}}}",
        "type: residual\nffn: t5-small\nname: a\nlayers: 2\nheads: 3",
        "ffn:\n\ttype: gated\n\tactivation: silu",
        "{% if a %}\nffn: t5-small",
        "preset: t5-small\nname: caf\xe9".encode("latin-1"),
        "ffn: {preset: t5-small".encode("utf-16"),
    ],
)
def test_other_mistakes_fail_the_hook(tmp_path, text):
    assert cli("validate", write(tmp_path, text), "--skip-unrelated").status == 1


def test_keywords_may_supply_what_marks_a_spec(tmp_path):
    for text in ("activation: relu", "ffn: {activation: relu}"):
        assert load_spec(write(tmp_path, text), type="plain").activation == "relu"
