"""Imports point one way, and the core stays light."""

import ast
import graphlib
import subprocess
import sys
import tomllib

from front_door import ROOT, example

TOP_LEVEL = ("frontends", "graph", "dialects", "passes", "lowering", "runtime", "lab")
FRONT_ENDS = [path.name for path in (ROOT / "frontends").iterdir()]
LAYERS = [
    *("dialects", "machine", "storage", "lowering", "passes", "runtime", "graph", "frontends"),
    *("ir", "lab", "universe", "cli"),
]
"""Each may import only those before it."""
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


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(("shapewise", *parts[parts[0] in ("shapewise", "frontends") :])).removesuffix(".__init__")


def layer_of(name):
    package = name.split(".")[1]
    return LAYERS.index("frontends" if package in FRONT_ENDS else package)


MODULES = {module_name(path): path for top in (*TOP_LEVEL, "shapewise") for path in sources(top)}


def modules_used_by(name):
    """Imports inside functions count too. The package's own `__init__` only loads names on demand."""
    for imported in imports_of(MODULES[name]):
        assert imported.split(".")[0] not in TOP_LEVEL, f"{name} imports {imported} by its bare name"
        module = imported if imported in MODULES else imported.rpartition(".")[0]
        if module in MODULES and module != "shapewise":
            yield module


def test_no_layer_imports_one_above_it():
    for name in MODULES.keys() - {"shapewise", "shapewise.__main__"}:
        for used in modules_used_by(name):
            assert layer_of(used) <= layer_of(name), f"{name} imports {used}"


def test_there_is_no_import_circle():
    graphlib.TopologicalSorter({name: set(modules_used_by(name)) for name in MODULES}).prepare()


def test_tests_mirror_the_source():
    folders = {
        path.parent.relative_to(ROOT / "tests").parts[:1] for path in (ROOT / "tests").rglob("test_*.py")
    }
    assert folders <= {(name,) for name in (*LAYERS, "project", "promises")}


def test_the_reference_shares_no_code_with_the_compiler():
    allowed = ("shapewise.dialects.", "shapewise.runtime.reference", "shapewise.machine.memory.")
    ours = {name for path in sources("runtime/reference") for name in imports_of(path) if "shapewise" in name}
    assert ours and [name for name in ours if not name.startswith(allowed)] == []


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {module_name(path.with_name("__init__.py")) for path in MODULES.values()}


def test_running_a_program_imports_no_extra():
    script = (
        "import sys; from shapewise.cli.main import main\n"
        f"assert main(['run', {str(example('tiny_mha'))!r}, '--check']) == 0\n"
        "print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "shapewise.mlir" in done.stdout.split()
    assert not EXTRAS & set(done.stdout.split())
