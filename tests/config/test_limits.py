import json
import resource
import sys

import pytest
from cli.support import cli_process
from config.support import FLOW, diagnostics_of, write

from blockforge import load_specs
from blockforge.config import builder


def tenfold(line):
    """Twelve lines, each of which names the one before it ten times."""
    steps = (line.format(n, ", ".join([f"*a{n - 1}"] * 10)) for n in range(1, 13))
    return "\n".join(["a0: &a0 {x: 1}", *steps, f"ffn: {FLOW}"])


PLAIN = "type: plain\nactivation: relu\n"
PAST_A_LIMIT = {
    "brackets.yaml": ("[" * 200_000, "100 levels"),
    "brackets.json": ("[" * 200_000, "100 levels"),
    "dashes.yaml": ("- " * 200_000, "100 levels"),
    "alias-depth.yaml": (
        "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(5000)),
        "100 levels",
    ),
    "aliases.yaml": (tenfold("a{0}: &a{0} [{1}]"), "2,000,000"),
    "itself.yaml": ("ffn: &a {type: residual, ffn: *a}", "contains itself"),
    "merges-itself.yaml": ("ffn: &a {<<: *a}", "contains itself"),
    "digits.yaml": (PLAIN + "inner_dim: " + "9" * 100_000, "16,777,216"),
    "digits.json": (f'{{"preset": "t5-small", "inner_dim": {"9" * 100_000}}}', "16,777,216"),
    "mult.yaml": (PLAIN + "mult: 1e999999999", "16,777,216"),
    "product.yaml": (PLAIN + "dim: 1e7\nmult: 1e7", "16,777,216"),
    "references.yaml": (
        PLAIN + "dim: ${x.a0}\nx:\n" + "".join(f"  a{n}: ${{.a{n + 1}}}\n" for n in range(500)),
        "100 levels",
    ),
}


def test_input_past_a_limit_is_refused_by_name_in_1_gib(tmp_path):
    limits = {name: limit for name, (_, limit) in PAST_A_LIMIT.items()} | {"big.yaml": "32 MiB"}
    for name, (text, _) in PAST_A_LIMIT.items():
        write(tmp_path, text, name)
    with (tmp_path / "big.yaml").open("wb") as sparse:
        sparse.truncate(200 * 10**6)

    def cap():
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))

    status, out, _ = cli_process("validate", *limits, cwd=tmp_path, preexec_fn=cap)
    assert status == 1 and max(map(len, out.splitlines())) < 400
    for name, limit in limits.items():
        lines = [line for line in out.splitlines() if line.startswith(f"{name}:")]
        assert any(limit in line and "limit" in line for line in lines), name


@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
def test_too_many_values_are_refused_before_any_is_built(tmp_path, monkeypatch, name):
    monkeypatch.setattr(builder, "MAX_VALUES", 100)
    assert len(load_specs(write(tmp_path, json.dumps([{"ffn": "t5-small"}] * 23), name))) == 23
    monkeypatch.delattr(builder.TreeBuilder, "add")
    assert diagnostics_of(write(tmp_path, str([0] * 100), name))[0].rule == "limit"


def test_merges_of_merges_stay_small(tmp_path):
    assert list(load_specs(write(tmp_path, tenfold("a{0}: &a{0} {{<<: [{1}]}}")))) == ["ffn"]


def test_references_that_fan_out_are_resolved_once_each(tmp_path):
    levels = {f"a{n}": dict.fromkeys("abcdefghij", f"${{a{n + 1}}}") for n in range(20)}
    text = json.dumps(levels | {"a20": 1, "ffn": "${a0}"})
    assert {one.rule for one in diagnostics_of(write(tmp_path, text))} >= {"unknown-field"}


@pytest.mark.parametrize("name", ["deep.yaml", "deep.json"])
def test_nesting_up_to_the_limit_is_read(tmp_path, name):
    text = "[" * 99 + '{"ffn": "t5-small"}' + "]" * 99
    assert len(load_specs(write(tmp_path, text, name))) == 1


def test_none_of_10_000_specs_is_lost(tmp_path):
    layers = "".join(f"- ffn: {FLOW.replace('96', str(n + 1))}\n" for n in range(10_000))
    specs = load_specs(write(tmp_path, layers))
    assert [spec.inner_dim for spec in specs.values()] == list(range(1, 10_001))
