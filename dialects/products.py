"""The matrix products, a look-up in their weights, and the private ops that pack and dequantize those."""

from dataclasses import replace
from typing import ClassVar

from xdsl.ir import OpResult, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    result_def,
    traits_def,
)
from xdsl.traits import Pure

from shapewise.dialects.base import Shapes, SwOp
from shapewise.dialects.elements import F8, F32, FLOATS, INTEGERS, QUANTIZED, U8, element_of
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.options import flag, integer_from, integers_from, one_of, option
from shapewise.dialects.panels import Panels, ceil_div, panels_of, weight_panels
from shapewise.dialects.sizes import Shape, Sizes, shape_of

_FEW_VECTORS = 4


class WeightedOp(SwOp):
    """An op whose `PACKABLE` operands are weights `[..., N, K]` and then their factors."""

    @property
    def weights(self) -> SSAValue:
        return self.named_operands[self.PACKABLE[0]]

    @property
    def blocks(self) -> Panels | None:
        """The layout of weights in a block format, whose last axis counts bytes."""
        layout = panels_of(self.weights.type)
        return layout if layout and layout.format else None

    @property
    def weight_shape(self) -> Shape:
        *leading, last = shape_of(self.weights.type)
        return (*leading, blocks.depth if (blocks := self.blocks) else last)

    @property
    def scaling(self) -> tuple[int | None, int]:
        """How many inputs and how many outputs share a scale; None without scales."""
        return None, 1

    def weight_layout(self, width: int) -> Panels:
        columns, depth = self.weight_shape[-2:]
        return self.blocks or weight_panels(width, element_of(self.weights), columns, depth, *self.scaling)

    def packed_layouts(self, width: int) -> dict[str, Panels]:
        """The layout, at a panel width, of each weight or factor operand."""
        operands, layout = self.named_operands, self.weight_layout(width)
        layouts = {self.PACKABLE[0]: layout}
        for name in (name for name in self.PACKABLE[1:] if name in operands):
            wanted, given = layout.for_factors(element_of(operands[name])), panels_of(operands[name].type)
            layouts[name] = replace(wanted, narrow=given.narrow) if given else wanted
        return layouts

    def check_blocks(self, rank: int, *factor_options: object) -> None:
        self.expect("w", (U8,))
        self.expect_static_weights("w", rank)
        if any(factor_options) or self.named_operands.keys() & set(self.PACKABLE[1:]):
            raise ShapewiseError("weights in a block format hold their own scales, in groups of their own")
        if self.weight_layout(0).columns != self.weight_shape[-2]:
            raise ShapewiseError("w is packed for another op")

    def check_packing(self) -> None:
        given = {n: panels_of(v.type) for n, v in self.named_operands.items() if n in self.PACKABLE}
        if packed := next(filter(None, given.values()), None):
            for name, layout in self.packed_layouts(packed.width).items():
                if given[name] not in (None, layout):
                    raise ShapewiseError(f"{name} is packed for another op")

    def expect_static_weights(self, name: str, rank: int) -> None:
        shape = shape_of(getattr(self, name).type)
        if len(shape) != rank or not all(isinstance(size, int) for size in shape):
            raise ShapewiseError(f"{name} must have a static shape of rank {rank}")


