"""The structured ops. Each named one is a generic op with fixed maps, or a product."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from xdsl.dialects import cf
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap

from shapewise.dialects.elements import BOOL
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Tensor
from shapewise.graph.layers import plain_softmax
from shapewise.linalg.loops import LoopNest, contraction, loops_of
from shapewise.linalg.scalars import SCALAR_OPS, converted, known_number, signed, unsigned

Evaluate = Callable[[Any, dict[SSAValue, Any], LoopNest], Any]
"""Gives a value of a body, or checks an assertion in it, given the body's arguments."""


def fields(op: Operation) -> Mapping[str, Any]:
    return op.attributes | op.properties


def _maps(op: Operation) -> list[AffineMap]:
    return [attribute.data for attribute in fields(op).get("indexing_maps", ())]


def _along(rank: int, loops: Sequence[int]) -> AffineMap:
    return AffineMap(rank, 0, tuple(map(AffineDimExpr, loops)))


def _without(rank: int, op: Operation) -> AffineMap:
    return _along(rank, [loop for loop in range(rank) if loop not in fields(op)["dimensions"].get_values()])


def _plus(start: Tensor, total: Tensor) -> Tensor:
    return total if known_number(start) == 0 else total + start


def _extreme_number(reduce: Callable[..., Any], neutral: float, x: Tensor, axes: Any, keepdims: bool) -> Any:
    """NaN only if all are."""
    extreme = reduce(np.where(np.isnan(x), neutral, x), axes, keepdims=keepdims)
    return np.where(np.all(np.isnan(x), axes, keepdims=keepdims), np.nan, extreme)


_REDUCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any], float | None]] = {
    **dict.fromkeys(("arith.addf", "arith.addi"), (signed, np.sum, 0)),
    **dict.fromkeys(("arith.maximumf", "arith.maxsi"), (signed, np.max, -np.inf)),
    **dict.fromkeys(("arith.minimumf", "arith.minsi"), (signed, np.min, np.inf)),
    **{"arith.maxui": (unsigned, np.max, 0), "arith.minui": (unsigned, np.min, np.inf)},
    **{"arith.andi": (np.copy, np.all, 1), "arith.ori": (np.copy, np.any, 0)},
    "arith.maxnumf": (signed, partial(_extreme_number, np.max, -np.inf), None),
    "arith.minnumf": (signed, partial(_extreme_number, np.min, np.inf), None),
}
"""For the op that combines two values: how it reads them, how to reduce many, and a neutral start."""


def _first_maximum(x: Tensor, axis: int) -> Any:
    """Once the running maximum is NaN, nothing is greater than it."""
    positions = np.arange(x.shape[axis], like=x).reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis))
    first_nan = np.min(np.where(np.isnan(x), positions, x.shape[axis]), axis, keepdims=True)
    return np.argmax(np.where(positions < first_nan, x, -np.inf), axis, keepdims=True)


def _run_body(
    evaluate: Evaluate,
    op: Operation,
    operands: Sequence[Any],
    maps: Sequence[AffineMap],
    arguments: Sequence[SSAValue],
) -> list[Any]:
    """Only the results that are used are computed: a maximum comes with its position, wanted or not."""
    block, loops, first = op.regions[0].block, LoopNest(operands, maps), len(operands) - len(op.results)
    known = {argument: loops.read(x, affine) for argument, x, affine in zip(arguments, operands, maps)}
    assert block.last_op
    for assertion in block.ops:
        if isinstance(assertion, cf.AssertOp) and 0 not in loops.shape:
            evaluate(assertion, known, loops)

    def result(number: int, value: SSAValue) -> Tensor:
        start, affine = operands[first + number], maps[first + number]
        reduced = [loop for loop in range(len(loops.shape)) if loop not in loops_of(affine)]
        if not reduced:
            return loops.written(loops.whole(evaluate(value, known, loops)), affine, start.shape)
        if any(loops.shape[loop] == 0 for loop in reduced):
            return start
        is_from_the_least = known_number(start) == 0 and known_number(operands[first]) == -np.inf
        if number and len(reduced) == 1 and is_from_the_least and _is_argmax(block, first, reduced[0]):
            best = _first_maximum(loops.whole(known[block.args[0]]), reduced[0])
            return loops.written(best.astype(start.dtype), affine, start.shape)
        combiner, term = _reduction(value, arguments[first + number], arguments[first:])
        if combiner == "arith.addf" and (axes := _product_axes(term, arguments, maps, affine)):
            a, b = (x.astype(start.dtype) for x in operands[:2])
            return _plus(start, contraction(a, b, *axes))
        read, reduce, neutral = _REDUCTIONS[combiner]
        if reduce in (np.all, np.any) and start.element is not BOOL:
            raise ShapewiseError("only booleans can be reduced by `and` and `or`")
        total = reduce(read(loops.whole(evaluate(term, known, loops))), tuple(reduced), keepdims=True)
        total = loops.written(converted(total, start.element), affine, start.shape)
        if neutral is not None and known_number(start) == neutral:
            return total
        return converted(SCALAR_OPS[combiner](total, start), start.element)

    yielded = enumerate(block.last_op.operands)
    return [result(number, value) if op.results[number].uses else None for number, value in yielded]


