"""`accelerate`: which layers of a model go through shapewise, and why the others do not."""

import sys
from dataclasses import dataclass, field
from typing import Literal

from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.passes.planning.policies import PolicySpec
from shapewise.torch.linear import OurLayer, PackedLinear, SharedConv1D, SharedLinear
from shapewise.torch.tensors import FLOATS, ModelPolicy
from shapewise.torch.threads import limit_threads
from torch import nn

_FUSED_BY_PYTORCH = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
"""These hand their layers' weights to one kernel of PyTorch's, and never call the layers."""


@dataclass(frozen=True)
class Report:
    replaced: dict[str, str] = field(default_factory=dict)
    """By module name, what runs through shapewise: "attention", "linear", "int8 linear" or "int4 linear".

    From `torch.compile`, both tables are by node and source line, and name its op.
    """
    skipped: dict[str, str] = field(default_factory=dict)
    """By module name, why it stays with PyTorch."""

    def __str__(self) -> str:
        lines = []
        for verb, modules in (("replaced", self.replaced), ("skipped", self.skipped)):
            for text in dict.fromkeys(modules.values()):
                first, *others = (name or "the model" for name in modules if modules[name] == text)
                lines.append(f"{verb} {first}{f' and {len(others)} more' if others else ''}: {text}")
        return "\n".join(lines) or "found no linear layer and no attention"


def accelerate(
    model: nn.Module, weights: Literal["int8", "int4"] | None = "int8", *, policy: PolicySpec = None
) -> Report:
    """Route a model's linear layers, and a transformers model's attention, through shapewise, in place.

    With "int8" or "int4" the weights are quantized and packed, and the float ones are dropped.
    With None they stay where they are. `policy` plans their kernels. The model is put in evaluation mode.
    """
    if not isinstance(model, nn.Module):
        raise ShapewiseError(f"accelerate takes a torch.nn.Module, not a {type(model).__name__}")
    if weights not in ("int8", "int4", None):
        raise ShapewiseError(unknown_name("weights", weights, ["int8", "int4", "None"]))
    chosen, report = ModelPolicy(policy), Report()
    model.eval()
    _route_attention(model, report)
    chosen.run(_route_linear_layers, model, weights, report)
    for name, module in model.named_modules():
        if name in report.replaced or isinstance(module, OurLayer):
            vars(module)["sw_policy"] = chosen
    limit_threads(model, report.replaced, report.skipped)
    return report


def _route_linear_layers(model: nn.Module, weights: str | None, report: Report) -> None:
    fused = {
        layer: parent
        for parent in model.modules()
        if isinstance(parent, _FUSED_BY_PYTORCH)
        for layer in parent.children()
    }
    for name, layer in model.named_modules():
        if isinstance(layer, PackedLinear):
            report.skipped[name] = f"it is {layer.scheme} already"
        elif isinstance(layer, nn.Linear) or _is_conv1d(layer):
            if reason := _obstacle(layer, fused.get(layer)):
                report.skipped[name] = reason
            elif weights:
                try:
                    PackedLinear.convert(layer, weights)
                    report.replaced[name] = f"{weights} linear"
                except ShapewiseError as error:
                    report.skipped[name] = error.message.replace("argument 'values'", "its weights")
            else:
                layer.__class__ = SharedLinear if isinstance(layer, nn.Linear) else SharedConv1D
                report.replaced[name] = "linear"
        elif "Experts" in type(layer).__name__ and any(p.ndim == 3 for p in layer.parameters(recurse=False)):
            report.skipped[name] = "its experts are one stacked tensor, not linear layers"


def _route_attention(model: nn.Module, report: Report) -> None:
    outcomes: dict[str, str | None] = {}
    # No model of transformers can exist before it is imported, and importing it takes seconds.
    # Its older releases have no attention interface.
    if hasattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface"):
        from shapewise.torch.huggingface import switch_attention

        outcomes = dict(switch_attention(model))
    for name, module in model.named_modules():
        inner = [type(part).__name__.endswith("Attention") for part in module.modules()]
        if name not in outcomes and inner[0] and not any(inner[1:]):
            outcomes[name] = (
                "it computes attention itself, not through the attention interface of transformers"
            )
    report.replaced.update({name: "attention" for name, reason in outcomes.items() if not reason})
    report.skipped.update({name: reason for name, reason in outcomes.items() if reason})


def _is_conv1d(layer: nn.Module) -> bool:
    stock = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return type(layer) in (stock, SharedConv1D)


def _obstacle(layer: nn.Module, fused_in: nn.Module | None) -> str | None:
    weight = layer._parameters.get("weight")
    if fused_in is not None:
        return f"{type(fused_in).__name__} reads its weights without calling it"
    if type(layer) not in (nn.Linear, SharedLinear) and not _is_conv1d(layer):
        return f"{type(layer).__name__} is a subclass, which may compute something else"
    if "forward" in vars(layer) or weight is None or type(weight) is not nn.Parameter:
        return "something else has replaced its forward or its weights"
    if not weight.is_cpu or weight.dtype not in FLOATS:
        return f"its weights are {weight.dtype} on {weight.device}"
    return None
