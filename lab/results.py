"""What a sweep measured, and what follows from it: winners and regret."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from shapewise.dialects.plan import Plan
from shapewise.lab.fusing import Fusing
from shapewise.lowering.kernels.problem import Problem
from shapewise.passes.planning.candidates import Candidate

C = TypeVar("C", Plan, Fusing)


@dataclass(frozen=True)
class Result(Generic[C]):
    name: str
    axes: Mapping[str, str]
    """Where the program lies in its grid; empty if it came from a file."""
    picks: Mapping[str, C]
    """The choice of each named policy."""
    seconds: Mapping[C, float]
    """The time of one call of the whole program, under each choice that was timed."""

    @property
    def best(self) -> C:
        return min(self.seconds, key=self.seconds.__getitem__)

    def slowdown(self, choice: C) -> float:
        return self.seconds[choice] / self.seconds[self.best]

    def regret(self, policy: str) -> float:
        return self.slowdown(self.picks[policy])

    def chosen_by(self, choice: C) -> list[str]:
        return [name for name, pick in self.picks.items() if pick == choice]

    @property
    def fusion_gain(self) -> float | None:
        """The best unfused time over the best fused one, if there are both."""
        fused, unfused = (
            [t for choice, t in self.seconds.items() if choice.fused == f] for f in (True, False)
        )
        return min(unfused) / min(fused) if fused and unfused else None


@dataclass(frozen=True)
class PlanResult(Result[Plan]):
    """What `choose` could have done for one problem."""

    problem: Problem
    candidates: Sequence[Candidate]
    """All that are legal, whether they were timed or not."""

    @property
    def timed(self) -> list[Candidate]:
        """Fastest first."""
        timed = (candidate for candidate in self.candidates if candidate.plan in self.seconds)
        return sorted(timed, key=lambda candidate: self.seconds[candidate.plan])


@dataclass(frozen=True)
class FusionResult(Result[Fusing]):
    """What `fuse` could have done for one program."""

    rivals: Sequence[Fusing]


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
