"""A large result's memory is used again, but never while anything refers to it."""

from collections import deque

import numpy as np
import pytest

import shapewise as sw
from shapewise.runtime import results

X = np.arange(2**19, dtype=np.float32).reshape(512, -1)


@sw.jit
def doubled(x):
    return x + x


def test_a_dropped_result_gives_its_memory_to_a_later_one():
    first = doubled(X)
    address = first.ctypes.data
    del first
    others = [np.ones(X.nbytes + 4096, np.uint8) for _ in range(4)]  # malloc would give the place to these
    assert address in [result.ctypes.data for result in [doubled(X) for _ in range(4)]]
    assert all(other.all() for other in others)


@pytest.mark.parametrize(
    "keep",
    [lambda y: y, lambda y: y[3:, ::2].T, lambda y: y.view(np.int32), memoryview, np.from_dlpack],
    ids=["itself", "view", "other type", "memoryview", "dlpack"],
)
def test_what_refers_to_a_result_keeps_it(keep):
    kept = keep(doubled(X))
    for _ in range(8):
        doubled(-X)
    np.testing.assert_array_equal(kept, keep(X + X))


def test_dropped_results_are_used_again_but_never_pile_up(monkeypatch):
    monkeypatch.setattr(results, "_spare", spare := deque())

    def places(*sizes):
        arrays = [results.empty_result((size,), np.dtype(np.uint8)) for size in sizes]
        return {array.ctypes.data for array in arrays}

    assert places(*[2**20] * 48) == places(*[2**20] * 48) and len(spare) == 48
    places(*[2**26] * 6)
    assert sum(map(len, spare)) <= 2**28
    for more in range(20):
        places(2**20 + more)
    assert len(spare) <= 5
