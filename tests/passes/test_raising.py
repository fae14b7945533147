"""sw-raise finds each idiom, keeps what its ops mean, and says why a near miss is one."""

import itertools
from functools import partial

import numpy as np
import pytest
import spellings
from counting import multiply_adds
from spellings import SPELLINGS, arguments, dots, hostile_arguments, softmax
from support import plan, values

import shapewise as sw
from shapewise.dialects.errors import location_of
from shapewise.dialects.printer import print_module
from shapewise.dialects.signature import entry_function, set_examples
from shapewise.mlir import read_module
from shapewise.passes.decisions import Note, listening
from shapewise.passes.pipeline import run_pipeline
from shapewise.passes.plan import PlanPass

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
PLANS = {
    "queries": plan("queries", tile_rows=8, block_rows=16, block_columns=16),
    "head": plan("head", tile_rows=4, block_rows=8, block_columns=16),
    "unfused": plan("blocked", fused=False, tile_rows=4, block_rows=16, block_columns=16),
}
each_spelling = pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda f: f.__name__)


def traced(function, *arrays, **options):
    return sw.jit(function, **options).ir(*arrays)


def with_numpy(spelling):
    return lambda q, k, v, bias, shown: spelling(np, q, k, v, bias, shown)


def raised(text, shapes=None):
    """The text after sw-raise, which is read again, and the notes on it."""
    module = read_module(text)
    if shapes:
        set_examples(entry_function(module), shapes)
    with listening() as heard:
        run_pipeline(module, stop=PlanPass)
    notes = heard.of(Note)
    return print_module(read_module(print_module(module))), notes


def planned(text, kernel):
    return text.replace("spelled =", f"{PLANS[kernel]}, spelled =")


def assert_same(result, expected, tolerance=2e-5):
    np.testing.assert_allclose(result.astype(np.float32), expected, atol=tolerance, rtol=tolerance)


@each_spelling
def test_a_spelling_becomes_one_op_that_means_the_same(spelling):
    text, notes = raised(traced(with_numpy(spelling), *arguments()))
    assert text.count("sw.attention") == 1 and "sw.matmul" not in text and "sw.reduce" not in text, notes
    harmless = hostile_arguments()
    harmless[1][1, 0, -1] = 1  # the reference sums in float64, where this key does not overflow
    for arrays in arguments(), harmless:
        assert_same(sw.compile(text, "reference")(*arrays), spelling(np, *arrays))


@each_spelling
def test_a_spelling_is_raised_at_dynamic_sizes(spelling):
    dynamic = {"q": [0, 2], "k": [0, 2], "v": [0, 2], "bias": [0, 2, 3], "shown": [0, 1]}
    text, notes = raised(
        traced(with_numpy(spelling), *arguments(), dynamic=dynamic), [x.shape for x in arguments()]
    )
    assert "sw.attention" in text and "sw.matmul" not in text, notes
    arrays = arguments(3, 9)
    assert_same(sw.compile(text, "reference")(*arrays), spelling(np, *arrays))


QUICK = {("scaled_and_added", "queries"), ("guarded", "head"), ("selected_then_added", "queries")}


@pytest.mark.parametrize(
    ("spelling", "kernel"),
    [
        pytest.param(f, kernel, id=f"{f.__name__}-{kernel}", marks=[pytest.mark.slow] * is_slow)
        for f, kernel in itertools.product(SPELLINGS, PLANS)
        for is_slow in [(f.__name__, kernel) not in QUICK]
    ],
)
def test_each_kernel_keeps_nan_and_infinities_where_numpy_has_them(spelling, kernel):
    program = sw.compile(planned(raised(traced(with_numpy(spelling), *arguments(19, 60)))[0], kernel))
    for arrays in arguments(19, 60), hostile_arguments(19, 60):
        assert_same(program(*arrays), spelling(np, *arrays))


@pytest.mark.parametrize("policy", ["default", pytest.param("unfused", marks=pytest.mark.slow)])
def test_f16_scores_overflow_as_they_are_spelled(policy):
    function = sw.jit(lambda q: softmax(np, dots(np, q, q) * np.float16(0.125)) @ q, policy=policy)
    q = np.full((1, 1, 3, 8), 100, np.float16)
    assert "sw.attention" in raised(function.ir(q))[0]
    assert np.isnan(function(q)).all() and np.array_equal(function(q / 2), q / 2)


