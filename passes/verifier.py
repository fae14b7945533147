"""Verifying a module, with every failure located at its op."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import MemRefType, ModuleOp, NoneAttr, TensorType
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from shapewise.dialects import signature
from shapewise.dialects.base import SwOp, check_type
from shapewise.dialects.calls import callee_of
from shapewise.dialects.constants import constant_array, is_constant
from shapewise.dialects.elements import element_of
from shapewise.dialects.errors import ShapewiseError, error_at, location_of, unknown_name
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.panels import panels_of
from shapewise.dialects.sizes import UNKNOWN, shape_of
from shapewise.machine.target import HOST_ATTRIBUTE, TARGET_ATTRIBUTE, target_of

_ARGUMENT_ATTRIBUTES = (
    signature.NAME,
    signature.CONSTANT,
    signature.STRIDES,
    signature.SIZES,
    signature.EXAMPLE,
    signature.TRANSPOSED,
    signature.SIGNLESS,
)


def verify_ops(module: ModuleOp) -> None:
    """What `module.verify()` checks, for ops of any dialect."""
    _check_order(module, set())
    for op in module.walk(region_first=True):
        if op.dialect_name() == "tensor" and any(UNKNOWN in shape_of(t) for t in op.result_types):
            continue  # xDSL multiplies each ? in as a size; converting the op checks it
        with _blaming(op):
            # `verify` prints the whole module on failure, so it is kept for what only it checks.
            op.verify_()
            if op.next_op is None or op.successors:
                op.verify(verify_nested_ops=False)
            for block in (block for region in op.regions for block in region.blocks if block.is_empty):
                block.verify()


def _check_order(parent: Operation, outside: set[SSAValue]) -> None:
    """xDSL does not check that a value is defined before it is used. Branches between blocks are let pass."""
    for region in (region for region in parent.regions if len(region.blocks) == 1):
        own = set(region.block.args)
        outside |= own
        for op in region.block.ops:
            if not outside.issuperset(op.operands) and not isinstance(parent, ModuleOp):
                raise error_at(op, "it uses a value before that is defined, or outside its region")
            if all(len(inner.blocks) <= 1 for inner in op.regions):
                _check_order(op, outside)
            own.update(op.results)
            outside.update(op.results)
        outside -= own


def is_linalg(function: FuncOp) -> bool:
    return any(op.dialect_name() in ("linalg", "tensor") for op in function.body.blocks[0].ops)


def verify_program(module: ModuleOp) -> None:
    """Also check that the module is one that shapewise can compile."""
    with _blaming(module):
        module.verify_()
        for function in signature.tensor_functions(module):
            _check_ops_are_supported(function)
    verify_ops(module)
    if TARGET_ATTRIBUTE in module.attributes:
        target_of(module)
    with _blaming(module):
        _check_attribute_names(module.attributes, (TARGET_ATTRIBUTE, HOST_ATTRIBUTE, signature.MODEL_BYTES))
    for op in module.ops:
        if not isinstance(op, FuncOp):
            raise error_at(op, "only functions may stand at the top level; put the op in a func.func")
    for function in signature.functions(module):
        with _blaming(function):
            _check_arguments(function)
            if signature.LOOPS in function.attributes:
                from shapewise.dialects.loops import verify_loops
                from shapewise.dialects.tile.verifier import verify_tiles

                verify_tiles(function.walk())
                verify_loops(function)
                for op in function.walk():
                    if op.name == "tile.weights":
                        with _blaming(op):
                            _check_format(op)
            else:
                _check_tensor_function(function)


def _check_format(op: Any) -> None:
    """Of a `tile.weights`. The dialect knows no formats."""
    from shapewise.lowering.formats.registry import FORMATS

    if op.format not in FORMATS:
        raise ShapewiseError(unknown_name("format", op.format, FORMATS))
    given, chosen = op.layout, FORMATS[op.format]
    layout = chosen.layout(given.width, given.columns, given.depth, given.group or None)
    elements = [element_of(value) for value in (op.result, *op.values())]
    is_alike = elements == [chosen.element, layout.stored_element(chosen.element)]
    if not is_alike or replace(given, shared_columns=1) != layout:
        raise ShapewiseError(f"its layout and its elements must be those of {op.format} weights")
    loads = (use.operation for use in op.result.uses)
    for dot in (use.operation for load in loads for use in load.results[0].uses):
        if "activations" in dot.attributes and (chosen.codebook or not chosen.planes):
            raise error_at(dot, f"int8 activations need integer weights, not {op.format}")


@contextmanager
def _blaming(op: Operation) -> Iterator[None]:
    try:
        yield
    except ShapewiseError as error:
        if error.location:
            raise ShapewiseError(error.message, error.location) from None
        raise error_at(op, error.message) from None
    except Exception as error:
        # On a malformed op, xDSL's verifiers raise assertions and index errors as well as their own.
        raise error_at(op, str(error).strip() or "the op is malformed") from None


def _check_ops_are_supported(function: FuncOp) -> None:
    if len(function.body.blocks) > 1:
        raise error_at(function, "a function must have a single block")
    for op in function.body.ops:
        if not isinstance(op, SwOp | FusionOp | CallOp | ReturnOp) and not is_constant(op):
            raise ShapewiseError(
                f"op {op.name!r} is not supported; a program is made of sw ops and arith.constant"
                + "; run sw-from-linalg first" * is_linalg(function),
                location_of(op),
            )
    if not isinstance(function.body.block.last_op, ReturnOp):
        raise error_at(function, "the function must end with func.return")


def _check_attribute_names(names: Iterable[str], known: Collection[str]) -> None:
    """Another dialect's attributes are its own business. Any other name is a mistake."""
    for name in names:
        if name not in known and (name.startswith("sw.") or "." not in name):
            raise ShapewiseError(unknown_name("attribute", name, known))


