"""Seeded random programs: broadcasts, values with several uses, diamonds, views, and odd and empty sizes."""

import random

import numpy as np
from support import BF16, values

from shapewise.dialects.printer import print_module
from shapewise.dialects.products import GroupedMatmulOp, QMatmulOp
from shapewise.graph import Graph, Size, attention, layers

SIZES = (1, 2, 3, 5, 8, 12, 17, 33, 64, 96)
DYNAMIC_SIZES = (0, 1, 2, 7, 19, 70)
_MOST_ELEMENTS = 20_000


class RandomGraph:
    def __init__(self, seed, steps=None):
        self._has_extremes = seed % 5 == 4
        self.rng = rng = random.Random(seed)
        self.graph, self._arguments, self.constants = Graph(), {}, []
        self.dtype = rng.choice([np.float32] * 6 + [np.float16, BF16])
        leading = [
            rng.choice([*SIZES, "m", "m", "n", "n", 0][:: 1 + axis]) for axis in range(rng.randint(0, 2))
        ]
        self.pool = [self.new([*leading, rng.choice([*SIZES, *SIZES, "n"])])]
        moves = [self.unary, self.binary] * 3 + [self.product, self.reduction, self.view] * 2
        moves += [self.select, self.norm, self.siblings, self.join, self.gather, self.positions, self.attend]
        moves += [
            self.heads,
            self.log_sum,
            self.extreme_place,
            self.experts,
            self.mlp,
            self.batched,
            self.rounded,
        ]
        for _ in range(rng.randint(3, 12))[:steps]:
            x = rng.choice([self.pool[-1], rng.choice(self.pool)])
            y = rng.choice(moves)(x)
            if (
                y is not None
                and y.ndim
                and np.prod([19 if isinstance(n, Size) else n for n in y.shape]) < _MOST_ELEMENTS
            ):
                self.pool.append(y)
        outputs = [self.pool[-1], *rng.sample(self.pool, min(len(self.pool), rng.randint(0, 2)))]
        self.text = print_module(self.graph.finish(outputs).module)

    def inputs(self, seed):
        sizes = dict(zip("mn", random.Random(seed).choices(DYNAMIC_SIZES, k=2)))
        return {
            name: make(
                tuple(eval(str(size), {}, sizes) for size in shape), np.random.default_rng([seed, number])
            )
            for number, (name, (shape, make)) in enumerate(self._arguments.items())
        }

    def new(self, shape, dtype=None, make=None, scale=1.0):
        """An argument. A size that is a formula cannot be declared, so it becomes a 1 that broadcasts."""
        name, dtype = f"x{len(self._arguments)}", dtype or self.dtype
        shape = [(repr(n) if repr(n) in "mn" else 1) if isinstance(n, Size) else n for n in shape]
        self._arguments[name] = (
            shape,
            make or (lambda shape, rng: self._floats(shape, rng, scale).astype(dtype)),
        )
        return self.graph.argument(name, shape, dtype)

    def _floats(self, shape, rng, scale):
        array = np.array(values(shape, seed=rng) * scale)
        if self._has_extremes and scale == 1 and array.size > 8 and rng.random() < 0.4:
            array.flat[rng.integers(array.size)] = rng.choice([np.nan, np.inf, -np.inf, -np.inf])
        return array

    def partner(self, x):
        """Something that broadcasts with x: an earlier value, which makes a diamond, or a new one."""
        fitting = [
            y for y in self.pool if all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1]))
        ]
        if self.rng.random() < 0.6:
            return self.rng.choice(fitting or [x])
        return self.new([self.rng.choice([n, n, 1]) for n in x.shape[self.rng.randint(0, x.ndim) :]])

    def unary(self, x):
        functions = [np.tanh, np.sin, np.negative, np.abs, layers.silu, layers.gelu, lambda x: x * 0.5 + 1]
        functions += [lambda x: np.exp(-abs(x)), lambda x: np.sqrt(x * x + 1), lambda x: np.maximum(x, 0)]
        return self.rng.choice([*functions, lambda x: x.astype(np.float16).astype(x.dtype)])(x)

    def binary(self, x):
        functions = [np.add, np.add, np.subtract, np.multiply, np.minimum, lambda a, b: a / (b * b + 1)]
        return self.rng.choice(functions)(*self.rng.sample([x, self.partner(x)], 2))

    def select(self, x):
        return np.where(self.new(x.shape[-2:]) > 0, x, self.rng.choice([0.25, self.partner(x)]))

    def reduction(self, x):
        axis = self.rng.choice([-1, -1, self.rng.randrange(x.ndim)])
        if isinstance(x.shape[axis], Size) or not x.shape[axis]:
            reduced = x.sum(axis, keepdims=True) * 0.25
        else:
            reduced = self.rng.choice([np.mean, np.max, np.min])(x, axis, keepdims=True)
        return self.rng.choice([reduced, reduced.squeeze(axis), x - reduced])

    def norm(self, x):
        gain = self.new(x.shape[-1:])
        return self.rng.choice(
            [layers.softmax(x), layers.rms_norm(x, gain), layers.layer_norm(x, gain, gain, 0.1)]
        )

    def product(self, x, columns=None):
        depth, columns = x.shape[-1], columns or self.rng.choice(SIZES)
        if isinstance(depth, Size) or not depth or (x.ndim > 1 and self.rng.random() < 0.15):
            return x @ x.mT * 0.25 if x.ndim > 1 else None
        first = len(self._arguments)
        if self.rng.random() < 0.4:
            w = self.new([columns, depth], np.int8, lambda shape, rng: values(shape, "i8", rng))
            y = self.graph.add(QMatmulOp, x, w, self.new([columns, 1], np.float32, scale=0.01 / depth**0.5))
        elif self.rng.random() < 0.5:
            y = x @ self.new([columns, depth], scale=depth**-0.5).T
        else:
            y = x @ self.new([depth, columns], scale=depth**-0.5)
        self.constants += list(self._arguments)[first:] * self.rng.randint(0, 1)
        return y

    def siblings(self, x):
        columns = self.rng.choice(SIZES)
        gate, up, other = self.product(x, columns), self.product(x, columns), self.product(x)
        if gate is not None and gate.shape == up.shape and other.ndim:
            self.pool.append(other)
            return layers.silu(gate) * up
        return None

    def view(self, x):
        axis = self.rng.randrange(x.ndim)
        keys = [slice(None, None, 2), slice(None, None, -1), None]
        keys += [] if isinstance(x.shape[axis], Size) else [slice(1, None), slice(-2, None), slice(1)]
        sliced = x[(*[slice(None)] * axis, self.rng.choice(keys))]
        merged = x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1]) if x.ndim > 1 else x[:, None]
        copies = np.broadcast_to(x, (2, *x.shape))
        return self.rng.choice([sliced, sliced, x.swapaxes(axis, -1), x.T, merged, copies])

    def join(self, x):
        axis = self.rng.choice([-1, self.rng.randrange(x.ndim)])
        if axis == -1 and isinstance(size := x.shape[-1], int):
            return np.concatenate([-x[..., size // 2 :], x[..., : size // 2]], -1)
        return np.concatenate([x, self.unary(x)], axis)

    def gather(self, x):
        axis = self.rng.randrange(x.ndim)
        if isinstance(size := x.shape[axis], Size) or not size:
            return None
        shape = [self.rng.choice([1, 3, "m"])]
        return np.take(
            x, self.new(shape, np.int32, lambda shape, rng: rng.integers(-size, size, shape, np.int32)), axis
        )

    def positions(self, x):
        count = np.arange(x.shape[-1], like=x)
        return self.rng.choice([x + (count % 3).astype(x.dtype), np.where(count < 2, x, 0)])

    def attend(self, x):
        if x.ndim != 2 or isinstance(x.shape[1], Size) or not x.shape[1]:
            return None
        q, k = x[None, None], self.unary(x)[None, None]
        if self.rng.random() < 0.5 or not isinstance(x.shape[0], int):
            return attention.attention(q, k, k, causal=self.rng.choice([None, "upper_left"]))
        caches = [self.new([x.shape[0] + 2, 1, 1, x.shape[1]], x.dtype) for _ in range(2)]
        first = attention.cached_attention(q, k, q, *caches, 1)
        return first + attention.cached_attention(k, q, k * 2, *caches, 2)

    def heads(self, x):
        """Splits the last axis, works on each head, and perhaps joins them again."""
        size = x.shape[-1]
        parts = [] if isinstance(size, Size) else [n for n in (2, 4, 6, 16, 32) if size > n and size % n == 0]
        if not parts:
            return None
        y = x.reshape(*x.shape[:-1], size // (n := self.rng.choice(parts)), n)
        y = y.swapaxes(0, -2) if (is_moved := self.rng.random() < 0.3) else y
        a, b = self.rng.choice([(y[..., : n // 2], y[..., n // 2 :]), (y[..., ::2], y[..., 1::2])])
        rotated = np.concatenate([a * (cos := self.new([n // 2])) - b, b * cos + a], -1)
        y = self.rng.choice([rotated, self.norm(y), a * b, self.unary(y), y.sum(-1, keepdims=True) * 0.25])
        return (
            y if is_moved or self.rng.random() < 0.3 else y.reshape(*x.shape[:-1], y.shape[-2] * y.shape[-1])
        )

    def _full_axis(self, x):
        axes = [axis for axis, size in enumerate(x.shape) if isinstance(size, int) and size]
        return self.rng.choice(axes) if axes else None

    def log_sum(self, x):
        if (axis := self._full_axis(x)) is None:
            return None
        top = x.max(axis, keepdims=True)
        total = (weights := np.exp(x - top)).sum(axis, keepdims=True)
        return self.rng.choice([top + np.log(total), top + np.log(total), weights / total * self.unary(x)])

    def extreme_place(self, x):
        """Of an argument, since a tie after rounding could fall either way."""
        if (axis := self._full_axis(x)) is None:
            return None
        place = self.rng.choice([np.argmax, np.argmin])(self.new(x.shape), axis, keepdims=True)
        return self.rng.choice([place.astype(x.dtype), x + place.astype(x.dtype) / 64])

    def mlp(self, x):
        if (hidden := self.product(x)) is None or not hidden.ndim:
            return None
        if (
            y := self.product(
                self.rng.choice([self.unary, self.norm, lambda h: h])(hidden),
                x.shape[-1] if isinstance(x.shape[-1], int) else None,
            )
        ) is None:
            return None
        return x + y if y.shape == x.shape else y

    def batched(self, x):
        if x.ndim < 3 or any(isinstance(size, Size) and repr(size) not in "mn" for size in x.shape):
            return None
        columns = self.rng.choice(SIZES)
        y = x @ self.new([*x.shape[:-2], x.shape[-1], columns], scale=0.2)
        return self.rng.choice([y, self.unary(y) @ self.new([*x.shape[:-2], columns, 9], scale=0.2)])

    def rounded(self, x):
        """A product with int8 activations."""
        if isinstance(depth := x.shape[-1], Size) or not depth or self._has_extremes:
            return None
        columns, group = self.rng.choice(SIZES), self.rng.choice([16, 32])
        w = self.new([columns, depth], np.int8, lambda shape, rng: values(shape, "i8", rng))
        scales = self.new([columns, -(-depth // group)], np.float32, scale=0.01 / depth**0.5)
        return self.graph.add(QMatmulOp, x, w, scales, group_size=group, activations="int8")

    def experts(self, x):
        if x.ndim != 2 or isinstance(depth := x.shape[1], Size) or not depth or repr(x.shape[0])[0] in "(-":
            return None
        if isinstance(x.shape[0], Size) and repr(x.shape[0]) not in "mn":
            return None
        ids = self.new(x.shape[:1], np.int32, lambda shape, rng: rng.integers(-1, 3, shape, np.int32))

        def multiplied(rows, columns):
            w = self.new([3, columns, rows.shape[1]], scale=rows.shape[1] ** -0.5)
            return self.graph.add(GroupedMatmulOp, rows, w, group_ids=ids)

        gate, up = (multiplied(x, columns) for columns in [self.rng.choice(SIZES)] * 2)
        return self.rng.choice([gate, multiplied(layers.silu(gate) * up, depth)])
