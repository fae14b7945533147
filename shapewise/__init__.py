"""shapewise: a small compiler for attention and quantized matmul on CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shapewise.dialects.errors import ShapewiseError
    from shapewise.lowering.kernels.problem import Problem
    from shapewise.machine.target import Target
    from shapewise.mlir.compile import compile
    from shapewise.passes.planning.candidates import Candidate
    from shapewise.passes.planning.policies import set_policy
    from shapewise.runtime.calls.program import Program
    from shapewise.runtime.calls.recording import record
    from shapewise.runtime.calls.settings import set_num_threads
    from shapewise.tracing.functions import (
        attention,
        cached_attention,
        gelu,
        grouped_matmul,
        layer_norm,
        matmul,
        qmatmul,
        rms_norm,
        silu,
        softmax,
        top_k,
    )
    from shapewise.tracing.jit import jit
    from shapewise.tracing.packing import PackedWeights, pack_weights
    from shapewise.tracing.scan import scan

__all__ = [
    "Candidate",
    "PackedWeights",
    "Problem",
    "Program",
    "ShapewiseError",
    "Target",
    "attention",
    "cached_attention",
    "compile",
    "gelu",
    "grouped_matmul",
    "jit",
    "layer_norm",
    "matmul",
    "pack_weights",
    "qmatmul",
    "record",
    "rms_norm",
    "scan",
    "set_num_threads",
    "set_policy",
    "silu",
    "softmax",
    "top_k",
]
_HOMES = {
    "Candidate": "passes.planning.candidates",
    "PackedWeights": "tracing.packing",
    "Problem": "lowering.kernels.problem",
    "Program": "runtime.calls.program",
    "ShapewiseError": "dialects.errors",
    "Target": "machine.target",
    "compile": "mlir.compile",
    "jit": "tracing.jit",
    "pack_weights": "tracing.packing",
    "record": "runtime.calls.recording",
    "scan": "tracing.scan",
    "set_num_threads": "runtime.calls.settings",
    "set_policy": "passes.planning.policies",
}
"""The other names are the functions of `tracing.functions`."""


def __getattr__(name: str) -> Any:
    """Names load on first use: every run of the stock xdsl-opt imports this package, to list its passes."""
    if name in ("torch", "onnx"):
        return import_module(f"{__name__}.{name}")
    if name in __all__:
        home = import_module(f"{__name__}.{_HOMES.get(name, 'tracing.functions')}")
        return globals().setdefault(name, getattr(home, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
