"""What users see: the table, also under pytest, and progress on a terminal."""

import io
import os
import subprocess
import sys
from pathlib import Path

from auditing.support import GATED, blocks_of, port_of, swap

import blockforge as bf


def test_equal_rows_fold_into_one_line():
    upstream = blocks_of(GATED, 7)
    port = port_of(upstream)
    assert str(bf.audit(port, upstream)).splitlines() == [
        "pass: 7 FFNs (same 7)",
        "status  upstream                port             error",
        "same    model.layers.{0-6}.mlp  blocks.{0-6}.ff  0",
    ]
    port.blocks[6].ff.reset_parameters()
    for number in (2, 4):
        swap(port.blocks[number].ff.gate_proj, port.blocks[number].ff.up_proj)
    report = bf.audit(port, upstream)
    error = f"{max(row.error or 0 for row in report.rows):.2g}"
    verdict, _, *lines = str(report).splitlines()
    assert verdict == "FAIL: 7 FFNs (same 4, differs 2, missing 1)"
    assert [" ".join(line.split()) for line in lines] == [
        "same model.layers.{0-1,3,5}.mlp blocks.{0-1,3,5}.ff 0",
        f"differs model.layers.{{2,4}}.mlp blocks.{{2,4}}.ff {error} gate and up swapped",
        "missing model.layers.6.mlp - - the port holds these weights nowhere",
    ]


def test_a_name_cannot_steer_the_terminal():
    text = str(bf.audit(port_of({}), {"a\x1b[2J\n::error::b": bf.build(GATED)}))
    assert "\x1b" not in text and len(text.splitlines()) == 3


def test_a_failed_assert_shows_the_whole_table(tmp_path):
    (tmp_path / "test_port.py").write_text(
        "import blockforge as bf\n"
        "from auditing.support import GATED, blocks_of, port_of\n"
        "def test_port():\n"
        "    upstream = {stack: bf.build(GATED) for stack in 'abcdefghijkl'}\n"
        "    assert bf.audit(port_of(upstream, activation='relu'), upstream)\n"
    )
    tests = Path(__file__).parents[1]
    env = {
        "PYTHONPATH": f"{tests}{os.pathsep}{tests.parent}",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "test_port.py"],
        cwd=tmp_path,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    rows = [line for line in done.stdout.splitlines() if line.startswith("differs ")]
    assert done.returncode == 1 and len(rows) == 12, done.stdout
    assert all(row.endswith("activation: silu") for row in rows)


def test_progress_shows_on_a_terminal_alone(monkeypatch, capsys):
    upstream = blocks_of(GATED)
    assert not bf.audit(port_of(upstream, activation="relu"), upstream)
    assert capsys.readouterr() == ("", "")
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    bf.audit(port_of(upstream), upstream)
    assert "comparing" in terminal.getvalue() and "100%" in terminal.getvalue()
    monkeypatch.setenv("TERM", "dumb")
    shown = terminal.getvalue()
    bf.audit(port_of(upstream), upstream)
    assert terminal.getvalue() == shown
