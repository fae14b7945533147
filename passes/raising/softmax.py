"""exp(x - max(x)), divided by its sum at once or after a product, is a softmax."""

import math

from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.canonicalization import is_exact_cast
from shapewise.dialects.elements import F16, F32, I64, element_of
from shapewise.dialects.glue import BroadcastOp, ReshapeOp
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp, SoftmaxOp
from shapewise.dialects.products import MatmulOp
from shapewise.dialects.rewriting import Rewrite, number_of, operands_of, producer
from shapewise.dialects.sizes import shape_of
from shapewise.passes.raising.matching import (
    KnownShapes,
    noting_misses,
    require,
    steering,
    users_of,
)

_LONGEST_F16_ROW = 2**15  # the sum of a longer one may overflow


def raise_softmax(op: ElementwiseOp, shapes: KnownShapes) -> None:
    if op.kind == "div":
        _raise_quotient([op], op.a, op.b, shapes)
    elif op.kind == "mul":
        for weights, factor in (op.inputs, op.inputs[::-1]):
            if (inverse := producer(factor, ElementwiseOp, "div")) and number_of(inverse.a) == 1:
                return _raise_quotient([op, inverse], weights, inverse.b, shapes)
    elif op.kind == "where" and number_of(op.b) == 0:
        _absorb_guard(op, shapes)


def _reduction(value: SSAValue, kind: str) -> list[SwOp]:
    """The casts and views from a value back to a reduction, and then that reduction; or nothing."""
    ops: list[SwOp] = []
    while (
        op := producer(value, BroadcastOp)
        or producer(value, ReshapeOp)
        or producer(value, ElementwiseOp, "cast")
    ):
        ops.append(op)
        value = op.operands[0]
    reduce = producer(value, ReduceOp, kind)
    return [*ops, reduce] if reduce else []


def _stays_beside_its_rows(ops: list[SwOp], shapes: KnownShapes) -> bool:
    element, rows = element_of(ops[-1].operands[0]), shapes[ops[-1].output][:-1]
    last_reshape = [op for op in ops if isinstance(op, ReshapeOp)][:1]
    views = [*last_reshape, *(op for op in ops if isinstance(op, BroadcastOp))]
    is_in_place = all(shapes[op.output][:-1] == rows for op in views)
    return is_in_place and all(is_exact_cast(element, element_of(op.output)) for op in ops)


def _raise_quotient(last: list[SwOp], dividend: SSAValue, divisor: SSAValue, shapes: KnownShapes) -> None:
    if not (total := _reduction(divisor, "sum")):
        return
    exp = producer(weights := total[-1].operands[0], ElementwiseOp, "exp")
    if not exp or not (shift := producer(exp.a, ElementwiseOp, "sub")):
        return
    if not (top := _reduction(shift.b, "max")) or top[-1].operands[0] is not shift.a:
        return
    if not (_stays_beside_its_rows(total, shapes) and _stays_beside_its_rows(top, shapes)):
        return
    if (product := _product_between(weights, dividend, shapes)) is None:
        return
    with noting_misses(last[0], "softmax"):
        ops = [*last, *product, *total, exp, shift, *top]
        require(
            all(users_of(op.output) <= set(ops) for op in ops[1:]), "its max, exp or sum has another user"
        )
        is_alike = shapes[last[0].output] == shapes[dividend] and shapes[weights] == shapes[shift.a]
        require(is_alike, "a broadcast changes its shape")
        length = shapes.at_call(weights)[-1] if element_of(weights) is F16 else 0
        require(isinstance(length, int) and length <= _LONGEST_F16_ROW, "its f16 sum may overflow")
        is_wide = all(element_of(op.output) is F32 for op in (*last, *product, exp))
        require(is_wide or not product, "the product before its division may overflow")

        replaced = Rewrite(exp if product else last[0])
        named = steering([op for op in ops if op not in product])
        softmax = replaced.add(
            SoftmaxOp, shift.a, element=element_of(replaced.old.output), plain=True, **named
        )
        if product:
            shapes.replace(Rewrite(last[0]), dividend)
        shapes.replace(replaced, softmax)


def _product_between(weights: SSAValue, value: SSAValue, shapes: KnownShapes) -> list[SwOp] | None:
    """The ops from a value back to the weights: none, or a product that keeps their rows, and reshapes."""
    ops: list[SwOp] = []
    result = value
    while value is not weights:
        op = value.owner
        keeps_rows = isinstance(op, ReshapeOp) and shapes[op.source][-1:] == shapes[value][-1:]
        is_product = isinstance(op, MatmulOp) and not op.bias and len(shape_of(op.b.type)) > 1
        if not (keeps_rows or is_product):
            return None
        ops.append(op)  # type: ignore[arg-type]
        value = ops[-1].operands[0]
    products = sum(isinstance(op, MatmulOp) for op in ops)
    return ops if not ops or (products == 1 and shapes[result][:-1] == shapes[weights][:-1]) else None


def _before_casts(value: SSAValue) -> SSAValue:
    while (source := operands_of(value, "cast")) and is_exact_cast(element_of(source[0]), element_of(value)):
        value = source[0]
    return value


def _before_negations(value: SSAValue) -> tuple[SSAValue, bool]:
    """The truth that a value only converts or denies, and whether it denies it."""
    is_denied = False
    while (op := producer(value, ElementwiseOp)) and op.kind in ("cast", "not"):
        if op.kind == "not" and op.element.kind != "bool":
            break
        value, is_denied = op.a, is_denied ^ (op.kind == "not")
    return value, is_denied


def _any_of_a_row(truth: SSAValue) -> ReduceOp | None:
    """The reduction behind `any`: a maximum or, as ONNX exports have it, a count that is above zero."""
    sides = operands_of(truth, "gt")
    if sides and number_of(sides[1]) == 0 and element_of(sides[0]) is I64:
        return producer(sides[0], ReduceOp, "sum")
    return producer(truth, ReduceOp, "max")


def _absorb_guard(guard: ElementwiseOp, shapes: KnownShapes) -> None:
    """PyTorch's `where(all(x == -inf), 0, softmax(x))` is what `sw.softmax` means by default."""
    weights = guard.inputs[2]
    softmax = producer((*operands_of(weights, "cast"), weights)[0], SoftmaxOp)
    if not softmax or weights.type != guard.result.type:
        return
    any_shown, is_none_shown = _before_negations(guard.a)
    if not is_none_shown or not (reduce := _any_of_a_row(any_shown)):
        return
    comparison, is_denied = _before_negations(reduce.source)
    sides = operands_of(comparison, "eq" if is_denied else "ne")
    if not sides or _before_casts(sides[0]) is not _before_casts(softmax.source):
        return
    is_alone = weights.has_one_use() and softmax.result.has_one_use()
    if is_alone and number_of(sides[1]) == -math.inf and shapes[guard.result] == shapes[weights]:
        softmax.attributes.pop("plain", None)
        shapes.replace(Rewrite(guard), weights)
