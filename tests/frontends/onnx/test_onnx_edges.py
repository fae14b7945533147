"""Every op that the backend claims, against ONNX Runtime, on the edge values of every type.

A row is a graph in ONNX's text form, and a function from a vector of edge values to its inputs. It runs for
each type that the op's schema allows. The spec's reference stands in where ONNX Runtime has no kernel.
"""

import math
import warnings

import ml_dtypes
import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")

from onnx import helper, numpy_helper  # noqa: E402
from onnx.reference import ReferenceEvaluator  # noqa: E402
from onnx_models import nbits  # noqa: E402

from shapewise.onnx import Backend  # noqa: E402
from shapewise.onnx.graph import NBITS  # noqa: E402
from shapewise.onnx.rules import RULES  # noqa: E402

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("f4"), np.dtype("f2"), BF16]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
TYPES = [*FLOATS, *INTEGERS, np.dtype(bool)]
MOVED = [np.dtype(name) for name in ("f4", "f2", "i8", "u1", "bool")]
"""For the ops that only move elements: one type of each width, and booleans."""
TOLERANCE = {FLOATS[0]: 1e-5, FLOATS[1]: 2e-3, BF16: 1.6e-2}
COUNT = 16


def edges(dtype):
    """The least and the greatest, 0, -1, inf and NaN, values that narrow types round, and seeded others."""
    if dtype.kind == "b":
        return np.arange(COUNT) % 3 == 0
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        chosen = [info.min, info.max, info.tiny, 0, -0.0, -1, 1, 2.5, -12, 300, math.inf, -math.inf, math.nan]
    else:
        chosen = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, -1, 1, 2, -7, 257, 2049, 123456789]
    others = 9 * np.random.default_rng(0).standard_normal(COUNT - len(chosen))
    others = others if dtype in FLOATS else others.astype(int)
    return np.array([np.array(value).astype(dtype) for value in (*chosen, *others)])


def vector(x):
    return [x]


def pairs(x):
    return [x[:, None], x]


def grid(x):
    """Each row repeats two of the values, so that one NaN does not hide all the others."""
    return [np.stack([x, np.roll(x, 1), x, np.roll(x, 1)], 1)]


def moderate(x):
    """Products of these overflow f16, but no order of summing them overflows f32 or 32 bits."""
    if x.dtype in FLOATS:
        return grid(np.where(np.isfinite(x), np.clip(x, -300, 300).astype(x.dtype), x))
    return grid(np.clip(x, max(np.iinfo(x.dtype).min, -123456789), min(np.iinfo(x.dtype).max, 123456789)))


def divisible(x):
    """C leaves the quotient by 0, and that of the least integer by -1, undefined."""
    return pairs(x) if x.dtype in FLOATS else [np.where(x == x[0], x + 1, x)[:, None], x[x != 0]]


def powers(x):
    """An integer power that overflows is undefined too."""
    if x.dtype in FLOATS:
        return pairs(x)
    return [np.array([-3, -1, 0, 1, 2, 3], x.dtype)[:, None], np.array([0, 1, 2, 7, 19], x.dtype)]


def and_then(first, *others):
    return lambda x: [*first(x), *(other(x) if callable(other) else np.array(other) for other in others)]


def integers(values):
    return lambda x: np.array(values, np.int64)


def like(values):
    return lambda x: np.array(values).astype(x.dtype)


def cast_rows():
    def castable(x):
        """A float that an integer type cannot hold has no defined value there."""
        return np.clip(np.nan_to_num(x.astype("f4")), 0, 100).astype(x.dtype) if x.dtype in FLOATS else x

    codes = {to: helper.np_dtype_to_tensor_dtype(to) for to in TYPES}
    casts = {
        to: f"y{code} = Cast<to = {code}>({'b' if to in INTEGERS else 'a'})" for to, code in codes.items()
    }
    return [(casts.pop(BF16), vector), (" ".join(casts.values()), lambda x: [x, castable(x)])]


