"""scripts/setup, with stand-ins for the interpreters and for pip."""

import shutil
import subprocess
import sys

import pytest
from config.support import ROOT, write

# It runs `-c` code under the version given, and makes a .venv whose pip logs that version.
PYTHON = """#!{real} -S
import os, pathlib, shutil, sys
sys.version_info, sys._base_executable = (3, {minor}, 0), __file__
if sys.argv[1] == "-c":
    exec(sys.argv[2])
else:
    if "--clear" in sys.argv:
        shutil.rmtree(".venv", ignore_errors=True)
    os.makedirs(".venv/bin", exist_ok=True)
    if not os.path.lexists(".venv/bin/python"):
        os.symlink(__file__, ".venv/bin/python")
    pip = pathlib.Path(".venv/bin/pip")
    pip.write_text("#!/bin/sh\\necho 3.{minor} >> pip.log; [ {minor} -ge 11 -a ! -e offline ]")
    pip.chmod(0o755)
"""


class Checkout:
    def __init__(self, root):
        self.root = root
        write(root, "", "pyproject.toml")
        write(root, (ROOT / "scripts/setup").read_text(), "scripts/setup")
        (root / "bin").mkdir()
        for tool in ("bash", "cmp", "cp", "dirname"):
            (root / "bin" / tool).symlink_to(shutil.which(tool))

    def add_python(self, name, minor):
        path = write(self.root, PYTHON.format(real=sys.executable, minor=minor), f"bin/{name}")
        path.chmod(0o755)
        return path

    def setup(self, extras="cpu", **env):
        argv, env = ["bash", "scripts/setup", extras], {"PATH": str(self.root / "bin"), **env}
        return subprocess.run(argv, cwd=self.root, env=env, capture_output=True, text=True)

    def installs(self):
        return (self.root / "pip.log").read_text().split()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_an_old_python_is_named_and_a_second_try_finds_a_newer_one(checkout):
    checkout.add_python("python3", 9)
    done = checkout.setup()
    assert done.returncode == 1 and "needs Python 3.11 to 3.15" in done.stderr
    assert not (checkout.root / ".venv").exists()
    checkout.add_python("python3.12", 12)
    assert checkout.setup().returncode == checkout.setup().returncode == 0
    assert checkout.installs() == ["3.12"]


def test_a_venv_of_an_old_python_is_made_again(checkout):
    old = checkout.add_python("old", 9)
    subprocess.run([old, "-m", "venv", ".venv"], cwd=checkout.root, check=True)
    checkout.add_python("python3", 13)
    assert checkout.setup().returncode == 0 and checkout.installs() == ["3.13"]


def test_a_suitable_venv_without_pip_is_kept(checkout):
    python = checkout.add_python("python3", 12)
    subprocess.run([python, "-m", "venv", ".venv"], cwd=checkout.root, check=True)
    (checkout.root / ".venv/bin/pip").unlink()
    package = write(checkout.root, "", ".venv/lib/installed.py")
    assert checkout.setup().returncode == 0 and package.exists()


def test_the_python_that_was_asked_for_is_not_swapped_for_another(checkout):
    checkout.add_python("python3", 13)
    done = checkout.setup(PYTHON=str(checkout.add_python("old", 10)))
    assert done.returncode == 1 and "bin/old" in done.stderr


def test_the_tests_get_a_python_that_their_dependencies_support(checkout):
    checkout.add_python("python3", 15)
    checkout.add_python("python3.14", 14)
    assert checkout.setup().returncode == checkout.setup("cpu,dev").returncode == 0
    assert checkout.installs() == ["3.15", "3.14"]


def test_a_failed_install_is_tried_again(checkout):
    checkout.add_python("python3", 11)
    offline = write(checkout.root, "", "offline")
    assert checkout.setup().returncode == 1
    offline.unlink()
    assert checkout.setup().returncode == 0 and checkout.installs() == ["3.11", "3.11"]
