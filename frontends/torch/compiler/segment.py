"""A run of nodes that is one native call."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import torch
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph.repeats import outline_repeats
from shapewise.runtime.calls.program import Traced, dispatcher_of
from shapewise.torch.compiler.nodes import axes_in_memory, fake, is_item, name_of, tensors_of
from shapewise.torch.compiler.rules import RULES
from shapewise.torch.compiler.translation import Translation
from shapewise.torch.tensors import as_tensor
from torch import fx


class OutOfRange(ShapewiseError, IndexError, RuntimeError):
    """PyTorch raises the one or the other, depending on the op."""


def translation_of(nodes: Sequence[fx.Node], sizes: Mapping[Any, fx.Node]) -> Translation:
    t = Translation(sizes)
    for node in nodes:
        if not is_item(node) and tensors_of(node):
            t.apply(RULES[name_of(node.target)], node)
    return t


def finished(t: Translation, results: Sequence[Any]) -> Traced:
    traced = t.builder.finish(results)
    outline_repeats(traced.module)
    return traced


class Segment:
    """Weights are arguments like any other, read where they lie. No copy exists that could go stale."""

    def __init__(
        self, nodes: Sequence[fx.Node], outputs: Sequence[fx.Node], sizes: Mapping[Any, fx.Node]
    ) -> None:
        """`nodes` are in order, with the views that they read."""
        t = translation_of(nodes, sizes)
        # A result is computed in the order that PyTorch would store it in, since later views rely on that.
        orders = [axes_in_memory(fake(node)) for node in outputs]
        self._inverses = [None if order == sorted(order) else np.argsort(order).tolist() for order in orders]
        results = [t.values[node].transpose(order) for node, order in zip(outputs, orders)]
        self.inputs, self._converters = list(t.sources), list(t.sources.values())
        self._dispatcher = dispatcher_of(finished(t, results))

    def run(self, *inputs: Any) -> list[torch.Tensor]:
        arrays = tuple([convert(x) for convert, x in zip(self._converters, inputs)])
        try:
            results = map(_result, self._dispatcher(arrays))
        except ShapewiseError as error:
            raise OutOfRange(*error.args) if "out of range" in error.message else error from None
        return [x if order is None else x.permute(order) for x, order in zip(results, self._inverses)]


def _result(array: Array) -> torch.Tensor:
    """NumPy gives an empty array strides of 0, which some of PyTorch's views refuse."""
    tensor = as_tensor(array)
    return tensor if array.size else tensor.new_empty(array.shape)
