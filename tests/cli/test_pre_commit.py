"""The hook, installed and run by pre-commit itself. This downloads the base dependencies."""

import os
import shutil
import subprocess
import sys

import pytest
from config.support import FLOW, ROOT, write

PUBLISHED = (".pre-commit-hooks.yaml", "pyproject.toml", "README.md", "LICENSE")


def commit_all(folder):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for argv in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Add files"]):
        subprocess.run(["git", *argv], cwd=folder, check=True, capture_output=True)


@pytest.mark.hub
def test_try_repo_fails_on_the_bad_spec_alone(tmp_path):
    hooks, project = tmp_path / "blockforge", tmp_path / "project"
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "blockforge", hooks / "blockforge", ignore=skipped)
    for name in PUBLISHED:
        shutil.copy(ROOT / name, hooks)
    write(project, f"ffn: {FLOW}", "good.yaml")
    write(project, "ffn: {preset: t5-small, bais: true}", "configs/bad.yaml")
    write(project, "on: push", ".github/workflows/ci.yml")
    write(project, '{"name": "site"} // JSON with comments', "tsconfig.json")
    commit_all(hooks)
    commit_all(project)
    done = subprocess.run(
        [sys.executable, "-m", "pre_commit", "try-repo", hooks, "--all-files"],
        cwd=project,
        env=os.environ | {"PRE_COMMIT_HOME": str(tmp_path / "cache"), "PIP_NO_COMPILE": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stdout + done.stderr
    assert "configs/bad.yaml:1:25: error[unknown-field]" in done.stdout
    assert "2 specs in 2 files: 1 error\n" in done.stdout
