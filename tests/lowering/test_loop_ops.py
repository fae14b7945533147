"""The loop level, op by op: both executors, and every instruction set that this CPU has, against NumPy."""

import re
from dataclasses import replace

import numpy as np
import pytest
from built_loops import WAYS, assert_same, every_way, run_built
from support import values

import shapewise as sw
from shapewise.dialects import simd
from shapewise.dialects.elements import ELEMENTS, element_for
from shapewise.dialects.loops import LOOP_OPS
from shapewise.dialects.panels import weight_panels
from shapewise.lowering.formats.pack import pack
from shapewise.lowering.formats.registry import pack_array
from shapewise.lowering.loops.buffers import temporary
from shapewise.machine.target import find_target, runnable_targets

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def buffer_type(array, kind="memref"):
    return f"{kind}<{''.join(f'{size}x' for size in array.shape)}{element_for(array, 'array')}>"


def vector_type(array):
    return f"vector<{array.shape[1]}x{element_for(array, 'array')}>"


def loops(body, out, **inputs):
    """A lowered function whose body fills %out, which is shaped like `out`."""
    arguments = (
        f"%{n}: {buffer_type(a)} {{sw.type = {buffer_type(a, 'tensor')}}}" for n, a in inputs.items()
    )
    numbers = sorted(set(re.findall(r"%c(\d+)", body)))
    return (
        f"func.func @main({', '.join(arguments)}) -> {buffer_type(out)} attributes {{sw.loops}} {{\n"
        f"%out = memref.alloc() : {buffer_type(out)}\n"
        + "".join(f"%c{number} = arith.constant {number} : i32\n" for number in numbers)
        + f"{body}\nfunc.return %out : {buffer_type(out)}\n}}"
    )


def row_by_row(body, expected, *operands):
    """The body makes %r from %a, %b and %c, which are one row of each operand. R stands for its type."""
    inputs, lines = {f"{name}s": array for name, array in zip("abc", operands)}, []
    for name, array in (*inputs.items(), ("out", expected)):
        lines.append(f"%{name}_at = arith.muli %row, %c{array.shape[1]} : i32")
    lines += [f"%{n[0]} = simd.load %{n}[%{n}_at] : {vector_type(a)}" for n, a in inputs.items()]
    lines += [re.sub(r"\bR\b", vector_type(expected), body), "simd.store %out[%out_at], %r"]
    kernel = f"simd.parallel %row in %c{len(expected)} by %c1 {{\n" + "\n".join(lines) + "\n}"
    return loops(kernel, expected, **inputs), inputs, expected


def run(way, text, inputs):
    return sw.compile(text, **WAYS[way])(**inputs)


def float_cases():
    special = np.float32([0, -1.5, 3, 1e-30, 3e30, np.inf, -np.inf, np.nan])
    a, b = np.meshgrid(special, special)
    whole = [values((8, 8), "i8", seed).astype(np.float32) for seed in range(3)]
    for name, expected in {
        "add": a + b,
        "sub": a - b,
        "mul": a * b,
        "div": a / b,
        "rem": np.fmod(a, b),
        "max": np.where(a > b, a, b),
        "min": np.where(a < b, a, b),
    }.items():
        yield name, row_by_row(f"%r = simd.{name} %a, %b : R", expected, a, b)
    yield "sqrt", row_by_row("%r = simd.sqrt %a : R", np.sqrt(a), a)
    body = '%m = simd.compare %a, %b {predicate = "lt"} : vector<8xi1>\n%any = simd.any %m : i1\n'
    body += "%number = arith.select %any, %c1, %c0 : i32\n%r = simd.splat %number : R"
    yield "any", row_by_row(body, np.float32((a < b).any(1, keepdims=True)), a, b)
    yield "fma", row_by_row("%r = simd.fma %a, %b, %c : R", whole[0] * whole[1] + whole[2], *whole)
    for predicate, holds in {"eq": a == b, "lt": a < b, "le": a <= b}.items():
        body = f'%m = simd.compare %a, %b {{predicate = "{predicate}"}} : vector<8xi1>\n'
        body += "%lanes = simd.iota : R\n%r = simd.select %m, %lanes, %c : R"
        yield (
            predicate,
            row_by_row(body, np.where(holds, np.arange(8, dtype=np.float32), whole[2]), a, b, whole[2]),
        )
    picks = [15, 0, 0, 9, 3]
    body = f"%r = simd.shuffle %a, %b {{lanes = array<i64: {str(picks)[1:-1]}>}} : R"
    yield "shuffle", row_by_row(body, np.hstack([a, b])[:, picks], a, b)
    yield "bitcast", row_by_row("%r = simd.bitcast %a : R", a.view(np.int8), a)


