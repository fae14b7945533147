"""Strided views of buffers. Slicing, transposing and broadcasting one builds no op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import i32, i64
from xdsl.ir import Attribute, Operation, SSAValue

from shapewise.dialects import simd
from shapewise.dialects.elements import F32, Element
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, constant_part, identical, integer_attribute, product
from shapewise.lowering.loops.vectors import Vec, vector_type

CACHE_LINE = 64
_MAX_DISPLACEMENT = 1 << 20


def row_major(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False)
class View:
    b: Builder
    buffer: SSAValue
    element: Element
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    def __getitem__(self, where: Size | Sequence[Size]) -> View:
        """Fix the leading axes."""
        indices = where if isinstance(where, Sequence) else (where,)
        offset = sum((index * stride for index, stride in zip(indices, self.strides)), self.offset)
        return View(
            self.b,
            self.buffer,
            self.element,
            self.shape[len(indices) :],
            self.strides[len(indices) :],
            offset,
        )

    def window(self, corner: Sequence[Size], shape: Sequence[Size]) -> View:
        return replace(self, shape=tuple(shape), offset=self[corner].offset)

    def after(self, start: Size) -> View:
        """The rest of the first axis."""
        return self.window([start], [self.shape[0] - start, *self.shape[1:]])

    def spaced(self, step: Size) -> View:
        """Every `step`-th element of a view of rank 1."""
        return replace(self, strides=(self.strides[0] * step,))

    def permuted(self, *axes: int) -> View:
        return replace(
            self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes)
        )

    @property
    def transposed(self) -> View:
        rank = len(self.shape)
        return self.permuted(*range(rank - 2), rank - 1, rank - 2)

    def with_unit_axis(self, axis: int) -> View:
        shape, strides = self.shape, self.strides
        return replace(
            self, shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:])
        )

    def broadcast(self, shape: Sequence[Size]) -> View:
        added = len(shape) - len(self.shape)
        strides = [
            stride if identical(size, full) else self.b.select(self.b.equal(size, 1), 0, stride)
            for size, stride, full in zip(self.shape, self.strides, shape[added:])
        ]
        return replace(self, shape=tuple(shape), strides=(0,) * added + tuple(strides))

    def reshaped(self, shape: Sequence[Size]) -> View | None:
        """The same elements in another shape, if strides can express it."""
        runs: list[tuple[Size, Size]] = []  # (size, stride) of each evenly spaced run, outermost first
        for size, stride in zip(self.shape, self.strides):
            if runs and identical(runs[-1][1], size * stride):
                runs[-1] = (runs[-1][0] * size, stride)
            elif not identical(size, 1):
                runs.append((size, stride))
        strides: list[Size] = []
        for size in reversed(shape):
            left, stride = runs.pop() if runs else (1, 1)
            strides.append(stride)
            if not runs:
                runs.append((left, stride * size))  # the outermost run holds whatever remains
            elif identical(size, 1) or (isinstance(size, int) and size and _divides(size, left)):
                runs += [] if identical(left, size) else [(left // size, stride * size)]
            elif not identical(left, size):
                return None
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    @property
    def is_unit_stride(self) -> bool:
        return identical(self.strides[-1], 1) or identical(self.shape[-1], 1)

    @property
    def is_large(self) -> bool:
        """Whether it may outgrow a core's own cache, and so be worth prefetching."""
        return self.b.range(product(self.shape)).high * self.element.size > self.b.target.l2_bytes

    def _address(self, at: Size) -> tuple[list[SSAValue], dict[str, Attribute]]:
        """A small constant part is left to the instruction's displacement."""
        index = self[at].offset
        displacement = constant_part(index) if 0 < constant_part(index) < _MAX_DISPLACEMENT else 0
        attributes: dict[str, Attribute] = {"offset": integer_attribute(displacement)} if displacement else {}
        return [self.buffer, self.b.value(index - displacement)], attributes

    def _access(
        self, kind: type[Operation], at: Size, *more: SSAValue, result: Attribute | None = None
    ) -> Operation:
        operands, attributes = self._address(at)
        results = [result] if result else []
        return self.b.scopes.append(
            kind.create(operands=[*operands, *more], result_types=results, attributes=attributes)
        )

    def _extent(self, count: Size | None, lanes: int) -> list[SSAValue]:
        """The count and stride operands of an access, or none if it takes whole adjacent lanes."""
        count = lanes if count is None else self.b.min(count, lanes)
        stride = 1 if self.is_unit_stride else self.strides[0]
        return (
            []
            if identical(count, lanes) and identical(stride, 1)
            else [self.b.value(count), self.b.value(stride)]
        )

    def raw(self, at: Size, count: Size | None = None, lanes: int | None = None) -> Vec:
        """From a view of rank 1: `count` elements as stored, then zeros. Nothing past them is read."""
        lanes = lanes or self.b.lanes
        extent = self._extent(count, lanes)
        op = self._access(
            simd.GatherOp if extent else simd.LoadOp, at, *extent, result=vector_type(self.element, lanes)
        )
        return Vec(self.b, op.results[0], self.element, lanes)

    def raw_splat(self, at: Size) -> Vec:
        op = self._access(simd.LoadSplatOp, at, result=vector_type(self.element, self.b.lanes))
        return Vec(self.b, op.results[0], self.element, self.b.lanes)

    def load(self, at: Size, count: Size | None = None) -> Vec:
        return self.raw(at, count).to(F32)

    def splat(self, at: Size) -> Vec:
        return self.raw_splat(at).to(F32)

    def store(self, at: Size, vector: Vec, count: Size | None = None) -> None:
        extent = self._extent(count, vector.lanes)
        self._access(simd.ScatterOp if extent else simd.StoreOp, at, vector.to(self.element).value, *extent)

    def load_index(self, at: Size) -> Size:
        op = self._access(simd.LoadOp, at, result=i32 if self.element.limits[1] < 2**31 else i64)
        self.b.scopes.ranges.visit(op)
        return self.b.wrap(op.results[0])

    def store_index(self, at: Size, index: Size) -> None:
        self._access(simd.StoreOp, at, self.b.value(index))

    def prefetch(self, at: Size, level: int = 1) -> None:
        self._access(simd.PrefetchOp, at).attributes["level"] = integer_attribute(level)

    def starts_line(self, at: Size, step: int = 1) -> bool:
        """True once a cache line, among the accesses of one unrolled loop body, `step` apart."""
        return constant_part(at) * self.element.size % CACHE_LINE < step * self.element.size


def _divides(divisor: int, size: Size) -> bool:
    factors = [size] if isinstance(size, int) else [size.constant, *size.terms.values()]
    return all(factor % divisor == 0 for factor in factors)
