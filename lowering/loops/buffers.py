"""Where data lives: arguments, temporaries of a call, scratch of a worker, and constants."""

from collections.abc import Sequence

from xdsl.dialects import arith, memref
from xdsl.dialects.builtin import IndexType, MemRefType, StringAttr, i32
from xdsl.ir import SSAValue

from shapewise.dialects import simd
from shapewise.dialects.elements import F32, Array, Element, stored_as
from shapewise.dialects.signature import Argument
from shapewise.dialects.sizes import UNKNOWN, ir_shape
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, integer_attribute
from shapewise.lowering.loops.views import View, row_major


def _dense_view(b: Builder, buffer: SSAValue, element: Element, shape: Sequence[Size]) -> View:
    return View(b, buffer, stored_as(element), tuple(shape), row_major(shape))


def argument_view(b: Builder, buffer: SSAValue, argument: Argument) -> View:
    def extents(kind: type[simd.ExtentOp], declared: Sequence[Size]) -> list[Size]:
        return [
            b.wrap(b.scopes.numbered(kind, [buffer], i32, axis=integer_attribute(axis)))
            if size is UNKNOWN
            else size
            for axis, size in enumerate(declared)
        ]

    shape = extents(simd.DimOp, argument.stored_shape)
    if argument.strides is None or argument.panels:
        return _dense_view(b, buffer, argument.stored_element, shape)
    return View(
        b, buffer, stored_as(argument.element), tuple(shape), tuple(extents(simd.StrideOp, argument.strides))
    )


def temporary(b: Builder, shape: Sequence[Size], element: Element = F32) -> View:
    """A buffer that lives for one call, or is returned from it."""
    dynamic = [size for size in shape if not isinstance(size, int)]
    sizes = [b.scopes.numbered(arith.IndexCastOp, [b.value(size)], IndexType()) for size in dynamic]
    op = memref.AllocOp(sizes, [], MemRefType(element.type, ir_shape(tuple(shape))))
    return _dense_view(b, b.scopes.append(op).results[0], element, shape)


def scratch(b: Builder, name: str, *shape: int, element: Element = F32) -> View:
    """A buffer of the worker that runs the current task."""
    op = b.scopes.append(memref.AllocaOp.get(element.type, shape=shape), b.scopes.top_of_kernel)
    op.results[0].name_hint = name
    return _dense_view(b, op.results[0], element, shape)


def constant_view(b: Builder, array: Array, element: Element) -> View:
    """A splat is stored once."""
    data = array.tobytes()
    is_splat = array.size > 1 and data == data[: element.size] * array.size
    ir_type = MemRefType(element.type, [1 if is_splat else array.size])
    buffer = b.scopes.numbered(
        simd.DataOp,
        (),
        ir_type,
        hoist=not b.scopes.top_of_kernel,
        hex=StringAttr(data[: element.size if is_splat else None].hex()),
    )
    if is_splat:
        return View(b, buffer, stored_as(element), array.shape, (0,) * array.ndim)
    return _dense_view(b, buffer, element, array.shape)
