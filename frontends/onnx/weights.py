"""Packing a model's weights once, for all its programs, and dropping the arrays that they came from."""

from dataclasses import replace

import numpy as np

import shapewise as sw
from shapewise.dialects.elements import FLOATS, Array
from shapewise.onnx.graph import NBITS, Graph, Node
from shapewise.onnx.quantized import (
    WEIGHT_ELEMENTS,
    Known,
    Packed,
    dequantizing_nodes,
    read_dequantize,
    read_linear,
    read_nbits,
)

EXACT_SUM = 2**24
"""Up to here, f32 holds every integer."""
_SOURCES = {"MatMul": (1,), "Gemm": (1,), "MatMulInteger": (1, 3), NBITS: (1, 2, 3, 4)}
"""For each product, the inputs that make up its weights."""


class _NotFixed(Exception):
    """The weights are computed, or a call may override them."""


def pack_weights(graph: Graph) -> None:
    """Give each product with fixed weights a packed copy in place of those inputs."""

    def fixed(name: str) -> Array:
        if name not in graph.constants or name in graph.inputs:
            raise _NotFixed
        return graph.constants[name]

    shared: dict[object, Packed | None] = {}

    def packed(node: Node) -> Node:
        if node.op not in _SOURCES:
            return node
        key = (node.op, repr(node.attributes), *map(node.input, _SOURCES[node.op]))
        if key not in shared:
            try:
                with node.blamed():
                    shared[key] = _read(graph, node, fixed)
            except _NotFixed:
                shared[key] = None
        inputs = tuple("" if i in _SOURCES[node.op] else name for i, name in enumerate(node.inputs))
        return replace(node, inputs=inputs, weights=shared[key]) if shared[key] else node

    graph.keep_needed([packed(node) for node in graph.nodes])


def _read(graph: Graph, node: Node, fixed: Known) -> Packed | None:
    if node.op == NBITS:
        return read_nbits(node, fixed).packed()
    name, transposed = node.inputs[1], bool(node.attributes.get("transB"))
    if node.op == "MatMulInteger":
        return _integers(fixed(name), fixed(node.input(3)) if node.input(3) else None)
    if nodes := dequantizing_nodes(graph, name):
        values = fixed(nodes[0].inputs[0])
        fits = values.ndim == 2 and values.dtype.name in WEIGHT_ELEMENTS
        return read_dequantize(nodes, fixed, transposed).packed() if fits else None
    if (transpose := graph.producer(name, "Transpose")) and transpose.attributes.get("perm", [1, 0]) == [
        1,
        0,
    ]:
        name, transposed = transpose.inputs[0], not transposed
    values = fixed(name)
    if values.ndim != 2 or all(values.dtype != element.dtype for element in FLOATS):
        return None
    return Packed(sw.pack_weights(values if transposed else values.T))


def _integers(values: Array, zero_points: Array | None) -> Packed | None:
    """None unless every sum with a row of bytes is exact in f32."""
    if values.ndim != 2:
        return None
    weights = read_linear(values, np.ones((), np.float32), zero_points)
    sizes = np.abs(weights.values.astype(np.int32) - weights.zero_points).sum(axis=1)
    return weights.packed() if 255 * sizes.max(initial=0) <= EXACT_SUM else None
