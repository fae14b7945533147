"""IR to and from mlir-opt, and through passes that are not ours. The files in data/ are mlir-opt's output."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from front_door import shapewise
from xdsl.dialects.builtin import TensorType, f16
from xdsl.rewriter import Rewriter

import shapewise as sw
from shapewise.dialects.constants import constant_array
from shapewise.dialects.errors import ShapewiseError, location_of
from shapewise.dialects.printer import print_module
from shapewise.dialects.signature import arguments_of, entry_function
from shapewise.mlir import read_module
from shapewise.passes.own_passes import following_arguments

DATA = Path(__file__).with_name("data")
CONSTANTS = [
    ("i1", np.arange(256).reshape(16, 16) % 3 == 0),
    ("i1", np.arange(121) % 7 < 2),
    ("i4", np.arange(128) % 16 - 8),
]


def program(constants):
    lines = [
        f"  %c{i} = arith.constant dense<{str(array.tolist()).lower()}>"
        f" : tensor<{'x'.join(map(str, array.shape))}x{element}>"
        for i, (element, array) in enumerate(constants)
    ]
    softmax = '  %y = "sw.softmax"(%x) : (tensor<2xf32>) -> tensor<2xf32>'
    head = "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {"
    return "\n".join([head, softmax, *lines, "  return %y : tensor<2xf32>", "}"])


def assert_holds(module, constants):
    found = [constant_array(op.results[0]) for op in list(entry_function(module).body.ops)[1:-1]]
    assert [a.tolist() for a in found] == [a.tolist() for _, a in constants]


def test_output_with_debug_info_and_narrow_constants_reads_and_runs():
    module = read_module(DATA / "debuginfo.mlir")
    assert_holds(module, CONSTANTS)
    assert_holds(read_module(print_module(module)), CONSTANTS)
    assert location_of(entry_function(module).body.block.first_op) == "<stdin>:2:8"
    x = np.zeros(2, np.float32)
    assert sw.compile(DATA / "debuginfo.mlir", backend="reference")(x).tolist() == [0.5, 0.5]


def test_narrow_constants_print_as_mlir_reads_them():
    printed = print_module(read_module(program(CONSTANTS)))
    assert "dense<[[true, false, false, true, " in printed
    assert 'dense<"0x08090A0B0C0D0E0F0001' in printed


@pytest.mark.parametrize("tool", ["mlir-opt-19", "mlir-opt-22"])
def test_round_trip(tool):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    constants = [*CONSTANTS, ("i1", np.arange(20_001) % 5 == 1)]
    ours = print_module(read_module(program(constants)), print_generic_format=True)
    command = [tool, "--allow-unregistered-dialect", "--mlir-print-debuginfo"]
    theirs = subprocess.run(command, input=ours, capture_output=True, text=True, check=True).stdout
    assert_holds(read_module(theirs), constants)


@pytest.mark.parametrize(
    ("literal", "expected"),
    [
        ('"0x0C"> : tensor<3xi4>', [-4] * 3),
        ('"0xFC07"> : tensor<2xi4>', [-4, 7]),
        ('"0xFF"> : tensor<20xi1>', [True] * 20),
        ('"0x05"> : tensor<4xi1>', [True, False, True, False]),
        ('"0xFF0001"> : tensor<3xi1>', [True, False, True]),
    ],
)
def test_splats_and_whole_bytes_in_hexadecimal(literal, expected):
    module = read_module(f"func.func @main() {{\n %c = arith.constant dense<{literal}\n return\n}}")
    assert constant_array(entry_function(module).body.block.first_op.results[0]).tolist() == expected


@pytest.mark.parametrize("location", ['"a.py":7:3 to :9', '"a.py":7:3 to 8:1', "#far"])
def test_location_ranges_and_aliases(location):
    text = f'func.func @main() {{\n return loc({location})\n}} loc(fused<"x">[#far])\n#far = loc("a.py":7:3)'
    assert location_of(entry_function(read_module(text)).body.block.first_op) == "a.py:7:3"


def test_an_alias_that_is_never_defined_is_refused():
    with pytest.raises(ShapewiseError, match="#gone"):
        read_module("func.func @main() {\n return loc(#gone)\n}")


THREE = """func.func @main(%unused: tensor<2xf32>, %a_1: tensor<2xf32> {sw.constant}, %a_2: tensor<2xf32>) {
  %y = sw.softmax %a_2 : (tensor<2xf32>) -> tensor<2xf32>
  func.return
}"""


ERASE_FIRST = """
from xdsl.passes import ModulePass

class EraseFirst(ModulePass):
    name = "erase-first"

    def apply(self, ctx, op):
        function = op.body.block.first_op
        function.body.block.erase_arg(function.args[0])
        function.update_function_type()
"""


def test_a_pass_that_erases_an_argument_leaves_the_others_their_names(tmp_path):
    (path := tmp_path / "three.mlir").write_text(THREE)
    (plugin := tmp_path / "erase.py").write_text(ERASE_FIRST)
    printed = shapewise("opt", path, "--load", plugin, "-p", "erase-first").out
    assert "@main(%a_1: tensor<2xf32> {sw.constant}, %a_2: tensor<2xf32>)" in printed


def test_names_follow_arguments_that_are_added_or_retyped():
    function = entry_function(module := read_module(THREE))
    with following_arguments(module):
        Rewriter.replace_value_with_new_type(function.args[1], TensorType(f16, [2]))
        function.body.block.insert_arg(function.args[0].type, 0).name_hint = "new"
        function.update_function_type()
    assert [a.name for a in arguments_of(function)] == ["new", "unused", "a_1", "a_2"]
    assert [a.constant for a in arguments_of(function)] == [False, False, True, False]
