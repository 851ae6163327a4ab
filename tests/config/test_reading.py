"""Files as people write them give the same spec, and nothing is misread in silence."""

import json

import pytest
import yaml
from config.support import FLOW, SHIPPED, diagnostics_of, write

from blockforge import load_spec, load_specs
from blockforge.config.parse import parse_spec

CLEAN = """\
name: modèle
ffn:
  type: gated
  activation: silu
  inner_dim: 11008
  dropout: 0.00001
"""
DATA = yaml.safe_load(CLEAN)
BODY = "type: gated, activation: silu, dropout: 1e-5"

FORMS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "exponent": CLEAN.replace("0.00001", "1e-5"),
    **{form: CLEAN.replace("11008", form) for form in ("11_008", '"11008"', "11008.0", "0x2b00")},
    "core tag": CLEAN.replace("11008", "!!int 11008"),
    "capitals": CLEAN.replace("silu", "SiLU"),
    "markers": f"%YAML 1.1\n---\n{CLEAN}...\n---\n",
    "null": CLEAN + "  mult:\n  dim: ~\n",
    "tabs after values": CLEAN.replace("gated", "gated\t# comment"),
    "merge": f"a: &a {{{BODY}, inner_dim: 1}}\nffn: {{<<: *a, inner_dim: 11008}}",
    "merge list": f"ffn: {{<<: [{{inner_dim: 11008}}, {{{BODY}, inner_dim: 1}}]}}",
    "two merges": f"a: &a {{inner_dim: 11008}}\nb: &b {{{BODY}}}\nffn: {{<<: *a, <<: *b}}",
    "host's own": CLEAN
    + "type: transformer\nuse_ffn: true\nd_ffn: 0100\nx: !include x.yaml\ny: ${oc.env:Y}\n"
    + "when: 2024-13-01\n[a]: !!python/tuple [1]\nname: twice\nz: !Z {a: 1}\n<<: !include b.yaml",
    "reference": CLEAN.replace("11008", "${sizes[0].width}") + "sizes: [{width: 11008}]",
    "relative reference": CLEAN.replace("11008", "${..a}") + "a: ${b}\nb: 11008",
    "reference to a spec": CLEAN.replace("ffn:", "ffn: ${base}\nbase:"),
    "json in yaml": json.dumps(DATA, indent="\t"),
}


