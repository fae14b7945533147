"""Random programs, each with a way to compile it and inputs of several shapes.

Whatever the interface says is never read holds NaN, or an index far out of range.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from front_door import one_op
from support import LAYOUTS, assert_right, for_target, laid_out, plan, values

import shapewise as sw
from shapewise.dialects.elements import ELEMENTS
from shapewise.lab.checking import named_outputs
from shapewise.machine.target import TARGETS, runnable_targets

# f32 comes most often, since its bound is the tightest.
FLOATS = ("f32", "f32", "f32", "f16", "bf16")
INDICES = ("i32", "i64", "i32", "i64", "i16", "ui8", "ui32", "ui64")
EDGES = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 2048)


def near_an_edge(random, most, least=0):
    """A size at a multiple of some tile, one beside it, a tiny one, or any."""
    kind = random.random()
    if kind < 0.03:
        return least
    if kind < 0.2:
        return random.randint(1, min(most, 3))
    if kind < 0.4 or most < EDGES[0]:
        return random.randint(1, most)
    return random.choice([edge for edge in EDGES if edge <= most]) + random.choice((-1, 0, 1))


@dataclass(frozen=True, eq=False)
class Dynamic:
    """A `?`, which each call draws anew."""

    most: int


def size(random, most, least=0, dynamic=0.7):
    return Dynamic(most) if random.random() < dynamic else near_an_edge(random, most, least)


def spelled(shape, element):
    return "".join(f"{'?' if isinstance(s, Dynamic) else s}x" for s in shape) + element


def tensor(shape, element):
    return f"tensor<{spelled(shape, element)}>"


@dataclass
class Case:
    text: str
    operands: dict
    """The shape and the element of each argument."""
    adjust: Callable = lambda random, inputs: None
    """Makes random inputs valid."""
    may_be_constant: tuple = ()
    options: dict = field(default_factory=dict)
    layouts: dict = field(default_factory=dict)
    constants: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.text}options {self.options}, layouts {self.layouts}, constants {list(self.constants)}"

    def inputs(self, random, most=math.inf):
        """Arrays for one call, with no `?` much above `most`."""
        rng, sizes = np.random.default_rng(random.getrandbits(32)), {}

        def drawn(s):
            return (
                sizes.setdefault(s, near_an_edge(random, min(most, s.most))) if isinstance(s, Dynamic) else s
            )

        inputs = {
            name: values([drawn(s) for s in shape], element, rng)
            for name, (shape, element) in self.operands.items()
        }
        self.adjust(random, inputs)
        return inputs | self.constants

    def vary(self, random):
        """Choose a target, threads, constants and layouts."""
        choice = random.random()
        if choice < 0.35:
            self.text = for_target(self.text, random.choice(list(TARGETS)))
        elif choice < 0.5:
            # One draw, however many targets there are, so that every CPU gets the same programs.
            self.options["target"] = runnable_targets()[int(random.random() * len(runnable_targets()))]
        self.options |= {"threads": random.choice((1, 2, 2, 3, 5)), "policy": AnyCandidate(random.random())}
        if random.random() < 0.5:
            self.layouts = {name: random.choice(list(LAYOUTS)) for name in self.operands}
        if random.random() < 0.5:
            inputs = self.inputs(random)
            self.constants = {name: inputs[name] for name in self.may_be_constant if random.random() < 0.85}
        return self

    def compile(self, backend):
        return sw.compile(self.text, backend, constants=self.constants, **self.options)

    def check(self, program, inputs, place=lambda array, argument: array):
        given = {
            a.name: place(laid_out(inputs[a.name], self.layouts.get(a.name, "dense")), a)
            for a in program.arguments
        }
        assert_right(program.module, inputs, named_outputs(program.arguments, given, program(**given)))


@dataclass(frozen=True)
class AnyCandidate:
    """A policy that ignores the estimates."""

    place: float

    def __call__(self, problem, target, candidates):
        return sorted(candidates, key=lambda candidate: str(candidate.plan))[
            int(self.place * len(candidates))
        ]


def _plan(random, kernels, fused=True, **more):
    """Mostly a whole plan with arbitrary tiles; otherwise nothing, which leaves it to the policy."""
    if random.random() < 0.25:
        return ""
    return plan(
        random.choice(kernels),
        fused,
        threads=random.choice((1, 2, 3)),
        tile_rows=random.choice((1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 64)),
        block_rows=random.choice((1, 3, 8, 13, 32, 48, 128)),
        block_columns=random.choice((1, 7, 16, 32, 33, 64, 96, 256)),
        **more,
    )


def _attention_plan(random, can_unfuse):
    pad = random.choice((1, 1, 4, 8, 16))
    if can_unfuse and random.random() < 0.3:
        return _plan(random, ("blocked", "direct", "adaptive"), fused=False, pad=pad)
    return _plan(random, ("queries", "head"), splits=random.choice((1, 1, 2, 3)), pad=pad)


def _one_op(op, result, attributes, operands, **more):
    def type_of(name):
        shape, element = operands[name]
        if name in ("keys", "values"):
            return f"memref<{spelled(shape, element)}>"
        return element if name == "offset" else tensor(shape, element)

    attributes = ", ".join(filter(None, attributes))
    text = one_op(op, tensor(*result), attributes, **{name: type_of(name) for name in operands})
    return Case(text, operands, **more)


def _maybe(random, chance, value):
    return value if random.random() < chance else None


def _present(**operands):
    return {name: operand for name, operand in operands.items() if operand}


def _broadcasting(random, shape):
    """A shape that broadcasts to the given one."""
    kept = shape[random.choice((0, 0, 0, random.randint(0, len(shape)))) :]
    return tuple(1 if random.random() < 0.3 else s for s in kept)


def _result_element(random, element):
    return element if random.random() < 0.7 else random.choice(FLOATS)


def _heads(random):
    kv_heads, head_size = random.choice((1, 1, 2, 3)), near_an_edge(random, 70, least=1)
    value_size = head_size if random.random() < 0.6 else near_an_edge(random, 130, least=1)
    return kv_heads * random.choice((1, 1, 2, 3, 4, 9)), kv_heads, head_size, value_size


def _scoring(random):
    sides = (random.choice((-1, 0, 1, 7, 40, 2**40)) for _ in range(2))
    return [
        _maybe(random, 0.3, f"scale = {random.choice((0.0, 0.05, 0.4, -0.3))} : f32"),
        _maybe(random, 0.25, f"softcap = {random.choice((0.5, 3.0, 50.0))} : f32"),
        _maybe(random, 0.35, "window = array<i64: {}, {}>".format(*sides)),
    ]


def _mask(random, shape):
    return _maybe(random, 0.5, (_broadcasting(random, shape), random.choice(("i1", "i1", *FLOATS))))


def _hide_some(random, mask):
    if mask is not None and mask.dtype != bool:
        rng = np.random.default_rng(random.getrandbits(32))
        mask[rng.random(mask.shape) < random.choice((0, 0.3, 0.9))] = -np.inf


def _fill(random, array, low, high):
    high = min(high, np.iinfo(array.dtype).max)
    array.flat = [random.choice((low, high, *[random.randint(low, high)] * 3)) for _ in range(array.size)]


def attention(random):
    batch, queries, keys = size(random, 3), size(random, 70), size(random, 200)
    (heads, kv_heads, head_size, value_size), element = _heads(random), random.choice(FLOATS)
    operands = _present(
        q=((batch, heads, queries, head_size), element),
        k=((batch, kv_heads, keys, head_size), element),
        v=((batch, kv_heads, keys, value_size), element),
        mask=_mask(random, (batch, heads, queries, keys)),
        kv_lengths=_maybe(random, 0.35, ((batch,), random.choice(INDICES))),
    )

    def adjust(random, inputs):
        _hide_some(random, inputs.get("mask"))
        if "kv_lengths" in inputs:
            _fill(random, inputs["kv_lengths"], 0, inputs["k"].shape[2])
            for row, length in enumerate(inputs["kv_lengths"]):
                inputs["k"][row, :, length:] = inputs["v"][row, :, length:] = np.nan

    causal = _maybe(random, 0.6, f'causal = "{random.choice(("upper_left", "lower_right"))}"')
    result = ((batch, heads, queries, value_size), _result_element(random, element))
    attributes = [causal, *_scoring(random), _attention_plan(random, can_unfuse=True)]
    return _one_op("attention", result, attributes, operands, adjust=adjust)


def cached_attention(random):
    batch, queries = size(random, 4), 1 if random.random() < 0.4 else size(random, 40)
    positions, seen = Dynamic(1) if random.random() < 0.7 else random.choice((41, 130)), Dynamic(1)
    (heads, kv_heads, head_size, value_size), element = _heads(random), random.choice(FLOATS)
    operands = _present(
        q=((batch, heads, queries, head_size), element),
        k=((batch, kv_heads, queries, head_size), element),
        v=((batch, kv_heads, queries, value_size), element),
        keys=((positions, batch, kv_heads, head_size), element),
        values=((positions, batch, kv_heads, value_size), element),
        offset=((), random.choice(("index", "index", "i32", "i64"))),
        mask=(mask := _mask(random, (batch, heads, queries, seen))),
        beams=_maybe(random, 0.5, ((positions, batch), random.choice(INDICES))),
    )

    def adjust(random, inputs):
        slots, _, new, _ = inputs["q"].shape
        if isinstance(positions, Dynamic):
            offset = random.choice((0, *[near_an_edge(random, 130)] * 4))
            total = offset + new + random.choice((0, 0, 1, 9))
        else:
            total, offset = positions, random.choice((positions - new, random.randint(0, positions - new)))
        inputs["offset"][...] = offset
        for name in ("keys", "values"):
            inputs[name] = values((total, *inputs[name].shape[1:]), element, random.getrandbits(32))
            inputs[name][offset:] = np.nan
        if mask and seen in mask[0]:
            inputs["mask"] = values(
                (*inputs["mask"].shape[:-1], offset + new), mask[1], random.getrandbits(32)
            )
        _hide_some(random, inputs.get("mask"))
        if "beams" in inputs:
            inputs["beams"] = np.full((total, slots), 99, inputs["beams"].dtype)
            _fill(random, inputs["beams"][:offset], 0, slots - 1)

    result = ((batch, heads, queries, value_size), _result_element(random, element))
    attributes = [*_scoring(random), _attention_plan(random, can_unfuse=False)]
    return _one_op("cached_attention", result, attributes, operands, adjust=adjust)


def _bias(random, shape):
    return _maybe(
        random, 0.5, (random.choice((shape[-1:], _broadcasting(random, shape))), random.choice(FLOATS))
    )


def matmul(random):
    is_layer, element = random.random() < 0.4, random.choice(FLOATS)
    rows, columns, depth = (
        size(random, 70),
        *(size(random, n, dynamic=0.5 * (not is_layer)) for n in (140, 600)),
    )
    batch = [size(random, 3) for _ in range(random.choice((0, 0, 1, 2)))]
    a_is_vector, b_is_vector = random.random() < 0.12, not is_layer and random.random() < 0.2
    transposed = not b_is_vector and random.random() < 0.5
    a_batch, b_batch = (
        () if no else _broadcasting(random, batch) for no in (a_is_vector, b_is_vector or is_layer)
    )
    rank = max(len(a_batch), len(b_batch))
    padded = ((1,) * (rank - len(shape)) + shape for shape in (a_batch, b_batch))
    shape = (*(y if x == 1 else x for x, y in zip(*padded)), *[rows][a_is_vector:], *[columns][b_is_vector:])
    matrix = (depth,) if b_is_vector else (columns, depth) if transposed else (depth, columns)
    operands = _present(
        a=((*a_batch, *[rows][a_is_vector:], depth), element),
        b=((*b_batch, *matrix), element),
        bias=_bias(random, shape),
    )
    attributes = ["transpose_b" * transposed, _plan(random, ("blocked", "direct", "adaptive"), fused=False)]
    result = (shape, _result_element(random, element))
    return _one_op("matmul", result, attributes, operands, may_be_constant=("b",) * is_layer)


def qmatmul(random):
    rows = [size(random, most) for most in random.choice(((), (70,), (70,), (70,), (3, 20)))]
    columns, depth = near_an_edge(random, 140), near_an_edge(random, random.choice((130, 600, 2100)))
    group = random.choice((None, 32, 64, 128, near_an_edge(random, 600, least=1), random.randint(1, 20)))
    factors = (columns, -(-depth // group) if group else 1)
    element, weight = random.choice(FLOATS), random.choice(("i8", "ui8", "i4", "ui4"))
    operands = _present(
        x=((*rows, depth), element),
        w=((columns, depth), weight),
        scales=(factors, random.choice(FLOATS)),
        zero_points=_maybe(random, 0.5, (factors, weight)),
        bias=_bias(random, (*rows, columns)),
    )

    def adjust(random, inputs):
        inputs["scales"] *= inputs["scales"].dtype.type(2.0 ** -ELEMENTS[weight].bits)

    attributes = [
        group and f"group_size = {group}",
        _maybe(random, 0.4, 'activations = "int8"'),
        _plan(random, ("blocked", "direct", "direct", "adaptive"), fused=random.random() < 0.8),
    ]
    result, constant = ((*rows, columns), element), ("w", "scales", "zero_points")
    may_be_constant = tuple(name for name in constant if name in operands)
    return _one_op("qmatmul", result, attributes, operands, adjust=adjust, may_be_constant=may_be_constant)


def grouped_matmul(random):
    experts, columns, depth = (
        random.choice((1, 2, 3, 7)),
        near_an_edge(random, 100),
        near_an_edge(random, 300),
    )
    by_id = random.random() < 0.6
    rows = (size(random, 200, dynamic=0.85),) if by_id else (experts, size(random, 50, dynamic=0.85))
    block = [random.choice((1, 5, 16, 32, 128, 300)) for _ in range(2)]
    across, along = -(-columns // block[0]), -(-depth // block[1])
    operands = _present(
        x=((*rows, depth), random.choice((*FLOATS, "f8E4M3FN"))),
        w=((experts, columns, depth), random.choice(("f32", "f16", "bf16", "i8", "f8E4M3FN", "f8E4M3FN"))),
        scales=_maybe(random, 0.6, ((experts, across, along), random.choice(FLOATS))),
        row_scales=_maybe(random, 0.4, ((*rows, along), random.choice(FLOATS))),
        group_ids=by_id and (rows, random.choice(("i8", "i32", "i64"))),
        row_counts=not by_id and ((experts,), random.choice(INDICES)),
    )

    def adjust(random, inputs):
        if by_id:
            shares = [random.choice((0.01, 0.1, 1)) for _ in range(experts + 1)]
            ids = random.choices(range(-1, experts), shares, k=len(inputs["x"]))
            inputs["group_ids"][:] = sorted(ids) if random.random() < 0.5 else ids
            is_padding = inputs["group_ids"] < 0
        else:
            _fill(random, inputs["row_counts"], 0, inputs["x"].shape[1])
            is_padding = np.arange(inputs["x"].shape[1]) >= inputs["row_counts"][:, None]
        for name in inputs.keys() & {"x", "row_scales"}:
            inputs[name][is_padding] = np.nan

    attributes = [
        operands.keys() & {"scales", "row_scales"} and "block_shape = array<i64: {}, {}>".format(*block),
        _maybe(random, 0.3, f"expected_rows = {random.choice((0, 1, 500))}"),
        _plan(
            random, ("adaptive", "adaptive", "blocked", "direct"), align_rows=random.choice((1, 1, 5, 128))
        ),
    ]
    result = ((*rows, columns), random.choice(("f32", "f32", "f32", "bf16")))
    may_be_constant = tuple(name for name in ("w", "scales") if name in operands)
    return _one_op(
        "grouped_matmul", result, attributes, operands, adjust=adjust, may_be_constant=may_be_constant
    )


class _Chain:
    """A function that grows op by op. `self.last` is the value that the next op takes."""

    def __init__(self, random, shape):
        self.random, self.element = random, random.choice(FLOATS)
        self.operands, self.lines, self.shapes = {}, [], {}
        self.last = self.argument(shape)

    @property
    def shape(self):
        return self.shapes[self.last]

    def type(self, value):
        return self.element if self.shapes[value] is None else tensor(self.shapes[value], self.element)

    def argument(self, shape):
        self.operands[name := f"a{len(self.operands)}"] = (tuple(shape), self.element)
        self.shapes[name] = tuple(shape)
        return name

    def constant(self, number):
        self.shapes[name := f"v{len(self.lines)}"] = None
        self.lines.append(f"%{name} = arith.constant {number} : {self.element}")
        return name

    def add(self, op, shape, *operands, attributes=""):
        self.shapes[name := f"v{len(self.lines)}"] = tuple(shape)
        self.lines.append(
            f"%{name} = sw.{op} {', '.join(f'%{value}' for value in operands)} {{{attributes}}}"
            f" : ({', '.join(map(self.type, operands))}) -> {self.type(name)}"
        )
        self.last = name
        return name

    def softmax(self):
        self.add("softmax", self.shape, self.last)

    def scale(self):
        kind = f'kind = "{self.random.choice(("mul", "div"))}"'
        self.add("elementwise", self.shape, self.last, self.constant(0.75), attributes=kind)

    def elementwise(self, kinds=("add", "sub", "mul")):
        earlier = [
            value for value, shape in self.shapes.items() if shape == self.shape and value != self.last
        ]
        reuses = earlier and len(kinds) > 1 and self.random.random() < 0.4
        other = (
            self.random.choice(earlier) if reuses else self.argument(_broadcasting(self.random, self.shape))
        )
        operands = self.random.sample([self.last, other], 2)
        self.add("elementwise", self.shape, *operands, attributes=f'kind = "{self.random.choice(kinds)}"')

    def permute(self, value, order):
        permutation = f"permutation = array<i64: {', '.join(map(str, order))}>"
        return self.add("transpose", [self.shapes[value][a] for a in order], value, attributes=permutation)

    def transpose(self):
        self.permute(self.last, self.random.sample(range(len(self.shape)), len(self.shape)))

    def reshape(self):
        shape, axis = list(self.shape), self.random.randrange(len(self.shape))
        pair, dynamic = shape[axis : axis + 2], sum(isinstance(s, Dynamic) for s in shape)
        if len(pair) == 2 and not any(isinstance(s, Dynamic) for s in pair) and self.random.random() < 0.6:
            shape[axis : axis + 2] = [math.prod(pair)]
        elif isinstance(whole := shape[axis], int) and whole and len(shape) < 5:
            part = self.random.choice([n for n in range(1, whole + 1) if whole % n == 0])
            shape[axis : axis + 1] = [part, whole // part]
        elif not dynamic:
            shape = [math.prod(shape)]
        self.add("reshape", shape, self.last)

    def _window(self, op, resize):
        pairs = [
            (0, s) if isinstance(s, Dynamic) or self.random.random() < 0.5 else resize(s) for s in self.shape
        ]
        offsets = f"offsets = array<i64: {', '.join(str(offset) for offset, _ in pairs)}>"
        self.add(op, [s for _, s in pairs], self.last, attributes=offsets)

    def slice(self):
        def smaller(whole):
            part = self.random.randint(min(1, whole), whole)
            return self.random.randint(0, whole - part), part

        self._window("slice", smaller)

    def pad(self):
        self._window(
            "pad",
            lambda part: (before := self.random.randint(0, 2), before + part + self.random.randint(0, 3)),
        )

    def linear(self):
        columns, transposed = near_an_edge(self.random, 20, least=1), self.random.random() < 0.5
        w = self.argument((self.shape[-1], columns)[:: -1 if transposed else 1])
        self.add("matmul", (*self.shape[:-1], columns), self.last, w, attributes="transpose_b" * transposed)
        if self.random.random() < 0.6:
            self.elementwise(kinds=("add",))

    def case(self, results):
        arguments = ", ".join(f"%{name}: {self.type(name)}" for name in self.operands)
        types = ", ".join(map(self.type, results))
        lines = [*self.lines, f"func.return {', '.join(f'%{value}' for value in results)} : {types}"]
        body = "".join(f"  {line}\n" for line in lines)
        static = [
            name for name, (shape, _) in self.operands.items() if all(isinstance(s, int) for s in shape)
        ]
        text = f"func.func @main({arguments}) -> ({types}) {{\n{body}}}\n"
        return Case(text, self.operands, may_be_constant=tuple(static[1:]))


def glue_chain(random):
    chain = _Chain(random, [size(random, most, dynamic=0.25) for most in (4, 9, 40)[random.randint(0, 2) :]])
    steps = ("softmax", "scale", "elementwise", "transpose", "reshape", "reshape", "slice", "pad", "linear")
    for step in random.choices(steps, k=random.randint(1, 6)):
        getattr(chain, step)()
    tensors = [value for value, shape in chain.shapes.items() if shape is not None]
    return chain.case([chain.last, *random.choices(tensors, k=random.choice((0, 0, 1, 2)))])


def spelled_out_attention(random):
    batch = [size(random, 3, dynamic=0.3) for _ in range(random.choice((0, 1, 2, 2)))]
    queries, keys = size(random, 40, dynamic=0.4), size(random, 100, dynamic=0.4)
    head_size, value_size = (near_an_edge(random, 33, least=1) for _ in range(2))
    chain = _Chain(random, (*batch, queries, head_size))
    if random.random() < 0.3:
        chain.scale()
    q, shared = chain.last, batch if random.random() < 0.7 else _broadcasting(random, batch)
    k, v = (chain.argument((*shared, keys, last)) for last in (head_size, value_size))
    if transposes_first := random.random() < 0.4:
        k = chain.permute(k, (*range(len(shared)), len(shared) + 1, len(shared)))
    chain.add("matmul", (*batch, queries, keys), q, k, attributes="" if transposes_first else "transpose_b")
    if random.random() < 0.7:
        chain.scale()
    if random.random() < 0.6:
        chain.elementwise(kinds=("add",))
    chain.softmax()
    return chain.case([chain.add("matmul", (*batch, queries, value_size), chain.last, v)])


KINDS = {
    kind.__name__: kind
    for kind in (
        attention,
        cached_attention,
        matmul,
        qmatmul,
        grouped_matmul,
        glue_chain,
        spelled_out_attention,
    )
}
