"""`sw.jit`: its arguments, what it captures, nested calls, and its errors."""

import re
from collections import namedtuple

import numpy as np
import pytest
from support import BF16, values

import shapewise as sw

BACKENDS = ("native", "numpy", "reference")
X, W = values((3, 8)), values((5, 8), "i4", seed=1)
Layer = namedtuple("Layer", "weights bias")


def close(result, expected):
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_arguments_may_be_nested_named_or_left_out(backend):
    @sw.jit(backend=backend)
    def function(x, layers, factor=2, *, extra=None):
        y = sum(sw.qmatmul(x, layer.weights, layer.bias) for layer in layers["all"]) * factor
        return {"y": y if extra is None else y + extra[0], "rest": [x, None]}

    bias = values(5)
    layers = {"all": [Layer(sw.pack_weights(W, bits=4), bias), Layer(sw.pack_weights(W.astype("f4")), None)]}
    both = 2 * X @ W.T + bias
    for _ in range(2):
        close(function(X, layers)["y"], both * 2)
        out = function(extra=(bias,), layers=layers, factor=3, x=X)
        close(out["y"], both * 3 + bias)
        assert np.array_equal(out["rest"][0], X) and out["rest"][1] is None
    assert re.findall(r"%([a-z][\w.]*):", function.ir(X, layers)) == [
        *("x", "layers.all.0.weights.w", "layers.all.0.weights.scales"),
        *("layers.all.0.bias", "layers.all.1.weights.w"),
    ]


def test_python_numbers_are_compiled_in_and_numpys_are_not():
    traced = []
    function = sw.jit(lambda x, by: traced.append(by) or 1 / (x * by), backend="reference")
    ones = np.ones(2, np.float32)
    with np.errstate(divide="ignore"):
        for by in (0.0, -0.0, 0.0, np.float32(2), np.float32(4)):
            assert np.array_equal(function(ones, by), 1 / (ones * np.float32(by)))
    assert len(traced) == 3


def test_one_trace_serves_every_size_and_dynamic_sizes_still_broadcast():
    traced = []
    function = sw.jit(lambda x, y: traced.append(x) or x + y, dynamic={"x": [0], "y": [-2]})
    for rows in (3, 1, 0, 40):
        close(function(values((rows, 8)), values((rows, 8))), 2 * values((rows, 8)))
    assert len(traced) == 1 and function.ir(X, X).count('sw.sizes = "x_0"') == 2
    close(function(X, X[:1]), X + X[:1])
    with pytest.raises(
        sw.ShapewiseError, match=r"test_jit.py:\d+:\d+: error: .*sizes 3 and 2 do not broadcast"
    ):
        function(X, X[:2])


def test_a_buffer_that_is_refilled_while_tracing_is_captured_each_time():
    def function(x):
        buffer = np.empty(8, np.float32)
        for buffer[:] in (1, 10):
            x = x + buffer
        return x

    close(sw.jit(function, backend="reference")(X), X + 11)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("inline", [True, False])
def test_layers_with_caches_and_captured_weights(backend, inline):
    gain, traced = values(8, seed=3), []
    weights = [sw.pack_weights(values((8, 8), "i4", seed), np.full((8, 1), 0.1, "f4")) for seed in range(3)]

    def layer(x, w, cache, offset):
        traced.append(x)
        q = sw.qmatmul(sw.rms_norm(x, gain), w).reshape(1, -1, 2, 4).transpose(0, 2, 1, 3)
        return x + sw.cached_attention(q, q, q * 2, *cache, offset).transpose(0, 2, 1, 3).reshape(-1, 8)

    def model(layer, x, first_cache, offset, others):
        for w, cache in zip(weights, [first_cache, *others]):
            x = layer(x, w, cache, offset)
        return x

    ours, theirs = np.zeros((2, 3, 2, 6, 1, 2, 4), np.float32)
    captured, jitted = [tuple(pair) for pair in ours[1:]], sw.jit(layer, inline=inline)
    step = sw.jit(lambda x, *rest: model(jitted, x, *rest, captured), backend=backend, dynamic={"x": [0]})
    text = step.ir(X, tuple(ours[0]), np.int64(0))
    assert (len(traced), text.count("func.call @layer")) == ((3, 0) if inline else (1, 3))
    for offset, x in ((0, X), (3, X[:1]), (4, X[1:2])):
        close(step(x, tuple(ours[0]), np.int64(offset)), model(layer, x, theirs[0], offset, theirs[1:]))
    close(ours, theirs)
    assert ours[:, :, :5].all()


def test_a_method_captures_its_object():
    class Scaler:
        def __init__(self, by):
            self.by = np.full(8, by, np.float32)

        @sw.jit(backend="reference")
        def apply(self, x):
            return x * self.by

    close(Scaler(2).apply(X) + Scaler(3).apply(X), X * 5)
    assert '"mul"' in Scaler(2).apply.ir(X)


def test_packed_weights_are_a_table_too():
    packed, ids = sw.pack_weights(W, bits=4), np.array([[4, 0], [-1, 2]])
    assert np.array_equal(sw.jit(lambda packed, ids: packed[ids])(packed, ids), W[ids])


def test_the_ir_and_the_profile_point_to_the_python_line():
    @sw.jit
    def function(x):
        return sw.softmax(x)

    place = f"{function.__wrapped__.__code__.co_firstlineno + 2}:16"
    assert f'loc("{__file__}":{place})' in function.ir(X)
    assert [kernel.location for kernel in function.profile(X)] == [f"{__file__}:{place}"]


