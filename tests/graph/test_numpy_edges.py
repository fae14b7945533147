"""Every NumPy function that can be traced, against NumPy's own result on the edge values of every type."""

import itertools
import operator
import warnings

import ml_dtypes
import numpy as np
import pytest
from support import BF16

import shapewise as sw
from shapewise.graph.tensor import RULES, Weights

FLOATS = [np.dtype("f4"), np.dtype("f2"), BF16]
TYPES = [*FLOATS, np.dtype(bool), *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))]
MIXED = ["i8 u8", "i1 u1", "i4 f4", "u8 f4", "f2 f4", "f2 i1", "? i2", "u4 i4"]
UFUNCS = sorted((rule for rule in RULES if isinstance(rule, np.ufunc) and not rule.signature), key=str)


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype not in FLOATS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        listed = [low, low + 1, -7, -1, 0, 1, 2, 7, 2**24, 2**24 + 1, high - 1, high]
        return np.array([n for n in listed if low <= n <= high], dtype)
    info = ml_dtypes.finfo(dtype)
    listed = [0, float(info.tiny) * 4, 1e-4, 0.5, 1, 1.5, 2.5, 7, 100, float(info.max), np.inf]
    return np.array([np.nan, *listed, *(-np.float64(listed))]).astype(dtype)


def rows_of(dtype):
    """Each edge value beside ordinary ones, in a seeded order."""
    rng, given = np.random.default_rng(0), edges(dtype)
    rows = rng.integers(0, 3, (len(given), 6)).astype(dtype)
    rows[np.arange(len(given)), rng.integers(0, 6, len(given))] = given
    return rows


# x has a row for each edge value.
OF_ROWS = {
    np.sum: lambda x: x.sum(1),
    np.mean: lambda x: x.mean(1),
    np.var: lambda x: (small(x).var(1), small(x).var(1, ddof=7), x[:, :0].var(1)),
    np.std: lambda x: small(x).std(1, ddof=1),
    np.max: lambda x: (x.max(1), np.amax(x, 0)),
    np.min: lambda x: (x.min(1), np.amin(x, 0)),
    np.argmax: lambda x: (x.argmax(1), x.argmax()),
    np.argmin: lambda x: (x.argmin(1), x.argmin(0)),
    np.any: lambda x: x[:, :2].any(1),
    np.all: lambda x: x[:, :2].all(1),
    np.cumsum: lambda x: x.cumsum(1),
    np.cumprod: lambda x: (np.cumprod(wide32(small(x)), 1), wide32(x[:2, :2]).cumprod()),
    np.prod: lambda x: (wide32(small(x)).prod(1), np.prod(x[:, :0], (0, 1), keepdims=True)),
    np.maximum.accumulate: lambda x: (np.maximum.accumulate(x, 1), np.minimum.accumulate(x)),
    np.diff: lambda x: (np.diff(x), np.diff(x, 2, 0, append=x[:1]), np.diff(x, prepend=x[0, 0])),
    np.roll: lambda x: (np.roll(x, 7), np.roll(x, (1, -2), (0, 1)), np.roll(x, x[0].argmax(), 1)),
    np.diagonal: lambda x: (x.diagonal(), np.diagonal(x, -1), np.diagonal(x, 2, 1, 0), x.diagonal(40)),
    np.trace: lambda x: wide32(small(x)).trace(1),
    np.outer: lambda x: np.outer(x[:2], x[1]),
    np.tensordot: lambda x: [
        np.tensordot(wide32(small(x)), np.ones((6, 2), wide32(x).dtype), n) for n in (0, 1)
    ],
    np.linalg.norm: lambda x: [
        np.linalg.norm(wide32(small(x)) % 1000 if x.dtype.kind in "iu" else wide32(small(x)), *how)
        for how in [(), (2, 1), (1, 0, True), (0, 1), (3, 1), (-np.inf, 1), (1,), (np.inf,), ("fro",)]
    ],
    np.argsort: lambda x: np.argsort(wide(x), None, "stable"),
    np.sort: lambda x: np.sort(wide(x), 0),
    np.clip: lambda x: (x.clip(1, 2), x.clip(2, 1), np.clip(x, x[0], None)),
    np.round: lambda x: x.round() if x.dtype.kind != "b" else x,
    # Releases of ml_dtypes differ on the type of bf16 beside a Python float.
    np.where: lambda x: (np.where(x, x[0], 1), np.where(x, 1 if x.dtype == BF16 else 0.5, x)),
    np.astype: lambda x: [
        x.astype(t) for t in TYPES if t in FLOATS or t.kind == "b" or x.dtype not in FLOATS
    ],
    np.matmul: lambda x: x @ np.eye(6, 3, dtype=x.dtype),
    np.dot: lambda x: np.dot(x, np.ones(6, x.dtype)),
    np.einsum: lambda x: np.einsum("ij,j", wide(x), np.ones(6, wide(x).dtype)),
    np.tril: lambda x: (np.tril(x), np.triu(x, 2)),
    np.pad: lambda x: (np.pad(x, 1), np.pad(x, 1, constant_values=1)),
    np.concatenate: lambda x: (np.concatenate([x, x[:1]]), np.stack([x, x]), np.tile(x, 2), x.repeat(2, 1)),
    np.take: lambda x: (x[[-1, 0]], x.T[::-2], np.take_along_axis(x, np.array([[5, -6]]), 1), np.flip(x)),
    np.full_like: lambda x: (np.zeros_like(x), np.ones_like(x), np.full_like(x, x[0, 0])),
}
ALSO_COVERED = [
    np.amax,
    np.amin,
    np.around,
    np.triu,
    np.stack,
    np.tile,
    np.repeat,
    np.flip,
    np.take_along_axis,
]
ALSO_COVERED += [np.zeros_like, np.ones_like, operator.getitem]
ALSO_COVERED += [np.minimum.accumulate, np.add.accumulate, np.multiply.accumulate]
NEVER_READ_A_VALUE = [np.reshape, np.ravel, np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis]
NEVER_READ_A_VALUE += [np.expand_dims, np.squeeze, np.broadcast_to, np.split, np.copy, np.shape, np.ndim]
NEVER_READ_A_VALUE += [np.asarray, np.array, np.arange, np.full, np.zeros, np.ones, Weights.__getitem__]
NEVER_READ_A_VALUE += [np.empty, np.empty_like]


