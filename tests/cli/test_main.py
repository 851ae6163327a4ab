"""What all commands share."""

import io
import os
import signal
import subprocess
import sys
import time

import pytest
from cli.support import COMMAND, cli
from config.support import ROOT

from blockforge import __version__
from blockforge.cli import COMMANDS, main, terminal


def test_version_and_help():
    assert cli("--version") == (0, f"blockforge {__version__}\n", "")
    assert all(f"\n  {name} " in cli("--help").out for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example(name):
    status, out, _ = cli(name, "--help")
    assert status == 0 and f"blockforge {name} " in out.partition("examples:")[2]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "commands:"),
        (["valdate"], "did you mean 'validate'?"),
        (["validate"], "PATH"),
        (["validate", "absent.yaml"], "no file or folder 'absent.yaml'"),
        (["validate", ".", "--prefix", "a"], "need --checkpoint"),
        (["validate", ".", "--checkpoint", "./absent"], "no file or folder"),
        (["show", "llama2-7b"], "did you mean 'llama-2-7b'?"),
        (["run", ROOT / "configs/t5.yaml"], "'encoder.ffn', 'decoder.ffn'"),
        (["show", "t5-small", "--dim", "0"], "a positive whole number"),
        (["schema", "\x1b[2J"], r"\x1b[2J"),
        (["run", "t5-small", "--prefix", "a"], "need --weights"),
        (["run", "t5-small", "--output", "absent/y.npy"], "a folder that exists"),
    ],
)
def test_a_wrong_call_exits_2(argv, message):
    status, out, err = cli(*argv)
    assert (status, out) == (2, "") and message in err


def test_a_bug_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr("blockforge.cli.schema.run", lambda args: 1 / 0)
    assert main(["schema"]) == 2
    assert capsys.readouterr().err.startswith("error: unexpected ZeroDivisionError")


def test_the_light_commands_import_nothing_heavy():
    script = f"""
import sys
from blockforge.cli import main
for argv in ["validate", {str(ROOT / "configs")!r}], ["presets"], ["show", "t5-small"], ["schema"]:
    assert main(argv) == 0
assert not {{"mlx", "numpy", "numba", "huggingface_hub", "rich"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_quiet_on_a_closed_pipe():
    read_end, write_end = os.pipe()
    os.close(read_end)
    done = subprocess.run([*COMMAND, "presets"], stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_an_error():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "schema"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2 and done.stderr.count(b"\n") == 1


def test_quiet_on_ctrl_c(tmp_path):
    os.mkfifo(pipe := tmp_path / "slow.yaml")
    process = subprocess.Popen(
        [*COMMAND, "validate", pipe],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with pipe.open("w"):  # returns once the command is reading
        process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == (b"", 130)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_colour_only_on_a_terminal_that_wants_it(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert terminal.paint("a\x1b", "bold", Terminal()) == "\x1b[1ma\\x1b\x1b[0m"
    assert terminal.paint("a", "bold", io.StringIO()) == "a"
    monkeypatch.setenv("NO_COLOR", "1")
    assert terminal.paint("a", "bold", Terminal()) == "a"


def test_progress_shows_on_a_terminal_and_is_erased(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with terminal.progress("starting") as relabel:
        relabel("working")
        give_up = time.monotonic() + 60
        while "working" not in screen.getvalue() and time.monotonic() < give_up:
            time.sleep(0.05)
    assert "working" in screen.getvalue() and screen.getvalue().endswith("\x1b[2K")


def test_readable_numbers():
    counts = [terminal.readable_count(n) for n in (999, 135_266_304, 999_999_999)]
    assert counts == ["999", "135.3M", "1.0B"]
    assert terminal.readable_bytes(541_065_216) == "516.0 MiB"
