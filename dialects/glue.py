"""The ops between attention and products: softmax, arithmetic, and changes of shape."""

import math

from xdsl.dialects.builtin import ShapedType
from xdsl.irdl import irdl_op_definition, operand_def, result_def, traits_def
from xdsl.traits import Pure

from shapewise.dialects.base import Shapes, SwOp
from shapewise.dialects.elements import ELEMENTS, FLOATS, element_of
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.options import integers_from, one_of, option
from shapewise.dialects.sizes import UNKNOWN, Shape, Sizes, shape_of


@irdl_op_definition
class SoftmaxOp(SwOp):
    name = "sw.softmax"
    source = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def check_types(self) -> None:
        self.expect("source", FLOATS)
        self.expect("result", FLOATS)
        if not shape_of(self.source.type):
            raise ShapewiseError("source must have rank 1 or more")

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        return shapes["source"]


@irdl_op_definition
class ElementwiseOp(SwOp):
    name = "sw.elementwise"
    a = operand_def()
    b = operand_def()
    result = result_def()
    kind = option("kind", one_of("add", "sub", "mul", "div"), "")
    traits = traits_def(Pure())

    def check_types(self) -> None:
        if not self.kind:
            raise ShapewiseError('kind is missing: "add", "sub", "mul" or "div"')
        tensors = [name for name in "ab" if isinstance(getattr(self, name).type, ShapedType)]
        for name in (*tensors, "result"):
            self.expect(name, FLOATS)
        if any(element_of(value) not in FLOATS for value in self.operands):
            raise ShapewiseError("a scalar operand must be f32, f16 or bf16")
        if len(tensors) == 2:
            self.expect_same_element("a", "b")

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        return sizes.broadcast(shapes["a"], shapes["b"])


class LayoutOp(SwOp):
    """An op that moves elements of any type without changing them."""

    source = operand_def()
    result = result_def()

    def check_types(self) -> None:
        self.expect("source", list(ELEMENTS.values()))
        self.expect("result", list(ELEMENTS.values()))
        self.expect_same_element("source", "result")


@irdl_op_definition
class ReshapeOp(LayoutOp):
    """One `?` in the result takes what is left. Several take the source's `?` sizes, in order."""

    name = "sw.reshape"
    traits = traits_def(Pure())

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        source, declared = shapes["source"], shape_of(self.result.type)
        total = math.prod(source)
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
class SliceOp(WindowOp):
    """A `?` in the result takes the rest of its axis."""

    name = "sw.slice"
    traits = traits_def(Pure())

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        result = []
        for axis, (whole, size, offset) in enumerate(
            zip(shapes["source"], shape_of(self.result.type), self.corner)
        ):
            end = offset if size is UNKNOWN else offset + size
            sizes.require(whole >= end, f"the slice reaches {end} on axis {axis}, which has size {{}}", whole)
            result.append(whole - offset if size is UNKNOWN else size)
        return tuple(result)


@irdl_op_definition
class PadOp(WindowOp):
    """Zeros surround the source. A `?` in the result adds none after it."""

    name = "sw.pad"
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
