"""ONNX nodes as `sw` ops: one function for each op, listed in `RULES`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from shapewise.dialects.elements import FLOATS, Array, element_for, element_of
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.glue import PadOp, ReshapeOp, SliceOp, TransposeOp
from shapewise.dialects.pointwise import ElementwiseOp, SoftmaxOp
from shapewise.dialects.products import MatmulOp
from shapewise.dialects.sizes import UNKNOWN, Shape, shape_of
from shapewise.onnx.builder import FunctionBuilder
from shapewise.onnx.graph import NBITS, Graph, Node
from shapewise.onnx.quantized import dequantizing_nodes, read_dequantize, read_nbits


class NeedsSizes(ShapewiseError):
    """The node cannot be written with `?` for a size."""


class Translation(FunctionBuilder):
    """A function under construction, and the ONNX value that each of its values stands for."""

    def __init__(self, graph: Graph, contents: Mapping[str, Array]) -> None:
        super().__init__()
        self.graph, self.contents = graph, contents
        self.values: dict[str, SSAValue] = {}

    def value(self, name: str) -> SSAValue:
        if name not in self.values:
            array = self.known(name)
            self.values[name] = self.weight("constant", array, element_for(array, name))
        return self.values[name]

    def known(self, name: str) -> Array:
        if name not in self.contents:
            raise ShapewiseError(
                f"{name!r} must be a constant or an input of the model, not a computed value"
            )
        return self.contents[name]

    def integers(self, node: Node, index: int, attribute: str) -> list[int] | None:
        """A list that older opsets give as an attribute, and newer ones as an input."""
        if not node.input(index):
            return node.attributes.get(attribute)
        if (array := self.known(node.input(index))).dtype.kind != "i" or array.ndim != 1:
            raise ShapewiseError(f"{attribute} must be a list of integers")
        return array.tolist()


def compiled_in(graph: Graph, node: Node) -> tuple[str, ...]:
    """The values whose contents, and not only their types, go into the node's translation."""
    if node.op == "MatMul" and (nodes := dequantizing_nodes(graph, node.inputs[1])):
        return nodes[0].inputs
    return node.inputs[1:5] if node.op in (NBITS, "Reshape", "Slice", "Pad") else ()


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapewiseError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def _static(*sizes: Any) -> Shape:
    if UNKNOWN in sizes:
        raise NeedsSizes("its sizes must be known")
    return sizes


def _matmul(t: Translation, node: Node) -> SSAValue:
    a, name = t.value(node.inputs[0]), node.inputs[1]
    if nodes := dequantizing_nodes(t.graph, name):
        return read_dequantize(nodes, t.known).multiply(t, a)
    return t.add(MatmulOp, a, t.value(name))


def _matmul_nbits(t: Translation, node: Node) -> SSAValue:
    weights = read_nbits(node, t.known)
    return weights.multiply(t, t.value(node.inputs[0]), t.value(node.input(5)) if node.input(5) else None)


def _softmax(t: Translation, node: Node) -> SSAValue:
    x = t.value(node.inputs[0])
    shape = shape_of(x.type)
    axis, last = _axis(node.attributes.get("axis", -1 if node.opset >= 13 else 1), len(shape)), len(shape) - 1
    if axis == last:
        return t.add(SoftmaxOp, x)
    if node.opset < 13:
        # Until opset 13, all the axes from `axis` on are normalised as one.
        rows = t.add(ReshapeOp, x, shape=(*shape[:axis], math.prod(_static(*shape[axis:]))))
        return t.add(ReshapeOp, t.add(SoftmaxOp, rows), shape=shape)
    swap = [{axis: last, last: axis}.get(i, i) for i in range(len(shape))]
    return t.add(TransposeOp, t.add(SoftmaxOp, t.add(TransposeOp, x, permutation=swap)), permutation=swap)


def _elementwise(t: Translation, node: Node) -> SSAValue:
    if "axis" in node.attributes:
        raise ShapewiseError("broadcasting along an axis, from before opset 7, is not supported")

    def operand(name: str) -> SSAValue:
        # A number in the IR, unlike an argument, can become the scale of a fused attention.
        if name not in t.values and (number := t.known(name)).ndim == 0:
            element = element_for(number, name)
            if element in FLOATS and np.isfinite(number):
                return t.scalar(float(number), element)
        return t.value(name)

    a, b = map(operand, node.inputs)
    if element_of(a) is not element_of(b):
        raise ShapewiseError(f"types differ: {element_of(a)} and {element_of(b)}")
    return t.add(ElementwiseOp, a, b, kind=node.op.lower())


