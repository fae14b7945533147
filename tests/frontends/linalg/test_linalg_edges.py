"""Every op that the front end claims gives MLIR's own result, on the edge values of each type.

`edge_values.npz` holds what mlir-runner 22 gave. Running this file as a script records it again.
"""

# ruff: noqa: E501 (MLIR's lines are long)

import itertools
import math
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import shapewise as sw
from shapewise.dialects.elements import ELEMENTS
from shapewise.linalg.scalars import PREDICATES, SCALAR_OPS
from shapewise.linalg.structured import _POINTWISE, _REDUCTIONS

RECORDED = Path(__file__).with_name("edge_values.npz")
INTEGERS, FLOATS = ("i1", "i8", "i32", "i64"), ("f16", "bf16", "f32")
EXACT = 0.0
CLOSE = {"f16": 2e-3, "bf16": 8e-3, "f32": 6e-5}  # MLIR's own log1p is this far off


class Case(NamedTuple):
    name: str
    """Starts with the name of its op."""
    body: str
    """From %x0, %x1 and so on, and from a start %z of the type !y, it gives %y."""
    inputs: list
    result: str
    shape: tuple
    tolerance: float = EXACT
    start: str = ""


def bits(element):
    return ELEMENTS[element].bits


@cache
def edges(element):
    dtype, rng = ELEMENTS[element].dtype, np.random.default_rng(0)
    if element == "i1":
        return np.array([False, True])
    if element in INTEGERS:
        low, high = ELEMENTS[element].limits
        return np.array(
            [low, low + 1, -7, -1, 0, 1, 2, 5, bits(element) - 1, high, rng.integers(low, high)], dtype
        )
    greatest = {"f16": 65504, "bf16": 3.38e38, "f32": 3.4e38}[element]
    numbers = [-math.inf, -greatest, -300, -2.5, -1, -0.0, 0, 1e-3, 0.4999999, 0.5, 1, 2, 15, 300, 8192]
    return np.array([*numbers, greatest, math.inf, math.nan, rng.normal()], np.float32).astype(dtype)


def grid(*elements, is_defined=lambda *values: True):
    """All combinations of edge values, but for those whose result MLIR leaves undefined."""
    rows = [row for row in itertools.product(*map(edges, elements)) if is_defined(*row)]
    return [np.array(column, ELEMENTS[element].dtype) for element, column in zip(elements, zip(*rows))]


def element_of(array):
    return next(name for name in (*INTEGERS, *FLOATS) if ELEMENTS[name].dtype == array.dtype)


def type_of(array):
    return f"tensor<{''.join(f'{size}x' for size in array.shape)}{element_of(array)}>"


def operands(inputs):
    names = ", ".join(f"%x{i}" for i in range(len(inputs)))
    return f"ins({names} : {', '.join(map(type_of, inputs))}) outs(%z : !y)"


def generic(op, suffix, inputs, result, tolerance=EXACT):
    arguments = "".join(f"%a{i}: {element_of(x)}, " for i, x in enumerate(inputs))
    maps = ", ".join(["affine_map<(i) -> (i)>"] * (len(inputs) + 1))
    body = f"""%y = linalg.generic {{indexing_maps = [{maps}], iterator_types = ["parallel"]}} {operands(inputs)} {{
      ^bb0({arguments}%out: {result}):
        %r = {op} {", ".join(f"%a{i}" for i in range(len(inputs)))} : {suffix}
        linalg.yield %r : {result}
      }} -> !y"""
    return Case(f"{op} {suffix}", body, inputs, result, inputs[0].shape, tolerance)


def named(op, inputs, result, shape=None, tolerance=EXACT):
    name = f"{op} {element_of(inputs[0])} to {result}"
    return Case(
        name, f"%y = {op} {operands(inputs)} -> !y", inputs, result, shape or inputs[0].shape, tolerance
    )


def is_defined_for(name, element):
    least = -1 if element == "i1" else ELEMENTS[element].limits[0]

    def signed(x):
        return -int(x) if element == "i1" else int(x)

    if name.startswith("sh"):
        return lambda a, b: 0 <= signed(b) < bits(element)
    if "div" in name or "rem" in name:
        return lambda a, b: (
            b != 0 and (name.endswith(("ui", "unsigned")) or (signed(a), signed(b)) != (least, -1))
        )
    return lambda a, b: True


