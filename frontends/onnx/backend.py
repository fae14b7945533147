"""ONNX's backend interface: check a model and its inputs, and find the program that serves them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import onnx
from onnx import helper
from onnx.backend import base
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.onnx.files import load_model
from shapewise.onnx.graph import Graph, Node, printable
from shapewise.onnx.program import ModelProgram, translated
from shapewise.onnx.rules import RULES
from shapewise.onnx.weights import pack_weights
from shapewise.runtime.calls.program import Traced
from shapewise.runtime.calls.variants import remember

if TYPE_CHECKING:
    from shapewise.runtime.native import KernelTime

_OPTIONS = ("backend", "policy", "threads")
_TEST_RUNNER_OPTIONS = ("rtol", "atol")
"""ONNX's test runner hands its tolerances to `prepare`."""
_KEPT_PROGRAMS = 16
_NAMED_PLACES = 3


class PreparedModel(base.BackendRep):
    def __init__(self, graph: Graph, options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._outputs = base.namedtupledict("Outputs", graph.outputs)
        self._programs: list[ModelProgram] = []
        self._by_shapes: dict[object, ModelProgram] = {}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take inputs as a list, a dict by name or one array. The outputs go by position or by name."""
        _check_options(kwargs, ())
        given = self._name_inputs(inputs)
        return self._outputs(*self._program(given)(given))

    def profile(self, inputs: Any) -> list["KernelTime"]:
        """As `Program.profile`. A kernel's location is a node of the model."""
        program = self._program(given := self._name_inputs(inputs))
        return program.program.profile(*program.arguments(given))

    def traced(self, inputs: Any) -> tuple[Traced, dict[str, Array]]:
        """The model as IR with its bound weights, and the arrays of this call by their arguments' names.

        Every output is a result, and packed weights are `PanelArray`s, as `program_of` takes them.
        The IR is right for the shapes of these inputs; other shapes may need other IR.
        """
        given = self._name_inputs(inputs)
        for name, array in given.items():
            self._check(name, array)
        t = translated(self._graph, given)
        arrays = {label: given[name] for label, name in zip(t.builder.arguments, t.arguments)}
        return t.builder.finish([t.tensor(t.values[name]) for name in self._graph.outputs]), arrays

    def _program(self, inputs: Mapping[str, Array]) -> ModelProgram:
        key = tuple((name, array.shape, array.dtype) for name, array in inputs.items())
        if (program := self._by_shapes.get(key)) and program.has_contents(inputs):
            return program
        for name, array in inputs.items():
            self._check(name, array)
        program = next((p for p in self._programs if p.sizes.serve(inputs) and p.has_contents(inputs)), None)
        if program is None:
            program = ModelProgram(self._graph, inputs, self._options)
            self._programs, self._by_shapes = [program, *self._programs][:_KEPT_PROGRAMS], {}
        return remember(self._by_shapes, key, program)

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
        return {name: np.asarray(array) for name, array in inputs.items()}

    def _check(self, name: str, array: Array) -> None:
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


class Backend(base.Backend):
    """Runs a whole model as one program. The options are those of `sw.compile`."""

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
        _check_ops(graph.nodes)
        for name in graph.outputs:
            if name not in graph.producers and name not in graph.constants and name not in graph.inputs:
                raise ShapewiseError(f"nothing defines the output {name!r}")
        pack_weights(graph)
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
                name, helper.np_dtype_to_tensor_dtype(np.asarray(array).dtype), np.shape(array)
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


def _check_ops(nodes: Sequence[Node]) -> None:
    missing: dict[str, list[Node]] = {}
    for node in nodes:
        if node.op not in RULES:
            missing.setdefault(printable(node.op), []).append(node)

    def places(found: list[Node]) -> str:
        named = ", ".join(f"node {node.number} {node.name!r}" for node in found[:_NAMED_PLACES])
        return named + f" and {len(found) - _NAMED_PLACES} more" * (len(found) > _NAMED_PLACES)

    if missing:
        ops = sorted(missing)
        where = "; ".join(f"{op} at {places(missing[op])}" for op in ops)
        raise ShapewiseError(f"unsupported ONNX op{'s' * (len(ops) > 1)}: {', '.join(ops)} ({where})")
