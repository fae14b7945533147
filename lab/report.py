"""One HTML page: each policy's kernels as a picture, and each decision with its reason and its worth."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, NamedTuple

from shapewise.dialects.errors import printable
from shapewise.lab.bench import Bench
from shapewise.lab.compiled import Compiled
from shapewise.lab.drawing import Drawing
from shapewise.lab.explanation import is_disputed
from shapewise.lab.outline import Outline, Step, short_place
from shapewise.lab.profiling import Row, rows_of, time_kernels
from shapewise.lab.subjects import Subject
from shapewise.lab.terminal import counted, duration, status
from shapewise.lab.timing import Ratio, Timing, compare
from shapewise.passes.fuse_kernels import FusionDecision
from shapewise.passes.planning.policy import Policy

_RACE_SECONDS = 3
"""For each second that a decision is timed, the policies race for this long."""


@dataclass
class Card:
    """One decision, as the page shows it."""

    policy: str
    decision: FusionDecision
    tag: str
    op_tags: str
    place: str
    source: str
    is_baseline: bool
    is_disputed: bool
    estimate: float
    """The seconds that fusing is estimated to save, in all the runs of its function."""
    worth: Ratio | None = None


class Side(NamedTuple):
    """One policy's half of a section."""

    policy: str
    timing: Timing
    rows: Sequence[Row]
    pictures: Mapping[str, str]
    """By their titles."""


class Section(NamedTuple):
    subject: Subject
    sides: Sequence[Side]
    cards: Sequence[Card]


def section(subject: Subject, policies: Mapping[str, Policy], bench: Bench, deadline: float) -> Section:
    """After the `deadline`, the decisions that are left go unmeasured."""
    outlines, calls, timed, tags = {}, {}, {}, dict[str, str]()
    for name, policy in policies.items():
        status(f"{subject.name}: compiling under {name}", logged=True)
        outlines[name] = Outline(compiled := Compiled(subject, policy, bench.threads))
        calls[name], timed[name] = compiled.call(), time_kernels(outlines[name])
    timings = compare(calls, _RACE_SECONDS * bench.seconds)

    def tag(name: str) -> str:
        return tags.setdefault(name, f"t{len(tags)}")

    cards = [card for name in outlines for card in _cards(name, outlines, tag)]
    for card in sorted(cards, key=_interest, reverse=True):
        if card.decision.fusion and time.monotonic() < deadline:
            card.worth = bench.worth(card.policy, outlines[card.policy], card.decision).timing.speedup

    # Each policy's kernels were timed at another moment, so they are scaled to the times of the paired race.
    seconds = {name: defaultdict[Step, float](float) for name in policies}
    for name, kernels in timed.items():
        whole = next(iter(timings.values())).seconds / timings[name].speedup.value
        scale = whole / (sum(kernel.seconds for kernel in kernels) or 1)
        timed[name] = [kernel._replace(seconds=scale * kernel.seconds) for kernel in kernels]
        for kernel in timed[name]:
            seconds[name][kernel.step] += kernel.seconds
    hottest = max((each for steps in seconds.values() for each in steps.values()), default=1)

    sides = []
    for name, outline in outlines.items():
        status(f"{subject.name}: drawing {name}")
        pictures, marked = {}, [(card.decision, card.tag) for card in cards if card.policy == name]
        for function, runs in sorted(outline.calls.items(), key=lambda call: -call[1]):
            title = function.sym_name.data if len(outline.calls) > 1 else ""
            title += f", called {runs:,} times" if runs > 1 else ""
            pictures[title] = Drawing(outline, function, seconds[name], hottest, tag).svg(marked)
        rows = sorted(rows_of(outline, timed[name]), key=lambda row: -row.seconds)
        sides.append(Side(name, timings[name], rows, pictures))
    return Section(subject, sides, sorted(cards, key=_interest, reverse=True))


def _cards(policy: str, outlines: Mapping[str, Outline], tag: Callable[[str], str]) -> Iterator[Card]:
    outline = outlines[policy]
    for decision in outline.fusions:
        place, runs = outline.place_of(decision.members[0]), outline.runs_of(decision.members[0])
        yield Card(
            policy,
            decision,
            tag(f"{policy} {decision.id}"),
            " ".join(tag(outline.names[op]) for op in decision.members),
            short_place(place),
            outline.source_of(place),
            policy == next(iter(outlines)),
            is_disputed(decision, outline, outlines),
            decision.fusion.gain * runs if decision.fusion else 0,
        )


def _interest(card: Card) -> tuple[float, ...]:
    """The order in which decisions are measured, and then shown."""
    measured = abs(math.log(card.worth.value)) if card.worth and card.worth.is_clear else 0
    is_legal = bool(card.decision.fusion)
    return measured, bool(card.worth), is_legal, not card.is_baseline, card.is_disputed, abs(card.estimate)


def page(sections: Sequence[Section], machine: str) -> str:
    from jinja2 import Environment, StrictUndefined

    def shown(value: Any) -> Any:
        return printable(value) if type(value) is str else value

    environment = Environment(autoescape=True, undefined=StrictUndefined, finalize=shown, trim_blocks=True)
    environment.globals.update(duration=duration, counted=counted, log=math.log)
    template = environment.from_string(files("shapewise.lab").joinpath("report.html").read_text("utf-8"))
    return template.render(sections=sections, machine=machine)
