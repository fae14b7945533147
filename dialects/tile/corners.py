"""Finding subscripts that leave their buffer, by working out a grid's first point and its last.

If `%row` runs up to 512 and `%x` has 512 rows, `%x[%row + 1]` is found at the last point. What depends on a
dynamic size, on loaded data or on a point between is left to the checked runtime.
"""

import operator
from collections.abc import Callable, Iterable

from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Operation, SSAValue

from shapewise.dialects.errors import error_at
from shapewise.dialects.sizes import shape_of
from shapewise.dialects.tile import ops
from shapewise.dialects.tile.formulas import Call, Formula, Index
from shapewise.dialects.tile.types import axes_of

_FUNCTIONS: dict[str, Callable[..., int]] = {
    "*": operator.mul,
    "floordiv": lambda a, b: a // max(1, b),
    "mod": lambda a, b: a % max(1, b),
    "<=": operator.le,
    "min": min,
    "and": min,
    "max": max,
    "or": max,
    "select": lambda condition, a, b: a if condition > 0 else b,
}


def check_corners(grid: ops.GridOp) -> None:
    for is_last in (False, True):
        corner = _Corner(is_last)
        sizes = [corner.number(size) for size in grid.clause("in")]
        if all(size is None or size > 0 for size in sizes):
            corner.known |= {x: size and (size - 1) * is_last for x, size in zip(grid.body.args, sizes)}
            corner.run(grid.body.ops)


class _Corner:
    def __init__(self, is_last: bool) -> None:
        self.is_last = is_last
        self.known: dict[object, int | None] = {}

    def number(self, index: Index) -> int | None:
        if isinstance(index, int):
            return index
        parts = [self._atom(atom) for atom in index.terms]
        return None if None in parts else index.constant + sum(map(operator.mul, parts, index.terms.values()))

    def _atom(self, atom: object) -> int | None:
        if not isinstance(atom, Call) or atom.name not in _FUNCTIONS:
            return self.known.get(atom)
        arguments = list(map(self.number, atom.arguments))
        return None if None in arguments else int(_FUNCTIONS[atom.name](*arguments))

    def _range(self, value: SSAValue, first: int, end: int) -> None:
        own = Formula.of(value)
        self.known |= {own.first.atom: first, own.end.atom: end}
        self.known[value] = None if end <= first else end - 1 if self.is_last else first

    def run(self, block: Iterable[Operation]) -> None:
        for op in block:
            match op:
                case ops.IndexOp():
                    self.known[op.result] = self.number(op.clause()[0])
                case ops.RangeOp():
                    first, end = self.number(op.clause()[0]), self.number(op.clause("to")[0])
                    if first is not None and end is not None:
                        self._range(
                            op.result, first, min(end, first + (axes_of(op.result)[0].bound or end - first))
                        )
                case ops.FoldOp():
                    self._fold(op)
                case ops.WhenOp() if self.number(op.clause()[0]):
                    self.run(op.body.ops)
                case ops.SkipOp() if self.number(op.clause("if")[0]) != 0:
                    return
                case ops.LoadOp() | ops.StoreOp() if isinstance(op.source.type, MemRefType):
                    self._access(op)

    def _fold(self, op: ops.FoldOp) -> None:
        first, end = self.number(op.clause("from")[0]), self.number(op.clause("to")[0])
        if first is not None and end is not None and (first := max(0, first)) < end:
            size = next((axis.bound for axis in axes_of(op.body.args[0])), None) or 1
            start = (end - 1 if self.is_last else first) // size * size
            self._range(op.body.args[0], max(first, start), min(end, start + size))
            self.run(op.body.ops)

    def _access(self, op: ops.AccessOp) -> None:
        indices = list(map(self.number, op.access.arguments[1:]))
        for axis, (index, size) in enumerate(zip(indices, shape_of(op.source.type))):
            if (
                index is not None
                and isinstance(size, int)
                and 0 not in shape_of(op.source.type)
                and not 0 <= index < size
            ):
                raise error_at(op, f"its subscript reaches {index} on axis {axis}, which has size {size}")
