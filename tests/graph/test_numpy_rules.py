"""Traced NumPy code gives what NumPy gives, with static and with dynamic sizes."""

import numpy as np
import pytest
from support import BF16, values

import shapewise as sw

TABLE = values((7, 4), seed=5)
# x is f32 [n, 3, 4], y is f32 [n, 1, 4], i is i32 [n, 3] in -3..2.
CASES = {
    "arithmetic": lambda x, y, i: (-x + y * 2 - 1 / (abs(y) + 1), np.maximum(x, 0), np.minimum(x, y)),
    "functions": lambda x, y, i: np.exp(x) + np.log(x * x + 1) * np.tanh(y) - np.sin(x) * np.cos(y),
    "powers": lambda x, y, i: (x**2, x**3, abs(x) ** 0.5, (x * x + 1) ** -1.5, 2**x, i**5, np.square(i)),
    "rounding": lambda x, y, i: (np.floor(x), np.ceil(x), x.round(), x.clip(-0.5, 0.5), np.clip(i, 0, None)),
    "logic": lambda x, y, i: ((x > 0) & ~(y <= 0.5) | (x == y), np.logical_xor(i, i > 1), (i > 0) + (i < -1)),
    "where": lambda x, y, i: (np.where(x > y, x, -np.inf), np.where(i > 0, 1, 2), np.where(i, 0.5, i)),
    "integers": lambda x, y, i: (i // 2, i % 2, 7 - i * i, i / 2, i * 0.5, i & 5, (x * 3).astype(np.int8)),
    "promotion": lambda x, y, i: (
        x.astype(np.float16) * 2,
        x.astype(np.float16) + y,
        i.astype(np.uint8) + i.astype(np.int8),
        x[..., 0] + i,
        (i > 0) * 3,
        x.astype(np.float16) * np.float32(2),
    ),
    "sums": lambda x, y, i: (x.sum(), x.sum(0), x.sum((0, 2), keepdims=True), i.sum(1), (x > 0).sum(-1)),
    "means": lambda x, y, i: (
        x.mean(0),
        np.mean(x, axis=(1, 0)),
        i.mean(),
        x.var(-1),
        x.std(0, keepdims=True),
    ),
    "extremes": lambda x, y, i: (x.max(1), x.min(0), i.min(), i.argmax(1), (x > 1).any(0), (i < 2).all(1)),
    "slices": lambda x, y, i: (
        x[1:],
        x[:-1, ::2],
        x[-1],
        x[..., None, 1:3],
        x[::-1, -2],
        x[1::2, :9],
        x[:, 2:1],
    ),
    "sized slices": lambda x, y, i: (x[: x.shape[0] // 2], x[x.shape[0] // 2 :], x[-2:], x[x.shape[0] - 1]),
    "ids": lambda x, y, i: (x[0][i], x[:, i[0]], x[:, i[0], i[1]], x[[1, 0], :, [0, -1]], x[0, :, i[1]]),
    "take": lambda x, y, i: (np.take(x, i[0], 2), np.take_along_axis(x, i[..., None], 1), np.flip(x, 0)),
    "captured": lambda x, y, i: (np.asarray(TABLE, like=i)[i], x @ TABLE.T, TABLE[:3] - x, x + np.ones(4)),
    "reshapes": lambda x, y, i: (x.reshape(-1, 6), x.reshape(3, x.shape[0], -1), x.T.ravel(), y.squeeze(1)),
    "axes": lambda x, y, i: (x.T, x.transpose(1, 2, 0), np.moveaxis(x, 0, -1).mT, np.expand_dims(i, (0, 2))),
    "joins": lambda x, y, i: (np.concatenate([x, y], 1), np.concatenate([x, x[1:]]), np.stack([i, -i], -1)),
    "splits": lambda x, y, i: (*np.split(x, 2, -1), *np.split(x, [1]), *x[0]),
    "copies": lambda x, y, i: (
        np.broadcast_to(y, x.shape),
        x.repeat(2, 0),
        np.pad(i, ((1, 0), (0, 2))),
        np.pad(y, 1, constant_values=3),
    ),
    "new arrays": lambda x, y, i: (
        np.arange(x.shape[0], like=x),
        np.arange(2, 3 * x.shape[0], 2, like=x),
        np.ones((x.shape[0], 2), np.int32, like=x),
        np.zeros(3, like=x),
        np.ones_like(y),
        np.full(i.shape, 2.5, like=x),
    ),
    "sizes as numbers": lambda x, y, i: (x / x.shape[0], i + x.shape[0] % 2, x * x.size**-0.5),
    "near zero": lambda x, y, i: (
        np.log1p(x * x * 1e-6) * 1e6,
        np.expm1(y * 1e-6) * 1e6,
        np.sign(x),
        np.sign(i),
    ),
    "running": lambda x, y, i: (x.cumsum(), x.cumsum(0), np.cumsum(i, 1), x.argmin(0), i.argmin()),
    "sorts": lambda x, y, i: (x.argsort(), np.argsort(i, 0, "stable"), np.sort(x, None), np.sort(i * 1.5)),
    "triangles": lambda x, y, i: (np.tril(x), np.triu(i, 1), np.tril(i > 0, -1), np.triu(x[0, 0])),
    "tiles": lambda x, y, i: (np.tile(i, 2), np.tile(i, (2, 1, 3)), np.tile(y, (x.shape[0], 1))),
    "integer products": lambda x, y, i: (
        i @ (i.T * 123456789),
        i.astype(np.int8) @ (i[0] * 50).astype(np.int8),
        i[0] @ i[..., None],
        (i > 0) @ (i.T < 0),
    ),
    "einsum": lambda x, y, i: (
        np.einsum("nij,nkj->nik", x, y),
        np.einsum("nij,nij->j", x, y),
        np.einsum("...j,kj", x, TABLE),
        np.einsum("ni,mi", i, i),
        np.einsum("nij,k->kn", x, y[0, 0]),
        np.einsum("nii->n", x[..., :3]),
        np.einsum("i...,i...->...", x, x),
    ),
    "products": lambda x, y, i: (x @ y.swapaxes(1, 2), x[:, 0].T @ y[:, 0], x @ y[0, 0], np.dot(x, y[0, 0])),
}


def inputs(rows):
    ids = np.random.default_rng(rows).integers(-3, 3, (rows, 3), np.int32)
    return values((rows, 3, 4)), values((rows, 1, 4), seed=1), ids


def assert_as_numpy(traced, function, arrays):
    results, expected = traced(*arrays), function(*arrays)
    pairs = zip(results, expected, strict=True) if isinstance(expected, tuple) else [(results, expected)]
    for number, (result, right) in enumerate(pairs):
        assert (result.shape, result.dtype) == (right.shape, "f4" if right.dtype == "f8" else right.dtype), (
            number
        )
        np.testing.assert_allclose(result, right, rtol=2e-5, atol=2e-6, err_msg=f"result {number}")


@pytest.mark.parametrize(
    ("backend", "is_dynamic"),
    [
        ("reference", False),
        ("reference", True),
        pytest.param("numpy", True, marks=pytest.mark.slow),
        pytest.param("native", True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("case", CASES)
def test_as_numpy(case, backend, is_dynamic):
    traced = sw.jit(CASES[case], backend=backend, dynamic=dict.fromkeys("xyi", (0,) * is_dynamic))
    for rows in (5, 2):
        assert_as_numpy(traced, CASES[case], inputs(rows))


@pytest.mark.parametrize("case", CASES)
def test_the_ir_reads_back(case):
    arrays, traced = inputs(5), sw.jit(CASES[case], backend="reference", dynamic=dict.fromkeys("xyi", (0,)))
    program = sw.compile(traced.ir(*arrays), "reference")
    assert [argument.name for argument in program.arguments[:3]] == ["x", "y", "i"]
    if len(program.arguments) == 3:
        assert_as_numpy(program, CASES[case], arrays)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_narrow_floats_are_summed_in_f32(dtype):
    x = np.full((64, 64), 30, dtype)
    mean = sw.jit(lambda x: x.mean(), backend="reference")(x)
    assert (mean.dtype, mean) == (dtype, 30)


def test_equal_ops_are_built_once_and_dead_ones_dropped():
    def function(x, w):
        np.tanh(x + TABLE[0])
        return np.exp(x) ** 2 * np.exp(x) @ w.T

    text = sw.jit(function).ir(TABLE, TABLE)
    assert [text.count(part) for part in ('"exp"', '"mul"', "tanh", "captured")] == [1, 2, 0, 0]
