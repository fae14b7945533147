"""The patterns that xDSL's `canonicalize` applies to `sw` ops. None changes a bit of any result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.traits import HasCanonicalizationPatternsTrait

from shapewise.dialects.base import SwOp
from shapewise.dialects.constants import constant_array
from shapewise.dialects.elements import BF16, F16, F32, F64, Element, computed_in, element_of
from shapewise.dialects.fusion import YieldOp
from shapewise.dialects.glue import BroadcastOp, ConcatOp, PadOp, ReshapeOp, SliceOp, TransposeOp
from shapewise.dialects.pointwise import CumsumOp, ElementwiseOp
from shapewise.dialects.products import MatmulOp
from shapewise.dialects.rewriting import Rewrite, number_of, producer, tensor
from shapewise.dialects.scan import ScanOp
from shapewise.dialects.sizes import UNKNOWN, shape_of
from shapewise.dialects.symbols import axis_name

Fold = Callable[[Any, Rewrite], SSAValue | None]
"""Gives a simpler value for an op's result, or builds nothing and gives None."""
_EXACT: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"neg": np.negative, "sqrt": np.sqrt, "cast": np.asarray},
}


@dataclass(frozen=True)
class Folds(HasCanonicalizationPatternsTrait, RewritePattern):
    """The trait of an op that has patterns. The first that applies wins."""

    folds: tuple[Fold, ...]

    @classmethod
    def get_canonicalization_patterns(cls) -> tuple[RewritePattern, ...]:
        return ()

    def get_patterns(self, op: type[Operation]) -> tuple[RewritePattern, ...]:
        return (self,)

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if isinstance(op, SwOp) and isinstance(op.parent_op(), FuncOp):  # a fusion stays as it was decided
            rewrite = Rewrite(op, rewriter)
            if simpler := next(filter(None, (fold(op, rewrite) for fold in self.folds)), None):
                rewrite.finish(simpler)


def is_exact_cast(source: Element, result: Element) -> bool:
    if source.is_float:
        return result is source or (result in (F32, F64) and result.bits > source.bits)
    digits = {F64: 53, F32: 24, F16: 11, BF16: 8}.get(result)
    if not digits and result.is_float:
        return False
    low, high = (-(2**digits), 2**digits) if digits else result.limits
    return low <= source.limits[0] and source.limits[1] <= high


def _same_view(op: ReshapeOp | BroadcastOp | SliceOp | PadOp, rewrite: Rewrite) -> SSAValue | None:
    is_moved = any(getattr(op, "offsets", ())) or any(step != 1 for step in getattr(op, "steps", ()))
    return None if is_moved or "sizes" in op.attributes or op.source.type != op.result.type else op.source


def _view_of_view(op: ReshapeOp | BroadcastOp, rewrite: Rewrite) -> SSAValue | None:
    """With a `?`, the inner view checks the call's sizes, and the outer one may read sizes from it."""
    inner = producer(op.source, type(op))
    if not inner or UNKNOWN in shape_of(inner.source.type) + shape_of(inner.result.type) or op.sizes:
        return None
    return rewrite.add(type(op), inner.source, shape=shape_of(op.result.type))


def _slice_of_slice(op: SliceOp, rewrite: Rewrite) -> SSAValue | None:
    inner, shape = producer(op.source, SliceOp), shape_of(op.result.type)
    if not inner or UNKNOWN in (*shape_of(inner.source.type), *shape_of(inner.result.type), *shape):
        return None
    if 0 in shape:  # where it starts may lie outside the source
        return None
    starts = zip(inner.start(shape_of(inner.source.type)), op.start(shape_of(op.source.type)), inner.spacing)
    offsets = [first + second * step for first, second, step in starts]
    steps = [first * second for first, second in zip(inner.spacing, op.spacing)]
    return rewrite.add(SliceOp, inner.source, shape=shape, offsets=offsets, steps=set(steps) != {1} and steps)


def _merged_transpose(op: TransposeOp, rewrite: Rewrite) -> SSAValue | None:
    is_needless = producer(op.source, TransposeOp) or list(op.permutation) == sorted(op.permutation)
    return rewrite.transposed(op.source, op.permutation) if is_needless else None


def _view_of_constant(op: ReshapeOp | TransposeOp, rewrite: Rewrite) -> SSAValue | None:
    array, shape = constant_array(op.source), shape_of(op.result.type)
    if array is None or UNKNOWN in shape or not (array.size == 1 or op.source.has_one_use()):
        return None
    moved = array.transpose(op.permutation) if isinstance(op, TransposeOp) else array.reshape(shape)
    return rewrite.constant(moved, element_of(op.result))


def _lone_part(op: ConcatOp, rewrite: Rewrite) -> SSAValue | None:
    return op.parts[0] if len(op.parts) == 1 else None


def _transposed_weights(op: MatmulOp, rewrite: Rewrite) -> SSAValue | None:
    inner, rank = producer(op.b, TransposeOp), len(shape_of(op.b.type))
    if not inner or rank < 2 or inner.permutation[-2] != rank - 1:
        return None
    b = rewrite.transposed(op.b, [*range(rank - 2), rank - 1, rank - 2])
    return rewrite.copy(op, b=b, transpose_b=not op.transpose_b)


