"""Functions that change what they reach, or use what cannot be watched, beside plain NumPy."""

import copy
import functools
import itertools
import operator
import os
import random
import time
import types
import warnings
import weakref
from collections import ChainMap
from datetime import datetime

import numpy as np
import pytest
from support import values

import shapewise as sw

X = values((3, 4))


def jit(function, **options):
    return sw.jit(function, backend="reference", **options)


class State:
    def __init__(self):
        self.n, self.flag, self.pos = 1, False, np.array(0, np.int32)
        self.front, self.back, self.w = values(4, seed=1), values(4, seed=2), values((4, 4), seed=3)
        self.history, self.parts = [1.0], {"pair": (values(4, seed=4), 2)}
        self.rng, self.ticks = np.random.default_rng(0), itertools.count()

    def __truediv__(self, y):
        return y / self.n


STATEMENTS = [
    "y = y + s.pos",
    "y = y @ s.w / 4",
    "y = y + s.w.T[1] - s.front",
    "y = y + s.front * 2 + s.back",
    "n = s.n + 1; y = y * n",
    "y = s / y",
    "y = -y if s.flag else y",
    "y = y + len(s.history)",
    "y = y + s.parts['pair'][0]",
    "y = y + s.rng.standard_normal(4, np.float32)",
    "y = y + next(s.ticks)",
    "s.n += 1",
    "s.pos += 1",
    "s.pos += 2; y = y + s.pos; s.pos -= 2",
    "s.flag = True",
    "s.front[:] = 0.5",
    "s.w[1] *= -1",
    "np.negative(s.back, out=s.back)",
    "s.front, s.back = s.back, s.front",
    "s.parts['pair'] = (s.front[::-1].copy(), s.back)",
    "s.last = s.w[2]",
    "s.history.append(2.0)",
]
FROM_OUTSIDE = [
    "pass",
    "pass",
    "s.n = 3",
    "s.flag = False",
    "s.pos[...] = 0",
    "s.front += 1",
    "s.back = s.back * 2",
    "s.w = s.w.T",
    "s.history.clear()",
]


def method_of(lines):
    scope = {"np": np}
    exec("def step(s, y):\n    " + "\n    ".join([*lines, "return y"]), scope)
    return scope["step"]


def assert_equal_states(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert_equal_states(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_equal_states(*pair)
    elif not isinstance(ours, np.random.Generator | itertools.count):
        assert np.array_equal(ours, theirs)


@pytest.mark.filterwarnings("ignore:.*each call traces it")
@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 300))]
)
def test_an_object_with_state_follows_plain_numpy(seed):
    choices, ours, theirs = random.Random(seed), State(), State()
    programs = [choices.choices(STATEMENTS, k=choices.randint(1, 5)) for _ in range(2)]
    methods = [(method, jit(method)) for method in map(method_of, programs)]
    for _ in range(12):
        (plain, jitted), change = choices.choice(methods), choices.choice(FROM_OUTSIDE)
        for state in (ours, theirs):
            exec(change, {"s": state})
        np.testing.assert_allclose(jitted(ours, X), plain(theirs, X), 1e-4, 1e-4, err_msg=str(programs))
        assert_equal_states(vars(ours), vars(theirs))


@pytest.mark.parametrize("inline", [True, False])
@pytest.mark.parametrize("lines", [["s.n += 1", "y = y * s.n"], ["y = y + s.pos * 2", "s.pos += 1"]])
def test_a_nested_function_with_state(lines, inline):
    ours, theirs, step = State(), State(), method_of(lines)
    inner = sw.jit(step, inline=inline)
    outer = jit(lambda x: inner(ours, inner(ours, x)))
    for _ in range(2):
        np.testing.assert_allclose(outer(X), step(theirs, step(theirs, X)), 1e-5)


def test_a_cache_and_an_offset_that_moves():
    def step(s, x):
        if s.offset == 3:
            s.offset[...] = s.keys[:] = 0
        y = sw.cached_attention(x, x, x, s.keys, s.values, s.offset)
        s.offset += 1
        return y

    keys = np.zeros((4, 1, 1, 4), np.float32)
    ours = types.SimpleNamespace(keys=keys, values=keys.copy(), offset=np.array(0))
    theirs, jitted = copy.deepcopy(ours), jit(step)
    for x in values((5, 1, 1, 1, 4)):
        np.testing.assert_allclose(jitted(ours, x), step(theirs, x), 1e-5)
        assert_equal_states(vars(ours), vars(theirs))


