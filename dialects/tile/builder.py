"""Building tile ops, with Python's operators on tiles and its `with` for regions.

with t.fold("key", 0, keys, 96, [zeros]) as fold:
    fold.yields(t.reduce("sum", t.load(x[row, fold.index]), fold.index))
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np
from xdsl.dialects.arith import ConstantOp
from xdsl.dialects.builtin import FloatAttr, IndexType, LocationAttr, UnitAttr, f32, i32
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from shapewise.dialects.elements import BOOL, F32, FLOATS, I64, Element, element_of
from shapewise.dialects.options import to_attribute
from shapewise.dialects.panels import Panels
from shapewise.dialects.pointwise import FUNCTIONS, ElementwiseOp
from shapewise.dialects.rewriting import constant_op
from shapewise.dialects.tile import ops
from shapewise.dialects.tile.base import Clauses
from shapewise.dialects.tile.formulas import Formula, Index, atom_of
from shapewise.dialects.tile.types import Axis, TileType, axes_of, free_axes, names_of


def _binary(kind: str, is_reflected: bool = False) -> Callable[[Tile, Operand], Tile]:
    return lambda a, b: a.t.map(kind, *((b, a) if is_reflected else (a, b)))


@dataclass(frozen=True, eq=False)
class Tile:
    t: TileBuilder
    value: SSAValue

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_binary(k, True) for k in ("add", "sub", "mul", "div"))
    __and__, __or__, __lt__, __le__, __gt__, __ge__ = map(_binary, ("and", "or", "lt", "le", "gt", "ge"))
    equals, differs, max, min = map(_binary, ("eq", "ne", "max", "min"))

    @property
    def element(self) -> Element:
        return element_of(self.value)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.value)

    @property
    def formula(self) -> Formula:
        return Formula.of(self.value)

    def __getitem__(self, indices: Index | Sequence[Index]) -> Formula:
        return self.formula[indices]

    def where(self, if_true: Operand, if_false: Operand) -> Tile:
        return self.t.map("where", self, if_true, if_false)

    def fma(self, factor: Operand, addend: Operand) -> Tile:
        return self.t.map("add", self * factor, addend, fused=True)

    def to(self, element: Element) -> Tile:
        return self if element is self.element else self.t.map("cast", self, element=element)

    def replaces(self, op: Operation) -> None:
        """Takes the place of the op's result, and erases the op."""
        op.results[0].replace_all_uses_with(self.value)
        Rewriter.erase_op(op)

    def named(self, name: str | None) -> Self:
        self.value.name_hint = name or self.value.name_hint
        return self


Operand: TypeAlias = Tile | float


@dataclass
class Body:
    """The inside of a fold or a `when`. Its `results` are known once the `with` has ended."""

    index: Formula
    state: list[Tile]
    yielded: Sequence[Tile] = ()
    results: list[Tile] = field(default_factory=list)

    def yields(self, *tiles: Tile) -> None:
        self.yielded = tiles


