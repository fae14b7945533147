"""Every op that the backend claims, against eager PyTorch, on the edge values of every type.

A row calls one op on a vector of edge values. It runs for each type that eager PyTorch takes there.
"""

import itertools
import math
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from compiling import Compiled  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from shapewise.torch.compiler.nodes import name_of  # noqa: E402
from shapewise.torch.compiler.rules import RULES  # noqa: E402

aten = torch.ops.aten
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
TYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
MIXED = [(torch.bfloat16, torch.int64), (torch.int32, torch.float16), (torch.uint8, torch.int8)]
NUMBERS = [0, -1, 3, 257, 0.1, 70000.0, math.inf, math.nan, True]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
COUNT = 16
CORRECTIONS = [(slice(None), None), (slice(None), 0), (slice(4, None), 4), (slice(4, None), 5)]


def edges(dtype):
    """The least and the greatest, 0, -1, inf and NaN, values that narrow types round, and seeded others."""
    if dtype is torch.bool:
        return torch.arange(COUNT) % 3 == 0
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        chosen = [info.min, info.max, info.tiny, 0, -0.0, -1, 1, 2.5, -12, 256, math.inf, -math.inf, math.nan]
    else:
        info = torch.iinfo(dtype)
        chosen = [info.min, info.max, 0, -1, 1, 2, -7, 257, 2049, 123456789]
    others = 9 * torch.randn(COUNT - len(chosen), generator=torch.Generator().manual_seed(0))
    return torch.cat([torch.tensor(chosen).to(dtype), others.to(dtype)])


def grid(x):
    """Each row repeats two of the values, so that one NaN does not hide all the others."""
    return torch.stack([x, x.roll(1), x, x.roll(1)], 1)


def small(x):
    return x.clamp(0 if x.dtype is torch.uint8 else -100, 100)


def moderate(x):
    """Products of these overflow f16, but no order of summing them overflows f32."""
    return grid(x.clamp(-300, 300).where(x.isfinite(), x) if x.is_floating_point() else x)


def finite(x):
    """PyTorch's running mean of an inf is NaN or inf, depending on where it stands."""
    return moderate(x.nan_to_num())


def training_norm(x):
    running = x[5].clone(), x[7].clone()
    return F.batch_norm(x, *running, x[6], x[8], training=True, momentum=0.25), running


def on(prepare, call):
    return [(call, (prepare(edges(dtype)),)) for dtype in TYPES]


def vectors(call):
    return on(lambda x: x, call)


def grids(call):
    return on(grid, call)


def pairs(call):
    """Each value with each, also across types, and against a tensor of rank 0."""
    cases = [(call, (edges(a)[:, None], edges(b))) for a, b in [*zip(TYPES, TYPES), *MIXED]]
    return cases + [(call, (edges(dtype), torch.tensor(70001))) for dtype in (torch.float16, torch.int8)]


def numbers(call, among=NUMBERS):
    types = [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8]
    return [(lambda x, n=n: call(x, n), (edges(dtype),)) for dtype in types for n in among]


def with_ids(call, ids):
    return [(call, (grid(edges(dtype)), torch.tensor(ids))) for dtype in TYPES]


def casts(call):
    """What C leaves undefined is left out: a float that an integer type cannot hold."""

    def source(a, b):
        is_undefined = a.is_floating_point and not b.is_floating_point and b is not torch.bool
        return edges(a).nan_to_num(0).clamp(0, 100) if is_undefined else edges(a)

    return [(partial(call, to=b), (source(a, b),)) for a, b in itertools.product(TYPES, TYPES)]


