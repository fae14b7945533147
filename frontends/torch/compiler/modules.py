"""A whole module as one program, for the commands. Its ops have the same rules as under `torch.compile`."""

import inspect
import logging
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import torch
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.runtime.calls.program import Traced
from shapewise.torch.compiler.decomposition import decompose
from shapewise.torch.compiler.nodes import place_of
from shapewise.torch.compiler.partition import obstacles
from shapewise.torch.compiler.segment import finished, translation_of
from shapewise.torch.tensors import as_array, as_tensor
from torch import fx, nn
from torch._functorch.aot_autograd import aot_export_joint_simple
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_LIBRARIES = (str(Path(torch.__file__).parent), __file__)


class ModuleFunction:
    """A module in eval mode, as a function of arrays that is traced as a jitted one is."""

    def __init__(self, module: nn.Module, example: Any) -> None:
        self.module, self.signature = module.eval(), inspect.signature(module.forward)
        self.example = tree_map_only(torch.Tensor, as_array, example)

    @classmethod
    def of_kernelbench(cls, defined: Mapping[str, Any]) -> "ModuleFunction":
        torch.manual_seed(0)
        return cls(defined["Model"](*defined["get_init_inputs"]()), defined["get_inputs"]())

    def traced(self, /, *args: Any, **kwargs: Any) -> tuple[Traced, dict[str, Array]]:
        """The program, with the module's own tensors as constants, and the arrays of this call by name."""
        given, state = {}, _state_of(self.module)
        for name, value in self.signature.bind(*args, **kwargs).arguments.items():
            arrays = [x for x in tree_leaves(value) if isinstance(x, np.ndarray)]
            given |= {name if x is value else f"{name}.{at}": x for at, x in enumerate(arrays)}
        # An argument may have the name of a parameter.
        held = {f"self.{name}" if name in given else name: tensor for name, tensor in state.items()}

        def forward(*tensors: torch.Tensor) -> list[torch.Tensor]:
            # On copies, so that the graph updates no input, and no result is a view of one.
            copies = (x.clone() for x in tensors)
            own = dict(zip(state, copies))
            call = self.signature.bind(*args, **kwargs)
            for name, value in call.arguments.items():
                call.arguments[name] = tree_map_only(np.ndarray, lambda _: next(copies), value)
            with _NotingLines():
                results = torch.func.functional_call(self.module, own, call.args, call.kwargs)
            return [x.clone() for x in tree_leaves(results) if isinstance(x, torch.Tensor)]

        traced = _graph_of(forward, [*held.values(), *(as_tensor(x.copy("K")) for x in given.values())])
        for node, name in zip(traced.graph.find_nodes(op="placeholder"), [*held, *given], strict=True):
            node.name = name
        held |= {
            node.name: getattr(traced, node.target)
            for node in traced.graph.find_nodes(op="get_attr", sort=False)
        }
        t = translation_of(_native_nodes(traced.graph), {})
        program = finished(t, list(map(t.value, tree_leaves(traced.graph.output_node().args))))
        used = [node.name for node in t.sources]
        constants = {name: as_array(held[name]) for name in used if name in held}
        arrays = {name: given[name] for name in used if name in given}
        return program._replace(constants=program.constants | constants), arrays


def _state_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers, and the tensors that are plain attributes."""
    plain = {
        f"{path}.{name}".removeprefix("."): value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, torch.Tensor)
    }
    return dict(module.named_parameters()) | dict(module.named_buffers()) | plain


def _graph_of(function: Any, tensors: list[torch.Tensor]) -> fx.GraphModule:
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    # PyTorch would log the traceback of an op that refuses its operands, besides raising the error.
    quiet = mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)
    with torch.no_grad(), fx.traceback.preserve_node_meta(), quiet:
        fakes = tuple(mode.from_tensor(x.detach()) for x in tensors)
        return aot_export_joint_simple(function, fakes, trace_joint=False)


def _native_nodes(graph: fx.Graph) -> list[fx.Node]:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        graph.erase_node(node)  # `x.to(device)` leaves one, which held when it was traced
    graph.eliminate_dead_code()
    decompose(graph)
    for node, reason in (reasons := obstacles(graph)).items():
        if reason:
            place = ":".join(map(str, place_of(node) or ()))
            raise ShapewiseError(f"{node.target} would stay in PyTorch: {reason}", place)
    return list(reasons)


class _NotingLines(TorchFunctionMode):
    """Gives each op the line of the model that called it. Under a mode, PyTorch takes no fused layers."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frames = (
            (frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe())
        )
        file, line = next(place for place in frames if not place[0].startswith(_LIBRARIES))
        fx.traceback.set_stack_trace([f'File "{file}", line {line}'])
        return function(*args, **kwargs or {})