def _reshape(t: Translation, node: Node) -> SSAValue:
    x, asked = t.value(node.inputs[0]), t.integers(node, 1, "shape") or []
    source = shape_of(x.type)
    copied = (
        [] if node.attributes.get("allowzero") else [axis for axis, size in enumerate(asked) if size == 0]
    )
    if asked.count(-1) > 1 or min(asked, default=0) < -1 or max(copied, default=-1) >= len(source):
        raise ShapewiseError(f"{asked} is no valid shape for an input of rank {len(source)}")
    # Copied axes stand on both sides, so the others must hold the same number of elements.
    have = math.prod(size for axis, size in enumerate(source) if axis not in copied)
    given = math.prod(size for axis, size in enumerate(asked) if axis not in copied and size != -1)
    if have is UNKNOWN:
        _static(*(source[axis] for axis in copied), *(() if -1 in asked and given else (have,)))
    elif (not given or have % given) if -1 in asked else have != given:
        raise ShapewiseError(f"an input of shape {list(source)} cannot take the shape {asked}")
    shape = (
        source[i] if i in copied else have // given if size == -1 else size for i, size in enumerate(asked)
    )
    return t.add(ReshapeOp, x, shape=tuple(shape))


def _transpose(t: Translation, node: Node) -> SSAValue:
    x = t.value(node.inputs[0])
    axes = list(range(len(shape_of(x.type))))
    if sorted(permutation := node.attributes.get("perm", axes[::-1])) != axes:
        raise ShapewiseError(f"perm must list each of the {len(axes)} axes once, not {permutation}")
    return t.add(TransposeOp, x, permutation=permutation)


def _slice(t: Translation, node: Node) -> SSAValue:
    x = t.value(node.inputs[0])
    starts, ends = t.integers(node, 1, "starts") or [], t.integers(node, 2, "ends") or []
    shape = list(shape_of(x.type))
    axes = [_axis(axis, len(shape)) for axis in t.integers(node, 3, "axes") or range(len(starts))]
    if not len(starts) == len(ends) == len(axes) == len(set(axes)):
        raise ShapewiseError("starts, ends and axes must have one entry for each sliced axis")
    if any(step != 1 for step in t.integers(node, 4, "steps") or ()):
        raise ShapewiseError("steps other than 1 are not supported")
    offsets = [0] * len(shape)
    for axis, start, end in zip(axes, starts, ends):
        kept = range(*_static(shape[axis]))[start:end]
        offsets[axis], shape[axis] = kept.start, len(kept)
    return t.add(SliceOp, x, shape=tuple(shape), offsets=offsets)


def _pad(t: Translation, node: Node) -> SSAValue:
    x, pads = t.value(node.inputs[0]), t.integers(node, 1, "pads") or []
    shape = list(shape_of(x.type))
    axes = [_axis(axis, len(shape)) for axis in t.integers(node, 3, "axes") or range(len(shape))]
    fill = t.known(node.input(2)).any() if node.input(2) else node.attributes.get("value")
    if node.attributes.get("mode", b"constant") != b"constant" or fill or min(pads, default=0) < 0:
        raise ShapewiseError("only padding with zeros, by amounts of 0 or more, is supported")
    if len(pads) != 2 * len(axes) or len(set(axes)) != len(axes):
        raise ShapewiseError("pads must have two entries for each padded axis")
    offsets = [0] * len(shape)
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        if before or after:
            offsets[axis], shape[axis] = before, sum(_static(before, shape[axis], after))
    return t.add(PadOp, x, shape=tuple(shape), offsets=offsets)


RULES: dict[str, Callable[[Translation, Node], SSAValue]] = {
    "MatMul": _matmul,
    NBITS: _matmul_nbits,
    "Softmax": _softmax,
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _elementwise),
    "Reshape": _reshape,
    "Transpose": _transpose,
    "Slice": _slice,
    "Pad": _pad,
}
