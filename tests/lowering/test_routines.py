"""Routines and their calls, and the arena that temporaries share."""

import re
from random import Random

import numpy as np
import pytest
from built_loops import built, every_way, run_built
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr

import shapewise as sw
from shapewise.dialects.printer import print_module
from shapewise.dialects.signature import entry_function
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.views import View
from shapewise.machine.target import find_target
from shapewise.passes.widen_indices import widen
from shapewise.runtime.codegen import llvm_text, native_code


def at_line(b, line):
    b.scopes.location = FileLineColLoc(StringAttr("model.py"), IntAttr(line), IntAttr(1))


def add(b, x, y, out):
    with b.parallel("add", (out.shape[0],), 2, 1) as (i,):
        out.store(i, x.load(i, 1) + y.load(i, 1), 1)


def like(view, buffer):
    return View(view.b, buffer, view.element, view.shape, view.strides)


def layers(count):
    """Each layer makes 2 * (x + its weight) + the first x, by three calls of one routine."""

    def build(b, first, *weights):
        at_line(b, 1)
        add(b, first, first, x := temporary(b, first.shape))
        captured, types = x, [x.buffer.type] * 3
        with b.routine(types) as (layer, (source, weight, out)):
            at_line(b, 2)
            with b.routine(types) as (plus, parameters):
                add(b, *(like(x, parameter) for parameter in parameters))
            summed, doubled = (temporary(b, x.shape).buffer for _ in range(2))
            for line, buffers in enumerate(
                [(source, weight, summed), (summed, summed, doubled), (doubled, captured.buffer, out)], 10
            ):
                at_line(b, line)
                b.call(plus, buffers)
        for number in range(count):
            at_line(b, 100 + number)
            b.call(
                layer, [x.buffer, weights[number % len(weights)].buffer, (x := temporary(b, x.shape)).buffer]
            )
        return [x]

    return build


def expected(count, first, *weights):
    x = 2 * first
    for number in range(count):
        x = 2 * (x + weights[number % len(weights)]) + 2 * first
    return x


ARRAYS = list(np.arange(3 * 40, dtype=np.float32).reshape(3, 40))


@every_way
def test_nested_calls_with_temporaries_and_a_captured_buffer(way):
    np.testing.assert_array_equal(run_built(way, layers(5), *ARRAYS), expected(5, *ARRAYS))


@pytest.mark.parametrize("generic", [False, True])
def test_routines_print_and_parse(generic):
    text = print_module(built(layers(2), ARRAYS), print_generic_format=generic)
    program = sw.compile(text)
    assert print_module(program.module) == print_module(built(layers(2), ARRAYS))
    np.testing.assert_array_equal(program(*ARRAYS), expected(2, *ARRAYS))


def test_the_profile_has_each_kernel_at_the_line_of_its_call():
    profile = sw.compile(built(layers(2), ARRAYS)).profile(*ARRAYS)
    assert [location for _, location, _ in profile] == [
        f"model.py:{n}:1" for n in (1, 10, 11, 12, 10, 11, 12)
    ]


def launch(module, arrays):
    widen(module)
    return native_code(print_module(module), lambda: entry_function(module), find_target()).bind(arrays, 2)


def test_neither_the_functions_nor_the_arena_grow_with_the_calls():
    few, many = (built(layers(count), ARRAYS) for count in (4, 30))
    assert launch(few, ARRAYS).arena_bytes == launch(many, ARRAYS).arena_bytes
    functions = [
        re.findall(r"define .*?@([\w.]+)", llvm_text(module, find_target())) for module in (few, many)
    ]
    assert functions[0] == functions[1]
    assert functions[0][:2] == ["sw_add.model_py.1.0", "sw_add.model_py.2.1"]