class TileBuilder:
    def __init__(self, point: InsertPoint, location: LocationAttr | None = None) -> None:
        self._point, self.location = point, location
        self.order: list[str] = []
        """The axes of new tiles come in this order, after any others. The last of them is in the lanes."""
        self._names: set[str] = set()
        self._constants: dict[tuple[bytes, Element], Tile] = {}

    @classmethod
    def before(cls, op: Operation) -> Self:
        """For a pass that rewrites the op."""
        t, grid = cls(InsertPoint.before(op), op.location), op
        while not isinstance(grid, ops.GridOp) and (parent := grid.parent_op()):
            grid = parent
        t._names = {
            name for inner in grid.walk() for x in (*inner.operands, *inner.results) for name in names_of(x)
        }
        t.order = list(names_of(op.results[0])) if op.results else []
        return t

    def tile(self, value: SSAValue) -> Tile:
        return Tile(self, value)

    def lanes_last(self, *ranges: Index) -> None:
        self.order = [_axis(index).name for index in ranges]

    def insert(self, op: Operation, name: str | None = None) -> Operation:
        op.location = self.location or op.location
        Rewriter.insert_op(op, self._point)
        if name:
            op.results[0].name_hint = name
        return op

    def _add(
        self,
        op_type: type[ops.TileOp],
        clauses: Clauses,
        result: Attribute,
        name: str | None,
        **named: Any,
    ) -> Tile:
        return Tile(self, self.insert(op_type.make(clauses, [result], **named), name).results[0])

    def _sorted(self, axes: Sequence[Axis]) -> list[Axis]:
        places = {name: place for place, name in enumerate(self.order)}
        return sorted(dict.fromkeys(axes), key=lambda axis: places.get(axis.name, -1))

    def _new_axis(self, name: str, bound: int | None) -> Axis:
        name = stem = re.sub(r"\W", "_", name)
        number = 1
        while name in self._names:
            number += 1
            name = f"{stem}{number}"
        self._names.add(name)
        return Axis(name, bound)

    def index(self, name: str, index: Index) -> Index:
        """The same formula under a name, unless it is as short as one."""
        if isinstance(index, int) or isinstance(index.atom, SSAValue):
            return index
        axes = self._sorted(free_axes(index))
        ir_type = TileType.of(axes, I64.type) if axes else IndexType()
        return self._add(ops.IndexOp, {"": [index]}, ir_type, name).formula

    def indices(self, index: Index, element: Element, name: str | None = None) -> Tile:
        """A formula's values, for pointwise ops."""
        ir_type = TileType.of(self._sorted(free_axes(index)), element.type)
        return self._add(ops.IndexOp, {"": [index]}, ir_type, name)

    def range(
        self,
        name: str,
        start: Index,
        stop: Index,
        bound: int | None = None,
        *,
        cut: Index = 0,
        padded: bool = False,
    ) -> Formula:
        if bound is None and isinstance(size := stop - start, int):
            bound = max(1, size)
        axis = self._new_axis(name, bound)
        clauses: Clauses = {"": [start], "to": [stop], "cut": [] if cut == 0 else [cut]}
        return self._add(
            ops.RangeOp, clauses, TileType.of([axis], I64.type), axis.name, padded=padded
        ).formula

    def constant(self, number: float, element: Element = F32, name: str | None = None) -> Tile:
        with np.errstate(over="ignore"):
            array = np.array(number).astype(element.dtype)
        if (key := (array.tobytes(), element)) not in self._constants:
            is_negative_zero = array == 0 and np.signbit(array)
            is_plain = element is F32 and not is_negative_zero and not np.isnan(array)
            op = ConstantOp(FloatAttr(float(array), f32)) if is_plain else constant_op(array, element)
            self._constants[key] = Tile(self, self.insert(op, name).results[0])
        return self._constants[key]

    def load(self, access: Formula, name: str | None = None) -> Tile:
        ir_type = TileType.of(self._sorted(free_axes(access)), element_of(access.atom.source).type)
        return self._add(ops.LoadOp, {"": [access]}, ir_type, name or "loaded")

    def map(self, kind: str, *operands: Operand, element: Element | None = None, **flags: bool) -> Tile:
        """A `sw.elementwise`. A number takes the element of the tiles beside it, and mixed floats are f32."""
        conditions, values = (operands[:1], operands[1:]) if kind == "where" else ((), operands)
        elements = {x.element for x in values if isinstance(x, Tile)}
        is_mixed = len(elements) > 1 and elements <= set(FLOATS)
        common = F32 if is_mixed or not elements else elements.pop()
        tiles = [x if isinstance(x, Tile) else self.constant(x, BOOL) for x in conditions]
        tiles += [x.to(common) if isinstance(x, Tile) else self.constant(x, common) for x in values]
        element = element or (BOOL if FUNCTIONS[kind].gives == (BOOL,) else common)
        axes = self._sorted([axis for x in sorted(tiles, key=lambda x: -len(x.axes)) for axis in x.axes])
        op = ElementwiseOp.create(
            operands=[tile.value for tile in tiles],
            result_types=[TileType.of(axes, element.type)],
            attributes={"kind": to_attribute(kind)} | {flag: UnitAttr() for flag in flags if flags[flag]},
        )
        return Tile(self, self.insert(op, kind).results[0])

    def bitcast(self, tile: Tile, element: Element) -> Tile:
        return self._add(ops.BitcastOp, {"": [tile.formula]}, TileType.of(tile.axes, element.type), None)

    def _loops(self, usual: Sequence[Axis], wanted: Sequence[Axis]) -> str | None:
        return None if list(usual) == list(wanted) else ", ".join(axis.name for axis in wanted)

    def hold(
        self,
        tile: Tile,
        name: str | None = None,
        layout: Sequence[Formula] | None = None,
        transposes: bool = False,
    ) -> Tile:
        """`layout` gives its axes in memory. With `transposes` it is read along the last of them but one."""
        axes = self._sorted(tile.axes) if layout is None else list(map(_axis, layout))
        order = [*axes[:-2], *reversed(axes[-2:])] if transposes else self._sorted(axes)
        loops = self._loops(axes, order)
        ir_type = TileType.of(axes, tile.element.type)
        return self._add(ops.HoldOp, {"": [tile.formula]}, ir_type, name, loops=loops, transposes=transposes)

    def scratch(self, layout: Sequence[Formula], element: Element, name: str | None = None) -> Tile:
        return self._add(ops.ScratchOp, {}, TileType.of(map(_axis, layout), element.type), name)

    def store(self, tile: Tile, access: Formula, transposes: bool = False) -> None:
        usual = list(dict.fromkeys([*free_axes(access), *tile.axes]))
        tile = tile.to(element_of(access.atom.source))
        loops = self._loops(usual, self._sorted(usual))
        self.insert(ops.StoreOp.make({"": [tile.formula, access]}, loops=loops, transposes=transposes))

    def prefetch(self, access: Formula, *, ordered: bool = False, **named: Any) -> None:
        """If it is `ordered`, it shares the loops of the ops around it."""
        loops = self._loops(free_axes(access), self._sorted(free_axes(access))) if ordered else None
        self.insert(ops.PrefetchOp.make({"": [access]}, loops=loops, **named))

    def reduce(
        self,
        kind: str,
        tile: Tile,
        over: Formula,
        name: str | None = None,
        also: Sequence[Formula] = (),
        **named: Any,
    ) -> Tile:
        """The result has the ranges in `also`, even if the tile is the same all along them."""
        usual = list(dict.fromkeys([*tile.axes, _axis(over)]))
        loops = self._sorted([*usual, *map(_axis, also)])
        ir_type = TileType.of(
            [axis for axis in loops if axis != _axis(over)], i32 if kind == "any" else tile.element.type
        )
        named["loops"] = None if named.get("lazy") else self._loops(usual, loops)
        return self._add(
            ops.ReduceOp, {"": [tile.formula], "over": [over]}, ir_type, name, kind=kind, **named
        )

    def dot(
        self,
        a: Tile,
        b: Tile,
        over: Formula,
        name: str | None = None,
        layout: Sequence[Formula] | None = None,
        only_if: Index = 1,
        **named: Any,
    ) -> Tile:
        """`named` are the attributes of a `tile.dot`."""
        axes = self._sorted([axis for axis in (*a.axes, *b.axes) if axis != _axis(over)])
        clauses: Clauses = {
            "": [a.formula, b.formula],
            "over": [over],
            "if": [] if only_if == 1 else [only_if],
        }
        ir_type = TileType.of(axes if layout is None else map(_axis, layout), f32)
        return self._add(ops.DotOp, clauses, ir_type, name, **named)

    def quantize(self, tile: Tile, access: Formula, over: Formula, at: Index, layout: Panels) -> None:
        clauses: Clauses = {"": [tile.formula, access], "over": [over], "at": [] if at == 0 else [at]}
        named = {"depth": layout.depth, "group_size": layout.group, "per_word": layout.per_word}
        self.insert(ops.QuantizeOp.make(clauses, (), (), **named))

    def skip(self, condition: Index) -> None:
        if condition != 0:
            self.insert(ops.SkipOp.make({"if": [condition]}))

    @contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        outside = self._point, self._constants
        self._point, self._constants = InsertPoint.at_end(block), dict(self._constants)
        yield
        self._point, self._constants = outside

    def _yield(self, tiles: Sequence[Tile]) -> None:
        self.insert(ops.YieldOp.make({"": [tile.formula for tile in tiles]}))

    @contextmanager
    def grid(
        self, kernel: str, sizes: dict[str, Index], threads: int, work: Index, **named: Any
    ) -> Iterator[list[Index]]:
        """Gives a coordinate for each of the sizes."""
        last = list(sizes)[-1:] if named.get("interleave") else []
        kept = {name: size for name, size in sizes.items() if size != 1 or name in last}
        block = Block(arg_types=[IndexType()] * len(kept))
        for argument, name in zip(block.args, kept):
            argument.name_hint = name
        coordinates = dict(zip(kept, map(Formula.of, block.args)))
        self._names, self.order = set(), []
        with self._inside(block):
            yield [coordinates.get(name, 0) for name in sizes]
        _erase_unused(block)
        clauses: Clauses = {"in": list(kept.values()), "work": [work]}
        self.insert(ops.GridOp.make(clauses, (), [Region(block)], kernel=kernel, threads=threads, **named))

    @contextmanager
    def fold(
        self,
        name: str,
        start: Index,
        stop: Index,
        block_size: int | None = None,
        init: Sequence[Tile] = (),
        combine: Callable[[list[Tile], list[Tile]], Sequence[Tile]] | None = None,
        splits: Index = 1,
        names: Sequence[str | None] = (),
        layouts: Sequence[Sequence[Formula]] = (),
    ) -> Iterator[Body]:
        """Without a `block_size`, its index is a single one. `layouts` are the state's, if not `init`'s."""
        index_type = TileType.of([self._new_axis(name, block_size)], I64.type) if block_size else IndexType()
        axes = [list(map(_axis, layout)) for layout in layouts] or [list(tile.axes) for tile in init]
        types = [] if combine else [TileType.of(own, tile.element.type) for own, tile in zip(axes, init)]
        block = Block(arg_types=[index_type, *types])
        block.args[0].name_hint = name
        body = Body(Formula.of(block.args[0]), self._named(block.args[1:], names))
        with self._inside(block):
            yield body
            self._yield(body.yielded)
        regions = [Region(block)]
        if combine:
            types = [TileType.of(tile.axes, tile.element.type) for tile in body.yielded]
            regions.append(Region(joining := Block(arg_types=types * 2)))
            tiles = self._named(joining.args, [n and f"{n}_{side}" for side in "ab" for n in names])
            with self._inside(joining):
                self._yield(combine(tiles[: len(types)], tiles[len(types) :]))
        clauses: Clauses = {
            "from": [start],
            "to": [stop],
            "init": [tile.formula for tile in init],
            "splits": [] if splits == 1 else [splits],
        }
        op = self.insert(ops.FoldOp.make(clauses, types, regions))
        body.results = self._named(op.results, names)

    def _named(self, values: Sequence[SSAValue], names: Sequence[str | None]) -> list[Tile]:
        """There may be fewer names."""
        tiles = [Tile(self, value) for value in values]
        for tile, name in zip(tiles, names):
            tile.named(name)
        return tiles

    @contextmanager
    def when(self, condition: Index, *otherwise: Tile) -> Iterator[Body]:
        """The body's `state` is the tiles that it replaces."""
        body = Body(Formula({}), list(otherwise))
        if condition == 1:
            yield body
            body.results = list(body.yielded)
            return
        with self._inside(block := Block()):
            yield body
            self._yield(body.yielded)
        clauses: Clauses = {"": [condition], "else": [tile.formula for tile in otherwise]}
        types = []
        for old, new in zip(otherwise, body.yielded):
            axes = new.axes if len(new.axes) > len(old.axes) else old.axes
            types.append(TileType.of(axes, old.element.type))
        op = self.insert(ops.WhenOp.make(clauses, types, [Region(block)]))
        body.results = [Tile(self, result) for result in op.results]


def _axis(index: Index) -> Axis:
    """That of a range."""
    return axes_of(atom_of(index))[0]


def _erase_unused(block: Block) -> None:
    """A range is also used by each tile that has its axis."""
    axes: set[Axis] = set()
    for op in list(block.walk(reverse=True, region_first=True)):
        is_named = isinstance(op, ops.RangeOp) and axes_of(op.result)[0] in axes
        if op.results and not op.regions and not op.results[0].first_use and not is_named:
            Rewriter.erase_op(op)
        else:
            axes.update(axis for result in op.results for axis in axes_of(result))
