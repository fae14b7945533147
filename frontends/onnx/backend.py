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
from shapewise.dialects.errors import ShapewiseError, printable, unknown_name
from shapewise.graph.repeats import outline_repeats
from shapewise.machine.memory import collecting_seldom
from shapewise.onnx.files import load_model
from shapewise.onnx.graph import OnnxGraph, OnnxNode
from shapewise.onnx.rules import RULES
from shapewise.onnx.translation import ModelTranslation
from shapewise.onnx.weights import fold_constants, pack_weights
from shapewise.runtime.calls.program import Traced, dispatcher_of
from shapewise.runtime.calls.variants import remember

if TYPE_CHECKING:
    from shapewise.runtime.native import KernelTime

_OPTIONS = ("backend", "policy", "threads")
_TEST_RUNNER_OPTIONS = ("rtol", "atol")
"""ONNX's test runner hands its tolerances to `prepare`."""
_KEPT_PROGRAMS = 16
_NAMED_PLACES = 3


@collecting_seldom()
def _translated(graph: OnnxGraph, inputs: Mapping[str, Array]) -> tuple[Traced, ModelTranslation]:
    t = ModelTranslation(graph, inputs)
    for name, array in inputs.items():
        if (declared := graph.declared.get(name)) is None:
            raise ShapewiseError(f"input {name!r} is not a tensor")
        if array.dtype != declared.dtype:
            raise ShapewiseError(f"input {name!r} holds {array.dtype}, but the model takes {declared.dtype}")
        shape = ("",) * (array.ndim - 1) + array.shape[-1:] if declared.shape is None else declared.shape
        if len(shape) != array.ndim or any(isinstance(a, int) and a != b for a, b in zip(shape, array.shape)):
            raise ShapewiseError(
                f"input {name!r} has shape {list(array.shape)}, but the model takes {list(shape)}"
            )
        t.declare(name, array.dtype, shape, array.shape)
    for node in graph.nodes:
        t.apply(RULES[node.op], node)
    traced = t.builder.finish([t.tensor(t.rounded(name)) for name in graph.outputs])
    outline_repeats(traced.module)
    return traced, t


class _Program:
    """The whole model, for every call of which its translation's assumptions hold."""

    def __init__(self, graph: OnnxGraph, inputs: Mapping[str, Array], options: Mapping[str, Any]) -> None:
        traced, t = _translated(graph, inputs)
        self.dispatcher = dispatcher_of(traced, **options)
        self.names, self._guards, self._compiled_in = list(t.arguments.values()), traced.guards, t.compiled_in
        # The dispatcher checks the sizes that the model declares, but a rank or a last size may be left open.
        self._undeclared = [name for name in inputs if graph.declared[name].shape is None]
        self._kinds = self._kinds_of(inputs)

    def _kinds_of(self, inputs: Mapping[str, Array]) -> object:
        kinds = {name: (array.dtype, array.ndim) for name, array in inputs.items()}
        return kinds, [inputs[name].shape[-1:] for name in self._undeclared if name in inputs]

    def takes_shapes(self, inputs: Mapping[str, Array]) -> bool:
        return self._kinds_of(inputs) == self._kinds and self._guards.hold(
            [inputs[n].shape for n in self.names]
        )

    def takes_contents(self, inputs: Mapping[str, Array]) -> bool:
        return all(np.array_equal(inputs[name], array) for name, array in self._compiled_in.items())


class PreparedModel(base.BackendRep):
    def __init__(self, graph: OnnxGraph, options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._required = [name for name in graph.inputs if name not in graph.constants]
        self._outputs = base.namedtupledict("Outputs", graph.outputs)
        self._programs: list[_Program] = []
        self._by_shapes: dict[object, _Program] = {}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take inputs as a list, a dict by name or one array. The outputs go by position or by name."""
        _check_options(kwargs, ())
        program, arrays = self._call(inputs)
        return self._outputs(*program.dispatcher(arrays))

    def profile(self, inputs: Any) -> list["KernelTime"]:
        """As `Program.profile`. A kernel's location is a node of the model."""
        program, arrays = self._call(inputs)
        return program.dispatcher.profile(arrays)

    def traced(self, inputs: Any) -> tuple[Traced, dict[str, Array]]:
        """The model as IR with its bound weights, and the arrays of this call by their arguments' names.

        Packed weights are `PanelArray`s, as `dispatcher_of` takes them. Other shapes may need other IR.
        """
        traced, t = _translated(self._graph, given := self._named(inputs))
        return traced, {label: given[name] for label, name in t.arguments.items()}

    def _call(self, inputs: Any) -> tuple[_Program, tuple[Array, ...]]:
        given = self._named(inputs)
        key = tuple([(name, array.shape, array.dtype) for name, array in given.items()])
        program = self._by_shapes.get(key)
        if not (program and program.takes_contents(given)):
            program = next(
                (p for p in self._programs if p.takes_shapes(given) and p.takes_contents(given)), None
            )
            if program is None:
                program = _Program(self._graph, given, self._options)
                self._programs, self._by_shapes = [program, *self._programs][:_KEPT_PROGRAMS], {}
            remember(self._by_shapes, key, program)
        return program, tuple([given[name] for name in program.names])

    def _named(self, inputs: Any) -> dict[str, Array]:
        required = self._required
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(required):
                raise ShapewiseError(f"the model takes the inputs {required}, but {len(arrays)} were given")
            inputs = dict(zip(required, arrays))
        for name in inputs.keys() - self._graph.inputs:
            raise ShapewiseError(unknown_name("input", name, self._graph.inputs))
        for name in required:
            if name not in inputs:
                raise ShapewiseError(f"input {name!r} is missing")
        return {name: np.asarray(array) for name, array in inputs.items()}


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
        graph = OnnxGraph(model)
        _check_ops(graph.nodes)
        fold_constants(graph)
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


def _check_ops(nodes: Sequence[OnnxNode]) -> None:
    missing: dict[str, list[OnnxNode]] = {}
    for node in nodes:
        if node.op not in RULES:
            missing.setdefault(printable(node.op), []).append(node)

    def places(found: list[OnnxNode]) -> str:
        named = ", ".join(f"node {node.number} {node.name!r}" for node in found[:_NAMED_PLACES])
        return f"{named} and {len(found) - _NAMED_PLACES} more" if found[_NAMED_PLACES:] else named

    if missing:
        ops = sorted(missing)
        where = "; ".join(f"{op} at {places(missing[op])}" for op in ops)
        raise ShapewiseError(f"unsupported ONNX op{'s' if ops[1:] else ''}: {', '.join(ops)} ({where})")
