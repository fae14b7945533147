"""A sweep: for each decision in a program, ask the policies, then race their choices against the rest."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.plan import Plan
from shapewise.dialects.signature import entry_function
from shapewise.dialects.sizes import UNKNOWN
from shapewise.lab.compiled import Compiled, arranged_afresh, checker
from shapewise.lab.journal import Journal, key_for
from shapewise.lab.outline import count_calls, peak_bytes
from shapewise.lab.partitions import promising, rival_rules
from shapewise.lab.samples import solve_inputs, with_own_caches
from shapewise.lab.subjects import Subject, digest
from shapewise.lab.terminal import counted, status
from shapewise.lab.timing import Ratio, Timing, compare, race
from shapewise.lowering.kernels.problem import Problem
from shapewise.machine.target import Target, target_of
from shapewise.passes.fuse_kernels import FusionDecision, Partition
from shapewise.passes.fusing.graph import Fusion
from shapewise.passes.planning.built_in import DEFAULT, as_asked
from shapewise.passes.planning.candidates import Candidate
from shapewise.passes.planning.describe import ASSUMED_SIZE
from shapewise.passes.planning.policies import load_policy
from shapewise.passes.planning.policy import Policy

_MOST_ASSUMED_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Choice:
    """One way to decide: a plan for a problem, or an answer to each of a program's fusions."""

    name: str
    """The same in every run."""
    policy: Policy = field(compare=False)
    """It decides this way, and all else as the default does."""
    fused: bool = field(compare=False)
    brief: str = field(compare=False)
    text: str = field(compare=False)
    fields: Mapping[str, Any] = field(compare=False)
    """For JSON. The first says what the choice is."""
    plans: Sequence[tuple[Problem, Plan]] = field(default=(), compare=False)
    answers: Sequence[tuple[Fusion, bool]] = field(default=(), compare=False)
    """These two are what a tuning table holds of it."""


@dataclass(frozen=True)
class Contest:
    """One decision, with the choices that are timed. The default's is the first."""

    name: str
    axes: Mapping[str, str]
    problem: Problem | None
    """None for a program's fusions."""
    legal_choices: int
    choices: Sequence[Choice]
    picks: Mapping[str, Choice]
    """By policy."""
    timings: Mapping[Choice, Timing] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return self.problem.key if self.problem else self.choices[0].name

    @cached_property
    def ranking(self) -> list[Choice]:
        """The best is the fastest in the rematch. One that lost before it may have a lower time, by luck."""
        best = min(self.choices, key=lambda choice: (-self.timings[choice].stage, self.seconds(choice)))
        return sorted(self.choices, key=lambda choice: (choice != best, self.seconds(choice)))

    def seconds(self, choice: Choice) -> float:
        """Of the whole program. It follows from the speedup, so it holds for choices of different heats."""
        return self.timings[self.choices[0]].seconds / self.timings[choice].speedup.value

    def slowdown(self, choice: Choice, other: Choice | None = None) -> Ratio:
        """Its time over the other's, or over the fastest's."""
        return self.timings[other or self.ranking[0]].over(self.timings[choice])

    def regret(self, policy: str) -> Ratio:
        return self.slowdown(self.picks[policy])

    def chosen_by(self, choice: Choice) -> list[str]:
        return [name for name, pick in self.picks.items() if pick == choice]

    @property
    def winner(self) -> Choice:
        """The fastest if it clearly beats the default's choice, and else that."""
        return self.ranking[0] if self.slowdown(self.choices[0]).is_clear else self.choices[0]

    @property
    def front(self) -> list[str]:
        """The fastest in brief, and each other kind of choice in which no difference from it was found."""
        return list(dict.fromkeys(c.brief for c in self.ranking if not self.slowdown(c).is_clear))

    @property
    def fusion_gain(self) -> Ratio | None:
        """The best unfused time over the best fused one, if there are both."""
        best = {choice.fused: choice for choice in reversed(self.ranking)}
        return self.slowdown(best[False], best[True]) if len(best) == 2 else None


def shortlist(candidates: Sequence[Candidate], picks: Collection[Plan], limit: int | None) -> list[Candidate]:
    """The picks, then the cheapest estimate of each family of plans, then the second cheapest, and so on.

    The cost model is on trial too, so it may rank plans within a family but never rule a family out.
    """
    seen: Counter[object] = Counter()
    ranks = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.estimate):
        family = (candidate.fused, candidate.kernel, candidate.threads, candidate.align_rows)
        ranks[candidate] = -1 if candidate.plan in picks else seen[family]
        seen[family] += 1
    return sorted(ranks, key=ranks.__getitem__)[: limit and max(limit, len(set(picks)))]


