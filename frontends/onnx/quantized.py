"""ONNX's ways of storing quantized weights, each read into the form that `sw.qmatmul` takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import shapewise as sw
from onnx import helper
from shapewise import graph as building
from shapewise.dialects.elements import F32, I4, I8, U4, U8, Array, Element, element_for
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.products import QMatmulOp
from shapewise.graph import Tensor
from shapewise.graph.products import qmatmul
from shapewise.onnx.graph import Graph, Node

Known = Callable[[str], Array]
"""Gives the contents of a value that must be known before the model runs."""

WEIGHT_ELEMENTS = {"int8": I8, "uint8": U8, "int4": I4, "uint4": U4, "int2": I4, "uint2": U4}
_ALLOWS_INT8 = 4
"""MatMulNBits's `accuracy_level` from which activations may be quantized."""


@dataclass(frozen=True)
class Packed:
    weights: sw.PackedWeights
    activations: str = "float"

    def multiply(self, x: Any, bias: Any = None) -> Any:
        return qmatmul(x, self.weights, bias, activations=self.activations)


@dataclass(frozen=True)
class QuantizedWeights:
    element: Element
    values: Array
    """`[N, K]`, one to a byte."""
    scales: Array
    zero_points: Array
    group_size: int | None = None
    activations: str | None = None

    def packed(self) -> Packed:
        values, zero_points = (
            x.astype(self.element.dtype, copy=False) for x in (self.values, self.zero_points)
        )
        weights = sw.pack_weights(
            values,
            self.scales.astype(np.float32),
            zero_points if zero_points.any() else None,
            bits=self.element.bits,
            group_size=self.group_size,
        )
        return Packed(weights, self.activations or "float")

    def multiply(self, builder: building.Graph, x: Tensor, bias: Array | None) -> Tensor:
        """With the weights as plain arguments, which a file can hold."""
        element = self.element
        w, scales = bound(builder, "w", self.values, element), bound(builder, "scales", self.scales, F32)
        named: dict[str, Any] = {
            "zero_points": bound(builder, "zero_points", self.zero_points, element)
            if self.zero_points.any()
            else None,
            "bias": None if bias is None else bound(builder, "bias", bias),
        }
        return builder.add(
            QMatmulOp, x, w, scales, **named, group_size=self.group_size, activations=self.activations
        )


def bound(builder: building.Graph, name: str, array: Array, element: Element | None = None) -> Tensor:
    """An argument whose contents the model fixes."""
    element = element or element_for(array, name)
    builder.captures.arrays[name] = array.astype(element.dtype, copy=False)
    return builder.argument(name, array.shape, element)


def dequantize(node: Node, x: Any, scale: Any, zero_point: Any = None) -> Any:
    """DequantizeLinear itself, of arrays or of traced tensors."""
    values = x.astype(np.float32)
    if zero_point is not None:
        values = values - spread_factors(node, zero_point.astype(np.float32), x.shape)
    wanted = node.attributes.get("output_dtype")
    dtype = helper.tensor_dtype_to_np_dtype(wanted) if wanted else scale.dtype
    return (values * spread_factors(node, scale.astype(np.float32), x.shape)).astype(dtype)


