"""Weights that are packed once, for `qmatmul` and `grouped_matmul`."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
from xdsl.dialects.builtin import TensorType

from shapewise.dialects.elements import (
    ELEMENTS,
    F8,
    F16,
    F32,
    FLOATS,
    I8,
    QUANTIZED,
    U4,
    U8,
    Array,
    Element,
    element_for,
)
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.panels import Panels, PanelsAttr, ceil_div, weight_panels
from shapewise.dialects.signature import Argument
from shapewise.graph import products
from shapewise.graph.tensor import graph_of
from shapewise.lowering.formats.pack import GROUP
from shapewise.lowering.formats.registry import BLOCK_FORMATS, PAIRED_MXFP4, block_format
from shapewise.machine.memory import aligned_bytes, require_memory
from shapewise.machine.target import find_target
from shapewise.runtime.arguments import NIBBLES, PanelArray, admit, as_array, conform
from shapewise.runtime.calls.loading import quantized, repacked

_CODES = {"int8": I8, "int4": U4}
"""For each value of `quantize`."""


class PackedOperand(NamedTuple):
    name: str
    element: str
    shape: tuple[int, ...]
    """As the op sees it, not as it is stored."""
    layout: Panels

    @property
    @lru_cache(1024)  # noqa: B019 (layers repeat, and xDSL is slow to make a type)
    def type(self) -> TensorType:
        return TensorType(ELEMENTS[self.element].type, self.shape, PanelsAttr.of(self.layout))

    def pack(self, array: Array) -> Array:
        argument = Argument("values" if self.name == "w" else self.name, self.type)
        return conform(argument, admit(argument, array))


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """What `pack_weights` returns. It owns its memory, never changes, and serves any number of rows."""

    shape: tuple[int, ...]
    _arrays: tuple[Array, ...] = field(repr=False)
    _operands: tuple[PackedOperand, ...] = field(repr=False)
    _options: tuple[tuple[str, Any], ...] = field(repr=False)
    _signature: str = field(repr=False)
    """The two above as a string, which keeps its hash."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    __iter__ = None

    def __getitem__(self, ids: Any) -> Any:
        """The rows at traced ids, as f32."""
        if not graph_of(ids):
            raise ShapewiseError(
                "packed weights are indexed only inside sw.jit, by one traced array of row ids"
            )
        return products.rows(self, ids)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickled arrays lie anywhere, and a panel that straddles cache lines is slow to read."""
        vars(self).update(state, _arrays=tuple(map(_realigned, state["_arrays"])))


def _realigned(array: Array) -> Array:
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy.view(PanelArray)


def _positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) < 2**63:
        raise ShapewiseError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def _weight_element(values: Array, bits: int) -> Element:
    if values.ndim not in (2, 3):
        raise ShapewiseError(f"argument 'values' must be [N, K] or [G, N, K], not {list(values.shape)}")
    if not isinstance(bits, Integral) or bits not in (4, 8):
        raise ShapewiseError(f"bits must be 4 or 8, not {bits!r}")
    element = NIBBLES.get(values.dtype.name) or element_for(values, "values")
    if not element.is_float and element not in QUANTIZED:
        raise ShapewiseError(
            f"argument 'values' has dtype {values.dtype}, but integer weights are int8 or uint8"
        )
    if bits == 4 and not element.is_float:
        element = ELEMENTS["i4" if element.kind == "signed" else "ui4"]
    return element


def _check_applicable(element: Element, rank: int, **given: Any) -> None:
    applicable = {"scales", "block_shape" if rank == 3 else "group_size"}
    if element in QUANTIZED:
        applicable.add("zero_points")
    elif rank == 2 and element is not F8:
        applicable.clear()
    for name, value in given.items():
        if value is not None and name not in applicable:
            raise ShapewiseError(f"{name} does not apply to {element} weights of rank {rank}")
    if rank == 3 and given["scales"] is not None and given["block_shape"] is None:
        raise ShapewiseError("the scales of [G, N, K] weights need a block_shape")
    if rank == 3 and given["zero_points"] is not None and given["scales"] is None:
        raise ShapewiseError("the zero_points of [G, N, K] weights need scales")


def _options(group_size: Any, block_shape: Any) -> dict[str, Any]:
    """The attributes that the op needs to read these weights."""
    if block_shape is None:
        return {} if group_size is None else {"group_size": _positive("group_size", group_size)}
    sizes = block_shape.tolist() if isinstance(block_shape, np.ndarray) else block_shape
    if not isinstance(sizes, tuple | list) or len(sizes) != 2:
        raise ShapewiseError(f"block_shape must be (bn, bk), not {block_shape!r}")
    return {"block_shape": tuple(_positive("block_shape", size) for size in sizes)}


def _scale_element(scales: Array) -> Element:
    if (element := element_for(scales, "scales")) not in FLOATS:
        raise ShapewiseError(f"argument 'scales' has dtype {scales.dtype}, but must hold floats")
    return element


def pack_weights(
    values: Array,
    scales: Array | None = None,
    zero_points: Array | None = None,
    *,
    bits: int = 8,
    group_size: int | None = None,
    block_shape: tuple[int, int] | None = None,
    format: str | None = None,
    quantize: str | None = None,
) -> PackedWeights:
    """Pack weights [N, K] for `qmatmul`, or [G, N, K] for `grouped_matmul`.

    With `format`, `values` holds the bytes of blocks; MXFP4 may have its `scales` apart.
    With `quantize`, it holds floats to be rounded.
    """
    values = as_array(values, "values")
    if format is not None or quantize is not None:
        apart = scales if isinstance(format, str) and format == "MXFP4" else None
        others = (format, quantize, scales, zero_points, group_size, block_shape, None if bits == 8 else bits)
        if sum(other is not None for other in others) > 1 + (apart is not None):
            raise ShapewiseError(
                f"{'format' if format is not None else 'quantize'} takes no other argument beside values"
            )
        return _from_blocks(values, format, apart) if format is not None else _from_floats(values, quantize)
    element = _weight_element(values, bits)
    _check_applicable(
        element,
        values.ndim,
        scales=scales,
        zero_points=zero_points,
        group_size=group_size,
        block_shape=block_shape,
    )
    *experts, columns, depth = values.shape
    options = _options(group_size, block_shape)
    shared_columns, group = options.get("block_shape") or (1, options.get("group_size", max(1, depth)))
    factor_shape = (*experts, ceil_div(columns, shared_columns), ceil_div(depth, group))
    if scales is None and element not in FLOATS and not experts:
        scales = np.ones(factor_shape, F32.dtype)

    scaling = (None, 1) if scales is None else (group, shared_columns)
    layout = weight_panels(find_target().panel_width, element, columns, depth, *scaling)
    arrays = {PackedOperand("w", element.name, values.shape, layout): values}
    for name, factors in (("scales", scales), ("zero_points", zero_points)):
        if factors is not None:
            array = as_array(factors, name)
            holds = _scale_element(array) if name == "scales" else element
            # With K = 0 the one default group may be given or left out.
            shape = array.shape if not (depth or options) and array.shape == (columns, 1) else factor_shape
            arrays[PackedOperand(name, holds.name, shape, layout.for_factors(holds))] = array

    return _held(values.shape, {operand: operand.pack(array) for operand, array in arrays.items()}, options)


def _held(
    shape: tuple[int, ...], arrays: dict[PackedOperand, Array], options: dict[str, Any]
) -> PackedWeights:
    operands, packed = tuple(arrays), tuple(array.view(PanelArray) for array in arrays.values())
    signature = repr((operands, options, BLOCK_FORMATS.get(operands[0].layout.format)))
    return PackedWeights(shape, packed, operands, tuple(options.items()), signature)


def _joined(codes: Array, exponents: Array) -> Array:
    """The records of MXFP4 weights whose scales are stored apart."""
    if (
        {codes.dtype, exponents.dtype} != {U8.dtype}
        or codes.shape != (*exponents.shape, 16)
        or codes.ndim < 3
    ):
        raise ShapewiseError(
            f"MXFP4 takes uint8 values [..., N, K / 32, 16] with uint8 scales [..., N, K / 32], not "
            f"{codes.dtype} {list(codes.shape)} with {exponents.dtype} {list(exponents.shape)}"
        )
    require_memory(codes.nbytes + exponents.nbytes, "copying argument 'values'")
    records = np.concatenate([exponents[..., None], codes], -1)
    return records.reshape(*codes.shape[:-2], math.prod(records.shape[-2:]))


def _from_blocks(data: Array, name: str, scales: Array | None) -> PackedWeights:
    blocks = block_format(name)
    if scales is not None:
        data, blocks = _joined(data, as_array(scales, "scales")), PAIRED_MXFP4
    if data.dtype != U8.dtype or data.ndim not in (2, 3) or data.shape[-1] % blocks.file_bytes:
        raise ShapewiseError(
            f"argument 'values' is {data.dtype} {list(data.shape)}, but {name} weights are uint8 "
            f"[N, bytes] or [G, N, bytes], in blocks of {blocks.file_bytes} bytes"
        )
    *experts, columns, size = data.shape
    depth = size // blocks.file_bytes * blocks.inputs
    layout = block_format(name).layout(find_target().panel_width, columns, depth)
    operand = PackedOperand("w", U8.name, data.shape, layout)
    return _held((*experts, columns, depth), {operand: repacked(layout, data, blocks)}, {})


def _from_floats(values: Array, name: Any) -> PackedWeights:
    if not isinstance(name, str) or name not in _CODES:
        raise ShapewiseError(unknown_name("quantize", str(name), _CODES))
    if values.ndim not in (2, 3) or element_for(values, "values") not in FLOATS:
        given = f"{values.dtype} {list(values.shape)}"
        raise ShapewiseError(f"quantize takes floats [N, K] or [G, N, K], but argument 'values' is {given}")
    codes, (*experts, columns, depth) = _CODES[name], values.shape
    layout = weight_panels(find_target().panel_width, codes, columns, depth, GROUP)
    factor_shape = (*experts, columns, ceil_div(depth, GROUP))
    operands = [
        PackedOperand("w", codes.name, values.shape, layout),
        PackedOperand("scales", F16.name, factor_shape, layout.for_factors(F16)),
    ]
    if codes.kind == "unsigned":
        operands.append(PackedOperand("zero_points", codes.name, factor_shape, layout.for_factors(codes)))
    arrays = quantized(values, [(operand.layout, ELEMENTS[operand.element]) for operand in operands])
    options = {"block_shape": (1, GROUP)} if experts else {"group_size": GROUP}
    return _held(values.shape, dict(zip(operands, arrays)), options)
