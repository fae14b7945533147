"""Runs the commands and snippets of the README and of docs/, page by page, beside a copy of examples/.

`sh` and `python` blocks are run, and `mlir` blocks that hold a function are verified. A comment on the
line before a block changes that:

    <!-- test: skip -->     it is not run
    <!-- test: fails -->    it must end with status 1, or raise ShapewiseError
    <!-- test: output -->   the last command printed this, in order; `...` stands for anything
    <!-- file: NAME -->     it is saved under that name, for the blocks after it
"""

import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
from front_door import EXAMPLES, ROOT, path_with_our_commands

from shapewise.mlir import read_module

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(
    r"^(?:<!-- (?:test: (\w+)|file: (\S+)) -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL
)
SETUP_LINE = re.compile(r"^(make|pip|git|cd|source|\.) .*$", re.MULTILINE)

# Reads snippets, each quoted on one line, and runs them in one namespace.
PYTHON_SESSION = """
import ast, sys, traceback
namespace, replies = {"__name__": "__main__"}, sys.stdout
sys.stdout = sys.stderr
for line in sys.stdin:
    try:
        exec(ast.literal_eval(line), namespace)
        print("ok", file=replies, flush=True)
    except Exception as error:
        traceback.print_exc()
        refused = any(kind.__name__ == "ShapewiseError" for kind in type(error).__mro__)
        print("refused" if refused else "crashed", file=replies, flush=True)
"""


class Block(NamedTuple):
    mark: str
    file: str
    language: str
    code: str


def blocks_of(page):
    return [Block(*parts) for parts in FENCE.findall(page.read_text())]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_blocks_run(tmp_path, page):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    place = {"cwd": tmp_path, "env": os.environ | {"PATH": path_with_our_commands()}, "text": True}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PYTHON_SESSION], **pipes, **place) as python:
        for mark, file, language, code in blocks_of(page):
            assert mark in ("", "skip", "fails", "output")
            if mark == "skip":
                continue
            if file:
                (tmp_path / file).write_text(code)
            elif language == "mlir" and "func.func" in code:
                read_module(code)
            elif language == "python":
                print(repr(code), file=python.stdin, flush=True)
                assert python.stdout.readline() == ("refused\n" if mark == "fails" else "ok\n"), code
            elif language in ("sh", "bash"):
                script = ["bash", "-e", "-c", SETUP_LINE.sub("", code)]
                done = subprocess.run(script, stdin=subprocess.DEVNULL, capture_output=True, **place)
                assert done.returncode == (mark == "fails"), f"{code}\n{done.stderr}"
                assert "internal error" not in done.stderr
            elif mark == "output":
                rest = done.stdout
                for piece in map(str.strip, re.split(r"\.\.\.|\n", code)):
                    assert piece in rest, f"{piece!r} is not in {rest}"
                    rest = rest[rest.index(piece) + len(piece) :]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = FENCE.sub("", page.read_text())
    for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", prose):
        assert (page.parent / target).exists(), target
