"""A structured op as whole-tensor code: each operand is laid along the loops, and the body applied to all."""

from collections.abc import Sequence
from string import ascii_letters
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


class LoopNest:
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
        index = []
        for result, size in zip(affine.results, x.shape):
            is_fixed = isinstance(result, AffineConstantExpr)
            index.append((0 if size == 1 else result.value) if is_fixed else slice(None))  # type: ignore[attr-defined]
        x = x[tuple(index)]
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
        while len(ids) > 1 and whole < len(self.shape):
            axis = -1 - whole
            is_counter = (
                ids[-1] is self.counter(len(self.shape) + axis) and table.shape[axis] == self.shape[axis]
            )
            if not is_counter or any(np.ndim(i) > whole and np.shape(i)[axis] != 1 for i in ids[:-1]):
                break
            ids, whole = ids[:-1], whole + 1
        ids = [i.reshape(i.shape[: max(0, i.ndim - whole)]) if isinstance(i, Tensor) else i for i in ids]
        return table[tuple(ids)]

    def whole(self, x: Any) -> Any:
        return np.broadcast_to(np.asarray(x, like=self.like), self.shape)

    def written(self, x: Tensor, affine: AffineMap, shape: Sequence[Any]) -> Tensor:
        """From the loops' axes, where those that were reduced are 1, to an output's."""
        loops = [loop for loop in loops_of(affine) if loop is not None]
        is_fixed = any(loop is None and size != 1 for loop, size in zip(loops_of(affine), shape))
        if is_fixed or len(set(loops)) < len(loops):
            raise ShapewiseError("an output must be indexed by distinct loops")
        if loops != sorted(loops):
            x = x.transpose([*loops, *(loop for loop in range(x.ndim) if loop not in loops)])
        return x.reshape(shape)


def contraction(
    a: Tensor, b: Tensor, left: Sequence[Any], right: Sequence[Any], out: Sequence[Any]
) -> Tensor:
    """Einstein's sum. The three lists name the axes."""
    sizes = dict(zip(left, a.shape, strict=True))
    for axis, size in zip(right, b.shape, strict=True):
        if a.graph.sizes.meet(sizes.setdefault(axis, size), size) is False:
            what = "batch" if axis in out else "inner"
            raise ShapewiseError(f"{what} sizes differ: {sizes[axis]} and {size}")
    if None in sizes:
        raise ShapewiseError("its indexing maps are not those of a product")
    letters = dict(zip(sizes, ascii_letters))
    return np.einsum(
        "{},{}->{}".format(*("".join(map(letters.__getitem__, x)) for x in (left, right, out))), a, b
    )
