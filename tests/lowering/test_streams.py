"""Derived streams give NumPy's answer, whichever plan they have, and also where the scores are not finite."""

from types import SimpleNamespace

import numpy as np
import pytest

import shapewise as sw
from shapewise.dialects.printer import print_module
from shapewise.mlir import read_module, verify_program
from shapewise.passes.pipeline import LowerToLoopsPass, run_pipeline

KEYS = 300


def top(x):
    return x.max(-1, keepdims=True)


def total(x):
    return x.sum(-1, keepdims=True)


def softmax(x):
    return np.exp(x - top(x)) / total(np.exp(x - top(x)))


def log_softmax(x):
    return x - top(x) - np.log(total(np.exp(x - top(x))))


def with_sink(s, v):
    highest = np.maximum(top(s), 0.5)
    return np.exp(s - highest) / (total(np.exp(s - highest)) + np.exp(0.5 - highest)) @ v


def at_temperature(factor):
    def attend(s, v):
        weights = np.exp((s - top(s)) * (factor or v[0, 0]))
        return weights / total(weights) @ v

    return attend


KINDS = {
    "logsumexp beside the output": lambda s, v: (softmax(s) @ v, top(s) + np.log(total(np.exp(s - top(s))))),
    "a temperature": at_temperature(0.5),
    "a negative temperature": at_temperature(-0.5),
    "a temperature that the call gives": at_temperature(None),
    "a sink": with_sink,
    "entropy": lambda s, v: -total(softmax(s) * log_softmax(s)),
    "two values": lambda s, v: (lambda p: (p @ v, p @ (v * v)))(softmax(s)),
    "two softmaxes": lambda s, v: (softmax(s) - 0.4 * softmax(s * 2)) @ v,
    "a divergence": lambda s, v: total(np.exp(log_softmax(s)) * (log_softmax(s) - log_softmax(np.tanh(s)))),
    "a variance": lambda s, v: s.var(-1),
    "no earlier reduction": lambda s, v: np.maximum(s, 0) @ v,
    "the greatest probability": lambda s, v: top(softmax(s)),
    "argmin": lambda s, v: s.argmin(-1),
    "the least five": lambda s, v: np.argsort(s, axis=-1, kind="stable")[:, :5],
    "the greatest three": lambda s, v: np.sort(s, axis=-1)[:, -3:],
    "a norm after it": lambda s, v: (lambda y, z: (y / np.sqrt(total(y * y) + 1), z))(softmax(s) @ v, top(s)),
}


def streaming(seen, pick=lambda candidates: candidates[0]):
    """Takes fusions freely, and a stream wherever one is offered."""

    def choose(problem, target, candidates):
        streams = [candidate for candidate in candidates if candidate.kernel == "stream"]
        seen.extend(streams[:1])
        return pick(streams) if streams else candidates[0]

    return SimpleNamespace(choose=choose, fuse=lambda fusion, target: "quantize" not in fusion.ops)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def biases(rows):
    """One row for each edge, and then ordinary ones."""
    bias = np.zeros((rows, KEYS), np.float32)
    bias[0, -1] = 60  # the largest comes last
    bias[1, :200] = bias[2, 100:] = bias[3] = -np.inf  # whole blocks, and a whole row
    bias[4, 150], bias[5, 150], bias[6] = np.nan, np.inf, 1e3
    return bias


def assert_as_numpy(jitted, function, *arrays):
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    results = jitted(*arrays)
    for result, wanted in zip(
        *(x if isinstance(x, tuple) else (x,) for x in (results, expected)), strict=True
    ):
        np.testing.assert_allclose(result, wanted, rtol=2e-3, atol=3e-4)


def streamed(function, pick=lambda candidates: candidates[0], **options):
    seen = []
    return sw.jit(function, policy=streaming(seen, pick), **options), seen


