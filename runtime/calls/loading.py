"""Running the kernels that turn weights from a file into panels."""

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
from shapewise.lowering.formats import loading
from shapewise.lowering.formats.blocks import Blocks
from shapewise.lowering.formats.registry import empty_panels
from shapewise.lowering.loops.buffers import argument_view
from shapewise.lowering.loops.builder import Builder
from shapewise.machine.host import available_cores
from shapewise.machine.memory import require_memory
from shapewise.machine.target import Target, find_target
from shapewise.passes.widen_indices import WidenIndicesPass
from shapewise.runtime.calls.settings import ambient_threads
from shapewise.runtime.calls.variants import Code

_HALF_EXPONENT = 0x7C00


def repacked(blocks: Blocks, layout: Panels, data: Array) -> Array:
    (packed,) = _allocated([(layout, U8)], data.shape[:-2])
    for expert in np.ndindex(data.shape[:-2]):
        _run(loading.repack, blocks, data[expert], [packed[expert]])
    return packed


def quantized(scheme: loading.Scheme, matrix: Array, parts: Sequence[tuple[Panels, Element]]) -> list[Array]:
    """The panels of the values, the scales and any zero points."""
    arrays = _allocated(parts, ())
    _run(loading.quantize, scheme, matrix, arrays)
    if (scales := arrays[1].view(np.uint16)).max(initial=0) >= _HALF_EXPONENT:
        panel, _, lane = np.argwhere(scales >= _HALF_EXPONENT)[0]
        raise ShapewiseError(
            f"argument 'values' cannot be quantized: row {panel * scales.shape[2] + lane} holds a weight "
            "that is not finite, or too large for an f16 scale"
        )
    return arrays


def _allocated(parts: Sequence[tuple[Panels, Element]], leading: tuple[int, ...]) -> list[Array]:
    size = sum(math.prod(layout.stored_shape(leading)) * layout.stored_element(e).size for layout, e in parts)
    require_memory(size, "packing 'values'")
    return [empty_panels(layout, element, leading) for layout, element in parts]


def _run(kernel: Callable[..., None], how: object, matrix: Array, panels: Sequence[Array]) -> None:
    if not matrix.size:
        return
    if (
        not matrix.dtype.isnative
        or matrix.strides[1] != matrix.itemsize
        or matrix.strides[0] % matrix.itemsize
    ):
        require_memory(matrix.nbytes, "copying argument 'values'")
        matrix = matrix.astype(matrix.dtype.newbyteorder("="), order="C")
    arrays = (matrix, *panels)
    code = _compiled(
        kernel, how, tuple(element_for(array, "values") for array in arrays), find_target(cores=1)
    )
    code.bind(arrays, ambient_threads() or available_cores())(arrays)


@cache
def _compiled(
    kernel: Callable[..., None], how: object, elements: tuple[Element, ...], target: Target
) -> Code:
    from shapewise.runtime.codegen import native_code

    def build() -> FuncOp:
        shapes = [(UNKNOWN, UNKNOWN)] + [(UNKNOWN, UNKNOWN, target.panel_width)] * len(elements[1:])
        block = Block(arg_types=[MemRefType(e.type, ir_shape(shape)) for e, shape in zip(elements, shapes)])
        b, (matrix, *panels) = Builder(block, target), block.args
        views = [argument_view(b, value, Argument("panels", value.type)) for value in panels]
        kernel(b, how, argument_view(b, matrix, Argument("values", matrix.type, (UNKNOWN, 1))), *views)
        block.add_op(ReturnOp())
        function = FuncOp("main", (block.arg_types, []), Region(block))
        function.attributes[LOOPS] = UnitAttr()
        WidenIndicesPass().apply(Context(), ModuleOp([function]))
        return function

    return native_code(repr((kernel.__name__, how, elements)), build, target)