def imports_its_own():
    from secrets import randbits

    return randbits(20)


RNG, DRAW, NUMBERS = random.Random(0), np.random.default_rng(0).random, (n for n in range(9))
SOURCES = {
    "numpy's own generator": lambda: np.random.rand(),
    "a new generator": lambda: np.random.default_rng().random(),
    "a generator's method": lambda: DRAW(),
    "random": lambda: random.random(),
    "an object of random": lambda: RNG.gauss(0, 1),
    "the clock": lambda: time.perf_counter_ns() % 2**24,
    "a clock by itself": lambda clock=time.perf_counter_ns: clock() % 2**24,
    "the date": lambda: datetime.now().microsecond,
    "an iterator": lambda: next(NUMBERS),
    "an import": imports_its_own,
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_random_numbers_and_the_clock_are_new_at_each_call(source):
    function = jit(lambda x: x * 0 + source())
    with pytest.warns(match="each call traces it"):
        assert len({float(function(X)[0, 0]) for _ in range(3)}) == 3


@pytest.mark.filterwarnings("ignore:.*each call traces it")
def test_files_the_environment_and_other_mappings(tmp_path, monkeypatch):
    path, gains = str(tmp_path / "gain.npy"), {}
    chained = ChainMap(gains)
    readers = [lambda: float(np.load(path)), lambda: int(os.environ["GAIN"]), lambda: chained["gain"]]
    functions = [jit(lambda x, read=read: x * read()) for read in readers]
    for gains["gain"] in (2, 3):
        np.save(path, gains["gain"])
        monkeypatch.setenv("GAIN", str(gains["gain"]))
        assert all(np.array_equal(function(X), X * gains["gain"]) for function in functions)


@pytest.mark.filterwarnings("ignore:.*each call traces it")
def test_an_object_that_is_reached_in_a_roundabout_way():
    state = State()
    held, weak, get = np.array([state]), weakref.ref(state), operator.attrgetter("n")
    dispatched = functools.singledispatch(lambda value: 0)
    dispatched.register(int, lambda value: state.n)
    readers = [lambda: held[0].n, lambda: weak().n, lambda: get(state), lambda: dispatched(1)]
    functions = [jit(lambda x, read=read: x * read()) for read in readers]
    for state.n in (2, 3):
        assert [function(np.float32([1]))[0] for function in functions] == [state.n] * 4


def test_a_generator_that_is_not_used_needs_no_second_trace():
    traces, state = [], State()

    @jit
    def dropout(x):
        traces.append(None)
        if state.flag:
            return x * (state.rng.random(4) < np.random.rand())
        return x + state.front

    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            assert np.array_equal(dropout(X), X + state.front)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("s.front = y[0] + s.front", "keeps a traced value"),
        ("s.n += y.sum()", "keeps a traced value"),
        ("s.parts['pair'] = y", "keeps a traced value"),
        ("y = y + s.row; s.w[0] = s.w[0] * 1 + 1; s.flag = s.front", "overlaps another"),
        ("y = y[0, :1].reshape(1, 1, 1, 1); s.attend(y, y, y, s.k, s.v, 0); s.k[:] = 0", "used as an array"),
    ],
)
def test_what_cannot_follow_numpy_is_refused_and_leaves_only_arrays(line, message):
    state = State()
    state.row, state.attend = state.w[0], sw.cached_attention
    state.k, state.v = np.zeros((2, 2, 1, 1, 1), np.float32)
    front, pair = state.front, state.parts["pair"]
    with pytest.raises(sw.ShapewiseError, match=rf"<string>:[12]:\d+: .*{message}"):
        jit(method_of([line]))(state, X)
    assert state.front is front and state.parts["pair"] is pair and state.n == 1
    assert type(state.flag) in (bool, np.ndarray)


def test_a_dict_that_is_an_argument_cannot_be_changed():
    with pytest.raises(sw.ShapewiseError, match="changes a list or dict that is its argument"):
        jit(method_of(["s['n'] += 1"]))({"n": 0}, X)
