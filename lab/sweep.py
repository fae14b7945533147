"""A sweep: for each problem of a program, ask the policies, then race their choices against the rest."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

from shapewise.dialects.plan import Plan
from shapewise.dialects.printer import print_module
from shapewise.lab.fusing import rival_rules
from shapewise.lab.journal import Journal
from shapewise.lab.results import FusionResult, PlanResult, Result
from shapewise.lab.timing import Call, race
from shapewise.lab.trial import Trial, digest
from shapewise.lowering.kernels.problem import Problem
from shapewise.machine.host import host_cpu_name
from shapewise.machine.target import Target, find_target
from shapewise.passes.planning.built_in import DEFAULT, as_asked
from shapewise.passes.planning.candidates import Candidate
from shapewise.passes.planning.policies import load_policy
from shapewise.passes.planning.policy import Policy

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
    only: str | None = None
    """`plans` or `fusions`, to leave out the other."""

    def survey(self, trial: Trial) -> list[Result]:
        """The choices that the program leaves a policy, with nothing timed yet."""
        plans = [] if self.only == "fusions" else self._problems(trial)
        fusions = [] if self.only == "plans" else self._fusions(trial)
        if len(plans) + len(fusions) == 1:
            return [*plans, *fusions]
        return [
            *(replace(r, name=f"{r.name} #{number} {r.problem.op}") for number, r in enumerate(plans, 1)),
            *(replace(r, name=f"{r.name} fusions") for r in fusions),
        ]

    def _problems(self, trial: Trial) -> list[PlanResult]:
        case, default = trial.case, DEFAULT
        asked: dict[str, PlanResult] = {}

        def listen(problem: Problem, target: Target, candidates: Sequence[Candidate]) -> Candidate:
            if len(candidates) > 1 and problem.key not in asked:
                picks = {
                    name: p.choose(problem, target, candidates).plan for name, p in self.policies.items()
                }
                # A plan that leaves int8 activations as floats is a rival only if a policy picks it.
                rivals = {*picks.values(), *(candidate.plan for candidate in as_asked(problem, candidates))}
                listed = [candidate for candidate in candidates if candidate.plan in rivals]
                asked[problem.key] = PlanResult(case.name, case.axes, picks, {}, problem, listed)
            return default.choose(problem, target, candidates)

        trial.decisions(load_policy(listen))
        return list(asked.values())

    def _fusions(self, trial: Trial) -> list[FusionResult]:
        if not (default := trial.fusing(DEFAULT.fuse)).answers:
            return []
        picks = {name: trial.fusing(policy.fuse) for name, policy in self.policies.items()}
        rivals = dict.fromkeys(picks.values())
        for number, rule in enumerate(rival_rules(default)):
            if number < 2 or len(rivals) < (self.limit or math.inf):  # all and none give the gain
                rivals.setdefault(trial.fusing(rule))
        return [FusionResult(trial.case.name, trial.case.axes, picks, {}, list(rivals))]

    def measure(self, trial: Trial, untimed: Result, report: Callable[[str], None]) -> Result:
        """Time the shortlist, unless the journal has all of it."""
        prepare: Callable[[Any], Call]
        if isinstance(untimed, PlanResult):
            listed: Sequence[Any] = shortlist(untimed.candidates, untimed.picks.values(), self.limit)
            key, prepare = self._key(trial, untimed.problem.key), partial(trial.prepare, untimed.problem)
            names: dict[Any, Any] = {candidate.plan: candidate.plan for candidate in untimed.candidates}
        else:
            assert isinstance(untimed, FusionResult)
            listed, key, prepare = untimed.rivals, self._key(trial, "fusions"), trial.prepare_fusing
            names = {fusing: fusing.key for fusing in listed}

        def prepare_aloud(choice: Any) -> Call:
            report(f"{untimed.name}: choice {listed.index(choice) + 1} of {len(listed)}")
            return prepare(choice)

        if not all(names[choice] in self.journal.get(key) for choice in listed):
            weight_bytes = sum(array.nbytes for array in trial.constants.values())
            heat_size = max(2, _WEIGHT_BYTES_AT_ONCE // max(1, weight_bytes))
            times = race(listed, untimed.picks.values(), prepare_aloud, self.seconds, heat_size)
            self.journal.add(key, {names[choice]: seconds for choice, seconds in times.items()})
        saved = self.journal.get(key)
        timed: Any = {choice: saved[name] for choice, name in names.items() if name in saved}
        return replace(untimed, seconds=timed)

    def _key(self, trial: Trial, subject: str) -> str:
        """All that a time depends on. The policies are no part of it, so editing one loses nothing."""
        # Ids, counts and lengths set the amount of work; the values of floats and of weights do not.
        steering = (trial.inputs[a.name] for a in trial.arguments if not (a.element.is_float or a.constant))
        program = print_module(trial.case.module), [x.shape for x in trial.inputs.values()], digest(steering)
        machine = version("shapewise"), host_cpu_name(), find_target(), trial.threads
        return hashlib.sha256(repr((program, subject, machine, self.seconds)).encode()).hexdigest()
