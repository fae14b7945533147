"""Exporters' spellings of attention, put into the one that the compiler fuses: softmax(q k * c + mask) v."""

import numpy as np

from shapewise.onnx.graph import Graph, Node
from shapewise.onnx.translation import Translation, Value

_SWAMPS = -1e20
"""Adding this or less to a score gives what putting it in the score's place does."""


def _leads_to_softmax(graph: Graph, node: Node) -> bool:
    user: Node | None = node
    while user and user.op != "Softmax":
        user = graph.only_user(user.outputs[0], "Softmax", "Add", "Mul", "Div", "Where", "Cast")
    return user is not None


def scores_scaled_afterwards(t: Translation, product: Node) -> Value:
    """PyTorch scales queries and keys before their product. None if this product is no such thing."""
    (q, q_factor), (k, k_factor) = (_unscaled(t, name) for name in product.inputs)
    # In a narrower type, the scores might overflow before they are scaled.
    if q_factor == k_factor == 1 or q.dtype != np.float32 or not _leads_to_softmax(t.graph, product):
        return None
    return (t.tensor(q) @ t.tensor(k)) * (q_factor * k_factor)


def _unscaled(t: Translation, name: str) -> tuple[Value, float]:
    if node := t.graph.producer(name, "Mul", "Div"):
        for source, by in (node.inputs, node.inputs[::-1])[: 2 if node.op == "Mul" else 1]:
            if 1e-6 < abs(number := t.number(by) or 0) < 1e6 and t.values[source].ndim == t.values[name].ndim:
                return t.values[source], number if node.op == "Mul" else 1 / number
    return t.values[name], 1


def plainer_where(t: Translation, node: Node) -> Value:
    """What stands for a Where around a softmax; None for any other."""
    condition, first, second = node.inputs
    is_nan = t.graph.producer(condition, "IsNaN")
    if is_nan and is_nan.inputs[0] == second and t.graph.producer(second, "Softmax") and t.number(first) == 0:
        # It clears the rows that a mask hides wholly, as our softmax does anyway.
        return t.values[second] if t.values[first].ndim <= t.values[second].ndim else None
    for filler, scores in ((first, second), (second, first)):
        hides = (t.number(filler) or 0) <= _SWAMPS and t.number(scores) is None
        if hides and _leads_to_softmax(t.graph, node):
            fill = t.values[filler]
            choices = (fill, np.zeros_like(fill))[:: 1 if filler == first else -1]
            return t.tensor(t.values[scores]) + np.where(*map(t.tensor, (t.values[condition], *choices)))
    return None
