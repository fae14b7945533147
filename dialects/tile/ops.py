"""The `tile` ops. docs/tiles.md explains them on an example.

Loads and pointwise ops are lazy: they are computed in registers, wherever they are needed. Every other
result is held in the task's scratch.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, ClassVar

from xdsl.dialects.builtin import IndexType
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.irdl import irdl_op_definition, traits_def
from xdsl.traits import IsTerminator, NoTerminator, Pure

from shapewise.dialects.options import flag, integer_from, one_of, option
from shapewise.dialects.panels import Panels, PanelsAttr
from shapewise.dialects.plan import PRODUCT_KERNELS
from shapewise.dialects.tile.base import ANY, ONE, OPTIONAL, TileOp
from shapewise.dialects.tile.formulas import Call, Index, atoms
from shapewise.dialects.tile.types import free_axes, names_of

TWO, NONE = range(2, 3), range(1)


def _panels(attribute: Attribute) -> Panels:
    if isinstance(attribute, PanelsAttr):
        given: dict[str, Any] = dict(attribute.data)
        return Panels(**given)
    raise ValueError("#sw.panels<...>")


def _names(attribute: Attribute) -> tuple[str, ...]:
    return tuple(name.strip() for name in one_of()(attribute).split(",") if name.strip())


@irdl_op_definition
class ViewOp(TileOp):
    """A buffer, seen with these sizes and strides from the element `at` on."""

    name = "tile.view"
    CLAUSES: ClassVar = {"": ONE, "at": OPTIONAL, "sizes": ANY, "strides": ANY}
    traits = traits_def(Pure())


@irdl_op_definition
class WeightsOp(TileOp):
    """Packed weights as the matrices [..., N, K] that they stand for. Only `tile.dot` can decode a load."""

    name = "tile.weights"
    CLAUSES: ClassVar = {"": ONE, "scales": OPTIONAL, "zero_points": OPTIONAL}
    layout = option("layout", _panels, None)
    format = option("format", one_of(), "")
    traits = traits_def(Pure())


@irdl_op_definition
class GridOp(TileOp):
    """One kernel: its body runs for each point, on any thread. `work` is a point's multiply-adds, roughly."""

    name = "tile.grid"
    CLAUSES: ClassVar = {"in": ANY, "work": ONE}
    RESULTS: ClassVar = NONE
    REGIONS: ClassVar = ("body",)
    kernel = option("kernel", one_of(), "kernel")
    threads = option("threads", integer_from(1), 1)
    interleave = option("interleave", integer_from(1), 1)
    """A task has this many neighbours along the last axis, which take each step of their fold in turn."""
    traits = traits_def(NoTerminator())

    @property
    def body(self) -> Block:
        return self.regions[0].block


@irdl_op_definition
class IndexOp(TileOp):
    """Names a formula. If that has ranges in it, it is a tile along them."""

    name = "tile.index"
    CLAUSES: ClassVar = {"": ONE}
    traits = traits_def(Pure())


@irdl_op_definition
class RangeOp(TileOp):
    """A new axis: the indices from the first formula on, and below `to`, but at most its bound of them.

    Loops over it pause at each multiple of `cut`, so `%range floordiv cut` is the same in all lanes.
    """

    name = "tile.range"
    CLAUSES: ClassVar = {"": ONE, "to": ONE, "cut": OPTIONAL}
    padded = option("padded", flag, False)
    """Held tiles are computed up to its bound, so they need no partial vector. Memory is never overrun."""


class AccessOp(TileOp):
    """An op whose last formula without a keyword is a subscript, such as `%k[%b, %h, %key, %d]`."""

    @property
    def access(self) -> Call:
        found: Call = self.clause()[-1].atom
        return found

    @property
    def source(self) -> SSAValue:
        """The memref, or the held tile, that it subscripts."""
        return self.access.source


class LoopsOp(TileOp):
    """An op that loops over a tile. Neighbours with the same loops share them."""

    loops = option("loops", _names, None)
    """The axes from the outermost, if not in the tile's own order. The last is in the vector lanes."""
    transposes = option("transposes", flag, False)
    """It writes along the last loop but one, by transposing squares of vectors."""