def small(x):
    """Without floats whose squares overflow, which NumPy sums in their own type and we in f32."""
    return np.where(np.isnan(x) | (abs(x) < 200), x, x[0, 0] * 0) if x.dtype in FLOATS else x


def wide(x):
    """ml_dtypes has no einsum, and sorts NaN as it finds it."""
    return x.astype(np.float32) if x.dtype == BF16 else x


def wide32(x):
    """NumPy rounds each step of these to f16, and we only the last."""
    return x.astype(np.float32) if x.dtype in FLOATS else x


def is_refused_by_design(function, dtypes):
    """What docs/tracing.md leaves out, and what NumPy does on booleans by taking them for int8."""
    common = np.result_type(*(np.float32 if dtype == BF16 else dtype for dtype in dtypes))
    if function in (np.floor_divide, np.remainder):
        return common.kind in "fb"
    if function in (np.power, np.reciprocal):
        return common.kind != "f"
    return common.kind == "b" and function is np.square


def assert_as_numpy(backend, functions, *arrays):
    """One program for all, since compiling takes longer than running."""
    expected = {}
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for name, function in functions.items():
            try:
                expected[name] = function(*arrays)
            except (TypeError, OverflowError):
                with pytest.raises(sw.ShapewiseError):
                    sw.jit(function, backend="reference")(*arrays)
    chosen = {name: functions[name] for name in expected}
    results = sw.jit(lambda *x: {name: f(*x) for name, f in chosen.items()}, backend=backend, threads=1)(
        *arrays
    )
    wrong = []
    for name, given in results.items():
        pairs = zip(given, expected[name]) if isinstance(given, tuple | list) else [(given, expected[name])]
        wrong += [f"{name}: {fault}" for pair in pairs if (fault := fault_of(*pair, arrays))]
    assert not wrong, "\n".join(wrong)


def fault_of(result, right, arrays):
    right, from_integers = np.asarray(right), all(x.dtype not in FLOATS for x in arrays)
    is_f32 = right.dtype == "f8" or (from_integers and right.dtype == "f2" == right.dtype != result.dtype)
    if result.dtype == BF16 and right.dtype == "f4":  # ml_dtypes widens where it lacks a loop
        right = right.astype(BF16)
    if (result.shape, result.dtype) != (right.shape, "f4" if is_f32 else right.dtype):
        return f"{result.dtype}{result.shape}, not {right.dtype}{right.shape}"
    is_right = result == right
    if result.dtype in FLOATS:
        coarse = result.dtype if right.dtype == "f8" else right.dtype
        step = max(float(ml_dtypes.finfo(coarse).eps) * 2, 1e-5)
        with np.errstate(all="ignore"):
            ours, theirs = (x.astype(coarse).astype(float) for x in (result, right))
            is_right = np.isclose(ours, theirs, step, float(ml_dtypes.finfo(coarse).smallest_subnormal), True)
    if not is_right.all():
        at = tuple(np.argwhere(~is_right)[0])
        return f"{result[at]}, not {right[at]}, at {list(map(int, at))}"