def plan_choice(problem: Problem, candidate: Candidate) -> Choice:
    plan = candidate.plan

    def choose(asked: Problem, target: Target, candidates: Sequence[Candidate]) -> Candidate:
        if asked.key != problem.key:
            return DEFAULT.choose(asked, target, candidates)
        for offered in candidates:
            if offered.plan == plan:
                return offered
        raise ShapewiseError(f"the compiler did not offer the plan '{plan}' for these inputs")

    kind = f"align {plan.align_rows}" if plan.align_rows > 1 else "fused" if plan.fused else "unfused"
    fields = {"plan": plan.as_dict(), "estimate": candidate.estimate}
    brief = f"{kind} x{plan.threads}"
    return Choice(repr(plan), load_policy(choose), plan.fused, brief, str(plan), fields, [(problem, plan)])


def _fusion_choice(compiled: Compiled, models: Mapping[str, Policy]) -> Choice:
    """`models` are the policies whose estimates of it are wanted."""
    module, decisions = compiled.specialize()
    answers = [(d.fusion, d.status == "fused") for d in decisions.of(FusionDecision) if d.fusion]
    taken, declined = ([fusion for fusion, fused in answers if fused == answer] for answer in (True, False))
    declined_kinds = dict.fromkeys(fusion.kind for fusion in declined)
    if not taken or not declined:
        brief = text = "fuse all" if taken else "fuse none"
    else:
        is_by_kind = not any(fusion.kind in declined_kinds for fusion in taken)
        brief = f"no {', '.join(declined_kinds)}" if is_by_kind else f"fuse {len(taken)} of {len(answers)}"
        text = "fuse all but: " + "; ".join(f"{fusion.kind} of {' '.join(fusion.ops)}" for fusion in declined)
    calls, target = count_calls(entry_function(module)), target_of(module, compiled.threads)
    kernels = [(k, calls[each.function]) for each in decisions.of(Partition) for k in each.graph.kernels]
    fields: dict[str, Any] = {
        "choice": brief,
        "answers": [fusion.facts() | {"fuse": fused} for fusion, fused in answers],
        "kernels": [kernel.facts() | {"runs": runs} for kernel, runs in kernels],
        "peak_bytes": peak_bytes(module, decisions),
        "estimates": {
            name: sum(runs * model.estimate(kernel, target) for kernel, runs in kernels)
            for name, model in models.items()
        },
    }
    for total in ("estimate", "flops", "bytes"):
        fields[total] = sum(runs * getattr(kernel, total) for kernel, runs in kernels)
    identities = sorted((k.group.flow.name_of(k.group.ops), k.shape, k.bytes) for k, _ in kernels)
    name = hashlib.sha256(repr(identities).encode()).hexdigest()[:16]
    return Choice(name, compiled.policy, bool(taken), brief, text, fields, answers=answers)


