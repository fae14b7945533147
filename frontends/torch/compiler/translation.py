"""Nodes on their way into one function: the tensor or the size that each stands for."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

import torch
from shapewise.dialects.elements import BF16, BOOL, F16, F32, I8, I16, I32, I64, U8, Array, Element
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import Dim, Shape
from shapewise.graph import Graph, Tensor
from shapewise.torch.compiler.nodes import fake, is_item, place_of
from shapewise.torch.tensors import borrowed_array
from torch import fx
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod

Rule: TypeAlias = Callable[..., Any]
"""Takes the translation and then the op's arguments, as its schema names them."""

_ELEMENTS = {
    **{torch.float32: F32, torch.float16: F16, torch.bfloat16: BF16, torch.bool: BOOL},
    **{torch.int64: I64, torch.int32: I32, torch.int16: I16, torch.int8: I8, torch.uint8: U8},
}


def element_for(dtype: torch.dtype) -> Element:
    if dtype not in _ELEMENTS:
        raise ShapewiseError(f"shapewise has no {dtype}")
    return _ELEMENTS[dtype]


def _element(tensor: torch.Tensor) -> Element:
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        raise ShapewiseError(
            f"shapewise takes dense tensors on the CPU, not {tensor.layout} on {tensor.device}"
        )
    if tensor.is_neg():
        raise ShapewiseError("shapewise reads no view that is negated lazily")
    return element_for(tensor.dtype)


class Translation:
    """Whatever a node reads that has not been translated becomes an argument."""

    node: fx.Node
    """The one whose rule is running."""

    def __init__(self, sizes: Mapping[Any, fx.Node]) -> None:
        self.builder, self._size_nodes = Graph(), sizes
        self.values: dict[fx.Node, Any] = {}
        self.sources: dict[fx.Node, Callable[[Any], Array]] = {}
        """For each argument, the node that it is made from at a call, and how."""
        self._sizes: dict[Any, Dim] = {}

    def apply(self, rule: Rule, node: fx.Node) -> None:
        self.node, self.builder.location = node, place_of(node)
        results = rule(self, *fx.map_arg(node.args, self.value), **fx.map_arg(node.kwargs, self.value))
        if isinstance(wanted := fake(node), torch.Tensor):
            self.values[node] = self._like(results, wanted)
        for item in filter(is_item, node.users):
            if item.users:
                self.values[item] = self._like(results[item.args[1]], fake(item))

    def _like(self, result: Tensor, wanted: torch.Tensor) -> Tensor:
        """With the type that PyTorch gives it, and its form of each size."""
        return result.astype(_element(wanted)).reshape(self.shape_of(wanted))

    def value(self, node: fx.Node) -> Any:
        if node not in self.values:
            if isinstance(given := fake(node), torch.SymInt):
                return self.size(given)
            if not isinstance(given, torch.Tensor):
                raise ShapewiseError(f"its argument {node.name} is a number that only the call knows")
            self.values[node] = self._argument(node, given)
        return self.values[node]

    @property
    def shape(self) -> Shape:
        """That of the present node's result."""
        return self.shape_of(fake(self.node))

    @property
    def element(self) -> Element:
        return _element(fake(self.node))

    def shape_of(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self.size, tensor.shape))

    def size(self, size: Any) -> Dim:
        formula = _formula(size)
        if formula in self._sizes:
            return self._sizes[formula]
        if isinstance(formula, int) or formula.is_Integer:
            return int(formula)
        if formula.is_Add or formula.is_Mul:
            return (sum if formula.is_Add else math.prod)(map(self.size, formula.args))
        if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
            return math.prod([self.size(formula.base)] * int(formula.exp))
        if isinstance(formula, FloorDiv | Mod | PythonMod) and formula.args[1].is_Integer:
            quotient, remainder = divmod(self.size(formula.args[0]), int(formula.args[1]))
            return quotient if isinstance(formula, FloorDiv) else remainder
        if formula not in self._size_nodes or not formula.is_nonnegative:
            raise ShapewiseError(f"it depends on the integer {formula}, which is no size of an input")
        # A program reads sizes from shapes, so this one comes as the length of an array.
        self.sources[self._size_nodes[formula]] = lambda length: np.empty(length, U8.dtype)
        (self._sizes[formula],) = self.builder.argument(str(formula), [str(formula)], U8).shape
        return self._sizes[formula]

    def _argument(self, node: fx.Node, given: torch.Tensor) -> Tensor:
        formulas = list(map(_formula, given.shape))
        sizes = [int(f) if isinstance(f, int) or f.is_Integer else str(f) for f in formulas]
        argument = self.builder.argument(node.name, sizes, _element(given))
        self.sources[node] = borrowed_array
        for formula, size in zip(formulas, argument.shape):
            try:
                if getattr(formula, "is_Symbol", False):
                    self._sizes[formula] = size
                self.size(formula)
            except ShapewiseError:  # no polynomial in the inputs' sizes, so a size of its own
                self._sizes[formula] = size
        return argument.reshape(self.shape_of(given))

    def tensor(self, x: Any, element: Element) -> Tensor:
        """A tensor, a size or a number, as a tensor of this type."""
        if isinstance(x, complex):
            raise ShapewiseError("shapewise has no complex numbers")
        if isinstance(x, int | float):
            return self.builder.literal(rounded(x, element), element, False)
        return self.builder.constant(x).astype(element)


def rounded(number: float, element: Element) -> Any:
    """A Python number as that type holds it. Integers wrap."""
    with np.errstate(all="ignore"):
        return np.array(number).astype(element.dtype).item()


def _formula(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size
