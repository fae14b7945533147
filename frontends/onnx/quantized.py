"""ONNX's ways of storing quantized values, and packing them as the weights that `sw.qmatmul` takes."""

from typing import Any, NamedTuple

import numpy as np

import shapewise as sw
from shapewise.dialects.elements import I4, I8, U4, U8, Array, Element
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.panels import ceil_div
from shapewise.graph import Tensor
from shapewise.graph.products import qmatmul
from shapewise.onnx.graph import OnnxNode, checked_axes

_WEIGHT_ELEMENTS = {"int8": I8, "uint8": U8, "int4": I4, "uint4": U4, "int2": I4, "uint2": U4}
_ALLOWS_INT8 = 4
"""MatMulNBits's `accuracy_level` from which activations may be quantized."""


class ProductWeights(NamedTuple):
    packed: sw.PackedWeights
    activations: str = "float"

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return qmatmul(x, self.packed, bias, activations=self.activations)


class Quantized(NamedTuple):
    """Arrays or tensors. The factors serve all the values, each place along an axis, or blocks along it."""

    values: Any
    scales: Any
    zero_points: Any = None
    axis: int = 1
    block: int = 0

    @classmethod
    def of(cls, node: OnnxNode, values: Any, scales: Any, zero_points: Any = None) -> "Quantized":
        get = node.attributes.get
        return cls(values, scales, zero_points, get("axis", 1), get("block_size", 0))

    def spread(self, factors: Any) -> Any:
        """Its scales or its zero points, ready to broadcast."""
        if all(size == 1 for size in factors.shape):
            return factors.reshape(())
        shape, block = self.values.shape, self.block
        (axis,) = checked_axes([self.axis], len(shape))
        wanted = [*shape[:axis], ceil_div(shape[axis], block), *shape[axis + 1 :]] if block else [shape[axis]]
        if list(factors.shape) != wanted:
            raise ShapewiseError(
                f"its factors have shape {list(factors.shape)}, but the input needs {wanted}"
            )
        if block:
            return np.repeat(factors, min(block, shape[axis]), axis)[tuple(map(slice, shape))]
        return factors.reshape(wanted + [1] * (len(shape) - axis - 1))

    def packed(self, transposed: bool = False, activations: str = "float") -> ProductWeights | None:
        """As weights `[K, N]`, or `[N, K]` if transposed. None if they are no matrix of small integers."""
        values, element = self.values, _WEIGHT_ELEMENTS.get(self.values.dtype.name)
        if values.ndim != 2 or element is None or not values.size:
            return None
        zero_points = np.zeros((), values.dtype) if self.zero_points is None else self.zero_points
        if zero_points.dtype != values.dtype:
            raise ShapewiseError(f"the zero points hold {zero_points.dtype}, but the weights {values.dtype}")
        parts = [
            np.broadcast_to(x, values.shape) for x in (values, *map(self.spread, (self.scales, zero_points)))
        ]
        values, scales, zero_points = parts if transposed else [part.T for part in parts]
        group = None
        if scales.strides[1] or zero_points.strides[1]:
            # Factors that change along K, other than in blocks along K, need groups of one.
            group = max(1, self.block) if self.axis % 2 == transposed else 1
        factors = (x[:, :: group or values.shape[1]] for x in (scales, zero_points))
        return ProductWeights(_pack(element, group, values, *factors), activations)


def _pack(
    element: Element, group: int | None, values: Array, scales: Array, zeros: Array
) -> sw.PackedWeights:
    values, zeros = (x.astype(element.dtype, copy=False) for x in (values, zeros))
    zero_points = zeros if zeros.any() else None
    return sw.pack_weights(
        values, scales.astype(np.float32), zero_points, bits=element.bits, group_size=group
    )


def read_nbits(
    node: OnnxNode, codes: Any, scales: Any, zero_points: Any = None, order: Any = None
) -> ProductWeights:
    """The weights of a MatMulNBits node, from its inputs B, scales, zero_points and g_idx."""
    options: dict[str, Any] = {"bits": 4, **node.attributes}
    for name in ("N", "K", "block_size", "bits"):
        if not isinstance(options.get(name), int) or options[name] < 1:
            raise ShapewiseError(f"the attribute {name} must be a positive integer")
    columns, depth, block, bits = (options[name] for name in ("N", "K", "block_size", "bits"))
    if not all(map(node.input, range(3))) or len(node.outputs) != 1:
        raise ShapewiseError("it needs the inputs A, B and scales, and one output")
    if bits not in (2, 4, 8):
        raise ShapewiseError(f"bits must be 2, 4 or 8, not {bits}")
    if options.get("weight_prepacked"):
        raise ShapewiseError("weights that are prepacked for a GPU are not supported")
    if order is not None and not np.array_equal(order, np.arange(order.size) // block):
        raise ShapewiseError("a g_idx that reorders the groups is not supported")

    groups = ceil_div(depth, block)
    values = _unpack("B", codes, bits, columns, groups * block)[:, :depth]
    if zero_points is None:
        zero_points = np.full((columns, groups), 2 ** (bits - 1))
    elif zero_points.dtype == np.uint8:
        zero_points = _unpack("zero_points", zero_points, bits, columns, groups)
    else:
        zero_points = _rows("zero_points", zero_points, columns, groups).astype(np.float32)
        if not np.isin(zero_points, np.arange(2**bits)).all():
            raise ShapewiseError(f"zero points must be whole numbers in 0..{2**bits - 1}")
    packed = _pack(
        U8 if bits == 8 else U4, block, values, _rows("scales", scales, columns, groups), zero_points
    )
    return ProductWeights(packed, "int8" if options.get("accuracy_level") == _ALLOWS_INT8 else "float")


def _rows(name: str, array: Array, rows: int, width: int) -> Array:
    if array.size != rows * width:
        raise ShapewiseError(
            f"{name} has {array.size} elements, but N, K and block_size call for {rows * width}"
        )
    return array.reshape(rows, width)


def _unpack(name: str, packed: Array, bits: int, rows: int, count: int) -> Array:
    """`count` values from each row of bytes, lowest bits first."""
    if packed.dtype != np.uint8:
        raise ShapewiseError(f"{name} must hold uint8, not {packed.dtype}")
    packed = _rows(name, packed, rows, ceil_div(count * bits, 8))
    values = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return values.reshape(rows, -1)[:, :count]