@pytest.mark.parametrize("spelling", [spellings.scaled_and_added, spellings.selected_then_added])
def test_hidden_keys_are_still_skipped(spelling):
    q, k, v, bias, shown = (x[:1, :1] if x.ndim == 4 else x for x in arguments(64, 64))
    text = planned(raised(traced(with_numpy(spelling), q, k, v, bias, shown))[0], "queries")
    work = partial(multiply_adds, text[text.index("func.func") : text.rindex("}")], q=q, k=k, v=v)
    near = np.equal.outer(*[np.arange(64) // 8] * 2)
    hiding = {"bias": np.where(near, bias, np.float32(-np.inf)), "shown": near}
    assert work(**hiding) < 0.3 * work(bias=bias, shown=np.ones_like(shown))


def test_repeated_heads_are_read_in_place():
    for spelling in spellings.grouped, spellings.grouped_by_an_axis, spellings.one_kv_head:
        text, _ = raised(traced(with_numpy(spelling), *arguments()))
        assert "sw.broadcast" not in text


def test_every_broadcast_is_raised_rightly_or_left_alone():
    def attend(q, k, v, mask):
        return sw.softmax(q @ k / 3 + mask) @ v

    rng, found = np.random.default_rng(0), set()
    leading = [(), (1,), (2,), (2, 1), (1, 2), (2, 2), (2, 1, 2)]
    everything = list(itertools.product(leading, repeat=4))
    chosen = [(a, b, b, c) for a in leading for b in {a, ()} for c in [(), (2,), (2, 1)]]
    for q, k, v, mask in chosen + [everything[i] for i in rng.choice(len(everything), 40)]:
        arrays = [values(shape, seed=rng) for shape in [(*q, 3, 5), (*k, 5, 4), (*v, 4, 6), (*mask, 1, 4)]]
        text, _ = raised(traced(attend, *arrays))
        expected = softmax(np, arrays[0] @ arrays[1] / 3 + arrays[3]) @ arrays[2]
        assert_same(sw.compile(text, "reference")(*arrays), expected)
        if "sw.attention" in text:
            found.add((q, k, v, mask))
    assert {(batch, keys, keys, ()) for batch in leading for keys in (batch, ())} <= found


def test_a_dynamic_size_is_raised_only_when_the_call_shows_that_it_does_not_broadcast():
    text = """!x = tensor<2x?x?xf32>
    func.func @main(%q: tensor<2x3x5xf32>, %k: tensor<2x5x?xf32>, %v: tensor<2x?x6xf32>, %mask: tensor<?xf32>)
        -> tensor<2x?x6xf32> {
      %dots = sw.matmul %q, %k : (tensor<2x3x5xf32>, tensor<2x5x?xf32>) -> !x
      %masked = sw.elementwise %dots, %mask {kind = "add"} : (!x, tensor<?xf32>) -> !x
      %weights = sw.softmax %masked : (!x) -> !x
      %out = sw.matmul %weights, %v : (!x, tensor<2x?x6xf32>) -> tensor<2x?x6xf32>
      func.return %out : tensor<2x?x6xf32>
    }"""
    for shapes in None, [(2, 3, 5), (2, 5, 1), (2, 4, 6), (4,)]:
        after, (note,) = raised(text, shapes)
        assert "sw.attention" not in after and "may broadcast" in note.text
        assert note.location.startswith("<text>:4:")
    assert "sw.attention" in raised(text, [(2, 3, 5), (2, 5, 4), (2, 4, 6), (4,)])[0]


def with_its_maximum(x):
    weights = np.exp(x - (top := x.max(-1, keepdims=True)))
    return weights / weights.sum(-1, keepdims=True), top


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (with_its_maximum, "its max, exp or sum has another user"),
        (lambda x: (sw.softmax(x @ x) @ x, x @ x), "the scores have a second user"),
        (lambda x: (sw.softmax(x @ x) @ x, sw.softmax(x @ x)), "the softmax has a second user"),
        (lambda x: x @ sw.softmax(x @ x), "not the left operand"),
        (lambda x: sw.softmax((x @ x).reshape(2, 8)) @ x.reshape(8, 2), "a reshape mixes"),
        (lambda x: x @ (x.astype(np.int8) * x), "not one for the tensor"),
    ],
)
def test_a_near_miss_says_why(function, why):
    text, (note,) = raised(traced(function, values((4, 4))))
    assert "sw.attention" not in text and "sw.qmatmul" not in text and "plain" not in text
    assert why in note.text


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.exp(x - x.max(-1)) / np.exp(x - x.max(-1)).sum(-1, keepdims=True),
        lambda x: np.exp(x - x.max(-1, keepdims=True)) / np.exp(x - x.max(-1, keepdims=True)).sum(-1),
        lambda x: np.exp(x - (x * 2).max(-1, keepdims=True)) / np.exp(x).sum(-1, keepdims=True),
        lambda x: np.where(np.any(x == -np.inf, -1, keepdims=True), 0, softmax(np, x)),
    ],
)
def test_what_only_looks_like_a_softmax_keeps_its_meaning(function):
    x = values((4, 4))
    x[1, 2] = x[2] = -np.inf
    assert_same(sw.compile(raised(traced(function, x))[0], "reference")(x), function(x))


