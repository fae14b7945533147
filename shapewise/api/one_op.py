"""The one-op programs behind the Python functions: their IR, built once for each signature."""

from collections.abc import Mapping
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import MemRefType, ModuleOp, TensorType
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Region, SSAValue

from shapewise.api.packing import PackedWeights
from shapewise.dialects.attention import CachedAttentionOp
from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import BF16, F8, I32, I64, INDEX, Array, element_for, element_of
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp, QMatmulOp
from shapewise.dialects.signature import NAME, annotate_argument
from shapewise.dialects.sizes import UNKNOWN, Sizes, ir_shape, shape_of
from shapewise.execution.dispatch import Dispatcher
from shapewise.execution.variants import Variants

_MAX_PROGRAMS = 256
_INDICES = ("kv_lengths", "beams", "group_ids", "row_counts")
_WANTED = {
    "scale": "a number",
    "softcap": "a number",
    "window": "(left, right), with -1 for an open side",
    "causal": '"upper_left", "lower_right" or None',
    "activations": '"float" or "int8"',
}


class Signature(NamedTuple):
    kind: type[SwOp]
    types: tuple[tuple[str, Attribute], ...]
    attributes: tuple[tuple[str, Any], ...]


def _static_axes(kind: type[SwOp], name: str, arrays: Mapping[str, Array]) -> list[int]:
    """The sizes to compile in: what a model fixes, and a one that broadcasts or means decoding."""
    shape = arrays[name].shape
    ones, last = [axis for axis, size in enumerate(shape) if size == 1], len(shape) - 1
    match name:
        case "q" | "k" | "v":
            is_decoding = 2 in ones and (name == "q" or kind is CachedAttentionOp)
            return [1, 2, 3] if is_decoding else [1, 3]
        case "keys" | "values":
            return [2, 3]
        case "mask":
            return [axis for axis in ones if axis != last]
        case "a":
            return [last] if arrays["b"].ndim <= 2 else ones
        case "b":
            return [0, 1] if len(shape) <= 2 else ones
        case "bias" if len(shape) == 1:
            return [0]
        case "x" | "row_scales":
            return [last]
    return []


def _type_for(kind: type[SwOp], name: str, arrays: Mapping[str, Array]) -> Attribute:
    array = arrays[name]
    if name == "offset":
        return INDEX.type
    element = (I32 if array.dtype == I32.dtype else I64) if name in _INDICES else element_for(array, name)
    static = _static_axes(kind, name, arrays)
    shape = ir_shape(tuple(size if axis in static else UNKNOWN for axis, size in enumerate(array.shape)))
    return (MemRefType if name in ("keys", "values") else TensorType)(element.type, shape)


def _is_side(side: Any) -> bool:
    return isinstance(side, Integral) and abs(int(side)) < 2**63


def _attribute(name: str, value: Any) -> Any:
    match name:
        case "scale" | "softcap" if isinstance(value, Real) and not isinstance(value, bool):
            # An int too large for a float is refused, like infinity, by the verifier.
            return np.inf if isinstance(value, int) and abs(value) >= 2**1023 else float(value)
        case "window" if isinstance(value, tuple) and all(map(_is_side, value)):
            return tuple(map(int, value))
        case "causal" | "activations" if isinstance(value, str):
            return value
    raise ShapewiseError(f"{name} must be {_WANTED[name]}, not {value!r}")


def dispatcher_for(
    kind: type[SwOp], arrays: Mapping[str, Array], options: Mapping[str, Any], packed: PackedWeights | None
) -> Dispatcher:
    """Its arguments are the arrays, and then those of the packed weights."""
    types = {name: _type_for(kind, name, arrays) for name in arrays}
    attributes = {
        name: _attribute(name, value)
        for name, value in options.items()
        if value is not None and not (name == "causal" and value is False)
    }
    if packed:
        rank, function = (3, "grouped_matmul") if kind is GroupedMatmulOp else (2, "qmatmul")
        if len(packed.shape) != rank:
            raise ShapewiseError(f"{function} takes packed weights of rank {rank}, not {list(packed.shape)}")
        types |= {operand.name: operand.type for operand in packed._operands}
        attributes |= dict(packed._options)
        if kind is GroupedMatmulOp and not types.keys() & {"scales", "row_scales"}:
            attributes.pop("block_shape", None)
    return _compiled(Signature(kind, tuple(types.items()), tuple(attributes.items())))


@lru_cache(_MAX_PROGRAMS)
def _compiled(signature: Signature) -> Dispatcher:
    names, types = zip(*signature.types)
    block = Block(arg_types=types)
    kind, attributes = signature.kind, dict(signature.attributes)
    operands: dict[str, SSAValue] = dict(zip(names, block.args))
    if kind is QMatmulOp and element_of(operands["w"]).is_float:
        if attributes.get("activations", "float") != "float":
            raise ShapewiseError('float weights take only activations="float"')
        kind, attributes = MatmulOp, {"transpose_b": True}
        operands["a"], operands["b"] = operands.pop("x"), operands.pop("w")
    op = _make_op(kind, operands, attributes)
    block.add_ops([op, ReturnOp(op.output)])
    function = FuncOp("main", (block.arg_types, op.result_types), Region(block))
    for index, name in enumerate(names):
        annotate_argument(function, index, NAME, name)
    op.verify_()
    return Dispatcher(Variants(ModuleOp([function]), "native", "host"), None, None, {})


def _make_op(kind: type[SwOp], operands: Mapping[str, SSAValue], attributes: Mapping[str, Any]) -> SwOp:
    """The op is built twice, since its own rule gives its result's shape."""
    clauses = {name: value for name, value in operands.items() if name in kind.clauses()}
    required = [operands[n] for n, _ in kind.get_irdl_definition().operands if n in operands.keys() - clauses]
    element = BF16 if element_of(required[0]) is F8 else element_of(required[0])
    draft = kind.make(TensorType(element.type, []), *required, **clauses, **attributes)
    try:
        draft.check_operands()
        shapes = {name: shape_of(value.type) for name, value in draft.named_operands.items()}
        shape = draft.infer_shape(Sizes(), shapes)
    except ShapewiseError as error:
        raise draft.failure(error.message) from None
    draft.erase()
    return kind.make(TensorType(element.type, ir_shape(shape)), *required, **clauses, **attributes)
