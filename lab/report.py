"""One HTML page: which policy won, which decisions made the difference, and each policy's kernels."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any, NamedTuple

from rich.filesize import decimal

from shapewise.dialects.errors import printable
from shapewise.lab.bench import Bench
from shapewise.lab.compiled import Compiled
from shapewise.lab.drawing import Box, Drawing, boxes_of
from shapewise.lab.outline import Outline, listed, short_place
from shapewise.lab.profiling import time_kernels
from shapewise.lab.questions import Question, questions
from shapewise.lab.subjects import Subject
from shapewise.lab.terminal import counted, duration, status
from shapewise.lab.timing import BUSY, Ratio, Timing
from shapewise.lowering.kernels.problem import Problem
from shapewise.passes.fuse_kernels import FusionDecision
from shapewise.passes.plan import Decision
from shapewise.passes.planning.policy import Policy

_RACE_SECONDS = 3
"""For each second that a decision is timed, the policies race for this long."""
_LEADING = 3


class Trial(NamedTuple):
    """One policy with one answer changed, in all the equal layers."""

    policy: str
    changed: Policy
    estimate: float
    """The seconds that the change is estimated to cost."""


@dataclass(eq=False)
class Entry:
    """A row of the list of decisions."""

    alike: Sequence[Question]
    trial: Trial | None
    worth: Ratio | None = None

    @property
    def question(self) -> Question:
        return self.alike[0]

    @property
    def weight(self) -> tuple[float, ...]:
        """The order in which decisions are measured, and then shown."""
        measured = abs(math.log(self.worth.value)) if self.worth and self.worth.is_clear else 0
        stake = abs(self.trial.estimate) if self.trial else 0
        return measured, bool(self.worth), bool(self.trial), self.question.is_disputed, stake

    def speaks_for(self, policy: str) -> bool:
        """Whether that policy's answer was found to be the faster one."""
        answers = self.question.answers
        if not (self.trial and self.worth and self.worth.is_clear and policy in answers):
            return False
        return (answers[policy].outcome == answers[self.trial.policy].outcome) == (self.worth.value > 1)


class Side(NamedTuple):
    """One policy's column."""

    outline: Outline
    timing: Timing
    boxes: Sequence[Box]


class Section(NamedTuple):
    subject: Subject
    sides: Mapping[str, Side]
    entries: Sequence[Entry]

    @property
    def winner(self) -> str:
        return max(self.sides, key=lambda name: self.sides[name].timing.speedup)

    @property
    def leads(self) -> dict[str, Ratio]:
        """The winner's speedup over each of the others."""
        best = self.sides[self.winner]
        return {name: best.timing.over(side.timing) for name, side in self.sides.items() if side is not best}

    @property
    def ranked(self) -> list[Entry]:
        return sorted(self.entries, key=lambda entry: entry.weight, reverse=True)

    @property
    def leading(self) -> list[Entry]:
        """Those that explain the result best. Of one policy alone, those that matter most."""
        if len(self.sides) == 1:
            return [entry for entry in self.ranked if entry.worth and entry.worth.is_clear][:_LEADING]
        return [e for e in self.ranked if e.question.is_disputed and e.speaks_for(self.winner)][:_LEADING]

    def picture(self, policy: str, tag: Callable[[str], str]) -> str:
        hottest = max((box.seconds for side in self.sides.values() for box in side.boxes), default=1)
        return Drawing(self.sides[policy].outline, self.sides[policy].boxes, hottest, tag).svg()


def section(subject: Subject, policies: Mapping[str, Policy], bench: Bench, deadline: float) -> Section:
    """After the `deadline`, the decisions that are left go unmeasured."""
    outlines, sides = {}, {}
    for name, policy in policies.items():
        status(f"{subject.name}: compiling under {name}", logged=True)
        outlines[name] = Outline(Compiled(subject, policy, bench.threads))
    rivals = {name: outline.compiled for name, outline in outlines.items()}
    timings = bench.race(subject, rivals, _RACE_SECONDS * bench.seconds)
    for name, timing in timings.items():
        timed = time_kernels(outline := outlines[name])
        # Each policy's kernels are timed at another moment, so they are scaled to the times of the race.
        whole = next(iter(timings.values())).seconds / timing.speedup.value
        scale = whole / (sum(kernel.seconds for kernel in timed) or 1)
        timed = [kernel._replace(seconds=scale * kernel.seconds) for kernel in timed]
        sides[name] = Side(outline, timing, boxes_of(outline, timed))

    fastest = sorted(sides, key=lambda name: timings[name].speedup, reverse=True)
    entries = []
    for alike in filter(_is_telling, questions(outlines)):
        trials = (_trial(alike, name, policies, outlines[name]) for name in fastest)
        entries.append(Entry(alike, next(filter(None, trials), None)))
    found = Section(subject, sides, entries)
    for entry in found.ranked:
        if (trial := entry.trial) and time.monotonic() < deadline:
            status(f"{subject.name}: changing the {entry.question.title}")
            pair = {"changed": Compiled(subject, trial.changed, bench.threads), "own": rivals[trial.policy]}
            entry.worth = bench.race(subject, pair)["own"].speedup
    return found


def _is_telling(alike: Sequence[Question]) -> bool:
    """All but the plans of pointwise ops, where the policies agree."""
    decision = next(iter(alike[0].answers.values())).decision
    return alike[0].is_disputed or not (
        isinstance(decision, Decision) and decision.chosen.kernel == "rowwise"
    )


def _trial(
    alike: Sequence[Question], name: str, policies: Mapping[str, Policy], outline: Outline
) -> Trial | None:
    """A legal fusion gets the other answer, and a kernel the plan that a rival would give it."""
    if not (answer := alike[0].answers.get(name)):
        return None
    own, policy = answer.decision, policies[name]
    runs = len(alike) * max(map(outline.runs_of, answer.ops), default=1)
    if isinstance(own, FusionDecision) and own.fusion:
        repeats = (question.answers[name].decision for question in alike)
        changed = {each.id: not answer.outcome for each in repeats if isinstance(each, FusionDecision)}
        return Trial(name, policy.overriding(changed), runs * own.fusion.gain * (1 if answer.outcome else -1))
    if not (isinstance(own, Decision) and alike[0].is_disputed):
        return None
    picks = {rival: rival.choose(own.problem, outline.target, own.candidates) for rival in policies.values()}
    if not (rival := next((rival for rival, pick in picks.items() if pick.plan != answer.outcome), None)):
        return None

    def choose(problem: Problem, *offer: Any) -> Any:
        return (rival if problem.key == own.problem.key else policy).function(problem, *offer)

    return Trial(name, replace(policy, function=choose), runs * (picks[rival].estimate - own.chosen.estimate))


def page(sections: Sequence[Section], machine: str) -> str:
    from jinja2 import Environment, StrictUndefined

    def shown(value: Any) -> Any:
        return printable(value) if type(value) is str else value

    def text_of(name: str) -> str:
        return files("shapewise.lab").joinpath(name).read_text("utf-8")

    def tag(name: str) -> str:
        return tags.setdefault(name, f"t{len(tags)}")

    tags: dict[str, str] = {}
    environment = Environment(autoescape=True, undefined=StrictUndefined, finalize=shown, trim_blocks=True)
    helpers = counted, decimal, duration, listed, short_place, tag, text_of
    environment.globals.update({helper.__name__: helper for helper in helpers})
    return environment.from_string(text_of("report.html")).render(
        sections=sections, machine=machine, BUSY=BUSY
    )
