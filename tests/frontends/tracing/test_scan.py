"""`sw.scan` against a Python loop."""

import numpy as np
import pytest
from front_door import shapewise

import shapewise as sw

BACKENDS = ["reference", "native", pytest.param("numpy", marks=pytest.mark.slow)]
RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.uniform(-1, 1, shape).astype(np.float32)


def leaves(tree):
    return [leaf for part in tree for leaf in leaves(part)] if isinstance(tree, tuple) else [tree]


def looped(step, state, inputs):
    outputs = []
    for x in zip(*inputs) if isinstance(inputs, tuple) else inputs:
        state, output = step(state, x)
        outputs.append(leaves(output))
    return *leaves(state), *(np.stack(part) for part in zip(*outputs) if part[0] is not None)


def assert_as_looped(step, first, inputs, results):
    found, wanted = [x for x in leaves(results) if x is not None], looped(step, first, inputs)
    assert [x.shape for x in found] == [np.shape(x) for x in wanted]
    for result, right in zip(found, wanted):
        np.testing.assert_allclose(result, right, 1e-4, 1e-5)


def delta_rule(state, x):
    q, k, v, decay, rate = x
    state = state * decay[..., None, None]
    error = v - (state * k[..., None]).sum(-2)
    state = state + k[..., None] * (rate[..., None] * error)[..., None, :]
    return state, (state * q[..., None]).sum(-2)


def delta_rule_by_products(state, x):
    q, k, v = x
    state = state + np.einsum("hk,hv->hkv", k, v - np.einsum("hk,hkv->hv", k, state))
    return state, (q[:, None] @ state)[:, 0]


def selective(state, x):
    u, dt, b, c = x
    state = np.exp(dt[:, None] * RATES) * state + (dt * u)[:, None] * b
    return state, state @ c


def lstm(state, x):
    gates = np.split(np.concatenate([state[0], x], -1) @ WEIGHTS, 4, -1)
    memory = state[1] * sw.silu(gates[0]) + np.tanh(gates[1]) * gates[2]
    return (np.tanh(memory) * gates[3], memory), None


def viterbi(best, x):
    scores = best[:, None] + SQUARE
    return scores.max(0) + x, (scores.argmax(0), sw.softmax(best))


def swapped(state, x):
    a, b, count = state
    return (b.T, a + a.T * x, count + 1), (count, a[::-1, 1:])


