"""A run of nodes that is one native call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from shapewise.api.packing import PackedWeights
from shapewise.api.program import dispatcher_of
from shapewise.dialects.elements import Array
from shapewise.torch.compiler.nodes import axes_in_memory, fake, is_item, tensors_of
from shapewise.torch.compiler.rules import RULES
from shapewise.torch.compiler.translation import Translation
from shapewise.torch.compiler.weights import Matrix, matrix_of, packed
from shapewise.torch.tensors import as_tensor


class Segment:
    """Weights are arguments like any other, so new ones need no new program."""

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        sizes: Mapping[Any, fx.Node],
        packs: bool,
    ) -> None:
        self._nodes, self._inputs, self._outputs, self._sizes = nodes, inputs, outputs, sizes
        matrices = filter(None, map(matrix_of, nodes if packs else ()))
        self._matrices = {matrix: inputs.index(matrix.node) for matrix in matrices if matrix.node in inputs}
        # A result is computed in the order that PyTorch would store it in, since later views rely on that.
        self._orders = [axes_in_memory(fake(node)) for node in outputs]
        self._inverses = [None if o == sorted(o) else np.argsort(o).tolist() for o in self._orders]
        self._programs: dict[tuple[bool, ...], Callable[[Sequence[Any]], list[Array]]] = {}

    def run(self, *inputs: Any) -> list[torch.Tensor]:
        weights = [packed(inputs[at], matrix.is_transposed) for matrix, at in self._matrices.items()]
        if (key := tuple([w is None for w in weights])) not in self._programs:
            self._programs[key] = self._program({m: w for m, w in zip(self._matrices, weights) if w})
        results = map(as_tensor, self._programs[key]((*inputs, *weights)))
        return [x if order is None else x.permute(order) for x, order in zip(results, self._inverses)]

    def _program(self, weights: Mapping[Matrix, PackedWeights]) -> Callable[[Sequence[Any]], list[Array]]:
        t, done = Translation(self._sizes, weights), set(self._inputs)

        def translate(node: fx.Node) -> None:
            """The views that it reads come first."""
            if node not in done and tensors_of(node):
                done.add(node)
                for source in _unpacked_inputs(node, weights):
                    translate(source)
                if not is_item(node):
                    t.apply(RULES[node.target], node)

        for node in self._nodes:
            translate(node)
        results = [t.values[node].transpose(order) for node, order in zip(self._outputs, self._orders)]
        position = {source: at for at, source in enumerate((*self._inputs, *self._matrices))}
        sources = [(position[source], convert) for source, convert in t.sources]
        dispatcher = dispatcher_of(t.builder.finish(results))
        return lambda given: dispatcher(tuple([convert(given[at]) for at, convert in sources]))


def _unpacked_inputs(node: fx.Node, weights: Mapping[Matrix, PackedWeights]) -> list[Any]:
    return list(node.args[:-1]) if matrix_of(node) in weights else node.all_input_nodes
