"""A product, any pointwise work, a softmax and a second product are one `sw.attention`."""

import math
from functools import cache
from typing import Any

from xdsl.ir import SSAValue

from shapewise.dialects.attention import MAX_HEAD_SIZE, AttentionOp
from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import F32, element_of
from shapewise.dialects.glue import BroadcastOp, ReshapeOp
from shapewise.dialects.panels import panels_of
from shapewise.dialects.plan import PlanAttr
from shapewise.dialects.pointwise import ElementwiseOp, SoftmaxOp
from shapewise.dialects.products import MatmulOp
from shapewise.dialects.rewriting import Rewrite, number_of, operands_of, producer
from shapewise.dialects.sizes import Shape, is_one, shape_of
from shapewise.passes.raising.heads import HeadViews, padded
from shapewise.passes.raising.matching import (
    KnownShapes,
    NearMiss,
    noting_misses,
    require,
    steering,
    users_of,
)
from shapewise.passes.raising.scores import DOT, Term, cast, outer_values, scoring_of

_MAX_STEPS = 64  # that are searched from a softmax back to its product


def raise_attention(softmax: SoftmaxOp, shapes: KnownShapes) -> None:
    if not (products := _products_before(softmax)):
        return
    with noting_misses(products[0], "attention"):
        after, is_guarded = _ops_after(softmax, shapes)
        misses = []
        for first in products:
            rewrite = Rewrite(after[-1], origin=first)
            try:
                group = _Group(
                    [first, *_ops_between(first, softmax, shapes), softmax, *after], rewrite, shapes
                )
                spelled = "guarded" if is_guarded else "plain" if softmax.plain else "softmax"
                return shapes.replace(rewrite, group.attention(softmax.source, spelled))
            except NearMiss as miss:
                rewrite.discard_unused()
                misses.append(miss)
        raise misses[0]


def _products_before(softmax: SoftmaxOp) -> list[MatmulOp]:
    """Those that reach it through pointwise ops and reshapes, the nearest first."""
    values = [softmax.source]
    for value in values:
        if isinstance(op := value.owner, ElementwiseOp | ReshapeOp) and len(values) < _MAX_STEPS:
            inputs = op.inputs if isinstance(op, ElementwiseOp) else [op.source]
            values += [x for x in dict.fromkeys(inputs) if x not in values and element_of(x).is_float]
    return [value.owner for value in values if isinstance(value.owner, MatmulOp)]


def _check_step(op: Any, scores: SSAValue, shapes: KnownShapes) -> None:
    if isinstance(op, ReshapeOp):
        keeps_matrices = op.source is scores and shapes[op.result][-2:] == shapes[scores][-2:]
        require(keeps_matrices, "a reshape mixes the queries or the keys with other axes")
    else:
        is_alike = shapes.at_call(op.result) == shapes.at_call(scores)
        require(is_alike, "a mask may broadcast the scores to a larger shape")


def _ops_between(first: MatmulOp, softmax: SoftmaxOp, shapes: KnownShapes) -> list[SwOp]:
    ops: list[SwOp] = [first]
    for op in ops:
        for user in dict.fromkeys(use.operation for use in op.output.uses if use.operation is not softmax):
            require(isinstance(user, ElementwiseOp | ReshapeOp), "the scores have a second user")
            require(len(ops) < _MAX_STEPS, "too many ops work on the scores")
            _check_step(user, op.output, shapes)
            if user not in ops:
                ops.append(user)
    return ops[1:]


def _ops_after(softmax: SoftmaxOp, shapes: KnownShapes) -> tuple[list[SwOp], bool]:
    """Up to the second product and the reshapes after it; and whether one puts zeros in the place of NaN."""
    ops: list[SwOp] = []
    weights, is_guarded = softmax.output, False
    while True:
        users = users_of(weights)
        if guard := next((op for op in users if _is_guard(op, weights)), None):
            users, is_guarded = users - {_nan_test(guard.a, weights)}, True
        require(len(users) <= 1, "the softmax has a second user")
        user = next(iter(users), None)
        is_cast = isinstance(user, ElementwiseOp) and user.kind == "cast" and element_of(user.result).is_float
        if not (guard or is_cast or isinstance(user, ReshapeOp)):
            break
        _check_step(user, weights, shapes)
        ops.append(user)  # type: ignore[arg-type]
        weights = ops[-1].output
    if not isinstance(user, MatmulOp) or user.a is not weights or not weights.has_one_use():
        raise NearMiss("the softmax is not the left operand of a matmul")
    require(not user.bias, "the second matmul has a bias")
    is_alike = shapes.at_call(user.result)[:-1] == shapes.at_call(weights)[:-1]
    require(is_alike, "the values may broadcast the weights to a larger batch")
    ops.append(user)
    while isinstance(view := ops[-1].output.get_user_of_unique_use(), ReshapeOp) and not set(
        view.sized_by
    ) & {op.output for op in ops}:
        if shapes[view.result][-2:] != shapes[view.source][-2:]:
            break
        ops.append(view)
    return ops, is_guarded


