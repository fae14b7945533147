"""What a `tile.grid` may hold, with every fault located at its op."""

import math
from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import IndexType, MemRefType, TensorType, i32, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from shapewise.dialects.constants import constant_array, is_constant
from shapewise.dialects.elements import BOOL, F32, FLOATS, I32, I64, INTEGERS, element_of
from shapewise.dialects.errors import ShapewiseError, error_at, unknown_name
from shapewise.dialects.plan import MAX_THREADS, PRODUCT_KERNELS
from shapewise.dialects.pointwise import NUMBERS, ElementwiseOp
from shapewise.dialects.simd import RoutineOp
from shapewise.dialects.sizes import UNKNOWN, shape_of
from shapewise.dialects.tile import ops
from shapewise.dialects.tile.base import TileOp
from shapewise.dialects.tile.corners import check_corners
from shapewise.dialects.tile.formulas import SUBSCRIPT, Call, Formula, Index
from shapewise.dialects.tile.types import Axis, TileType, axes_of, free_axes

_MAX_HELD, _MAX_DEPTH, _MAX_FACTOR = 2**28, 200, 64
"""The elements of one held tile; lazy ops in a row; and any attribute that multiplies the code."""
_FLAGS = ("softmax", "fused")
"""Of `sw.elementwise`: an exp that may drop tiny results, and a sum whose first term, a product, is exact."""
_BEFORE_A_SHARED_FOLD = (ops.IndexOp, ops.RangeOp, ops.LoadOp, ops.HoldOp, ops.PrefetchOp, ops.ReduceOp)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ShapewiseError(message)


def _buffer(formula: Index) -> SSAValue:
    value = getattr(formula, "atom", None)
    if not isinstance(value, SSAValue) or not isinstance(value.type, MemRefType):
        raise ShapewiseError("expected a memref")
    return value


def is_range(value: SSAValue) -> bool:
    if isinstance(value, BlockArgument):
        fold = value.block.parent_op()
        return isinstance(fold, ops.FoldOp) and value in fold.body.args[:1] and bool(axes_of(value))
    return isinstance(value.owner, ops.RangeOp)


def is_held(value: SSAValue) -> bool:
    if not isinstance(value, BlockArgument):
        return not is_range(value) and isinstance(value.type, TileType) and not ops.is_lazy(value.owner)  # type: ignore[arg-type]
    fold = value.block.parent_op()
    return isinstance(fold, ops.FoldOp) and (
        value.index > 0 if value.block is fold.body else value.index < len(fold.results)
    )


def verify_tiles(everything: Iterable[Operation]) -> None:
    """Takes the ops of a function, at any depth, or those of one that is still being built."""
    for op in everything:
        if not isinstance(op, TileOp) or isinstance(parent := op.parent_op(), TileOp):
            continue
        is_outer = isinstance(op, ops.GridOp | ops.ViewOp | ops.WeightsOp)
        if not is_outer or not isinstance(parent, FuncOp | RoutineOp | None):
            raise error_at(op, f"must stand in {'a function or a routine' if is_outer else 'a tile.grid'}")
        _Verifier().block([op], {})
        if isinstance(op, ops.GridOp):
            check_corners(op)


