"""The tensor ops in float64, straight from their definitions. It shares no code with the lowering."""

from shapewise.runtime.reference.evaluator import Computed, evaluate, trace

__all__ = ["Computed", "evaluate", "trace"]
