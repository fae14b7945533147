"""The matrix products, on tensors."""

import math
from typing import Any

import numpy as np

from shapewise.dialects.elements import BF16, F8, F32
from shapewise.dialects.products import GatherRowsOp, GroupedMatmulOp, MatmulOp, QMatmulOp
from shapewise.graph.pointwise import alike, tensor_in
from shapewise.graph.reductions import total
from shapewise.graph.shapes import expand_dims, reshape, swapaxes, transpose
from shapewise.graph.tensor import Tensor, Weights, graph_of, implements


def matmul(a: Any, b: Any, bias: Any = None) -> Tensor:
    graph = graph_of(a, b, bias)
    return graph.add(MatmulOp, tensor_in(graph, a), _matrix(graph, b), bias=bias)


def _matrix(graph: Any, b: Any) -> Tensor:
    """The `w.T` of a captured w is bound as w."""
    if isinstance(b, np.ndarray) and b.ndim == 2 and b.flags.f_contiguous and not b.flags.c_contiguous:
        return graph.constant(b.T).T
    return tensor_in(graph, b)


@implements(np.matmul)
def _at(a: Any, b: Any) -> Tensor:
    graph = graph_of(a, b)
    a, b = alike(tensor_in(graph, a), _matrix(graph, b), negligible=None)
    return matmul(a, b) if a.element.is_float else _integer_product(a, b)


def _integer_product(a: Tensor, b: Tensor) -> Tensor:
    """Exact, since it sums the products in their own type. Fusion keeps them from being stored."""
    if not a.ndim or not b.ndim:
        raise a.graph.error("@ takes arrays of rank 1 or more")
    columns = b if b.ndim == 1 else swapaxes(b, -1, -2)
    if a.graph.sizes.meet(a.shape[-1], columns.shape[-1]) is False:
        raise a.graph.error(f"inner sizes differ: a has {a.shape[-1]}, b has {columns.shape[-1]}")
    if a.ndim > 1 and b.ndim > 1:
        a, columns = expand_dims(a, -2), expand_dims(columns, -3)
    return total(a * columns, -1, a.dtype)


@implements(np.dot)
def _dot(a: Any, b: Any) -> Tensor:
    if not np.ndim(a) or np.ndim(b) not in (1, 2):
        raise graph_of(a, b).error("numpy.dot can be traced only where it is the same as @")
    return _at(a, b)


@implements(np.einsum)
def einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Tensor:
    """Of two operands, one batched product."""
    graph = graph_of(*operands)
    if not isinstance(subscripts, str) or len(operands) > 2:
        raise graph_of(subscripts, *operands).error(
            "einsum can be traced with a string and one or two arrays"
        )
    tensors = alike(*(tensor_in(graph, operand) for operand in operands))
    inputs, output = _labels(graph, subscripts, [x.ndim for x in tensors])
    pairs = [_diagonal(x, labels) for x, labels in zip(tensors, inputs)]
    if len(pairs) == 1:
        return _arranged(*pairs[0], output)
    (a, of_a), (b, of_b) = pairs
    left, right = dict(zip(of_a, a.shape)), dict(zip(of_b, b.shape))
    for label in [n for n in left if n in right and graph.sizes.meet(left[n], right[n]) is False]:
        if left[label] != 1 and right[label] != 1:
            raise graph.error(f"einsum: axis '{label}' has sizes {left[label]} and {right[label]}")
        del (left if left[label] == 1 else right)[label]  # it broadcasts, so it belongs to the other
    shared = [label for label in left if label in right]
    batch, inner = [n for n in shared if n in output], [n for n in shared if n not in output]
    rows, columns = ([n for n in side if n in output and n not in shared] for side in (left, right))
    sizes = left | right

    def as_matrices(x: Tensor, labels: list[str], outer: list[str]) -> Tensor:
        x = _arranged(reshape(x, [sizes[n] for n in labels]), labels, batch + outer + inner)
        return reshape(x, [*x.shape[: len(batch)], *(math.prod(sizes[n] for n in p) for p in (outer, inner))])

    product = as_matrices(a, list(left), rows) @ as_matrices(b, list(right), columns).mT
    labels = batch + rows + columns
    return _arranged(reshape(product, [sizes[label] for label in labels]), labels, output)


def _labels(graph: Any, subscripts: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """Each operand's, and the result's. The axes under an ellipsis are numbered from the right."""
    try:
        np.einsum(subscripts, *(np.zeros((1,) * rank) for rank in ranks))
    except ValueError as error:
        raise graph.error(f"einsum: {error}") from None

    def spelled(term: str, rank: int) -> list[str]:
        before, _, after = term.partition("...")
        return [*before, *map(str, range(rank - len(before) - len(after), 0, -1)), *after]

    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    inputs = list(map(spelled, given.split(","), ranks))
    if not arrow:
        wanted = "..." + "".join(sorted(n for n in given if n.isalpha() and given.count(n) == 1))
    hidden = {label for labels in inputs for label in labels if label.isdigit()}
    return inputs, spelled(wanted, len(wanted.replace("...", "")) + len(hidden))


def _diagonal(x: Tensor, labels: list[str]) -> tuple[Tensor, list[str]]:
    """With one axis for each label."""
    sizes = dict(zip(labels, x.shape))
    if len(sizes) == len(labels):
        return x, labels
    if any(size != sizes[label] for label, size in zip(labels, x.shape)):
        raise x.graph.error(f"einsum: the axes of one label differ in size, in {list(x.shape)}")
    grid = {n: reshape(x.graph.iota(0, sizes[n]), [sizes[n] if m == n else 1 for m in sizes]) for n in sizes}
    return x[tuple(grid[label] for label in labels)], list(sizes)


def _arranged(x: Tensor, labels: list[str], wanted: list[str]) -> Tensor:
    """With the wanted axes in their order, and summed over the others."""
    summed = [axis for axis, label in enumerate(labels) if label not in wanted]
    kept = [label for label in labels if label in wanted]
    return transpose(total(x, summed, x.dtype) if summed else x, [kept.index(label) for label in wanted])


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
    if scales or not w.element.is_float:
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
