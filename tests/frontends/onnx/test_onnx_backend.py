"""The ONNX backend against ONNX's reference evaluator and ONNX Runtime.

Translation is checked on the float64 backend, which compiles nothing, and again natively in the slow tests.
"""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx.reference import ReferenceEvaluator  # noqa: E402
from onnx_models import floats, model, nbits, node, rng  # noqa: E402
from own_passes import ADD_TO_MUL  # noqa: E402

import shapewise as sw  # noqa: E402
from shapewise.onnx import Backend  # noqa: E402
from shapewise.onnx import backend as backend_module  # noqa: E402
from shapewise.runtime.calls.program import Program, dispatcher_of  # noqa: E402


@pytest.fixture(params=["reference", pytest.param("native", marks=pytest.mark.slow)])
def backend(request):
    return request.param


@pytest.fixture
def compiled(monkeypatch):
    """The text of each module that the backend compiles."""
    modules, make = [], backend_module.dispatcher_of
    monkeypatch.setattr(
        backend_module,
        "dispatcher_of",
        lambda t, **options: modules.append(str(t.module)) or make(t, **options),
    )
    return modules


def assert_agrees(proto, *feeds, backend="reference", oracle=ReferenceEvaluator, tolerance=1e-5):
    prepared, expected = Backend.prepare(proto, backend=backend), oracle(proto)
    for feed in feeds:
        for actual, wanted in zip(prepared.run(feed), expected.run(None, feed), strict=True):
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * largest)


def onnx_runtime(proto):
    return pytest.importorskip("onnxruntime").InferenceSession(proto.SerializeToString())


def test_a_graph_of_glue_and_products_is_one_native_program(compiled):
    nodes = [
        node("MatMul", "x w", "projected"),
        node("Add", "bias projected", "shifted"),
        node("Reshape", "shifted split", "heads"),
        node("Transpose", "heads", "q", perm=[0, 2, 1, 3]),
        node("Transpose", "heads", "kt", perm=[0, 2, 3, 1]),
        node("MatMul", "q kt", "dots"),
        node("Constant", "", "root", value_float=8.0),
        node("Div", "dots root", "scores"),
        node("Softmax", "scores", "p"),
        node("MatMul", "p q", "y"),
    ]
    constants = {"w": floats(6, 8), "bias": floats(8), "split": [0, 0, 2, -1]}
    proto = model(nodes, {"x": ["batch", "length", 6]}, constants)
    assert_agrees(proto, {"x": floats(2, 5, 6)}, {"x": floats(1, 7, 6)}, backend="native")
    assert len(compiled) == 1
    assert "tensor<?x2x?x4xf32>" in compiled[0]


def test_a_model_gives_its_ir_its_weights_and_the_arrays_of_a_call():
    nodes = [node("MatMul", "in/0 w", "p"), node("Add", "p bias"), node("Shape", "w", "sizes")]
    constants, x = {"w": floats(4, 3), "bias": floats(3)}, floats(2, 4)
    traced, arrays = Backend.prepare(model(nodes, {"in/0": ["rows", 4]}, constants, "y sizes")).traced([x])
    y, sizes = Program(dispatcher_of(traced, "reference"))(**arrays)
    np.testing.assert_allclose(y, x @ constants["w"] + constants["bias"], atol=1e-5)
    assert sizes.tolist() == [4, 3]


GLUE = {
    "sub broadcasts": (node("Sub", "x c"), {"c": floats(3, 1)}),
    "number on the left": (node("Div", "c x"), {"c": np.float32(2)}),
    "infinite number": (node("Add", "x c"), {"c": np.float32(-np.inf)}),
    "same operand twice": (node("Mul", "x x"), {}),
    "reversed axes": (node("Transpose", "x"), {}),
    "reshape with a rest": (node("Reshape", "x c"), {"c": [-1, 4]}),
    "reshape with a copy and a rest": (node("Reshape", "x c"), {"c": [0, -1]}),
    "reshape of everything": (node("Reshape", "x c"), {"c": [-1]}),
    "slice from the end": (node("Slice", "x a b c"), {"a": [-2, 1], "b": [2**62, -1], "c": [1, -1]}),
    "empty slice": (node("Slice", "x a b"), {"a": [9], "b": [1]}),
    "pad": (node("Pad", "x c"), {"c": [0, 1, 2, 1, 0, 3]}),
    "pad along given axes": (node("Pad", "x c - a"), {"c": [1, 2], "a": [-1]}),
    "softmax over the first axis": (node("Softmax", "x", axis=0), {}),
    "constant vector": (node("MatMul", "x c"), {"c": floats(4)}),
    "constant on the left": (node("MatMul", "c x"), {"c": floats(5, 3)}),
}


