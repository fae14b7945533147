"""Running the kernels that turn weights from a file into panels. Each is compiled once for all sizes."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import MemRefType, ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

from shapewise.dialects.elements import U8, Array, Element, element_for
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.panels import Panels
from shapewise.dialects.signature import LOOPS, Argument
from shapewise.dialects.sizes import UNKNOWN, ir_shape
from shapewise.lowering.formats import pack
from shapewise.lowering.formats.format import Format
from shapewise.lowering.formats.registry import empty_panels, format_of
from shapewise.lowering.loops.buffers import argument_view
from shapewise.lowering.loops.builder import Builder
from shapewise.machine.host import available_cores
from shapewise.machine.memory import require_memory
from shapewise.machine.target import find_target, runnable_targets
from shapewise.passes.widen_indices import WidenIndicesPass
from shapewise.runtime.calls.settings import ambient_threads
from shapewise.runtime.codegen import native_code
from shapewise.runtime.native import NativeCode

_HALF_EXPONENT = 0x7C00


def repacked(layout: Panels, data: Array, stored_as: Format | None = None) -> Array:
    """The panels of weights in a block format. A file may order the bits of a record in its own way."""
    return _panels(pack.repack, stored_as or format_of(layout, U8, data.shape), data, [(layout, U8)])[0]


def quantized(values: Array, parts: Sequence[tuple[Panels, Element]]) -> list[Array]:
    """The panels of the codes, the scales and any zero points, whose layouts and elements are given."""
    arrays = _panels(pack.quantize, parts[0][1], values, parts)
    if (scales := arrays[1].view(np.uint16)).max(initial=0) >= _HALF_EXPONENT:
        *expert, panel, _, lane = np.argwhere(scales >= _HALF_EXPONENT)[0]
        row = f"row {panel * scales.shape[-1] + lane}" + (f" of expert {expert[0]}" if expert else "")
        raise ShapewiseError(
            f"argument 'values' cannot be quantized: {row} holds a weight "
            "that is not finite, or too large for an f16 scale"
        )
    return arrays


def _panels(
    kernel: Callable[..., None], how: object, values: Array, parts: Sequence[tuple[Panels, Element]]
) -> list[Array]:
    experts = values.shape[:-2]
    size = sum(math.prod(layout.stored_shape(experts)) * layout.stored_element(e).size for layout, e in parts)
    require_memory(size, "packing 'values'")
    results = [empty_panels(layout, element, experts) for layout, element in parts]
    if not values.size:
        return results
    for expert in np.ndindex(experts):
        arrays = (_in_rows(values[expert]), *(panels[expert] for panels in results))
        elements = tuple(element_for(array, "values") for array in arrays)
        code = _compiled(kernel, how, elements, parts[0][0].width)
        code.bind(arrays, ambient_threads() or available_cores())(arrays)
    return results


def _in_rows(matrix: Array) -> Array:
    if (
        matrix.dtype.isnative
        and matrix.strides[1] == matrix.itemsize
        and not matrix.strides[0] % matrix.itemsize
    ):
        return matrix
    require_memory(matrix.nbytes, "copying argument 'values'")
    return matrix.astype(matrix.dtype.newbyteorder("="), order="C")


@cache
def _compiled(
    kernel: Callable[..., None], how: object, elements: tuple[Element, ...], width: int
) -> NativeCode:
    # The panels may be for another machine, and narrower than this one's vectors.
    target = next(target for target in map(find_target, runnable_targets()) if target.lanes <= width)

    def build() -> FuncOp:
        shapes = [(UNKNOWN, UNKNOWN)] + [(UNKNOWN, UNKNOWN, width)] * len(elements[1:])
        block = Block(arg_types=[MemRefType(e.type, ir_shape(shape)) for e, shape in zip(elements, shapes)])
        b, (matrix, *panels) = Builder(block, target), block.args
        views = [argument_view(b, value, Argument("panels", value.type)) for value in panels]
        kernel(b, how, argument_view(b, matrix, Argument("values", matrix.type, (UNKNOWN, 1))), *views)
        block.add_op(ReturnOp())
        function = FuncOp("main", (block.arg_types, []), Region(block))
        function.attributes[LOOPS] = UnitAttr()
        WidenIndicesPass().apply(Context(), ModuleOp([function]))
        return function

    return native_code(repr((kernel.__name__, how, elements, width)), build, target)
