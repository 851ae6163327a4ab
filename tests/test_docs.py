"""Every example in the manual runs, and prints what the manual shows.

A page runs top to bottom in a folder of its own. A fence with `title="name"` is written to that
file, `python` fences share a namespace, and in `console` fences `...` stands for any text.
A command must exit with 1 if the output shown has an error or a FAIL, and with 0 otherwise.
`sh` fences are those that can't run here, such as installing or using several machines.
"""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import blockforge as bf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.M | re.S)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.M)
FAILURE = re.compile(r"^(error: |FAIL|::error )|\berror\[", re.M)


def run_console(text):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command, shown in COMMAND.findall(text):
        done = subprocess.run(
            command,
            shell=True,
            env=env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        pattern = ".*".join(re.escape(part.strip()) for part in shown.split("..."))
        transcript = f"$ {command}\n{done.stdout}exit status {done.returncode}"
        assert re.fullmatch(pattern, done.stdout.strip(), re.S), transcript
        # The real output is searched, as `...` may stand for the word that marks an error.
        expected = bool(shown.strip(". \n") and FAILURE.search(done.stdout))
        assert done.returncode == int(expected), transcript


@pytest.mark.parametrize(
    "example",
    [
        "$ echo fine; exit 1\nfine\n",
        "$ echo FAIL: too far\nFAIL: too far\n",
        "$ echo error: no file; exit 2\nerror: no file\n",
        "$ echo error: hidden by the dots; exit 1\n...\n",
    ],
)
def test_an_example_with_the_wrong_exit_status_is_caught(example):
    with pytest.raises(AssertionError, match="exit status"):
        run_console(example)


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", [page for page in PAGES if FENCE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, title, text in FENCE.findall(page.read_text()):
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(text)
        elif language == "python":
            exec(compile(text, page.name, "exec", dont_inherit=True), namespace)
        elif language == "console":
            run_console(text)
        else:
            assert language in ("sh", "text"), f"nothing would check this {language} example"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_within_the_project(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", FENCE.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_api_page_gives_each_function_its_signature():
    page = (ROOT / "docs/api.md").read_text()
    stated = dict(re.findall(r"`(\w+)\((.*?)\)`", page.partition("## Specs")[0]))
    functions = {name for name in bf.__all__ if name.islower()}
    assert functions <= stated.keys()
    for name in functions:
        parameters = inspect.signature(getattr(bf, name)).parameters.values()
        bare = inspect.Signature([one.replace(annotation=one.empty) for one in parameters])
        assert f"({stated[name]})" == str(bare).replace("'", '"').replace(", /", "")