@pytest.mark.parametrize("form", FORMS)
def test_yaml_forms(tmp_path, form):
    assert load_spec(write(tmp_path, FORMS[form])) == parse_spec(DATA["ffn"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", [None, "\t"])
def test_json_forms(tmp_path, encoding, indent):
    text = json.dumps({'😀 \\"{': [-0.0, None], "k" * 2000: 1} | DATA, indent=indent)
    assert load_spec(write(tmp_path, text.encode(encoding), "a.JSON")) == parse_spec(DATA["ffn"])


def test_a_json_spec_may_name_its_schema(tmp_path):
    text = json.dumps({"$schema": "blockforge.schema.json"} | DATA["ffn"])
    assert load_spec(write(tmp_path, text, "a.json")).inner_dim == 11008


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_shipped_configs_read_as_pyyaml_reads_them(tmp_path, path):
    as_json = write(tmp_path, json.dumps(yaml.safe_load(path.read_text())), "a.json")
    assert load_specs(path) == load_specs(as_json)


MISREADS = {
    "yes": (CLEAN.replace("11008", "yes"), "5:14: error[wrong-type]"),
    "octal": (CLEAN.replace("11008", "0100"), "5:14: error[wrong-type] ffn.inner_dim: '0100'"),
    "tagged octal": (CLEAN.replace("11008", "!!int 0100"), "octal"),
    "base 60": (CLEAN.replace("11008", "1:30"), "not '1:30'"),
    "nan": (CLEAN.replace("0.00001", ".nan"), "6:12: error[wrong-type]"),
    "decimal comma": (CLEAN.replace("0.00001", "0,1"), "no comma"),
    "comma in flow": ("ffn: {type: gated, activation: silu, inner_dim: 11,008}", "no field '008'"),
    "duplicate": (
        "type: plain\ninner_dim: 64\ninner_dim: 128\nactivation: relu",
        "3:1: error[duplicate-key] 'inner_dim' is written on line 2 and again on line 3",
    ),
    "duplicate ffn": (CLEAN + f"ffn: {FLOW}", "'ffn' is written on line 2 and again on line 7"),
    "duplicate hides a spec": (f"a: {{ffn: {FLOW}}}\na: 1\nffn: {FLOW}", "2:1: error[duplicate"),
    "duplicate type": (f"type: residual\nffn: {FLOW}\ntype: model", "3:1: error[duplicate-key]"),
    "duplicate merged": (f"a: &a {{dim: 1, dim: 2}}\n{CLEAN}  <<: *a", "1:16: error[duplicate"),
    "merges that clash": (CLEAN + "  <<: {dim: 1}\n  <<: {dim: 2}", "error[duplicate-key]"),
    "duplicate referred to": (CLEAN + "  dim: ${a}\na: 1\na: 2", "which is there twice"),
    "tag": (CLEAN.replace("11008", "!ref <width>"), "5:14: error[unresolved]"),
    "merged tag": (CLEAN + "  <<: !include a.yaml", "'!include'"),
    "reference": (CLEAN.replace("11008", "${width}"), "does not settle '${width}'"),
    "circular reference": (CLEAN.replace("11008", "${ffn.inner_dim}"), "contains itself"),
    "mandatory": (CLEAN.replace("11008", "???"), "error[unresolved]"),
    "no-break indent": (CLEAN.replace("  inner", "\xa0\xa0inner"), "5:1: error[syntax]"),
    "no-break space": (CLEAN.replace("type: ", "type:\xa0"), "needs a plain space"),
    "fence": (f"```yaml\n{CLEAN}```", "remove the Markdown fence"),
    "tab indent": (CLEAN.replace("  ", "\t"), "indent with spaces"),
    "latin-1": (CLEAN.encode("latin-1"), "1:10: error[unreadable] byte 0xe8"),
    "control character": (CLEAN + "\0", "7:1: error[syntax]"),
    "unclosed": ("a: 1\nffn: {type: gated\n", "that starts on line 2"),
    "reference in flow": ("ffn: {dim: ${a}}", "put ${...} in quotes"),
    "no anchor": ("ffn: *a", "1:6: error[syntax] no anchor 'a'"),
    "anchor of another document": (f"a: &a {FLOW}\n---\nffn: *a", "no anchor 'a'"),
    "bad tag": ("a: !%ED%A0%80 b", "error[syntax]"),
}


@pytest.mark.parametrize("case", MISREADS)
def test_never_a_silent_misread(tmp_path, case):
    content, message = MISREADS[case]
    assert message in "\n".join(map(str, diagnostics_of(write(tmp_path, content))))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"preset": "t5-small",\n\t"bias": true, "bias": false}', "2:16: error[duplicate-key]"),
        ('{"preset": "t5-small",\n"dropout": NaN}', "2:12: error[wrong-type]"),
        ('{"é😀": 1, "ffn": {"preset": "t5-small", "x": 1}}', "1:41: error[unknown-field]"),
        ('{"preset": "t5-small",}', "comma"),
        ('{\n// why\n"preset": "t5-small"}', "2:1: error[syntax]"),
        ('{"preset": "t5-small"} {"bias": true}', "Extra data"),
        ('{"preset": t5-small}', "error[syntax]"),
        ('{"a": "\\x"' + "[" * 5000, "error[syntax]"),
        ("]]", "error[syntax]"),
        ("", "error[syntax]"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_json_mistakes(tmp_path, text, message):
    (diagnostic,) = diagnostics_of(write(tmp_path, text, "a.json"))
    assert message in str(diagnostic)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_diagnostic_has_the_line_the_path_and_the_value(tmp_path, line_end, encoding):
    lines = ["# é😀", "model:", "  layers:", "  - ffn:", "      type: plain"]
    lines += ["      activation: relu", "      inner_dim: -1  # why"]
    path = write(tmp_path, line_end.join(lines).encode(encoding), "ffn.yaml")
    (found,) = diagnostics_of(path)
    assert str(found) == (
        f"{path}:7:18: error[out-of-range] model.layers.0.ffn.inner_dim: must be at least 1, not -1"
    )
    assert found.excerpt == ("      inner_dim: ", "-1", "  # why")


def test_a_mistake_in_an_anchor_is_reported_once_where_it_was_written(tmp_path):
    text = "base: &a\n  type: plain\n  activation: gleu\na_ffn: *a\nb_ffn: *a"
    assert [(one.line, one.column) for one in diagnostics_of(write(tmp_path, text))] == [(3, 15)]
