"""A structured op as whole-tensor code: each operand is laid along the loops, and the body applied to all."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineMap,
)

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.glue import BroadcastOp
from shapewise.graph import Tensor
from shapewise.graph.shapes import made_by
from shapewise.linalg.idioms import product

_AFFINE: dict[AffineBinaryOpKind, Any] = {
    AffineBinaryOpKind.Add: np.add,
    AffineBinaryOpKind.Mul: np.multiply,
    AffineBinaryOpKind.Mod: np.remainder,
    AffineBinaryOpKind.FloorDiv: np.floor_divide,
    AffineBinaryOpKind.CeilDiv: lambda a, b: -(-a // b),
}


def loops_of(affine: AffineMap) -> list[int | None]:
    """For each axis, the loop that runs along it, if it is just that."""
    return [result.position if isinstance(result, AffineDimExpr) else None for result in affine.results]


class Loops:
    """A value of the body is a tensor that broadcasts to `shape`, which has one axis for each loop."""

    def __init__(self, operands: Sequence[Any], maps: Sequence[AffineMap]) -> None:
        sizes = {
            loop: size
            for x, affine in reversed(list(zip(operands, maps, strict=True)))
            for loop, size in zip(loops_of(affine), np.shape(x), strict=True)
        }
        self.shape = tuple(sizes[loop] for loop in range(maps[0].num_dims))
        self.like: Tensor = operands[-1]

    def counter(self, loop: int) -> Any:
        counts = np.arange(self.shape[loop], like=self.like)
        return counts.reshape(self.shape[loop], *[1] * (len(self.shape) - 1 - loop))

    def read(self, x: Any, affine: AffineMap) -> Any:
        if not affine.results:
            return x
        loops = loops_of(affine)
        used = [loop for loop in loops if loop is not None]
        fixed = [r.value for r in affine.results if isinstance(r, AffineConstantExpr)]
        if len(set(used)) + len(fixed) < len(loops):
            return self.extract(x, [self._evaluate(result) for result in affine.results])
        if any(x.shape[axis] != self.shape[loop] for axis, loop in enumerate(loops) if loop is not None):
            np.broadcast_to(
                x, [size if loop is None else self.shape[loop] for size, loop in zip(x.shape, loops)]
            )
        # A broadcast is left to the op that reads it.
        source = made_by(x, BroadcastOp)[1]
        if not source.ndim:
            return source
        x = source.reshape(*[1] * (x.ndim - source.ndim), *source.shape)
        x = x[
            tuple(
                slice(None) if loop is not None else fixed.pop(0) * (size != 1)
                for loop, size in zip(loops, x.shape)
            )
        ]
        sizes = dict(zip(used, x.shape))
        shape = [sizes.get(loop, 1) for loop in range(min(used, default=len(self.shape)), len(self.shape))]
        return x.transpose(np.argsort(used).tolist()).reshape(shape) if used else x

    def _evaluate(self, expression: AffineExpr) -> Any:
        match expression:
            case AffineDimExpr():
                return self.counter(expression.position)
            case AffineConstantExpr():
                return expression.value
            case AffineBinaryOpExpr():
                return _AFFINE[expression.kind](
                    self._evaluate(expression.lhs), self._evaluate(expression.rhs)
                )
        raise ShapewiseError("an indexing map cannot have symbols")

    def extract(self, table: Tensor, indices: Sequence[Any]) -> Tensor:
        """`table[indices]`. Where the last indices are the last loops, whole rows are taken."""
        ids, whole = list(indices), 0
        while (
            len(ids) > 1 and whole < len(self.shape) and ids[-1] is self.counter(len(self.shape) - 1 - whole)
        ):
            is_apart = all(
                np.shape(i)[-1 - whole :][:1] in ((), (1,)) or np.ndim(i) <= whole for i in ids[:-1]
            )
            if not is_apart or table.shape[-1 - whole] != self.shape[-1 - whole]:
                break
            ids, whole = ids[:-1], whole + 1
        return table[
            tuple(i.reshape(i.shape[: max(0, i.ndim - whole)]) if isinstance(i, Tensor) else i for i in ids)
        ]

    def whole(self, x: Any) -> Any:
        return np.broadcast_to(np.asarray(x, like=self.like), self.shape)

    def written(self, x: Tensor, affine: AffineMap, shape: Sequence[Any]) -> Tensor:
        """From the loops' axes, where those that were reduced are 1, to an output's."""
        loops = [loop for loop in loops_of(affine) if loop is not None]
        if any(loop is None and size != 1 for loop, size in zip(loops_of(affine), shape)) or len(
            set(loops)
        ) < len(loops):
            raise ShapewiseError("an output must be indexed by distinct loops")
        if loops != sorted(loops):
            x = x.transpose([*loops, *(loop for loop in range(x.ndim) if loop not in loops)])
        return x.reshape(shape)


def contraction(
    a: Tensor, b: Tensor, left: Sequence[Any], right: Sequence[Any], out: Sequence[Any]
) -> Tensor:
    """Einstein's sum as one product. The three lists name the axes."""
    batch = [axis for axis in out if axis in left and axis in right]
    rows, columns = ([axis for axis in out if axis in own and axis not in batch] for own in (left, right))
    inner = [axis for axis in left if axis not in out]
    if sorted(left) != sorted([*batch, *rows, *inner]) or sorted(right) != sorted([*batch, *inner, *columns]):
        raise ShapewiseError("its indexing maps are not those of a product")
    sizes = dict(zip([*right, *left], [*b.shape, *a.shape]))

    def matrices(x: Tensor, axes: Sequence[Any], first: list[Any], second: list[Any]) -> Tensor:
        x = x.transpose([axes.index(axis) for axis in (*batch, *first, *second)])
        own = x.shape[len(batch) :]
        return x.reshape(*x.shape[: len(batch)], math.prod(own[: len(first)]), math.prod(own[len(first) :]))

    order = [*batch, *rows, *columns]
    result = product(matrices(a, left, rows, inner), matrices(b, right, inner, columns))
    return result.reshape([sizes[axis] for axis in order]).transpose([order.index(axis) for axis in out])
