"""A user writes a pass, loads it, and learns whether it kept the answer."""

import json
import re

import numpy as np
import pytest
from front_door import example, one_op, shapewise

PASSES = """
from dataclasses import dataclass

from xdsl.dialects.builtin import FunctionType, StringAttr
from xdsl.passes import ModulePass
from xdsl.transforms.canonicalize import CanonicalizePass


def pointwise(module):
    return [op for op in module.walk() if op.name == "sw.elementwise"]


class Swap(ModulePass):
    name = "swap"

    def apply(self, ctx, module):
        for op in pointwise(module):
            op.operands = op.operands[::-1]


@dataclass(frozen=True)
class Become(ModulePass):
    name = "become"
    kind: str = "mul"

    def apply(self, ctx, module):
        for op in pointwise(module):
            op.attributes["kind"] = StringAttr(self.kind)


class Mute(ModulePass):
    name = "mute"

    def apply(self, ctx, module):
        (function,) = module.ops
        function.body.block.last_op.operands = []
        function.function_type = FunctionType.from_lists(function.function_type.inputs.data, [])


class Crash(ModulePass):
    name = "crash"

    def apply(self, ctx, module):
        {}["key"]


class Hoist(ModulePass):
    name = "hoist"

    def apply(self, ctx, module):
        block = (op := pointwise(module)[-1]).parent
        block.insert_op_before(block.detach_op(op), block.first_op)
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PASSES)
    (tmp_path / "torn.py").write_text("x = 1\ndef (")
    (tmp_path / "none.py").write_text("from xdsl.transforms.canonicalize import CanonicalizePass")
    (tmp_path / "taken.py").write_text(PASSES.replace('"swap"', '"sw-fuse"'))
    for kind in ("add", "sub"):
        text = one_op("elementwise", "3x5xf32", f'kind = "{kind}"', a="3x5xf32", b="3x5xf32")
        (tmp_path / f"{kind}.mlir").write_text(text)


def loaded(line):
    return shapewise(*line.split(), "--load", "mine.py")


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_the_check_is_against_the_program_before_the_passes(backend):
    assert loaded(f"run add.mlir -p swap,cse --check --backend {backend}")[::2] == (0, "")
    status, out, _ = loaded(f"run sub.mlir -p swap --check --backend {backend}")
    assert status == 1 and "FAILED" in out
    assert loaded(f"run sub.mlir -p swap -p swap --check --backend {backend}").status == 0


def test_passes_may_go_down_to_loops_under_the_policy_of_the_command():
    line = "run", example("unaligned_head"), "-p", "sw-pipeline", "--check", "--profile", "--policy"
    outcomes = [shapewise(*line, policy) for policy in ("fused", "unfused")]
    assert all(o.status == 0 and "float64" not in o.out and ": ok" in o.out for o in outcomes)
    assert "in 1 kernel" in outcomes[0].out and "in 1 kernel" not in outcomes[1].out


def test_every_command_takes_them():
    assert 'kind = "div"' in loaded("opt add.mlir -p become{kind=div}").out
    assert json.loads(loaded("explain add.mlir -p swap --json").out)[0]["location"] == "add.mlir:2:3"
    for command in ("explain", "sweep", "bench"):
        assert "pass crash raised" in loaded(f"{command} add.mlir -p crash").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run add.mlir -p crash", "mine.py:44:9: error: pass crash raised KeyError: 'key'"),
        ("run add.mlir -p swop", "did you mean 'swap'"),
        (
            "run add.mlir -p become{kind=exp}",
            "add.mlir:2:3: error: after pass become: sw.elementwise: exp takes",
        ),
        ("run add.mlir -p mute --check", "turned the outputs ['result0'] into []"),
        (
            "opt add.mlir --load torn.py",
            "torn.py:2:5: error: loading torn.py raised SyntaxError",
        ),
        ("opt add.mlir --load none.py", "none.py defines no subclass"),
        ("opt add.mlir --load absent.py", "loading absent.py raised FileNotFoundError: [Errno 2]"),
        ("opt add.mlir --load taken.py", "another pass is already called 'sw-fuse'"),
    ],
)
def test_mistakes_are_placed(line, message):
    status, _, err = loaded(line)
    assert status == 1 and message in err and err.count("\n") == 1


def test_the_environment_names_the_policy_unless_a_flag_does(monkeypatch):
    monkeypatch.setenv("SHAPEWISE_POLICY", "unfused")
    line = "explain", example("unaligned_head"), "--json"
    assert not json.loads(shapewise(*line).out)[0]["fused"]
    assert json.loads(shapewise(*line, "--policy", "fused").out)[0]["fused"]


@pytest.mark.parametrize(
    ("flags", "policy", "blamed"),
    [
        ("-p cse,become{kind=sub},swap,cse", "passes = []", "swap"),
        ("-p become{kind=sub},sw-pipeline", "tile_passes = [Swap()]", "swap"),
        ("-p sw-lower-to-tiles,become", "passes = []", "become"),
        ("", "passes = [Swap(), Become()]", "swap"),
        ("--backend reference", "passes = [CanonicalizePass(), Become()]", "become"),
        ("--backend numpy", "passes = [Become('sub')]\ntile_passes = [Swap(), Become()]", "swap"),
    ],
)
def test_a_failed_check_names_the_pass_and_the_element(tmp_path, flags, policy, blamed):
    (tmp_path / "policy.py").write_text(PASSES + policy)
    a = np.ones((3, 5), "f4")
    a[2, 3] = 8
    np.savez("in.npz", a=a, b=np.ones_like(a) * 2)
    status, _, err = loaded(f"run sub.mlir --inputs in.npz --policy policy.py --check {flags}")
    got = -6.0 if blamed == "swap" else 16.0
    assert (
        status == 1 and f"first wrong after pass {blamed}: result0[2, 3] is {got}, but should be 6.0" in err
    )


def test_a_tile_pass_is_checked_on_a_file_of_tiles(tmp_path):
    (tmp_path / "policy.py").write_text(PASSES + "tile_passes = [Swap()]")
    assert loaded("opt sub.mlir -p sw-lower-to-tiles -o tiles.mlir").status == 0
    status, _, err = loaded("run tiles.mlir --policy policy.py --check")
    assert status == 1 and "first wrong after pass swap" in err and "warning" not in err


@pytest.mark.parametrize("command", ["opt", "run"])
@pytest.mark.parametrize("passes", ["hoist", "sw-lower-to-tiles,hoist"])
def test_an_op_above_its_operand_is_found(command, passes):
    status, _, err = loaded(f"{command} {example('gated_mlp')} -p {passes}")
    assert status == 1 and "after pass hoist: sw.elementwise: it uses a value before that is defined" in err


def test_opt_takes_mlir_opts_spellings():
    nested = "--pass-pipeline=builtin.module(swap, func.func(cse, become{kind=div}))"
    assert shapewise("opt", "--verify-each", "sub.mlir", "--load", "mine.py", nested) == loaded(
        "opt sub.mlir -p swap,cse,become{kind=div}"
    )
    assert "builtin.module(PASS" in loaded("opt sub.mlir --pass-pipeline=swap").err
    assert "not by both" in loaded("opt sub.mlir --pass-pipeline=builtin.module() -p swap").err
    _, out, err = loaded("opt sub.mlir -p swap,become --mlir-print-ir-after-all --mlir-timing")
    _, first, last = re.split(r"// -----// IR Dump After \w+ //----- //\n", err)
    assert '%b, %a {kind = "sub"}' in first and last == out + "\n" and "Pass become took" in err
    assert '"sw.elementwise"(' in loaded("opt sub.mlir --mlir-print-op-generic").out
    assert 'loc("sub.mlir":2:3)' in loaded("opt sub.mlir --mlir-print-debuginfo").out
    line = "opt sub.mlir -p become{kind=exp},become --verify-each"
    assert (loaded(line).status, loaded(line + "=false").status) == (1, 0)
