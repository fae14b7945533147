"""All the kernel families, found by an op or by a problem."""

from shapewise.dialects.base import SwOp
from shapewise.lowering.kernels.attention.ops import ATTENTION
from shapewise.lowering.kernels.family import Family, OpRules
from shapewise.lowering.kernels.problem import Problem
from shapewise.lowering.kernels.product.ops import PRODUCT
from shapewise.lowering.kernels.rows import ROWS
from shapewise.lowering.kernels.running import RUNNING

FAMILIES = (ATTENTION, PRODUCT, ROWS, RUNNING)
RULES: dict[type[SwOp], OpRules] = {op: rules for family in FAMILIES for op, rules in family.ops.items()}
_BY_KIND = {kind: family for family in FAMILIES for kind in family.kinds}


def family_for(problem: Problem) -> Family:
    return _BY_KIND[problem.op]
