"""One model on its way into one function: the value that each of its names stands for."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from shapewise import graph as builder
from shapewise.dialects.elements import I64, Array, element_for
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import Dim, Shape
from shapewise.dialects.symbols import Symbol
from shapewise.graph import Tensor
from shapewise.onnx.graph import Graph, Node
from shapewise.onnx.sizes import OpenSizes

Value: TypeAlias = Any
"""A tensor; an array, if it is known before the call; or None, for an input that is left out."""
Rule: TypeAlias = Callable[..., Value]

FOLDED = 4096
"""The most elements that folding makes out of a few."""
_SUB_BYTE = ("int4", "uint4", "int2", "uint2")


def has_symbols(x: Value) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == object


def is_integer(x: Value) -> bool:
    return x.dtype.kind in "iuO"


class Translation:
    def __init__(self, graph: Graph, inputs: Mapping[str, Array], sizes: OpenSizes) -> None:
        self.graph, self.sizes, self._inputs = graph, sizes, inputs
        self.builder = builder.Graph()
        self.values: dict[str, Value] = {"": None, **graph.constants}
        self.arguments: list[str] = []
        self.compiled_in: dict[str, Array] = {}
        """The inputs whose contents, and not only their types, went into the function."""
        for name, array in inputs.items():
            if array.dtype.name in _SUB_BYTE:
                self.values[name] = self.known(name)
                continue
            # A model's names may be any text, so they name no argument.
            label = name if name.isascii() and name.isidentifier() else f"input.{len(self.arguments)}"
            self.values[name] = self.builder.argument(label, sizes.shapes[name], element_for(array, name))
            self.arguments.append(name)

    def apply(self, rule: Rule, node: Node) -> None:
        self.builder.location = (str(node), node.number, 1)
        with node.blamed(), np.errstate(all="ignore"):
            try:
                results = rule(self, node, *(self.values[name] for name in node.inputs))
            except (ValueError, IndexError, TypeError, ArithmeticError) as error:
                # NumPy refuses what it folds, as the builder does what it traces.
                raise ShapewiseError(f"its inputs do not fit it: {error}") from None
        results = results if isinstance(results, tuple) else (results,)
        if any(node.outputs[len(results) :]):
            raise ShapewiseError(f"{node} has {len(node.outputs)} outputs, but gives {len(results)}")
        self.values.update((name, _settled(x)) for name, x in zip(node.outputs, results) if name)

    def known(self, name: str) -> Array:
        """The contents of a value that the function's shapes or weights depend on."""
        if name in self._inputs:
            return self.compiled_in.setdefault(name, self._inputs[name].copy())
        if isinstance(value := self.values[name], Tensor):
            raise ShapewiseError(
                f"{name!r} must follow from constants and shapes, or be an input of the model"
            )
        return value

    def number(self, name: str) -> float | None:
        """The value of a constant that has one element."""
        value = self.values[name]
        is_number = isinstance(value, np.ndarray) and value.size == 1 and not has_symbols(value)
        return float(value.item()) if is_number else None

    def size_list(self, node: Node, index: int, attribute: str) -> list[Dim] | None:
        """A list that older opsets give as an attribute, and newer ones as an input."""
        if not node.input(index):
            return node.attributes.get(attribute)
        if not is_integer(array := self.known(node.input(index))) or array.ndim > 1:
            raise ShapewiseError(f"{attribute} must be a list of integers")
        return [self.builder.size(size) for size in array.reshape(-1).tolist()]

    def integers(self, node: Node, index: int, attribute: str) -> list[int] | None:
        sizes = self.size_list(node, index, attribute)
        return sizes and [self.sizes.number(size) for size in sizes]

    def tensor(self, x: Value) -> Value:
        if isinstance(x, Tensor):
            return x
        if has_symbols(x):
            sizes = [self.builder.constant(self.builder.size(size)).astype(I64) for size in x.flat]
            return np.stack(sizes).reshape(x.shape)
        element_for(x, "operand")
        if x.size == 1:
            # As a number in the IR, it is built once however often the model repeats it.
            return self.builder.constant(x.reshape(())).reshape(x.shape)
        return self.builder.constant(x, copy=False)

    def count(self, length: Dim, start: Dim = 0) -> Tensor:
        return self.builder.iota(start, length)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        is_small = all(isinstance(size, int) for size in shape) and math.prod(shape) <= FOLDED
        return np.broadcast_to(x if is_small else self.tensor(x), shape)


def _settled(value: Value) -> Value:
    """NumPy's scalars as arrays, and sizes that are all numbers as plain ones."""
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    if has_symbols(array) and not any(isinstance(size, Symbol) for size in array.flat):
        is_truth = array.size and isinstance(array.flat[0], bool | np.bool_)
        return array.astype(bool if is_truth else np.int64)
    return array
