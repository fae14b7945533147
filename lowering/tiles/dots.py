"""`tile.dot` on the one microkernel: as outer products, as inner products, or by a plan's multiplier."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from xdsl.ir import SSAValue

from shapewise.dialects.elements import BF16, F32, I32, element_of
from shapewise.dialects.errors import error_at
from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.dialects.tile.formulas import Call
from shapewise.dialects.tile.ops import DotOp, LoadOp, PrefetchOp, WeightsOp
from shapewise.dialects.tile.types import axes_of, free_axes, names_of
from shapewise.lowering.formats.format import Stored
from shapewise.lowering.formats.registry import FORMATS
from shapewise.lowering.formats.weights import DenseWeights, PanelWeights, Weights
from shapewise.lowering.kernels.product.accumulation import Part, sum_part
from shapewise.lowering.kernels.product.activations import quantize_row, quantized_words, widen_row
from shapewise.lowering.kernels.product.describe import operands_of
from shapewise.lowering.kernels.product.schedule import ProductSchedule, product_schedule
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.contract import contract, dot_columns, dot_products, even_tiles, tile_of
from shapewise.lowering.loops.indices import Size, Truth, identical
from shapewise.lowering.loops.lanes import order_of_sum_each
from shapewise.lowering.loops.staging import Rows
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import CACHE_LINE, View
from shapewise.lowering.tiles.lazy import Known, Lazy
from shapewise.lowering.tiles.places import Held, NotAffine, Point
from shapewise.lowering.tiles.sweeps import interleaved_sums

Epilogue = Callable[[Sequence[tuple[Point, Vec]]], None]
"""Takes the sums of one register tile."""


class DotEmitter:
    """The result's axes are any leading ones, then `down` a register tile, then `across` it."""

    def __init__(self, tiles: Lazy, op: DotOp, prefetches: Sequence[PrefetchOp]) -> None:
        self.tiles, self.op, self.b, self.prefetches = tiles, op, tiles.b, prefetches
        (self.summed,), self.names = names_of(op.values("over")[0]), names_of(op.result)
        self.left, self.right = op.values()
        if self.names[-1] in names_of(self.left):
            self.left, self.right = self.right, self.left
        has_rows = len(self.names) > 1 and self.names[-2] not in names_of(self.right)
        self.leading = self.names[:-2] if has_rows else self.names[:-1]
        self.down = self.names[-2] if has_rows else None
        self.across = self.names[-1]
        self.depth = tiles.spans[self.summed]

    def held(self) -> Held:
        if self.op.kernel not in ("outer", "inner"):
            return self.tiles.placed(self._by_plan(), self.names)
        *rows, columns = (axis.bound or 0 for axis in axes_of(self.op.result))
        sums = self.tiles.placed(scratch(self.b, "sums", *rows, round_up(columns, self.b.lanes)), self.names)

        def store(results: Sequence[tuple[Point, Vec]]) -> None:
            for point, vector in results:
                self.tiles.line(sums, point)[0].store(0, vector)

        (self.outer if self.op.kernel == "outer" else self._inner)(store)
        return sums

    @contextmanager
    def _each_matrix(self) -> Iterator[Point]:
        point = Point()
        with ExitStack() as loops:
            for name in self.leading:
                span = self.tiles.spans[name]
                point = point.moved(name, span.start + loops.enter_context(self.b.loop(0, span.computed)))
            yield point

    def _row_tiles(self, corner: Point) -> Iterator[tuple[Size, list[Point]]]:
        """The first row of each register tile, and a point in each of its rows. The last row may repeat."""
        if not self.down:
            yield 0, [corner]
            return
        b, span, most = self.b, self.tiles.spans[self.down], self.op.rows
        size = span.computed
        for start, stop, height in even_tiles(size, most, 1) if isinstance(size, int) else [(0, size, most)]:
            with b.loop(start, stop, height) as first:
                rows = [span.start + b.min(first + i, size - 1) for i in range(height)]
                yield first, [corner.moved(self.down, row) for row in rows]

    def _column_tiles(self) -> Iterator[tuple[Size, list[tuple[Size, Size]]]]:
        """The first column of each register tile, and where each of its vectors starts, with its count."""
        b, span, most = self.b, self.tiles.spans[self.across], self.op.vectors
        size, widest = span.computed, min(most * b.lanes, round_up(span.bound, b.lanes))
        runs = even_tiles(size, most, b.lanes) if isinstance(size, int) else [(0, size, widest)]
        for start, stop, width in runs:
            with b.loop(start, stop, width) as first:
                left, valid = span.start + first, width if isinstance(size, int) else size - first
                yield first, [(left + at, b.clamp(valid - at, 0, b.lanes)) for at in range(0, width, b.lanes)]

    def outer(self, epilogue: Epilogue) -> None:
        with self._each_matrix() as corner:
            for column, vectors in self._column_tiles():
                columns = [corner.along(self.across, *vector) for vector in vectors]
                for row, rows in self._row_tiles(corner):
                    sums = self._register_tile(rows, columns, row, column)
                    points = [one.along(self.across, *vector) for one in rows for vector in vectors]
                    epilogue(list(zip(points, sums)))

    def _register_tile(self, rows: list[Point], columns: list[Point], row: Size, column: Size) -> list[Vec]:
        b, ways, width = self.b, self.op.ways, len(columns) * self.b.lanes
        if isinstance(last := columns[-1].count, int):
            width -= b.lanes - last

        def operand(value: SSAValue, point: Point, at: Size) -> Vec:
            known: Known = {}
            return self.tiles.vector(value, point.moved(self.summed, self.depth.start + at), known)

        def part(way: Size) -> list[Vec]:
            def left(i: int, step: Size) -> Vec:
                if i == 0:  # a tile's rows adjoin, so one step stands for as many of their elements
                    self._fetch(self.down, row, step * len(rows), len(rows))
                return operand(self.left, rows[i], step * ways + way)

            def right(j: int, step: Size) -> Vec:
                read = column * (self.depth.bound or 0) + step * width + j * b.lanes
                self._fetch(self.summed, 0, read, b.lanes)
                return operand(self.right, columns[j], step * ways + way)

            zeros, steps = tile_of(len(rows), len(columns), b.splat(0)), ceil_div(self.depth.size - way, ways)
            sums = contract(b, zeros, steps, left, right, self.op.unroll)
            return [total for totals in sums for total in totals]

        return list(interleaved_sums(b, part, order_of_sum_each(ways)))

    def _inner(self, epilogue: Epilogue) -> None:
        b, span = self.b, self.tiles.spans[self.across]
        line = CACHE_LINE // element_of(self.right).size
        with self._each_matrix() as corner:
            for _, rows in self._row_tiles(corner):
                lefts = [self._line(self.left, point) for point in rows]
                width = dot_columns(b.target, len(rows))
                with b.loop(0, span.size, width) as first:
                    columns = [span.start + b.min(first + i, span.size - 1) for i in range(width)]
                    rights = [self._line(self.right, corner.moved(self.across, at)) for at in columns]

                    def fetch(i: int, at: Size, first: Size = first, width: int = width) -> None:
                        self._fetch(self.across, first, at * width + i * line, line, is_by_lines=True)

                    sums = dot_products(b, lefts, rights, self.depth.size, fetch)
                    points = [row.along(self.across, span.start + first, width) for row in rows]
                    epilogue(list(zip(points, sums)))

    def _fetch(self, name: str | None, row: Size, read: Size, step: int, is_by_lines: bool = False) -> None:
        """Of each prefetched tile whose rows are along this axis, the element `read` from a row on."""
        for op in self.prefetches:
            access = self.tiles.clause(op)[0]
            (rows, _), (columns, size) = free_axes(access)
            assert size, "a prefetch that is spread has bounded rows"
            memory = self.tiles.memory(op.source)
            if rows != name or not memory.starts_line(read, step):
                continue
            first, left = self.tiles.spans[rows].start + row, self.tiles.spans[columns].start
            if self._is_dense(access.atom, Point({rows: first, columns: left}, rows), size):
                start, _ = self.tiles.line(access.atom, Point({rows: first, columns: left}, columns))
                start.prefetch(read, op.level)
                continue
            size = round_up(size, step) if is_by_lines else size
            point = Point({rows: first + read // size, columns: left + read % size})
            self.tiles.line(access.atom, point)[0].prefetch(0, op.level)

    def _is_dense(self, access: Call, down: Point, size: Size) -> bool:
        try:
            return identical(self.tiles.line(access, down)[0].strides[0], size)
        except NotAffine:
            return False

    def _line(self, value: SSAValue, point: Point, name: str | None = None) -> View:
        """Of a held tile or a load, from the start of an axis: the summed one, unless another is named."""
        name = name or self.summed
        span = self.tiles.spans[name]
        place = self.tiles.place_of(value)
        try:
            line, _ = self.tiles.line(place, point.along(name, span.start, span.size))
            return replace(line, shape=(span.size,))
        except NotAffine:
            raise error_at(self.op, f"an operand is not evenly spaced along {name}; hold it first") from None

    def _by_plan(self) -> View:
        b, op = self.b, self.op
        rows, columns = (self.tiles.spans[name] for name in self.names)
        weights, first_column = self._weights()
        operands = operands_of(b, weights, bool(op.activations))
        is_paired = element_of(self.left) is element_of(self.right) is BF16
        plan = Plan(
            True, 1, op.kernel, op.rows, rows.bound or 0, columns.bound or 0, align_rows=op.align_rows
        )
        operands = replace(operands, may_pair=is_paired and not operands.block)
        schedule = product_schedule(operands, b.target, plan)
        # Quantized rows have an axis of words in its place, and an x of depth 1 may have neither.
        (along,) = set(names_of(self.left)) - {self.down} or {self.summed}
        is_real = self.tiles.truth(*op.clause("if") or [1])

        def x(row: Size) -> View:
            return self._line(self.left, Point().moved(self.down, rows.start + row), along)

        part = Part(rows.size, first_column, columns.size, x(rows.size) if op.prefetch else None)
        if not schedule.converts_x and not op.activations:
            part = part._replace(transposed=self._transposed_x(x(0)))
        if isinstance(weights, PanelWeights):
            converted = self._converted(x, weights, schedule, rows.size, is_real)
            return sum_part(b, schedule, converted, weights, part, is_real)
        return sum_part(b, schedule, x, weights, part, is_real)

    def _transposed_x(self, first: View) -> View | None:
        """As [inputs, rows], if its rows adjoin, as those of `a.T` do. `first` is the first of them."""
        if identical(first.strides[0], 1) or self.down not in names_of(self.left):
            return None
        rows = self.tiles.spans[self.down]
        point = Point({self.summed: self.depth.start}).along(self.down, rows.start, rows.size)
        try:
            down, _ = self.tiles.line(self.tiles.place_of(self.left), point)
        except NotAffine:
            return None
        matrix = replace(first, shape=(*first.shape, rows.size), strides=(*first.strides, 1))
        return matrix if identical(down.strides[0], 1) else None

    def _weights(self) -> tuple[Weights, Size]:
        """With the column that the tile starts at."""
        tiles, columns = self.tiles, self.tiles.spans[self.across]
        corner = Point({self.across: columns.start, self.summed: self.depth.start})
        load = self.right.owner
        if not isinstance(load, LoadOp) or not isinstance(packed := load.source.owner, WeightsOp):
            down, along = (self._line(self.right, corner, name) for name in (self.across, self.summed))
            readable = columns.size if self.right in tiles.held else columns.limit - columns.start
            shape = readable, self.depth.size
            return DenseWeights(replace(along, shape=shape, strides=(*down.strides, *along.strides))), 0
        assert packed.layout
        if packed.layout.width % self.b.lanes:
            raise error_at(
                packed,
                f"weights in panels of {packed.layout.width} are too narrow for target {self.b.target.name}",
            )
        views = {word or "values": tiles.memory(x) for word in packed.CLAUSES for x in packed.values(word)}
        weights = PanelWeights(FORMATS[packed.format], Stored(packed.layout, **views))
        *expert, column, _ = (tiles.ramp(index, corner).base for index in load.access.arguments[1:])
        return weights.expert(expert[0]) if expert else weights, column

    def _converted(
        self, x: Rows, weights: PanelWeights, schedule: ProductSchedule, count: Size, is_real: Truth
    ) -> Rows:
        """x as the multiplier reads it: quantized, or padded like the weights."""
        b, layout = self.b, weights.layout
        if self.op.activations == "quantized":
            if not schedule.quantizes:
                raise error_at(self.op, "its kernel and its weights do not take quantized rows")
            return x
        if not schedule.converts_x:
            return x
        length, element = (quantized_words(layout), I32) if schedule.quantizes else (layout.padded_depth, F32)
        rows = scratch(b, "rows", schedule.block_rows, round_up(length, b.lanes), element=element)
        with b.when(is_real), b.loop(0, count) as row:
            if schedule.quantizes:
                quantize_row(b, x(row), rows[row], layout, 0, layout.blocks)
            else:
                widen_row(b, x(row), rows[row], layout)
        return rows.__getitem__