def attention(x):
    keys = np.abs(np.sin(np.arange(20))).reshape(1, 1, 5, 4).astype(x.dtype)
    mask = np.where(np.tri(10, 5, -6), -np.inf, 0).astype(x.dtype)
    q = moderate(x)[0][None, None, :10]
    # In a narrow type, the oracles round the scores.
    return [q if x.dtype == "f4" else np.clip(q, -1, 1).astype(x.dtype), keys, keys, mask]


def rotary(x):
    angles = np.arange(20).reshape(20, 1)
    tables = (function(angles).astype(x.dtype) for function in (np.cos, np.sin))
    return [moderate(x)[0][None, None], *tables, np.arange(COUNT)[None]]


def each(ops, text, inputs, types=TYPES):
    return {op: [(text.replace("OP", op), inputs, types)] for op in ops.split()}


def moving(text, inputs):
    return [(text, inputs, MOVED)]


AXIS, GAINS = integers([1]), like([1, -2, 0, 300])
ROWS = {
    **each("Abs Neg Sign Ceil Floor Round Sqrt Reciprocal Exp Log Sin Cos Tanh Erf", "y = OP(a)", vector),
    **each("Relu Sigmoid Not IsNaN Identity Shape Size", "y = OP(a)", vector),
    **each("Add Sub Mul Sum Max Min And Or Xor", "y = OP(a, b)", pairs),
    **each("Equal Less LessOrEqual Greater GreaterOrEqual", "y = OP(a, b)", pairs),
    **each("Div", "y = OP(a, b)", divisible),
    "Mod": [("y = Mod(a, b) y2 = Mod<fmod = 1>(a, b)", divisible, INTEGERS)],
    "Pow": [
        ("y = Pow(a, b)", powers),
        ("y = Pow(a, b)", lambda x: [x[:, None], np.int32([0, -1, 2049, 2**24 + 1, -(2**31)])], FLOATS),
        ("y = Pow(a, b)", lambda x: [np.abs(powers(x)[0]), np.float32([0.5, 1.5, 19])], INTEGERS),
        ("y = Pow(a, b)", lambda x: [np.array([[-1], [1], [5]], x.dtype), np.int64([-1, -2])], INTEGERS),
        ("y = Pow(a, b)", lambda x: [np.array([[-1], [0], [1]], x.dtype), np.int64([64, 2049])], INTEGERS),
        ("two = Constant<value_float = 2.0>() y = Pow(a, two)", vector, FLOATS),
    ],
    "Gelu": [('y = Gelu(a) y2 = Gelu<approximate = "tanh">(a)', vector)],
    "Clip": [
        ("y = Clip(a, b, c) y2 = Clip(a, c, b)", and_then(vector, like(1), like(3))),
        ("y = Clip(a)", vector, MOVED),
    ],
    "Where": [("y = Where(a, b, c)", lambda x: [edges(np.dtype(bool)), x, x[:, None]], MOVED)],
    "Cast": cast_rows(),
    "CastLike": [("y = CastLike(a, b)", lambda x: [edges(np.dtype("i8")), x], MOVED)],
    "Constant": [
        ("y = Constant<value_floats = [3e38, -1.0]>() y2 = Constant<value_int = -7>()", vector, MOVED[:1])
    ],
    # Along axes
    **each(
        "ReduceSum ReduceMean", "y = OP(a, b) y2 = OP<noop_with_empty_axes = 1>(a)", and_then(moderate, AXIS)
    ),
    **{
        op: [
            (f"y = {op}(a, b)", and_then(grid, AXIS)),
            (f"y = {op}(a, b)", and_then(lambda x: [x[:0, None].T], AXIS), TYPES[:-1]),
        ]
        for op in ("ReduceMax", "ReduceMin")
    },
    "ReduceL2": [
        ("y = ReduceL2(a, b)", and_then(moderate, AXIS), [*FLOATS, np.dtype("i8")]),
        ("y = ReduceL2(a, b)", and_then(lambda x: [x[2:9, None] % 3000], AXIS), INTEGERS),
    ],
    **each("ArgMax ArgMin", "y = OP<axis = 1>(a) y2 = OP<axis = -1, select_last_index = 1>(a)", grid),
    "TopK": [
        (
            "y, y2 = TopK(a, b) y3, y4 = TopK<largest = 0>(a, b)",
            and_then(lambda x: grid(x[x == x]), integers([3])),
        )
    ],
    "CumSum": [
        ("y = CumSum(a, b) y2 = CumSum<exclusive = 1, reverse = 1>(a, b)", and_then(moderate, integers(1)))
    ],
    "Softmax": [("y = Softmax(a) y2 = Softmax(b)", and_then(grid, lambda x: x[:, None]))],
    **each("LayerNormalization RMSNormalization", "y = OP(a, b)", and_then(moderate, GAINS)),
    "BatchNormalization": [
        ("y = BatchNormalization(a, b, c, c, d)", and_then(moderate, GAINS, like([1] * 4), like([2] * 4)))
    ],
    "InstanceNormalization": [
        (
            "y = InstanceNormalization(a, b, c)",
            and_then(lambda x: [moderate(x)[0].reshape(4, 4, 4)], GAINS, like([0.5] * 4)),
            FLOATS[:2],
        )
    ],
    "GroupNormalization": [
        (
            "y = GroupNormalization<num_groups = 1>(a, b, c)",
            and_then(moderate, GAINS, like([0.5] * 4)),
            FLOATS[:1],
        )
    ],
    # Products
    "Conv": [
        (
            "y = Conv<pads = [1, 2], strides = [2]>(a, b) y2 = Conv<group = 2, dilations = [2]>(a, c, d)",
            and_then(
                lambda x: [moderate(x)[0].T[None]], like([[[1, -2]] * 4]), like([[[3], [1]]] * 4), GAINS
            ),
        )
    ],
    "MatMul": [("y = MatMul(a, b)", and_then(moderate, lambda x: moderate(x)[0].T))],
    "Gemm": [
        ("y = Gemm<alpha = 0.001, beta = 2.0, transB = 1>(a, a, b)", and_then(moderate, np.copy), FLOATS),
        ("y = Gemm<transA = 1>(a, a)", lambda x: grid(x[2:9])),
    ],
    "Einsum": [('y = Einsum<equation = "ik,jk->ji">(a, a)', moderate)],
    "MatMulInteger": [("y = MatMulInteger(a, b, c, c)", and_then(grid, lambda x: grid(x)[0].T, np.max))],
    "DequantizeLinear": [
        ("y = DequantizeLinear(a, b)", and_then(vector, np.float32(0.1)), INTEGERS),
        (
            "y = DequantizeLinear(a, b, c)",
            and_then(vector, np.float16(0.1), np.max),
            INTEGERS[:2] + INTEGERS[4:6],
        ),
    ],
    "QuantizeLinear": [
        ("y = QuantizeLinear(a, b, c)", and_then(lambda x: [x[x == x]], like(0.1), zero), FLOATS[:2])
        for zero in (np.uint8(3), np.int8(-3), np.int16(0))
    ],
    "DynamicQuantizeLinear": [
        ("y, y2, y3 = DynamicQuantizeLinear(a)", lambda x, part=part: [x[part]])
        for part in (slice(2, 10), slice(3, 5), slice(8, 9), slice(1, 2))
    ],
    "Attention": [("y = Attention(a, b, c, d) y2 = Attention<is_causal = 1>(a, b, c)", attention)],
    "RotaryEmbedding": [
        (f"y = RotaryEmbedding<rotary_embedding_dim = 2, interleaved = {n}>(a, b, c, d)", rotary)
        for n in (0, 1)
    ],
    # Layout
    "Reshape": moving("y = Reshape(a, b)", and_then(grid, [0, -1, 2])),
    "Flatten": moving("y = Flatten<axis = 0>(a)", grid),
    "Squeeze": moving("y = Squeeze(a)", lambda x: [x[None, :, None]]),
    "Unsqueeze": moving("y = Unsqueeze(a, b)", and_then(vector, [-1, 0])),
    "Transpose": moving("y = Transpose(a)", grid),
    "Slice": moving(
        "y = Slice(a, b, c) y2 = Slice(a, c, b, d, e) y3 = Slice(a, b, b, d, e)",
        and_then(grid, [-(2**63), -9], [2**63 - 1, 3], [0, 1], [-3, -1]),
    ),
    "Split": moving("y, y2, y3 = Split<num_outputs = 3>(a)", vector),
    "Concat": moving("y = Concat<axis = -1>(a, b, a)", and_then(vector, lambda x: x[:0])),
    "Pad": moving(
        'y = Pad(a, b, c) y2 = Pad<mode = "reflect">(a, b) y3 = Pad<mode = "edge">(a, b)',
        and_then(grid, [2, 0, -1, 1], lambda x: x[1]),
    ),
    "Expand": moving("y = Expand(a, b)", and_then(vector, [2, 1, 1])),
    "Tile": moving("y = Tile(a, b) y2 = Tile(a, c)", and_then(grid, [2, 3], [1, 0])),
    "ConstantOfShape": [
        ("y = ConstantOfShape<value = int8[1] {-128}>(a)", lambda x: [np.int64([2, 3])], MOVED[:1])
    ],
    "Range": [("y = Range(a, b, c) y2 = Range(b, a, c)", lambda x: [like(n)(x) for n in (9, -12, -2.5)])],
    "Gather": moving("y = Gather(a, b)", and_then(grid, [[0, -1], [-COUNT, 12]])),
    "GatherElements": moving("y = GatherElements(a, b)", and_then(grid, [[0, -1], [-COUNT, 12]])),
    "GatherND": moving("y = GatherND(a, b)", and_then(grid, [[0, -1], [-COUNT, 2], [12, 0]])),
    "Trilu": moving("y = Trilu(a, b) y2 = Trilu<upper = 0>(a)", and_then(grid, -9)),
}
QUICK = {"Sigmoid", "Gemm", "ReduceMean", "Softmax"}
SPEC_DECIDES = {"Sign", "ArgMax", "ArgMin", "ReduceMax", "ReduceMin"}
"""Ops that ONNX Runtime and the spec's reference disagree on at NaN. Either result passes."""