def _check_arguments(function: FuncOp) -> None:
    if len(function.body.blocks) > 1:
        raise ShapewiseError("a function must have a single block")
    if function.arg_attrs is not None and len(function.arg_attrs) != len(function.args):
        raise ShapewiseError("arg_attrs must have one entry for each argument")
    if signature.LOOPS not in function.attributes:
        for name, count in Counter(argument.name for argument in signature.arguments_of(function)).items():
            if count > 1:
                raise ShapewiseError(f"{count} arguments are named {name!r}")


def _check_tensor_function(function: FuncOp) -> None:
    _check_attribute_names(function.attributes, (signature.LOOPS,))
    for value, argument in zip(function.args, signature.arguments_of(function)):
        _check_attribute_names(signature.argument_attributes(function, value.index), _ARGUMENT_ATTRIBUTES)
        if argument.transposed and not (argument.panels and len(argument.shape) == 2):
            raise ShapewiseError(
                f"argument {argument.name!r}: only a packed matrix can be {signature.TRANSPOSED}"
            )
        if isinstance(value.type, MemRefType) and not isinstance(value.type.layout, NoneAttr):
            raise ShapewiseError(f"argument {argument.name!r} takes no layout; any strides are accepted")
    for result in function.function_type.outputs:
        check_type(result)
        if not isinstance(result, TensorType) or panels_of(result):
            raise ShapewiseError(f"results must be plain tensors, not {result}")
    for op in function.body.ops:
        if isinstance(op, CallOp):
            callee = callee_of(op)
            given = (op.operand_types, op.result_types)
            if signature.LOOPS in callee.attributes or given != (
                callee.function_type.inputs.data,
                callee.function_type.outputs.data,
            ):
                raise error_at(op, f"its types must be those of {op.callee}, a function of tensor ops")
        elif not isinstance(op, SwOp | FusionOp):
            with _blaming(op):
                _check_attribute_names(op.attributes, ())
                for constant in op.results:
                    check_type(constant.type)
                    if isinstance(constant.type, MemRefType):
                        raise ShapewiseError("a constant must be a tensor or a scalar")
                    constant_array(constant)
