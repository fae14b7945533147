"""One model on its way into one function: the value that each of its names stands for.

As ONNX Runtime does on CPUs, arithmetic on f16 and bf16 runs in f32, and its result stays in f32 for the next
node. It is rounded to the type that the model gives it only where that shows, as at an output.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from shapewise.dialects.elements import I64, Array, element_for
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.signature import entry_function
from shapewise.dialects.sizes import Dim, Shape
from shapewise.dialects.symbols import Symbol
from shapewise.graph import Graph, Tensor
from shapewise.onnx.graph import OnnxGraph, OnnxNode

Value: TypeAlias = Any
"""A tensor; an array, if it is known before the call; or None, for an input that is left out."""
Rule: TypeAlias = Callable[..., Value]

FOLDED = 4096
"""The most elements that folding makes out of a few."""
_NAME_THEIR_TYPES = ("Cast", "CastLike", "DequantizeLinear", "LayerNormalization", "RMSNormalization")


def has_symbols(x: Value) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == object


def is_integer(x: Value) -> bool:
    return x.dtype.kind in "iuO"


def is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype.name in ("float16", "bfloat16")


def widened(x: Value) -> Value:
    return x.astype(np.float32) if is_narrow(x.dtype) else x


class ModelTranslation:
    def __init__(self, graph: OnnxGraph, given: Mapping[str, Array]) -> None:
        """`given` has the inputs' contents at the call at hand."""
        self.builder, self._graph, self._given = Graph(), graph, given
        self.values: dict[str, Value] = {"": None, **graph.constants}
        self.arguments: dict[str, str] = {}
        """The model's name for each argument that is not bound."""
        self.compiled_in: dict[str, Array] = {}
        """The inputs whose contents, and not only their types, went into the function."""
        self._unrounded: dict[str, np.dtype[Any]] = {}
        self._named_sizes: dict[str, int] = {}
        self._recipes: dict[str, tuple[Rule, OnnxNode]] = {}
        """Of the tensors that follow from constants and shapes alone, in case their contents are needed."""
        self._contents: dict[str, Array] = {}

    def declare(self, name: str, dtype: np.dtype[Any], declared: Sequence[int | str], now: Shape) -> None:
        """Make a value an argument. Its shape is as `declared`, and `now` at the call at hand."""
        if dtype.name in ("int4", "uint4", "int2", "uint2"):
            self.values[name] = self.known(name)
            return
        shape: list[int | str | None] = list(declared)
        for axis, (said, size) in enumerate(zip(declared, now)):
            # Exporters also give one name to sizes that differ.
            if isinstance(said, str) and (not said or self._named_sizes.setdefault(said, size) != size):
                shape[axis] = None
        # A model's names may be any text, so not each can name an argument.
        label = name if name.isascii() and name.isidentifier() else f"input.{len(self.arguments)}"
        label += "_" * (label in self.builder.arguments)
        self.values[name] = self.builder.argument(label, shape, element_for(np.empty(0, dtype), name), now)
        self.arguments[label] = name

    def apply(self, rule: Rule, node: OnnxNode) -> None:
        self.builder.location = (str(node), node.number, 1)
        results = self._results(rule, node, [self.values[name] for name in node.inputs])
        is_foreseen = all(
            name in self._recipes or not isinstance(self.values[name], Tensor) for name in node.inputs
        )
        if any(node.outputs[len(results) :]):
            raise ShapewiseError(f"{node} has {len(node.outputs)} outputs, but gives {len(results)}")
        types = [self.dtype(name) for name in node.inputs if name and node.op not in _NAME_THEIR_TYPES]
        like = next((dtype for dtype in types if is_narrow(dtype) or dtype == np.float32), None)
        for name, result in zip(node.outputs, results):
            if name:
                self.values[name] = result
                if is_foreseen and isinstance(result, Tensor):
                    self._recipes[name] = rule, node
                if result.dtype == np.float32 and like is not None:
                    self._unrounded[name] = like

    def _results(self, rule: Rule, node: OnnxNode, operands: Sequence[Value]) -> list[Value]:
        with node.blamed():
            results = rule(self, node, *operands)
        return list(map(_settled, results if isinstance(results, tuple) else (results,)))

    def dtype(self, name: str) -> np.dtype[Any]:
        """The type that the model gives a value."""
        value = self.values[name]
        return np.dtype(np.int64) if has_symbols(value) else self._unrounded.get(name, value.dtype)

    def rounded(self, name: str) -> Value:
        value = self.values[name]
        return value.astype(self._unrounded[name], copy=False) if name in self._unrounded else value

    def known(self, name: str) -> Array:
        """The contents of a value that the function's shapes or weights depend on."""
        if name in self._given:
            return self.compiled_in.setdefault(name, self._given[name].copy())
        if not isinstance(value := self._foreseen(name), np.ndarray):
            raise ShapewiseError(
                f"{name!r} must follow from constants and shapes, or be an input of the model"
            )
        return value

    def _foreseen(self, name: str) -> Value:
        """A tensor with a recipe as an array, worked out from the arrays of its node's inputs.

        Sizes stay symbols through a cast to int32, and through each rule that folds them.
        """
        if name not in self._recipes:
            return self.values.get(name)
        if name not in self._contents:
            rule, node = self._recipes[name]
            operands = list(map(self._foreseen, node.inputs))
            if node.op in ("Cast", "CastLike") and has_symbols(operands[0]) and self.dtype(name) == np.int32:
                return operands[0]
            result = self._results(rule, node, operands)[node.outputs.index(name)]
            self._contents[name] = self._evaluated(name, operands) if isinstance(result, Tensor) else result
        return self._contents[name]

    def _evaluated(self, name: str, operands: Sequence[Value]) -> Array:
        """On the sizes of the call at hand, by the reference."""
        from shapewise.runtime.reference import evaluate

        (rule, node), alone = self._recipes[name], ModelTranslation(self._graph, {})
        for source, x in zip(node.inputs, operands):
            x = np.vectorize(self.number, [np.int64])(x) if has_symbols(x) else x
            alone.values[source] = x if x is None else x.astype(self.dtype(source), copy=False)
        alone.apply(rule, node)
        traced = alone.builder.finish([alone.tensor(alone.values[name])])
        return evaluate(entry_function(traced.module), list(traced.constants.values()))[0]

    def size_list(self, node: OnnxNode, index: int, attribute: str) -> list[Dim]:
        """A list that older opsets give as an attribute, and newer ones as an input."""
        if not node.input(index):
            return node.attributes.get(attribute, [])
        if not is_integer(array := self.known(node.input(index))) or array.ndim > 1:
            raise ShapewiseError(f"{attribute} must be a list of integers")
        return [self.builder.size(size) for size in array.reshape(-1).tolist()]

    def integers(self, node: OnnxNode, index: int, attribute: str) -> list[int]:
        return list(map(self.number, self.size_list(node, index, attribute)))

    def number(self, size: Dim) -> int:
        """A size as a number. Each other value will get a program of its own."""
        return self.builder.sizes.fixed(size)

    def tensor(self, x: Value) -> Value:
        if x is None or isinstance(x, Tensor):
            return x
        if has_symbols(x):
            sizes = [self.builder.constant(self.builder.size(size)).astype(I64) for size in x.flat]
            return np.stack(sizes).reshape(x.shape)
        element_for(x, "operand")
        if x.size == 1:
            # As a number in the IR, it is built once however often the model repeats it.
            return self.builder.constant(x.reshape(())).reshape(x.shape)
        return self.builder.constant(x, copy=False)

    def wide(self, x: Value) -> Value:
        return None if x is None else self.tensor(widened(x))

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
