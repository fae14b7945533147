"""Random steps, with random neighbours, against the reference."""

import random

import numpy as np
import pytest
from support import values

import shapewise as sw

SIZES = (1, 2, 5, 17, 70)


def moves(axis, other):
    """Each keeps its argument's shape, and ties some of its axes."""
    return [
        lambda s, x, w: s * 0.5 + x,
        lambda s, x, w: np.tanh(s) * w,
        lambda s, x, w: s - s.mean(axis, keepdims=True) * x,
        lambda s, x, w: np.maximum(s, x.max(axis, keepdims=True)),
        lambda s, x, w: np.roll(s, 1, axis),
        lambda s, x, w: np.flip(s, axis) + x,
        lambda s, x, w: np.take(s, np.arange(s.shape[axis], like=s) // 2, axis),
        lambda s, x, w: np.take_along_axis(s, abs(x).argmax(axis, keepdims=True), axis) + x,
        lambda s, x, w: sw.softmax(s.swapaxes(axis, -1)).swapaxes(axis, -1),
        lambda s, x, w: s.swapaxes(axis, other).reshape(s.shape),
        lambda s, x, w: np.cumsum(s, axis) / s.shape[axis],
        lambda s, x, w: s @ np.tanh(w[..., None] - w) / s.shape[-1],
        lambda s, x, w: (s[..., None, :] @ x[..., None])[..., 0] / s.shape[-1] + x,
        lambda s, x, w: (
            (s.swapaxes(axis, -1)[..., None] * s.swapaxes(axis, -1)[..., None, :]).mean(-2).swapaxes(axis, -1)
        ),
        lambda s, x, w: np.where(x > 0, s, x.astype(np.float16)),
    ]


def case(seed):
    rng = random.Random(seed)
    shape = rng.choice([[rng.choice(SIZES)], rng.choices(SIZES, k=2), rng.choices(SIZES[:-1], k=3)])

    def move():
        return rng.choice(moves(*rng.choices(range(len(shape)), k=2)))

    first, second, third, shown = move(), move(), move(), rng.randrange(len(shape))
    is_swapped, shows_old = rng.random() < 0.3, rng.random() < 0.3

    def function(a, b, x, w):
        def step(state, x):
            a, b = state[::-1] if is_swapped else state
            new = np.tanh(second(first(a, x, w), x, w))
            return (new, np.sin(third(b, x, w)) * 0.5 + a * 0.1), (
                new + a * shows_old if shows_old else new,
                b.sum(shown),
            )

        last, (y, sums) = sw.scan(step, (a, b * 2), np.moveaxis(x * 0.5, -1, 0))
        return *last, np.moveaxis(y, 0, -1) + x, sums

    axes = [axis for axis, size in enumerate(shape) if rng.random() < 0.3]
    dynamic = {"a": axes, "b": axes, "x": [*axes, -1]}
    arrays = [values(size, seed=seed + n) for n, size in enumerate([shape, shape, (*shape, 3), shape[-1:]])]
    return function, dynamic, arrays


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 2)) for n in range(24)])
def test_a_random_scan(seed):
    function, dynamic, arrays = case(seed)
    options = {
        "policy": ["default", "fused", "never"][seed % 3],
        "backend": ["native", "numpy"][seed % 4 == 3],
    }
    results = sw.jit(function, dynamic=dynamic, threads=2, **options)(*arrays)
    for result, right in zip(results, sw.jit(function, backend="reference")(*arrays), strict=True):
        np.testing.assert_allclose(result, right, 1e-3, 1e-4)


def smoothed(x):
    """Two results, of which one keeps the steps first, and a step that reads an input twice."""

    def step(state, row):
        state = 0.9 * state + row - row.mean()
        return state, (state, state > 0)

    last, (states, signs) = sw.scan(step, np.zeros_like(x[:, 0]), x.T)
    return last, states.T * x, signs


ALONG_THE_LAST_AXIS = {
    "between pointwise ops": lambda x: np.tanh(np.cumsum(np.tanh(x) * x[:, :1], -1)),
    "backwards": lambda x: np.maximum.accumulate(x[:, ::-1].astype(np.float16), -1)[:, ::-1],
    "of a condition": lambda x: np.cumsum(x > 0, -1).T,
}


@pytest.mark.parametrize("shape", [(1, 300), (21, 129)])
@pytest.mark.parametrize("kind", ALONG_THE_LAST_AXIS)
def test_steps_that_lie_side_by_side_go_in_blocks(kind, shape):
    function, x = ALONG_THE_LAST_AXIS[kind], np.random.default_rng(0).standard_normal(shape, np.float32)
    np.testing.assert_allclose(sw.jit(function, dynamic={"x": [1]})(x), function(x), atol=1e-4)


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_blocks_of_steps_give_what_steps_that_lie_apart_give(backend):
    x, jitted = (
        np.random.default_rng(0).standard_normal((19, 140), np.float32),
        sw.jit(smoothed, backend=backend),
    )
    for in_blocks, apart in zip(jitted(x), jitted(np.asfortranarray(x)), strict=True):
        np.testing.assert_allclose(in_blocks, apart, atol=1e-4)
