"""The legal plans for a problem, each with the cost model's estimate."""

import math
from dataclasses import dataclass, replace
from typing import Self

from xdsl.dialects.builtin import IntegerAttr, ModuleOp
from xdsl.dialects.func import FuncOp

from shapewise.dialects.base import SwOp
from shapewise.dialects.plan import Plan
from shapewise.dialects.signature import MODEL_BYTES, arguments_of, tensor_functions
from shapewise.dialects.sizes import UNKNOWN
from shapewise.lowering.kernels.families import family_for
from shapewise.lowering.kernels.problem import Problem
from shapewise.machine.target import Target
from shapewise.passes.planning.cost import estimate
from shapewise.passes.planning.describe import Shapes, describe


@dataclass(frozen=True)
class Candidate(Plan):
    estimate: float = 0
    """Seconds, by the cost model."""
    waste: float = 0
    """The share of its arithmetic that goes to padding."""
    reason: str = ""

    @property
    def plan(self) -> Plan:
        return Plan(**self.as_dict())

    def because(self, reason: str) -> Self:
        """The same candidate, with a reason that `explain` and the IR will show."""
        return replace(self, reason=str(reason))


def priced(problem: Problem, target: Target, plans: list[Plan], program_bytes: int = 0) -> list[Candidate]:
    """The distinct plans, cheapest first."""
    candidates = [
        Candidate(**plan.as_dict(), **estimate(problem, target, plan, program_bytes)._asdict())
        for plan in dict.fromkeys(plans)
    ]
    return sorted(candidates, key=lambda candidate: candidate.estimate)


def thread_counts(most: int) -> list[int]:
    return sorted({1, most, *(4**power for power in range(1, 5) if 4**power < most)})


def legal_plans(problem: Problem, target: Target, threads: int) -> list[Plan]:
    plans = list(family_for(problem).plans(problem, target, threads))
    return [replace(plan, threads=count) for count in thread_counts(threads) for plan in plans]


def weight_bytes(module: ModuleOp) -> int:
    """All that one call reads, whichever function it is in. Of a model's layer alone, the model's."""
    if isinstance(whole := module.attributes.get(MODEL_BYTES), IntegerAttr):
        return whole.value.data

    def of(function: FuncOp) -> int:
        weights = (a for a in arguments_of(function) if (a.constant or a.panels) and UNKNOWN not in a.shape)
        return sum(math.prod(a.stored_shape) * a.stored_element.size for a in weights)

    return max(map(of, tensor_functions(module)), default=0)


def usable_plan(op: SwOp, shapes: Shapes, target: Target) -> Plan:
    """Its own or, when passes were skipped and it has none that fits it as it stands, the cheapest."""
    problem = describe(op, shapes)
    family = family_for(problem)
    kernels = family.kernels(problem, True)
    if op.plan and op.plan.kernel in kernels:
        return op.plan
    plans = legal_plans(problem, target, op.plan.threads if op.plan else target.cores)
    return priced(problem, target, [plan for plan in plans if plan.kernel in kernels])[0].plan
