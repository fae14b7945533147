"""A run of consecutive nodes, compiled as one program."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import shapewise as sw
from shapewise.dialects.elements import Array, element_for
from shapewise.dialects.sizes import UNKNOWN, Shape
from shapewise.onnx.graph import Graph, Node
from shapewise.onnx.translate import RULES, NeedsSizes, Translation, compiled_in

_KEPT_PROGRAMS = 8
"""Each holds its own packed copy of the weights."""


class Segment:
    def __init__(self, graph: Graph, nodes: Sequence[Node], options: Mapping[str, Any]) -> None:
        self.graph, self.nodes, self.options = graph, nodes, options
        made, inside = dict.fromkeys(node.outputs[0] for node in nodes), set(nodes)
        self.results = [
            name for name in made if name in graph.outputs or not inside.issuperset(graph.users.get(name, ()))
        ]
        self.compiled_in = sorted({name for node in nodes for name in compiled_in(graph, node) if name})
        read = (name for node in nodes for name in node.inputs if name not in compiled_in(graph, node))
        self.operands = [name for name in dict.fromkeys(read) if name and name not in made]
        self.needs_sizes = False
        self.programs: dict[Hashable, sw.Program] = {}

    def __call__(self, values: dict[str, Array]) -> None:
        """Read the operands from `values`, which holds all but the constants, and add the results."""
        if not self.results:
            return
        arguments = {name: values[name] for name in self.operands if name in values}
        try:
            program = self._program(arguments, values)
        except NeedsSizes:
            self.needs_sizes = True
            program = self._program(arguments, values)
        results = program(*arguments.values())
        values.update(zip(self.results, results if isinstance(results, tuple) else (results,)))

    def _program(self, arguments: Mapping[str, Array], values: Mapping[str, Array]) -> sw.Program:
        types = {
            name: (element_for(array, name), self._shape(name, array)) for name, array in arguments.items()
        }
        given = {name: values[name] for name in self.compiled_in if name in values}
        key = (*types.items(), *((name, _digest(array)) for name, array in given.items()))
        if (program := self.programs.pop(key, None)) is None:
            translation = Translation(self.graph, self.graph.constants | given)
            for name, (element, shape) in types.items():
                translation.values[name] = translation.argument("input", element, shape)
            program = self._compile(translation)
        self.programs = dict([*self.programs.items(), (key, program)][-_KEPT_PROGRAMS:])
        return program

    def _compile(self, translation: Translation) -> sw.Program:
        for node in self.nodes:
            with node.blamed():
                translation.values[node.outputs[0]] = RULES[node.op](translation, node)
        module = translation.finish(*map(translation.value, self.results))
        return sw.compile(module, constants=translation.weights, **self.options)

    def _shape(self, name: str, array: Array) -> Shape:
        """`?` wherever the model leaves a size open, so that one program serves every batch and length."""
        declared = self.graph.declared.get(name)
        if self.needs_sizes or not self.graph.symbols:
            return array.shape
        if not declared or declared.shape is None or len(declared.shape) != array.ndim:
            return (UNKNOWN,) * (array.ndim - 1) + array.shape[-1:]
        return tuple(
            UNKNOWN if isinstance(said, str) else size for said, size in zip(declared.shape, array.shape)
        )


def _digest(array: Array) -> Hashable:
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
