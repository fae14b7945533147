"""What linalg spells out and the dialect has whole: softmax, batched and quantized products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shapewise.dialects.constants import constant_array
from shapewise.dialects.elements import F32, QUANTIZED
from shapewise.dialects.glue import BroadcastOp, ReshapeOp, TransposeOp
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp
from shapewise.dialects.products import QMatmulOp
from shapewise.graph import Tensor
from shapewise.graph.layers import softmax
from shapewise.graph.shapes import made_by


def known_number(x: Any) -> Any:
    """What every element holds, if that is a constant."""
    if not isinstance(x, Tensor):
        return x if isinstance(x, int) else None
    array = constant_array(made_by(made_by(x, BroadcastOp)[1], ReshapeOp)[1].value)
    return array.item() if array is not None and array.size == 1 else None


def _operands(x: Tensor | None, op_type: type, kind: str, count: int = 1) -> Sequence[Any]:
    """The operands of the op that made x, if it is of this kind; else Nones."""
    op = made_by(x, op_type)[0] if x is not None else None
    return (
        [x.graph.tensors[v] for v in op.operands]
        if x is not None and op and op.kind == kind
        else [None] * count
    )


def divide(a: Tensor, b: Tensor) -> Tensor:
    """exp(x - max(x)) over its sum is a softmax."""
    x, top = _operands(_operands(a, ElementwiseOp, "exp")[0], ElementwiseOp, "sub", 2)
    is_softmax = (
        x is not None and _operands(top, ReduceOp, "max")[0] is x and _operands(b, ReduceOp, "sum")[0] is a
    )
    if not is_softmax:
        return a / b
    # Scores that a condition hides become scores plus a mask, which attention takes.
    condition, *sides = _operands(x, ElementwiseOp, "where", 3)
    for hidden in (0, 1) if condition is not None else ():
        if known_number(sides[hidden]) == -math.inf and sides[1 - hidden].shape == x.shape:
            mask = np.where(condition, *[-math.inf, 0.0][:: 1 - 2 * hidden]).astype(x.dtype)
            hiding = softmax(sides[1 - hidden] + mask)
            x.graph.known[softmax, hiding.value] = x
            return hiding
    x.graph.known[softmax, (result := softmax(x)).value] = x
    return result


def select(condition: Any, a: Any, b: Any) -> Any:
    """PyTorch zeroes a softmax where a whole row is -inf, as ours does by itself."""
    if isinstance(condition, bool | np.bool_):
        return a if condition else b
    scores = b.graph.known.get((softmax, b.value)) if isinstance(b, Tensor) else None
    if scores is not None and known_number(a) == 0:
        lowest = scores.graph.literal(-math.inf, F32, as_scalar=False)
        if condition is np.all(
            np.equal(scores.astype(np.float32), lowest), (scores.ndim - 1,), keepdims=True
        ):
            return b
    return np.where(condition, a, b)


def _unflattened(x: Tensor, kept: int) -> Tensor:
    """x before a reshape that only joined the axes ahead of its last few."""
    source = made_by(x, ReshapeOp)[1]
    return source if source.ndim > x.ndim and source.shape[-kept:] == x.shape[-kept:] else x


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. linalg has one batch axis at most, so the others were flattened; that is undone."""
    shape = (*a.shape[:-1], *b.shape[-1:][: b.ndim - 1])
    if b.ndim == 2:
        rows = _unflattened(a, 1)
        quantized = _quantized(rows, b)
        return (rows @ b if quantized is None else quantized).reshape(shape)
    batches = [x.shape[:-2] for x in (_unflattened(a, 2), _unflattened(b, 2)) if x.ndim > 3]
    if not batches or a.shape[:-2] != b.shape[:-2]:
        return a @ b
    left, right = (x.reshape(*min(batches, key=len), *x.shape[-2:]) for x in (a, b))
    return (left @ right).reshape(shape)


def before_flattening(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Adds a bias to a product at the product's own rank, so that no reshape stands between them."""
    wide = [x for x in operands if isinstance(x, Tensor) and x.ndim > 1]
    if len(wide) != 1 or (source := _unflattened(wide[0], 1)) is wide[0]:
        return function(*operands)
    result = function(*(source if x is wide[0] else x for x in operands))
    return result.reshape(*wide[0].shape[:-1], result.shape[-1])


def _quantized(x: Tensor, b: Tensor) -> Tensor | None:
    """x times `((float(w) - float(zero_points)) * scales).T`, with one scale an output or a group."""
    transposed, weights = made_by(b, TransposeOp)
    scaled = made_by(weights, ReshapeOp)[1]
    factors = _operands(scaled, ElementwiseOp, "mul", 2)
    if (
        not transposed
        or factors[0] is None
        or not all(isinstance(size, int) and size for size in scaled.shape)
    ):
        return None
    values, scales = sorted(factors, key=lambda factor: -factor.size)
    per_group = (*scaled.shape[:-1], 1)
    shifted, zeros = _operands(values, ElementwiseOp, "sub", 2)

    def integers(floats: Tensor, shape: Sequence[int]) -> Tensor | None:
        (source,) = _operands(made_by(floats, ReshapeOp)[1], ElementwiseOp, "cast")
        return (
            source if source is not None and source.element in QUANTIZED and floats.shape == shape else None
        )

    w = integers(values if shifted is None else shifted, scaled.shape)
    zero_points = None if zeros is None else integers(zeros, per_group)
    if (
        w is None
        or scales.shape != per_group
        or scaled.shape[0] != weights.shape[0]
        or x.element is not scaled.element
    ):
        return None
    if zeros is not None and (zero_points is None or zero_points.element is not w.element):
        return None
    columns = weights.shape[0]
    return x.graph.add(
        QMatmulOp,
        *(x, w.reshape(weights.shape), scales.reshape(columns, -1)),
        zero_points=None if zero_points is None else zero_points.reshape(columns, -1),
        group_size=scaled.shape[-1],
    )