@irdl_op_definition
class LoadOp(AccessOp):
    name = "tile.load"
    CLAUSES: ClassVar = {"": ONE}
    traits = traits_def(Pure())


@irdl_op_definition
class StoreOp(AccessOp, LoopsOp):
    name = "tile.store"
    CLAUSES: ClassVar = {"": TWO}
    RESULTS: ClassVar = NONE


@irdl_op_definition
class PrefetchOp(AccessOp, LoopsOp):
    """Asks for memory that will be read soon. It may lie out of bounds."""

    name = "tile.prefetch"
    CLAUSES: ClassVar = {"": ONE}
    RESULTS: ClassVar = NONE
    level = option("level", integer_from(1), 2)
    spread = option("spread", flag, False)
    """The next dot asks for it bit by bit, as it goes through its own operand."""
    first = option("first", flag, False)
    """In a fold, it runs only once, before the first step: no earlier step can fetch for that one."""


@irdl_op_definition
class HoldOp(LoopsOp):
    """Computes a tile once, into scratch. Holding a load is what kernel libraries call staging or packing."""

    name = "tile.hold"
    CLAUSES: ClassVar = {"": ONE}
    traits = traits_def(Pure())


@irdl_op_definition
class ScratchOp(TileOp):
    """A held tile that stores fill, part by part."""

    name = "tile.scratch"


@irdl_op_definition
class BitcastOp(TileOp):
    """The bits of f32 as i32, or the reverse."""

    name = "tile.bitcast"
    CLAUSES: ClassVar = {"": ONE}
    traits = traits_def(Pure())


@irdl_op_definition
class ReduceOp(LoopsOp):
    name = "tile.reduce"
    CLAUSES: ClassVar = {"": ONE, "over": ONE}
    kind = option("kind", one_of("sum", "max", "any"), "")
    """The kind "any" takes a row of i1, and gives an i32 that a formula can test."""
    finite = option("finite", flag, False)
    """A maximum that a softmax can subtract: it passes over NaN, and is never -inf."""
    lazy = option("lazy", flag, False)
    """It is computed where it is needed, term after term. That suits a short axis."""
    ways = option("ways", integer_from(1), None)
    """A sum has this many interleaved parts, so its bits do not depend on which axis is in the lanes."""
    traits = traits_def(Pure())


@irdl_op_definition
class DotOp(TileOp):
    """The sum of two tiles' products over an axis, in f32; or zeros, unless `if` holds.

    `kernel` is the microkernel. "outer" sums outer products, with the result's last axis in the lanes.
    "inner" has the summed axis in the lanes. The others are those of a product's plan.
    """

    name = "tile.dot"
    CLAUSES: ClassVar = {"": TWO, "over": ONE, "if": OPTIONAL}
    kernel = option("kernel", one_of("outer", "inner", *PRODUCT_KERNELS), "outer")
    rows = option("rows", integer_from(1), 1)
    """The height of a register tile."""
    vectors = option("vectors", integer_from(1), 4)
    """Its width, for "outer"."""
    unroll = option("unroll", integer_from(1), 4)
    ways = option("ways", integer_from(1), 1)
    """As that of a reduction."""
    align_rows = option("align_rows", integer_from(1), 1)
    activations = option("activations", one_of("int8", "quantized"), "")
    """The first operand is to be rounded to int8 or, if it is "quantized", is the words that hold that."""
    prefetch = option("prefetch", flag, False)
    """A plan's kernel fetches the rows that follow its first operand's, which must lie densely."""
    traits = traits_def(Pure())


@irdl_op_definition
class QuantizeOp(AccessOp):
    """Rounds a tile to int8, as `sw.quantize` does, into the rows of words whose starts it subscripts.

    The tile is the part of those rows from the input `at` on, and a whole row has `depth` inputs.
    """

    name = "tile.quantize"
    CLAUSES: ClassVar = {"": TWO, "over": ONE, "at": OPTIONAL}
    RESULTS: ClassVar = NONE
    depth = option("depth", integer_from(1), 1)
    group_size = option("group_size", integer_from(1), 1)
    per_word = option("per_word", integer_from(4), 4)

    @property
    def layout(self) -> Panels:
        return Panels("weights", 0, 0, self.depth, self.per_word, self.group_size)


