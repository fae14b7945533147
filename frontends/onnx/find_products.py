"""Finding the matrix products of a model, and writing each as `sw.matmul` or `sw.qmatmul`."""

from dataclasses import replace

import numpy as np

from shapewise import graph as building
from shapewise.dialects.elements import F32, Array, Element, element_for
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.products import MatmulOp
from shapewise.dialects.sizes import UNKNOWN
from shapewise.graph import Tensor
from shapewise.onnx.graph import QGEMM, Graph, Node
from shapewise.onnx.quantized import (
    QuantizedWeights,
    bound,
    dequantize,
    dequantizing_nodes,
    read_dequantize,
    read_linear,
    read_nbits,
)
from shapewise.onnx.shapes import ModelShapes, Typed


class _Product:
    """One product on its way into a function, with the nodes that it stands for."""

    def __init__(self, graph: Graph, shapes: ModelShapes, node: Node, builder: building.Graph) -> None:
        self.graph, self.shapes, self.builder = graph, shapes, builder
        self.nodes = [node]

    def constant(self, name: str) -> Array:
        if node := self.graph.producer(name, "DequantizeLinear"):
            self.nodes.append(node)
            return dequantize(node, *(self.constant(name) for name in node.inputs if name))
        if name not in self.graph.constants:
            raise ShapewiseError("its quantized weights or its bias are not constants")
        return self.graph.constants[name]

    def rows(self, name: str, depth: int, element: Element) -> Tensor:
        """The left operand. Even where inference lost track, the weights say how long its rows are."""
        if shape := self.shapes.shape(name):
            size = depth if shape[-1] is UNKNOWN else shape[-1]
            return Typed(self.shapes.tensor(name).element, (*shape[:-1], size)).argument(self.builder, "x")
        return Typed(element, (UNKNOWN, depth)).argument(self.builder, "x")

    def bias(self, result: str, columns: int, given: str = "") -> Array | None:
        """The node's own bias, or else the constant row that is added to its result."""
        if given:
            return self.constant(given)
        if add := self.graph.only_user(result, "Add"):
            for name in add.inputs:
                if name in self.graph.constants and self.graph.constants[name].shape == (columns,):
                    self.nodes.append(add)
                    return self.graph.constants[name]
        return None

    def dense(self, x: Tensor, weights: Array, bias: Array | None) -> tuple[Tensor, list[Node]]:
        w = bound(self.builder, "w", weights)
        added = None if bias is None else bound(self.builder, "bias", bias)
        return self.builder.add(MatmulOp, x, w, bias=added, transpose_b=True), self.nodes

    def quantized(
        self, x: str, weights: QuantizedWeights, result: str, given_bias: str = ""
    ) -> tuple[Tensor, list[Node]]:
        columns, depth = weights.values.shape
        rows = self.rows(
            x, depth, element_for(weights.scales, "scales") if weights.scales.itemsize == 2 else F32
        )
        return weights.multiply(self.builder, rows, self.bias(result, columns, given_bias)), self.nodes


def matmul(
    graph: Graph, shapes: ModelShapes, node: Node, builder: building.Graph
) -> tuple[Tensor, list[Node]]:
    product, (a, b), result = _Product(graph, shapes, node, builder), node.inputs, node.outputs[0]
    if (nodes := dequantizing_nodes(graph, b)) and nodes[0].inputs[0] in graph.constants:
        product.nodes += nodes
        return product.quantized(a, read_dequantize(nodes, product.constant), result)
    transpose = graph.producer(b, "Transpose")
    if (
        transpose
        and transpose.inputs[0] in graph.constants
        and transpose.attributes.get("perm", [1, 0]) == [1, 0]
    ):
        product.nodes.append(transpose)
        weights = graph.constants[transpose.inputs[0]].T
    elif b in graph.constants:
        weights = graph.constants[b]
    else:
        operands = shapes.tensor(a).argument(builder, "a"), shapes.tensor(b).argument(builder, "b")
        return builder.add(MatmulOp, *operands), product.nodes
    x = product.rows(a, weights.shape[-2:][0] if weights.ndim else 0, element_for(weights, "w"))
    if weights.ndim != 2:
        return builder.add(MatmulOp, x, bound(builder, "w", weights)), product.nodes
    return product.dense(x, weights.T, product.bias(result, weights.shape[1]))


