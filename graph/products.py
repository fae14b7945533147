"""The matrix products, on tensors."""

from typing import Any

import numpy as np

from shapewise.dialects.elements import BF16, F8, F32
from shapewise.dialects.glue import TransposeOp
from shapewise.dialects.products import GatherRowsOp, GroupedMatmulOp, MatmulOp, QMatmulOp
from shapewise.graph.pointwise import alike, tensor_in
from shapewise.graph.shapes import made_by, swapaxes
from shapewise.graph.tensor import Tensor, Weights, graph_of, implements


def matmul(a: Any, b: Any, bias: Any = None) -> Tensor:
    graph = graph_of(a, b, bias)
    a, b = tensor_in(graph, a), _matrix(graph, b)
    op, _ = made_by(b, TransposeOp)
    if op and op.permutation[-2] == b.ndim - 1:
        return graph.add(MatmulOp, a, swapaxes(b, -1, -2), bias=bias, transpose_b=True)
    return graph.add(MatmulOp, a, b, bias=bias)


def _matrix(graph: Any, b: Any) -> Tensor:
    """The `w.T` of a captured w is bound as w."""
    if isinstance(b, np.ndarray) and b.ndim == 2 and b.flags.f_contiguous and not b.flags.c_contiguous:
        return graph.constant(b.T).T
    return tensor_in(graph, b)


@implements(np.matmul)
def _at(a: Any, b: Any) -> Tensor:
    graph = graph_of(a, b)
    return matmul(*alike(tensor_in(graph, a), _matrix(graph, b)))


@implements(np.dot)
def _dot(a: Any, b: Any) -> Tensor:
    if not np.ndim(a) or np.ndim(b) not in (1, 2):
        raise graph_of(a, b).error("numpy.dot can be traced only where it is the same as @")
    return _at(a, b)


def _weights(graph: Any, packed: Any, function: str, rank: int) -> Weights:
    if not isinstance(packed, Weights) and not hasattr(packed, "_operands"):
        raise graph.error(f"argument 'packed' must come from pack_weights, not be a {type(packed).__name__}")
    if len(packed.shape) != rank:
        raise graph.error(f"{function} takes packed weights of rank {rank}, not {list(packed.shape)}")
    return graph.constant(packed)


def _positional(weights: Weights) -> list[Tensor]:
    return [operand for name, operand in weights.operands.items() if name != "zero_points"]


def _named(weights: Weights) -> dict[str, Any]:
    return {"zero_points": weights.operands.get("zero_points"), **dict(weights.options)}


def _activations(graph: Any, activations: Any) -> str:
    if not isinstance(activations, str):
        raise graph.error(f'activations must be "float" or "int8", not {activations!r}')
    return activations


def qmatmul(x: Any, packed: Any, bias: Any = None, *, activations: str = "float") -> Tensor:
    graph = graph_of(x, packed, bias)
    weights = _weights(graph, packed, "qmatmul", 2)
    w, *scales = _positional(weights)
    if not w.element.is_float:
        named = _named(weights) | {"bias": bias, "activations": _activations(graph, activations)}
        return graph.add(QMatmulOp, x, w, *scales, **named)
    if _activations(graph, activations) != "float":
        raise graph.error('float weights take only activations="float"')
    return graph.add(MatmulOp, x, w, bias=bias, transpose_b=True)


@implements(Weights.__getitem__)
def rows(packed: Any, ids: Any) -> Tensor:
    """`packed[ids]`, dequantized."""
    graph = graph_of(packed, ids)
    weights = _weights(graph, packed, "indexing", 2)
    if isinstance(ids, slice | tuple):
        raise graph.error("packed weights take one array of row ids as their index")
    return graph.add(GatherRowsOp, ids, *_positional(weights), dtype=F32, **_named(weights))


def grouped_matmul(
    x: Any,
    packed: Any,
    group_ids: Any = None,
    *,
    row_counts: Any = None,
    row_scales: Any = None,
    activations: str = "float",
) -> Tensor:
    graph = graph_of(x, packed, group_ids, row_counts, row_scales)
    weights, x = _weights(graph, packed, "grouped_matmul", 3), tensor_in(graph, x)
    named: dict[str, Any] = {**weights.operands, **dict(weights.options)}
    if "scales" not in named and row_scales is None:
        named.pop("block_shape", None)
    named |= {"group_ids": group_ids, "row_counts": row_counts, "row_scales": row_scales}
    named["activations"] = None if _activations(graph, activations) == "float" else activations
    return graph.add(GroupedMatmulOp, x, named.pop("w"), dtype=BF16 if x.element is F8 else None, **named)