def _reduction(value: SSAValue, total: SSAValue, totals: Sequence[SSAValue]) -> tuple[str, SSAValue]:
    """The op that adds a term to the running total, and that term."""

    @cache
    def is_running(value: SSAValue) -> bool:
        return value in totals or (
            not isinstance(value.owner, Block)
            and value.owner.parent is total.owner
            and any(map(is_running, value.owner.operands))
        )

    combiner: Any = value.owner
    is_known = isinstance(combiner, Operation) and combiner.name in _REDUCTIONS and total in combiner.operands
    if is_known and not is_running(term := combiner.operands[combiner.operands[0] is total]):
        return combiner.name, term
    raise ShapewiseError("a reduction must be a sum, a maximum, a minimum, `and` or `or`")


def _is_argmax(block: Block, first: int, loop: int) -> bool:
    """Whether the second result is the position of the first input's maximum, as PyTorch spells that."""
    names = [
        "linalg.index",
        "arith.index_cast",
        "arith.maximumf",
        "arith.cmpf",
        "arith.select",
        "linalg.yield",
    ]
    ops: list[Any] = list(block.ops)
    if [op.name for op in ops] != names:
        return False
    (index, cast, top, wins, pick, _), (best, position) = ops, block.args[first:]
    wanted = [(), (index.result,), *[(block.args[0], best)] * 2]
    wanted += [(wins.result, cast.result, position), (top.result, pick.result)]
    is_greater = wins.predicate.value.data == 2
    return [tuple(op.operands) for op in ops] == wanted and is_greater and index.dim.value.data == loop


def _product_axes(
    term: SSAValue, arguments: Sequence[SSAValue], maps: Sequence[AffineMap], out: AffineMap
) -> list[list[Any]] | None:
    """The axes of both factors and of the result, if the sum of these terms is a product of floats."""
    op = term.owner
    if not isinstance(op, Operation) or op.name != "arith.mulf" or set(op.operands) != set(arguments[:2]):
        return None
    left, right, result = axes = [loops_of(maps[0]), loops_of(maps[1]), loops_of(out)]
    is_plain = all(None not in own and len(set(own)) == len(own) for own in axes)
    is_shared = set(left) - set(result) == set(right) - set(result) and {*left, *right} >= set(result)
    return axes if is_plain and is_shared and set(left) != set(right) else None


def _generic(evaluate: Evaluate, op: Operation, *operands: Any) -> list[Any]:
    return _run_body(evaluate, op, operands, _maps(op), op.regions[0].block.args)


def _map(evaluate: Evaluate, op: Operation, *operands: Any) -> list[Any]:
    rank = operands[-1].ndim
    return _run_body(
        evaluate, op, operands, [_along(rank, range(rank))] * len(operands), op.regions[0].block.args
    )


def _reduce(evaluate: Evaluate, op: Operation, *operands: Any) -> list[Any]:
    rank, count = operands[0].ndim, len(op.results)
    maps = [_along(rank, range(rank))] * count + [_without(rank, op)] * count
    return _run_body(evaluate, op, operands, maps, op.regions[0].block.args)


def _pointwise(
    function: Callable[..., Any], op: Operation, *operands: Any, maps: Sequence[AffineMap] = ()
) -> Tensor:
    rank = operands[-1].ndim
    maps = maps or _maps(op) or [_along(rank, range(np.ndim(x))) for x in operands]
    loops = LoopNest(operands, maps)
    inputs = [loops.read(x, affine) for x, affine in zip(operands[:-1], maps)]
    result = converted(function(*inputs), operands[-1].element)
    return loops.written(loops.whole(result), maps[-1], operands[-1].shape)


