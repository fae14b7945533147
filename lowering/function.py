"""Lowering one function: sizes and their checks, then the guards, then a kernel or a view for each op."""

from xdsl.dialects import memref
from xdsl.dialects.builtin import MemRefType, UnitAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, Region, SSAValue

from shapewise.dialects import glue, products, signature, simd
from shapewise.dialects.base import SwOp
from shapewise.dialects.constants import is_constant
from shapewise.dialects.elements import element_of
from shapewise.dialects.errors import error_at
from shapewise.dialects.loops import SCALAR_OPS
from shapewise.dialects.panels import panels_of
from shapewise.dialects.sizes import ir_shape, shape_of
from shapewise.lowering.kernels.attention.padding import fold_padding
from shapewise.lowering.kernels.families import RULES
from shapewise.lowering.kernels.rows.elementwise import copy
from shapewise.lowering.kernels.rows.ops import lower_layout
from shapewise.lowering.kernels.values import CheckedSizes, Values
from shapewise.lowering.loops.buffers import argument_view, temporary
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import identical
from shapewise.lowering.loops.views import row_major
from shapewise.machine.target import Target


def lower_function(function: FuncOp, target: Target) -> FuncOp:
    """Every op in `RULES` must have a plan that fits it."""
    fold_padding(function)
    arguments = signature.arguments_of(function)
    block = Block(arg_types=[MemRefType(a.stored_element.type, ir_shape(a.stored_shape)) for a in arguments])
    b = Builder(block, target)
    values = Values(b)
    b.scopes.location = function.location
    for old, new, argument in zip(function.args, block.args, arguments):
        new.name_hint = old.name_hint
        values.views[old] = view = argument_view(b, new, argument)
        values.shapes[old] = argument.shape if argument.panels else view.shape

    *body, last = function.body.block.ops
    ops = [op for op in body if isinstance(op, SwOp)]
    values.shapes |= {op.results[0]: shape_of(op.results[0].type) for op in body if is_constant(op)}
    for op in ops:
        b.scopes.location = op.location
        values.shapes[op.output] = op.result_shape(CheckedSizes(b, op), values.shapes.__getitem__)
    # Integers only ever pass through layout ops, so the guards can see them before anything else runs.
    early = [op for op in ops if isinstance(op, glue.LayoutOp) and not element_of(op.output).is_float]
    for op in early:
        _lower(values, op)
    for op in ops:
        b.scopes.location = op.location
        if type(op) in RULES and (guard := RULES[type(op)].guard):
            guard(values, op)
    for op in ops:
        if op.output not in values.views:
            _lower(values, op)

    b.scopes.location = last.location
    results: list[SSAValue] = []
    for value in last.operands:
        results.append(_result_buffer(values, value, results, last))
    block.add_op(ReturnOp(*results))
    _erase_unused(block)

    lowered = FuncOp(function.sym_name.data, (block.arg_types, [r.type for r in results]), Region(block))
    lowered.location, lowered.arg_attrs = function.location, function.arg_attrs
    lowered.attributes = function.attributes | {signature.LOOPS: UnitAttr()}
    for index, argument in enumerate(arguments):
        signature.annotate_argument(lowered, index, signature.NAME, argument.name)
        signature.annotate_argument(lowered, index, signature.DECLARED, argument.type)
    return lowered


def _lower(values: Values, op: SwOp) -> None:
    values.b.scopes.location = op.location
    if isinstance(op, glue.LayoutOp):
        lower_layout(values, op)
    elif not isinstance(op, products.PackOp):  # its users pack, each with its own threads
        assert op.plan is not None
        RULES[type(op)].emit(values, op, op.plan)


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
    copy(values.b, view, out := temporary(values.b, view.shape, element))
    return out.buffer


def _erase_unused(block: Block) -> None:
    """The builder is eager: a transpose, for one, builds columns that nobody stores."""
    removable = (*SCALAR_OPS, simd.PureOp, simd.LoadOp, simd.GatherOp, memref.AllocOp, memref.AllocaOp)
    for op in reversed(list(block.ops)):
        for region in op.regions:
            for inner in region.blocks:
                _erase_unused(inner)
        if isinstance(op, removable) and op.results[0].first_use is None:
            block.erase_op(op)