@irdl_op_definition
class FoldOp(TileOp):
    """A loop that carries tiles. Its first argument is an index or, by its type, a range of a block of them.

    Blocks start at multiples of their bound. Without `combine` it is a scan: the body takes the state and
    yields the next. With it, the body yields a block's own result, and `combine` joins the state and that.
    `combine` must be associative, with `init` as its identity, so up to `splits` tasks may share the fold.
    """

    name = "tile.fold"
    CLAUSES: ClassVar = {"from": ONE, "to": ONE, "init": ANY, "splits": OPTIONAL}
    RESULTS: ClassVar = ANY
    REGIONS: ClassVar = ("body", "combine")

    @classmethod
    def argument_types(cls, region: int, results: Sequence[Attribute], count: int) -> list[Attribute]:
        return [*results, *results] if region else [IndexType(), *results]

    @property
    def body(self) -> Block:
        return self.regions[0].block

    @property
    def combine(self) -> Block | None:
        return self.regions[1].block if len(self.regions) > 1 else None


@irdl_op_definition
class WhenOp(TileOp):
    """What its body yields if the condition holds, and otherwise the `else` tiles."""

    name = "tile.when"
    CLAUSES: ClassVar = {"": ONE, "else": ANY}
    RESULTS: ClassVar = ANY
    REGIONS: ClassVar = ("body",)

    @property
    def body(self) -> Block:
        return self.regions[0].block


@irdl_op_definition
class SkipOp(TileOp):
    """If the condition holds, this step of a fold ends here, and leaves the state as it is."""

    name = "tile.skip"
    CLAUSES: ClassVar = {"if": ONE}
    RESULTS: ClassVar = NONE


@irdl_op_definition
class YieldOp(TileOp):
    name = "tile.yield"
    CLAUSES: ClassVar = {"": ANY}
    RESULTS: ClassVar = NONE
    traits = traits_def(IsTerminator())


def is_lazy(op: Operation) -> bool:
    if isinstance(op, IndexOp):
        return op.result.type != IndexType()
    return not isinstance(op, TileOp) or isinstance(op, LoadOp | BitcastOp) or getattr(op, "lazy", False)


def is_first_fold(fold: FoldOp) -> bool:
    grid = fold.parent_op()
    return isinstance(grid, GridOp) and fold is next(op for op in grid.body.ops if isinstance(op, FoldOp))


def first_prefetches(fold: FoldOp) -> list[PrefetchOp]:
    return [op for op in fold.body.ops if isinstance(op, PrefetchOp) and op.first]


def is_shared(fold: FoldOp) -> bool:
    """Whether the grid's first fold does more than run where it stands."""
    return (
        bool(fold.clause("splits") or first_prefetches(fold))
        or getattr(fold.parent_op(), "interleave", 1) > 1
    )


def values_in(formulas: Sequence[Index]) -> list[SSAValue]:
    return [atom for formula in formulas for atom in atoms(formula) if isinstance(atom, SSAValue)]


def has_tiles(function: Operation) -> bool:
    """They stand in a function's own block, or in a routine's."""
    tops = [op for block in function.regions[0].blocks for op in block.ops]
    inner = (op for top in tops for region in top.regions for block in region.blocks for op in block.ops)
    return any(isinstance(op, TileOp) for op in chain(tops, inner))


def loops_of(op: LoopsOp) -> tuple[str, ...]:
    """The names of the axes that it loops over, from the outermost."""
    if op.loops is not None:
        return op.loops
    if isinstance(op, HoldOp):
        return names_of(op.result)
    formulas = [*op.clause()[::-1], *op.clause("over")]
    return tuple(dict.fromkeys(axis.name for formula in formulas for axis in free_axes(formula)))


OPS: list[type[TileOp]] = [
    *(ViewOp, WeightsOp, GridOp, IndexOp, RangeOp, LoadOp, StoreOp, PrefetchOp, HoldOp, ScratchOp),
    *(BitcastOp, ReduceOp, DotOp, QuantizeOp, FoldOp, WhenOp, SkipOp, YieldOp),
]