@pytest.mark.parametrize("case", GLUE)
@pytest.mark.parametrize("shape", [[2, 3, 4], ["a", "b", 4]], ids=["static", "dynamic"])
def test_glue(case, shape, backend):
    glue, constants = GLUE[case]
    feeds = [{"x": floats(batch, 3, 4)} for batch in ((2, 5) if "a" in shape else (2,))]
    assert_agrees(model([glue], {"x": shape}, constants), *feeds, backend=backend)


def test_old_softmax_normalises_all_later_axes_as_one(backend):
    x = floats(2, 3, 4)
    (y,) = Backend.run_node(node("Softmax", "x"), [x], opset_version=11, backend=backend)
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum((1, 2), keepdims=True), rtol=1e-5)


def test_a_shape_given_as_an_input_is_followed():
    feeds = [{"x": floats(2, 6), "shape": np.array(shape)} for shape in ([3, 4], [4, 3])]
    assert_agrees(model([node("Reshape", "x shape")], feeds[0]), *feeds)


def test_an_input_overrides_its_initializer():
    proto = model([node("MatMul", "x w")], {"x": [2, 3], "w": [3, 4]}, {"w": floats(3, 4)})
    assert_agrees(proto, {"x": floats(2, 3)}, {"x": floats(2, 3), "w": floats(3, 4)}, {"x": floats(2, 3)})


