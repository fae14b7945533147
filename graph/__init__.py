"""The one graph builder, through which every front end makes IR."""

# These tell `Tensor` how to do NumPy's functions.
from shapewise.graph import composed, indexing, pointwise, products, reductions, scans  # noqa: F401
from shapewise.graph.builder import Graph
from shapewise.graph.tensor import Size, Tensor, Weights

__all__ = ["Graph", "Size", "Tensor", "Weights"]