@dataclass(frozen=True)
class Sweeper:
    policies: Mapping[str, Policy]
    """By the name to report each under. The first is the default."""
    journal: Journal
    threads: int | None
    limit: int | None
    """The most choices to time in one contest, unless the policies pick more."""
    seconds: float
    """How long to time each contest."""
    only: str | None = None
    """`plans` or `fusions`, to leave out the other; or `partitions`, to search among the fusions widely."""

    def contests(self, subject: Subject) -> list[Contest]:
        """The decisions that the program leaves a policy, with nothing timed yet."""
        found = self._about_plans(subject) if self.only in (None, "plans") else []
        found += [] if self.only == "plans" else self._about_fusions(subject)
        labels = (
            f"#{number} {c.problem.op}" if c.problem else "fusions" for number, c in enumerate(found, 1)
        )
        return found if len(found) == 1 else [replace(c, name=f"{c.name} {next(labels)}") for c in found]

    def _about_plans(self, subject: Subject) -> list[Contest]:
        found: dict[str, Contest] = {}

        def choose(problem: Problem, target: Target, candidates: Sequence[Candidate]) -> Candidate:
            if len(candidates) > 1 and problem.key not in found:
                picked = {name: p.choose(problem, target, candidates) for name, p in self.policies.items()}
                plans = {candidate.plan for candidate in picked.values()}
                # A plan that leaves int8 activations as floats is a rival only if a policy picks it.
                fair = plans | {candidate.plan for candidate in as_asked(problem, candidates)}
                listed = shortlist([c for c in candidates if c.plan in fair], plans, self.limit)
                picks = {name: plan_choice(problem, candidate) for name, candidate in picked.items()}
                choices = dict.fromkeys([*picks.values(), *(plan_choice(problem, c) for c in listed)])
                found[problem.key] = Contest(
                    subject.name, subject.axes, problem, len(fair), [*choices], picks
                )
            return DEFAULT.choose(problem, target, candidates)

        Compiled(subject, choose, self.threads).specialize()
        return list(found.values())

    def _about_fusions(self, subject: Subject) -> list[Contest]:
        def choice_of(policy: Policy) -> Choice:
            fusing = replace(policy, function=DEFAULT.function, passes=())
            choice = replace(_fusion_choice(Compiled(subject, fusing, self.threads), models), policy=fusing)
            if self.only != "partitions":
                return choice
            kernels = [" ".join(kernel["ops"]) for kernel in choice.fields["kernels"]]
            return replace(choice, brief=counted(len(kernels), "kernel"), text=" | ".join(kernels))

        models = {name: policy for name, policy in self.policies.items() if policy.estimate_function}
        picks = {name: choice_of(policy) for name, policy in self.policies.items()}
        choices = dict.fromkeys(picks.values())
        if not (answers := next(iter(choices)).answers):
            return []
        if self.only == "partitions" and self.limit:
            status(f"{subject.name}: looking for partitions")
            rivals, needed = promising(subject, self.threads, self.limit), 0
        else:  # the closest call first; none and all give the gain
            rivals, needed = [*rival_rules(sorted(answers, key=lambda answer: abs(answer[0].gain)))], 2
        for number, policy in enumerate(rivals):
            if number < needed or len(choices) < (self.limit or math.inf):
                choices.setdefault(choice_of(policy))
        return [Contest(subject.name, subject.axes, None, max(len(rivals), len(choices)), [*choices], picks)]

    def measured(self, subject: Subject, contests: Sequence[Contest]) -> Iterator[Contest]:
        """Each with its timings, from the journal if that has them all."""
        # Timing writes to the caches, so answers are checked on a copy of them as they were.
        inputs = subject.inputs if subject.model else with_own_caches(subject.arguments, subject.inputs)
        check, right_answers = cache(partial(checker, subject, inputs)), set()

        def require_right(choice: Choice, compiled: Compiled) -> None:
            outputs = compiled.outputs(inputs)
            # Many choices agree to the last bit, and the reference is slow.
            if (answer := digest(outputs.values())) not in right_answers:
                for comparison in check()(compiled, outputs):
                    if not comparison.passed:
                        raise ShapewiseError(f"'{choice.text}' gives a wrong answer: {comparison}")
                right_answers.add(answer)

        def timed(contest: Contest) -> Contest:
            compiled, names = dict[Choice, Compiled](), {}
            for number, choice in enumerate(contest.choices, 1):
                status(f"{contest.name}: choice {number} of {len(contest.choices)}")
                compiled[choice] = Compiled(subject, choice.policy, self.threads)
                names[choice] = f"{choice.name} {compiled[choice].digest}"

            def time_some(choices: Sequence[Choice]) -> dict[Choice, Timing]:
                return compare(partial(arranged_afresh, {c: compiled[c] for c in choices}), self.seconds / 3)

            def run() -> dict[str, Timing]:
                for choice in contest.choices:
                    require_right(choice, compiled[choice])
                status(f"{contest.name}: timing")
                timings = race(contest.choices, contest.picks.values(), time_some)
                return {names[choice]: timing for choice, timing in timings.items()}

            # The policies are no part of the key, so editing one loses nothing.
            key = key_for(subject, contest.key, names[contest.choices[0]], self.threads, self.seconds)
            saved = self.journal.timings(key, names.values(), run)
            return replace(contest, timings={choice: saved[name] for choice, name in names.items()})

        return map(timed, contests)


def other_uses(subject: Subject) -> list[Subject]:
    """The ways in which the same IR poses other problems, which a tuning table must answer too."""
    uses, bound = [subject], subject.with_weights_bound(floats=True)
    if bound.arguments != subject.arguments:
        uses.append(replace(bound, source=f"{subject.name} (weights bound)"))
    if subject.text and (shapes := _assumed_shapes(subject)):
        uses += [replace(use, source=f"{use.name} (each ? as {ASSUMED_SIZE})", shapes=shapes) for use in uses]
    return uses[1:]


def _assumed_shapes(subject: Subject) -> dict[str, tuple[int, ...]]:
    """The sizes that `opt` plans for, if the user gave none, and they suit the ops and are modest."""
    dynamic = [argument for argument in subject.arguments if UNKNOWN in argument.shape]
    if subject.shapes or any(argument.example or argument.name in subject.given for argument in dynamic):
        return {}
    shapes = {a.name: tuple(ASSUMED_SIZE if size is UNKNOWN else size for size in a.shape) for a in dynamic}
    try:
        grown = set(solve_inputs(subject.module, {}, shapes)) - set(solve_inputs(subject.module, {}, {}))
    except ShapewiseError:
        return {}
    return shapes if max(map(math.prod, grown), default=0) <= _MOST_ASSUMED_ELEMENTS else {}