@pytest.mark.parametrize(
    ("dtype", "factors", "attributes"),
    [
        (np.int8, (), {}),
        (np.uint8, (6,), {}),
        (np.int8, (20,), {"axis": 0}),
        (ml_dtypes.int4, (3, 6), {"axis": 0, "block_size": 8}),
        (ml_dtypes.uint4, (20, 2), {"axis": -1, "block_size": 4}),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_dequantize_feeding_matmul(dtype, factors, attributes, transposed, backend, compiled):
    low, high = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1
    w, zero = (np.array(rng.integers(low, high, shape)).astype(dtype) for shape in ((20, 6), factors))
    nodes = [node("DequantizeLinear", "w scale zero", "d", **attributes)]
    nodes += [node("Transpose", "d", "t"), node("MatMul", "x t")] if transposed else [node("MatMul", "x d")]
    feed = {"x": floats(2, 3, 6 if transposed else 20)}
    constants = {"w": w, "scale": np.array(rng.random(factors), np.float32), "zero": zero}
    assert_agrees(model(nodes, feed, constants), feed, backend=backend)
    assert "sw.qmatmul" in compiled[0]


@pytest.mark.parametrize(
    ("bits", "depth", "block", "options", "tolerance"),
    [
        (4, 256, 32, {}, 1e-5),
        (4, 96, 32, {"zero_points": "packed", "bias": True}, 1e-5),
        (4, 48, 32, {"zero_points": "float"}, 1e-5),
        (4, 40, 128, {"zero_points": "packed"}, 1e-5),
        (8, 80, 16, {"zero_points": "packed"}, 1e-5),
        (8, 64, 32, {"bias": True}, 1e-5),
        (2, 96, 32, {"zero_points": "packed"}, 1e-5),
        (4, 64, 32, {"dtype": np.float16}, 3e-3),
        (4, 256, 64, {"accuracy_level": 4}, 2e-2),
    ],
)
def test_matmul_nbits_agrees_with_onnx_runtime(bits, depth, block, options, tolerance, backend):
    product, constants = nbits(19, depth, block, bits, **options)
    feed = {"x": floats(2, 3, depth, dtype=options.get("dtype", np.float32))}
    assert_agrees(
        model([product], feed, constants), feed, backend=backend, oracle=onnx_runtime, tolerance=tolerance
    )


def test_quantized_weights_given_as_inputs_are_followed():
    (product, first), (_, second) = (nbits(5, 32, 16, 4) for _ in range(2))
    feeds = [{"x": floats(3, 32), **weights} for weights in (first, second)]
    assert_agrees(model([product], feeds[0]), *feeds, oracle=onnx_runtime)


@pytest.mark.parametrize(
    "attributes",
    [
        {"is_causal": 1, "softcap": 1.5, "qk_matmul_output_mode": 2},
        {"left_window_size": 1, "right_window_size": 1, "qk_matmul_output_mode": 3},
        {"is_causal": 1, "left_window_size": 2, "scale": 0.3},
    ],
)
@pytest.mark.parametrize("cache", ["none", "past", "uneven past", "lengths"])
def test_attention_aligns_its_queries(attributes, cache, backend):
    keys = {"past": 3, "uneven past": 2}.get(cache, 6)
    feed = {
        "q": floats(2, 4, 3, 5),
        "k": floats(2, 2, keys, 5),
        "v": floats(2, 2, keys, 7),
        "mask": floats(3, 5),
    }
    inputs = "q k v mask"
    if "past" in cache:
        feed |= {"past_k": floats(2, 2, 4, 5), "past_v": floats(2, 2, 4, 7)}
        inputs += " past_k past_v"
    elif cache == "lengths":
        feed["lengths"] = np.array([2, 5])
        inputs += " - - lengths"
    outputs = "y keys values scores"
    proto = model([node("Attention", inputs, outputs, **attributes)], feed, outputs=outputs, opset=25)
    assert_agrees(proto, feed, backend=backend)


def test_decoding_compiles_nothing_after_the_first_step(compiled):
    nodes = [
        node("MatMul", "x w", "q"),
        node("Attention", "q q q - past past", "mixed", q_num_heads=2, kv_num_heads=2, is_causal=1),
        node("Add", "mixed q"),
    ]
    proto = model(nodes, {"x": ["batch", 1, 8], "past": ["batch", 2, "length", 4]}, {"w": floats(8, 8)})
    assert_agrees(proto, *({"x": floats(n, 1, 8), "past": floats(n, 2, n, 4)} for n in range(1, 5)))
    assert len(compiled) == 1


def test_outputs_go_by_name_and_share_no_memory_with_inputs():
    x = floats(1, 1, 2, 4)
    outputs = Backend.run_node(
        node("Attention", "x x x", "y /present:0 values"), [x] * 3, backend="reference"
    )
    np.testing.assert_array_equal(outputs["/present:0"], x)
    assert not np.shares_memory(outputs["/present:0"], x)


def test_other_ops_are_refused_together_with_their_places():
    nodes = [
        node("Tan", "x", "a"),
        node("Elu", "a", "b", name="act"),
        node("Tan", "b", "c"),
        node("Softmax", "c"),
    ]
    proto = model(nodes, {"x": [2]})
    assert not Backend.is_compatible(proto)
    with pytest.raises(sw.ShapewiseError) as refusal:
        Backend.prepare(proto)
    assert "unsupported ONNX ops: Elu, Tan (Elu at node 2 'act'; Tan at node 1 'a', node 3 'c')" in str(
        refusal.value
    )


def test_the_missing_ops_of_a_file_that_onnx_runtime_optimized_are_named(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    nodes = [
        *(node("ReduceMean", "x", "m", axes=[-1]), node("Sub", "x m", "c"), node("Pow", "c two", "p")),
        *(node("ReduceMean", "p", "v", axes=[-1]), node("Add", "v eps", "e"), node("Sqrt", "e", "s")),
        *(node("Div", "c s", "n"), node("Mul", "n gain", "g"), node("Add", "g gain", "normed")),
        *(node("Gemm", "normed w gain", "product"), node("Relu", "product")),
    ]
    constants = {"two": np.float32(2), "eps": np.float32(1e-5), "gain": floats(4), "w": floats(4, 4)}
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "optimized.onnx")
    runtime.InferenceSession(model(nodes, {"x": [2, 4]}, constants, opset=14).SerializeToString(), options)
    assert [saved.op_type for saved in onnx.load(path).graph.node] == ["LayerNormalization", "FusedGemm"]
    with pytest.raises(sw.ShapewiseError, match=r"unsupported ONNX op: com\.microsoft\.FusedGemm "):
        Backend.prepare(path)


def test_a_policys_passes_reach_the_program():
    feed = {"x": floats(2, 3)}
    (y,) = Backend.run_model(model([node("Add", "x x")], feed), feed, policy=ADD_TO_MUL)
    np.testing.assert_array_equal(y, feed["x"] * feed["x"])


@pytest.mark.parametrize("tied", [False, True])
def test_equal_layers_become_one_function(tied, backend, compiled):
    nodes, constants = [node("Identity", "x", "h0")], {"half": np.float32(0.5)}
    for n in range(12):
        constants |= {f"w{n}": floats(8, 8) / 4, f"bias{n}": floats(8)}
        nodes += [
            node("MatMul", f"h{n} w{0 if tied else n}", f"p{n}"),
            node("Add", f"p{n} bias{n}", f"q{n}"),
            node("Concat", f"past q{n}", f"k{n}", axis=1),
            node("Attention", f"q{n} k{n} k{n}", f"a{n}", q_num_heads=2, kv_num_heads=2),
            # One layer differs only in a number, and another only in what it reads.
            node("Mul", f"a{n} {'third' if n == 5 else 'half'}", f"m{n}"),
            node("Add", f"m{n} {f'q{n}' if n == 7 else f'h{n}'}", f"h{n + 1}"),
        ]
    inputs, constants["third"] = {"x": [1, "new", 8], "past": [1, "old", 8]}, np.float32(0.3)
    feeds = [{"x": floats(1, new, 8), "past": floats(1, old, 8)} for new, old in ((3, 2), (1, 5))]
    assert_agrees(model(nodes, inputs, constants, "h12 k3 k4"), *feeds, backend=backend, tolerance=1e-4)
    (text,) = compiled
    assert text.count("sw.attention") <= 6 and text.count("func.call") >= 8


@pytest.mark.parametrize(
    ("bad", "constants", "message"),
    [
        (node("MatMul", "x c", name="first"), {"c": floats(4, 2)}, "MatMul node 'first'.*inner sizes differ"),
        (node("MatMul", "x"), {}, "not valid ONNX"),
        (node("MatMul", "x nowhere"), {}, "reads 'nowhere'"),
        (node("Softmax", "x", axis=2), {}, "axis 2 is out of range"),
        (node("Softmax", "x", axes=1), {}, "not valid ONNX.*axes"),
        (node("Add", "x c"), {"c": np.float64(1)}, "float64"),
        (node("Reshape", "x c"), {"c": [4, -1]}, r"cannot take the shape \[4, -1\]"),
        (node("Slice", "x c c c s"), {"c": [0], "s": [0]}, "steps other than 0"),
        (node("Pad", "x c", mode="mean"), {"c": [1] * 4}, "mode 'mean'"),
        (node("DequantizeLinear", "w s", axis=0), {"w": np.int8([1]), "s": floats(2)}, "factors have shape"),
        (node("Gather", "x c"), {"c": [2]}, "index 2 is out of range"),
        (node("Squeeze", "x c"), {"c": [0]}, "not all of size 1"),
        (node("Expand", "x c"), {"c": [4, 3]}, "size 2 cannot expand to 4"),
        (node("Concat", "x c", axis=0), {"c": floats(2, 4)}, "Concat node"),
        (node("Add", "c d"), {"c": floats(2), "d": floats(3)}, "Add node.*do not fit"),
        (node("Cast", "x", to=onnx.TensorProto.DOUBLE), {}, "cast to float64"),
        (node("Conv", "x w"), {"w": floats(1, 3, 2)}, r"weights \[1, 3, 2\] in 1 groups do not fit"),
        (node("GroupNormalization", "x c c", num_groups=2), {"c": floats(3)}, "3 channels do not make 2"),
        (node("Attention", "x x x"), {}, r"Q has shape \[2, 3\]"),
        (
            node("MatMulNBits", "x w s", N=2, K=3, block_size=16),
            {"w": np.uint8([1]), "s": floats(2)},
            "B has 1 el",
        ),
        (node("MatMulNBits", "x x x", N=2, block_size=16), {}, "attribute K"),
    ],
)
def test_a_bad_node_is_named(bad, constants, message):
    with pytest.raises(sw.ShapewiseError, match=message):
        Backend.run_model(model([bad], {"x": [2, 3]}, constants), [floats(2, 3)])


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "takes the inputs"),
        ({}, {}, "'logits' is missing"),
        ({"logit": floats(2, 3)}, {}, "did you mean 'logits'"),
        ([floats(2, 4)], {}, r"has shape \[2, 4\]"),
        ([np.zeros((2, 3))], {}, "holds float64"),
        ([floats(2, 3)], {"thread": 1}, "did you mean 'threads'"),
        ([floats(2, 3)], {"device": "CUDA"}, "only 'CPU'"),
    ],
)
def test_a_bad_call_is_refused(inputs, options, message):
    with pytest.raises(sw.ShapewiseError, match=message):
        Backend.run_model(model([node("Softmax", "logits")], {"logits": ["rows", 3]}), inputs, **options)