def model_of(text, arrays, as_constants=False):
    nodes = onnx.parser.parse_graph(f"g () => () {{ {text} }}").node
    named = dict(zip("abcde", map(np.asarray, arrays)))
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in named.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(n) for node in nodes for n in node.output if n[0] == "y"]
    graph = helper.make_graph(nodes, "g", [] if as_constants else inputs, outputs)
    if as_constants:
        graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in named.items())
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), {} if as_constants else named


def is_valid(proto):
    try:
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True


def by_runtime(proto, feed):
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    errors = runtime.capi.onnxruntime_pybind11_state
    if any(x.dtype == BF16 for x in feed.values()) or '"to"\n      i: 16\n' in str(proto):
        return None  # NumPy cannot pass it bf16
    try:
        return runtime.InferenceSession(proto.SerializeToString(), options).run(None, feed)
    except errors.NotImplemented:
        return None


def by_reference(proto, feed):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [np.asarray(y) for y in ReferenceEvaluator(proto).run(None, feed)]


def is_close(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype not in FLOATS:
        return actual == expected
    least = 1e-6 if expected.dtype.itemsize == 4 else 1e-7
    return np.isclose(actual.astype("f8"), expected.astype("f8"), TOLERANCE[expected.dtype], least, True)


def differences(proto, feed, results, spec_decides=False):
    expected = by_runtime(proto, feed) or by_reference(proto, feed)
    others = by_reference(proto, feed) if spec_decides else expected
    for output, actual, wanted, other in zip(proto.graph.output, results, expected, others, strict=True):
        if (wrong := ~(is_close(actual, wanted) | is_close(actual, other))).any():
            shown = (x[:4].tolist() for x in (np.argwhere(wrong), actual[wrong], wanted[wrong]))
            yield "{} at {}: {}, not {}".format(output.name, *shown)


def test_every_rule_has_a_row():
    assert RULES.keys() - ROWS.keys() == {NBITS}  # tested below


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=() if op in QUICK else pytest.mark.slow) for op in ROWS]
)
def test_an_op_gives_onnx_runtimes_values(op):
    failures, tried = [], 0
    for text, inputs, *types in ROWS[op]:
        for dtype in types[0] if types else TYPES:
            with np.errstate(all="ignore"):
                try:
                    arrays = inputs(edges(dtype))
                except (ValueError, OverflowError):  # the row has no inputs of this type
                    continue
            proto, feed = model_of(text, arrays)
            if not is_valid(proto):
                continue
            tried += 1
            folded = Backend.run_model(model_of(text, arrays, as_constants=True)[0], [], backend="reference")
            for route, results in (("native", Backend.run_model(proto, feed)), ("folded", folded)):
                found = differences(proto, feed, results, op in SPEC_DECIDES)
                failures += [f"{dtype}, {route}: {difference}" for difference in found]
    assert tried and not failures, "\n".join(failures)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_matmul_nbits_gives_onnx_runtimes_values(dtype):
    _, weights = nbits(5, 16, 16, 4, dtype=dtype)
    x = np.tile(moderate(edges(dtype))[0][:10], 4)
    text = "y = com.microsoft.MatMulNBits<N = 5, K = 16, block_size = 16, bits = 4>(a, b, c)"
    proto, feed = model_of(text, [x, weights["w"], np.full_like(weights["scales"], 0.25)])
    assert list(differences(proto, feed, Backend.run_model(proto, feed))) == []


