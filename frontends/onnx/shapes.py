"""The shape of every value in a whole model.

Exporters compute shapes with Shape, Gather and Concat nodes, which ONNX's own inference follows only
in part. So the model is walked twice, with two trial values for its open sizes, and that arithmetic is
carried out on the way. A size on which the two walks differ is `?`.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from shapewise import graph as building
from shapewise.dialects.elements import Array, Element, element_for
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import UNKNOWN, Shape
from shapewise.onnx.graph import NBITS, Declared, Graph, Node, declared_type

_TRIAL_SIZES = (32, 64)
_SMALL = 256
"""The most elements that a value may have for its contents to be followed."""
_INFERENCE_ERRORS = (
    onnx.defs.SchemaError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    ValueError,
)
_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Where", "And", "Or", "Min", "Max"}
_EVALUATED = _BROADCASTING | {
    *("Shape", "Size", "Gather", "Slice", "Concat", "Split", "Squeeze", "Unsqueeze", "Reshape", "Expand"),
    *("Identity", "Cast", "CastLike", "ConstantOfShape", "Range", "Transpose", "ReduceProd", "Equal", "Less"),
    *("Greater", "Not", "Neg", "Mod", "Floor", "Ceil", "Sqrt", "Pow", "Reciprocal"),
}


@dataclass(frozen=True)
class Typed:
    element: Element
    shape: Shape

    def argument(self, builder: building.Graph, name: str) -> building.Tensor:
        return builder.argument(
            name, [None if size is UNKNOWN else size for size in self.shape], self.element
        )


class ModelShapes:
    def __init__(self, graph: Graph, fixed: Mapping[str, int]) -> None:
        self._walks = [_Walk(graph, fixed, size) for size in _TRIAL_SIZES]
        self._graph, self._fixed = graph, fixed

    @cached_property
    def _apart(self) -> "_Walk":
        return _Walk(self._graph, self._fixed, _TRIAL_SIZES[0], apart=True)

    def always_equal(self, first: str, second: str, axis: int) -> bool:
        """Whether two values have one size on an axis, even when all the open sizes differ."""
        a, b = self._apart.shape(first), self._apart.shape(second)
        return bool(a and b and isinstance(a[axis], int) and a[axis] == b[axis])

    def shape(self, name: str) -> Shape | None:
        first, second = (walk.shape(name) for walk in self._walks)
        if first is None or second is None or len(first) != len(second):
            return None
        return tuple(a if a == b and isinstance(a, int) else UNKNOWN for a, b in zip(first, second))

    def tensor(self, name: str) -> Typed:
        if (shape := self.shape(name)) is None:
            raise ShapewiseError("the shape of an operand cannot be inferred")
        return Typed(element_for(np.empty(0, self._walks[0].types[name].dtype), "operand"), shape)

    def number(self, name: str) -> float | None:
        """The value of a one-element tensor that is the same for all inputs."""
        first, second = (walk.contents.get(name) for walk in self._walks)
        if first is None or second is None or first.size != 1 or first.dtype.kind in "OSUc":
            return None
        return float(first.item()) if np.array_equal(first, second) else None


class _Walk:
    def __init__(self, graph: Graph, fixed: Mapping[str, int], trial_size: int, apart: bool = False) -> None:
        self.graph, self.fixed = graph, dict(fixed)
        self.trial_sizes = itertools.count(trial_size, int(apart))
        self.contents = {name: array for name, array in graph.constants.items() if array.size <= _SMALL}
        self.types = {name: Declared(array.dtype, array.shape) for name, array in graph.constants.items()}
        for name in graph.declared.keys() & graph.inputs - graph.constants.keys():
            self.types[name] = self._sized(graph.declared[name])
        for node in graph.nodes:
            inferred = self._infer(node)
            for name in filter(None, node.outputs):
                if name in inferred and (inferred[name].shape is not None or name not in graph.declared):
                    self.types[name] = inferred[name]
                elif name in graph.declared:
                    self.types[name] = self._sized(graph.declared[name])
            if node.op in _EVALUATED:
                self._evaluate(node)

    def shape(self, name: str) -> Shape | None:
        return self.types[name].shape if name in self.types else None

    def _sized(self, declared: Declared) -> Declared:
        def size(symbol: str) -> int:
            # A name such as "past_length + 1" stands for the sum of two lengths.
            if symbol in self.fixed:
                return self.fixed[symbol]
            if "+" in symbol:
                return sum(size(term.strip()) for term in symbol.split("+"))
            return self.fixed.setdefault(symbol, next(self.trial_sizes)) if symbol else next(self.trial_sizes)

        shape = declared.shape and tuple(size(s) if isinstance(s, str) else s for s in declared.shape)
        return Declared(declared.dtype, shape)

    def _infer(self, node: Node) -> dict[str, Declared]:
        names = [name for name in node.inputs if name]
        if not all(name in self.types for name in names):
            return {}
        if (
            node.op == NBITS
            and (shape := self.shape(node.input(0)))
            and isinstance(n := node.attributes.get("N"), int)
        ):
            return dict.fromkeys(node.outputs, Declared(self.types[names[0]].dtype, (*shape[:-1], n)))
        types = {name: _proto(self.types[name]) for name in names}
        contents = {
            name: numpy_helper.from_array(self.contents[name]) for name in names if name in self.contents
        }
        try:
            schema = onnx.defs.get_schema(node.op, node.opset)
            opsets = [helper.make_opsetid("", node.opset)]
            found = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, contents, None, opsets)
        except _INFERENCE_ERRORS:
            return self._loosely_broadcast(node) if node.op in _BROADCASTING else {}
        return {name: known for name, proto in found.items() if (known := declared_type(proto))}

    def _loosely_broadcast(self, node: Node) -> dict[str, Declared]:
        """Trial sizes can break a relation that the model relies on, such as total = past + new."""
        shapes = [self.shape(name) or () for name in node.inputs]
        axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
        shape = [max(sizes) if all(isinstance(size, int) for size in sizes) else "" for sizes in axes]
        return {node.outputs[0]: Declared(self.types[node.inputs[-1]].dtype, tuple(reversed(shape)))}

    def _evaluate(self, node: Node) -> None:
        feeds: dict[str, Array] = {}
        for name in filter(None, node.inputs):
            if name in self.contents:
                feeds[name] = self.contents[name]
            elif node.op in ("Shape", "Size") and math.isfinite(self._size(name)):
                feeds[name] = np.broadcast_to(np.False_, self.shape(name) or ())
            else:
                return
        if any(self._size(name) > _SMALL for name in node.outputs):
            return
        # As a graph, since the evaluator takes a lone node to be of the newest opset.
        inputs, outputs = (
            [helper.make_empty_tensor_value_info(name) for name in names] for names in (feeds, node.outputs)
        )
        graph = helper.make_graph([node.proto], "node", inputs, outputs)
        try:
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(graph, opsets={"": node.opset}).run(None, feeds)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
            return  # The contents stay unknown, and whatever needs them is listed as left out.
        self.contents.update(zip(node.outputs, map(np.asarray, results)))

    def _size(self, name: str) -> float:
        shape = self.shape(name)
        return math.prod(shape) if shape is not None and all(isinstance(s, int) for s in shape) else math.inf


def _proto(declared: Declared) -> onnx.TypeProto:
    shape = None if declared.shape is None else [s if isinstance(s, int) else None for s in declared.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(declared.dtype), shape)