@pytest.mark.parametrize("extra", ["onnx", "torch"])
def test_a_missing_extra_is_named(extra):
    code = f"import sys; sys.modules['{extra}'] = None; import shapewise.{extra}"
    assert (
        f"shapewise[{extra}]"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize("opset", [23, 24])
def test_a_mask_of_one_column_broadcasts_until_opset_24_pads_it(opset, backend):
    q, k, v = floats(1, 2, 3, 4), floats(1, 2, 5, 4), floats(1, 2, 5, 4)
    inputs = [q, k, v, np.ones((3, 1), bool)]
    (y,) = Backend.run_node(node("Attention", "q k v mask"), inputs, opset_version=opset, backend=backend)
    weights = np.exp(q @ k.mT / 2) * (np.arange(5) < (5 if opset == 23 else 1))
    np.testing.assert_allclose(y, weights / weights.sum(-1, keepdims=True) @ v, atol=1e-5)


def graph_of(body, inputs="float[a, b] x"):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> g ({inputs}) => (y) {{ {body} }}'
    )


SIZES = """
    zero = Constant<value_ints = [0]>() one = Constant<value_ints = [1]>() four = Constant<value_ints = [4]>()
    first = Constant<value_int = 0>() step = Constant<value_int = 1>()
    shape = Shape(x) rows = Shape<end = 1>(x) length = Shape<start = 1>(x) n = Gather(shape, step)
"""
SHAPE_ARITHMETIC = {
    # Each is a graph, and how many programs it needs for the lengths 2, 3, 6 and 7.
    "positions": ("r = Range(first, n, step) f = Cast<to = 1>(r) y = Add(x, f)", 1),
    "a size as a number": ("f = Cast<to = 1>(n) s = Sqrt(f) y = Div(x, s)", 1),
    "a shape as the output": ("y = Mul(shape, shape)", 1),
    "all but the first": ("y = Slice(x, one, length, one)", 1),
    "the last": ("m = Sub(n, step) y = Gather<axis = 1>(x, m)", 1),
    "filled": ("s = Concat<axis = 0>(length, rows, four) y = ConstantOfShape(s)", 1),
    "joined to itself": ("c = Concat<axis = 1>(x, x) p, y = Split<axis = 1, num_outputs = 2>(c)", 1),
    "a slice that is clamped": ("y = Slice(x, zero, four, one)", 2),
    "a choice by size": ("c = Less(length, four) s = Where(c, length, four) y = ConstantOfShape(s)", 2),
    "half the length": ("two = Add(one, one) h = Div(length, two) y = Slice(x, zero, h, one)", 1),
    "through int32": (
        "s = Cast<to = 6>(shape) d = Add(s, s) h = Sub(d, s) w = Cast<to = 7>(h) y = Reshape(x, w)",
        1,
    ),
    "a range in int32": (
        "a = Cast<to = 6>(first) b = Cast<to = 6>(n) c = Cast<to = 6>(step) y = Range(a, b, c)",
        1,
    ),
    "the greatest size": ("m = ReduceMax(shape) y = ConstantOfShape(m)", 2),
    "a range of floats": (
        "a = Cast<to = 1>(first) b = Cast<to = 1>(n) c = Cast<to = 1>(step) y = Range(a, b, c)",
        4,
    ),
    "the root of a mean": (
        "f = Cast<to = 1>(length) m = ReduceMean(f) r = Sqrt(m) "
        "c = Cast<to = 7>(r) y = Slice(x, zero, c, one)",
        4,
    ),
    "running sums": ("y = CumSum<reverse = 1>(x, step)", 1),
}