RATES, WEIGHTS, SQUARE = -abs(floats(37, 5)), floats(9, 20), floats(7, 7)
CASES = {
    "scalar": (lambda s, x: (s * 0.5 + x, s), np.float32(1), floats(9)),
    "decay": (
        lambda s, x: (s * np.exp(x[0]) + x[1], s.sum(-1)),
        floats(3, 21),
        (floats(5, 3, 1), floats(5, 21)),
    ),
    "delta rule": (
        delta_rule,
        floats(2, 3, 5, 70),
        (*floats(2, 4, 2, 3, 5), floats(4, 2, 3, 70), *floats(2, 4, 2, 3)),
    ),
    "by products": (delta_rule_by_products, floats(3, 6, 19), (*floats(2, 4, 3, 6), floats(4, 3, 19))),
    "selective": (selective, floats(37, 5), (*floats(2, 6, 37), *floats(2, 6, 5))),
    "lstm": (lstm, (floats(3, 5), floats(3, 5)), floats(6, 3, 4)),
    "viterbi": (viterbi, floats(7), floats(5, 7)),
    "backtrace": (lambda at, row: (row[at], at), np.int64(-2), RNG.integers(0, 4, (6, 4))),
    "embedded": (lambda s, i: (s * SQUARE[i], s), floats(3, 7), RNG.integers(-7, 7, (4, 3))),
    "swapped": (swapped, (floats(5, 5), floats(5, 5), np.int32(0)), floats(3)),
    "window": (
        lambda s, x: (np.pad(s[:, 1:], [(0, 0), (0, 1)]) + x, s.reshape(2, 9)),
        floats(6, 3),
        floats(4, 3),
    ),
    "nested": (lambda s, x: (np.maximum.accumulate(s + x, 1), s.prod(0)), floats(3, 5), floats(4, 5)),
    "no state": (lambda s, x: (s, (x > 0, x.astype(np.float16))), (), floats(4, 3)),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_a_scan_is_its_loop(name, backend):
    step, first, inputs = CASES[name]
    results = sw.jit(lambda *given: sw.scan(step, *given), backend=backend)(first, inputs)
    assert_as_looped(step, first, inputs, results)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_is_traced_once_for_any_length_and_sees_outer_values(backend):
    @sw.jit(backend=backend, dynamic={"x": [0, 1]})
    def smoothed(x, rate):
        def step(mean, x):
            mean += (x - mean) * np.tanh(rate)
            return mean, mean

        return sw.scan(step, np.full(x.shape[1], 0.0, like=x), x)

    rate = np.float32(0.3)
    for length, width in [(0, 3), (1, 3), (40, 19)]:
        x = floats(length, width)
        last, means = smoothed(x, rate)
        assert means.shape == x.shape and last.shape == (width,)
        wanted = looped(lambda s, x: (s := s + (x - s) * np.tanh(rate), s), np.zeros(width), x)
        np.testing.assert_allclose(last, wanted[0], 1e-5, 1e-6)
        assert smoothed.ir(x, rate).count("sw.elementwise") == 4


def leaks(x):
    seen = []
    sw.scan(lambda s, x: (seen.append(x) or s, None), x[0], x)
    return seen[0] + 1


def updates_outer(x):
    def step(state, _):
        x[0] = 1
        return state, None

    return sw.scan(step, x[0], x)


MISTAKES = [
    (
        lambda x: sw.scan(lambda s, x: (s + x, s), 0.0, x),
        r"changes its state from float32\[\] to float32\[3\]",
    ),
    (lambda x: sw.scan(lambda s, x: (s + x[0], s), 0, x), r"from int64\[\] to float32\[\]"),
    (lambda x: sw.scan(lambda s, x: ((s, s), s), x[0], x), r"from array to \(array, array\)"),
    (lambda x: sw.scan(lambda s, x: s + x, x[0], x), "must return its next state and its output"),
    (lambda x: sw.scan(lambda s, x: (s, s), x[0], (x, x.T)), "lengths differ: input 0 has 2, input 1 has 3"),
    (lambda x: sw.scan(lambda s, x: (s, s), x, x[0, 0]), "a first axis"),
    (lambda x: sw.scan(lambda s, x: (np.sort(s), s), x[0], x), "cannot sort"),
    (leaks, "belongs to the step of a scan"),
    (updates_outer, "cannot update an outer array"),
]


@pytest.mark.parametrize(("function", "message"), MISTAKES)
def test_a_mistake_has_the_users_line(function, message):
    with pytest.raises(sw.ShapewiseError, match=rf"test_scan.py:\d+:\d+: error: .*{message}"):
        sw.jit(function, backend="reference")(floats(2, 3))


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_index_out_of_range_is_an_error(backend):
    with pytest.raises(sw.ShapewiseError, match=r"out of range|outside"):
        sw.jit(lambda rows: sw.scan(lambda at, row: (row[at], at), 0, rows), backend=backend)(
            np.full((3, 2), 2)
        )


def test_it_works_on_arrays_at_any_length():
    step = CASES["decay"][0]
    for length in (1, 33):
        inputs = floats(length, 3, 1), floats(length, 21)
        assert_as_looped(step, first := floats(3, 21), inputs, sw.scan(step, first, inputs))
    last, outputs = sw.scan(lambda s, x: (s + x, s), 2.5, floats(0))
    assert (last, outputs.shape) == (2.5, (0,))


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_dynamic_axis_that_a_step_sums_may_have_any_size(backend):
    def step(state, x):
        state = state * 0.5 + x * state.mean(-1, keepdims=True)
        return state, state.reshape(-1)

    scanned = sw.jit(
        lambda first, x: sw.scan(step, first, x), backend=backend, dynamic={"first": [0, 1], "x": [0, 1, 2]}
    )
    for shape in [(3, 2, 5), (2, 3, 300)]:
        assert_as_looped(step, first := floats(*shape[1:]), x := floats(*shape), scanned(first, x))


def neighbours(x, gate):
    step = lambda s, x: (s * x[0] + x[1], s.T)  # noqa: E731
    last, y = sw.scan(step, gate[0] * 2, (np.exp(-abs(gate)), (x * np.arange(19, like=x)).swapaxes(0, 1)))
    return last + 1, np.tanh(y.transpose(2, 0, 1)) * x


@pytest.mark.parametrize(("policy", "kernels"), [("fused", 1), ("never", 10)])
def test_the_policy_decides_what_fuses_with_a_scan(policy, kernels):
    arrays = floats(3, 6, 19), floats(6, 3, 19)
    jitted = sw.jit(neighbours, policy=policy)
    assert min(len(jitted.profile(*arrays)), 10) == kernels
    for result, right in zip(jitted(*arrays), sw.jit(neighbours, backend="reference")(*arrays)):
        np.testing.assert_allclose(result, right, 1e-4, 1e-5)


def test_running_functions_fuse():
    def function(x):
        return np.cumsum(x * x, 1) - x, np.cumprod(1 + x / 8, 0) * 2, np.maximum.accumulate(-x, 1) == -x

    jitted, x = sw.jit(function), floats(37, 300)
    assert [kernel.name for kernel in jitted.profile(x)].count("scan") == 3 >= len(jitted.profile(x)) - 1
    for result, right in zip(jitted(x), function(x)):
        np.testing.assert_allclose(result, right, 1e-5, 1e-5)


@pytest.mark.parametrize("passes", ["sw-pipeline", "sw-lower-to-loops,sw-widen-indices"])
def test_a_stored_cumsum_runs(passes, tmp_path):
    kind = "tensor<?x3x?xf16>"
    body = f"%y = sw.cumsum %x : ({kind}) -> {kind}\nfunc.return %y : {kind}"
    text = f"func.func @main(%x: {kind}) -> {kind} {{\n{body}\n}}"
    (path := tmp_path / "stored.mlir").write_text(text)
    x = floats(2, 3, 40).astype(np.float16)
    lowered = shapewise("opt", path, "-p", passes).out
    assert np.array_equal(sw.compile(lowered)(x), x.cumsum(-1, float).astype(np.float16))


def test_equal_scans_share_their_code():
    x = floats(5, 7)
    np.testing.assert_allclose(
        sw.jit(lambda x: x.cumsum(0).cumsum(0).cumsum(0))(x), x.cumsum(0).cumsum(0).cumsum(0)
    )
