"""Stencils by overlapped tiles give NumPy's answer, whatever the tiles."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from support import values

import shapewise as sw


def with_halos(used, **blocks):
    def choose(problem, target, candidates):
        best = next((candidate for candidate in candidates if candidate.kernel == "halo"), candidates[0])
        used.append(best.kernel)
        return best.replace(**blocks) if best.kernel == "halo" else best

    return SimpleNamespace(choose=choose, fuse=lambda fusion, target: True)


def random_stencil(seed, rank):
    rng, steps = random.Random(seed), []
    for _ in range(rng.randint(1, 3)):
        reach = [rng.randint(0, 2) for _ in range(rank - 1)] + [rng.randint(1, 3)]
        corners = [[0] * rank, reach, [rng.randint(0, n) for n in reach]]
        windows = [tuple(slice(at, at - n or None) for at, n in zip(corner, reach)) for corner in corners]
        steps.append((windows, rng.randrange(3)))

    def function(x, gain):
        y = np.tanh(x * gain)
        for windows, which in steps:
            a, b, c = (y[window] for window in windows)
            y = [a + b * c, np.where(a > b, c, a - b), np.maximum(a, b).astype(np.float16) + c][which]
        return y, y > 0

    return function


def assert_right(function, arrays, backend, blocks, **options):
    results = sw.jit(function, policy=with_halos(used := [], **blocks), backend=backend, **options)(*arrays)
    assert "halo" in used
    np.testing.assert_allclose(results[0], function(*arrays)[0], atol=2e-3)
    np.testing.assert_array_equal(results[1], results[0] > 0)


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 24))])
def test_a_random_stencil(seed):
    rng = random.Random(seed)
    shape = [rng.randint(8, 12) for _ in range(seed % 3)] + [rng.randint(11, 70)]
    blocks = {"block_rows": rng.choice([1, 3, 32]), "block_columns": rng.choice([1, 5, 16, 256])}
    arrays = values(shape, seed=seed), values(rng.choice([shape, shape[-1:], (*shape[:-1], 1)]))
    for backend in ("numpy", "native"):
        assert_right(random_stencil(seed, len(shape)), arrays, backend, blocks)


def test_sizes_may_be_dynamic():
    def smoothed(x):
        y = np.exp(x)
        y = y[:-2, 1:] + y[2:, :-1]
        return y, y > 0

    jitted = sw.jit(smoothed, policy=with_halos(used := [], block_rows=4), dynamic={"x": [0, 1]})
    for shape in ((40, 300), (3, 2), (2, 9), (7, 33)):
        np.testing.assert_allclose(jitted(x := values(shape))[0], smoothed(x)[0], rtol=1e-5)
    assert "halo" in used


def test_a_value_of_broadcast_inputs_alone_is_held_without_their_missing_axes():
    def function(row):
        y = np.exp(np.broadcast_to(row, (9, 20)))
        y = y[1:, 1:] - y[:-1, :-1]
        return y, y > 0

    assert_right(function, [values((20,))], "numpy", {"block_rows": 3, "block_columns": 8})