def _transposed_by_a_vector(op: MatmulOp, rewrite: Rewrite) -> SSAValue | None:
    """`a.T @ v` is `v @ a`, which can fuse with what computes v."""
    inner, ranks = producer(op.a, TransposeOp), [len(shape_of(x.type)) for x in (op.a, op.b)]
    if not inner or ranks != [2, 1] or inner.permutation[0] != 1 or not op.streams_a or op.plan:
        return None
    return rewrite.copy(op, a=op.b, b=inner.source)


def _is_neutral(op: ElementwiseOp, operand: SSAValue) -> bool:
    if (number := number_of(operand)) is None:
        return False
    if op.kind in ("mul", "div"):
        return number == 1
    # The float that changes nothing is -0 in a sum, and +0 in a difference.
    return number == 0 and (not op.element.is_float or (math.copysign(1, number) < 0) == (op.kind == "add"))


def _identity(op: ElementwiseOp, rewrite: Rewrite) -> SSAValue | None:
    """x * 1, x - 0 and their kin, a cast to the same type, a known condition, and two negations."""
    same = op.a
    match op.kind:
        case "add" | "sub" | "mul" | "div" if _is_neutral(op, op.b):
            pass
        case "add" | "mul" if _is_neutral(op, op.a):
            same = op.b
        case "where" if (condition := number_of(op.a)) is not None:
            same = op.inputs[1 if condition else 2]
        case "neg" | "not" if (inner := producer(op.a, ElementwiseOp, op.kind)) and inner.a.type == op.a.type:
            return inner.a if inner.a.type == op.result.type else None
        case kind if kind != "cast":
            return None
    may_broadcast = any(UNKNOWN in shape_of(value.type) for value in op.inputs if value is not same)
    return same if same.type == op.result.type and not may_broadcast else None


def _cast_of_cast(op: ElementwiseOp, rewrite: Rewrite) -> SSAValue | None:
    inner = producer(op.a, ElementwiseOp, "cast") if op.kind == "cast" else None
    if not inner or not is_exact_cast(element_of(inner.a), middle := element_of(op.a)):
        return None
    if middle.is_float and not element_of(inner.a).is_float and not element_of(op.result).is_float:
        return None  # a float saturates where an integer wraps
    return rewrite.elementwise("cast", inner.a, element=element_of(op.result))


def _float_constants(op: ElementwiseOp, rewrite: Rewrite) -> SSAValue | None:
    """Only single numbers, and functions that every executor rounds alike."""
    element, shape = element_of(op.result), shape_of(op.result.type)
    if op.kind not in _EXACT or not element.is_float or set(shape) - {1}:
        return None
    numbers = [number_of(value) for value in op.inputs]
    if None in numbers:
        return None
    with np.errstate(all="ignore"):
        operands = np.array(numbers).astype(computed_in(element).dtype)
        return rewrite.constant(np.full(shape, _EXACT[op.kind](*operands)), element)


def cumsum_as_scan(op: CumsumOp, rewrite: Rewrite) -> SSAValue:
    element, rank = element_of(op.source), len(shape_of(op.source.type))
    terms = rewrite.transposed(op.source, [rank - 1, *range(rank - 1)])
    wide, shape = F64 if element.is_float else element, shape_of(terms.type)[1:]
    sizes = ", ".join(axis_name(1, axis + 1) for axis, size in enumerate(shape) if size is UNKNOWN)
    first = rewrite.add(BroadcastOp, rewrite.constant(-0.0, wide), terms, shape=shape, sizes=sizes or None)
    step = Block(arg_types=[first.type, tensor(shape, element)])
    step.add_op(term := ElementwiseOp.make(first.type, step.args[1], kind="cast"))
    step.add_op(total := ElementwiseOp.make(first.type, step.args[0], term.result, kind="add"))
    step.add_op(rounded := ElementwiseOp.make(step.args[1].type, total.result, kind="cast"))
    step.add_op(YieldOp(total.result, rounded.result))
    rewrite.insert(scan := ScanOp.around(step, [first, terms], [first.type, terms.type], states=1, inputs=1))
    return rewrite.transposed(scan.results[1], [*range(1, rank), 0])


CumsumOp.traits.add_trait(Folds((cumsum_as_scan,)))
ReshapeOp.traits.add_trait(Folds((_same_view, _view_of_view, _view_of_constant)))
BroadcastOp.traits.add_trait(Folds((_same_view, _view_of_view)))
SliceOp.traits.add_trait(Folds((_same_view, _slice_of_slice)))
PadOp.traits.add_trait(Folds((_same_view,)))
TransposeOp.traits.add_trait(Folds((_merged_transpose, _view_of_constant)))
ConcatOp.traits.add_trait(Folds((_lone_part,)))
MatmulOp.traits.add_trait(Folds((_transposed_weights, _transposed_by_a_vector)))
ElementwiseOp.traits.add_trait(Folds((_float_constants, _identity, _cast_of_cast)))
