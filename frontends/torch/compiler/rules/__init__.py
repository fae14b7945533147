"""The table from ATen's ops to NumPy-style code on traced tensors.

A rule that cannot serve its arguments raises `ShapewiseError`, and that node stays in PyTorch. The
translation gives each result the type and the shape that PyTorch has worked out for it.
"""

from shapewise.torch.compiler.rules import channels, layers, layout, pointwise
from shapewise.torch.compiler.translation import Rule

RULES: dict[str, Rule] = {
    name: rule
    for table in (pointwise, layout, layers, channels)
    for names, rule in table.RULES.items()
    for name in names.split()
}
"""By `name_of` an op. In the tables, the ops that share a rule are listed between spaces."""