@pytest.mark.parametrize("rows", [21, pytest.param(7, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_gives_numpys_answer_at_the_edges(kind, rows):
    def function(q, k, v, bias):
        return KINDS[kind](q @ k.T + bias, v)

    jitted, seen = streamed(function, lambda streams: streams[0].replace(block_columns=96))
    q, k, v = normal(rows, 9), normal(KEYS, 9, seed=1), normal(KEYS, 5, seed=2)
    for sign in (1, -1):  # of a temperature that is given
        v[0, 0] = sign / 4
        assert_as_numpy(jitted, function, q, k, v, biases(rows))
    assert seen


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_tasks_that_share_the_keys_combine_their_states(backend):
    def function(q, k, v):
        return KINDS["a divergence"](s := q @ k.T, v), softmax(s) @ v, s.argmax(-1), s.var(-1)

    jitted, seen = streamed(function, lambda s: s[0].replace(splits=3, block_columns=32), backend=backend)
    assert_as_numpy(jitted, function, normal(17, 4), normal(KEYS, 4, seed=1), normal(KEYS, 3, seed=2))
    assert seen


def test_sizes_may_be_dynamic():
    def function(q, k, v):
        s = np.where(np.tril(np.ones_like(q[0] @ k[0].T)) > 0, q @ np.swapaxes(k, 1, 2), -np.inf)
        return KINDS["logsumexp beside the output"](s, v)

    jitted, seen = streamed(function, dynamic={"q": [1], "k": [1], "v": [1]})
    for rows, keys in (150, 150), (140, 190):
        assert_as_numpy(jitted, function, normal(2, rows, 8), normal(2, keys, 8, seed=1), normal(2, keys, 3))
    assert seen


def apart(s):
    return np.arange(s.shape[0])[:, None] - np.arange(s.shape[1])


MASKS = {
    "tril": lambda s: np.tril(1 / (1 + np.exp(-s))),
    "triu": lambda s: np.triu(np.maximum(s, 0), 3),
    "a window": lambda s: np.where(np.abs(apart(s)) <= 20, np.tanh(s), 0),
    "a factor": lambda s: s * (apart(s) > 0).astype(np.float32),
    "a softmax": lambda s: (lambda x: np.exp(x - top(x)))(np.where(apart(s) < 0, -np.inf, s)),
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_bounds_the_fold_and_a_hidden_nan_still_shows(mask):
    def function(q, k, v):
        return MASKS[mask](q @ k.T) @ v

    jitted, _ = streamed(function)
    q, k, v = normal(KEYS, 4), normal(KEYS, 4, seed=1), normal(KEYS, 3, seed=2)
    assert "%row" in next(line for line in tiles_of(function, q, k, v).splitlines() if "tile.fold" in line)
    assert_as_numpy(jitted, function, q, k, v)
    v[250, 1], k[10, 0] = np.nan, np.inf
    assert_as_numpy(jitted, function, q, k, v)


def tiles_of(function, *arrays):
    module = read_module(sw.jit(function).ir(*arrays))
    run_pipeline(module, streaming([]), 2, "avx2", stop=LowerToLoopsPass)
    verify_program(module)
    return print_module(module)


@pytest.mark.parametrize("kind", KINDS)
def test_no_kind_stores_its_scores(kind):
    arrays = [np.empty(shape, np.float32) for shape in ((4096, 16), (60_000, 16), (60_000, 8))]
    module = read_module(sw.jit(lambda q, k, v: KINDS[kind](q @ k.T, v)).ir(*arrays))
    run_pipeline(module, "default", 2, "avx2")
    buffers = [op.results[0].type for op in module.walk() if op.name in ("memref.alloc", "memref.alloca")]
    assert 2 * 4 * sum(buffer.element_count() for buffer in buffers) < 100e6


def test_a_variance_about_a_large_mean_is_not_lost():
    jitted, seen = streamed(lambda x, y: (x[:, None] + y).var(-1))
    x, y = np.full(20, 1e4, np.float32), normal(5000)
    np.testing.assert_allclose(jitted(x, y), (x[:, None] + y).astype(float).var(-1), rtol=1e-4)
    assert seen and not jitted(x * 1e26, y * 0).any()


def mean(x):
    return x.mean(-1, keepdims=True)


DELICATE = {
    "mean - x": (lambda x, _: mean((mean(x) - x) ** 2), 1, 1e4),
    "top - x": (lambda x, _: mean((top(x) - x) ** 2), 1, 1e4),
    "the mean gap to the top": (lambda x, _: mean(top(x) - x), 1, 1e6),
    "a residual": (lambda x, y: total((y - total(x * y) / total(x * x) * x) ** 2), 1, 0),
    "two softmaxes": (lambda x, y: total((softmax(x) - softmax(y)) ** 2), 1, 0),
    "a norm of large values": (lambda x, _: total((x / top(np.abs(x))) ** 2), 1e25, 0),
    "one scaling of small values": (lambda x, _: total(x / top(np.abs(x)) * x), 1e-25, 0),
    "a mean of scaled values": (lambda x, _: total(x / top(x)), 1e35, 1e36),
    "a projection on a unit vector": (lambda x, _: total(x / np.sqrt(total(x * x)) * (x * x)), 1e15, 1e16),
    "a sample size of small weights": (lambda x, _: total((x / total(x)) ** 2), 1e-25, 5e-25),
    "a kurtosis": (lambda x, _: mean((((x - mean(x)) / x.std(-1, keepdims=True)) ** 2) ** 2), 1e-12, 0),
}


@pytest.mark.parametrize("kind", DELICATE)
def test_a_stream_neither_cancels_nor_overflows_where_numpy_does_not(kind):
    function, scale, offset = DELICATE[kind]
    x = normal(3, 2000) * np.float32(scale) + np.float32(offset)
    y = x + normal(3, 2000, seed=1) / 5000
    expected = function(x.astype(float), y.astype(float))
    np.testing.assert_allclose(streamed(function)[0](x, y), expected, rtol=2e-3)


SEVERAL_SUMMANDS = {
    "cross-entropy with targets": lambda s, y, _: total(y * log_softmax(s)),
    "a covariance, centred on one side": lambda s, y, _: total((s - mean(s)) * y),
    "squared gaps to the top": lambda s, *_: total((top(s) - s) ** 2),
    "two softmaxes": lambda s, _, v: (softmax(s) - 0.4 * softmax(s * 2)) @ v,
}


@pytest.mark.parametrize(
    ("rows", "splits", "backend"), [(21, 1, "native"), pytest.param(7, 2, "numpy", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", SEVERAL_SUMMANDS)
def test_an_infinite_value_in_several_summands_gives_numpys_infinity(kind, rows, splits, backend):
    def function(q, k, v, bias, y):
        return SEVERAL_SUMMANDS[kind](q @ k.T + bias, y, v)

    jitted, seen = streamed(
        function, lambda s: s[0].replace(block_columns=96, splits=splits), backend=backend
    )
    q, k, v, y = normal(rows, 9) / 3, normal(KEYS, 9, seed=1), normal(KEYS, 5, seed=2), normal(rows, KEYS)
    bias = np.zeros((rows, KEYS), np.float32)
    bias[0, 5] = bias[1, 250] = y[2, 7] = v[100, 1] = -np.inf
    y[3, 200] = y[4, 0] = v[200, 3] = np.inf
    with np.errstate(all="ignore"):
        assert np.isinf(function(q, k, v, bias, y)).any()
    assert_as_numpy(jitted, function, q, k, v, bias, y)
    assert seen


def normed(y):
    return y / np.sqrt(total(y * y) + 1)


NEIGHBOURS = {
    "a norm and a gate": lambda q, k, v, bias: normed(softmax(q @ k.T + bias) @ v) * np.tanh(q[:, :1]),
    "a projection": lambda q, k, v, bias: softmax(q @ k.T + bias) @ v @ v[:5, :3],
    "a second product": lambda q, k, v, bias: softmax((q @ k.T + (q * q) @ k.T) / 4 + bias) @ v,
    "a mask": lambda q, k, v, bias: normed(sw.softmax(np.where(bias < -1, -np.inf, q @ k.T)) @ v),
    "the op itself": lambda q, k, v, _: normed(sw.attention(q[None, None], k[None, None], v[None, None])),
}


@pytest.mark.parametrize("kind", NEIGHBOURS)
def test_attention_streams_with_its_neighbours(kind):
    function, arrays = NEIGHBOURS[kind], (normal(21, 9), normal(KEYS, 9, seed=1), normal(KEYS, 5, seed=2))
    assert_as_numpy(streamed(function)[0], function, *arrays, biases(21))
    (kernel,) = [
        part for part in tiles_of(function, *arrays, biases(21)).split("tile.grid") if "fold" in part
    ]
    assert kernel.count("tile.dot") == 2 + (kind in ("a projection", "a second product"))
    assert '"stream"' in kernel


def correlation(x):
    scaled = (x - x.mean(0)) / x.std(0)
    return scaled.T @ scaled


@pytest.mark.parametrize(
    "function", [correlation, lambda a: a @ a[0] @ a, lambda x: (x.argmax(0), total(np.exp(x - x.max(0)).T))]
)
def test_a_matrix_is_read_once_for_all_that_runs_down_it(function):
    jitted, seen = streamed(function)
    x = normal(3001, 19) + 3
    assert_as_numpy(jitted, lambda x: function(x.astype(float)), x)
    assert seen


@pytest.mark.parametrize("part", [slice(3), slice(-3, None), slice(None, -4, -1)])
def test_a_top_k_along_the_first_axis_streams_too(part):
    def nearest(items, queries):
        return np.sort(items @ queries.T, 0)[part]

    items, queries = normal(300, 16), normal(20, 16, seed=1)
    jitted, seen = streamed(nearest)
    assert_as_numpy(jitted, nearest, items, queries)
    assert seen and "argsort" not in tiles_of(nearest, items, queries)


@pytest.mark.parametrize("odd", [1.0, np.nan, np.inf])
def test_a_triangle_of_a_stored_matrix_bounds_its_product(odd):
    def function(a, b):
        return np.tril(a) @ b

    a, b = normal(200, 300), normal(300, 16, seed=1)
    a[3, 250] = b[280, 5] = odd
    jitted, seen = streamed(function)
    assert_as_numpy(jitted, function, a, b)
    assert seen and "survey" in tiles_of(function, a, b)


def test_a_router_neither_stores_nor_sorts_its_scores():
    def route(x, gate):
        chances, experts = sw.top_k(softmax(x @ gate), 4)
        return chances / total(chances), experts

    x, gate = normal(40, 32), normal(32, 24, seed=1)
    jitted, seen = streamed(route)
    order = np.argsort(-(chances := softmax(x @ gate)), -1)[:, :4]
    best = np.take_along_axis(chances, order, -1)
    assert_as_numpy(jitted, lambda *_: (best / total(best), order), x, gate)
    assert seen and "argsort" not in tiles_of(route, x, gate)


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_packed_weights_stream_too(activations):
    w = sw.pack_weights(normal(2000, 64, seed=1), quantize="int8")

    def function(x):
        logits = sw.qmatmul(x, w, activations=activations)
        return top(logits) + np.log(total(np.exp(logits - top(logits)))), logits.argmax(-1)

    jitted, seen = streamed(function)
    for rows in (1, 40):
        assert_as_numpy(jitted, function, normal(rows, 64))
    assert seen


def test_what_does_not_separate_is_not_offered():
    def function(q, k):
        s = q @ k.T
        return total(np.round(s / top(np.abs(s)) * 7))

    jitted, seen = streamed(function)
    q, k = normal(20, 4), normal(2000, 4, seed=1)
    np.testing.assert_allclose(jitted(q, k), function(q, k), atol=1)
    assert not seen


def random_chain(random):
    """Reductions, each of which may use the results of those before it."""
    steps = random.integers(0, 7, random.integers(2, 6))
    slopes = random.choice([-2, -0.5, 0.3, 1, 3], len(steps)).tolist()

    def function(q, k, v):
        x, results = q @ k.T, []
        centre, weights = top(x), np.tanh(x)
        for step, slope in zip(steps, slopes):
            match step:
                case 0:
                    weights = np.exp((x - centre) * abs(slope) / 4)
                case 1:
                    weights = np.exp(x - top(x)) / (total(np.exp(x - top(x))) + 1)
                case 2:
                    centre = x.mean(-1, keepdims=True)
                case 3:
                    results.append(weights @ v)
                case 4:
                    results.append(total(weights * (x - centre)))
                case 5:
                    results.append(top((x - centre) * slope))
                case _:
                    x = x * slope
                    centre = top(x)
        return *results, total(weights * (x - centre) * (x - centre))

    return function


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 40))]
)
def test_random_chains_of_dependent_reductions(seed):
    random = np.random.default_rng(seed)
    function, rows, keys = random_chain(random), random.integers(1, 40), random.integers(1100, 1500)
    jitted, seen = streamed(function, lambda streams: streams[random.integers(len(streams))])
    arrays = normal(rows, 5, seed=seed) / 2, normal(keys, 5, seed=1), normal(keys, 3, seed=2)
    for result, wanted in zip(jitted(*arrays), function(*(x.astype(float) for x in arrays)), strict=True):
        np.testing.assert_allclose(result, wanted, atol=2e-4 * np.abs(wanted).max())
    assert seen


@pytest.mark.parametrize(("rows", "keys"), [(0, 200), (20, 0)])
def test_a_dynamic_axis_may_be_empty(rows, keys):
    def function(q, k, v):
        return np.tanh(q @ k.T) @ v

    jitted, seen = streamed(function, dynamic={"q": [0], "k": [0], "v": [0]})
    assert_as_numpy(jitted, function, normal(rows, 4), normal(keys, 4), normal(keys, 3))
    assert seen


@pytest.mark.parametrize(
    "kind", ["logsumexp beside the output", "two softmaxes", "a norm after it", "a gate"]
)
def test_long_values_take_the_lanes_from_one_vector_of_rows(kind):
    def function(q, k, v, bias, gate):
        s = q @ k.T + bias
        return (softmax(s) @ v * gate @ v[:70, :3], top(s)) if kind == "a gate" else KINDS[kind](s, v)

    jitted, seen = streamed(function, lambda streams: min(streams, key=lambda stream: stream.block_rows))
    q, k, v = normal(21, 9), normal(KEYS, 9, seed=1), normal(KEYS, 70, seed=2)
    assert_as_numpy(jitted, function, q, k, v, biases(21), normal(21, 70, seed=3))
    assert seen
