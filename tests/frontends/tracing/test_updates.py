"""An update in place shows in every alias, and in nothing else."""

import numpy as np
import pytest
from support import values

import shapewise as sw

TABLE = values((3, 4))


def through_views(x, y):
    h = x * 2
    rows, column, flat, turned = h[:2], h[1:, -1], h.reshape(-1), np.moveaxis(h[None], 0, -1)
    rows *= 0
    column += 1
    flat[::5] -= 3
    np.flip(h, 1)[:, 0] = y[:, 0]
    h.T[::-2] **= 2
    left, right = np.split(h, 2, 1)
    left += right
    return h, rows, column, flat, turned


def not_through_copies(x, y):
    h, equal = x * 2, x * 2
    copies = h.copy(), h.astype(np.float32), +h, h.flatten(), h[[0, 1]], np.tile(h, 1), h[0, 0]
    total = scalar = h.sum()
    h += 1
    total += 1
    return h, equal, total, scalar, *copies


def add(x, y):
    x += y
    return x


def on_arguments(x, y):
    add(x[1:], y[0])
    np.maximum(y, 0, out=y)
    return x + y


def in_a_callee(x, y):
    h = x + 1
    same = sw.jit(add, inline=False)(h, y) if type(x) is not np.ndarray else add(h, y)
    same *= 2
    return h


def keeping_the_type(x, y):
    h = x.astype(np.float16)
    h += y
    return h


@pytest.mark.parametrize(
    ("backend", "axes"),
    [("reference", []), ("reference", [0]), pytest.param("native", [0], marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(
    "function", [through_views, not_through_copies, on_arguments, in_a_callee, keeping_the_type]
)
def test_as_numpy(function, backend, axes):
    traced = sw.jit(function, backend=backend, dynamic={"x": axes, "y": axes}, threads=1)
    for rows in (3, 3, 2):
        ours, theirs = (values((2, rows, 4)) for _ in range(2))
        results, expected = traced(*ours), function(*theirs)
        for result, right in zip((*results, ours), (*expected, theirs), strict=True):
            assert result.dtype == right.dtype
            np.testing.assert_allclose(result, right, rtol=1e-5, atol=1e-6)


def after_a_reshape_that_may_copy(x, y):
    h = x.T * 2
    flat = h.reshape(-1)
    flat += 1
    return h


@pytest.mark.parametrize(
    ("function", "second", "message"),
    [
        (add, lambda x: x, "share no memory"),
        (lambda x, y: add(y, x), lambda x: np.broadcast_to(x + 1, x.shape), "must be writable"),
        (lambda x, y: add(x.astype(np.int32), y), np.copy, "int32 cannot hold"),
        (lambda x, y: add(np.broadcast_to(x + 1, x.shape), y), np.copy, "read-only"),
        (lambda x, y: add(np.asarray(TABLE, like=x)[1:], y[0]), np.copy, "captured array is read-only"),
        (lambda x, y: add(x[0], y), np.copy, "rank 2"),
        (after_a_reshape_that_may_copy, np.copy, "may or may not have copied"),
    ],
)
def test_an_update_that_cannot_be_followed_is_refused(function, second, message):
    x = values((3, 4))
    with pytest.raises(sw.ShapewiseError, match=rf"test_updates.py:\d+:\d+: error: .*{message}"):
        sw.jit(function, backend="reference")(x, second(x))
    assert np.array_equal(x, values((3, 4)))
