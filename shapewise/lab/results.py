"""What a sweep measured, and what follows from it: winners and regret."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shapewise.dialects.plan import Plan
from shapewise.lowering.kernels.problem import Problem
from shapewise.passes.planning.candidates import Candidate


@dataclass(frozen=True)
class Result:
    name: str
    axes: Mapping[str, str]
    """Where the problem lies in its grid; empty if it came from a file."""
    problem: Problem
    candidates: Sequence[Candidate]
    """All that are legal, whether they were timed or not."""
    picks: Mapping[str, Plan]
    """The choice of each named policy."""
    seconds: Mapping[Plan, float]
    """The time of one call of the whole program, under each plan that was timed."""

    @property
    def best(self) -> Plan:
        return min(self.seconds, key=self.seconds.__getitem__)

    @property
    def timed(self) -> list[Candidate]:
        """Fastest first."""
        timed = (candidate for candidate in self.candidates if candidate.plan in self.seconds)
        return sorted(timed, key=lambda candidate: self.seconds[candidate.plan])

    def slowdown(self, plan: Plan) -> float:
        return self.seconds[plan] / self.seconds[self.best]

    def regret(self, policy: str) -> float:
        return self.slowdown(self.picks[policy])

    @property
    def fusion_gain(self) -> float | None:
        """The best unfused time over the best fused one, if there are both."""
        fused, unfused = ([t for plan, t in self.seconds.items() if plan.fused == f] for f in (True, False))
        return min(unfused) / min(fused) if fused and unfused else None


@dataclass(frozen=True)
class Regret:
    """A policy's time over the best candidate's, across a sweep."""

    geometric_mean: float
    worst: float
    worst_at: str


def regrets(results: Sequence[Result]) -> dict[str, Regret]:
    summary = {}
    for policy in results[0].picks if results else ():
        each = [result.regret(policy) for result in results]
        summary[policy] = Regret(
            statistics.geometric_mean(each), max(each), results[each.index(max(each))].name
        )
    return summary
