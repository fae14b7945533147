"""Every pointwise kind on vectors: exact ones against NumPy's bits, the others against their stated error."""

import math

import numpy as np
import pytest
from built_loops import WAYS, assert_same, every_way, run_built
from support import values

import shapewise as sw
from shapewise.dialects.elements import BOOL, ELEMENTS, F32, FLOATS, element_for, stored_as
from shapewise.dialects.printer import print_module
from shapewise.lowering.loops import elementary
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.pointwise import KINDS, compute, literal, narrow, widen
from shapewise.machine.host import architecture
from shapewise.mlir import read_module
from shapewise.passes.pipeline import run_pipeline

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EXACT = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "floordiv": np.floor_divide, "mod": np.mod},
    **{"max": np.maximum, "min": np.minimum, "neg": np.negative, "abs": np.abs, "round": np.round},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
}
ON_FLOATS = {"div": np.divide, "sqrt": np.sqrt}
ON_BITS = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
# The function, and its relative and absolute error.
ROUNDED = {
    "exp": (np.exp, 5e-7, 1.5e-45),
    "log": (np.log, 2e-7, 0),
    "tanh": (np.tanh, 5e-7, 0),
    "erf": (np.vectorize(math.erf), 5e-7, 0),
    "sin": (np.sin, 0, 2e-7),
    "cos": (np.cos, 0, 2e-7),
}
SPECIAL = [0, -0.0, 1, -1, 0.5, -2.5, 1.5, 3, -7, 0.1, 300, -3e9, 1e19, 3e34, -1e-3, np.inf, -np.inf, np.nan]
STORED = ["f32", "f16", "bf16", "i1", "i8", "ui8", "i16", "ui16", "i32", "ui32", "i64", "ui64"]


