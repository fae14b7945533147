"""A dynamic size acts as the int that it is at each call, whatever the calls before it."""

import itertools
import random

import numpy as np
import pytest

import shapewise as sw
from shapewise.dialects.options import to_attribute
from shapewise.dialects.symbols import Symbol, exact_quotient, formulas, value_of


def formula(rng, depth):
    if not depth:
        return rng.choice(["a0", "a1", str(rng.randint(-5, 9))])
    operation = rng.choice(["+", "-", "*", "//", "%"])
    right = rng.choice([-3, 2, 4, 6]) if operation in "//%" else formula(rng, depth - 1)
    return f"({formula(rng, depth - 1)} {operation} {right})"


def test_symbols_compute_as_ints_do_and_read_back():
    rng = random.Random(0)
    for text in (formula(rng, 3) for _ in range(300)):
        size = eval(text, {name: Symbol.named(name) for name in ("a0", "a1")})
        assert formulas(to_attribute(str(size))) == (size,), text
        for a0, a1 in itertools.product((0, 1, 9), (0, 2, 7)):
            assert value_of(size, {"a0": a0, "a1": a1}) == eval(text), text


def padded(x, y):
    return x if x.shape[0] % 2 == 0 else np.concatenate([x, x[:1] * 0])


@sw.jit(inline=False)
def doubled_if_short(x):
    return x * 2 if x.shape[0] < 4 else x


CASES = {
    "ceilings": lambda x, y: (x + -(-x.size // 4), x + -x.size % 4, x + (y.size - 5) // 2, x + x.size // -3),
    "ratios": lambda x, y: (
        x + x.size // (y.size + 1),
        x + divmod(7, 2)[0] % (y.size + 1),
        x[: abs(y.size - 3)],
    ),
    "branches": lambda x, y: x * 2 if x.size == 1 else x * 3 if x.size > y.size or not y.size else x,
    "padding": padded,
    "widths": lambda x, y: (np.pad(x, (y.size, -x.size % 4)), np.pad(x[:, None], ((1,), (y.size,)))),
    "least": lambda x, y: x[: min(x.size, y.size)] + y[: np.minimum(x.size, y.size)],
    "tails": lambda x, y: (x[-y.size :], x[: -(x.size % 4)], x[y.size - 2 :]),
    "clamps": lambda x, y: (x[:4], x[-3:], x[2:-2], x[5::-2], x[y.size : 1 : -1]),
    "ranges": lambda x, y: np.arange(y.size, x.size, 2, like=x),
    "squeezes": lambda x, y: (x[:, None] * y).squeeze(),
    "callees": lambda x, y: (doubled_if_short(x), doubled_if_short(y)),
}


@pytest.mark.parametrize("backend", ["reference", pytest.param("native", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_every_call_gets_pythons_answer(case, backend):
    function = CASES[case]
    traced = sw.jit(function, backend=backend, dynamic={"x": [0], "y": [0]}, threads=1)
    for n, m in [(9, 2), (9, 0), (1, 1), (0, 3), (4, 7), (2, 2), (8, 5)]:
        x, y = np.arange(1, n + 1, dtype=np.float32), np.arange(m, dtype=np.float32)
        np.testing.assert_equal(traced(x, y), function(x, y), f"at {n} and {m}")


def test_a_sum_of_sizes_divides_its_multiples():
    m, n = Symbol.named("m"), Symbol.named("n")
    for divisor, quotient in itertools.product((n - 1, 7 * n - 7, m * n + m - 3), (4, -m, m * n - n + 2)):
        assert exact_quotient(divisor * quotient, divisor) == quotient
        assert exact_quotient(divisor * quotient + 1, divisor) is None


def test_native_code_rounds_a_quotient_down():
    traced = sw.jit(CASES["ceilings"], dynamic={"x": [0], "y": [0]})
    x, y = np.zeros(9, np.float32), np.zeros(2, np.float32)
    np.testing.assert_equal(traced(x, y), CASES["ceilings"](x, y))


def test_only_another_answer_gives_another_trace():
    seen = []

    def function(x):
        seen.append(x.shape[0] % 2 == 0)
        return x[1:].max(keepdims=True) + x.reshape(-1, 1)[:-1]

    traced = sw.jit(function, backend="reference", dynamic={"x": [0]})
    for n in (2, 3, 40, 41, 6):
        traced(np.ones(n, np.float32))
    assert seen == [True, False]
    with pytest.raises(sw.ShapewiseError, match=r"test_sizes.py:\d+:\d+: error: an axis of size 0"):
        traced(np.ones(1, np.float32))
