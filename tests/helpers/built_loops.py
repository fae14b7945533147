"""Running what the loop builder builds, on both executors and every instruction set that this CPU has."""

import numpy as np
import pytest
from xdsl.dialects.builtin import MemRefType, ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

import shapewise as sw
from shapewise.dialects.elements import element_for
from shapewise.dialects.signature import LOOPS, Argument
from shapewise.lowering.loops.buffers import argument_view
from shapewise.lowering.loops.builder import Builder
from shapewise.machine.target import find_target, runnable_targets

# The least target of an architecture has no F16C, no FMA and no masked loads.
WAYS = {"numpy": {"backend": "numpy"}} | {name: {"target": name} for name in runnable_targets()}
every_way = pytest.mark.parametrize("way", WAYS)


def built(build, arrays, target="host"):
    """A module that returns the views which `build(b, *arguments)` returns."""
    block = Block(arg_types=[MemRefType(element_for(x, "x").type, x.shape) for x in arrays])
    b = Builder(block, find_target(target))
    views = build(b, *(argument_view(b, value, Argument("x", value.type)) for value in block.args))
    block.add_op(ReturnOp(*(view.buffer for view in views)))
    function = FuncOp("main", (block.arg_types, [view.buffer.type for view in views]), Region(block))
    function.attributes[LOOPS] = UnitAttr()
    return ModuleOp([function])


def run_built(way, build, *arrays):
    return sw.compile(built(build, arrays, WAYS[way].get("target", "host")), **WAYS[way])(*arrays)


def assert_same(actual, expected, what=""):
    """Bit for bit, but any NaN will do."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    is_nan, bits = expected != expected, f"u{expected.itemsize}"
    np.testing.assert_array_equal(actual != actual, is_nan, what)
    np.testing.assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan], what)