def integer_cases():
    a, b = values((2, 4, 8), "i32")
    by = np.arange(32, dtype=np.int32).reshape(4, 8)
    for name, expected, other in (
        ("and", a & b, b),
        ("or", a | b, b),
        ("xor", a ^ b, b),
        ("shl", a << by, by),
        ("shr_signed", a >> by, by),
        ("shr_unsigned", (a.view(np.uint32) >> by.view(np.uint32)).view(np.int32), by),
    ):
        yield name, row_by_row(f"%r = simd.{name} %a, %b : R", expected, a, other)
    for (total, left, right), group in simd.DOTS.items():
        for size in (16, 32, 64):
            a, b = (values((6, size // left.size), e.name, seed) for seed, e in enumerate((left, right)))
            if total.is_float:  # whole numbers, so that no order of the sum rounds
                a, b = (np.round(8 * x.astype(np.float32)).astype(x.dtype) for x in (a, b))
            else:
                (a[0], a[1]), (b[:2, :8], b[:2, 8:]) = left.limits, (-right.limits[1], right.limits[1])
                b = np.maximum(b, -right.limits[1]) // (4 if group == 2 else 1)
            sums = values((6, size // total.size), "i8").astype(total.dtype)
            expected = sums + (a.astype(np.int64) * b.astype(np.int64)).reshape(6, -1, group).sum(2)
            case = row_by_row("%r = simd.dot %a, %b, %c : R", expected.astype(total.dtype), sums, a, b)
            yield f"dot-{total}-{left}-{size}", case
    table = values((16,), "ui8")
    body = f"%r = simd.look_up %a {{table = array<i64: {str(table.tolist())[1:-1]}>}} : R"
    for size in (16, 32):
        places = values((3, size), "ui8") % 16
        yield f"look_up-{size}", row_by_row(body, table[places], places)


def index_cases():
    pairs = np.int64([(a, b) for a in (-7, 0, 3, 2**31 + 5) for b in (-2, 3, 2**31)])
    a, b = pairs.T
    chosen = "\n%r = arith.select %t, %a, %b : i64"
    both = (
        "%x = arith.cmpi slt, %a, %b : i64\n%y = arith.cmpi slt, %zero, %a : i64\n%t = arith.{} %x, %y : i1"
    )
    results = {
        "addi": a + b,
        "subi": a - b,
        "muli": a * b,
        "divsi": (a - np.fmod(a, b)) // b,
        "remsi": np.fmod(a, b),
        "minsi": np.minimum(a, b),
        "maxsi": np.maximum(a, b),
    }
    bodies = {name: (f"%r = arith.{name} %a, %b : i64", result) for name, result in results.items()}
    for name, holds in {
        "eq": a == b,
        "ne": a != b,
        "slt": a < b,
        "sle": a <= b,
        "sgt": a > b,
        "sge": a >= b,
    }.items():
        bodies[f"cmpi-{name}"] = f"%t = arith.cmpi {name}, %a, %b : i64{chosen}", np.where(holds, a, b)
    for name, holds in {"andi": (a < b) & (a > 0), "ori": (a < b) | (a > 0)}.items():
        bodies[name] = both.format(name) + chosen, np.where(holds, a, b)
    for name, (body, expected) in bodies.items():
        loop = f"""%zero = arith.extsi %c0 : i32 to i64
            scf.for %i = %c0 to %c{len(a)} step %c1 : i32 {{
              %a = simd.load %left[%i] : i64
              %b = simd.load %right[%i] : i64
              {body}
              simd.store %out[%i], %r
              scf.yield
            }}"""
        inputs = {"left": a.copy(), "right": b.copy()}
        yield name, (loops(loop, expected, **inputs), inputs, expected)


def access_cases():
    """Every count from below zero to past the lanes, at strides that the code cannot foresee."""
    for element in ("f32", "f16", "i8"):
        for name, stride in (("constant", "%c1"), ("unknown", "%stride")):
            x, vector = np.arange(1, 41).astype(ELEMENTS[element].dtype), f"vector<8x{element}>"
            extents = np.int32([(count, by) for count in range(-1, 10) for by in (1, 2, -1, 0)])
            expected = np.full((len(extents), 48), x[39])
            for row, (count, by) in zip(expected, extents):
                places = 8 + np.arange(min(count, 8)) * (by if name == "unknown" else 1)
                row[places], row[40:] = x[: len(places)], 0
                row[40 : 40 + len(places)] = x[places]
            body = f"""simd.parallel %i in %c{len(extents)} by %c3 attributes {{threads = 2 : i64}} {{
                %pair = arith.muli %i, %c2 : i32
                %row = arith.muli %i, %c48 : i32
                %count = simd.load %extents[%pair] : i32
                %stride = simd.load %extents[%pair + 1] : i32
                %fill = simd.load_splat %x[%c0 + 39] : vector<48x{element}>
                simd.store %out[%row], %fill
                %first = simd.load %x[%c0] : {vector}
                simd.scatter %out[%row + 8], %first, %count, {stride}
                simd.prefetch %x[%row + 1000000]
                %part = simd.gather %x[%c8], %count, {stride} : {vector}
                simd.store %out[%row + 40], %part
            }}"""
            inputs = {"x": x, "extents": extents}
            yield f"partial-{element}-{name}", (loops(body, expected, **inputs), inputs, expected)


STRUCTURE = """
func.func @main(%x: memref<?xf32> {sw.type = tensor<?xf32>, sw.strides = array<i64: -1>})
    -> memref<?xf32> attributes {sw.loops} {
  %size = simd.dim %x {axis = 0 : i64} : i64
  %stride = simd.stride %x {axis = 0 : i64} : i64
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %c2 = arith.constant 2 : i64
  %fits = arith.cmpi eq, %size, %c2 : i64
  simd.check %fits, %size {message = "x has {} elements"}
  %length = arith.index_cast %size : i64 to index
  %out = memref.alloc(%length) : memref<?xf32>
  %table = simd.data {hex = "0000803f00000040"} : memref<2xf32>
  simd.parallel %task in %c1 by %c1 {
    %scratch = memref.alloca() : memref<2xf32>
    %start = simd.splat %stride : vector<2xf32>
    %sum = scf.for %i = %c0 to %c2 step %c1 iter_args(%total = %start) -> (vector<2xf32>) : i64 {
      %is_first = arith.cmpi eq, %i, %c0 : i64
      %term = scf.if %is_first -> (vector<2xf32>) {
        %constant = simd.load %table[%c0] : vector<2xf32>
        scf.yield %constant : vector<2xf32>
      } else {
        %given = simd.gather %x[%c0], %size, %stride : vector<2xf32>
        scf.yield %given : vector<2xf32>
      }
      %next = simd.add %total, %term : vector<2xf32>
      scf.yield %next : vector<2xf32>
    }
    simd.store %scratch[%c0], %sum
    %copy = simd.load %scratch[%c0] : vector<2xf32>
    simd.store %out[%c0], %copy
  }
  func.return %out : memref<?xf32>
}
"""


def conversion_cases():
    """From every narrow value; and to each of them, from itself, its ties and the floats beside those."""
    for source, result in sorted(simd.CONVERSIONS, key=str):
        if not (source.is_float and result.is_float) or 64 in (source.bits, result.bits):
            continue  # test_pointwise_vectors.py and test_precision.py have them
        if source.size < 4:
            x = np.arange(2**source.bits).astype(f"u{source.size}").view(source.dtype)
        else:
            points = np.sort(np.arange(2**15, dtype=np.uint16).view(result.dtype).astype(np.float64))
            past_largest = 2 * (finite := points[np.isfinite(points)])[-1] - finite[-2]
            ties = (finite + np.append(finite[1:], past_largest)) / 2
            bits = np.concatenate([points, ties]).astype(np.float32).view(np.uint32)
            bits = np.concatenate([bits - 1, bits, bits + 1, values(4096, "ui32")])
            x = np.concatenate([bits, bits ^ 2**31]).view(np.float32)
        x = np.resize(x, (-(-x.size // 16), 16))
        yield f"{source}-to-{result}", row_by_row("%r = simd.convert %a : R", x.astype(result.dtype), x)


with np.errstate(all="ignore"):
    GROUPS = [float_cases, integer_cases, index_cases, access_cases, conversion_cases]
    CASES = {name: case for group in GROUPS for name, case in group()}
CASES["routine"] = (
    loops(
        """%copy = simd.routine(%from: memref<1xf32>, %to: memref<1xf32>) {
          %v = simd.load %from[%c0] : vector<2xf32>
          simd.store %to[%c0], %v
        }
        %between = memref.alloc() : memref<2xf32>
        simd.call %copy, %x, %between
        simd.call %copy, %between, %out""",
        np.float32([3, 4]),
        x=np.float32([3, 4]),
    ),
    {"x": np.float32([3, 4])},
    np.float32([3, 4]),
)
CASES["structure"] = STRUCTURE, {"x": np.float32([10, 0, 0, 20])[::-3]}, np.float32([18, 9])


@pytest.mark.parametrize("name", CASES)
def test_op(name):
    text, inputs, expected = CASES[name]
    for way in WAYS:
        assert_same(run(way, text, inputs), expected)


def test_the_cases_cover_the_op_set():
    used = {word for text, _, _ in CASES.values() for word in re.findall(r"\b[a-z]+\.[a-z_]+", text)}
    assert {op.name for op in LOOP_OPS} - used == set()


@every_way
def test_a_failed_check_reports_its_values_and_line(way):
    with pytest.raises(sw.ShapewiseError, match=r":10:3: error: x has 3 elements"):
        run(way, STRUCTURE, {"x": values(3)})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%v = simd.load %x[%c1] : vector<8xf32>", r"simd.load: out of bounds: reads elements 1\.\.8 of 'x'"),
        (
            "%v = simd.load_splat %x[%c0 + 8] : vector<8xf32>",
            "simd.load_splat: out of bounds: reads element 8",
        ),
        ("%v = simd.gather %x[%c0], %c3, %c4 : vector<8xf32>", "simd.gather: out of bounds: reads element 8"),
        (
            "%i = arith.subi %c0, %c1 : i32\nsimd.store %out[%i], %w",
            r"simd.store: out of bounds: writes elements -1",
        ),
        ("simd.scatter %out[%c7], %w, %c2, %c1", "simd.scatter: out of bounds: writes element 8 of out"),
        ("simd.store %x[%c0], %w", "simd.store: writes to 'x', which is read-only"),
        (
            "%i = arith.addi %c2147483647, %c1 : i32",
            "arith.addi: index overflow: 2147483648 does not fit in i32",
        ),
        ("%i = arith.divsi %c1, %c0 : i32", "arith.divsi: division by zero"),
    ],
)
def test_the_numpy_runtime_traps(body, message):
    x = values(8)
    text = loops(f"%w = simd.iota : vector<8xf32>\n{body}", x, x=x)
    with pytest.raises(sw.ShapewiseError, match=f":{text.count(chr(10)) - 1}:\\d+: error: {message}"):
        run("numpy", text, {"x": x})


@pytest.mark.parametrize("way", ["numpy", runnable_targets()[0]])
@pytest.mark.parametrize(
    ("element", "depth", "group", "holds"),
    [
        ("f16", 37, None, "weights"),
        ("f8E4M3FN", 70, 32, "weights"),
        ("i8", 601, 301, "weights"),
        ("ui4", 50, 13, "weights"),
        ("i4", 128, 64, "weights"),
        ("bf16", 601, 301, "factors"),
    ],
)
def test_the_pack_kernel_makes_what_numpy_packs(way, element, depth, group, holds):
    width, columns, element = find_target().panel_width, 35, ELEMENTS[element]
    layout = replace(weight_panels(width, element, columns, depth, group, shared_columns=2), holds=holds)
    source = values((2, 18, 2) if holds == "factors" else (2, columns, depth), element.name)
    expected = pack_array(layout, element, source)
    stored = layout.stored_element(element)

    def build(b, x):
        pack(b, x, layout, out := temporary(b, expected.shape, stored), 2)
        return [out]

    actual = run_built(way, build, source)

    def real_columns(panels):
        return panels.swapaxes(2, 3).reshape(2, layout.count * width, -1)[:, :columns]

    assert_same(real_columns(actual), real_columns(expected))