def experts(call):
    def operands(dtype):
        weights = torch.randn(4, 8, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
        return moderate(edges(dtype)).repeat(1, 4), weights.mT, torch.tensor([3, 3, 9, COUNT]).int()

    return [(call, operands(dtype)) for dtype in FLOATS]


def attention(q, **options):
    keys = torch.arange(20).reshape(1, 1, 5, 4).sin().to(q.dtype)
    return aten._scaled_dot_product_flash_attention_for_cpu(q[None, None], keys, keys, **options)[0]


def named(names, cases):
    """Rows for several ops that are called alike."""
    ops = [
        getattr(getattr(aten, name), overload or "default") for name, _, overload in map(split, names.split())
    ]
    return {op: cases(op) for op in ops}


def split(name):
    return name.partition(".")


ROWS = {
    **named("abs neg exp expm1 log log1p tanh sqrt rsqrt sin cos floor ceil round reciprocal", vectors),
    **named("erf relu sigmoid silu sign isnan bitwise_not logical_not clone trunc exp2 log2 log10", vectors),
    **named("mul.Tensor div.Tensor pow.Tensor_Tensor maximum minimum logical_and logical_or", pairs),
    **named("bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor", pairs),
    **named("eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor", pairs),
    **named("eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar", numbers),
    **named("add.Scalar sub.Scalar rsub.Scalar mul.Scalar div.Scalar clamp_min clamp_max", numbers),
    **named("bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar", numbers),
    **named("floor_divide remainder.Scalar", lambda op: vectors(lambda x: op(x, 3))),
    **named(
        "add.Tensor sub.Tensor rsub.Tensor",
        lambda op: pairs(op) + numbers(op) + pairs(lambda x, y: op(small(x), small(y), alpha=2)),
    ),
    # At the greatest float and at inf, PyTorch's two kernels for the exact form disagree.
    aten.gelu.default: vectors(lambda x: F.gelu(x.clamp(max=6e4)))
    + vectors(partial(F.gelu, approximate="tanh")),
    aten.pow.Tensor_Scalar: numbers(torch.pow, [*NUMBERS, 0.5, -0.5, 1, 2, -2, 4]),
    aten.pow.Scalar: numbers(lambda x, n: n**x),
    aten.clamp.default: numbers(lambda x, n: x.clamp(n, 2)) + numbers(lambda x, n: x.clamp(max=n)),
    aten.clamp.Tensor: pairs(lambda x, y: x.clamp(y, y.flatten().flip(0))),
    aten.where.self: pairs(lambda x, y: torch.where(x > y, x, y)),
    aten._to_copy.default: casts(lambda x, to: x.to(to)),
    torch.ops.prims.convert_element_type.default: casts(
        lambda x, to: torch.ops.prims.convert_element_type(x, to)
    ),
    aten.copy.default: casts(lambda x, to: aten.copy(torch.zeros(2, COUNT, dtype=to), x)),
    aten.lift_fresh_copy.default: vectors(lambda x: torch.tensor([1, 0], dtype=x.dtype)),
    # Reductions and norms
    **named("sum mean max min any all", lambda op: vectors(lambda x: op(x[3:10])) + vectors(op)),
    **named("sum.dim_IntList mean.dim amax amin", lambda op: on(moderate, lambda x: op(x, [1], True))),
    aten.prod.default: vectors(lambda x: x[5:10].prod()),
    aten.prod.dim_int: grids(lambda x: small(x[3:]).prod(1)),
    **named("any.dim all.dim argmax argmin max.dim min.dim", lambda op: grids(lambda x: op(x, 1))),
    **named("cumsum cumprod", lambda op: grids(lambda x: (op(x, 1), op(x > 0, 0, dtype=torch.int8)))),
    **named(
        "var.correction std.correction",
        lambda op: grids(lambda x: [op(x[rows], [1], correction=n) for rows, n in CORRECTIONS]),
    ),
    **named("var_mean.correction std_mean.correction", lambda op: on(finite, lambda x: op(x, [1]))),
    **named("_softmax", lambda op: grids(lambda x: (op(x, 1, False), op(x[:, None], 1, False)))),
    aten._safe_softmax.default: grids(
        lambda x: (aten._safe_softmax(x, 1), aten._safe_softmax(x[:, None], 1))
    ),
    aten.native_layer_norm.default: on(
        moderate, lambda x: aten.native_layer_norm(x, [4], x[6], x[7], 1e-5)[0]
    ),
    aten.native_group_norm.default: on(moderate, lambda x: F.group_norm(x, 1, x[6], x[7])),
    aten._native_batch_norm_legit_no_training.default: on(
        moderate, lambda x: F.batch_norm(x, x[5], x[7].abs(), x[6], x[8])
    ),
    aten._native_batch_norm_legit.no_stats: on(finite, lambda x: F.instance_norm(x[None])),
    aten._native_batch_norm_legit_functional.default: on(finite, training_norm),
    aten.convolution.default: [
        (lambda x: F.conv1d(x.T[None], x[5:9].reshape(2, 4, 2), x[6, :2], 3), (moderate(edges(dtype)),))
        for dtype in FLOATS
    ],
    aten.sort.default: vectors(lambda x: (x.sort(), x.sort(descending=True))),
    aten.sort.stable: grids(lambda x: x.sort(dim=0, stable=True, descending=True)),
    # PyTorch leaves the order of equal values open, so the ids are held to their values.
    aten.topk.default: vectors(lambda x: [(v, x[i]) for v, i in (x.topk(5), x.topk(9, largest=False))]),
    aten.histc.default: vectors(lambda x: (x.histc(4, 0, 3), x.histc(7, -12, 2.5))),
    # Products
    aten.mm.default: on(moderate, lambda x: x @ x.T),
    aten.bmm.default: on(moderate, lambda x: x.reshape(2, 8, 4) @ x.reshape(2, 8, 4).mT),
    aten.addmm.default: on(
        moderate,
        lambda x: [
            aten.addmm(x[:, 0], x, x.T, beta=beta, alpha=alpha)
            for beta, alpha in [(1, 1), (0, 1), (2, 1e-3 if x.is_floating_point() else 3)]
        ],
    ),
    aten._grouped_mm.default: experts(aten._grouped_mm)[2:],
    aten._scaled_dot_product_flash_attention_for_cpu.default: on(
        lambda x: moderate(x)[:10],
        lambda q: (
            attention(q, is_causal=True),
            attention(q, attn_mask=torch.full((10, 5), -math.inf, dtype=q.dtype).tril(-3).flip(1), scale=0.1),
        ),
    ),
    # Layout
    **named("view _unsafe_view", lambda op: grids(lambda x: op(x.clone(), [2, -1]).clone())),
    **named("alias detach squeeze", lambda op: grids(lambda x: op(x[:1, None]).clone())),
    **named("unsqueeze squeeze.dim unbind.int", lambda op: grids(lambda x: copied(op(x[:, :1], -1)))),
    **named("squeeze.dims flip permute", lambda op: grids(lambda x: op(x[:, :1], [1, 0]).clone())),
    aten.t.default: grids(lambda x: x.t().contiguous()),
    aten.transpose.int: grids(lambda x: x.transpose(0, -1).contiguous()),
    aten.expand.default: vectors(lambda x: x.expand(3, -1).contiguous()),
    aten.slice.Tensor: vectors(lambda x: copied([x[1:-1], x[-99:5:3], x[99:], x[-3:]])),
    aten.select.int: grids(lambda x: x[:, -1].clone()),
    aten.split.Tensor: vectors(lambda x: copied(x.split(7))),
    aten.split_with_sizes.default: vectors(lambda x: copied(x.split([0, 1, COUNT - 1]))),
    aten.cat.default: pairs(lambda x, y: torch.cat([x.flatten(), y.flatten(), x.new_zeros(0)])),
    aten.constant_pad_nd.default: grids(lambda x: (F.pad(x, (1, -2, -3, 2)), F.pad(x[:0], (0, 0, 1, 1))))
    + numbers(lambda x, n: F.pad(x, (2, 1), value=n)),
    aten.roll.default: grids(lambda x: (x.roll(-5), x.roll((19, -1), (0, 1)), x[:0].roll(1, 0))),
    aten.diagonal.default: grids(
        lambda x: copied([x.diagonal(), x.diagonal(-14), x.diagonal(1, 1, 0), x.diagonal(9)])
    ),
    aten.unfold.default: grids(lambda x: copied([x.unfold(0, 5, 5), x.unfold(0, 3, 2), x.unfold(-1, 1, 2)])),
    aten.embedding.default: with_ids(aten.embedding, [[0, COUNT - 1], [10, 10]]),
    aten.index_select.default: with_ids(lambda x, ids: x.index_select(1, ids), [3, 0, 0]),
    aten.gather.default: with_ids(lambda x, ids: x.gather(0, ids), [[0, COUNT - 1], [12, 10]]),
    aten.index.Tensor: with_ids(lambda x, ids: (x[ids], x[ids, ids % 4]), [0, -1, -COUNT, 12]),
    aten.index_copy.default: with_ids(lambda x, ids: x.index_copy(1, ids.sort()[1], x.flip(0)), [5, 2, 9, 2]),
    # New tensors
    **named("zeros ones", lambda op: vectors(lambda x: op([2, 3], dtype=x.dtype))),
    **named("zeros_like ones_like", vectors),
    **named("new_zeros new_ones", lambda op: vectors(lambda x: op(x, [2, 3]))),
    aten.empty_like.default: vectors(lambda x: torch.empty_like(x).copy_(x)),
    aten.new_empty.default: vectors(lambda x: x.new_empty([COUNT]).copy_(x)),
    aten.full.default: numbers(lambda x, n: torch.full([2], n, dtype=x.dtype)),
    aten.full_like.default: numbers(torch.full_like),
    aten.new_full.default: numbers(lambda x, n: x.new_full([2], n)),
    aten.scalar_tensor.default: numbers(lambda x, n: aten.scalar_tensor(n, dtype=x.dtype)),
    aten.arange.default: vectors(lambda x: torch.arange(100, dtype=x.dtype)),
    aten.arange.start: vectors(lambda x: aten.arange.start(100, 120, dtype=x.dtype)),
    aten.arange.start_step: vectors(lambda x: torch.arange(100, 3, -7, dtype=x.dtype)),
}
DECOMPOSED = {
    "softplus": vectors(F.softplus),
    "hardswish": vectors(F.hardswish),
    "leaky_relu": vectors(F.leaky_relu),
    "elu": vectors(F.elu),
    "isinf": vectors(torch.isinf),
    "nan_to_num": vectors(torch.nan_to_num),
    "log_softmax": grids(lambda x: x.log_softmax(1)),
    "logsumexp": grids(lambda x: x.logsumexp(1)),
    "masked_fill": numbers(lambda x, n: x.masked_fill(x > 1, n)),
    "max_pool": grids(lambda x: F.max_pool2d(x[None], 3, 2, 1, ceil_mode=True)),
    "triu": grids(lambda x: (x.triu(-9), x.tril())),
    "repeat": grids(lambda x: x.repeat(2, 1, 3)),
    "baddbmm": on(moderate, lambda x: torch.baddbmm(x[:, 0], x[None], x.T[None], alpha=1e-3)),
    "rms_norm": on(moderate, lambda x: F.rms_norm(x, [4], x[7])),
}
PARTLY_NATIVE = {"floor_divide", "remainder", "histc", "pow", "sign"}
"""The other types of these stay in PyTorch."""
QUICK = {aten.sigmoid.default, aten.sub.Tensor, aten.addmm.default, aten._softmax.default}


def copied(tensors):
    """A view alone runs nothing."""
    return [x.clone() for x in tree_leaves(tensors)]


def accepted(cases):
    for call, operands in cases:
        try:
            yield call, operands, call(*operands)
        except (RuntimeError, TypeError, OverflowError):
            continue  # eager PyTorch does not take these types or this number


def differences(actual, expected):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if expected.is_floating_point():
        tolerance = TOLERANCE[expected.dtype]
        least = max(torch.finfo(expected.dtype).tiny * tolerance, 1e-6 if expected.itemsize == 4 else 1e-7)
        wrong = ~torch.isclose(actual.double(), expected.double(), tolerance, least, equal_nan=True)
    else:
        wrong = actual != expected
    if wrong.any():
        return "at {}: {}, not {}".format(
            *(x[:4].tolist() for x in (wrong.nonzero(), actual[wrong], expected[wrong]))
        )
    return None


def check(cases):
    calls, operands, expected = zip(*accepted(cases))
    compiled = Compiled(
        lambda operands: [call(*given) for call, given in zip(calls, operands)], dynamic=False
    )
    with torch.no_grad():
        results = compiled(operands)
    failures = [
        f"case {number}, {[x.dtype for x in given]}: {difference}"
        for number, (given, actual, wanted) in enumerate(zip(operands, results, expected))
        for difference in map(differences, tree_leaves(actual), tree_leaves(wanted))
        if difference
    ]
    assert compiled.native_calls
    assert not failures, "\n".join(failures)
    return compiled


def test_every_rule_has_a_row():
    assert RULES.keys() - set(map(name_of, ROWS)) == {"transformers.grouped_mm_fallback"}  # tested below


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=() if op in QUICK else pytest.mark.slow) for op in ROWS], ids=str
)
def test_an_op_gives_eager_pytorchs_values(op):
    compiled = check(ROWS[op])
    assert compiled.left <= PARTLY_NATIVE
    assert op.is_view or op is aten._unsafe_view.default or str(op) in compiled.report.replaced.values()


@pytest.mark.slow
def test_the_grouped_product_of_transformers():
    pytest.importorskip("transformers.integrations.moe")
    assert not check(experts(torch.ops.transformers.grouped_mm_fallback)).left


@pytest.mark.slow
@pytest.mark.parametrize("name", DECOMPOSED)
def test_a_decomposed_op_gives_eager_pytorchs_values(name):
    assert not check(DECOMPOSED[name]).left