def fits(element, is_signed):
    low, high = (
        (-(2 ** (bits(element) - 1)), 2 ** (bits(element) - 1)) if is_signed else (0, 2 ** bits(element))
    )
    return lambda x: math.isfinite(x) and low <= math.trunc(float(x)) < high


def integer_cases(t):
    names = "addi subi muli divsi divui remsi remui floordivsi ceildivsi ceildivui maxsi minsi maxui minui"
    for name in f"{names} andi ori xori shli shrsi shrui".split():
        yield generic(f"arith.{name}", t, grid(t, t, is_defined=is_defined_for(name, t)), t)
    for predicate in ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]:
        yield generic(f"arith.cmpi {predicate},", t, grid(t, t), "i1")
    yield generic("math.absi", t, grid(t), t)
    yield generic("arith.select", t, grid("i1", t, t), t)
    for other in INTEGERS:
        for name in ["extsi", "extui"] if bits(other) > bits(t) else ["trunci"] * (other != t):
            yield generic(f"arith.{name}", f"{t} to {other}", grid(t), other)
    for other, cast in itertools.product((*INTEGERS[1:3], "f32"), ["signed", "unsigned"]):
        yield named(f"linalg.copy {{cast = #linalg.type_fn<cast_{cast}>}}", grid(t), other)
    for other, (name, is_signed) in itertools.product(FLOATS, [("si", True), ("ui", False)]):
        yield generic(f"arith.{name}tofp", f"{t} to {other}", grid(t), other)
        yield generic(f"arith.fpto{name}", f"{other} to {t}", grid(other, is_defined=fits(t, is_signed)), t)
    for name in ["add", "mul", "max", "min"] + ["sub", "div", "div_unsigned"] * (t != "i1"):
        yield named(f"linalg.{name}", grid(t, t, is_defined=is_defined_for(name, t)), t)
    for kind in ["max_signed", "min_signed", "max_unsigned", "min_unsigned"] * (t == "i8"):
        yield named(f"linalg.elementwise kind=#linalg.elementwise_kind<{kind}>", grid(t, t), t)
    a, b = (x[: x.size // 2 * 2].reshape(2, -1) for x in grid(t, t))
    for cast in ["signed", "unsigned"]:
        yield named(f"linalg.matmul {{cast = #linalg.type_fn<cast_{cast}>}}", [a, b.T.copy()], "i32", (2, 2))
    yield named("linalg.matmul", [a, b.T.copy()], t, (2, 2))
    names = ["addi", "maxsi", "minsi", "maxui", "minui"] + ["andi", "ori"] * (t == "i1")
    yield from (reduction(f"arith.{name}", t, "1") for name in names)


def reduction(op, t, start, tolerance=EXACT):
    x = np.stack(grid(t, t), 1)
    body = f"%y = linalg.reduce {{ {op} }} {operands([x])} dimensions = [1]"
    return Case(f"{op} {t} reduced from {start}", body, [x], t, x.shape[:1], tolerance, start)


def float_cases(t):
    for name in ["addf", "subf", "mulf", "divf", "maximumf", "minimumf", "maxnumf", "minnumf"]:
        yield generic(f"arith.{name}", t, grid(t, t), t)
    for order, kind in itertools.product("ou", ["eq", "gt", "ge", "lt", "le", "ne"]):
        yield generic(f"arith.cmpf {order}{kind},", t, grid(t, t), "i1")
    yield from (
        generic(f"arith.cmpf {kind},", t, grid(t, t), "i1") for kind in ["true", "false", "ord", "uno"]
    )
    yield generic("arith.negf", t, grid(t), t)
    for name in ["absf", "floor", "ceil", "round", "roundeven", "trunc", "sqrt"]:
        yield generic(f"math.{name}", t, grid(t), t)
    for name in ["exp", "exp2", "expm1", "log", "log2", "log1p", "rsqrt", "tanh", "erf", "sin", "cos"]:
        yield generic(f"math.{name}", t, grid(t), t, CLOSE[t])
    yield generic("math.powf", t, grid(t, t), t, CLOSE[t])
    yield generic("math.fpowi", f"{t}, i32", grid(t, "i32"), t, CLOSE[t])
    a, b, c = (x[::7] for x in grid(t, t, t))
    with np.errstate(all="ignore"):
        yield generic(
            "math.fma", t, [np.tile(a, 2), np.tile(b, 2), np.concatenate([c, -(a * b)])], t, CLOSE[t] / 10
        )
    if t != "f32":
        yield generic("arith.extf", f"{t} to f32", grid(t), "f32")
        yield generic("arith.truncf", f"f32 to {t}", grid("f32"), t)
    for name in ["add", "sub", "mul", "div", "max", "min", "powf"]:
        yield named(f"linalg.{name}", grid(t, t), t, tolerance=CLOSE[t] * (name == "powf"))
    for name in [
        "negf",
        "abs",
        "floor",
        "ceil",
        "round",
        "square",
        "reciprocal",
        "sqrt",
        "rsqrt",
        "exp",
        "log",
        "tanh",
        "erf",
    ]:
        yield named(f"linalg.{name}", grid(t), t, tolerance=CLOSE[t])
    yield named("linalg.select", grid("i1", t, t), t)
    nan = {"f16": "0x7E00", "bf16": "0x7FC0", "f32": "0x7FC00000"}[t]
    for name, start in itertools.product(["maximumf", "minimumf", "maxnumf", "minnumf"], ["1.0", nan]):
        yield reduction(f"arith.{name}", t, start)
    yield reduction("arith.addf", t, "0.0")


def exact_powers():
    whole = np.arange(-100, 100, dtype=np.float32)
    for op, inputs in [
        ("math.exp2", [whole]),
        ("math.log2", [2**whole]),
        ("math.powf", [np.float32([2, 10, -3, 7]), np.float32([15, 4, 5, 3])]),
    ]:
        yield generic(op, "f32", inputs, "f32")._replace(name=f"{op} where it is exact")


@cache
def cases(element):
    more = exact_powers() if element == "f32" else []
    return [*(integer_cases if element in INTEGERS else float_cases)(element), *more]


def function_of(case, name="main"):
    result = f"tensor<{''.join(f'{size}x' for size in case.shape)}{case.result}>"
    start = case.start or ("0.0" if case.result in FLOATS else "0")
    start = {"0": "false", "1": "true"}[start] if case.result == "i1" else start
    arguments = ", ".join(f"%x{i}: {type_of(x)}" for i, x in enumerate(case.inputs))
    text = f"""func.func @{name}({arguments}) -> !y {{
      %z = arith.constant dense<{start}> : !y
      {case.body}
      return %y : !y
    }}\n"""
    return text.replace("!y", result), result


def mlirs_results(some):
    """Each result's bits are printed as integers, one to a line."""
    functions, main = [], []
    for n, case in enumerate(some):
        text, result = function_of(case, f"case{n}")
        functions.append(text)
        for i, x in enumerate(case.inputs):
            data = str(x.tolist()).lower() if x.dtype == bool else f'"0x{x.tobytes().hex()}"'
            main.append(f"%x{n}_{i} = arith.constant dense<{data}> : {type_of(x)}")
        names, types = (
            ", ".join(f"%x{n}_{i}" for i in range(len(case.inputs))),
            ", ".join(map(type_of, case.inputs)),
        )
        loops, raw = ", ".join("ij"[: len(case.shape)]), f"i{bits(case.result)}"
        kinds = ", ".join(['"parallel"'] * len(case.shape))
        main.append(f"""%y{n} = func.call @case{n}({names}) : ({types}) -> {result}
          %m{n} = bufferization.to_buffer %y{n} read_only : {result} to {result.replace("tensor", "memref")}
          linalg.generic {{indexing_maps = [affine_map<({loops}) -> ({loops})>], iterator_types = [{kinds}]}}
            ins(%m{n} : {result.replace("tensor", "memref")}) {{
          ^bb0(%value: {case.result}):
            %raw = arith.bitcast %value : {case.result} to {raw}
            vector.print %raw : {raw}
            linalg.yield
          }}""")
    text = "".join(functions) + "func.func @main() {\n" + "\n".join(main) + "\nreturn\n}\n"
    layouts = "bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map"
    passes = f"one-shot-bufferize{{{layouts}}},convert-linalg-to-loops,arith-expand,convert-scf-to-cf,"
    passes += "func.func(math-extend-to-supported-types),convert-math-to-llvm,convert-math-to-libm,"
    passes += "expand-strided-metadata,convert-vector-to-llvm,convert-to-llvm,reconcile-unrealized-casts"
    runner = Path(shutil.which("mlir-runner-22")).resolve()
    library = next((runner.parents[1] / "lib").glob("libmlir_c_runner_utils.*"))
    for command in (
        ["mlir-opt-22", f"--pass-pipeline=builtin.module({passes})"],
        [runner, "--entry-point-result=void", f"--shared-libs={library}"],
    ):
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:2000]
        text = done.stdout.replace("{fastmath = #arith.fastmath<contract>}", "")  # the runner lacks arith
    numbers = iter(map(int, text.split()))
    for case in some:
        raw = np.array([next(numbers) for _ in range(math.prod(case.shape))])
        yield raw.astype(f"i{ELEMENTS[case.result].size}").view(np.uint8)


def recordings():
    return {t: np.concatenate(list(mlirs_results(cases(t)))) for t in (*INTEGERS, *FLOATS)}


def with_recorded_results(element):
    data = np.load(RECORDED)[element]
    sizes = [math.prod(case.shape) * ELEMENTS[case.result].size for case in cases(element)]
    for case, raw in zip(cases(element), np.split(data, np.cumsum(sizes)[:-1])):
        yield case, raw.copy().view(ELEMENTS[case.result].dtype).reshape(case.shape)


def is_same(case, result, wanted):
    if case.result in INTEGERS:
        return result == wanted
    # Native code flushes subnormal numbers, and bounds the error of a sine absolutely.
    floor = 1e-6 if "sin" in case.name or "cos" in case.name else 1e-7 * (case.result == "f16") + 3e-38
    return np.isclose(result.astype(float), wanted.astype(float), case.tolerance, floor, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("element", "backend"),
    [
        *((element, "reference") for element in ("i1", "i8")),
        *(pytest.param(t, "native", marks=pytest.mark.slow) for t in (*INTEGERS, *FLOATS)),
    ],
)
def test_every_op_gives_mlirs_result(element, backend):
    failures = []
    for case, wanted in with_recorded_results(element):
        result = sw.compile(function_of(case)[0], backend)(*case.inputs)
        if (wrong := np.flatnonzero(~is_same(case, result, wanted))).size:
            at = wrong[0]
            given = [x[at % len(x)] for x in case.inputs]
            failures.append(
                f"{case.name} of {given}: {result.flat[at]}, not {wanted.flat[at]} ({wrong.size})"
            )
    assert not failures, "\n".join(failures)


def test_the_table_has_every_op():
    names = " ".join(case.name for element in (*INTEGERS, *FLOATS) for case in cases(element))
    claimed = {*SCALAR_OPS, *PREDICATES} - {"arith.index_cast", "builtin.unrealized_conversion_cast"}
    assert [name for name in claimed if f"{name} " not in names] == []
    assert [kind for kind in _POINTWISE if f"linalg.{kind} " not in names and f"<{kind}>" not in names] == []
    reduced = {case.name.split()[0] for t in ("i1", "f32") for case in cases(t) if "reduced" in case.name}
    assert reduced == set(_REDUCTIONS)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mlir-runner-22"), reason="needs mlir-22-tools")
@pytest.mark.parametrize("element", ["i8", "f32"])
def test_the_recording_is_what_mlir_gives(element):
    for (case, recorded), raw in zip(
        with_recorded_results(element), mlirs_results(cases(element)), strict=True
    ):
        assert is_same(case, raw.view(recorded.dtype).reshape(case.shape), recorded).all(), case.name


if __name__ == "__main__":
    np.savez_compressed(RECORDED, **recordings())
