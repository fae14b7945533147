"""A product with `(float(w) - zero_points) * scales` is a `sw.qmatmul`."""

import math

from xdsl.ir import SSAValue

from shapewise.dialects.canonicalization import is_exact_cast
from shapewise.dialects.elements import QUANTIZED, Element, element_of
from shapewise.dialects.glue import BroadcastOp, ReshapeOp, SliceOp, TransposeOp
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.products import MatmulOp, QMatmulOp
from shapewise.dialects.rewriting import Rewrite, number_of, operands_of, producer
from shapewise.dialects.sizes import UNKNOWN, Shape, shape_of
from shapewise.passes.raising.matching import (
    KnownShapes,
    NearMiss,
    noting_misses,
    require,
    steering,
)

_NO_GROUPS = "the scales or zero points are not one for the tensor, for each output or for each group"


def raise_dequantization(op: MatmulOp, shapes: KnownShapes) -> None:
    scaled = op.b
    while producer(scaled, ReshapeOp) or (operands_of(scaled, "cast") and element_of(scaled).is_float):
        scaled = scaled.owner.operands[0]  # type: ignore[union-attr]
    factors = operands_of(scaled, "mul") if element_of(scaled).is_float else ()
    for values, scales in (factors, factors[::-1]) if factors else ():
        centred = _widened_from(values)
        codes, *zero_points = operands_of(centred, "sub") or [values]
        if _integers(codes) and shape_of(codes.type) == shape_of(scaled.type):
            rewrite = Rewrite(op)
            with noting_misses(op, "sw.qmatmul"):
                element = element_of(_integers(codes) or codes)
                wraps = (
                    zero_points
                    and not element_of(centred).is_float
                    and element_of(centred).bits <= element.bits
                )
                require(not wraps, "subtracting the zero points may wrap")
                shapes.replace(
                    rewrite,
                    _Weights(rewrite, op, shape_of(scaled.type)).multiply(codes, scales, *zero_points),
                )
            return rewrite.discard_unused()


def _widened_from(value: SSAValue) -> SSAValue:
    source = operands_of(value, "cast")
    return source[0] if source and not element_of(source[0]).is_float else value


def _integers(value: SSAValue) -> SSAValue | None:
    """The quantized integers that a value holds exactly, before any casts and views."""
    passed: list[Element] = []
    while element_of(value) not in QUANTIZED:
        passed.append(element_of(value))
        if not (
            isinstance(value.owner, ReshapeOp | TransposeOp | BroadcastOp | SliceOp)
            or operands_of(value, "cast")
        ):
            return None
        value = value.owner.operands[0]  # type: ignore[union-attr]
    return value if all(is_exact_cast(element_of(value), element) for element in passed) else None


class _Weights:
    """A product's right operand, which was scaled as [N, K] or [N, groups, size], or with N last."""

    def __init__(self, rewrite: Rewrite, product: MatmulOp, scaled: Shape) -> None:
        self.rewrite, self.product, self.shape = rewrite, product, shape_of(product.b.type)
        require(len(self.shape) == 2 and UNKNOWN not in scaled, "the weights are no matrix of static sizes")
        self.along = int(product.transpose_b)
        """The axis of the inputs."""
        self.columns, self.depth = self.shape[1 - self.along], self.shape[self.along]
        is_matrix = len(scaled) in (2, 3) and scaled[self.along - 1] == self.columns
        require(is_matrix and 0 not in scaled, _NO_GROUPS)
        self.scaled = scaled

    def multiply(self, codes: SSAValue, scales: SSAValue, zero_points: SSAValue | None = None) -> SSAValue:
        op, w = self.product, self._upright(self._reshaped(self._uncast(codes), self.shape))
        require(element_of(op.a) is element_of(op.result), "the product changes the type of its input")
        factors = [self._factor(scales)]
        if zero_points:
            factors.append(self._factor(self._zero_points(zero_points, element_of(w))))
        size = min(size for _, size in factors)
        require(all(own in (size, self.depth) for _, own in factors), _NO_GROUPS)
        full = (self.columns, ceil_div(self.depth, size))
        scales, *zeros = (
            x if shape_of(x.type) == full else self.rewrite.add(BroadcastOp, x, shape=full)
            for x, _ in factors
        )
        named = {"zero_points": next(iter(zeros), None), "group_size": size != self.depth and size}
        return self.rewrite.add(QMatmulOp, op.a, w, scales, bias=op.bias, **named, **steering([op]))

    def _zero_points(self, value: SSAValue, element: Element) -> SSAValue:
        if (number := number_of(value)) is not None and number in range(
            element.limits[0], element.limits[1] + 1
        ):
            return self.rewrite.constant(number, element)
        integers = _integers(value)
        require(integers and element_of(integers) is element, "the zero points are not of the weights' type")
        return self._uncast(value)

    def _uncast(self, value: SSAValue) -> SSAValue:
        """The same views, of the integers themselves."""
        if element_of(value) in QUANTIZED:
            return value
        op = value.owner
        source = self._uncast(op.operands[0])  # type: ignore[union-attr]
        if isinstance(op, ReshapeOp | TransposeOp | BroadcastOp | SliceOp):
            return self.rewrite.add(
                type(op), source, *op.operands[1:], shape=shape_of(value.type), **op.attributes
            )
        return source

    def _factor(self, value: SSAValue) -> tuple[SSAValue, int]:
        """Scales or zero points as [N or 1, groups], and the size of a group."""
        frame = self.scaled
        if len(frame) == 2 and (repeated := self._before_repeat(value)):
            value, frame = repeated, shape_of(repeated.type)
        if broadcast := producer(value, BroadcastOp):
            value = broadcast.source
        if (number := number_of(value)) is not None:
            value = self.rewrite.constant([[number]], element_of(value))
        value = self.rewrite.cast(value, element_of(value))
        own = (1,) * (len(frame) - len(shape_of(value.type))) + shape_of(value.type)
        within = self.along + len(frame) - 2
        if own[within] != 1 or UNKNOWN in own:
            raise NearMiss(_NO_GROUPS)
        matrix = own[:within] + own[within + 1 :] if len(frame) == 3 else own
        return self._upright(self._reshaped(value, matrix)), frame[within] if matrix[
            self.along
        ] > 1 else self.depth

    def _before_repeat(self, value: SSAValue) -> SSAValue | None:
        """The broadcast of rank 3 behind `repeat(factors, size)[:K]`."""
        if (cut := producer(value, SliceOp)) and not any(cut.corner) and not cut.steps:
            value = cut.source
        reshape = producer(value, ReshapeOp)
        if not reshape or not producer(reshape.source, BroadcastOp):
            return None
        wide, flat = shape_of(reshape.source.type), shape_of(value.type)
        if (
            len(wide) != 3
            or UNKNOWN in wide
            or len(flat) != 2
            or not wide[self.along - 1] == flat[self.along - 1] == self.columns
        ):
            return None
        groups, size = wide[self.along : self.along + 2]
        return reshape.source if groups == math.ceil(self.depth / size) else None

    def _reshaped(self, value: SSAValue, shape: Shape) -> SSAValue:
        while shape_of(value.type) != shape and (inner := producer(value, ReshapeOp)):
            value = inner.source
        return value if shape_of(value.type) == shape else self.rewrite.add(ReshapeOp, value, shape=shape)

    def _upright(self, matrix: SSAValue) -> SSAValue:
        return self.rewrite.transposed(matrix, (0, 1) if self.along else (1, 0))
