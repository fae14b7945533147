"""`--check` fails wrong answers and passes right ones. Rivals are NumPy in f32, rounded to each type."""

import numpy as np
import pytest
from front_door import one_op
from ml_dtypes import bfloat16
from support import plan, values

import shapewise as sw
from shapewise.dialects.elements import ELEMENTS
from shapewise.lab.checking import Reference, check_against
from shapewise.lab.samples import make_inputs
from shapewise.mlir import read_module

INT8 = 'group_size = 64, activations = "int8", ' + plan("direct", tile_rows=4, block_rows=4, block_columns=64)


def judge(text, inputs=None):
    module = read_module(text)
    inputs = make_inputs(module, inputs)
    reference = Reference(module, inputs)
    return inputs, lambda result: reference.check({"result0": result})[0].passed


def scaled(result, factor):
    return (result.astype(np.float32) * factor).astype(result.dtype)


def chain(element, *steps, result=None):
    """%h = a times b, of 64 x 48 sums of 512, and then `steps` such as "%e = exp %h"."""
    types = {"%a": f"tensor<64x512x{element}>", "%b": f"tensor<512x48x{element}>"}
    types["%h"], lines = f"tensor<64x48x{element}>", []
    for step in ("%h = matmul %a %b", *steps):
        name, _, kind, *operands = step.split()
        holds = "i1" if kind == "gt" else result if kind == "cast" else element
        types[name] = f"tensor<64x{1 if kind == 'sum' else 48}x{holds}>"
        op, kind = (
            ("matmul", "") if kind == "matmul" else ("reduce" if kind == "sum" else "elementwise", kind)
        )
        attributes = f'{{kind = "{kind}"}}' if kind else ""
        signature = f"({', '.join(types[operand] for operand in operands)}) -> {types[name]}"
        lines.append(f"{name} = sw.{op} {', '.join(operands)} {attributes} : {signature}")
    body = "\n".join([*lines, f"func.return {name} : {types[name]}"])
    return f"func.func @main(%a: {types['%a']}, %b: {types['%b']}) -> {types[name]} {{\n{body}\n}}"


def product(inputs, dtype):
    """Summed in order, and so with more error than a kernel has. It is left in f32, as if fused."""
    a, b = (inputs[name].astype(np.float32) for name in "ab")
    return np.cumsum(a[:, :, None] * b, 1)[:, -1], lambda x: x.astype(dtype)


@pytest.mark.parametrize(
    "text",
    [
        *(one_op("matmul", f"4x32x{t}", a=f"4x4096x{t}", b=f"4096x32x{t}") for t in ("f32", "f16", "bf16")),
        one_op("matmul", "1x1xbf16", a="1x65536xbf16", b="65536x1xbf16"),
        one_op("qmatmul", "4x32xf32", INT8, x="4x4096xf32", w="32x4096xi8", scales="32x64xf32"),
        one_op("qmatmul", "4x32xbf16", INT8, x="4x4096xbf16", w="32x4096xi4", scales="32x64xf32"),
        one_op("attention", "1x1x2x8xbf16", q="1x1x2x8xbf16", k="1x1x4096x8xbf16", v="1x1x4096x8xbf16"),
    ],
    ids=["f32", "f16", "bf16", "one sum", "int8", "int8 and bf16", "attention"],
)
def test_a_long_sum_that_is_off_fails(text):
    inputs, passes = judge(text)
    result = sw.compile(text)(**inputs)
    assert passes(result)
    assert not any(passes(scaled(result, factor)) for factor in (0, 0.8, 0.9, 1.1, 1.2))


@pytest.mark.parametrize("kind", ["nearly equal", "outliers", "sparse", "one sign"])
def test_int8_activations_that_err_alike_pass(kind):
    x = values((4, 4096))
    x = {
        "nearly equal": 100 + x / 100,
        "outliers": np.where(np.arange(4096) % 64, np.abs(x), 1000),
        "sparse": np.maximum(x - 1, 0),
        "one sign": np.where(np.arange(4096) % 64, 0.3, 1 + 0 * x),
    }[kind].astype(np.float32)
    text = one_op("qmatmul", "4x32xf32", INT8, x="4x4096xf32", w="32x4096xi8", scales="32x64xf32")
    inputs, passes = judge(text, {"x": x, "w": np.abs(values((32, 4096), "i8") // 2)})
    assert passes(sw.compile(text)(**inputs))


@pytest.mark.parametrize("element", ["f32", "bf16"])
def test_an_exponential_may_magnify_an_error_but_hides_none(element):
    text = chain(element, "%s = add %h %h", "%e = exp %s")
    inputs, passes = judge(text)
    h, rounded = product(inputs, ELEMENTS[element].dtype)
    result = rounded(np.exp(rounded(h + h).astype(np.float32)))
    assert passes(result) and not passes(scaled(result, 1.2))


@pytest.mark.parametrize("element", ["f32", "bf16"])
def test_cancellation_and_a_norm(element):
    steps = "%e = exp %h", "%t = sum %e", "%far = add %h %t", "%near = sub %far %t", "%out = div %near %t"
    inputs, passes = judge(chain(element, *steps))
    h, rounded = product(inputs, ELEMENTS[element].dtype)
    total = np.exp(h).sum(1, keepdims=True)
    result = rounded((h + total - total) / total)
    assert passes(result) and not passes(scaled(result, 1.001 if element == "f32" else -1))


@pytest.mark.parametrize("element", ["f32", "bf16"])
def test_a_comparison_may_fall_either_way_only_near_a_tie(element):
    inputs, passes = judge(chain(element, "%s = mul %h %h", "%more = gt %s %h"))
    h, _ = product(inputs, ELEMENTS[element].dtype)
    result = h * h > h
    assert passes(result)
    result.flat[np.argmin(np.abs(h - 0.5))] = True
    assert not passes(result)


def test_integers_are_exact_unless_a_float_was_near_the_step():
    inputs = {"a": values((64, 512)) * 100}
    inputs, passes = judge(chain("f32", "%r = round %h", "%i = cast %r", result="i32"), inputs)
    h, _ = product(inputs, np.float32)
    assert passes(np.rint(h).astype(np.int32)) and passes(np.rint(h + 1e-4).astype(np.int32))
    for off in (-1, 1):
        result = np.rint(h).astype(np.int32)
        result.flat[np.argmin(np.abs(h - result))] += off
        assert not passes(result)
    large = np.array([2**60, 1])
    _, passes = judge(
        one_op("elementwise", "2xi64", 'kind = "add"', a="2xi64", b="2xi64"), {"a": large, "b": large}
    )
    assert passes(2 * large) and not passes(2 * large + [1, 0])


def test_large_scores_pass():
    heads = "1x2x64x64xf32"
    text = one_op("attention", heads, q=heads, k=heads, v=heads)
    inputs, passes = judge(text, {"k": values((1, 2, 64, 64)) + 1000})
    result = sw.compile(text)(**inputs)
    assert passes(result) and not passes(scaled(result, 1.1))


def test_loops_are_held_to_their_type():
    for dtype, close, far in ((np.float32, 1.00001, 1.001), (bfloat16, 1.005, 1.05), (np.int32, 1, 1.01)):
        expected = np.arange(200).astype(dtype)
        verdicts = [
            check_against({"x": expected}, {"x": scaled(expected, by)})[0].passed for by in (close, far)
        ]
        assert verdicts == [True, False]
