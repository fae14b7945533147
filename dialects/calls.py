"""Calls between tensor functions."""

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Block, Operation, Region, SSAValue

from shapewise.dialects.errors import error_at
from shapewise.dialects.fusion import FusionOp


def callee_of(call: CallOp) -> FuncOp:
    """It stands before its caller, so no function can recur."""
    other: Operation | None = call.parent_op()
    while other := other and other.prev_op:
        if isinstance(other, FuncOp) and other.sym_name == call.callee.root_reference and other.body.blocks:
            return other
    raise error_at(call, f"{call.callee} must be defined before the function that calls it")


def flattened(function: FuncOp) -> FuncOp:
    """A function that means the same, with no call and no fusion."""
    if not any(isinstance(op, CallOp | FusionOp) for op in function.body.block.ops):
        return function
    flat = Block(arg_types=function.body.block.arg_types)

    def copy(block: Block, renamed: dict[SSAValue, SSAValue]) -> list[SSAValue]:
        *body, end = block.ops
        for op in body:
            if isinstance(op, CallOp):
                inner = callee_of(op).body.block
                renamed |= zip(
                    op.results, copy(inner, dict(zip(inner.args, (renamed[v] for v in op.operands))))
                )
            elif isinstance(op, FusionOp):
                renamed |= zip(op.results, copy(op.body.block, renamed))
            else:
                flat.add_op(op.clone(renamed))
        if block is function.body.block:
            flat.add_op(end.clone(renamed))
        return [renamed[value] for value in end.operands]

    copy(function.body.block, dict(zip(function.args, flat.args)))
    result = FuncOp(
        function.sym_name.data, function.function_type, Region(flat), arg_attrs=function.arg_attrs
    )
    result.location = function.location
    return result
