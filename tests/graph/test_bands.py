"""Masks and distances that NumPy works out from positions become ops, and attention stores none of them."""

import numpy as np
import pytest
from support import EXECUTORS, values

import shapewise as sw
from shapewise.mlir import read_module
from shapewise.passes.lower_to_tiles import LowerToTilesPass
from shapewise.passes.pipeline import run_pipeline

ROWS, KEYS = 130, 150


def apart():
    return np.arange(ROWS)[:, None] - np.arange(KEYS)


def bumped():
    distance = apart()
    distance[7, 9] += 1
    return distance


OF_POSITIONS = {
    "a triangle": lambda: np.tri(ROWS, KEYS, 3),
    "a band": lambda: abs(apart()) < 9,
    "a difference": apart,
    "a distance": lambda: np.float32(abs(apart() + 4)),
    "a clipped distance": lambda: 3 * np.clip(apart(), -5, 40).astype(np.int32),
    "a steep one": lambda: np.float64(apart() * 100_000),
}
OTHERS = {
    "three bends": lambda: abs(np.clip(apart(), -5, 40)),
    "fractions": lambda: apart() / 3,
    "a negative zero": lambda: -np.float32(abs(apart())),
    "one element off": bumped,
}


@pytest.mark.parametrize("name", OF_POSITIONS | OTHERS)
def test_a_matrix_becomes_ops_only_if_they_give_it_exactly(name):
    matrix, ones = (OF_POSITIONS | OTHERS)[name], np.ones((ROWS, KEYS), np.float32)
    function = sw.jit(lambda x: x * matrix())
    assert ("sw.iota" in function.ir(ones)) == (name in OF_POSITIONS)
    assert function(ones).tobytes() == np.float32(matrix()).tobytes()


def test_a_captured_distance_is_read_at_each_call():
    distance, ones = np.float32(apart()), np.ones((ROWS, KEYS), np.float32)
    function = sw.jit(lambda x: x * distance)
    function(ones)
    distance[7, 9] = 0.5
    np.testing.assert_array_equal(function(ones), distance)


SCORES = {
    "a window": lambda s, slopes: np.where((apart() >= 0) & (apart() < 20), s, -np.inf),
    "two triangles": lambda s, slopes: np.where(np.triu(np.tril(np.ones_like(s[0, 0])), -9) > 0, s, -np.inf),
    "alibi": lambda s, slopes: np.where(apart() >= 0, s - abs(slopes) * apart(), -np.inf),
    "alibi both ways": lambda s, slopes: s - abs(slopes) * abs(apart()),
}


@pytest.mark.parametrize("name", SCORES)
def test_attention_computes_them_in_its_mods(name):
    def attention(q, k, v, slopes):
        scores = SCORES[name](q @ k.mT, slopes)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    shapes = (2, 3, ROWS, 8), (2, 3, KEYS, 8), (2, 3, KEYS, 8), (3, 1, 1)
    arrays = [values(shape, seed=seed) for seed, shape in enumerate(shapes)]
    for backend in EXECUTORS:
        function = sw.jit(attention, policy="fused", backend=backend)
        np.testing.assert_allclose(function(*arrays), attention(*arrays), atol=2e-5)
    module = read_module(function.ir(*arrays))
    run_pipeline(module, "fused", stop=LowerToTilesPass)
    assert "sw.attention" in str(module) and f"{ROWS}x{KEYS}x" not in str(module)
