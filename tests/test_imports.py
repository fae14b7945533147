"""Imports point one way, and the core stays light."""

import ast
import subprocess
import sys
import tomllib

import pytest
from front_door import ROOT, example

LAYERS = {"dialects": 0, "passes": 1, "lowering": 1, "runtime": 1}
FRONT_DOOR = 2
EXTRAS = {"torch", "transformers", "onnx", "onnxruntime", "matplotlib"}


def sources(folder):
    """The package's own files: `rglob` does not follow the links from shapewise/ to the other folders."""
    return sorted((ROOT / folder).rglob("*.py"))


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", [*LAYERS, "shapewise"])
def test_no_layer_imports_one_above_it(folder):
    for path in sources(folder):
        for name in imports_of(path):
            top, layer, *_ = f"{name}.".split(".")
            assert top not in LAYERS, f"{path} imports {name} by its bare name"
            if top == "shapewise":
                assert LAYERS.get(layer, FRONT_DOOR) <= LAYERS.get(folder, FRONT_DOOR), (
                    f"{path} imports {name}"
                )


def test_the_reference_shares_no_code_with_the_compiler():
    allowed = ("shapewise.dialects.", "shapewise.runtime.reference", "shapewise.runtime.memory.")
    ours = {name for path in sources("runtime/reference") for name in imports_of(path) if "shapewise" in name}
    assert ours and [name for name in ours if not name.startswith(allowed)] == []


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT).parts for top in (*LAYERS, "shapewise") for path in sources(top)}
    assert set(listed) == {".".join(("shapewise", *parts[parts[0] == "shapewise" :])) for parts in folders}


def test_running_a_program_imports_no_extra():
    script = (
        "import sys; from shapewise.cli.main import main\n"
        f"assert main(['run', {str(example('tiny_mha'))!r}, '--check']) == 0\n"
        "print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "shapewise.source" in done.stdout.split()
    assert not EXTRAS & set(done.stdout.split())