@pytest.mark.parametrize("backend", ["native", "numpy", "reference"])
def test_a_raised_softmax_of_minus_infinity_is_nan(backend):
    x = np.float32([[1, 2, -np.inf], [-np.inf] * 3])
    text, _ = raised(traced(lambda x: softmax(np, x), x))
    assert "sw.softmax" in text
    assert_same(sw.compile(text, backend)(x), softmax(np, x))


def test_new_ops_keep_the_line_of_the_first_product():
    module = read_module(traced(with_numpy(spellings.flattened), *arguments()))
    first = next(op for op in module.walk() if op.name == "sw.matmul")
    run_pipeline(module, stop=PlanPass)
    assert [location_of(op) for op in module.walk() if op.name == "sw.attention"] == [location_of(first)]


def floats(w):
    return w.astype(np.float32)


DEQUANTIZED = {
    "by tensor": lambda w, s, z: (floats(w) * s[0, 0]).T,
    "by a number": lambda w, s, z: (0.25 * (floats(w) - 3)).T,
    "by output": lambda w, s, z: ((floats(w) - floats(z[:, :1])) * s[:, :1]).T,
    "by output, transposed": lambda w, s, z: (floats(w).T - floats(z[:, 0])) * s[:, 0],
    "subtracted as integers": lambda w, s, z: (floats(w.astype(np.int32) - z[0, 0]) * s[:, :1]).T,
    "by group": lambda w, s, z: ((floats(w).reshape(6, 3, 4) - z[..., None]) * s[..., None]).reshape(6, 12).T,
    "by group, transposed": lambda w, s, z: (floats(w.T.reshape(3, 4, 6)) * s.T[:, None]).reshape(12, 6),
    "repeated": lambda w, s, z: ((floats(w) - np.repeat(floats(z), 4, 1)) * np.repeat(s, 4, 1)).T,
    "a short last group": lambda w, s, z: (floats(w) * np.repeat(s, 5, 1)[:, :12]).T,
}


@pytest.mark.parametrize("name", DEQUANTIZED)
def test_dequantized_weights_become_a_quantized_product(name):
    def product(x, w, scales, zero_points):
        return x @ DEQUANTIZED[name](w, scales, zero_points)

    arrays = values((2, 3, 12)), values((6, 12), "ui8"), values((6, 3)), values((6, 3), "ui8", seed=1)
    text, notes = raised(traced(product, *arrays))
    assert "sw.qmatmul" in text and "sw.elementwise" not in text, notes
    assert_same(sw.compile(text, "reference")(*arrays), product(*arrays), 1e-3)


def test_zero_points_that_wrap_are_not_dequantization():
    def product(x, w, zero_point):
        return x @ (floats(w - zero_point) * np.float32(0.5))

    arrays = values((3, 12)), values((12, 6), "ui8"), np.uint8(200)
    assert_same(sw.compile(raised(traced(product, *arrays))[0], "reference")(*arrays), product(*arrays), 1e-3)
