"""Packing a model's weights once, for all its programs, and dropping the arrays that they came from."""

from dataclasses import replace
from typing import Any

import numpy as np

import shapewise as sw
from shapewise.onnx.graph import NBITS, OnnxGraph, OnnxNode
from shapewise.onnx.quantized import ProductWeights, Quantized, read_nbits
from shapewise.onnx.rules import RULES
from shapewise.onnx.rules.products import EXACT_SUM
from shapewise.onnx.translation import ModelTranslation, is_narrow

_ON_THE_WAY = ("Constant", "Identity", "Transpose", "QuantizeLinear")
"""Exporters put these between stored weights and their product. None takes more memory than it frees."""
_SOURCES = {"MatMul": (1,), "Gemm": (1,), "MatMulInteger": (1, 3), NBITS: (1, 2, 3, 4)}
"""For each product, the inputs that make up its weights."""


def fixed(graph: OnnxGraph, *names: str) -> list[Any] | None:
    """Their contents; or None if one is computed, or a call may override it. An input may be left out."""
    if any(name and (name not in graph.constants or name in graph.inputs) for name in names):
        return None
    return [graph.constants.get(name) for name in names]


def fold_constants(graph: OnnxGraph) -> None:
    t, kept = ModelTranslation(graph, {}), []
    for node in graph.nodes:
        if node.op in _ON_THE_WAY and fixed(graph, *node.inputs) is not None:
            t.apply(RULES[node.op], node)
            graph.constants[node.outputs[0]] = t.values[node.outputs[0]]
        else:
            kept.append(node)
    graph.keep_needed(kept)


def pack_weights(graph: OnnxGraph) -> None:
    """Give each product with fixed weights a packed copy in place of those inputs."""
    shared: dict[object, ProductWeights | None] = {}

    def packed(node: OnnxNode) -> OnnxNode:
        if node.op not in _SOURCES or node.weights:
            return node
        key = (node.op, repr(node.attributes), *map(node.input, _SOURCES[node.op]))
        if key not in shared:
            with node.blamed():
                shared[key] = _read(graph, node)
        inputs = tuple("" if i in _SOURCES[node.op] else name for i, name in enumerate(node.inputs))
        return replace(node, inputs=inputs, weights=shared[key]) if shared[key] else node

    graph.keep_needed([packed(node) for node in graph.nodes])


def _read(graph: OnnxGraph, node: OnnxNode) -> ProductWeights | None:
    transposed = bool(node.attributes.get("transB"))
    if (sources := fixed(graph, *map(node.input, _SOURCES[node.op]))) is None:
        return _dequantized(graph, node.input(1), transposed) if node.op in ("MatMul", "Gemm") else None
    if node.op == NBITS:
        return read_nbits(node, *sources)
    values, *zero_points = sources
    if values is None or values.ndim != 2:
        return None
    if node.op == "MatMulInteger":
        # Every sum with a row of bytes must be exact in f32.
        sizes = np.abs(values.astype(np.int32) - (0 if zero_points[0] is None else zero_points[0])).sum(
            axis=0
        )
        is_exact = 255 * sizes.max(initial=0) <= EXACT_SUM
        return Quantized(values, np.ones((), np.float32), *zero_points).packed() if is_exact else None
    is_float = values.dtype == np.float32 or is_narrow(values.dtype)
    return ProductWeights(sw.pack_weights(values if transposed else values.T)) if is_float else None


def _dequantized(graph: OnnxGraph, name: str, transposed: bool) -> ProductWeights | None:
    """Weights that DequantizeLinear gives, perhaps through a Transpose, are packed as they are stored."""
    transpose = graph.producer(name, "Transpose")
    if transpose and transpose.attributes.get("perm", [1, 0]) == [1, 0]:
        name, transposed = transpose.inputs[0], not transposed
    if (node := graph.producer(name, "DequantizeLinear")) and (sources := fixed(graph, *node.inputs)):
        return Quantized.of(node, *sources).packed(transposed)
    return None
