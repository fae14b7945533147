"""An ONNX graph as plain Python values: nodes, constants and declared types."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import onnx
from onnx import helper, numpy_helper
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, printable
from shapewise.onnx.files import without_functions

NBITS = "com.microsoft.MatMulNBits"


@dataclass(frozen=True, eq=False)
class OnnxNode:
    op: str
    """With its domain in front, unless that is the standard one."""
    name: str
    number: int
    """Its place in the file, from 1."""
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    weights: Any = None
    """Set on a product whose weights are packed, and are then no inputs of it."""

    def __str__(self) -> str:
        return f"{printable(self.op)} node {self.name!r}"

    def input(self, index: int) -> str:
        """The name of an input; empty if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def axis(self, rank: int, default: int = 0) -> int:
        return checked_axes([self.attributes.get("axis", default)], rank)[0]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put the node's name in front of errors: those of the builder, and NumPy's for what it folds."""
        try:
            with np.errstate(all="ignore"):
                yield
        except ShapewiseError as error:
            raise ShapewiseError(f"{self}: {error.message}") from None
        except (ValueError, IndexError, TypeError, ArithmeticError) as error:
            raise ShapewiseError(f"{self}: its inputs do not fit it: {error}") from None


class Declared(NamedTuple):
    """A tensor's type. A size that the model leaves open is its name, which may be empty."""

    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None


class OnnxGraph:
    """It keeps no part of the protobuf message, which would keep all of it alive, with its weights."""

    def __init__(self, model: onnx.ModelProto) -> None:
        model = without_functions(model)
        graph = model.graph
        if graph.sparse_initializer:
            raise ShapewiseError("sparse initializers are not supported")
        opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
        self.constants = {tensor.name: _array(tensor) for tensor in graph.initializer}
        self.inputs = [value.name for value in graph.input]
        self.outputs = [value.name for value in graph.output]
        self.nodes = [_node(proto, number, opsets) for number, proto in enumerate(graph.node, 1)]
        described = (*graph.value_info, *graph.output, *graph.input)
        self.declared = {value.name: known for value in described if (known := declared_type(value.type))}
        self.producers: dict[str, OnnxNode] = {}
        defined = {"", *self.inputs, *self.constants}
        for node in self.nodes:
            for name in set(node.inputs) - defined:
                raise ShapewiseError(f"{node} reads {name!r}, which nothing before it defines")
            for name in filter(None, node.outputs):
                if name in defined:
                    raise ShapewiseError(f"{node} defines {name!r} a second time")
                defined.add(name)
                self.producers[name] = node
        for name in set(self.outputs) - defined:
            raise ShapewiseError(f"nothing defines the output {name!r}")

    def keep_needed(self, nodes: Sequence[OnnxNode]) -> None:
        """Take these nodes in place of the graph's, and drop whatever no output depends on."""
        needed, kept = {*self.outputs, *self.inputs}, []
        for node in reversed(nodes):
            if needed.intersection(filter(None, node.outputs)):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {name: array for name, array in self.constants.items() if name in needed}
        self.producers = {name: node for node in self.nodes for name in node.outputs if name}

    def producer(self, name: str, op: str) -> OnnxNode | None:
        """The node that makes a value, if it is such an op."""
        node = self.producers.get(name)
        return node if node and node.op == op else None


def checked_axes(axes: Iterable[int], rank: int) -> list[int]:
    checked = []
    for axis in axes:
        if not -rank <= axis < rank:
            raise ShapewiseError(f"axis {axis} is out of range for rank {rank}")
        if axis % rank in checked:
            raise ShapewiseError(f"axis {axis} is named twice")
        checked.append(axis % rank)
    return checked


def dtype_of(code: int) -> np.dtype[Any]:
    if code not in helper.get_all_tensor_dtypes():
        raise ShapewiseError(f"{code!r} is not one of ONNX's types")
    return helper.tensor_dtype_to_np_dtype(code)


def declared_type(proto: onnx.TypeProto) -> Declared | None:
    tensor = proto.tensor_type
    if tensor.elem_type not in helper.get_all_tensor_dtypes():
        return None
    shape = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else str(size.dim_param)
        for size in tensor.shape.dim
    )
    return Declared(dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _node(proto: onnx.NodeProto, number: int, opsets: Mapping[str, int]) -> OnnxNode:
    domain = _domain(proto.domain)
    op = f"{domain}.{proto.op_type}" if domain else str(proto.op_type)
    name, opset = str(proto.name or next(iter(proto.output), "")), opsets.get(domain, 1)
    attributes = [attribute for attribute in proto.attribute if not attribute.HasField("g")]
    try:
        # ONNX Runtime saves ops in opsets that lack them. Such a node is checked as its rule reads it.
        if onnx.defs.has(op, opset) and len(attributes) == len(proto.attribute):
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
            plain = onnx.NodeProto(op_type=op, input=proto.input, output=proto.output, attribute=attributes)
            onnx.checker.check_node(plain, context)
        values = {attribute.name: helper.get_attribute_value(attribute) for attribute in attributes}
    except (onnx.checker.ValidationError, ValueError, TypeError) as error:
        reason = printable(str(error).partition("\n")[0])
        raise ShapewiseError(f"{printable(op)} node {name!r} is not valid ONNX: {reason}") from None
    values |= {key: _array(value) for key, value in values.items() if isinstance(value, onnx.TensorProto)}
    return OnnxNode(op, name, number, opset, tuple(proto.input), tuple(proto.output), values)


def _array(tensor: onnx.TensorProto) -> Array:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OSError, onnx.checker.ValidationError) as error:
        reason = printable(str(error))
        raise ShapewiseError(f"the constant {tensor.name!r} cannot be read: {reason}") from None
