"""Sizes that follow from other operands' sizes, written as text: "b0 * b1, b1 - 1".

A name is an operand's letter and one of its axes, so b1 is axis 1 of the second operand.
"""

import ast
import operator
import re
from collections.abc import Sequence
from functools import lru_cache

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import Dim, Shape

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_MAX_LENGTH = 400


def formulas(attribute: Attribute) -> tuple[ast.expr, ...]:
    if isinstance(attribute, StringAttr) and (parsed := _parsed(attribute.data)):
        return parsed
    raise ValueError('formulas of + - * //, integers and axes, as in "b0 * b1, b1 - 1"')


@lru_cache(1024)
def _parsed(text: str) -> tuple[ast.expr, ...]:
    if len(text) > _MAX_LENGTH or not re.fullmatch(r"[a-z0-9 ,()*/+-]+", text):
        return ()
    try:
        return tuple(ast.parse(f"[{text}]", mode="eval").body.elts)  # type: ignore[attr-defined]
    except SyntaxError:
        return ()


def evaluate(formula: ast.expr, shapes: Sequence[Shape]) -> Dim:
    match formula:
        case ast.Constant(value=int(number)) if number < 2**63:
            return number
        case ast.UnaryOp(op=ast.USub()):
            return 0 - evaluate(formula.operand, shapes)
        case ast.BinOp(op=ast.FloorDiv(), right=ast.Constant(value=int(divisor))) if divisor > 0:
            return evaluate(formula.left, shapes) // divisor
        case ast.BinOp() if combine := _OPERATORS.get(type(formula.op)):
            return combine(evaluate(formula.left, shapes), evaluate(formula.right, shapes))
        case ast.Name() if re.fullmatch(r"[a-z][0-9]+", formula.id):
            operand, axis = ord(formula.id[0]) - ord("a"), int(formula.id[1:])
            if operand < len(shapes) and axis < len(shapes[operand]):
                return shapes[operand][axis]
    raise ShapewiseError(f"{ast.unparse(formula)!r} is no axis of an operand, nor a formula of them")
