"""What `torch.compile(model, backend="shapewise")` finds through the entry point.

AOTAutograd hands over graphs without side effects. It applies the updates of inputs, rebuilds the
outputs that alias them, and ties a forward graph to its backward graph.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.torch.compiler.decomposition import decompose
from shapewise.torch.compiler.nodes import is_item, is_view, label, op_of, tensors_of
from shapewise.torch.compiler.partition import obstacles, with_segments
from shapewise.torch.models import Report
from shapewise.torch.tensors import ModelPolicy
from shapewise.torch.threads import one_thread
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func

_OPTIONS = ("policy", "report")
_LOG = logging.getLogger("shapewise.torch")


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode is not None:
        raise ShapewiseError(f"shapewise has no mode {mode!r}; choose a policy with options={{'policy': P}}")
    options = options or {}
    for name in options:
        if name not in _OPTIONS:
            raise ShapewiseError(unknown_name("option", name, _OPTIONS))
    if not isinstance(report := options.get("report", Report()), Report):
        raise ShapewiseError(f"the option 'report' takes a Report to fill, not a {type(report).__name__}")
    forward = partial(_forward, ModelPolicy(options.get("policy")), report)
    return aot_autograd(fw_compiler=forward, bw_compiler=partial(_backward, report))(module, inputs)


def _forward(
    policy: ModelPolicy, report: Report, module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    decompose(module.graph)
    reasons = obstacles(module.graph)
    _note(report, reasons)
    run = with_segments(module, reasons).forward
    heavy = [node for node in reasons if _is_work(node) and not _is_light(node)]
    threads = one_thread if heavy and not any(map(reasons.get, heavy)) else nullcontext

    def call(*arguments: Any) -> Any:
        with threads():
            return policy.run(run, *arguments)

    return make_boxed_func(call)


def _backward(report: Report, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    _note(report, dict.fromkeys(module.graph.nodes, "it computes gradients"))
    return make_boxed_func(module.forward)


def _note(report: Report, reasons: Mapping[fx.Node, str | None]) -> None:
    for node, reason in reasons.items():
        if not _is_work(node):
            continue
        if reason:
            report.skipped[label(node)] = f"{node.target}: {reason}"
            _LOG.info("%s stays in PyTorch: %s: %s", label(node), node.target, reason)
        else:
            report.replaced[label(node)] = str(node.target)


def _is_work(node: fx.Node) -> bool:
    return node.op == "call_function" and bool(tensors_of(node)) and not is_view(node) and not is_item(node)


def _is_light(node: fx.Node) -> bool:
    """Whether PyTorch's threads would gain less on it than their spinning costs the next segment."""
    if (op := op_of(node)) is None or op.namespace not in ("aten", "prims"):
        return False
    results = tensors_of(node)
    return torch.Tag.pointwise in op.tags or not any(
        x.ndim and (x.is_floating_point() or x.is_complex()) for x in results
    )