@irdl_op_definition
class MatmulOp(WeightedOp):
    name = "sw.matmul"
    PACKABLE: ClassVar = ("b",)
    a = operand_def()
    b = operand_def()
    bias = opt_operand_def()
    result = result_def()
    transpose_b = option("transpose_b", flag, False)
    traits = traits_def(Pure())

    @property
    def streams_a(self) -> bool:
        """Whether b is only a few vectors, so that a plays the weights and the product is transposed."""
        a, b = shape_of(self.a.type), shape_of(self.b.type)
        rows, columns = a[-2] if len(a) > 1 else 1, b[-2 if self.transpose_b else -1] if len(b) > 1 else 1
        is_few = isinstance(columns, int) and columns <= _FEW_VECTORS
        return (
            is_few and not panels_of(self.b.type) and not (isinstance(rows, int) and rows <= (columns or 1))
        )

    def check_types(self) -> None:
        for name in ("a", "b", "bias", "result"):
            self.expect(name, FLOATS)
        if not shape_of(self.a.type) or not shape_of(self.b.type):
            raise ShapewiseError("a and b must have rank 1 or more")
        if self.transpose_b and len(shape_of(self.b.type)) < 2:
            raise ShapewiseError("transpose_b needs b to have rank 2 or more")
        if not panels_of(self.b.type):
            self.expect_same_element("a", "b")
        elif self.blocks:
            raise ShapewiseError("weights in a block format are for sw.qmatmul")
        elif not self.transpose_b:
            raise ShapewiseError("packed weights are [N, K], so they need transpose_b")
        else:
            self.expect_static_weights("b", 2)
            self.check_packing()

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        a, b = shapes["a"], shapes["b"]
        if self.transpose_b:
            b = (*b[:-2], b[-1], b[-2])
        sizes.same("inner sizes", a=a[-1], b=b[-2] if len(b) > 1 else b[0])
        result = (*sizes.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
        sizes.broadcasts_to("bias", shapes.get("bias", ()), result)
        return result


class QuantizedOp(WeightedOp):
    POSITIONAL: ClassVar = ("scales",)
    group_size = option("group_size", integer_from(1), None)

    @property
    def scaling(self) -> tuple[int | None, int]:
        return self.group_size, 1

    def check_weights(self) -> None:
        if self.blocks:
            self.check_blocks(2, self.group_size)
            return
        if "scales" not in self.named_operands:
            raise ShapewiseError("w needs scales, unless it is in a block format")
        self.expect("w", (*QUANTIZED, F8))
        self.expect("scales", FLOATS)
        self.expect("zero_points", QUANTIZED)
        self.expect_same_element("w", "zero_points")
        for name in self.named_operands.keys() & {"w", "scales", "zero_points"}:
            self.expect_static_weights(name, 2)
        columns, depth = shape_of(self.weights.type)
        wanted = (columns, ceil_div(depth, self.group_size or max(depth, 1)))
        for name, value in self.named_operands.items():
            # With K = 0 the one default group may be given or left out.
            fits = (wanted, (columns, 1)) if self.group_size is None else (wanted,)
            if name in ("scales", "zero_points") and (shape := shape_of(value.type)) not in fits:
                raise ShapewiseError(
                    f"{name} must be [N, ceil(K / group_size)] = {list(wanted)}, not {list(shape)}"
                )
        self.check_packing()


@irdl_op_definition
class QMatmulOp(QuantizedOp):
    name = "sw.qmatmul"
    PACKABLE: ClassVar = ("w", "scales", "zero_points")
    x = operand_def()
    w = operand_def()
    scales = opt_operand_def()
    zero_points = opt_operand_def()
    bias = opt_operand_def()
    result = result_def()
    activations = option("activations", one_of("float", "int8"), "float")
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(Pure())

    def check_types(self) -> None:
        for name in ("x", "bias", "result"):
            self.expect(name, FLOATS)
        if not shape_of(self.x.type):
            raise ShapewiseError("x must have rank 1 or more")
        self.expect_same_element("x", "result")
        self.check_weights()
        if self.activations == "int8" and element_of(self.w).is_float:
            raise ShapewiseError('activations = "int8" needs integer weights')

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        x, w = shapes["x"], self.weight_shape
        sizes.same("inner sizes", x=x[-1], w=w[1])
        result = (*x[:-1], w[0])
        sizes.broadcasts_to("bias", shapes.get("bias", ()), result)
        return result


@irdl_op_definition
class DequantizeOp(QuantizedOp):
    """Private. The f32 weights `(w - zero_point) * scale`, in panels."""

    name = "sw.dequantize"
    PACKABLE: ClassVar = ("w", "scales", "zero_points", "result")
    w = operand_def()
    scales = opt_operand_def()
    zero_points = opt_operand_def()
    result = result_def()
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(Pure())

    def check_types(self) -> None:
        self.check_weights()
        self.expect("result", (F32,))
        columns, depth = self.weight_shape
        layout = panels_of(self.result.type)
        widths = {packed.width for value in self.operands if (packed := panels_of(value.type))}
        if (
            not layout
            or layout != weight_panels(layout.width, F32, columns, depth, None)
            or widths - {layout.width}
        ):
            raise ShapewiseError("the result must be packed, in panels as wide as those of w")

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        return self.weight_shape


@irdl_op_definition
class GatherRowsOp(QuantizedOp):
    """`w[ids]`, dequantized to f32. As in NumPy, a negative id counts from the end."""

    name = "sw.gather_rows"
    PACKABLE: ClassVar = ("w", "scales", "zero_points")
    ids = operand_def()
    w = operand_def()
    scales = opt_operand_def()
    zero_points = opt_operand_def()
    result = result_def()
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(Pure())

    def check_types(self) -> None:
        self.expect("ids", INTEGERS)
        self.expect("result", (F32,))
        if element_of(self.w) in FLOATS and not (
            self.blocks or self.scales or self.zero_points or self.group_size
        ):
            self.expect_static_weights("w", 2)
            self.check_packing()
        else:
            self.check_weights()

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        return (*shapes["ids"], self.weight_shape[1])


@irdl_op_definition
class GroupedMatmulOp(WeightedOp):
    name = "sw.grouped_matmul"
    PACKABLE: ClassVar = ("w", "scales", "zero_points")
    x = operand_def()
    w = operand_def()
    scales = opt_operand_def()
    row_scales = opt_operand_def()
    group_ids = opt_operand_def()
    row_counts = opt_operand_def()
    zero_points = opt_operand_def()
    result = result_def()
    block_shape = option("block_shape", integers_from(1, count=2), ())
    expected_rows = option("expected_rows", integer_from(0), None)
    activations = option("activations", one_of("float", "int8"), "float")
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(Pure())

    @property
    def scaling(self) -> tuple[int | None, int]:
        return (self.block_shape[1], self.block_shape[0]) if self.scales else (None, 1)

    def check_types(self) -> None:
        if (self.group_ids is None) == (self.row_counts is None):
            raise ShapewiseError("give exactly one of group_ids and row_counts")
        if bool(self.block_shape) != bool(self.scales or self.row_scales):
            raise ShapewiseError("scales and row_scales need block_shape, and block_shape needs one of them")
        rank = 2 if self.group_ids else 3
        self.expect("x", (*FLOATS, F8), rank)
        if self.blocks:
            self.check_blocks(3, self.block_shape)
        else:
            self.expect("w", (*FLOATS, *QUANTIZED, F8))
        if self.zero_points and not (
            self.scales and shape_of(self.scales.type) == shape_of(self.zero_points.type)
        ):
            raise ShapewiseError("zero_points need scales of the same shape")
        self.expect("zero_points", QUANTIZED)
        self.expect_same_element("w", "zero_points")
        if self.activations == "int8" and (element_of(self.w).is_float or self.row_scales):
            raise ShapewiseError('activations = "int8" needs integer weights, and no row_scales')
        self.expect("scales", FLOATS)
        self.expect("row_scales", FLOATS, rank)
        self.expect("group_ids", INTEGERS, rank=1)
        self.expect("row_counts", INTEGERS, rank=1)
        self.expect("result", FLOATS)
        for name in self.named_operands.keys() & {"w", "scales"}:
            self.expect_static_weights(name, 3)
        self.check_packing()

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        x, (experts, columns, depth) = shapes["x"], self.weight_shape
        sizes.same("inner sizes", x=x[-1], w=depth)
        if self.group_ids:
            sizes.same("row counts", x=x[0], group_ids=shapes["group_ids"][0])
        else:
            sizes.same("expert counts", w=experts, x=x[0], row_counts=shapes["row_counts"][0])
        if self.block_shape:
            across, along = map(ceil_div, (columns, depth), self.block_shape)
            for name, wanted in (("scales", (experts, across, along)), ("row_scales", (*x[:-1], along))):
                for axis, (size, right) in enumerate(zip(shapes.get(name, ()), wanted)):
                    message = f"{name} has size {{}} on axis {axis}, but block_shape needs {{}}"
                    sizes.require(sizes.equal(size, right), message, size, right)
        return (*x[:-1], columns)


@irdl_op_definition
class PackOp(SwOp):
    """Private. The same values, stored in the panels that the result's type names."""

    name = "sw.pack"
    PACKABLE: ClassVar = ("result",)
    source = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def check_types(self) -> None:
        self.expect("source", (*FLOATS, F8, *QUANTIZED))
        self.expect_same_element("source", "result")
        if not (layout := panels_of(self.result.type)):
            raise ShapewiseError("the result must be packed")
        if layout.format:
            raise ShapewiseError("weights in a block format must come packed, as an argument")

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        return shapes["source"]


@irdl_op_definition
class QuantizeOp(SwOp):
    """Private. The same values, rounded and laid out as products with int8 activations read them."""

    name = "sw.quantize"

    source = operand_def()
    result = result_def()

    group_size = option("group_size", integer_from(1), 1)
    per_word = option("per_word", integer_from(4), 4)

    traits = traits_def(Pure())

    @property
    def layout(self) -> Panels:
        """That of the weights, as far as the rows follow it."""
        return Panels("weights", 0, 0, shape_of(self.source.type)[-1], self.per_word, self.group_size)

    def check_types(self) -> None:
        self.expect("source", FLOATS)
        self.expect_same_element("source", "result")
        if not shape_of(self.source.type) or self.per_word not in (4, 8):
            raise ShapewiseError("source must have rank 1 or more, and per_word must be 4 or 8")
        self.expect_static("source", -1, "row length")

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        return shapes["source"]


def quantized_layout(value: SSAValue) -> Panels | None:
    """If the value comes from `sw.quantize`, perhaps out of a fusion."""
    if isinstance(value, OpResult) and isinstance(value.op, FusionOp):
        value = value.op.end.operands[value.index]
    return value.owner.layout if isinstance(value.owner, QuantizeOp) else None
