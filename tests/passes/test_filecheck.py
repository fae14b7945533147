"""Runs the RUN lines of filecheck/, as lit would, but calls our own tools in this process."""

import io
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest
from filecheck.main import main as filecheck

from shapewise.cli.main import main as shapewise
from shapewise.universe import PASSES

FILES = sorted((Path(__file__).parent / "filecheck").rglob("*.mlir"))
RUNS = [
    pytest.param(file, line, id=f"{file.stem}-{number}")
    for file in FILES
    for number, line in enumerate(re.findall(r"^// RUN: (.*)", file.read_text(), re.MULTILINE), 1)
]


def call(words, stdin):
    """The exit status, standard output and standard error of one command."""
    if words[0] == "xdsl-opt":
        # A process of its own, so that only the entry point can tell it about us.
        command = [sys.executable, "-m", "xdsl.tools.xdsl_opt", *words[1:]]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr
    tools = {
        "shapewise": lambda: shapewise(words[1:]),
        "shapewise-opt": lambda: shapewise(["opt", *words[1:]]),
        "filecheck": lambda: filecheck([*words, "--dump-input=fail"]),
    }
    out, err = io.StringIO(), io.StringIO()
    piped = io.TextIOWrapper(io.BytesIO(stdin.encode()))
    with patch.object(sys, "stdin", piped), redirect_stdout(out), redirect_stderr(err):
        try:
            status = tools[words[0]]()
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue(), err.getvalue()


def run_line(file, line):
    text = ""
    for command in line.split(" | "):
        words = [
            word.replace("%s", str(file)).replace("%S", str(file.parent)) for word in shlex.split(command)
        ]
        fails, merged = words[0] == "not", words[-1] == "2>&1"
        status, out, err = call(words[fails : len(words) - merged], text)
        assert status == int(fails), f"{command}\n{out}{err}"
        text = out + err * merged


@pytest.mark.parametrize(("file", "line"), RUNS)
def test_run_line(file, line):
    run_line(file, line)


def test_every_file_runs_and_every_pass_has_a_file():
    assert {run.values[0] for run in RUNS} == set(FILES)
    lines = " ".join(run.values[1] for run in RUNS)
    assert [name for name in PASSES if name not in lines] == []


@pytest.mark.slow
def test_every_file_passes_under_lit():
    pytest.importorskip("lit")
    command = [
        sys.executable,
        "-c",
        "from lit.main import main; main()",
        "-v",
        Path(__file__).parent / "filecheck",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("PASS: ") == len(FILES), done.stdout


def test_a_check_that_does_not_hold_fails(tmp_path):
    file = tmp_path / "wrong.mlir"
    file.write_text("// CHECK: sw.attention\nfunc.func @main() {\n  func.return\n}\n")
    with pytest.raises(AssertionError, match="filecheck"):
        run_line(file, "shapewise-opt %s | filecheck %s")