@pytest.mark.parametrize("case", SHAPE_ARITHMETIC)
def test_shape_arithmetic_folds_and_its_assumptions_are_checked(case, backend, compiled):
    body, programs = SHAPE_ARITHMETIC[case]
    feeds = [{"x": floats(rows, length)} for rows, length in ((2, 2), (1, 3), (5, 6), (2, 7), (3, 2))]
    assert_agrees(graph_of(SIZES + body), *feeds, backend=backend)
    assert len(compiled) == programs


def test_a_shape_cannot_follow_from_an_inputs_values():
    proto = graph_of("m = ReduceMax<keepdims = 0>(x) n = Cast<to = 7>(m) y = Range(n, n, n)")
    with pytest.raises(sw.ShapewiseError, match="'n' must follow from constants and shapes"):
        Backend.run_model(proto, [floats(2, 3)])


@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((3,), {"pads": [1, 1], "strides": [2]}),
        ((4,), {"auto_pad": "SAME_LOWER", "strides": [3], "group": 2}),
        ((2, 3), {"strides": [2, 3]}),
        ((3, 2), {"pads": [0, 2, 1, 0], "dilations": [2, 1], "group": 4}),
    ],
)
def test_a_convolution_takes_open_sizes(kernel, attributes, backend):
    constants = {"w": floats(8, 4 // attributes.get("group", 1), *kernel), "b": floats(8)}
    proto = model([node("Conv", "x w b", **attributes)], {"x": ["n", 4, *"hw"[: len(kernel)]]}, constants)
    feeds = [{"x": floats(n, 4, *sizes[: len(kernel)])} for n, *sizes in ((2, 7, 10), (3, 12, 11))]
    assert_agrees(proto, *feeds, backend=backend)


@pytest.mark.parametrize("names", ["a, b", "c, d", "?, ?"])
def test_sizes_may_be_equal_or_broadcast_whatever_their_names(names, compiled):
    proto = graph_of("s = Add(x, z) t = Shape(s) y = Reshape(s, t)", f"float[a, b] x, float[{names}] z")
    equal = [{"x": floats(*shape), "z": floats(*shape)} for shape in ((2, 3), (4, 5), (1, 1))]
    assert_agrees(proto, *equal)
    assert len(compiled) == 1
    assert_agrees(
        proto, equal[0], {"x": floats(2, 3), "z": floats(1, 3)}, {"x": floats(0, 3), "z": floats(0, 1)}
    )


@pytest.mark.parametrize(
    "scores",
    [
        "qs = Mul(q, c) ks = Mul(c, kt) d = MatMul(qs, ks) m = Where(keep, zero, hide) s = Add(d, m)",
        "qs = Div(q, c) d = MatMul(qs, kt) drop = Not(keep) s = Where(drop, hide, d)",
    ],
)
def test_exporters_spellings_of_attention_fuse(scores):
    proto = graph_of(
        f"""c = Constant<value_float = 0.7>() zero = Constant<value_float = 0.0>()
        hide = Constant<value_float = -3e38>() kt = Transpose<perm = [0, 1, 3, 2]>(q) {scores}
        p = Softmax(s) bad = IsNaN(p) w = Where(bad, zero, p) y = MatMul(w, q)""",
        "float[b, 2, l, 8] q, bool[b, 1, 1, l] keep",
    )
    feed = {"q": floats(2, 2, 5, 8), "keep": np.arange(5) < np.array([5, 3]).reshape(2, 1, 1, 1)}
    prepared = Backend.prepare(proto, policy="fused")
    np.testing.assert_allclose(prepared.run(feed)[0], ReferenceEvaluator(proto).run(None, feed)[0], atol=1e-5)
    assert sum("attention" in kernel.name for kernel in prepared.profile(feed)) == 1


@pytest.mark.parametrize("depth", [64, 1000])
def test_integer_products_are_exact(depth, backend):
    feed = {"x": rng.integers(250, 256, (3, depth), np.uint8)}
    constants = {"w": rng.integers(100, 128, (depth, 5), np.int8), "a": np.uint8(1), "b": np.int8(-100)}
    assert_agrees(
        model([node("MatMulInteger", "x w a b")], feed, constants), feed, backend=backend, tolerance=0
    )