def mapped(way, function, results, *arrays):
    """`function` takes a vector of each array, and gives one of each element in `results`."""
    count = len(arrays[0])

    def build(b, *views):
        outs = [temporary(b, (count,), element) for element in results]
        with b.parallel("map", (-(-count // b.lanes),), 1, 1) as (i,):
            at, left = i * b.lanes, count - i * b.lanes
            vectors = [widen(view.raw(at, left), element_for(x, "x")) for view, x in zip(views, arrays)]
            for out, element, vector in zip(outs, results, function(*vectors)):
                out.store(at, narrow(vector, element), left)
        return outs

    outputs = run_built(way, build, *arrays)
    return outputs if len(results) > 1 else [outputs]


def samples(element):
    if element is BOOL:
        return np.array([False, True])
    if element.is_float:
        return np.array(SPECIAL).astype(element.dtype)
    edges = [*element.limits, 0, 1, 2, 7, *([-1, -2, -7] if element.kind == "signed" else [])]
    return np.concatenate([np.array(edges, element.dtype), values(4, element.name)])


def pairs(x):
    return [grid.ravel() for grid in np.meshgrid(x, x)]


def test_the_cases_cover_the_kinds():
    assert set(KINDS) == {*EXACT, *ON_FLOATS, *ON_BITS, *ROUNDED, "pow", "where", "cast"}


@pytest.mark.parametrize("name", ["f32", "f16", "i1", "i8", "ui16", "i32", "ui32", "i64", "ui64"])
def test_exact_kinds(name):
    element = ELEMENTS[name]
    kinds = EXACT | (ON_FLOATS if element.is_float else ON_BITS)
    if element is BOOL:
        kinds = {kind: kinds[kind] for kind in (*ON_BITS, "eq", "ne", "lt", "max", "min", "add", "mul")}
    kinds["where"] = lambda a, b: np.where(a < b, b, a)
    a, b = pairs(samples(element))
    counts = {kind: 1 if kind == "round" else getattr(f, "nin", 2) for kind, f in kinds.items()}
    expected = [function(*(a, b)[: counts[kind]]) for kind, function in kinds.items()]
    results = [element_for(array, "expected") for array in expected]

    def every_kind(x, y):
        for kind, result in zip(kinds, results):
            is_less = compute("lt", (x, y), element, BOOL)
            yield compute(
                kind, (is_less, y, x) if kind == "where" else (x, y)[: counts[kind]], element, result
            )

    for way in WAYS:
        for kind, actual, wanted in zip(kinds, mapped(way, every_kind, results, a, b), expected):
            if kind in ("max", "min"):  # either zero will do
                np.testing.assert_array_equal(actual, wanted)
            else:
                assert_same(actual, wanted, f"{kind} on {way}")


@every_way
def test_float_remainders_are_exact_whatever_the_exponents(way):
    a, b = (np.ldexp(values(999, seed=s), np.random.default_rng(s).integers(-90, 125, 999)) for s in (1, 2))
    assert_same(mapped(way, lambda x, y: [x.remainder(y)], [F32], a, b)[0], np.fmod(a, b))


def cast(x, result):
    if element_for(x, "x") not in FLOATS or result is BOOL or result.is_float:
        return x.astype(np.float32 if result.is_float else result.dtype).astype(result.dtype)
    low, high = result.limits
    return np.array(
        [0 if v != v else int(min(max(v, low), high)) for v in x.astype(float).tolist()], result.dtype
    )


@pytest.mark.parametrize("way", ["numpy", list(WAYS)[1], list(WAYS)[-1]])
def test_casts(way):
    elements = [ELEMENTS[name] for name in STORED]
    arrays = [np.resize(samples(element), len(SPECIAL)) for element in elements]

    def every_cast(*vectors):
        return [compute("cast", [v], source, to) for v, source in zip(vectors, elements) for to in elements]

    actual = iter(mapped(way, every_cast, elements * len(elements), *arrays))
    for x in arrays:
        for result in elements:
            assert_same(next(actual), cast(x, result), f"{x.dtype} to {result}")


@every_way
def test_literals_and_lane_numbers(way):
    cases = [
        (0.0, "f32"),
        (-0.0, "f32"),
        (0.1, "f16"),
        (1e300, "f32"),
        (True, "i1"),
        (False, "i1"),
        (-3, "i8"),
    ]
    cases += [(2**32 - 1, "ui32"), (-(2**63), "i64"), (2**64 - 1, "ui64"), (2**40 + 1, "index")]
    elements = [ELEMENTS[name] for _, name in cases]

    def numbers(x):
        yield x.math.lane_numbers(ELEMENTS["i64"])
        yield from (literal(x.math, number, element) for (number, _), element in zip(cases, elements))

    lanes, *actual = mapped(way, numbers, [ELEMENTS["i64"], *elements], np.zeros(3, np.float32))
    assert lanes.tolist() == [0, 1, 2]
    for array, (number, _), element in zip(actual, cases, elements):
        assert_same(array.view(stored_as(element).dtype), np.full(3, number, stored_as(element).dtype))


@pytest.mark.parametrize("kind", ROUNDED)
def test_the_stated_errors(kind):
    function, relative, absolute = ROUNDED[kind]
    for way in WAYS:
        count = 2**9 if way == "numpy" else 2**15
        spans = [np.linspace(0, end, count) for end in (2, 10, 90, 9000)] + [
            np.geomspace(1e-44 if kind == "log" and architecture() == "x86_64" else 2e-38, 3e38, count)
        ]
        x = np.float32(np.concatenate([*spans, SPECIAL]))
        x = np.concatenate([x, -x])
        (actual,) = mapped(way, lambda x: [compute(kind, [x], F32, F32)], [F32], x)
        exact = function(x.astype(np.float64))
        exact[np.isinf(np.float32(exact))] *= np.inf
        np.testing.assert_allclose(actual, exact, relative, absolute, err_msg=way)
        assert (actual[x == 0] == exact[x == 0]).all()
        assert kind in ("exp", "log") or np.nanmax(abs(actual)) <= 1
        assert kind not in ("tanh", "erf") or (actual[x > 9] == 1).all()


@every_way
def test_the_error_of_a_softmax_exp(way):
    count = 2**12 if way == "numpy" else 2**18
    x = np.float32([np.linspace(-75, 88, count), np.linspace(-1, 1, count)]).ravel()
    x = np.append(np.float32([0, -77, -1e4, -3e38, -np.inf, np.nan]), x)
    (actual,) = mapped(way, lambda x: [elementary.softmax_exp(x)], [F32], x)
    np.testing.assert_array_equal(actual[:6], [1, 0, 0, 0, 0, np.nan])
    assert (abs(actual[6:] / np.exp(x[6:].astype(np.float64)) - 1) <= 3e-7 + 1e-7 * abs(x[6:])).all()


@every_way
def test_powers(way):
    a, b = pairs(np.float32([*SPECIAL, 2, -2, 1.001, 10000, 2**24 + 2, 2**23 + 1]))
    fixed = (2, 3, -1, -2, 0.5)

    def powers(x, y):
        return [compute("pow", [x, x.like(exponent)], F32, F32) for exponent in (y, *fixed)]

    for actual, exponent in zip(
        mapped(way, powers, [F32] * 6, a, b), (b, *(np.full_like(a, e) for e in fixed))
    ):
        exact = np.power(a.astype(np.float64), exponent)
        is_plain = (abs(exact) > 2e-38) & (abs(exact) < 3.4e38)
        bound = 3e-7 * (1 + abs(np.log(abs(exact)))) * abs(exact)
        assert (abs(actual - exact) <= bound)[is_plain].all()
        assert_same(*(np.float32(y * (abs(y) > 2e-38))[~is_plain] for y in (actual, exact)))


@pytest.mark.parametrize("width", [31, 64, 151])
def test_a_long_chain_runs_on_several_vectors_at_once_and_keeps_its_sums_order(width):
    def chain(x):
        return np.tanh(np.exp(x) * x[:, ::-1].astype(np.float16))

    x, total = np.random.default_rng(0).standard_normal((3, width), np.float32), sw.jit(lambda y: y.sum(-1))
    together = sw.jit(lambda x: (y := chain(x), y.sum(-1)))
    module = read_module(together.ir(x))
    run_pipeline(module, "default", 1, "avx2")
    assert f"vector<{32 if width >= 32 else 16}xf32>" in print_module(module)
    y, sums = together(x)
    np.testing.assert_allclose(y, chain(x), atol=1e-6)
    assert np.array_equal(sums, total(y))
