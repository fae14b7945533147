"""The one-op programs behind the Python functions: their IR, built once for each signature."""

from collections.abc import Mapping
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import MemRefType, ModuleOp, TensorType
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Region

from shapewise.dialects.attention import CachedAttentionOp
from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import BF16, F8, I32, I64, INDEX, Array, element_for, element_of
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp, QMatmulOp
from shapewise.dialects.signature import NAME, annotate_argument
from shapewise.dialects.sizes import UNKNOWN, Sizes, ir_shape, shape_of
from shapewise.packing import PackedWeights, packed_type
from shapewise.program import Program

_MAX_PROGRAMS = 256
_INDICES = ("kv_lengths", "beams", "group_ids", "row_counts")


class Signature(NamedTuple):
    kind: type[SwOp]
    types: tuple[tuple[str, Attribute], ...]
    attributes: tuple[tuple[str, Any], ...]


def _static_axes(kind: type[SwOp], name: str, arrays: Mapping[str, Array]) -> list[int]:
    """The sizes to compile in: what a model fixes, and a one that broadcasts or means decoding."""
    shape = arrays[name].shape
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    if name in ("q", "k", "v"):
        return [1, 3, *([2] if 2 in ones and (name == "q" or kind is CachedAttentionOp) else [])]
    if name in ("keys", "values"):
        return [2, 3]
    if name == "mask":
        return ones if len(shape) - 1 not in ones else ones[:-1]
    if name == "b":
        return [0, 1] if len(shape) <= 2 else ones
    if name == "a":
        return [len(shape) - 1] if arrays["b"].ndim <= 2 else ones
    return (
        list(range(len(shape)))
        if name == "bias" and len(shape) == 1
        else [len(shape) - 1]
        if name in ("x", "row_scales")
        else []
    )


def _type_for(kind: type[SwOp], name: str, arrays: Mapping[str, Array]) -> Attribute:
    array = arrays[name]
    if name == "offset":
        return INDEX.type
    element = (I32 if array.dtype == I32.dtype else I64) if name in _INDICES else element_for(array, name)
    static = _static_axes(kind, name, arrays)
    shape = ir_shape(tuple(size if axis in static else UNKNOWN for axis, size in enumerate(array.shape)))
    return (MemRefType if name in ("keys", "values") else TensorType)(element.type, shape)


def _attribute(name: str, value: Any) -> Any:
    if name in ("scale", "softcap") and isinstance(value, Real | np.floating) and not isinstance(value, bool):
        return float(value)
    if (
        name == "window"
        and isinstance(value, tuple)
        and all(isinstance(side, Integral) and abs(int(side)) < 2**63 for side in value)
    ):
        return tuple(map(int, value))
    if name in ("causal", "activations") and isinstance(value, str):
        return value
    wanted = {
        "window": "(left, right), with -1 for an open side",
        "causal": '"upper_left", "lower_right" or None',
    }
    wanted["activations"] = '"float" or "int8"'
    raise ShapewiseError(f"{name} must be {wanted.get(name, 'a number')}, not {value!r}")


def program_for(
    kind: type[SwOp], arrays: Mapping[str, Array], options: Mapping[str, Any], packed: PackedWeights | None
) -> Program:
    """Its arguments are the arrays, and then those of the packed weights."""
    types = {name: _type_for(kind, name, arrays) for name in arrays}
    attributes = {
        name: _attribute(name, value)
        for name, value in options.items()
        if value is not None and value is not False
    }
    if packed:
        rank, function = (3, "grouped_matmul") if kind is GroupedMatmulOp else (2, "qmatmul")
        if len(packed.shape) != rank:
            raise ShapewiseError(f"{function} takes packed weights of rank {rank}, not {list(packed.shape)}")
        types |= {name: packed_type(*description) for name, *description in packed._operands}  # type: ignore[arg-type]
        attributes |= dict(packed._options)
        if kind is GroupedMatmulOp and not types.keys() & {"scales", "row_scales"}:
            attributes.pop("block_shape", None)
    return _compiled(Signature(kind, tuple(types.items()), tuple(attributes.items())))


@lru_cache(_MAX_PROGRAMS)
def _compiled(signature: Signature) -> Program:
    block = Block(arg_types=[ir_type for _, ir_type in signature.types])
    values = {name: value for (name, _), value in zip(signature.types, block.args)}
    kind, attributes, named = signature.kind, dict(signature.attributes), dict(values)
    if kind is QMatmulOp and "scales" not in values:
        if attributes.get("activations", "float") != "float":
            raise ShapewiseError('float weights take only activations="float"')
        kind, attributes = MatmulOp, {"transpose_b": True}
        named["a"], named["b"] = named.pop("x"), named.pop("w")
    required = [
        named.pop(name) for name, _ in kind.get_irdl_definition().operands if name not in kind.clauses()
    ]
    element = BF16 if element_of(required[0]) is F8 else element_of(required[0])

    # The op is built twice, since its own rule gives its result's shape.
    draft = kind.make(TensorType(element.type, []), *required, **named, **attributes)
    try:
        draft.check_operands()
        shape = draft.infer_shape(
            Sizes(), {name: shape_of(v.type) for name, v in draft.named_operands.items()}
        )
    except ShapewiseError as error:
        raise draft.failure(error.message) from None
    draft.erase()
    op = kind.make(TensorType(element.type, ir_shape(shape)), *required, **named, **attributes)
    block.add_ops([op, ReturnOp(op.output)])
    function = FuncOp("main", (block.arg_types, op.result_types), Region(block))
    for index, name in enumerate(values):
        annotate_argument(function, index, NAME, name)
    op.verify_()
    return Program(ModuleOp([function]))
