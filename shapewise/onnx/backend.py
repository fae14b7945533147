"""ONNX's backend interface: check a model, split it into steps, and run them in order."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.onnx.attention import Attention
from shapewise.onnx.files import load_model
from shapewise.onnx.graph import Graph, Node, printable
from shapewise.onnx.quantized import dequantizing_nodes
from shapewise.onnx.segment import Segment
from shapewise.onnx.translate import RULES

_SUPPORTED = {*RULES, "Attention", "DequantizeLinear"}
_OPTIONS = ("backend", "policy", "threads")
_TEST_RUNNER_OPTIONS = ("rtol", "atol")
"""ONNX's test runner hands its tolerances to `prepare`."""


class PreparedModel(base.BackendRep):
    def __init__(self, graph: Graph, options: Mapping[str, Any]) -> None:
        self._graph = graph
        self._outputs = base.namedtupledict("Outputs", graph.outputs)
        self._steps: list[Callable[[dict[str, Array]], None]] = []
        for is_attention, nodes in itertools.groupby(
            _nodes_to_run(graph), lambda node: node.op == "Attention"
        ):
            if is_attention:
                self._steps += [Attention(graph, node, options) for node in nodes]
            else:
                self._steps.append(Segment(graph, list(nodes), options))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take inputs as a list, a dict by name or one array. The outputs go by position or by name."""
        _check_options(kwargs, ())
        given = self._name_inputs(inputs)
        values = dict(given)
        for step in self._steps:
            step(values)
        results = [
            values[name] if name in values else self._graph.constants[name] for name in self._graph.outputs
        ]
        # What passes straight through must not alias the caller's arrays or the model's.
        owned = [*given.values(), *map(self._graph.constants.get, self._graph.outputs)]
        return self._outputs(
            *(np.array(r) if any(np.may_share_memory(r, o) for o in owned) else r for r in results)
        )

    def _name_inputs(self, inputs: Any) -> dict[str, Array]:
        required = [name for name in self._graph.inputs if name not in self._graph.constants]
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(required):
                raise ShapewiseError(f"the model takes the inputs {required}, but {len(arrays)} were given")
            inputs = dict(zip(required, arrays))
        for name in inputs:
            if name not in self._graph.inputs:
                raise ShapewiseError(unknown_name("input", name, map(printable, self._graph.inputs)))
        for name in required:
            if name not in inputs:
                raise ShapewiseError(f"input {name!r} is missing")
        return {name: self._checked(name, np.asarray(array)) for name, array in inputs.items()}

    def _checked(self, name: str, array: Array) -> Array:
        if (declared := self._graph.declared.get(name)) is None:
            raise ShapewiseError(f"input {name!r} is not a tensor")
        if array.dtype != declared.dtype:
            raise ShapewiseError(f"input {name!r} holds {array.dtype}, but the model takes {declared.dtype}")
        if (shape := declared.shape) is not None and (
            len(shape) != array.ndim or any(isinstance(a, int) and a != b for a, b in zip(shape, array.shape))
        ):
            raise ShapewiseError(
                f"input {name!r} has shape {list(array.shape)}, but the model takes {list(shape)}"
            )
        return array


class Backend(base.Backend):
    """Runs models made of attention, products and their glue. The options are those of `sw.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except ShapewiseError:
            return False
        return True

    @classmethod
    def prepare(
        cls, model: onnx.ModelProto | str | os.PathLike[str], device: str = "CPU", **kwargs: Any
    ) -> PreparedModel:
        if isinstance(model, str | os.PathLike):
            model = load_model(Path(model))
        if not isinstance(model, onnx.ModelProto):
            raise ShapewiseError(f"expected a path, or a model from onnx.load, not a {type(model).__name__}")
        if not cls.supports_device(device):
            raise ShapewiseError(f"device {device!r} is not supported, only 'CPU'")
        _check_options(kwargs, _OPTIONS + _TEST_RUNNER_OPTIONS)
        graph = Graph(model)
        if unsupported := sorted({printable(node.op) for node in graph.nodes if node.op not in _SUPPORTED}):
            raise ShapewiseError(
                f"unsupported ONNX op{'s' * (len(unsupported) > 1)}: {', '.join(unsupported)}"
            )
        for name in graph.outputs:
            if name not in graph.producers and name not in graph.constants and name not in graph.inputs:
                raise ShapewiseError(f"nothing defines the output {name!r}")
        return PreparedModel(graph, {name: kwargs[name] for name in _OPTIONS if name in kwargs})

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise ShapewiseError(f"the node takes the inputs {names}, but {len(inputs)} were given")
        arrays = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs))
        described = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(np.asarray(array).dtype), None
            )
            for name, array in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(
            helper.make_graph([node], "node", described, outputs), opset_imports=[opset]
        )
        return cls.prepare(model, device, **kwargs).run(arrays)


def _check_options(given: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise ShapewiseError(unknown_name("option", name, known))


def _nodes_to_run(graph: Graph) -> list[Node]:
    """All but the nodes that dequantize weights, which their products take over."""
    products = [node for node in graph.nodes if node.op == "MatMul" and node.inputs[0] != node.inputs[1]]
    readers: dict[Node, set[Node]] = {}
    for product in products:
        for node, reader in itertools.pairwise([*dequantizing_nodes(graph, product.inputs[1]), product]):
            readers.setdefault(node, set()).add(reader)
    for node in graph.nodes:
        if node in readers or node.op == "DequantizeLinear":
            name = node.outputs[0]
            if name in graph.outputs or set(graph.users.get(name, ())) != readers.get(node, set()):
                raise ShapewiseError(f"{node}: DequantizeLinear may only feed the right operand of MatMul")
        elif node.op != "Attention" and len(node.outputs) != 1:
            raise ShapewiseError(f"{node} must have one output")
    return [node for node in graph.nodes if node not in readers and node.op != "DequantizeLinear"]
