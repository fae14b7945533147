"""The ops that only move elements, count or check: changes of shape, gather, concat, iota and assert."""

import math
from typing import TYPE_CHECKING

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, result_def, traits_def, var_operand_def
from xdsl.traits import Pure

from shapewise.dialects.base import MAX_SIZE, Shapes, SwOp
from shapewise.dialects.elements import BOOL, ELEMENTS, I32, I64, INDEX, INTEGERS, element_of
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.options import integer_from, integers_from, one_of, option
from shapewise.dialects.sizes import UNKNOWN, Dim, Shape, Sizes, shape_of
from shapewise.dialects.symbols import evaluate, formulas

_ANY = tuple(ELEMENTS.values())


class SizedOp(SwOp):
    """An op whose `sizes` may give each `?` of its result, from the shapes of the operands `sized_by`."""

    sizes = option("sizes", formulas, ())

    def given_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        declared = shape_of(self.output.type)
        given = [evaluate(formula, list(shapes.values())) for formula in self.sizes]
        sizes.require(len(given) == declared.count(UNKNOWN), "sizes must give each ? of the result")
        for size in given:
            sizes.require(size >= 0, "a size would be {}", size)
        return tuple(given.pop(0) if size is UNKNOWN else size for size in declared)


class LayoutOp(SwOp):
    """An op that moves elements of any type without changing them."""

    result = result_def()

    if TYPE_CHECKING:
        source: SSAValue  # each op declares it, since xDSL lists a subclass's operands first

    def check_types(self) -> None:
        self.expect("source", _ANY)
        self.expect("result", _ANY)
        self.expect_same_element("source", "result")