HALF = np.dtype("f2")
CHAINS = {
    "a hidden NaN or inf": (
        "s = Where(a, b, c) y = Softmax(s)",
        [[True, True, False], np.float32([[1, 2, np.nan], [1, 2, np.inf]]), np.float32(-np.inf)],
    ),
    "a NaN under a finite filler": (
        "s = Where(a, b, c) y = Softmax(s)",
        [[True, True, False], np.float32([1, 2, np.nan]), np.float32(-3e38)],
    ),
    "a guard after a softmax": (
        "y = Softmax(a) bad = IsNaN(y) y2 = Where(bad, b, y)",
        [np.float32([[-np.inf, -np.inf], [np.nan, 1], [1, 2]]), np.float32(0)],
    ),
    "an f16 RMS norm": (
        "p = Pow(a, b) m = ReduceMean(p) r = Sqrt(m) y = Div(a, r)",
        [np.float16([300, 400]), np.float16(2)],
    ),
    "f16 attention on large values": (
        "t = Transpose(a) d = MatMul(a, t) s = Mul(d, b) p = Softmax(s) y = MatMul(p, a)",
        [np.full((3, 16), 100, HALF), np.float16(0.25)],
    ),
    "an f16 sum that only the output rounds": (
        "s = Add(a, b) y = Sub(s, a) y2 = Cast<to = 1>(s)",
        [np.float16([2048, 60000]), np.float16([1, 60000])],
    ),
    "an f16 sum as an integer": ("s = Add(a, b) y = Cast<to = 6>(s)", [np.float16([2048]), np.float16([1])]),
    "a division in f16": ("y = QuantizeLinear(a, b, c)", [np.float16([1001]), np.float16(0.1), np.int16(0)]),
}


@pytest.mark.parametrize("policy", ["default", pytest.param("unfused", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_gives_onnx_runtimes_values(name, policy):
    proto, feed = model_of(*CHAINS[name])
    assert list(differences(proto, feed, Backend.run_model(proto, feed, policy=policy))) == []
