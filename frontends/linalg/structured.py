"""The structured ops. Each named one is a generic op with fixed maps, or a product."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
from xdsl.dialects import arith
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap

from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Tensor
from shapewise.graph.layers import softmax
from shapewise.linalg.idioms import before_flattening, known_number
from shapewise.linalg.loops import Loops, contraction, loops_of
from shapewise.linalg.scalars import REDUCTIONS, SCALAR_OPS, element_for


class Evaluate(Protocol):
    def __call__(self, value: SSAValue, known: dict[SSAValue, Any], loops: Loops) -> Any:
        """A value of a body, given its arguments."""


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


def _run_body(
    evaluate: Evaluate,
    op: Operation,
    operands: Sequence[Any],
    maps: Sequence[AffineMap],
    arguments: Sequence[SSAValue],
) -> list[Any]:
    """Only the results that are used are computed: a maximum comes with its position, wanted or not."""
    block, loops, first = op.regions[0].block, Loops(operands, maps), len(operands) - len(op.results)
    known = {argument: loops.read(x, affine) for argument, x, affine in zip(arguments, operands, maps)}
    assert block.last_op

    def result(number: int, value: SSAValue) -> Tensor:
        start, affine = operands[first + number], maps[first + number]
        reduced = [loop for loop in range(len(loops.shape)) if loop not in loops_of(affine)]
        if not reduced:
            return loops.written(loops.whole(evaluate(value, known, loops)), affine, start.shape)
        if number and len(reduced) == 1 and (term := _maximised(block, first, reduced[0])):
            best = np.argmax(loops.whole(evaluate(term, known, loops)), reduced[0], keepdims=True)
            if known_number(start) == 0 and known_number(operands[first]) == -np.inf:
                return loops.written(best.astype(start.dtype), affine, start.shape)
        combiner, term = _reduction(value, arguments[first + number], arguments[first:])
        if REDUCTIONS[combiner][0] is np.sum and (axes := _product_axes(term, arguments, maps, affine)):
            a, b = (x.astype(start.dtype) for x in operands[:2])
            return _plus(start, contraction(a, b, *axes))
        reduce, neutral = REDUCTIONS[combiner]
        if reduce in (np.all, np.any) and start.dtype != np.bool_:
            raise ShapewiseError("only booleans can be reduced by `and` and `or`")
        total = reduce(loops.whole(evaluate(term, known, loops)), tuple(reduced), keepdims=True)
        total = loops.written(total.astype(start.dtype), affine, start.shape)
        return total if known_number(start) == neutral else SCALAR_OPS[combiner](total, start)

    return [
        result(n, value) if op.results[n].uses else None for n, value in enumerate(block.last_op.operands)
    ]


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
    is_known = isinstance(combiner, Operation) and combiner.name in REDUCTIONS and total in combiner.operands
    if is_known and not is_running(term := combiner.operands[combiner.operands[0] is total]):
        return combiner.name, term
    raise ShapewiseError("a reduction must be a sum, a maximum, a minimum, `and` or `or`")


def _maximised(block: Block, first: int, loop: int) -> SSAValue | None:
    """The value whose first maximum's position is the second result, in PyTorch's way of spelling it."""
    match list(block.ops):
        case [
            index,
            arith.IndexCastOp() as cast,
            arith.MaximumfOp() as top,
            arith.CmpfOp() as wins,
            arith.SelectOp() as pick,
            end,
        ]:
            term, best, position = block.args[0], *block.args[first:]
            is_wired = (*top.operands, *wins.operands, *pick.operands, *end.operands, cast.input) == (
                term,
                best,
                term,
                best,
                wins.result,
                cast.result,
                position,
                top.result,
                pick.result,
                *index.results,
            )
            is_greater = wins.predicate.value.data == 2
            return term if is_wired and is_greater and fields(index)["dim"].value.data == loop else None
    return None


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
    loops = Loops(operands, maps)
    inputs = [np.asarray(loops.read(x, affine), like=operands[-1]) for x, affine in zip(operands[:-1], maps)]
    result = before_flattening(function, inputs).astype(operands[-1].dtype)
    return loops.written(loops.whole(result), maps[-1], operands[-1].shape)


def _elementwise(op: Operation, *operands: Any) -> Tensor:
    kind = fields(op)["kind"].data
    if not (function := SCALAR_OPS.get(f"linalg.{kind.removesuffix('_signed')}")):
        raise ShapewiseError(f"the kind {kind} is not supported")
    return _pointwise(function, op, *operands)


def _broadcast(op: Operation, x: Tensor, out: Tensor) -> Tensor:
    return _pointwise(
        lambda x: x, op, x, out, maps=[_without(out.ndim, op), _along(out.ndim, range(out.ndim))]
    )


def _product(formula: str, op: Operation, a: Tensor, b: Tensor, start: Tensor) -> Tensor:
    axes: list[Any] = list(map(loops_of, _maps(op))) or formula.split(" ")
    if (
        not element_for(op.result_types[0]).is_float
        or getattr(fields(op).get("cast"), "data", "") == "cast_unsigned"
    ):
        raise ShapewiseError("a product must give floats, from floats or signed integers")
    return _plus(start, contraction(a.astype(start.dtype), b.astype(start.dtype), *axes))


def _softmax(op: Operation, x: Tensor, out: Tensor) -> Tensor:
    given = fields(op)["dimension"]
    axis = given.value.data if hasattr(given, "value") else given.get_values()[0]
    return softmax(x.swapaxes(axis, -1)).swapaxes(axis, -1)


_PRODUCTS = {
    **{"dot": "k k ", "matvec": "mk k m", "vecmat": "k kn n", "matmul": "mk kn mn", "contract": ""},
    **{"matmul_transpose_a": "km kn mn", "matmul_transpose_b": "mk nk mn"},
    **{"batch_matvec": "bmk bk bm", "batch_vecmat": "bk bkn bn", "batch_matmul": "bmk bkn bmn"},
    **{"batch_matmul_transpose_a": "bkm bkn bmn", "batch_matmul_transpose_b": "bmk bnk bmn"},
    "batch_reduce_matmul": "bmk bkn mn",
}
WITH_BODIES: dict[str, Callable[..., list[Any]]] = {
    "linalg.generic": _generic,
    "linalg.map": _map,
    "linalg.reduce": _reduce,
}
NAMED_OPS: dict[str, Callable[..., Tensor]] = {
    **{
        name: partial(_pointwise, function)
        for name, function in SCALAR_OPS.items()
        if name.startswith("linalg.")
    },
    **{f"linalg.{name}": partial(_product, formula) for name, formula in _PRODUCTS.items()},
    "linalg.elementwise": _elementwise,
    "linalg.fill": partial(_pointwise, lambda x: x),
    "linalg.broadcast": _broadcast,
    "linalg.transpose": lambda op, x, out: x.transpose(fields(op)["permutation"].get_values()),
    "linalg.softmax": _softmax,
}
