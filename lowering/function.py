"""Lowering one function to buffers and tiles: its arguments, its checked sizes, its ops, and its results."""

from dataclasses import replace

from xdsl.dialects import memref
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, MemRefType, StringAttr, UnitAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, Region, SSAValue

from shapewise.dialects import signature
from shapewise.dialects.elements import element_of
from shapewise.dialects.errors import error_at
from shapewise.dialects.panels import panels_of
from shapewise.dialects.sizes import ir_shape
from shapewise.lowering.checked_sizes import CheckedSizes
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.buffers import argument_view, temporary
from shapewise.lowering.loops.builder import Builder, erase_unused
from shapewise.lowering.loops.indices import identical
from shapewise.lowering.loops.views import row_major
from shapewise.lowering.ops import OpLowering
from shapewise.lowering.tiles.kernels import Kernels
from shapewise.machine.target import Target


def lower_function(function: FuncOp, target: Target) -> FuncOp:
    """Every op that has a kernel must have a plan that fits it, in the functions that it calls too."""
    arguments = signature.arguments_of(function)
    block = Block(arg_types=[MemRefType(a.stored_element.type, ir_shape(a.stored_shape)) for a in arguments])
    b = Builder(block, target)
    values = Values(b)
    b.scopes.location = function.location
    views = [argument_view(b, new, argument) for new, argument in zip(block.args, arguments)]
    given = [argument.shape if argument.panels else view.shape for argument, view in zip(arguments, views)]
    values.shapes = signature.infer_shapes(function, given, CheckedSizes(b))
    for old, new, argument, view in zip(function.args, block.args, arguments, views):
        new.name_hint, shape = old.name_hint, values.shapes[old]
        if argument.size_names:  # an earlier argument's size stands for its own
            view = replace(view, shape=shape, strides=view.strides if argument.strides else row_major(shape))
        values.views[old] = view
    OpLowering(b).lower_body(function, values)

    *_, last = function.body.block.ops
    b.scopes.location = last.location
    results: list[SSAValue] = []
    for value in last.operands:
        results.append(_result_buffer(values, value, results, last))
    block.add_op(ReturnOp(*results))

    lowered = FuncOp(function.sym_name.data, (block.arg_types, [r.type for r in results]), Region(block))
    lowered.location, lowered.attributes = (
        function.location,
        function.attributes | {signature.LOOPS: UnitAttr()},
    )
    described = [
        {
            **signature.argument_attributes(function, i),
            signature.NAME: StringAttr(a.name),
            signature.DECLARED: a.type,
        }
        for i, a in enumerate(arguments)
    ]
    lowered.arg_attrs = ArrayAttr(map(DictionaryAttr, described)) if described else None
    erase_unused(block)
    return lowered


def _result_buffer(values: Values, value: SSAValue, earlier: list[SSAValue], op: Operation) -> SSAValue:
    """The buffer that holds a result, or a copy if it is shared, larger or in another order."""
    if panels_of(value.type):
        raise error_at(op, "packed weights cannot be returned")
    view, element = values[value], element_of(value)
    is_own = isinstance(view.buffer.owner, memref.AllocOp) and view.buffer not in earlier
    if is_own and element_of(view.buffer) is element and view.buffer in values.whole_shapes:
        whole = values.whole_shapes[view.buffer]
        layouts = zip((*view.shape, *view.strides, view.offset), (*whole, *row_major(whole), 0))
        if len(whole) == len(view.shape) and all(identical(*pair) for pair in layouts):
            return view.buffer
    out = temporary(values.b, view.shape, element)
    Kernels(values.b).copy(view, out)
    return out.buffer
