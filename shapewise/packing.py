"""Weights that are packed once, for `qmatmul` and `grouped_matmul`."""

from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
from xdsl.dialects.builtin import TensorType

from shapewise.dialects.elements import ELEMENTS, F8, F32, FLOATS, I8, QUANTIZED, Array, Element, element_for
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.panels import Panels, PanelsAttr, ceil_div, weight_panels
from shapewise.dialects.signature import Argument
from shapewise.dialects.target import find_target
from shapewise.runtime.arguments import admit, as_array, conform


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """What `pack_weights` returns. It owns its memory, and serves any number of rows."""

    shape: tuple[int, ...]
    _arrays: tuple[Array, ...] = field(repr=False)
    _operands: tuple[tuple[str, str, tuple[int, ...], Panels], ...] = field(repr=False)
    """The name, element, logical shape and layout of each array."""
    _options: tuple[tuple[str, Any], ...] = field(repr=False)
    _signature: str = field(repr=False)
    """The two above as a string, which keeps its hash."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)


def packed_type(element: str, shape: tuple[int, ...], layout: Panels) -> TensorType:
    return TensorType(ELEMENTS[element].type, shape, PanelsAttr.of(layout))


def _positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) < 2**63:
        raise ShapewiseError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def _weight_element(values: Array, bits: int) -> Element:
    if values.dtype.name in ("int4", "uint4"):
        return ELEMENTS[values.dtype.name.replace("nt", "")]
    element = element_for(values, "values")
    if element.is_float:
        return element
    if element not in QUANTIZED:
        raise ShapewiseError(
            f"argument 'values' has dtype {values.dtype}, but integer weights are int8 or uint8"
        )
    if bits not in (4, 8):
        raise ShapewiseError(f"bits must be 4 or 8, not {bits!r}")
    return ELEMENTS[element.name.replace("8", str(int(bits)))]


def pack_weights(
    values: Array,
    scales: Array | None = None,
    zero_points: Array | None = None,
    *,
    bits: int = 8,
    group_size: int | None = None,
    block_shape: tuple[int, int] | None = None,
) -> PackedWeights:
    """Pack weights [N, K] for `qmatmul`, or [G, N, K] for `grouped_matmul`."""
    values = as_array(values, "values")
    element = _weight_element(values, bits)
    if values.ndim not in (2, 3):
        raise ShapewiseError(f"argument 'values' must be [N, K] or [G, N, K], not {list(values.shape)}")
    *experts, columns, depth = values.shape
    given = {
        "scales": scales,
        "zero_points": zero_points,
        "group_size": group_size,
        "block_shape": block_shape,
    }
    takes = (
        ("scales", "block_shape")
        if experts
        else ("scales", "zero_points", "group_size")
        if element in QUANTIZED
        else ()
    )
    for name in (name for name, value in given.items() if value is not None and name not in takes):
        raise ShapewiseError(f"{name} does not apply to {element} weights of rank {values.ndim}")
    if element not in ((*FLOATS, F8, I8) if experts else (*FLOATS, *QUANTIZED)):
        raise ShapewiseError(f"argument 'values' cannot hold {element} at rank {values.ndim}")

    options: dict[str, Any] = {}
    shared_columns, group = 1, max(1, depth)
    if block_shape is not None:
        if np.shape(block_shape) != (2,):
            raise ShapewiseError(f"block_shape must be (bn, bk), not {block_shape!r}")
        options["block_shape"] = shared_columns, group = tuple(
            _positive("block_shape", size) for size in block_shape
        )
    elif experts and scales is not None:
        raise ShapewiseError("the scales of [G, N, K] weights need a block_shape")
    elif group_size is not None:
        options["group_size"] = group = _positive("group_size", group_size)
    factor_shape = (*experts, ceil_div(columns, shared_columns), ceil_div(depth, group))
    if scales is None and element in QUANTIZED and not experts:
        scales = np.ones(factor_shape, F32.dtype)

    scaling = (group, shared_columns) if scales is not None else (None, 1)
    layout = weight_panels(find_target().panel_width, element, columns, depth, *scaling)
    operands = {"w": ("values", values, element, values.shape, layout)}
    for name, factors in (("scales", scales), ("zero_points", zero_points)):
        if factors is not None:
            array = as_array(factors, name)
            holds = element if name == "zero_points" else element_for(array, name)
            if name == "scales" and holds not in FLOATS:
                raise ShapewiseError(f"argument 'scales' has dtype {array.dtype}, but must hold floats")
            shape = (
                (columns, 1) if array.shape == (columns, 1) and not depth and not options else factor_shape
            )
            operands[name] = (name, array, holds, shape, replace(layout, holds="factors"))

    arrays, described = [], []
    for operand, (name, array, holds, shape, panels) in operands.items():
        argument = Argument(name, packed_type(holds.name, shape, panels))
        arrays.append(conform(argument, admit(argument, array)))
        described.append((operand, holds.name, shape, panels))
    return PackedWeights(
        values.shape, tuple(arrays), tuple(described), tuple(options.items()), repr((described, options))
    )
