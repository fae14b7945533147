"""The table from ONNX's ops to NumPy-style code.

A rule takes the translation, the node and the node's inputs, and gives its output or a tuple of them. An
input is a traced tensor, or an array if it is known already; then the same code folds it. An array of
objects holds symbolic sizes.
"""

from shapewise.onnx.rules import attention, channels, layout, pointwise, products, reductions
from shapewise.onnx.translation import Rule

RULES: dict[str, Rule] = {
    op: rule
    for table in (pointwise, layout, reductions, products, attention, channels)
    for op, rule in table.RULES.items()
}