def _named(kind: str, op: Operation, *operands: Tensor) -> Tensor:
    """A named pointwise op stands for one op of `arith` or `math` on floats, and for another on integers."""
    if (choices := _POINTWISE.get(kind)) is None:
        raise ShapewiseError(f"the kind {kind} is not supported")
    element = operands[-1].element
    choice = choices[min(0 if element.is_float else 2 if element is BOOL else 1, len(choices) - 1)]
    return _pointwise(SCALAR_OPS[choice] if isinstance(choice, str) else choice, op, *operands)


def _cast_to(op: Operation, out: Tensor, x: Any) -> Any:
    """What a named op does to an input that is not of its output's type."""
    is_unsigned = getattr(fields(op).get("cast"), "data", "") == "cast_unsigned"
    if is_unsigned and x.element.is_float and not out.element.is_float:
        x = x.astype(np.uint64)
    return (
        x if x.element is out.element else converted(unsigned(x) if is_unsigned else signed(x), out.element)
    )


def _copy(op: Operation, x: Tensor, out: Tensor) -> Tensor:
    return _pointwise(partial(_cast_to, op, out), op, x, out)


def _broadcast(op: Operation, x: Tensor, out: Tensor) -> Tensor:
    return _pointwise(
        lambda x: x, op, x, out, maps=[_without(out.ndim, op), _along(out.ndim, range(out.ndim))]
    )


def _product(formula: str, op: Operation, a: Tensor, b: Tensor, *rest: Tensor) -> Tensor:
    """A quantized product has two zero points before its output."""
    *zero_points, start = rest
    a, b = _cast_to(op, start, a), _cast_to(op, start, b)
    if zero_points:
        a, b = a - _cast_to(op, start, zero_points[0]), b - _cast_to(op, start, zero_points[1])
    axes: list[Any] = list(map(loops_of, _maps(op))) or formula.split(" ")
    return _plus(start, contraction(a, b, *axes))


def _softmax(op: Operation, x: Tensor, out: Tensor) -> Tensor:
    given = fields(op)["dimension"]
    axis = given.value.data if hasattr(given, "value") else given.get_values()[0]
    return plain_softmax(x, axis)


_PRODUCTS = {
    **{"dot": "k k ", "matvec": "mk k m", "vecmat": "k kn n", "matmul": "mk kn mn", "contract": ""},
    **{"matmul_transpose_a": "km kn mn", "matmul_transpose_b": "mk nk mn"},
    **{"batch_matvec": "bmk bk bm", "batch_vecmat": "bk bkn bn", "batch_matmul": "bmk bkn bmn"},
    **{"batch_matmul_transpose_a": "bkm bkn bmn", "batch_matmul_transpose_b": "bmk bnk bmn"},
    **{"quantized_matmul": "mk kn mn", "quantized_batch_matmul": "bmk bkn bmn"},
    "batch_reduce_matmul": "bmk bkn mn",
}
_POINTWISE: dict[str, tuple[Any, ...]] = {
    "add": ("arith.addf", "arith.addi", "arith.ori"),
    "sub": ("arith.subf", "arith.subi"),
    "mul": ("arith.mulf", "arith.muli"),
    "div": ("arith.divf", "arith.divsi"),
    **dict.fromkeys(("max", "max_signed"), ("arith.maximumf", "arith.maxsi")),
    **dict.fromkeys(("min", "min_signed"), ("arith.minimumf", "arith.minsi")),
    **{"div_unsigned": ("arith.divui",), "max_unsigned": ("arith.maxui",), "min_unsigned": ("arith.minui",)},
    **{"negf": ("arith.negf",), "select": ("arith.select",), "abs": ("math.absf",)},
    **{"square": (np.square,), "reciprocal": (np.reciprocal,)},
    **{name: (f"math.{name}",) for name in ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "powf")},
    **{name: (f"math.{name}",) for name in ("floor", "ceil", "round")},
}
"""What each stands for on floats, then on integers and on i1 where that differs."""
WITH_BODIES: dict[str, Callable[..., list[Any]]] = {
    "linalg.generic": _generic,
    "linalg.map": _map,
    "linalg.reduce": _reduce,
}
NAMED_OPS: dict[str, Callable[..., Tensor]] = {
    **{f"linalg.{kind}": partial(_named, kind) for kind in _POINTWISE},
    **{f"linalg.{name}": partial(_product, formula) for name, formula in _PRODUCTS.items()},
    "linalg.elementwise": lambda op, *operands: _named(fields(op)["kind"].data, op, *operands),
    "linalg.fill": _copy,
    "linalg.copy": _copy,
    "linalg.broadcast": _broadcast,
    "linalg.transpose": lambda op, x, out: x.transpose(fields(op)["permutation"].get_values()),
    "linalg.softmax": _softmax,
}
