"""Building a function's kernels as tiles, among the buffers and the sizes that the loop builder has made."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects.builtin import MemRefType
from xdsl.rewriter import InsertPoint

from shapewise.dialects.elements import element_of
from shapewise.dialects.panels import PanelsAttr, ceil_div
from shapewise.dialects.sizes import ir_shape, shape_of
from shapewise.dialects.tile.base import Clauses
from shapewise.dialects.tile.builder import TileBuilder
from shapewise.dialects.tile.formulas import Formula, Index, least, unravel
from shapewise.dialects.tile.ops import ViewOp, WeightsOp
from shapewise.lowering.formats.weights import PanelWeights
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.copying import element_work, elements_per_task, merged
from shapewise.lowering.loops.indices import Size, identical, product
from shapewise.lowering.loops.views import View, row_major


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
