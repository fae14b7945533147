"""An ONNX graph as plain Python values: nodes, constants and declared types."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

import onnx
from onnx import helper, numpy_helper
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.onnx.files import printable, without_functions

NBITS = "com.microsoft.MatMulNBits"
QGEMM = "com.microsoft.QGemm"


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    """With its domain in front, unless that is the standard one."""
    name: str
    number: int
    """Its place in the file, from 1."""
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    proto: onnx.NodeProto
    weights: Any = None
    """Set on a product whose weights are packed, and are then no inputs of it."""

    def __str__(self) -> str:
        return f"{printable(self.op)} node {self.name!r}"

    def input(self, index: int) -> str:
        """The name of an input; empty if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def axis(self, rank: int, default: int = 0) -> int:
        return checked_axis(self.attributes.get("axis", default), rank)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put the node's name in front of errors."""
        try:
            yield
        except ShapewiseError as error:
            raise type(error)(f"{self}: {error.message}") from None


@dataclass(frozen=True)
class Declared:
    """A tensor's type. A size that the model leaves open is its symbol, which may be empty."""

    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None


class Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        model = without_functions(model)
        graph = model.graph
        if graph.sparse_initializer:
            raise ShapewiseError("sparse initializers are not supported")
        opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
        self.constants = {tensor.name: _array(tensor) for tensor in graph.initializer}
        self.inputs = [value.name for value in graph.input]
        self.nodes: list[Node] = []
        for node in (_node(proto, number, opsets) for number, proto in enumerate(graph.node, 1)):
            if (value := _constant(node)) is not None:
                self.constants[node.outputs[0]] = value
            elif (
                node.op == "Identity"
                and node.inputs[0] in self.constants
                and node.inputs[0] not in self.inputs
            ):
                # Exporters store equal weights once, and name them again this way.
                self.constants[node.outputs[0]] = self.constants[node.inputs[0]]
            else:
                self.nodes.append(node)
        self.outputs = [value.name for value in graph.output]
        described = (*graph.value_info, *graph.output, *graph.input)
        self.declared = {value.name: known for value in described if (known := declared_type(value.type))}
        self._link()
        self._check_order()

    def keep_needed(self, nodes: Sequence[Node]) -> None:
        """Take these nodes in place of the graph's, and drop whatever no output depends on."""
        needed, kept = {*self.outputs, *self.inputs}, []
        for node in reversed(nodes):
            if needed.intersection(filter(None, node.outputs)):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {name: array for name, array in self.constants.items() if name in needed}
        self._link()

    def _link(self) -> None:
        self.producers = {name: node for node in self.nodes for name in node.outputs if name}
        self.users: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in filter(None, node.inputs):
                self.users.setdefault(name, []).append(node)

    @cached_property
    def symbols(self) -> set[str]:
        """The sizes that the inputs leave open."""
        shapes = (self.declared[name].shape or () for name in self.inputs if name in self.declared)
        return {size for shape in shapes for size in shape if isinstance(size, str)}

    def producer(self, name: str, *ops: str) -> Node | None:
        """The node that makes a value, if it is one of these ops."""
        node = self.producers.get(name)
        return node if node and node.op in ops else None

    def only_user(self, name: str, *ops: str) -> Node | None:
        """The node that reads a value, if there is just one and it is one of these ops."""
        users = self.users.get(name, [])
        return users[0] if len(users) == 1 and users[0].op in ops else None

    def _check_order(self) -> None:
        defined = {"", *self.inputs, *self.constants}
        for node in self.nodes:
            for name in node.inputs:
                if name not in defined:
                    raise ShapewiseError(f"{node} reads {name!r}, which nothing before it defines")
            for name in filter(None, node.outputs):
                if name in defined:
                    raise ShapewiseError(f"{node} defines {name!r} a second time")
                defined.add(name)


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapewiseError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def checked_axes(axes: Iterable[int], rank: int) -> list[int]:
    if len(set(checked := [checked_axis(axis, rank) for axis in axes])) < len(checked):
        raise ShapewiseError(f"an axis is named twice in {checked}")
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
    return Declared(
        helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape if tensor.HasField("shape") else None
    )


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _node(proto: onnx.NodeProto, number: int, opsets: Mapping[str, int]) -> Node:
    domain = _domain(proto.domain)
    op = f"{domain}.{proto.op_type}" if domain else str(proto.op_type)
    name = str(proto.name or next(iter(proto.output), ""))
    # A part of a protobuf message keeps all of it alive, and so a second copy of the weights.
    proto = copy.deepcopy(proto)
    try:
        # Nodes of other domains have no schema here; those that we read are checked as we do.
        if not domain and not any(attribute.HasField("g") for attribute in proto.attribute):
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = onnx.IR_VERSION, dict(opsets)
            if onnx.defs.has(op):
                onnx.checker.check_node(_without_domain(proto), context)
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
    except (onnx.checker.ValidationError, ValueError, TypeError) as error:
        reason = printable(str(error).partition("\n")[0])
        raise ShapewiseError(f"{printable(op)} node {name!r} is not valid ONNX: {reason}") from None
    attributes |= {key: _array(v) for key, v in attributes.items() if isinstance(v, onnx.TensorProto)}
    return Node(
        op, name, number, opsets.get(domain, 1), tuple(proto.input), tuple(proto.output), attributes, proto
    )


def _without_domain(proto: onnx.NodeProto) -> onnx.NodeProto:
    return onnx.NodeProto(
        op_type=proto.op_type, input=proto.input, output=proto.output, attribute=proto.attribute
    )


def _array(tensor: onnx.TensorProto) -> Array:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OSError, onnx.checker.ValidationError) as error:
        raise ShapewiseError(
            f"the constant {tensor.name!r} cannot be read: {printable(str(error))}"
        ) from None


def _constant(node: Node) -> Array | None:
    if node.op == "Constant":
        for kind, value in node.attributes.items():
            if kind == "value":
                return value
            if kind.startswith(("value_float", "value_int")):
                return np.array(value, np.float32 if "float" in kind else np.int64)
    return None