def spread_factors(node: Node, factors: Any, shape: tuple[Any, ...]) -> Any:
    """Scales or zero points for a whole tensor, along an axis or in blocks, ready to broadcast."""
    if all(size == 1 for size in factors.shape):
        return factors.reshape(())
    axis, block = node.axis(len(shape), 1), node.attributes.get("block_size", 0)
    wanted = (
        (*shape[:axis], ceil_div(shape[axis], block), *shape[axis + 1 :]) if block > 0 else (shape[axis],)
    )
    if tuple(factors.shape) != wanted:
        raise ShapewiseError(
            f"its factors have shape {list(factors.shape)}, but the input needs {list(wanted)}"
        )
    if block > 0:
        return np.take(factors, np.arange(shape[axis]) // block, axis)
    return factors.reshape(wanted + (1,) * (len(shape) - axis - 1))


def dequantizing_nodes(graph: Graph, name: str) -> list[Node]:
    """The DequantizeLinear that makes a value, and then the Transpose between them if there is one."""
    transpose = graph.producer(name, "Transpose")
    if transpose and transpose.attributes.get("perm", [1, 0]) != [1, 0]:
        return []
    source = graph.producer(transpose.inputs[0] if transpose else name, "DequantizeLinear")
    return [node for node in (source, transpose) if node] if source else []


def read_dequantize(nodes: list[Node], known: Known, transposed: bool = False) -> QuantizedWeights:
    """The right operand of a product, which may transpose it, given its `dequantizing_nodes`."""
    node, transposed = nodes[0], transposed != (len(nodes) > 1)
    zero_points = known(node.input(2)) if node.input(2) else None
    axis, block = node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
    return read_linear(known(node.inputs[0]), known(node.inputs[1]), zero_points, axis, block, transposed)


def read_linear(
    values: Array,
    scales: Array,
    zero_points: Array | None,
    axis: int = 1,
    block: int = 0,
    transposed: bool = False,
) -> QuantizedWeights:
    """Weights `[K, N]` (`[N, K]` if transposed), scaled as a whole, along an axis, or in blocks along it."""
    if (element := WEIGHT_ELEMENTS.get(values.dtype.name)) is None:
        raise ShapewiseError(
            f"weights of type {values.dtype} are not supported, only integers of up to 8 bits"
        )
    if values.ndim != 2:
        raise ShapewiseError(f"quantized weights must have rank 2, not {values.ndim}")
    if zero_points is None:
        zero_points = np.zeros((), values.dtype)
    if zero_points.dtype != values.dtype:
        raise ShapewiseError(f"the zero points hold {zero_points.dtype}, but the weights hold {values.dtype}")
    if max(scales.size, zero_points.size) == 1:
        axis, block = int(not transposed), 0
    if not -2 <= axis < 2 or block < 0:
        raise ShapewiseError(f"axis {axis} with block size {block} does not fit weights of rank 2")
    axis, depth_axis = axis % 2, int(transposed)

    # A factor that changes along K, other than in blocks along K, needs groups of one.
    group_size = (block or 1) if axis == depth_axis else 1 if block else None
    values = values if transposed else values.T
    groups = ceil_div(values.shape[1], group_size) if group_size else 1

    def spread(name: str, factors: Array) -> Array:
        if factors.size == 1:
            return np.broadcast_to(factors.reshape(()), (len(values), groups))
        stored = list(values.shape if transposed else values.shape[::-1])
        stored[axis] = ceil_div(stored[axis], block or 1)
        if list(factors.shape) != (wanted := stored if block else [stored[axis]]):
            raise ShapewiseError(
                f"the {name} have shape {list(factors.shape)}, but the weights need {wanted}"
            )
        factors = factors if block else np.expand_dims(factors, 1 - axis)
        factors = factors if transposed else factors.T
        if block and axis != depth_axis:
            factors = factors[np.arange(len(values)) // block]
        return np.broadcast_to(factors, (len(values), groups))

    return QuantizedWeights(
        element, values, spread("scales", scales), spread("zero points", zero_points), group_size
    )


def read_nbits(node: Node, known: Known) -> QuantizedWeights:
    """The weights of a MatMulNBits node."""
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
    if node.input(4) and not np.array_equal(order := known(node.input(4)), np.arange(order.size) // block):
        raise ShapewiseError("a g_idx that reorders the groups is not supported")

    groups = ceil_div(depth, block)
    values = _unpack("B", known(node.inputs[1]), bits, columns, groups * block)[:, :depth]
    scales = _rows("scales", known(node.inputs[2]), columns, groups)
    if not node.input(3):
        zero_points = np.full((columns, groups), 2 ** (bits - 1))
    elif (zero_points := known(node.input(3))).dtype == np.uint8:
        zero_points = _unpack("zero_points", zero_points, bits, columns, groups)
    else:
        zero_points = _rows("zero_points", zero_points, columns, groups).astype(np.float32)
        if not np.isin(zero_points, np.arange(2**bits)).all():
            raise ShapewiseError(f"zero points must be whole numbers in 0..{2**bits - 1}")
    activations = "int8" if options.get("accuracy_level") == _ALLOWS_INT8 else None
    return QuantizedWeights(U8 if bits == 8 else U4, values, scales, zero_points, block, activations)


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
