"""A whole module as one program, for the commands. Its ops have the same rules as under `torch.compile`."""

import inspect
import traceback
from collections.abc import Mapping
from contextlib import ExitStack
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
from torch._export.utils import _compiling_state_context
from torch._functorch.aot_autograd import aot_export_joint_simple
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_PYTORCH = f"{Path(torch.__file__).parent}/"


class ModuleFunction:
    """A module in eval mode, as a function of arrays that is traced as a jitted one is."""

    def __init__(self, module: nn.Module, example: Any) -> None:
        self.module, self.signature = module.eval(), inspect.signature(module.forward)
        self.example = example if torch.is_tensor(example) else tree_map_only(torch.Tensor, as_array, example)

    @classmethod
    def of_kernelbench(cls, defined: Mapping[str, Any]) -> "ModuleFunction":
        torch.manual_seed(0)
        return cls(defined["Model"](*defined["get_init_inputs"]()), defined["get_inputs"]())

    def traced(self, /, *args: Any, **kwargs: Any) -> tuple[Traced, dict[str, Array]]:
        """The program, with the module's own tensors as constants, and the arrays of this call by name."""
        given, state = dict[str, Array](), _state_of(self.module)
        for name, value in self.signature.bind(*args, **kwargs).arguments.items():
            leaves = [x for x in tree_leaves(value) if isinstance(x, np.ndarray)]
            given |= {name if x is value else f"{name}.{at}": x for at, x in enumerate(leaves)}
        # An argument may have the name of a parameter.
        held = {f"self.{name}" if name in given else name: tensor for name, tensor in state.items()}

        def forward(*tensors: torch.Tensor) -> list[torch.Tensor]:
            # On copies, so that the graph updates no input, and no result is a view of one.
            copies = (x.clone() for x in tensors)
            own = dict(zip(state, copies))
            call = self.signature.bind(*args, **kwargs)
            for name, value in call.arguments.items():
                call.arguments[name] = tree_map_only(np.ndarray, lambda _: next(copies), value)
            with _NotingLines(), ExitStack() as undone:
                for part in self.module.modules():  # or it could keep a traced tensor for the next size
                    undone.enter_context(mock.patch.dict(vars(part)))
                results = torch.func.functional_call(self.module, own, call.args, call.kwargs)
            return [x.clone() for x in tree_leaves(results) if isinstance(x, torch.Tensor)]

        traced = _graph_of(forward, [*held.values(), *(as_tensor(x.copy("K")) for x in given.values())])
        for node, name in zip(traced.graph.find_nodes(op="placeholder"), [*held, *given], strict=True):
            node.name = name
        held |= {x.name: getattr(traced, x.target) for x in traced.graph.nodes if x.op == "get_attr"}
        if not (results := tree_leaves(traced.graph.output_node().args)):
            raise ShapewiseError("the module returns no tensor")
        t = translation_of(_native_nodes(traced.graph), {})
        program = finished(t, list(map(t.value, results)))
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


def _graph_of(function: Any, tensors: list[torch.Tensor]) -> Any:
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    with (
        torch.no_grad(),
        fx.traceback.preserve_node_meta(),
        torch.compiler.set_stance("force_eager"),
        _compiling_state_context(),  # libraries such as transformers then look at no tensor's contents
        mock.patch.object(fake_tensor.log, "disabled", True),  # it would log an error's traceback too
    ):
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
        _, *callers = traceback.walk_stack(inspect.currentframe())
        places = ((frame.f_code.co_filename, line) for frame, line in callers)
        file, line = next(place for place in places if not place[0].startswith(_PYTORCH))
        is_users = file != __file__  # a layer of PyTorch's own may be the whole module
        fx.traceback.set_stack_trace([f'File "{file}", line {line}' if is_users else ""])
        try:
            return function(*args, **kwargs or {})
        except (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException):
            message = "a branch, a number or a shape depends on the contents of a tensor"
            raise ShapewiseError(message, f"{file}:{line}:1" if is_users else "") from None