def layers_by_numpy(x, gain, bias):
    from math import erf

    centred = x - x.mean(-1, keepdims=True)
    return {
        "softmax": np.exp(centred) / np.exp(centred).sum(-1, keepdims=True),
        "silu": x / (1 + np.exp(-x)),
        "gelu": x * (1 + np.vectorize(erf)(x / 2**0.5)) / 2,
        "tanh gelu": x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        "rms_norm": x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * gain,
        "layer_norm": centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias,
    }


@pytest.mark.parametrize(
    ("dtype", "centre", "tolerance"), [("f4", 0, 1e-5), ("f4", 1000, 3e-4), (BF16, 0, 5e-3)]
)
def test_norms_and_activations(dtype, centre, tolerance):
    x, gain, bias = (values((3, 77)) * 2 + centre).astype(dtype), *values((2, 77), seed=1)
    results = {
        "softmax": sw.softmax(x),
        "silu": sw.silu(x),
        "gelu": sw.gelu(x),
        "tanh gelu": sw.gelu(x, approximate=True),
        "rms_norm": sw.rms_norm(x, gain, eps=0.1),
        "layer_norm": sw.layer_norm(x, gain, bias),
    }
    for name, expected in layers_by_numpy(x.astype(float), gain, bias).items():
        assert results[name].dtype == dtype
        np.testing.assert_allclose(results[name].astype(float), expected, tolerance, tolerance, err_msg=name)


def assign(x):
    x[[0]] = 1


HEADS = np.zeros((1, 1, 1, 8), np.float32)
MISTAKES = [
    (lambda x: x if x.sum() > 0 else -x, "no truth value"),
    (lambda x: x.shape[0] in {1, 2}, "member of a set"),
    (lambda x: x[3:].max(0), "no greatest or least"),
    (lambda x: float(x[0, 0]), "no Python number"),
    (lambda x: range(x.shape[0]), "dynamic size is no Python number"),
    (lambda x: np.arange(x.shape[0]), "like=x"),
    (lambda x: list(x), "static first axis"),
    (lambda x: np.asarray(x), "cannot become a NumPy array"),
    (lambda x: X.copy()[x.astype(int)], r"asarray\(table, like=ids\)"),
    (lambda x: np.unique(x), "numpy.unique cannot be traced"),
    (lambda x: np.linalg.det(x), "numpy.linalg.det cannot be traced"),
    (lambda x: np.arctan(x), "numpy.arctan cannot be traced"),
    (lambda x: np.add.reduce(x), "numpy.add.reduce cannot be traced"),
    (lambda x: np.exp(x, out=X), "with out="),
    (lambda x: x.sum(where=True), "'where'"),
    (lambda x: x.nonzero(), ".nonzero cannot be traced"),
    (assign, "only integers and slices can be assigned"),
    (lambda x: x + W[:, :3], "sizes 8 and 3 do not broadcast"),
    (lambda x: x @ X, "inner sizes differ"),
    (lambda x: x[0].reshape(3, -1), r"cannot reshape \[8\] into \[3, -1\]"),
    (lambda x: x.reshape(-1, 5), "element counts differ"),
    (lambda x: x.sum(2), "axis 2"),
    (lambda x: x[:, 8], "index 8 is out of range"),
    (lambda x: x[4], "the slice reaches"),
    (lambda x: x[0, 0, 0], "too many indices"),
    (lambda x: x[x > 0], "must hold integers"),
    (lambda x: x[[0, 3]], "id 3 is out of range"),
    (lambda x: x[[0], [8]], "id 8 is out of range"),
    (lambda x: x // 2, "must hold i8"),
    (lambda x: x.astype(np.int8) + 300, "300 does not fit in i8"),
    (lambda x: x.astype(np.complex64), "complex64 is not supported"),
    (lambda x: np.minimum(x.astype(np.int8), x.shape[0] * 50), "150 does not fit in i8"),
    (lambda x: np.full(2, x.shape[0] * 100, np.uint8, like=x), "300 does not fit in ui8"),
    (lambda x: x.astype(complex), "dtype complex"),
    (lambda x: x + "1", "must be an array of numbers"),
    (lambda x: x * sw.pack_weights(W), "packed weights are no array"),
    (lambda x: sw.silu(x > 0), "x must hold f32"),
    (lambda x: sw.cached_attention(HEADS, HEADS, HEADS, x[None, None], HEADS, 0), "whole argument"),
    (lambda x: sw.jit(lambda y: x + y, inline=False)(x), "belongs to another trace"),
]


@pytest.mark.parametrize(("function", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_one_line_with_its_place(function, message):
    with pytest.raises(sw.ShapewiseError, match=message) as raised:
        sw.jit(function, backend="numpy", dynamic={"x": [0]})(X)
    line = function.__code__.co_firstlineno + (function is assign)
    assert raised.value.location.startswith(f"{__file__}:{line}:") and "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sw.jit(3), "jit takes a function"),
        (lambda: sw.jit(assign, dynamic={"y": [0]}), "unknown argument 'y'"),
        (lambda: sw.jit(assign, dynamic={"x": 0}), "lists of axes"),
        (lambda: sw.jit(assign, dynamic={"x": [2]})(X), "rank 2"),
        (lambda: sw.jit(assign, backend="nativ"), "did you mean 'native'"),
        (lambda: sw.jit(assign)(), "missing a required argument: 'x'"),
        (lambda: sw.jit(assign)(X.astype(float)), "'x' has dtype float64"),
        (lambda: sw.jit(assign)(np.ma.array(X)), "'x' is a masked array"),
    ],
)
def test_a_wrong_call(call, message):
    with pytest.raises(sw.ShapewiseError, match=message):
        call()
