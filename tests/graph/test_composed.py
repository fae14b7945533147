"""NumPy's less common spellings, and rows of equal values."""

import numpy as np
import pytest

import shapewise as sw

X = np.random.default_rng(0).standard_normal((3, 4, 4), np.float32)


def by_keyword(x):
    np.transpose(a=x[0])[1] += 1
    np.flip(m=x[1])[0] = 7
    return x


def through_rank_0(x):
    corner = x[0, 0, 0, ...]
    corner += 1
    x[0] *= 2
    return corner, x


def diagonals_follow(x):
    views = np.einsum("iij->ij", x[:, 1:]), np.einsum("ijk->kji", x), x.diagonal(1), np.einsum("ijk->i", x)
    x += 1
    return views


def with_out(x):
    y = np.empty_like(x[0])
    np.sum(x, 0, out=y)
    np.clip(x, 0, 1, out=x)
    x.max(1, out=y[:3])
    return y, np.concatenate([x[0, :2], x[1, :2]], out=x[2]), x.mean(0, out=None)


SPELLINGS = [
    by_keyword,
    through_rank_0,
    diagonals_follow,
    with_out,
    lambda x: (x.reshape(6, -1, order="F"), x.flatten("F"), x.copy("F"), np.ravel(x.T, order="F")),
    lambda x: (np.pad(x, 1, mode="constant"), np.pad(x, 1, "constant", constant_values=2)),
    lambda x: ((x * 60).astype(np.int8).clip(-200, 255), np.clip(abs(x * 50).astype(np.uint8), -1, 9)),
    lambda x: (np.tensordot(x, x, ([0, 2], [0, 1])), np.tensordot(x, x[0]), np.outer(np.ones(2), x[0])),
    lambda x: (
        np.roll(x, -1, 0),
        np.diff(x, axis=0),
        x.diagonal(0, 0, 2),
        x.prod((0, 2)),
        np.linalg.norm(x, axis=0),
    ),
]


@pytest.mark.parametrize("function", SPELLINGS)
@pytest.mark.parametrize("dynamic", [{}, {"x": [0]}], ids=["static", "dynamic"])
def test_spelling(function, dynamic):
    results = sw.jit(function, backend="reference", dynamic=dynamic)(X.copy())
    for result, right in zip(results, function(X.copy()), strict=True):
        assert result.shape == right.shape
        np.testing.assert_allclose(result, right, 1e-5, 1e-6)


def clears_diagonal(x):
    np.einsum("ii->i", x[0])[:] = 0


def updates_a_fortran_reshape(x):
    x.reshape(-1, order="F")[0] = 1
    return x


def stores_into_numpys_own(x):
    np.zeros(x.shape, np.float32)[1:] = x[1:]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (clears_diagonal, "read-only here"),
        (updates_a_fortran_reshape, "may or may not have copied"),
        (stores_into_numpys_own, "like=x"),
        (lambda x: x.ravel("K"), "only the orders"),
        (lambda x: np.pad(x, 1, "edge"), "only with mode"),
        (lambda x: np.sum(x, 0, out=np.zeros((4, 4))), "out= takes"),
        (lambda x: np.linalg.norm(x[0], 2), "order 2 over 2 axes"),
        (lambda x: np.tensordot(x, x, 1), "tensordot: axes"),
    ],
)
def test_refusal(function, message):
    with pytest.raises(sw.ShapewiseError, match=rf"test_composed.py:\d+.*{message}"):
        sw.jit(function, backend="reference")(X.copy())


def test_a_row_of_equal_values_has_no_variance():
    def statistics(x):
        ones = np.ones(x.shape[1], np.float32)
        return (
            sw.layer_norm(x, ones, 0 * ones),
            x.var(1),
            x - x.mean(1, keepdims=True),
            x - x.mean(1)[:, None],
            x.T.copy().std(0),
        )

    for result in sw.jit(statistics)(np.float32([[100.7], [1000.1], [-3e7]]).repeat(4099, 1)):
        assert not result.any()