def cases(quick, everything):
    """`make test` takes a few on the reference, which checks the rules. CI takes all on machine code too."""
    slow = itertools.product(("reference", "native"), everything)
    return [
        pytest.param(
            backend,
            x,
            marks=[] if backend == "reference" and x in quick else [pytest.mark.slow],
            id=f"{backend}-{x}",
        )
        for backend, x in slow
    ]


def usable(count, *dtypes):
    return {f.__name__: f for f in UFUNCS if f.nin == count and not is_refused_by_design(f, dtypes)}


def test_the_tables_leave_no_function_out():
    assert set(RULES) == {*UFUNCS, *OF_ROWS, *ALSO_COVERED, *NEVER_READ_A_VALUE}


@pytest.mark.parametrize(("backend", "dtype"), cases(TYPES, TYPES))
def test_of_one_value(backend, dtype):
    functions = usable(1, dtype) | {f"** {n}": lambda x, n=n: x**n for n in (0, 2, 3) if dtype.kind != "b"}
    if dtype.itemsize == 8:  # past that, an f64 takes off no exact number of turns
        functions |= {f.__name__: lambda x, f=f: f(x % 2**44) for f in (np.sin, np.cos)}
    if dtype in FLOATS[:2]:
        functions |= {f"** {n}": lambda x, n=n: x**n for n in (-1, 0.5, -0.5, 4, -2)}
    assert_as_numpy(backend, functions, edges(dtype))


PAIRS = [f"{dtype.name} {dtype.name}" for dtype in TYPES] + MIXED


@pytest.mark.parametrize(("backend", "pair"), cases(["float32 float32", "int8 int8", *MIXED[:3]], PAIRS))
def test_of_two_values(backend, pair):
    a, b = map(np.dtype, pair.split())
    functions = usable(2, a, b)
    if "power" in functions and b.kind == "u":  # an exponent is an f32, which cannot be odd past 2^24
        functions["power"] = lambda x, y: x ** (y % 2**24)
    assert_as_numpy(backend, functions, edges(a)[:, None], edges(b))


NUMBERS = [-1, 256, 2**24, 2**63, 16777217.0, 0.1, np.float64(0.1), np.float64(2**31 - 1), np.int64(-1)]


@pytest.mark.parametrize(("backend", "dtype"), cases([np.dtype("u1"), np.dtype("i4")], TYPES[:2] + TYPES[3:]))
def test_beside_a_number(backend, dtype):
    functions = {
        f"{function.__name__} {number!r}": lambda x, function=function, number=number: function(x, number)
        for function in (np.less, np.equal, np.subtract, np.maximum)
        for number in NUMBERS
        if (dtype.kind, number) != ("b", 2**63)  # NumPy refuses even to compare them
    }
    assert_as_numpy(backend, functions, edges(dtype))


@pytest.mark.parametrize(("backend", "dtype"), cases([np.dtype("f4"), np.dtype("i8")], TYPES))
def test_of_rows(backend, dtype):
    assert_as_numpy(backend, {str(rule): function for rule, function in OF_ROWS.items()}, rows_of(dtype))


def test_a_size_is_a_python_int():
    def function(x, small, half):
        n = x.shape[0]
        return small < n, small == n - 246, half * n**-0.5, half + n / 3

    arrays = np.zeros(256, np.float32), np.uint8([10, 200]), np.float16([1, 3])
    results = sw.jit(function, backend="reference", dynamic={"x": [0]})(*arrays)
    for result, right in zip(results, function(*arrays)):
        assert result.dtype == right.dtype and np.array_equal(result, right)


def test_large_numbers_that_numpy_holds_in_float64_cancel():
    def function(x, times, now):
        return x + (now - 1700000000), x + now - 1700000000, times - 1.7e9, times - now, (times * 1).var()

    arrays = np.float32([0.5, 0]), np.int64([1700000003, 1700000001]), np.float64(1700000001)
    np.testing.assert_equal(sw.jit(function, backend="reference")(*arrays), function(*arrays))
