"""The legal plans for a problem, each with the cost model's estimate."""

from dataclasses import dataclass, replace
from typing import Self

from shapewise.dialects.plan import Plan
from shapewise.lowering.kernels.families import family_for
from shapewise.lowering.kernels.problem import Problem
from shapewise.machine.target import Target
from shapewise.passes.planning.cost import estimate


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


def legal_plans(problem: Problem, target: Target, threads: int) -> list[Plan]:
    plans = list(family_for(problem).plans(problem, target, threads))
    counts = {1, threads, *(4**power for power in range(1, 5) if 4**power < threads)}
    return [replace(plan, threads=count) for count in sorted(counts) for plan in plans]
