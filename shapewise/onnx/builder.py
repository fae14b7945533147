"""Building one function of `sw` ops, with result shapes inferred."""

from typing import Any

from xdsl.dialects import arith, func
from xdsl.dialects.builtin import AnyFloat, FloatAttr, ModuleOp, TensorType
from xdsl.ir import Block, Region, SSAValue
from xdsl.utils.hints import isa

from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import Array, Element, element_for, element_of
from shapewise.dialects.sizes import Shape, Sizes, ir_shape, shape_of


def _tensor(element: Element, shape: Shape) -> TensorType[Any]:
    return TensorType(element.type, ir_shape(shape))


class FunctionBuilder:
    """Argument names are ours, never a model's, so they are always plain identifiers."""

    def __init__(self) -> None:
        self.block = Block()
        self.names: list[str] = []
        self.weights: dict[str, Array] = {}
        """The arguments whose contents the model fixes."""

    def argument(self, name: str, element: Element, shape: Shape) -> SSAValue:
        self.names.append(f"{name}{len(self.names)}" if name in self.names else name)
        value = self.block.insert_arg(_tensor(element, shape), len(self.block.args))
        value.name_hint = self.names[-1]
        return value

    def weight(self, name: str, array: Array, element: Element | None = None) -> SSAValue:
        value = self.argument(name, element or element_for(array, name), array.shape)
        self.weights[self.names[-1]] = array
        return value

    def scalar(self, number: float, element: Element) -> SSAValue:
        assert isa(element.type, AnyFloat)
        self.block.add_op(op := arith.ConstantOp(FloatAttr(number, element.type)))
        return op.result

    def add(
        self, op_type: type[SwOp], /, *operands: SSAValue, shape: Shape | None = None, **named: Any
    ) -> SSAValue:
        """Append and verify an op. Its result has the first operand's element."""
        element = element_of(operands[0])
        if shape is None:
            draft = op_type.make(_tensor(element, ()), *operands, **named)
            draft.check_operands()
            shape = draft.infer_shape(Sizes(), {n: shape_of(v.type) for n, v in draft.named_operands.items()})
            draft.erase()
        self.block.add_op(op := op_type.make(_tensor(element, shape), *operands, **named))
        op.verify_()
        return op.output

    def finish(self, *results: SSAValue) -> ModuleOp:
        self.block.add_op(func.ReturnOp(*results))
        for op in reversed(list(self.block.ops)):
            if op.results and not op.results[0].uses:
                self.block.erase_op(op)
        types = [value.type for value in self.block.args], [value.type for value in results]
        return ModuleOp([func.FuncOp("main", types, Region(self.block))])
