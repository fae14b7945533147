"""The table from ATen's ops to NumPy-style code on traced tensors.

A rule that cannot serve its arguments raises `ShapewiseError`, and that node stays in PyTorch. The
translation gives each result the type and the shape that PyTorch has worked out for it.
"""

from typing import Any

from shapewise.torch.compiler.rules import layers, layout, pointwise
from shapewise.torch.compiler.rules.layers import fix_sizes
from shapewise.torch.compiler.translation import Rule

RULES: dict[Any, Rule] = pointwise.RULES | layout.RULES | layers.RULES

__all__ = ["RULES", "fix_sizes"]
