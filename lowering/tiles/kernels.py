"""Building a function's kernels as tiles, among the buffers and the sizes that the loop builder has made."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects.builtin import MemRefType
from xdsl.rewriter import InsertPoint

from shapewise.dialects.elements import element_of
from shapewise.dialects.panels import PanelsAttr, ceil_div
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.sizes import ir_shape, shape_of
from shapewise.dialects.tile.base import Clauses
from shapewise.dialects.tile.builder import Tile, TileBuilder
from shapewise.dialects.tile.formulas import Formula, Index, least, unravel
from shapewise.dialects.tile.ops import ViewOp, WeightsOp
from shapewise.dialects.tile.types import free_axes
from shapewise.lowering.formats.weights import PanelWeights
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.copying import element_work, elements_per_task, merged
from shapewise.lowering.loops.indices import Size, identical, product
from shapewise.lowering.loops.views import View, row_major

_SQUARE = 64
"""The side of a task's elements, where arrays lie both ways."""
_MOST_TRANSPOSED = 1 << 19  # elements of scratch


def formula(size: Size) -> Index:
    return size if isinstance(size, int) else Formula(dict(size.terms), size.constant)


def formulas(sizes: Sequence[Size]) -> tuple[Index, ...]:
    return tuple(map(formula, sizes))


