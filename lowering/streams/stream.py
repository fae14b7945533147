"""Which ops can be one stream, how its tasks divide the work, and its plans."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import MAX_THREADS, STREAM, Plan
from shapewise.lowering.fusion.anatomy import MAX_OPS
from shapewise.lowering.fusion.axes import Axis, closest_axis, wide
from shapewise.lowering.fusion.nodes import Node, cone, nominal_size
from shapewise.lowering.fusion.steps import Illegal, require
from shapewise.lowering.kernels.attention.plans import KEY_BLOCK
from shapewise.lowering.kernels.attention.schedule import BLOCKS_PER_SUM
from shapewise.lowering.kernels.family import ValueShapes
from shapewise.lowering.streams.derivation import Derivation
from shapewise.lowering.streams.masks import Bounds, bounds_of
from shapewise.lowering.streams.reading import Reader, attention_among, reduced_operand
from shapewise.lowering.streams.terms import Term, parts
from shapewise.machine.target import Target

LEAST_KEYS = 128
"""Shorter rows are as well off whole, but for a top-k, which only this kernel fuses."""
_LONGEST_WHOLE, _LONGEST_INNER, _DEEPEST_OUTER = 1024, 4096, 1024
_FEW_ROWS = 8
_CHEAP_SPLITS = 16
_POINTS_PER_THREAD = 4  # with so many, the threads are busy without splitting a fold


def may_stream(nodes: Sequence[Node], outputs: Sequence[Node]) -> bool:
    """A quick test: whether some long values that it computes are reduced, and so never stored."""
    inside, largest = set(nodes), max(nominal_size(node.shape) for node in outputs)
    if attention := attention_among(nodes):  # it takes pointwise ops into a kernel of its own
        return nominal_size(attention.in_memory[1].shape[2:3]) >= LEAST_KEYS and any(
            map(reduced_operand, nodes)
        )
    for node in nodes:
        if (source := reduced_operand(node)) in inside and source and source.shape:
            is_long = nominal_size(source.shape[-1:]) >= LEAST_KEYS or node.kind == "other"
            if (
                is_long
                and nominal_size(source.shape) > largest
                and (node.kind == "other" or _does_more(source, nodes))
            ):
                return True
    return False


def _does_more(source: Node, nodes: Sequence[Node]) -> bool:
    """Whether it comes from a product, a reduction, indices, or operands that are all smaller than it."""
    behind = cone([source], nodes)
    given = (x for node in behind for x in node.operands if x not in behind)
    return any(reduced_operand(node) or node.kind == "iota" for node in behind) or all(
        nominal_size(x.shape) < nominal_size(source.shape) for x in given
    )


class Stream:
    """Raises Illegal.

    Its `key` is the axis that it runs along. Each task has one index of each `outer` axis and a tile of the
    `row` axis, and all of any other.
    """

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        require(len({node.op for node in nodes}) <= MAX_OPS, f"a kernel holds {MAX_OPS} ops at most")
        require(not any(0 in node.shape for node in nodes), "one of its values is empty")
        self.reader = reader = Reader(nodes, outputs)
        self.key, self.terms = reader.key, parts(reader.outputs.values())
        self.reducers = [term for term in self.terms if term.over is self.key]
        require(self.reducers, "it reduces nothing along its longest axis")
        self.derivation: Derivation | None = None
        """None if it has whole rows, since they are short and do not separate."""
        try:
            self.derivation = Derivation(reader.terms, self.key, reader.channels, reader.outputs.values())
        except Illegal:
            if not isinstance(self.key.size, int) or self.key.size > _LONGEST_WHOLE:
                raise
        self._divide()

    def __str__(self) -> str:
        skips = "; it passes over the keys that its mask hides" * bool(self.bounds.shown)
        return f"{self.derivation or 'its rows are short, and stay whole'}{skips}"

    def _divide(self) -> None:
        results = [wide(axes) for axes in self.reader.axes.values()]
        slots = {term.detail[1] for term in self.reducers if term.kind == "top"}
        shared = {axis for term in self.reducers for axis in term.axes} - self.reader.channels - slots
        require(all(shared <= set(axes) for axes in results), "a result lacks an axis of its rows")
        self.outer = [axis for axis in results[0] if axis in shared]
        dots = [term for term in self.terms if term.kind == "dot"]
        # A product's other operand is the same for all of a tile's rows.
        rows = [
            axis for axis in self.outer if not any(all(axis in x.axes for x in dot.operands) for dot in dots)
        ]
        self.row = self.outer.pop(self.outer.index(rows[-1])) if rows else None
        self.inner = {axis for term in self.terms for axis in term.axes} - {self.key, self.row, *self.outer}
        self.inner |= {axis for axes in results for axis in axes} - {self.row, *self.outer}
        require(
            all(x.over not in (*self.outer, self.row) for x in self.terms if x.over), "it reduces its rows"
        )
        for axis in self.inner:
            require(
                isinstance(axis.size, int) and axis.size <= _LONGEST_INNER,
                "a task would need all of a long axis",
            )
        for dot in dots:
            own = dot.axes - {*self.outer}
            require(
                dot.over is self.key or self.key in own or any(t.over is self.key for t in parts([dot])),
                "a product before the stream stays a kernel of its own",
            )
            require(
                dot.over is self.key or own - {self.row} == {self.key} or self.key not in own,
                "a product gives several scores for each key",
            )
            require(
                dot.operands[1].kind != "weights" or self.row or not self.outer,
                "its packed weights meet no rows",
            )
        for term in self.terms:
            sizes = [axis.size for axis in term.axes & self.inner]
            require(nominal_size(tuple(sizes)) <= _LONGEST_INNER, "a task would have to hold too much")

    @property
    def states(self) -> list[Term]:
        return self.derivation.states if self.derivation else []

    @cached_property
    def bounds(self) -> Bounds:
        return bounds_of(self.states, self.key, [*self.outer, *wide([self.row])])

    @property
    def sorts(self) -> bool:
        return any(term.kind == "top" for term in self.reducers)

    @cached_property
    def has_rows_in_lanes(self) -> bool:
        """Or else the keys are in the lanes, and then for a product with the values its columns."""
        scores = [term for term in self.terms if term.kind == "dot" and self.key in term.axes]
        if not self.row or any(
            x.operands[1].kind == "weights" or nominal_size((x.detail[0].size,)) > _DEEPEST_OUTER
            for x in scores
        ):
            return False
        if isinstance(self.row.size, int) and self.row.size <= _FEW_ROWS:
            return False
        matrices = [term for term in self.terms if term.kind == "load" and term.axes >= {self.row, self.key}]
        has_products = any(term.kind == "dot" for term in self.terms)
        return has_products or all(unit_axis(term) is self.row for term in matrices)

    def keys_and_rows(self, sizes: ValueShapes) -> tuple[int, int]:
        """To plan for. The code takes any size, so a call with none is planned as one with one."""
        return max(1, self.key.size_in(sizes)), max(1, self.row.size_in(sizes)) if self.row else 1

    def plans(self, own: Plan, sizes: ValueShapes, target: Target, threads: int) -> Iterator[Plan]:
        """Each is `own` but for its kernel, tiles and splits."""
        keys, rows = self.keys_and_rows(sizes)
        for tile_rows, block_rows, block in self._tiles(rows, target):
            points = math.prod(axis.size_in(sizes) for axis in self.outer) * ceil_div(rows, block_rows)
            is_few = points < _POINTS_PER_THREAD * threads
            # A long sum needs larger blocks, which may leave the first cache, or else more splits.
            is_long = keys > block * BLOCKS_PER_SUM * (_CHEAP_SPLITS if is_few else 1)
            block = min(block * (4 if is_long and block <= KEY_BLOCK else 1), round_up(keys, target.lanes))
            least = min(ceil_div(keys, block * BLOCKS_PER_SUM), MAX_THREADS)
            most = min(round_up(least, threads), MAX_THREADS) if is_few else least
            for splits in {1} if self.sorts or not self.derivation else {least, most}:
                yield replace(
                    own,
                    threads=1,
                    kernel=STREAM,
                    tile_rows=tile_rows,
                    block_rows=block_rows,
                    block_columns=block,
                    splits=splits,
                    pad=1,
                    align_rows=1,
                )

    def _tiles(self, rows: int, target: Target) -> Iterator[tuple[int, int, int]]:
        """The rows of a register tile and of a task, and the keys of a block."""
        has_products, lanes = any(term.kind == "dot" for term in self.terms), target.lanes
        if self.has_rows_in_lanes:
            for vectors in range(1, 4 if target.registers <= 16 else 5):
                if (tile := vectors * lanes) < rows + lanes:
                    yield tile, tile, KEY_BLOCK
            if not has_products and rows > 4 * lanes:  # wide rows of a matrix, read in long runs
                yield lanes, min(round_up(rows, lanes), 1024), 16
        elif any(term.kind == "dot" and self.key in term.axes for term in self.terms) and self.row:
            height = target.tile_height(2)
            for count in (8, 24) if rows > _FEW_ROWS else ():
                yield height, min(count * height, round_up(rows, height)), 256
            if rows <= 4 * _FEW_ROWS:
                yield min(rows, target.registers // 4), rows, 512
        else:
            widest = max((axis.size for axis in self.inner), default=1)
            tile = min(rows, _FEW_ROWS) if has_products else 1
            yield tile, tile, round_up(min(2048 // tile, max(1, target.l2_bytes // 32 // widest)), lanes)


def unit_axis(load: Term) -> Axis | None:
    return closest_axis(*load.detail)
