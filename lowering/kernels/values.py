"""What each tensor of a function becomes: its sizes, and the view that holds it."""

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.constants import constant_array
from shapewise.dialects.elements import I32, element_of
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.glue import LayoutOp, ReshapeOp, SliceOp, TransposeOp
from shapewise.dialects.panels import Panels, panels_of
from shapewise.dialects.pointwise import ReduceOp
from shapewise.dialects.products import MatmulOp, quantized_layout
from shapewise.dialects.scan import ScanOp
from shapewise.dialects.signature import argument_for
from shapewise.dialects.sizes import shape_of
from shapewise.lowering.formats.pack import pack
from shapewise.lowering.formats.registry import pack_array
from shapewise.lowering.kernels.product.activations import quantized_words
from shapewise.lowering.loops.buffers import constant_view, temporary
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, product
from shapewise.lowering.loops.staging import Rows
from shapewise.lowering.loops.views import View


class Values:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.shapes: dict[SSAValue, tuple[Size, ...]] = {}
        self.views: dict[SSAValue, View] = {}
        self.whole_shapes: dict[SSAValue, tuple[Size, ...]] = {}
        """The shape that each buffer was allocated with."""
        self.routes: dict[tuple[SSAValue, int], tuple[View, View]] = {}
        """The rows of each expert, by the ids that they were sorted by."""
        self.destinations: dict[SSAValue, View] = {}
        """Where values are to be written that have not been computed yet."""
        self._packed: dict[tuple[SSAValue, Panels], View] = {}

    def __getitem__(self, value: SSAValue) -> View:
        if value not in self.views:
            array = constant_array(value)
            assert array is not None, "ops are lowered in order"
            self.views[value] = constant_view(self.b, array, element_of(value))
        return self.views[value]

    def optional(self, value: SSAValue | None, shape: Sequence[Size]) -> View | None:
        """An optional operand, broadcast."""
        return None if value is None else self[value].broadcast(shape)

    def define(self, value: SSAValue) -> View:
        """The buffer that an op is to fill."""
        self.views[value] = self.destination(value)
        return self.views[value]

    def destination(self, value: SSAValue) -> View:
        """A new buffer, laid out so that the transposes and reshapes that follow need no copy."""
        if value in self.destinations:
            return self.destinations[value]
        chain = _views_laid_out_for(value)
        view = None
        for link in reversed(chain):
            user = link.get_user_of_unique_use()
            if view and isinstance(user, TransposeOp):
                view = view.permuted(*sorted(range(len(view.shape)), key=user.permutation.__getitem__))
            elif view:
                view = view.reshaped(self.shapes[link])
            self.destinations[link] = view = self.destinations.get(link) or view or self._allocate(link)
        return self.destinations[value]

    def already_written(self, value: SSAValue) -> View | None:
        """The result of a reshape, if the op before it wrote straight into its buffer."""
        view, source = self.destinations.get(value), self[value.owner.operands[0]]  # type: ignore[union-attr]
        return view if view and view.buffer is source.buffer else None

    def _allocate(self, value: SSAValue, layout: Panels | None = None) -> View:
        shape, element = self.shapes[value], element_of(value)
        if layout := layout or panels_of(value.type):
            shape, element = layout.stored_shape(shape[:-2]), layout.stored_element(element)  # type: ignore[arg-type]
        elif layout := quantized_layout(value):
            shape, element = (*shape[:-1], quantized_words(layout)), I32
        view = temporary(self.b, shape, element)
        view.buffer.name_hint, self.whole_shapes[view.buffer] = value.name_hint, view.shape
        return view

    def packed(self, value: SSAValue, layout: Panels, threads: int) -> View:
        """A value in panels: as it comes, packed now if it is constant, or else by a kernel."""
        if panels_of(value.type):
            if value in self.views:
                return self.views[value]
            value = value.owner.operands[0]  # type: ignore[union-attr]
        if (value, layout) not in self._packed:
            element = element_of(value)
            if (array := constant_array(value)) is not None:
                view = constant_view(
                    self.b, pack_array(layout, element, array), layout.stored_element(element)
                )
            else:
                pack(self.b, self[value], layout, view := self._allocate(value, layout), threads)
            self._packed[value, layout] = view
        return self._packed[value, layout]


def _views_laid_out_for(value: SSAValue) -> list[SSAValue]:
    """A value, and the views of it that its buffer is laid out for."""
    chain = [value]
    while isinstance(user := chain[-1].get_user_of_unique_use(), TransposeOp | ReshapeOp):
        if user.source is not chain[-1] or (isinstance(user, TransposeOp) and _is_read_in_place(user)):
            break
        chain.append(user.output)
    return chain


def _is_read_in_place(op: TransposeOp) -> bool:
    """A reduction reads any layout as well. A product or a scan is quicker to transpose its own."""
    keeps_rows = op.permutation[-1] == len(op.permutation) - 1
    readers = ReduceOp if keeps_rows else ReduceOp | MatmulOp | ScanOp
    return any(isinstance(use.operation, readers) for use in op.output.uses)


def _as_result(value: SSAValue) -> SSAValue:
    """The result of a fusion that yields it, or else itself."""
    for use in value.uses:
        if isinstance(fusion := use.operation.parent_op(), FusionOp) and use.operation is fusion.end:
            return fusion.results[use.index]
    return value


def memory_order(value: SSAValue) -> list[int]:
    """The axes of a value that will lie in memory, from the one whose elements are closest together."""
    op, natural = value.owner, list(reversed(range(len(shape_of(value.type)))))
    if isinstance(op, FusionOp | SwOp) and not isinstance(op, LayoutOp):
        chain = _views_laid_out_for(_as_result(value))
        if len(chain) > 1 and isinstance(user := chain[1].owner, TransposeOp):
            return [user.permutation[axis] for axis in natural]
    if isinstance(op, TransposeOp):
        is_computed = not argument_for(op.source) and not isinstance(op.source.owner, SliceOp)
        if is_computed and value in _views_laid_out_for(op.source):
            return natural
        return [op.permutation.index(axis) for axis in memory_order(op.source)]
    if isinstance(op, SliceOp):
        return memory_order(op.source)
    if (argument := argument_for(value)) and (strides := argument.strides):
        return sorted(
            natural, key=lambda a: abs(strides[a]) or math.inf if isinstance(strides[a], int) else math.inf
        )
    return natural


def rows_of(view: View) -> tuple[Size, Rows]:
    """All the leading axes as one: how many rows there are, and each by its number."""
    *leading, columns = view.shape
    count = product(leading)
    if flat := view.reshaped((count, columns)):
        return count, flat.__getitem__
    return count, lambda row: view[view.b.unravel(row, leading)]