class Kernels(TileBuilder):
    def __init__(self, b: Builder) -> None:
        super().__init__(InsertPoint.at_end(b.scopes.stack[-1].block), b.scopes.location)
        self.b = b
        self._views: dict[object, Formula] = {}

    def memory(self, view: View) -> Formula:
        """What loads and stores subscript: the buffer itself, if its type says how it lies."""
        sizes, strides, offset = formulas(view.shape), formulas(view.strides), formula(view.offset)
        is_dense = all(
            size == 1 or identical(a, b) for size, a, b in zip(sizes, view.strides, row_major(view.shape))
        )
        if offset == 0 and is_dense and sizes == shape_of(view.buffer.type):
            return Formula.of(view.buffer)
        if (key := (view.buffer, sizes, strides, offset)) not in self._views:
            clauses: Clauses = {
                "": [Formula.of(view.buffer)],
                "at": [] if offset == 0 else [offset],
                "sizes": sizes,
                "strides": strides,
            }
            op = ViewOp.make(clauses, [MemRefType(element_of(view.buffer).type, ir_shape(sizes))])
            op.result.name_hint = view.buffer.name_hint
            self._views[key] = Formula.of(self.b.scopes.append(op).results[0])
        return self._views[key]

    def broadcast(self, view: View, indices: Sequence[Index]) -> Formula:
        """A subscript without the indices that make no difference, so that its tile lacks their axes."""
        axes = zip(indices, view.shape, view.strides)
        return self.memory(view)[
            [0 if identical(stride * (size - 1), 0) else at for at, size, stride in axes]
        ]

    def read(self, view: View, indices: Sequence[Index], name: str | None = None) -> Tile:
        """A load. What lies across the lanes is transposed into scratch, which fetches each line once."""
        access = self.broadcast(view, indices)
        if not (order := self._crosswise_order(view, access)):
            return self.load(access, name)
        usual, self.order = self.order, order
        tile = self.hold(self.load(access), name, transposes=True)
        self.order = usual
        return tile

    def write(self, tile: Tile, view: View, indices: Sequence[Index]) -> None:
        """A store, which transposes likewise. It has code for each lane, so the tile is computed before."""
        access = self.memory(view)[indices]
        if not (order := self._crosswise_order(view, access)):
            return self.store(tile, access)
        tile = tile.to(element_of(view.buffer))
        tile = self.hold(tile) if isinstance(tile.value.owner, ElementwiseOp) else tile
        usual, self.order = self.order, order
        self.store(tile, access, transposes=True)
        self.order = usual

    def _crosswise_order(self, view: View, access: Formula) -> list[str] | None:
        """If the view lies along another loop than the lanes do: the loops, with that one last but one."""
        bounds = {name: bound or math.inf for name, bound in free_axes(access)}
        if len(bounds) < 2 or not self.order or bounds.keys() - self.order:
            return None
        lane, half = self.order[-1], self.b.lanes // 2
        for index, stride in zip(access.atom.arguments[1:], view.strides):
            names = [axis.name for axis in free_axes(index)]
            if identical(stride, 1) and len(names) == 1 and names != [lane]:
                is_square = min(bounds[names[0]], bounds.get(lane, 0)) > half
                if is_square and math.prod(bounds.values()) <= _MOST_TRANSPOSED:
                    return [*(name for name in self.order[:-1] if name not in names), *names, lane]
        return None

    def weights(self, weights: PanelWeights) -> Formula:
        stored = weights.stored
        parts = zip(WeightsOp.CLAUSES, (stored.values, stored.scales, stored.zero_points))
        shape = ir_shape((*stored.values.shape[:-3], weights.columns, weights.layout.depth))
        op = WeightsOp.make(
            {word: [self.memory(view)] for word, view in parts if view},
            [MemRefType(weights.element.type, shape)],
            layout=PanelsAttr.of(weights.layout),
            format=weights.format.name,
        )
        op.result.name_hint = "weights"
        return Formula.of(self.b.scopes.append(op).results[0])

    @contextmanager
    def flat_grid(
        self, kernel: str, views: Sequence[View], operations: float, threads: int
    ) -> Iterator[tuple[list[View], list[Index]]]:
        """A kernel over views of one shape. Gives them with as few axes as can be, and a task's indices."""
        views = merged(views)
        if (axis := self._crosswise_axis(views)) is not None:
            with self._square_grid(kernel, formulas(views[0].shape), axis, operations, threads) as point:
                yield views, point
            return
        *rows, width = formulas(views[0].shape)
        most, count = elements_per_task(operations), formula(product(views[0].shape[:-1]))
        span = max(1, min(self.b.range(views[0].shape[-1]).high, most))
        height = max(1, most // span)
        sizes = {"i": ceil_div(count, height), "j": ceil_div(width, span)}
        work = least(count, height) * least(width, span) * element_work(operations)
        with self.grid(kernel, sizes, threads, work) as (down, across):
            column = self.range("column", across * span, width, span)
            row = self.range("row", down * height, count, height) if rows and height > 1 else down
            self.lanes_last(column)
            yield views, [*unravel(row, rows), column]

    def _crosswise_axis(self, views: Sequence[View]) -> int | None:
        """A long axis, other than the last, along which one of the views lies."""
        *rows, width = (self.b.range(size).high > self.b.lanes // 2 for size in views[0].shape)
        for view in views if width else ():
            for axis, is_long in enumerate(rows):
                if is_long and identical(view.strides[axis], 1) and not identical(view.strides[-1], 0):
                    return axis
        return None

    @contextmanager
    def _square_grid(
        self, kernel: str, shape: Sequence[Index], down: int, operations: float, threads: int
    ) -> Iterator[list[Index]]:
        *outer, width = shape
        height = outer.pop(down)
        sizes = {"b": math.prod(outer), "i": ceil_div(height, _SQUARE), "j": ceil_div(width, _SQUARE)}
        with self.grid(kernel, sizes, threads, _SQUARE**2 * element_work(operations)) as (b, i, j):
            row = self.range("row", i * _SQUARE, height, _SQUARE)
            column = self.range("column", j * _SQUARE, width, _SQUARE)
            self.lanes_last(row, column)
            point = unravel(b, outer)
            yield [*point[:down], row, *point[down:], column]

    def copy(self, source: View | None, out: View) -> None:
        """A kernel. Without a source, it writes zeros."""
        kernel = "copy" if source else "fill"
        with self.flat_grid(kernel, [out, source or out], 0, 1) as ((into, given), point):
            tile = self.read(given, point) if source else self.constant(0, element_of(out.buffer))
            self.write(tile, into, point)
