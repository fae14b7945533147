"""A user defines an op in one file: its shape rule, its float64 meaning and its tiles."""

import re

import numpy as np
import pytest
from front_door import EXAMPLES, example, one_op, shapewise

import shapewise as sw
from shapewise.dialects.base import OWN_OPS
from shapewise.lowering.kernels.families import RULES
from shapewise.runtime.reference.evaluator import MEANINGS

SOURCE = (EXAMPLES / "own_op.py").read_text()
FROM_MATMUL = """

class Tropical(ir.ModulePass):
    name = "tropical"

    def apply(self, ctx, module):
        for op in [op for op in module.walk() if isinstance(op, ir.MatmulOp)]:
            (rewrite := ir.Rewrite(op)).finish(rewrite.add(MaxPlus, op.a, op.b))


passes = [Tropical()]
"""


def product(a, b, result, op="my.max_plus"):
    return one_op("op", result, a=a, b=b).replace("sw.op", op)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SOURCE + "\npasses = []\n")
    (tmp_path / "one.mlir").write_text(product("3x5xf32", "5x7xf32", "3x7xf32"))
    yield
    OWN_OPS.clear()
    for table in (RULES, MEANINGS):
        for kind in [kind for kind in table if not kind.name.startswith("sw.")]:
            del table[kind]


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_the_example_keeps_to_its_meaning(backend):
    flags = "--load", EXAMPLES / "own_op.py", "--check", "--backend", backend, "--shape", "scores=11x100"
    status, out, err = shapewise("run", example("own_op"), *flags)
    assert (status, err) == (0, "") and ": ok" in out


def test_its_neighbours_fuse_around_it():
    out = shapewise(
        "opt", example("own_op"), "-p", "sw-pipeline{policy=mine.py through=sw-lower-to-tiles}"
    ).out
    assert re.findall(r'tile.grid .* kernel = "(\w+)"', out.replace("{", " ")) == [
        "chain",
        "max_plus",
        "chain",
    ]


def test_the_lab_finds_its_kernel_at_its_line():
    out = shapewise("explain", "one.mlir", "--load", "mine.py").out
    assert "one.mlir:2:3: my.max_plus" in out and "mine.py" not in out


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_any_sizes_and_strides(backend):
    program = sw.compile(product("?x?xf32", "?x?xf32", "?x?xf32"), backend, policy="mine.py")
    rng = np.random.default_rng(0)
    for rows, depth, columns in (9, 130, 65), (1, 1, 1), (2, 0, 3), (0, 2, 2):
        a, b = rng.standard_normal((rows, depth), "f4"), rng.standard_normal((columns, depth), "f4").T
        np.testing.assert_array_equal(program(a, b), (a[:, :, None] + b).max(1, initial=-np.inf))
    with pytest.raises(sw.ShapewiseError, match="inner sizes differ: a has 2, b has 3"):
        program(np.ones((1, 2), "f4"), np.ones((3, 1), "f4"))


@pytest.mark.parametrize("flag", ["--load", "--policy"])
def test_an_edit_gets_no_stale_code(tmp_path, flag):
    assert shapewise("run", "one.mlir", flag, "mine.py", "--check").status == 0
    (tmp_path / "mine.py").write_text(SOURCE.replace("F32) + t.load", "F32) - t.load") + "\npasses = []\n")
    status, _, err = shapewise("run", "one.mlir", flag, "mine.py", "--check")
    assert status == 1 and "first wrong after pass sw-lower-to-tiles: result0[" in err


def test_nor_does_an_op_that_a_pass_puts_in(tmp_path):
    a, b = np.float32([[1, 2]]), np.float32([[10], [30]])
    for sign, wanted in ("+", 32), ("-", -9):
        (tmp_path / "mine.py").write_text(SOURCE.replace("F32) + t", f"F32) {sign} t") + FROM_MATMUL)
        assert sw.jit(lambda a, b: a @ b, policy="mine.py")(a, b) == wanted


@pytest.mark.parametrize(
    ("old", "new", "at", "message"),
    [
        ('"my.max_plus"', '"sw.max_plus"', "@ir.register_op", "named in a dialect of your own"),
        ("def meaning", "def meening", "@ir.register_op", "MaxPlus needs the method meaning"),
        ('shapes["b"][1]', 'shapes["c"][1]', "", "infer_shape raised KeyError: 'c'"),
        ("axis=1", "axis=5", "", "meaning raised AxisError"),
        ("axis=1", "axis=2", "def meaning", "it gave the shape (3, 5), but infer_shape gives (3, 7)"),
        ("t, a, b, result", "t, x, b, result", "", "unexpected keyword argument 'a'"),
        ("t.lanes_last", "t.lanes", "", "tiles raised AttributeError"),
        ("a[row, k]", "a[row]", "", "takes 2 indices, not 1"),
        ("a[row, k]", "a[row + 1, k]", "", "its subscript reaches 3 on axis 0, which has size 3"),
        ('t.reduce("max"', 't.reduce("least"', "", 'kind must be "sum" or "max" or "any"'),
        ("result[row, column]", "a[row, column * 0]", "", "its subscript must use the tile's axis column"),
        ("result[row, column]", "b[row, column]", "", "must store to the result, and to no operand"),
        ("t.store(fold.results[0], result[row, column])", "pass", "def tiles", "must store to the result"),
    ],
)
def test_a_mistake_is_at_its_line(tmp_path, old, new, at, message):
    (tmp_path / "mine.py").write_text(text := SOURCE.replace(old, new))
    line = text[: text.index(at or new)].count("\n") + 1
    status, _, err = shapewise("run", "one.mlir", "--load", "mine.py", "--check", "--backend", "numpy")
    assert status == 1 and err.startswith(f"mine.py:{line}:") and message in err and err.count("\n") == 1, err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (product("3x5xf32", "4x7xf32", "3x7xf32"), "inner sizes differ: a has 5, b has 4"),
        (product("5xf32", "5x7xf32", "7xf32"), "a and b must be matrices"),
        (product("3x5xf32", "5x7xf32", "3x8xf32"), "the operands give 7"),
        (product("3x5xf32", "5x7xf32", "3x7xf32", "my.maxplus"), "did you mean 'my.max_plus'"),
    ],
)
def test_a_wrong_use_is_at_its_line(tmp_path, text, message):
    (tmp_path / "one.mlir").write_text(text)
    status, _, err = shapewise("opt", "one.mlir", "--load", "mine.py")
    assert status == 1 and err.startswith("one.mlir:2:") and message in err, err
