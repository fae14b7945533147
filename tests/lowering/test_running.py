"""Running sums and sorts, at the lengths where their kernels change course."""

import numpy as np
import pytest
from front_door import one_op
from support import EXECUTORS, for_target, laid_out, values

import shapewise as sw

EDGES = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 1e-45, 3e38])


def rows_with_ties(shape, element="f32"):
    rng, x = np.random.default_rng(shape), values(shape, element)
    common = EDGES if element in ("f32", "f16") else x.ravel()[:5]
    with np.errstate(over="ignore"):
        return (
            np.where(rng.random(shape) < 0.3, rng.choice(common, shape).astype(x.dtype), x) if x.size else x
        )


def largest_first(x):
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]


@pytest.mark.parametrize(
    ("backend", "target"),
    [
        ("native", "avx512"),
        pytest.param("native", "neon", marks=pytest.mark.slow),
        pytest.param("numpy", "avx2", marks=pytest.mark.slow),
    ],
)
def test_a_sort_of_any_length_is_stable(backend, target):
    program = sw.compile(
        for_target(one_op("argsort", "?x?xi64", source="?x?xf32"), target), backend, threads=1
    )
    for length in (0, 1, 15, 16, 17, 48, 49, 129, 1000):
        x = rows_with_ties((2, length))
        assert np.array_equal(program(x), np.argsort(x, kind="stable"))


@pytest.mark.parametrize(
    ("backend", "element", "k"),
    [
        ("native", "f32", 8),
        ("reference", "i64", 8),
        *(
            pytest.param(backend, *case, marks=pytest.mark.slow)
            for backend in EXECUTORS
            for case in [("f16", 50), ("ui32", 1), ("i8", 0), ("ui64", 3), ("i64", 17), ("f32", 129)]
        ),
    ],
)
def test_top_k_takes_the_first_of_a_tie(backend, element, k):
    top_k = sw.jit(lambda x: sw.top_k(x, k), backend=backend, dynamic={"x": [0, 1]}, threads=1)
    for length in (k, k + 24, 300):
        x = rows_with_ties((3, length), element)
        found, positions = top_k(x)
        assert np.array_equal(positions, largest_first(x)[:, :k])
        assert found.tobytes() == np.take_along_axis(x, positions, -1).tobytes()


def test_top_k_on_arrays_and_its_refusals():
    found, positions = sw.top_k(np.float32([1, 3, 2, 3]), 3)
    assert (found.tolist(), positions.tolist()) == ([3, 3, 2], [1, 3, 2])
    for k, message in ((5, "a row of 4 has no first 5"), (-1, "k must be"), (1.5, "k must be")):
        with pytest.raises(sw.ShapewiseError, match=message):
            sw.top_k(np.float32([1, 3, 2, 3]), k)


@pytest.mark.parametrize("backend", ["native", pytest.param("numpy", marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_running_sums_have_numpys_bits_on_short_rows_and_never_fall(backend, layout):
    cumsum = sw.jit(lambda x: x.cumsum(1), backend=backend, dynamic={"x": [0, 1]}, threads=1)
    short, long = laid_out(values((19, 200)), layout), laid_out(np.maximum(values((3, 900)), 0), layout)
    assert np.array_equal(cumsum(short), short.cumsum(1))
    assert (np.diff(cumsum(long)) >= 0).all()
    np.testing.assert_allclose(cumsum(long), long.cumsum(1, float), 1e-6)