def _is_guard(op: Any, weights: SSAValue) -> bool:
    """`where(isnan(weights), 0, weights)`"""
    if not isinstance(op, ElementwiseOp) or op.kind != "where" or op.inputs[2] is not weights:
        return False
    return number_of(op.b) == 0 and op.a.has_one_use() and _nan_test(op.a, weights) is not None


def _nan_test(truth: SSAValue, x: SSAValue) -> object:
    """The comparison of `x != x` or of `not x == x`, if the truth is one of those."""
    denied = operands_of(truth, "not")
    compared, kind = (denied[0], "eq") if denied else (truth, "ne")
    return compared.owner if compared.has_one_use() and operands_of(compared, kind) == (x, x) else None


class _Group:
    """The ops of one attention. Its `leading` axes are those before [L, D]: a batch and heads, or fewer."""

    def __init__(self, ops: list[SwOp], rewrite: Rewrite, shapes: KnownShapes) -> None:
        self.ops, self.rewrite, self.shapes = ops, rewrite, shapes
        self.first, self.second = (op for op in ops if isinstance(op, MatmulOp))
        operands = self.first.a, self.first.b, self.second.b
        require(all(len(shape_of(x.type)) >= 2 for x in operands), "q, k or v is a vector")
        require(not any(panels_of(x.type) for x in operands), "k or v is packed")
        self.views = HeadViews(rewrite, shapes, operands)
        # Front ends flatten batch and heads around a product. The fullest spelling tells them apart again.
        spellings = [shapes[op.output][:-2] for op in ops]
        if (flat := producer(self.first.a, ReshapeOp)) and shapes[flat.source][-2:] == shapes[flat.result][
            -2:
        ]:
            is_whole = shapes.at_call(flat.result)[:-2] == shapes.at_call(self.first.result)[:-2]
            spellings += [shapes[flat.source][:-2]] if is_whole else []
        spellings = [axes for axes in spellings if all(isinstance(n, int) and n > 0 for n in axes[1:])]
        require(spellings, "the head count is dynamic")
        fullest = max(spellings, key=len)
        while len(fullest) > 2 and is_one(fullest[0]):
            fullest = fullest[1:]
        self.leading = fullest if len(fullest) <= 2 else (fullest[0], math.prod(fullest[1:]))
        self.lone_axis_is_batch = False

    def attention(self, scores: SSAValue, spelled: str) -> SSAValue:
        (q, k, v), scale = self._heads()
        inputs, options = scoring_of(self._score(scores), scale)
        named = steering(self.ops)
        if any(op.plan and op.plan.kernel == "rowwise" for op in self.ops) and named["plan"].plan:
            # Each op was planned alone, so no plan fits the whole.
            named |= {"plan": PlanAttr((("threads", named["plan"].plan.threads),)), "reason": None}
        old = self.rewrite.old.output
        result = self.rewrite.add(
            AttentionOp, q, k, v, *inputs, element=element_of(old), **options, spelled=spelled, **named
        )
        shape = self._lifted((*self.leading, *self.shapes[old][-2:]))
        return self.views.reshaped(self.shapes.record(result, shape), self.shapes[old])

    def _lifted(self, shape: Shape) -> Shape:
        return (shape[0], 1, *shape[1:]) if self.lone_axis_is_batch and len(shape) == 3 else padded(shape, 4)

    def _spread(self, value: SSAValue, operand: SSAValue, user: SwOp) -> SSAValue:
        """A view of an operand of `user`, with the leading axes in full."""
        full = self.shapes[user.output][:-2]
        if padded(self.shapes.at_call(operand), len(full) + 2)[:-2] != self.shapes.at_call(user.output)[:-2]:
            value = self.views.broadcast(value, full)
        own = padded(self.shapes[value], len(full) + 2)
        return self.views.reshaped(value, own if self._is_leading(full) else (*self.leading, *own[-2:]))

    def _is_leading(self, axes: Shape) -> bool:
        """All the group's values have as many matrices, and only the first of the leading axes is dynamic."""
        return len(axes) == len(self.leading) and axes[1:] == self.leading[1:]

    def _heads(self) -> tuple[list[SSAValue], float]:
        """q, k and v, and the factor that was taken off the first two."""
        first, second, views, shapes = self.first, self.second, self.views, self.shapes
        (q, q_factor), (k, k_factor), v = views.unscaled(first.a), views.unscaled(first.b), second.b
        k = k if first.transpose_b else views.with_last_axes_swapped(k)
        v = views.with_last_axes_swapped(v) if second.transpose_b else v
        q, k, v = (
            self._spread(q, first.a, first),
            self._spread(k, first.b, first),
            self._spread(v, second.b, second),
        )
        is_grouped = False
        if self.leading and isinstance(self.leading[-1], int) and self.leading[-1] > 0:
            keys, values = (views.unrepeated(x, len(self.leading) - 1) for x in (k, v))
            if keys and values and shapes[keys][-3] == shapes[values][-3]:
                k, v, is_grouped = keys, values, True
        self.lone_axis_is_batch = len(self.leading) == 1 and not is_grouped
        heads = [views.reshaped(x, self._lifted(shapes[x])) for x in (q, k, v)]
        sizes = [shape_of(x.type)[3] for x in heads]
        require(all(isinstance(size, int) for size in sizes), "a head size is dynamic")
        require(
            all(1 <= size <= MAX_HEAD_SIZE for size in sizes), f"a head size is not in 1..{MAX_HEAD_SIZE}"
        )
        require(all(isinstance(shape_of(x.type)[1], int) for x in heads), "the head count is dynamic")
        if len(set(map(element_of, heads))) > 1:
            heads = [self.rewrite.cast(x, F32) for x in heads]
        return heads, q_factor * k_factor

    def _score(self, scores: SSAValue) -> Term:
        @cache
        def term(value: SSAValue, user: SwOp | None) -> Term:
            op = value.owner
            if op is self.first:
                bias = self.first.bias and cast(term(self.first.bias, self.first), F32)
                return cast(Term("add", (DOT, bias), F32) if bias else DOT, element_of(value))
            if isinstance(op, ReshapeOp) and op in self.ops:
                return term(op.source, None)
            if (number := number_of(value)) is not None:
                return Term("number", (), element_of(value), number)
            if isinstance(op, ElementwiseOp) and (op in self.ops or value in outer):
                reader = op if op in self.ops else user
                operands = (term(x, None if x.owner in self.ops else reader) for x in op.inputs)
                return Term(op.kind, tuple(operands), element_of(value))
            assert user
            return Term("input", (), element_of(value), self._extra(value, user))

        given = (x for op in self.ops for x in op.operands if x.owner not in self.ops)
        outer = {value for x in given for value in outer_values(x)}
        return term(scores, None)

    def _extra(self, value: SSAValue, user: SwOp) -> SSAValue:
        """A mask, or an operand of the mods, with axes that broadcast to [B, H, Lq, Lk]."""
        if broadcast := producer(value, BroadcastOp):
            value = broadcast.source
        if len(shape_of(value.type)) <= 2:
            return self.rewrite.cast(value, element_of(value))
        full = self.shapes[user.output][:-2]
        *axes, rows, columns = padded(self.shapes[value], len(full) + 2)
        if self._is_leading(full):
            return self.views.reshaped(value, self._lifted((*axes, rows, columns)))
        is_by_batch = len(self.leading) == 2 and math.prod(full[1:]) == self.leading[1]
        if all(map(is_one, axes[1:] if is_by_batch else axes)):
            return self.views.reshaped(value, (axes[0], 1, rows, columns))
        value = self._spread(value, value, user)
        return self.views.reshaped(value, self._lifted(self.shapes[value]))