class _Verifier:
    def __init__(self) -> None:
        self.depths: dict[SSAValue, int] = {}
        self.axes: dict[str, Axis] = {}
        """Those of the ranges that are in scope."""

    def block(self, block: Iterable[Operation], axes: dict[str, Axis]) -> None:
        outside, self.axes = self.axes, dict(axes)
        for op in block:
            try:
                self._op(op)
            except ShapewiseError as error:
                raise error if error.location else error_at(op, error.message) from None
        self.axes = outside

    def _op(self, op: Operation) -> None:
        if is_constant(op):
            array = constant_array(op.results[0])
            _require(array is not None and not array.ndim, "a constant among tiles is one number")
            return
        _require(
            isinstance(op, TileOp | ElementwiseOp), "a grid holds tile ops, sw.elementwise and constants"
        )
        is_outer = isinstance(op, ops.GridOp | ops.ViewOp | ops.WeightsOp)
        _require(is_outer != isinstance(op.parent_op(), TileOp), "cannot stand in a tile.grid")
        if isinstance(op, TileOp):
            op.check_form()
        getattr(self, f"_{op.name.partition('.')[2]}")(op)
        for result in (
            op.results if not is_outer and not (isinstance(op, ops.IndexOp) and not ops.is_lazy(op)) else ()
        ):
            self._type(result, is_held(result))
            depth = 1 + max((self.depths.get(x, 0) for x in op.operands), default=0) if ops.is_lazy(op) else 0
            _require(
                self.depths.setdefault(result, depth) <= _MAX_DEPTH,
                f"hold a tile after at most {_MAX_DEPTH} ops",
            )

    def _type(self, value: SSAValue, is_stored: bool) -> None:
        _require(isinstance(value.type, TileType), f"its result must be a !tile.of, not {value.type}")
        axes = axes_of(value)
        _require(len({axis.name for axis in axes}) == len(axes), "a tile cannot have an axis twice")
        for axis in axes:
            _require(axis.name in self.axes, unknown_name("axis", axis.name, self.axes))
            _require(
                axis == self.axes[axis.name],
                f"its axis {axis} must be as its range has it, {self.axes[axis.name]}",
            )
            _require(axis.bound or not is_stored, f"it is held, so its axis {axis.name} needs a bound")
        element_of(value)
        size = math.prod(axis.bound or 1 for axis in axes)
        _require(size <= _MAX_HELD or not is_stored, f"a held tile has at most 2^28 elements, not {size}")

    def _has_axes(self, value: SSAValue, wanted: Iterable[Axis], or_more: bool = False) -> None:
        own, wanted = set(axes_of(value)), set(wanted)
        listed = ", ".join(sorted(map(str, wanted))) or "none"
        _require(
            own >= wanted if or_more else own == wanted,
            f"the axes of {value.type} must {'include' if or_more else 'be'}: {listed}",
        )

    def _tile(self, formula: Index, is_packed_allowed: bool = False) -> SSAValue:
        value = formula.atom if isinstance(formula, Formula) else None
        _require(isinstance(value, SSAValue), "expected a tile, not a formula; make one by tile.index")
        assert value
        is_number = (
            isinstance(value.owner, Operation) and is_constant(value.owner) and not shape_of(value.type)
        )
        _require(isinstance(value.type, TileType) or is_number, f"expected a tile, not {value.type}")
        is_packed = isinstance(value.owner, ops.LoadOp) and isinstance(
            value.owner.source.owner, ops.WeightsOp
        )
        _require(
            is_packed_allowed or not is_packed,
            "only the second operand of a plan's dot can be packed weights",
        )
        return value

    def _range_in(self, op: TileOp, word: str) -> Axis:
        value = getattr(op.clause(word)[0], "atom", None)
        _require(isinstance(value, SSAValue) and is_range(value), f"`{word}` takes a range")
        return axes_of(value)[0]  # type: ignore[arg-type]

    def _scalars(self, formulas: Sequence[Index]) -> None:
        for formula in formulas:
            self._formula(formula)
            _require(not free_axes(formula), "this formula can use a range only in first(...) or end(...)")

    def _formula(self, formula: Index) -> None:
        numbers = [formula] if isinstance(formula, int) else [formula.constant, *formula.terms.values()]
        _require(all(abs(number) < 2**62 for number in numbers), "a number is too large for an index")
        for atom in formula.terms if isinstance(formula, Formula) else ():
            if not isinstance(atom, Call):
                self._leaf(atom)
            elif atom.name in ("first", "end"):
                value = getattr(atom.arguments[0], "atom", None)
                _require(isinstance(value, SSAValue) and is_range(value), f"{atom.name}(...) takes a range")
            elif atom.name == SUBSCRIPT:
                source = self._access(Formula.of(atom))
                _require(
                    element_of(source) in INTEGERS and not isinstance(source.owner, ops.WeightsOp),
                    "a subscript in a formula must give an integer",
                )
            else:
                for argument in atom.arguments:
                    self._formula(argument)

    def _leaf(self, value: SSAValue) -> None:
        if isinstance(value.type, TileType):
            is_number = not axes_of(value) and is_held(value) and element_of(value) in INTEGERS
            is_index = is_range(value) or is_number or isinstance(value.owner, ops.IndexOp)
        else:
            parent = value.owner.parent_op()
            is_inside = isinstance(parent, TileOp)
            is_index = (value.type in (i32, i64) and not is_inside) or (
                (is_inside and value.type == IndexType() and not isinstance(value.owner, Operation))
                or isinstance(value.owner, ops.IndexOp)
            )
        _require(
            is_index, f"a formula takes indices, ranges, and held integers without axes; not {value.type}"
        )

    def _access(self, formula: Index) -> SSAValue:
        call = getattr(formula, "atom", None)
        _require(
            isinstance(call, Call) and call.name == SUBSCRIPT,
            "expected a subscript, such as %x[%row, %column]",
        )
        source, *indices = call.arguments  # type: ignore[union-attr]
        value = getattr(source, "atom", None)
        _require(
            isinstance(value, SSAValue) and (is_held(value) or isinstance(value.type, MemRefType)),
            "only a memref or a held tile takes a subscript",
        )
        assert value
        is_sized = UNKNOWN not in (shape := shape_of(value.type)) or isinstance(value.owner, ops.ViewOp)
        _require(is_sized, "a memref with a ? needs a tile.view")
        _require(len(indices) == len(shape), f"{value.type} takes {len(shape)} indices, not {len(indices)}")
        for index in indices:
            self._formula(index)
        return value

    def _loops(self, op: ops.LoopsOp, axes: Iterable[Axis]) -> None:
        names, wanted = ops.loops_of(op), {axis.name for axis in axes}
        _require(
            len(set(names)) == len(names) and set(names) == wanted,
            f"loops must list each once: {', '.join(sorted(wanted))}",
        )
        is_write = isinstance(op, ops.StoreOp | ops.HoldOp)
        _require(
            not op.transposes or (is_write and len(names) > 1),
            "only a store or a hold of two axes or more transposes",
        )

    def _view(self, op: ops.ViewOp) -> None:
        buffer, sizes = _buffer(op.clause()[0]), op.clause("sizes")
        _require(not isinstance(buffer.owner, TileOp), "it takes a buffer, not a view")
        self._scalars([*op.clause("at"), *sizes, *op.clause("strides")])
        _require(len(sizes) == len(op.clause("strides")), "it needs a stride for each size")
        shape = tuple(size if isinstance(size, int) else UNKNOWN for size in sizes)
        is_alike = isinstance(op.result.type, MemRefType) and element_of(op.result) is element_of(buffer)
        _require(
            is_alike and shape_of(op.result.type) == shape,
            "its result must be a memref of its sizes and its buffer's element",
        )

    def _weights(self, op: ops.WeightsOp) -> None:
        layout, shape = op.layout, shape_of(op.result.type)
        _require(
            layout and op.format and isinstance(op.result.type, MemRefType),
            "it needs a layout, a format and a memref result",
        )
        assert layout
        _require(
            len(shape) in (2, 3) and shape[-2:] == (layout.columns, layout.depth),
            "its result must have the layout's columns and depth",
        )
        _require(
            (layout.group and not layout.format) or not (op.clause("scales") or op.clause("zero_points")),
            "only a layout with groups, and of no block format, takes scales or zero points",
        )
        for word in op.CLAUSES:
            own = layout.for_factors(F32) if word else layout
            for value in map(_buffer, op.clause(word)):
                stored = own.stored_shape(shape[:-2])
                _require(
                    shape_of(value.type) == stored, f"{word or 'its values'} must have the shape {stored}"
                )

    def _grid(self, op: ops.GridOp) -> None:
        self._scalars([*op.clause("in"), *op.clause("work")])
        _require(
            op.body.arg_types == (IndexType(),) * len(op.clause("in")), "it takes an index for each size"
        )
        _require(
            op.threads <= MAX_THREADS and op.interleave <= MAX_THREADS,
            f"threads and interleave are at most {MAX_THREADS}",
        )
        body = list(op.body.ops)
        fold = next((inner for inner in body if isinstance(inner, ops.FoldOp)), None)
        self.block(body, {})
        _require(op.interleave == 1 or (fold and op.body.args), "interleave needs an index and a fold")
        for inner in body[: body.index(fold)] if fold and ops.is_shared(fold) else ():
            if isinstance(inner, TileOp) and not isinstance(inner, _BEFORE_A_SHARED_FOLD):
                raise error_at(
                    inner, "cannot come before a fold that is split, interleaved or prefetched for"
                )

    def _index(self, op: ops.IndexOp) -> None:
        (formula,) = op.clause()
        if op.result.type == IndexType():
            self._scalars([formula])
            return
        self._formula(formula)
        self._has_axes(op.result, free_axes(formula))
        _require(element_of(op.result) in (BOOL, F32, *INTEGERS), "it gives integers, f32 or i1")

    def _new_axis(self, value: SSAValue) -> dict[str, Axis]:
        _require(
            len(axes_of(value)) == 1 and element_of(value) is I64, "a range is a tile of i64 with one axis"
        )
        (axis,) = axes_of(value)
        _require(axis.name not in self.axes, f"there is a range of the axis {axis.name} already")
        return {axis.name: axis}

    def _range(self, op: ops.RangeOp) -> None:
        self._scalars([formula for word in op.CLAUSES for formula in op.clause(word)])
        self.axes |= self._new_axis(op.result)
        _require(not op.padded or axes_of(op.result)[0].bound, "a padded range needs a bound")

    def _load(self, op: ops.LoadOp) -> None:
        source = self._access(op.clause()[0])
        self._has_axes(op.result, free_axes(op.clause()[0]))
        _require(element_of(op.result) is element_of(source), f"its result must hold {element_of(source)}")

    def _writable(self, formula: Index) -> SSAValue:
        target = self._access(formula)
        buffer = target.owner.operands[0] if isinstance(target.owner, ops.ViewOp) else target
        is_memory = isinstance(target.type, MemRefType) and getattr(buffer.owner, "name", "") not in (
            "simd.data",
            "tile.weights",
        )
        _require(
            is_memory or isinstance(target.owner, ops.ScratchOp), "it writes to a buffer or to a tile.scratch"
        )
        return target

    def _store(self, op: ops.StoreOp) -> None:
        value, target, axes = (
            self._tile(op.clause()[0]),
            self._writable(op.clause()[1]),
            free_axes(op.clause()[1]),
        )
        _require(
            element_of(value) is element_of(target),
            f"it stores {element_of(target)}, not {element_of(value)}",
        )
        for axis in axes_of(value):
            _require(axis in axes or axis.bound == 1, f"its subscript must use the tile's axis {axis.name}")
        self._loops(op, [*axes, *axes_of(value)])

    def _prefetch(self, op: ops.PrefetchOp) -> None:
        source, axes = self._access(op.clause()[0]), free_axes(op.clause()[0])
        _require(
            isinstance(source.type, MemRefType) and not isinstance(source.owner, ops.WeightsOp),
            "it takes a buffer",
        )
        _require(op.level <= 2, "level must be 1 or 2")
        _require(
            not op.spread or (len(axes) == 2 and axes[1].bound),
            "to be spread, it needs rows of a bounded length",
        )
        fold = op.parent_op()
        _require(
            not op.first or (isinstance(fold, ops.FoldOp) and ops.is_first_fold(fold)),
            "`first` belongs in a grid's first fold",
        )
        self._loops(op, axes)

    def _hold(self, op: ops.HoldOp) -> None:
        value = self._tile(op.clause()[0])
        self._has_axes(op.result, axes_of(value), or_more=True)
        _require(element_of(op.result) is element_of(value), f"its result must hold {element_of(value)}")
        self._loops(op, axes_of(op.result))

    def _scratch(self, op: ops.ScratchOp) -> None:
        """Its type says it all."""

    def _bitcast(self, op: ops.BitcastOp) -> None:
        value = self._tile(op.clause()[0])
        self._has_axes(op.result, axes_of(value))
        _require({element_of(value), element_of(op.result)} == {F32, I32}, "it goes between f32 and i32")

    def _elementwise(self, op: ElementwiseOp) -> None:
        for name in op.attributes.keys() - {"kind"}:
            _require(name in _FLAGS, unknown_name("attribute", name, ("kind", *_FLAGS)))
        _require(not isinstance(op.result.type, TensorType), "in a grid, its result must be a !tile.of")
        values = [self._tile(Formula.of(value)) for value in op.inputs]
        op.check_types()
        self._has_axes(op.result, (axis for value in values for axis in axes_of(value)))

    def _reduce(self, op: ops.ReduceOp) -> None:
        value, over = self._tile(op.clause()[0]), self._range_in(op, "over")
        element = element_of(value)
        _require(op.kind, 'kind is missing: "sum", "max" or "any"')
        if op.kind == "any":
            _require(
                element is BOOL and not axes_of(op.result) and not op.lazy,
                "any takes a row of i1, and is held",
            )
            element = I32
        _require(
            element in NUMBERS and element not in FLOATS[1:], f"it cannot reduce {element}; cast it first"
        )
        _require(element_of(op.result) is element, f"its result must hold {element}")
        _require(element is F32 or not (op.finite or op.ways), "finite and ways are for f32")
        _require(op.ways in (None, 1, 4, 8, 16), "ways must be 1, 4, 8 or 16")
        self._has_axes(op.result, set(axes_of(value)) - {over}, or_more=not op.lazy)
        _require(over not in axes_of(op.result), f"its result cannot have the axis {over.name}")
        if not op.lazy:
            self._loops(op, [*axes_of(op.result), over])

    def _dot(self, op: ops.DotOp) -> None:
        is_planned, over, result = (
            op.kernel in PRODUCT_KERNELS,
            self._range_in(op, "over"),
            axes_of(op.result),
        )
        left, right = self._tile(op.clause()[0]), self._tile(op.clause()[1], is_planned)
        self._scalars(op.clause("if"))
        _require(
            result and over not in result and element_of(op.result) is F32,
            f"its result must hold f32, along axes other than {over.name}",
        )
        _require(
            max(op.rows, op.vectors, op.unroll) <= _MAX_FACTOR and op.ways in (1, 4, 8, 16),
            f"rows, vectors and unroll are at most {_MAX_FACTOR}, and ways is 1, 4, 8 or 16",
        )
        is_packed = isinstance(right.owner, ops.LoadOp) and isinstance(
            right.owner.source.owner, ops.WeightsOp
        )
        _require(
            is_packed or (element_of(right) in FLOATS and not op.activations),
            "only packed weights can be integers, or take activations",
        )
        is_words = op.activations == "quantized"
        _require(
            element_of(left) in ((I32,) if is_words else FLOATS),
            f"its first operand cannot hold {element_of(left)}",
        )
        own = {*axes_of(left), *axes_of(right)} - {over}
        _require(
            own <= set(result) or (is_words and len(own - set(result)) == 1),
            "its result must have its operands' other axes",
        )
        if is_planned:
            _require(
                len(result) == 2 and result[0] not in axes_of(right) and result[1] not in axes_of(left),
                "its result has the first operand's rows, then the second's columns",
            )
            _require(
                over.bound == 1 or set(axes_of(left)) - set(result),
                f"its first operand must have the axis {over.name}",
            )
            _require(op.align_rows <= 1024, "align_rows is at most 1024")
        else:
            _require(not op.clause("if"), "only a plan's kernel takes `if`")
            _require(
                result[-1] not in axes_of(left) or result[-1] not in axes_of(right),
                f"only one operand can have the last axis, {result[-1].name}",
            )
            _require(op.kernel == "outer" or op.rows <= 8, "an inner product has at most 8 rows")

    def _quantize(self, op: ops.QuantizeOp) -> None:
        value, target, over = (
            self._tile(op.clause()[0]),
            self._writable(op.clause()[1]),
            self._range_in(op, "over"),
        )
        self._scalars(op.clause("at"))
        _require(
            element_of(value) in FLOATS and element_of(target) is I32 and op.per_word in (4, 8),
            "it takes floats to i32 words, 4 or 8 to each",
        )
        _require(
            set(axes_of(value)) - {over} <= set(free_axes(op.clause()[1])),
            "its subscript must use the tile's other axes",
        )
        _require(over not in free_axes(op.clause()[1]), f"its subscript cannot use {over.name}")

    def _becomes(self, formulas: Sequence[Index], results: Sequence[SSAValue], what: str) -> None:
        _require(
            len(formulas) == len(results), f"{what} must have {len(results)} tile(s), one for each result"
        )
        for formula, result in zip(formulas, results):
            value = self._tile(formula)
            self._has_axes(result, axes_of(value), or_more=True)
            _require(
                element_of(value) is element_of(result),
                f"{what} must hold {element_of(result)}, not {element_of(value)}",
            )

    def _region(self, block: Block, axes: dict[str, Axis]) -> None:
        _require(isinstance(block.last_op, ops.YieldOp), "its region must end with tile.yield")
        self.block(block.ops, self.axes | axes)

    def _fold(self, op: ops.FoldOp) -> None:
        self._scalars([*op.clause("from"), *op.clause("to"), *op.clause("splits")])
        self._becomes(op.clause("init"), op.results, "init")
        state = () if op.combine else op.result_types
        _require(
            op.body.args and op.body.arg_types[1:] == state,
            "its body takes an index or a range, and without combine the state",
        )
        index = op.body.args[0]
        _require(
            index.type == IndexType() or all(axis.bound for axis in axes_of(index)), "its range needs a bound"
        )
        self._region(op.body, {} if index.type == IndexType() else self._new_axis(index))
        if op.combine:
            _require(op.combine.arg_types == (*op.result_types, *op.result_types), "combine takes two states")
            for inner in op.combine.ops:
                if not (
                    is_constant(inner)
                    or isinstance(inner, ElementwiseOp | ops.HoldOp | ops.BitcastOp | ops.YieldOp)
                ):
                    raise error_at(inner, "combine has only pointwise ops and holds")
            self._region(op.combine, {})
        if splits := op.clause("splits"):
            _require(
                op.combine and ops.is_first_fold(op),
                "only a grid's first fold can be split, and it needs combine",
            )
            inside = [x for x in ops.values_in(splits) if op.parent_op().is_ancestor(x.owner)]  # type: ignore[union-attr]
            _require(not inside, "splits must be the same for the whole grid")

    def _when(self, op: ops.WhenOp) -> None:
        self._scalars(op.clause())
        self._becomes(op.clause("else"), op.results, "else")
        _require(not op.body.args, "its region takes no arguments")
        self._region(op.body, {})

    def _skip(self, op: ops.SkipOp) -> None:
        self._scalars(op.clause("if"))

    def _yield(self, op: ops.YieldOp) -> None:
        parent = op.parent_op()
        _require(
            isinstance(parent, ops.FoldOp | ops.WhenOp) and not op.next_op,
            "it ends the region of a fold or a when",
        )
        self._becomes(op.clause(), parent.results, "it")  # type: ignore[union-attr]
