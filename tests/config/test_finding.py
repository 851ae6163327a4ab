import pickle

import pytest
from config.support import FLOW, GATED, ROOT, diagnostics_of, write

from blockforge import BlockforgeError, load_spec, load_specs, preset
from blockforge.config.loading import resolve_spec

NORM = "norm: {type: rms, eps: 1e-5}"


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (FLOW, [""]),
        ("preset: t5-small", [""]),
        (f"type: residual\n{NORM}\nffn: {FLOW}", [""]),
        *((f"type: {own}\nffn: {FLOW}", ["ffn"]) for own in ("transformer", "model", "train", "3")),
        (f"kind: moe\nffn: {FLOW}", ["ffn"]),
        (f"name: a\n{NORM}\nffn: {FLOW}", ["ffn"]),
        (f"dim: 8\nnorm: rms\nffn: {FLOW}", ["ffn"]),
        (f"type: swiglu\nffn: {FLOW}", ["ffn"]),
        (f"a: {{b: {{audio_ffn: {FLOW}}}}}\nffn: t5-small", ["a.b.audio_ffn", "ffn"]),
        (f"layers: [{{}}, {{ffn: {FLOW}}}]", ["layers.1.ffn"]),
        (f"ffn: [{FLOW}, 4, t5-small]", ["ffn.0", "ffn.2"]),
        (f"- ffn: {FLOW}", ["0.ffn"]),
        (f"a_ffn: 1e3\nb_ffn: 'no'\nc_ffn:\nd_ffn: ${{a_ffn}}\nxffn: x\nffn: {FLOW}", ["ffn"]),
        (f"a_ffn: {{_target_: blockforge.SwiGLU, dim: 4}}\nffn: {FLOW}", ["ffn"]),
        (f"ffn: {FLOW}\n---\nffn: t5-small\n---\n{FLOW}", ["0.ffn", "1.ffn", "2"]),
        (f"a: 1\n---\nffn: {FLOW}\n---\n", ["ffn"]),
        (f"a.b: {{ffn: {FLOW}}}\na: {{b: {{ffn: t5-small}}}}", ["a.b.ffn", "a.b.ffn#1"]),
    ],
)
def test_where_specs_are_found_and_each_name_is_a_key(tmp_path, text, names):
    path = write(tmp_path, text)
    specs = load_specs(path)
    assert list(specs) == names
    assert {name: load_spec(path, key=name) for name in names} == specs


@pytest.mark.parametrize(
    "top", ["type: residul", "typ: residual", "Type: residual", "kind: residual"]
)
def test_a_misspelt_residual_does_not_pass_as_a_host(tmp_path, top):
    (found,) = diagnostics_of(write(tmp_path, f"{top}\n{NORM}\nffn: {FLOW}"))
    assert "did you mean" in found.message


@pytest.mark.parametrize("top", ["dim: 8", "type:", "type: \uff52\uff45\uff53\uff49\uff44ual"])
def test_nor_does_one_whose_type_is_lost(tmp_path, top):
    path = write(tmp_path, f"{top}\n{NORM}\nffn: {FLOW}")
    (found,) = diagnostics_of(path)
    assert "residual" in found.message
    assert load_spec(path, "ffn").type == "gated"


def test_a_key_names_another_place(tmp_path):
    path = write(tmp_path, f"layers: [{{mlp: {FLOW}}}, {{mlp: t5-small}}]\nffn: not-ours")
    assert load_spec(path, "layers.1.mlp") == preset("t5-small")
    assert list(load_specs(path, "layers.*.mlp")) == ["layers.0.mlp", "layers.1.mlp"]
    path = write(tmp_path, f"mlp: {FLOW}\n---\nmlp: t5-small")
    assert load_spec(path, "1.mlp") == preset("t5-small")


@pytest.mark.parametrize(
    ("text", "key", "message"),
    [
        ("", None, "no spec in this file"),
        ("use_ffn: true", None, "no spec in this file"),
        ("ffn: !include a.yaml", None, "no spec in this file"),
        (f"a: 1\nmlp: {FLOW}", None, ":2:1: error[no-spec] mlp: no spec in this file, though this"),
        ("name: a\nactivation: silu\ninner_dim: 4", None, "'type' or 'preset' is required"),
        (f"encoder: {{ffn: {FLOW}}}", "encodr.ffn", "did you mean 'encoder.ffn'?"),
        (f"ffn: {FLOW}\nmlp: 4", "mlp", "no spec at 'mlp'; the file has 'ffn'"),
        ('{$schema: "http://json-schema.org/draft-07/schema#", ffn: {}}', None, "no spec in"),
    ],
)
def test_a_file_with_no_spec_is_an_error(tmp_path, text, key, message):
    assert any(message in str(one) for one in diagnostics_of(write(tmp_path, text), key))


def test_a_models_config_json_is_sent_to_import(tmp_path):
    (found,) = diagnostics_of(write(tmp_path, '{"model_type": "llama"}', "config.json"))
    assert "`blockforge import`" in found.message


def test_what_only_the_host_can_read_is_not_passed_over_in_silence(tmp_path):
    path = write(tmp_path, f"a_ffn: !include a.yaml\nffn: {FLOW}")
    with pytest.warns(UserWarning, match="a_ffn: not checked"):
        assert list(load_specs(path)) == ["ffn"]
    assert diagnostics_of(path, "a_ffn")[0].severity == "error"


def test_several_specs_and_no_key_lists_them(tmp_path):
    with pytest.raises(BlockforgeError, match=r"2 specs.*'a_ffn', 'b_ffn'"):
        load_spec(write(tmp_path, f"a_ffn: {FLOW}\nb_ffn: t5-small"))


def test_a_key_leaves_other_specs_unchecked_and_keywords_come_before_the_check(tmp_path):
    path = write(tmp_path, "a_ffn: broken\nb_ffn:\n  type: plain\n  dim: ${model.dim}")
    assert resolve_spec(str(path), "b_ffn", dim=2, activation="relu").inner_dim == 8


def test_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t5-small").mkdir()
    assert resolve_spec("t5-small") == preset("t5-small")
    assert resolve_spec(write(tmp_path, FLOW, "block").name).inner_dim == 96
    assert resolve_spec({"layers": [{"mlp": GATED}]}, "layers.0.mlp", dim=4).dim == 4


@pytest.mark.parametrize(
    ("source", "key", "message"),
    [
        ("absent.yaml", None, "no file 'absent.yaml'"),
        ("./", None, "is a folder"),
        ("t5-smal", None, "did you mean 't5-small'"),
        ("llama-3-8B-instruct", None, "did you mean 'llama-3-8b'"),
        ("google/flan-t5-small", None, "on the Hub, use `blockforge import`"),
        (str(ROOT / "tests/checkpoint/format_1/gated.safetensors"), None, "holds weights"),
        ("t5-small", "ffn", "a key picks a spec in a file or a mapping"),
        ({"a": 1}, "ffn", "no spec at 'ffn'"),
        ({"ffn": {"type": "plain"}}, "ffn", "ffn: 'activation' is required"),
        ("a\0.yaml", None, "no file"),
    ],
)
def test_wrong_sources(source, key, message):
    with pytest.raises(BlockforgeError, match=message):
        resolve_spec(source, key)


def test_errors_cross_processes(tmp_path):
    with pytest.raises(BlockforgeError) as caught:
        load_spec(write(tmp_path, "type: plain"))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
