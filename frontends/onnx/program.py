"""A whole model as one program, and the calls that this program serves."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.onnx.graph import Graph
from shapewise.onnx.rules import RULES
from shapewise.onnx.sizes import OpenSizes, StartAgain
from shapewise.onnx.translation import Translation, has_symbols
from shapewise.runtime.calls.program import Program, program_of


class ModelProgram:
    def __init__(self, graph: Graph, inputs: Mapping[str, Array], options: Mapping[str, Any]) -> None:
        t = translated(graph, inputs)
        self.sizes, self._arguments, self._compiled_in = t.sizes, t.arguments, t.compiled_in
        outputs = [t.values[name] for name in graph.outputs]
        self._folded = {
            i: x for i, x in enumerate(outputs) if isinstance(x, np.ndarray) and not has_symbols(x)
        }
        traced = t.builder.finish([t.tensor(x) for i, x in enumerate(outputs) if i not in self._folded])
        self.program: Program = program_of(traced, **options)

    def has_contents(self, inputs: Mapping[str, Array]) -> bool:
        return all(np.array_equal(inputs[name], array) for name, array in self._compiled_in.items())

    def arguments(self, inputs: Mapping[str, Array]) -> list[Array]:
        return [inputs[name] for name in self._arguments]

    def __call__(self, inputs: Mapping[str, Array]) -> list[Array]:
        computed = self.program(*self.arguments(inputs))
        results = list(computed) if isinstance(computed, tuple) else [computed]
        for index, array in self._folded.items():
            results.insert(index, array.copy())
        return results


def translated(graph: Graph, inputs: Mapping[str, Array]) -> Translation:
    """Every open size starts as a symbol of its own. Each new start has fewer."""
    replaced: dict[str, str | None] = {}
    while True:
        t = Translation(graph, inputs, OpenSizes(graph, inputs, replaced))
        try:
            try:
                for node in graph.nodes:
                    t.apply(RULES[node.op], node)
            except ShapewiseError:
                # With numbers for sizes it may fold; if not, the error is clearer.
                t.sizes.fix_all()
                raise
        except StartAgain as again:
            replaced |= again.replaced
        else:
            return t