@irdl_op_definition
class ReshapeOp(LayoutOp, SizedOp):
    """Without `sizes`, one `?` in the result takes what is left, and several take the source's, in order."""

    name = "sw.reshape"
    source = operand_def()
    sized_by = var_operand_def()
    traits = traits_def(Pure())

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        source, declared = shapes["source"], shape_of(self.result.type)
        total = math.prod(source)
        if self.sizes:
            sizes.same(
                "element counts", source=total, result=math.prod(result := self.given_shape(sizes, shapes))
            )
            return result
        fill = [size for size, static in zip(source, shape_of(self.source.type)) if static is UNKNOWN]
        if declared.count(UNKNOWN) == 1 and (rest := math.prod(s for s in declared if s is not UNKNOWN)):
            fill = [total // rest]
        sizes.require(
            declared.count(UNKNOWN) in (0, len(fill)), "the result may have one ?, or as many as the source"
        )
        result = tuple(fill.pop(0) if size is UNKNOWN else size for size in declared)
        sizes.same("element counts", source=total, result=math.prod(result))
        return result


@irdl_op_definition
class TransposeOp(LayoutOp):
    name = "sw.transpose"
    source = operand_def()
    permutation = option("permutation", integers_from(0), ())
    traits = traits_def(Pure())

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        source = shapes["source"]
        is_permutation = sorted(self.permutation) == list(range(len(source)))
        sizes.require(is_permutation, f"permutation must list each of the {len(source)} axes once")
        return tuple(source[axis] for axis in self.permutation)


class WindowOp(LayoutOp):
    """One of source and result lies inside the other, at `offsets` (by default, zeros)."""

    offsets = option("offsets", integers_from(0), ())

    @property
    def corner(self) -> tuple[int, ...]:
        return self.offsets or (0,) * len(shape_of(self.source.type))

    def check_types(self) -> None:
        super().check_types()
        if not len(shape_of(self.source.type)) == len(shape_of(self.result.type)) == len(self.corner):
            raise ShapewiseError("source, result and offsets must have one rank")


@irdl_op_definition
class SliceOp(WindowOp, SizedOp):
    """A negative offset counts from the end. Without `sizes`, a `?` in the result takes the rest."""

    name = "sw.slice"
    source = operand_def()
    sized_by = var_operand_def()
    offsets = option("offsets", integers_from(-MAX_SIZE), ())
    steps = option("steps", integers_from(-MAX_SIZE), ())
    traits = traits_def(Pure())

    @property
    def spacing(self) -> tuple[int, ...]:
        return self.steps or (1,) * len(self.corner)

    def start(self, source: Shape) -> Shape:
        return tuple(whole + offset if offset < 0 else offset for whole, offset in zip(source, self.corner))

    def check_types(self) -> None:
        super().check_types()
        if len(self.spacing) != len(self.corner) or 0 in self.spacing:
            raise ShapewiseError("steps must give each axis a step that is not 0")

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        source, result = shapes["source"], []
        wanted = self.given_shape(sizes, shapes) if self.sizes else shape_of(self.result.type)
        for axis, (whole, size, start, step) in enumerate(
            zip(source, wanted, self.start(source), self.spacing)
        ):
            message = f"the slice reaches {{}} on axis {axis}, which has size {{}}"
            first, room = (start, whole - start) if step > 0 else (start + 1, start + 1)
            sizes.require(first >= 0, message, start, whole)
            sizes.require(whole >= first, message, start, whole)
            most = (room + (abs(step) - 1)) // abs(step)
            if size is UNKNOWN and not self.sizes:
                size = most
            sizes.require(most >= size, message, start + (size - 1) * step + (step > 0), whole)
            result.append(size)
        return tuple(result)


@irdl_op_definition
class PadOp(WindowOp):
    """Zeros surround the source. A `?` in the result adds none after it."""

    name = "sw.pad"
    source = operand_def()
    traits = traits_def(Pure())

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        result = []
        for axis, (part, size, offset) in enumerate(
            zip(shapes["source"], shape_of(self.result.type), self.corner)
        ):
            end = part + offset
            if size is not UNKNOWN:
                sizes.require(
                    end <= size, f"the source reaches {{}} on axis {axis}, past the result's {size}", end
                )
            result.append(end if size is UNKNOWN else size)
        return tuple(result)


@irdl_op_definition
class BroadcastOp(LayoutOp, SizedOp):
    """NumPy's `broadcast_to`."""

    name = "sw.broadcast"
    source = operand_def()
    sized_by = var_operand_def()
    traits = traits_def(Pure())

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        sizes.broadcasts_to("source", shapes["source"], result := self.given_shape(sizes, shapes))
        return result


@irdl_op_definition
class IotaOp(SizedOp):
    """`start`, `start + 1` and so on. `start` is a formula too, so a size can become a number."""

    name = "sw.iota"
    sized_by = var_operand_def()
    result = result_def()
    start = option("start", formulas, ())
    traits = traits_def(Pure())

    def first(self, shapes: list[Shape]) -> Dim:
        return evaluate(self.start[0], shapes) if self.start else 0

    def check_types(self) -> None:
        self.expect("result", (I32, I64, INDEX), rank=1)

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        sizes.require(len(self.start) <= 1, "start is one formula")
        self.first(list(shapes.values()))
        return self.given_shape(sizes, shapes)


@irdl_op_definition
class GatherOp(SwOp):
    """`table[ids]`. As in NumPy, a negative id counts from the end."""

    name = "sw.gather"
    table = operand_def()
    ids = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def check_types(self) -> None:
        self.expect("table", _ANY)
        self.expect("ids", INTEGERS)
        self.expect("result", (element_of(self.table),))
        if not shape_of(self.table.type):
            raise ShapewiseError("table must have rank 1 or more")

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        return (*shapes["ids"], *shapes["table"][1:])


@irdl_op_definition
class ConcatOp(SwOp):
    name = "sw.concat"
    parts = var_operand_def()
    result = result_def()
    axis = option("axis", integer_from(0), 0)
    traits = traits_def(Pure())

    def check_types(self) -> None:
        self.expect("result", _ANY)
        rank = len(shape_of(self.result.type))
        if not self.parts or self.axis >= rank:
            raise ShapewiseError(f"it takes one operand or more, and an axis below their rank, {rank}")
        for name in self.named_operands:
            self.expect(name, (element_of(self.result),), rank)

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        return tuple(
            sum(along)
            if axis == self.axis
            else sizes.same(f"sizes on axis {axis}", **dict(zip(shapes, along)))
            for axis, along in enumerate(zip(*shapes.values()))
        )


@irdl_op_definition
class AssertOp(SwOp):
    """Ends the call with an error unless the condition holds. Its result is that condition."""

    name = "sw.assert"
    condition = operand_def()
    result = result_def()
    message = option("message", one_of(), "")

    def check_types(self) -> None:
        self.expect("condition", (BOOL,), rank=0)
        self.expect("result", (BOOL,))

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        return ()
