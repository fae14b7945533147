"""Reading the ops behind a value, and replacing an op by new ones that keep its name and its source line."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from xdsl.dialects.arith import ConstantOp
from xdsl.dialects.builtin import BytesAttr, DenseIntOrFPElementsAttr, NoneAttr, TensorType
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from shapewise.dialects.base import SwOp
from shapewise.dialects.constants import constant_array
from shapewise.dialects.elements import BOOL, Array, Element, element_of
from shapewise.dialects.glue import BroadcastOp, ReshapeOp, SliceOp, TransposeOp
from shapewise.dialects.panels import Panels, PanelsAttr
from shapewise.dialects.pointwise import FUNCTIONS, ElementwiseOp
from shapewise.dialects.sizes import Shape, Sizes, ir_shape, shape_of

OpT = TypeVar("OpT", bound=SwOp)


def tensor(shape: Shape, element: Element, panels: Panels | None = None) -> Attribute:
    return TensorType(element.type, ir_shape(shape), PanelsAttr.of(panels) if panels else NoneAttr())


def constant_op(array: Array, element: Element) -> ConstantOp:
    ir_type: Any = tensor(array.shape, element)
    return ConstantOp(DenseIntOrFPElementsAttr(ir_type, BytesAttr(array.astype(element.dtype).tobytes())))


def producer(value: SSAValue | None, op_type: type[OpT], kind: str | None = None) -> OpT | None:
    """The op that gives the value, if it is of this type and has this `kind`."""
    op = value and value.owner
    return op if isinstance(op, op_type) and (kind is None or getattr(op, "kind", None) == kind) else None


def operands_of(value: SSAValue | None, kind: str) -> tuple[SSAValue, ...]:
    """Those of the `sw.elementwise` of this kind that gives the value; none if another op does."""
    op = producer(value, ElementwiseOp, kind)
    return tuple(op.inputs) if op else ()


def number_of(value: SSAValue) -> float | None:
    """What every element holds, if that is one constant."""
    while isinstance(op := value.owner, BroadcastOp | ReshapeOp):
        value = op.source
    array = constant_array(value)
    if array is None or not array.size or (array.size > 1 and (array != array.flat[0]).any()):
        return None
    return array.flat[0].item()


class Rewrite:
    """Builds ops just before `old`, at the source line of `origin` or else of `old`."""

    def __init__(self, old: SwOp, rewriter: PatternRewriter | None = None, origin: SwOp | None = None):
        self.old, self.rewriter = old, rewriter or PatternRewriter(old)
        self.location = (origin or old).location
        self._added: list[Operation] = []

    def insert(self, op: Operation) -> SSAValue:
        op.location = self.location
        self.rewriter.insert(op, InsertPoint.before(self.old))
        self._added.append(op)
        return op.results[0]

    def add(self, op_type: type[SwOp], *operands: SSAValue, **named: Any) -> SSAValue:
        """Operands, then clauses and attributes by name.

        The op's rule gives the result's shape, and the result holds what the operands do, or booleans for a
        comparison. The keywords `shape`, `element` and `panels` say otherwise.
        """
        shape, element, panels = (named.pop(name, None) for name in ("shape", "element", "panels"))
        if shape is None or element is None:
            draft = op_type.make(tensor(shape or (), element or BOOL), *operands, **named)
            shapes = {name: shape_of(value.type) for name, value in draft.named_operands.items()}
            shape = draft.infer_shape(Sizes(), shapes) if shape is None else shape
            element = element or _natural_element(draft)
            draft.erase()
        return self.insert(op_type.make(tensor(shape, element, panels), *operands, **named))

    def copy(self, op: SwOp, **changes: Any) -> SSAValue:
        """An op like this one, but for the named operands, clauses, attributes, `shape` or `element`."""
        named = {"element": element_of(op.output), "shape": shape_of(op.output.type), **op.attributes}
        named |= {"mods": getattr(op, "mods", None), **op.named_operands, **changes}
        operands: list[Any] = [named.pop(name) for name in op.named_operands if name not in op.clauses()]
        return self.add(type(op), *operands, **named)

    def elementwise(self, kind: str, *operands: SSAValue | float, element: Element | None = None) -> SSAValue:
        """A number takes the element of the last operand that is a value."""
        like = element_of([value for value in operands if isinstance(value, SSAValue)][-1])
        values = [x if isinstance(x, SSAValue) else self.constant(x, like) for x in operands]
        return self.add(ElementwiseOp, *values, kind=kind, element=element)

    def cast(self, value: SSAValue, element: Element) -> SSAValue:
        """A tensor of this element, from a tensor or a scalar."""
        is_ready = isinstance(value.type, TensorType) and element_of(value) is element
        return value if is_ready else self.elementwise("cast", value, element=element)

    def constant(self, values: Any, element: Element) -> SSAValue:
        return self.insert(constant_op(np.asarray(values), element))

    def transposed(self, value: SSAValue, order: Sequence[int]) -> SSAValue:
        """Merges with the transpose that made the value, if one did."""
        if inner := producer(value, TransposeOp):
            value, order = inner.source, [inner.permutation[axis] for axis in order]
        return value if list(order) == sorted(order) else self.add(TransposeOp, value, permutation=order)

    def finish(self, value: SSAValue) -> SSAValue:
        """Let `value` stand for the old op's result. That op is erased, and whatever served only it."""
        old = self.old.output
        if value.type != old.type and shape_of(value.type) != shape_of(old.type):
            # One type has a ? where the other has a size. A slice of everything changes that.
            value = self.add(SliceOp, value, shape=shape_of(old.type))
        if value.owner in self._added:
            value.name_hint = old.name_hint
        self.rewriter.replace_all_uses_with(old, value)
        self._added += [x.owner for x in self.old.operands if isinstance(x.owner, Operation)]
        self.rewriter.erase(self.old)
        self.discard_unused()
        return value

    def discard_unused(self) -> None:
        """Erase what was built and has found no user."""
        while self._added:
            if (op := self._added.pop()).parent and is_trivially_dead(op):
                self._added += [x.owner for x in op.operands if isinstance(x.owner, Operation)]
                self.rewriter.erase(op)


def _natural_element(op: SwOp) -> Element:
    if isinstance(op, ElementwiseOp):
        return BOOL if FUNCTIONS[op.kind].gives == (BOOL,) else op.element
    return element_of(op.operands[0])