def gemm(graph: Graph, shapes: ModelShapes, node: Node, builder: building.Graph) -> tuple[Tensor, list[Node]]:
    product, get = _Product(graph, shapes, node, builder), node.attributes.get
    if get("alpha", 1) != 1 or get("transA") or (node.input(2) and get("beta", 1) != 1):
        raise ShapewiseError("it has alpha, beta or transA")
    if (nodes := dequantizing_nodes(graph, node.inputs[1])) and nodes[0].inputs[0] in graph.constants:
        product.nodes += nodes
        quantized = read_dequantize(nodes, product.constant, transposed=bool(get("transB")))
        return product.quantized(node.inputs[0], quantized, node.outputs[0], node.input(2))
    if (weights := graph.constants.get(node.inputs[1])) is None or weights.ndim != 2:
        raise ShapewiseError("its weights are not a constant matrix")
    weights = weights if get("transB") else weights.T
    x = product.rows(node.inputs[0], weights.shape[1], element_for(weights, "w"))
    return product.dense(x, weights, product.bias(node.outputs[0], len(weights), node.input(2)))


def matmul_nbits(
    graph: Graph, shapes: ModelShapes, node: Node, builder: building.Graph
) -> tuple[Tensor, list[Node]]:
    product = _Product(graph, shapes, node, builder)
    weights = read_nbits(node, product.constant)
    return product.quantized(node.inputs[0], weights, node.outputs[0], node.input(5))


def matmul_integer(
    graph: Graph, shapes: ModelShapes, node: Node, builder: building.Graph
) -> tuple[Tensor, list[Node]]:
    """Cast(MatMulInteger(DynamicQuantizeLinear(x), w)) * (x's scale * w's scale)."""
    product = _Product(graph, shapes, node, builder)
    quantize = graph.producer(node.inputs[0], "DynamicQuantizeLinear")
    cast = graph.only_user(node.outputs[0], "Cast")
    rescale = cast and graph.only_user(cast.outputs[0], "Mul")
    scales = rescale and next(filter(None, (graph.producer(name, "Mul") for name in rescale.inputs)), None)
    if not (quantize and cast and rescale and scales and quantize.outputs[1] in scales.inputs):
        raise ShapewiseError("it does not stand between DynamicQuantizeLinear and a Mul by both scales")
    product.nodes += [quantize, cast, rescale, scales]
    scale = product.constant(scales.inputs[scales.inputs[0] == quantize.outputs[1]])
    zero_points = product.constant(node.input(3)) if node.input(3) else None
    weights = replace(read_linear(product.constant(node.inputs[1]), scale, zero_points), activations="int8")
    return product.quantized(quantize.inputs[0], weights, rescale.outputs[0])


def qlinear(
    graph: Graph, shapes: ModelShapes, node: Node, builder: building.Graph
) -> tuple[Tensor, list[Node]]:
    """QLinearMatMul or QGemm, from the dequantized input to the result before it is quantized."""
    product, get = _Product(graph, shapes, node, builder), node.attributes.get
    if get("alpha", 1) != 1 or get("transA"):
        raise ShapewiseError("it has alpha or transA")
    x_scale, values, scales, zero_points = (product.constant(node.input(i)) for i in (1, 3, 4, 5))
    transposed = bool(get("transB"))
    weights = read_linear(values, scales, zero_points, int(not transposed), transposed=transposed)
    has_bias = node.op == QGEMM and node.input(6)
    bias = product.constant(node.input(6)).astype(np.float32) * x_scale * scales if has_bias else None
    rows = (shapes.shape(node.input(0)) or (UNKNOWN, UNKNOWN))[:-1]
    x = Typed(F32, (*rows, weights.values.shape[1])).argument(builder, "x")
    return weights.multiply(builder, x, bias), product.nodes
