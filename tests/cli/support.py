"""Ways to call the command line from tests."""

import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from blockforge.cli import main

COMMAND = [sys.executable, "-m", "blockforge"]


class Result(NamedTuple):
    status: int
    out: str
    err: str


def _checked(result):
    assert "Traceback" not in result.err and "PYTHONDEVMODE" not in result.err, result.err
    return result


def cli(*argv):
    """Run a command in this process, and fail if it met a bug."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main([str(arg) for arg in argv])
    return _checked(Result(status, out.getvalue(), err.getvalue()))


def cli_process(*argv, **options):
    """The same in a new process."""
    done = subprocess.run([*COMMAND, *map(str, argv)], capture_output=True, text=True, **options)
    return _checked(Result(done.returncode, done.stdout, done.stderr))
