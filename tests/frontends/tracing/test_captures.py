"""What a function reaches besides its arguments has its current value at every call."""

import gc
import types
import weakref
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from support import BF16, held_arrays, values

import shapewise as sw

X = values((3, 4))
GAIN = 2
settings = types.ModuleType("settings")


def jit(function):
    return sw.jit(function, backend="reference")


def assert_follows(function, changes):
    traced = jit(function)
    for change in (lambda: None, *changes):
        change()
        for x in (X, X[:2]):
            np.testing.assert_allclose(traced(x), function(x), rtol=1e-5, atol=1e-6)


def read_only(array):
    array.flags.writeable = False
    return array


USES = {
    "whole": lambda x, b: x + b[0] + x @ b,
    "views": lambda x, b: x * np.broadcast_to(b[1], x.shape) + b.T[::-1][0] + np.split(b, 4)[3],
    "untraceable views": lambda x, b: x + b.diagonal() + b.reshape(-1, order="F")[:4],
    "computed": lambda x, b: x @ b + x @ np.cos(b) + np.asarray(b)[0] * 2,
    "numbers": lambda x, b: x @ b * float(b.max()) + b[0, 0],
    "branches": lambda x, b: x @ b if b[0, 0] > 0 else -x,
    "other types": lambda x, b: x + b.astype(np.float16)[0] + np.array(b)[1],
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, BF16])
@pytest.mark.parametrize("use", USES)
def test_an_array_that_is_changed_in_place(use, dtype):
    b = values((4, 4), seed=1).astype(dtype)
    assert_follows(lambda x: USES[use](x, b), [partial(np.negative, b, out=b), partial(b.fill, 3)])


def test_a_read_only_view_of_an_array_that_changes():
    b = values((4, 4))
    view = read_only(b[:])
    assert_follows(lambda x: x @ view, [partial(b.fill, 3)])


@pytest.mark.parametrize("use", ["whole", "computed"])
def test_a_read_only_array_that_changes(use):
    b = values((4, 4))
    earlier_view = b[1]

    def thaw_change_and_freeze():
        b.flags.writeable = True
        b[2, 3] += 5
        read_only(b)

    read_only(b)
    assert_follows(lambda x: USES[use](x, b), [thaw_change_and_freeze, partial(earlier_view.fill, 2)])


def test_an_array_that_is_reshaped_in_place():
    b = values((1, 4))
    function = jit(lambda x: x[0] + b)
    function(X)
    b.shape = (4, 1)
    np.testing.assert_allclose(function(X), X[0] + b)


def scaled(x):
    return x * GAIN


class Layer:
    shift = 0

    def __init__(self):
        self.pos, self.parts = 1, {"w": [values((4, 4))], "pair": (1, values(4))}

    @property
    def bias(self):
        return self.parts["pair"][1] + self.shift

    def __call__(self, x):
        return scaled(x) @ self.parts["w"][-1] + self.pos + self.bias


def test_names_that_are_bound_anew(monkeypatch):
    layer, b = Layer(), values(4)
    monkeypatch.setattr(settings, "power", 2, raising=False)

    def rebind(new):
        nonlocal b
        b = new

    changes = [
        partial(rebind, values(4, seed=1)),
        partial(rebind, values((1, 1), seed=2)),
        partial(rebind, 7),
        partial(monkeypatch.setitem, globals(), "GAIN", 2.5),
        partial(setattr, settings, "power", 3),
        partial(setattr, layer, "pos", 5),
        partial(monkeypatch.setattr, Layer, "shift", 1),
        partial(setattr, layer, "shift", 2),
        partial(layer.parts["w"].append, read_only(values((4, 4), seed=3))),
        partial(layer.parts["w"].__setitem__, 1, read_only(values((4, 4), seed=4))),
        partial(layer.parts.update, pair=(1, values(4, seed=5))),
        partial(monkeypatch.setattr, Layer, "bias", 0),
    ]
    assert_follows(lambda x: layer(x) + b + x**settings.power, changes)