CHECKED = """
func.func @main(%a: memref<?xi32> {sw.type = tensor<?xi32>}, %b: memref<1xi32> {sw.type = tensor<1xi32>})
    attributes {sw.loops} {
  %n = simd.dim %a {axis = 0} : i64
  %zero = arith.constant 0 : i64
  %guard = simd.routine(%ids: memref<1xi32>) {
    %has_some = arith.cmpi sgt, %n, %zero : i64
    simd.check %has_some {message = "it is empty"}
    %id = simd.load %ids[%zero] : i64
    %fits = arith.cmpi slt, %id, %n : i64
    simd.check %fits, %id {message = "{} is too great"} loc("ops.py":1:1)
  } loc("ops.py":1:1)
  simd.call %guard, %a loc("ops.py":5:1)
  simd.call %guard, %b loc("ops.py":6:1)
  func.return
}"""


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_a_failed_check_names_the_call(backend):
    program = sw.compile(CHECKED, backend)
    assert program(np.int32([0]), np.int32([0])) == ()
    for a, b, message in (([7], [0], "ops.py:5:1: error: 7 is"), ([0], [9], "ops.py:6:1: error: 9 is")):
        with pytest.raises(sw.ShapewiseError, match=message):
            program(np.int32(a), np.int32(b))
    with pytest.raises(sw.ShapewiseError, match=":8:5: error: it is empty"):
        program(np.int32([]), np.int32([0]))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%guard, %b", "%guard, %b, %b", "simd.call: invalid"),
        ("%guard, %b", "%n, %b", "simd.call: invalid"),
        ("%ids: memref<1xi32>", "%ids: memref<1xi64>", "simd.call: invalid"),
        ("%id = ", "%m = simd.dim %ids {axis = 0} : i64\n%id = ", "an argument of the function"),
        (
            "%id = ",
            "%inner = simd.routine() {\n%c = arith.constant 0 : i64\n}\n%id = ",
            "function's own block",
        ),
        (
            "%id = ",
            '"simd.call"(%guard, %ids) : ((memref<1xi32>) -> (), memref<1xi32>) -> ()\n%id = ',
            "before",
        ),
    ],
)
def test_malformed_routines_are_refused(old, new, message):
    with pytest.raises(sw.ShapewiseError, match=message):
        sw.compile(CHECKED.replace(old, new))


@pytest.mark.parametrize("seed", range(4))
def test_live_temporaries_never_overlap_whatever_their_sizes(seed):
    """Sizes far from the arena's guess, in a random graph of sums."""
    random = Random(seed)
    nodes = [(random.choice([3, 700, "n", "nn"]), random.choices(range(-1, i), k=2)) for i in range(20)]
    lines = []
    for i, (size, sources) in enumerate(nodes):
        dynamic = isinstance(size, str)
        shape, sizes = ("?", f"%{size}_index") if dynamic else (size, "")
        lines.append(f"%t{i} = memref.alloc({sizes}) : memref<{shape}xf32>")
        lines.append(f"simd.parallel %i in %{size if dynamic else f'c{size}'} by %c1 {{")
        for name, source in zip("ab", sources):
            lines.append(f"%{name} = simd.load {'%x' if source < 0 else f'%t{source}'}[%c0] : vector<1xf32>")
        lines.append(f"%sum = simd.add %a, %b : vector<1xf32>\nsimd.store %t{i}[%i], %sum\n}}")
    constants = "\n".join(f"%c{n} = arith.constant {n} : i64" for n in (0, 1, 3, 700, 20))
    reads = "\n".join(
        f"%r{i} = simd.load %t{i}[%c0] : vector<1xf32>\nsimd.store %out[%c0 + {i}], %r{i}"
        for i in range(0, 20, 3)
    )
    text = f"""func.func @main(%x: memref<?xf32> {{sw.type = tensor<?xf32>}})
        -> memref<20xf32> attributes {{sw.loops}} {{
      {constants}
      %n = simd.dim %x {{axis = 0}} : i64
      %nn = arith.muli %n, %n : i64
      %n_index = arith.index_cast %n : i64 to index
      %nn_index = arith.index_cast %nn : i64 to index
      %out = memref.alloc() : memref<20xf32>
      {chr(10).join(lines)}
      {reads}
      func.return %out : memref<20xf32>
    }}"""
    sums = {-1: 1}
    for i, (_, (a, b)) in enumerate(nodes):
        sums[i] = sums[a] + sums[b]
    program = sw.compile(text)
    for n in (1, 30, 1000):
        assert program(np.ones(n, np.float32))[::3].tolist() == [sums[i] for i in range(0, 20, 3)]
