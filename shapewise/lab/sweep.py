"""A sweep: for each problem of a program, ask the policies, then race their choices against the rest."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version

from shapewise.dialects.plan import Plan
from shapewise.lab.journal import Journal
from shapewise.lab.results import Result
from shapewise.lab.timing import Call, race
from shapewise.lab.trial import Trial, digest
from shapewise.lowering.kernels.problem import Problem
from shapewise.machine.target import Target, find_target, host_cpu_name
from shapewise.passes.plan import plan_module
from shapewise.passes.planning.candidates import Candidate
from shapewise.passes.planning.policies import Policy, load_policy
from shapewise.source import print_module

_WEIGHT_BYTES_AT_ONCE = 512 << 20


def shortlist(candidates: Sequence[Candidate], picks: Collection[Plan], limit: int | None) -> list[Plan]:
    """The picks, then the cheapest estimate of each family of plans, then the second cheapest, and so on.

    The cost model is on trial too, so it may rank plans within a family but never rule a family out.
    """
    seen: Counter[object] = Counter()
    ranks = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.estimate):
        family = (candidate.fused, candidate.kernel, candidate.threads, candidate.align_rows)
        ranks[candidate.plan] = -1 if candidate.plan in picks else seen[family]
        seen[family] += 1
    return sorted(ranks, key=ranks.__getitem__)[: limit and max(limit, len(set(picks)))]


@dataclass(frozen=True)
class Sweep:
    policies: Mapping[str, Policy]
    """By the name to report each under."""
    journal: Journal
    limit: int | None
    """The most candidates to time for one problem, unless the policies pick more."""
    seconds: float
    """How long to time each problem."""

    def survey(self, trial: Trial) -> list[Result]:
        """The program's problems that leave a policy a choice, with nothing timed yet."""
        case, default = trial.case, load_policy("default")
        asked: dict[str, Result] = {}

        def listen(problem: Problem, target: Target, candidates: Sequence[Candidate]) -> Candidate:
            if len(candidates) > 1 and problem.key not in asked:
                picks = {
                    name: p.choose(problem, target, candidates).plan for name, p in self.policies.items()
                }
                asked[problem.key] = Result(case.name, case.axes, problem, candidates, picks, {})
            return default.choose(problem, target, candidates)

        shapes = [trial.inputs[argument.name].shape for argument in trial.arguments]
        plan_module(case.module.clone(), listen, trial.threads, shapes=shapes)
        if len(found := list(asked.values())) == 1:
            return found
        return [replace(r, name=f"{r.name} #{number} {r.problem.op}") for number, r in enumerate(found, 1)]

    def measure(self, trial: Trial, untimed: Result, report: Callable[[str], None]) -> Result:
        """Time the problem's shortlist, unless the journal has all of it."""
        plans = shortlist(untimed.candidates, untimed.picks.values(), self.limit)
        key = self._key(trial, untimed.problem)

        def prepare(plan: Plan) -> Call:
            report(f"{untimed.name}: plan {plans.index(plan) + 1} of {len(plans)}")
            return trial.prepare(untimed.problem, plan)

        if not self.journal.get(key).keys() >= set(plans):
            weight_bytes = sum(array.nbytes for array in trial.constants.values())
            heat_size = max(2, _WEIGHT_BYTES_AT_ONCE // max(1, weight_bytes))
            self.journal.add(key, race(plans, untimed.picks.values(), prepare, self.seconds, heat_size))
        legal = {candidate.plan for candidate in untimed.candidates}
        return replace(
            untimed, seconds={plan: t for plan, t in self.journal.get(key).items() if plan in legal}
        )

    def _key(self, trial: Trial, problem: Problem) -> str:
        """All that a time depends on. The policies are no part of it, so editing one loses nothing."""
        # Ids, counts and lengths set the amount of work; the values of floats and of weights do not.
        steering = (trial.inputs[a.name] for a in trial.arguments if not (a.element.is_float or a.constant))
        program = print_module(trial.case.module), [x.shape for x in trial.inputs.values()], digest(steering)
        machine = version("shapewise"), host_cpu_name(), find_target(), trial.threads
        return hashlib.sha256(repr((program, problem.key, machine, self.seconds)).encode()).hexdigest()