def test_attributes_that_appear_and_items_that_move():
    class Derived(Layer):
        pass

    layer, first, second = Derived(), [1, 2], [3]
    assert_follows(layer, [partial(setattr, Derived, "shift", 4)])
    assert_follows(lambda x: x * hasattr(layer, "extra"), [partial(setattr, Derived, "extra", 0)])
    assert_follows(lambda x: x * hasattr(layer, "own"), [partial(setattr, layer, "own", 0)])
    assert_follows(lambda x: x * sum(first) + sum(second), [lambda: second.insert(0, first.pop())])


def test_slots_defaults_and_partial_functions():
    @dataclass(slots=True)
    class Holder:
        b: np.ndarray

    a, c, holder = values(4), values(4, seed=1), Holder(values(4, seed=2))

    def add(first, x, last=c):
        return x + first * 2 + last + holder.b

    changes = [partial(a.fill, 1), partial(c.fill, 2), partial(setattr, holder, "b", np.float32(3))]
    assert_follows(partial(add, a), changes)
    assert type(add.__defaults__[0]) is np.ndarray


def test_a_function_that_changes_what_it_reads_runs_at_every_call():
    class Stream:
        pos = 0

        def step(self, x):
            self.pos += len(x)
            return x + self.pos

    stream = Stream()
    step = jit(stream.step)
    for stream.pos in (0, 0):
        assert [step(X * 0)[0, 0] for _ in range(3)] == [3, 6, 9]


def test_an_array_that_is_only_computed_with_needs_no_second_trace():
    seen, holder = [], types.SimpleNamespace(w=values((2, 4, 4)), unread=0)

    @jit
    def function(x, ids):
        seen.append(x)
        return x @ holder.w[1].T + holder.w[ids, 0]

    for seed in range(3):
        holder.w, holder.unread = values((2, 4, 4), seed=seed), seed
        np.testing.assert_allclose(function(X, np.int64(1)), X @ holder.w[1].T + holder.w[1, 0], atol=1e-5)
    assert len(seen) == 1


def test_equal_arguments_of_other_types_inside():
    @dataclass(frozen=True)
    class Options:
        gain: object

    x = np.int8([100, -7])
    function, of_set = jit(lambda x, options: x * options.gain), jit(lambda x, gains: x * min(gains))
    for gain in (3, 3.0, True, 1):
        assert function(x, Options(gain)).tolist() == of_set(x, frozenset([gain])).tolist() == list(x * gain)


def test_a_mod_reads_a_module_and_an_object(monkeypatch):
    q, layer = values((1, 2, 3, 4)), types.SimpleNamespace(slopes=np.float32([1, 2]))
    distance = np.float32(np.arange(3) - np.arange(3)[:, None])

    def mod(score, b, h, i, j):
        return score + settings.gain * layer.slopes[h] * (j - i)

    for gain in (1.0, -1.0):
        monkeypatch.setattr(settings, "gain", gain, raising=False)
        layer.slopes *= 0.5
        expected = jit(sw.attention)(q, q, q, gain * layer.slopes[:, None, None] * distance)
        np.testing.assert_allclose(sw.attention(q, q, q, score_mod=mod), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["writable", "read-only", "computed"])
def test_a_matrix_is_held_once_for_all_row_counts(kind):
    w = read_only(values((256, 512))) if kind == "read-only" else values((256, 512))
    with held_arrays() as held:
        function = sw.jit(lambda x: x @ (-w if kind == "computed" else w), threads=1)
        for rows in (1, 2, 3):
            function(np.ones((rows, 256), np.float32))
        assert held() < (1.5 if kind == "computed" else 0.5) * w.nbytes


def test_an_object_with_a_jitted_method_is_freed():
    class Model:
        def __init__(self):
            self.w, self.b = read_only(values((4, 4))), values(4)

        @jit
        def forward(self, x):
            return x @ self.w + self.b

    model = Model()
    np.testing.assert_allclose(model.forward(X), X @ model.w + model.b, atol=1e-5)
    parts = list(map(weakref.ref, (model, model.w, model.b)))
    del model
    gc.collect()
    assert [part() for part in parts] == [None] * 3
