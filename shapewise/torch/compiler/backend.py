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
from functorch.compile import make_boxed_func
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.execution.settings import CHOICES
from shapewise.torch.compiler.decomposition import decompose
from shapewise.torch.compiler.nodes import is_view, label, op_of, tensors_of
from shapewise.torch.compiler.partition import obstacles, with_segments
from shapewise.torch.models import Report
from shapewise.torch.policy import ModelPolicy
from shapewise.torch.threads import one_thread, thread_limit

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


def _forward(policy: ModelPolicy, report: Report, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    decompose(module.graph)
    reasons = obstacles(module.graph)
    _note(report, reasons)
    run = with_segments(module, reasons).forward
    threads = one_thread if all(_is_light(node) for node in reasons if reasons[node]) else nullcontext

    def call(*arguments: Any) -> Any:
        before = CHOICES.set((policy.loaded, thread_limit()))
        try:
            with threads():
                return run(*arguments)
        finally:
            CHOICES.reset(before)

    return make_boxed_func(call)


def _backward(report: Report, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    _note(report, dict.fromkeys(filter(op_of, module.graph.nodes), "it computes gradients"))
    return make_boxed_func(module.forward)


def _note(report: Report, reasons: Mapping[fx.Node, str | None]) -> None:
    for node, reason in reasons.items():
        if is_view(node) or not op_of(node) or not tensors_of(node):
            continue
        if reason:
            report.skipped[label(node)] = f"{node.target}: {reason}"
            _LOG.info("%s stays in PyTorch: %s: %s", label(node), node.target, reason)
        else:
            report.replaced[label(node)] = str(node.target)


def _is_light(node: fx.Node) -> bool:
    """Whether PyTorch's threads would gain less on it than their spinning costs the next segment."""
    if not (op := op_of(node)) or is_view(node) or torch.Tag.pointwise in op.tags:
        return True
    return not any(x.is_floating_point() or x.is_complex() for x in tensors_of(node))
