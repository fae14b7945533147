"""Counting the work of a stream under a plan, from the terms that its tiles are built from."""

import math

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.dialects.pointwise import FUNCTIONS
from shapewise.lowering.fusion.axes import Axis
from shapewise.lowering.fusion.nodes import Node, operations
from shapewise.lowering.kernels.families import RULES
from shapewise.lowering.kernels.family import ValueShapes
from shapewise.lowering.kernels.work import Work, slots
from shapewise.lowering.streams.reading import behind_views
from shapewise.lowering.streams.stream import Stream, unit_axis
from shapewise.lowering.streams.terms import Term, parts
from shapewise.machine.target import Target

_PER_KEY_OF_A_TOP_K, _PER_SLOT = 12, 16
"""Operations to compare a vector of rows with their last, and to move one of their best down."""
_LONG_RUN = 256
"""Bytes. A matrix that is read in runs of this length takes twice as long, as the CPU cannot fetch ahead."""


class StreamCounter:
    def __init__(self, stream: Stream, sizes: ValueShapes, plan: Plan, target: Target) -> None:
        self.stream, self.sizes, self.plan, self.target = stream, sizes, plan, target
        self.all_keys, rows = stream.keys_and_rows(sizes)
        self.points = math.prod(axis.size_in(sizes) for axis in stream.outer) * ceil_div(
            rows, plan.block_rows
        )
        self.rows = plan.block_rows if stream.has_rows_in_lanes else min(rows, plan.block_rows)
        self.keys = self.all_keys * self._visible_share(rows)
        self.splits = max(1, min(plan.splits, self.all_keys // plan.block_columns))
        self.blocks = max(self.splits, math.ceil(self.keys / plan.block_columns)) if stream.derivation else 1
        self.flops = 0.0
        self._fetched: set[Node] = set()
        size = self.all_keys * plan.block_rows * (16 + sum(axis.size for axis in stream.inner))
        self.work = Work(self.points * self.splits, size / self.splits, 0)

    def _visible_share(self, rows: int) -> float:
        """Of the keys, for a few tiles of rows. Other axes and dynamic starts are taken to be 0."""
        stream, shares = self.stream, []
        for first_row in (
            int((sample + 0.5) / 16 * max(0, rows - self.plan.block_rows)) for sample in range(16)
        ):
            first, end = 0.0, float(self.all_keys)
            for shown in stream.bounds.shown:
                slope, step = shown.terms.get(stream.row, 0), shown.terms[stream.key]
                edge = -(shown.constant + slope * (first_row + (slope > 0) * self.plan.block_rows)) / step
                first, end = (max(first, edge), end) if step > 0 else (first, min(end, edge))
            shares.append(max(1, end - first) / max(1, self.all_keys))
        return sum(shares) / len(shares)

    def _size(self, axis: Axis) -> float:
        if axis in self.stream.outer:
            return 1
        return self.keys if axis is self.stream.key else self.rows if axis is self.stream.row else axis.size

    def _vectors(self, term: Term) -> float:
        """Of all the tasks together, at each place where it is computed."""
        axes = {*term.axes, *filter(None, [term.over])}
        return self.points * max(1, math.prod(map(self._size, axes)) / self.target.lanes)

    def held_bytes(self) -> int:
        """The state, and a block of scores for each product."""
        block = min(self.plan.block_columns, self.all_keys) if self.stream.derivation else self.all_keys
        held = [term for term in self.stream.terms if term.over]
        return int(
            sum(
                4 * math.prod(block if a is self.stream.key else self._size(a) for a in term.axes)
                for term in held
            )
        )

    def launches(self) -> list[Work]:
        stream, work, derivation = self.stream, self.work, self.stream.derivation
        results = derivation.outputs if derivation else list(stream.reader.outputs.values())
        for term in parts([*stream.states, *results]):
            self._count(term)
        for term in parts(derivation.combined()[state] for state in stream.states) if derivation else ():
            work.add(
                pointwise=self.blocks * self._vectors(term) * operations(term.kind) * (term.kind in FUNCTIONS)
            )
        for node in stream.reader.axes:
            work.footprint += (size := math.prod(node.shape_in(self.sizes))) * node.element.size
            work.add(
                transpose=size / self.target.lanes * stream.has_rows_in_lanes,
                move=size / self.target.lanes * self.splits,
            )
        surveys = [
            Work(1, 0, 0).add(load=math.prod(x.detail[0].shape_in(self.sizes)) / self.target.lanes)
            for x in stream.bounds.tame
        ]
        return [work, *surveys, *[Work(1, 0, 0)] * (self.splits > 1)]

    def _count(self, term: Term) -> None:
        stream, work, vectors, lanes = self.stream, self.work, self._vectors(term), self.target.lanes
        if term.kind in ("load", "weights"):
            self._read(term)
        elif term.kind == "dot":
            self._dot(term, vectors)
        elif term.kind == "top" and term.detail[3] == "positions":
            slots_, rows = (
                self._size(term.detail[1]) if term.detail[1] else 1,
                round_up(self.rows, lanes) / lanes,
            )
            insertions = min(
                self.keys, self.rows * slots_ * (1 + math.log(max(1, self.keys / self.rows / slots_)))
            )
            work.add(
                pointwise=self.points
                * rows
                * (self.keys * _PER_KEY_OF_A_TOP_K + insertions * slots_ * _PER_SLOT)
            )
        elif term.over:
            is_along = not (stream.has_rows_in_lanes and stream.row in term.axes)
            rows = (
                self.points
                * math.prod(map(self._size, term.axes))
                * (self.blocks if term.over is stream.key else 1)
            )
            work.add(
                pointwise=vectors * (3 if term.kind == "reduce_max" else 1),
                load=vectors,
                lane_sum=rows * is_along,
                row=rows * is_along,
            )
        elif term.kind in FUNCTIONS:
            work.add(pointwise=vectors * operations(term.kind) * max(1, term.element.size // 4))
        self.flops += (
            vectors * lanes * (2 if term.kind == "dot" else operations(term.kind) if term.operands else 0)
        )

    def _read(self, term: Term) -> None:
        """What lacks an axis of the grid is read again by each task that shares it."""
        stream, work, lanes = self.stream, self.work, self.target.lanes
        if term.kind == "weights":
            problem = RULES[type(term.detail.op)].describe(term.detail.op, self.sizes)
            size, total = problem.weight_bytes, problem.sizes["n"] * problem.sizes["k"] * problem.weight_bytes
            work.weights += total
        else:
            size, total = (
                term.element.size,
                math.prod(term.detail[0].shape_in(self.sizes)) * term.element.size,
            )
        own = size * math.prod(
            self.all_keys if axis is stream.key else self._size(axis) for axis in term.axes
        )
        # A block that is read twice, as keys that are also the values, is in the cache by then.
        source = term.detail if term.kind == "weights" else behind_views(*term.detail)[0]
        if source not in self._fetched:
            self._fetched.add(source)
            work.footprint += total
            work.rereads += max(0, self._vectors(term) * lanes * size - total) * min(
                1, own / self.target.l2_bytes
            )
        if stream.row and term.kind == "load" and unit_axis(term) is stream.row:
            run = size * self.rows
            is_cut = self.rows < stream.row.size_in(self.sizes) and total > self.target.l2_bytes
            work.rereads += total * min(2, _LONG_RUN / run) * is_cut
        is_turned = stream.has_rows_in_lanes and stream.row in term.axes and unit_axis(term) is not stream.row
        work.add(
            **{
                "transpose" if is_turned else "fetch" if term.axes & stream.inner else "load": self._vectors(
                    term
                )
            }
        )

    def _dot(self, term: Term, vectors: float) -> None:
        stream, work, lanes = self.stream, self.work, self.target.lanes
        if stream.has_rows_in_lanes:
            width = ceil_div(self.plan.tile_rows, lanes)
            height = min(
                self.target.tile_height(width),
                8,
                *(self._size(axis) for axis in term.axes - {stream.row, *stream.outer}),
            )
        else:
            width, height = 2 if self.rows > 8 else 8, min(self.rows, self.plan.tile_rows)
            if stream.key in term.axes:  # the keys are staged for many rows, and read in place for a few
                is_packed = term.operands[1].kind == "weights"
                work.add(
                    **{
                        "stage" if is_packed else "transpose" if self.rows > 32 else "load": vectors
                        / self.rows
                    }
                )
        depth = min(
            self._size(term.detail[0]), self.plan.block_columns if term.over is stream.key else math.inf
        )
        work.add(multiply=vectors * slots(height, width) / (height * width), broadcast=vectors / width)
        work.add(tile=vectors / (height * width) / max(1, depth), move=vectors / max(1, depth))
