"""What the compiler decided for each op of a program, and why, as data and as text."""

import linecache
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from shapewise.dialects.errors import location_of
from shapewise.lab.compiled import Compiled
from shapewise.lab.terminal import duration
from shapewise.passes.decisions import Note, listening
from shapewise.passes.fuse_kernels import FusionDecision
from shapewise.passes.plan import Decision
from shapewise.passes.planning.candidates import Candidate
from shapewise.passes.widen_indices import Widening
from shapewise.runtime.calls.variants import lowered

_RUNNERS_UP = 4
_WIDENINGS = 3


@dataclass
class Explanation:
    decision: Decision
    location: str
    source: str
    """The line that the op is on."""
    notes: list[str] = field(default_factory=list)
    widened: list[Widening] = field(default_factory=list)
    fusions: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Those that end at this op, by the order in which they were decided."""

    @property
    def runners_up(self) -> list[Candidate]:
        """Cheapest estimate first."""
        return [c for c in self.decision.candidates if c.plan != self.decision.chosen.plan]

    def as_json(self) -> dict[str, Any]:
        problem, chosen = self.decision.problem, self.decision.chosen
        return {
            "op": f"sw.{problem.op}",
            "location": self.location,
            "source": self.source,
            "problem": {**asdict(problem), "flops": problem.flops, "bytes": problem.bytes},
            **_candidate_json(chosen),
            "reason": chosen.reason,
            "notes": list(self.notes),
            "runners_up": [_candidate_json(candidate) for candidate in self.runners_up],
            "fusions": list(self.fusions.values()),
            "widened": [widening._asdict() for widening in self.widened],
        }

    def lines(self, everything: bool) -> Iterator[tuple[str, str]]:
        """Each line of the text, with its label."""
        problem, chosen = self.decision.problem, self.decision.chosen
        yield "source", self.source
        yield "problem", ", ".join(f"{name} {size}" for name, size in problem.sizes.items())
        types = "/".join(dict.fromkeys(problem.types.values()))
        yield "", f"{types}, {problem.flops:,} FLOPs, {problem.bytes:,} bytes"
        yield "plan", f"{chosen.plan} (estimate {duration(chosen.estimate)})"
        yield "reason", chosen.reason
        yield from (("note", note) for note in self.notes)
        yield "padding", f"{chosen.waste:.1%} of the arithmetic" if chosen.waste else "none"

        shown = self.runners_up if everything else _unlike(self.runners_up, chosen)
        rows = [
            f"{duration(c.estimate):>8}  {c.plan}" + f" ({c.waste:.0%} padding)" * (c.waste >= 0.005)
            for c in shown
        ]
        yield from _labelled("runners-up", rows or ["none"], len(self.runners_up) - len(shown))
        rows = list(dict.fromkeys(map(widening_text, self.widened)))
        count = len(rows) if everything else _WIDENINGS
        yield from _labelled("indices", rows[:count] or ["all fit in i32"], len(rows) - count)


def _candidate_json(candidate: Candidate) -> dict[str, Any]:
    return {**candidate.plan.as_dict(), "estimate": candidate.estimate, "waste": candidate.waste}


def widening_text(widening: Widening) -> str:
    return f"widened to i64: {widening.what}, whose range is {widening.low}..{widening.high}"


def _labelled(label: str, rows: Sequence[str], left_out: int) -> Iterator[tuple[str, str]]:
    for number, row in enumerate([*rows, *[f"and {left_out} more (--all lists them)"] * (left_out > 0)]):
        yield "" if number else label, row


def _unlike(candidates: Sequence[Candidate], chosen: Candidate) -> list[Candidate]:
    """The best of each other way to fuse, thread and align, since near twins of the plan tell little."""
    best = {(c.fused, c.threads == 1, c.align_rows): c for c in reversed(candidates)}
    best.pop((chosen.fused, chosen.threads == 1, chosen.align_rows), None)
    shown = list(dict.fromkeys([*candidates[:1], *best.values(), *candidates[:_RUNNERS_UP]]))
    return sorted(shown[: max(_RUNNERS_UP, len(best) + 1)], key=candidates.index)


def _line(location: str) -> int:
    return int(location.rsplit(":", 2)[1]) if location else 0


def fusion_json(decision: FusionDecision) -> dict[str, Any]:
    names = ("id", "kind", "ops", "locations", "status", "reason")
    return {name: getattr(decision, name) for name in names} | (
        decision.fusion.facts() if decision.fusion else {}
    )


def _source(location: str, text: str, name: str) -> str:
    """A traced op has the place of its Python line."""
    file = location.rsplit(":", 2)[0]
    if file != name:
        return linecache.getline(file, _line(location)).strip() if file.endswith(".py") else ""
    return "".join(["", *text.split("\n")][_line(location) :][:1]).strip()


def explain(compiled: Compiled) -> tuple[list[Explanation], list[Widening]]:
    """Also returns the widenings of no decision."""
    source = compiled.subject.text or ("", "")
    with listening() as heard:
        lowered(compiled.specialize()[0])
    decisions, widenings = list({d.op: d for d in heard.of(Decision)}.values()), heard.of(Widening)
    places = [location_of(decision.op) for decision in decisions]
    explanations = [Explanation(d, at, _source(at, *source)) for d, at in zip(decisions, places)]

    def owner(location: str) -> Explanation:
        # The later ops of a group, and copies for layout ops, count with the decision before them.
        earlier = (e for e in explanations if _line(e.location) <= _line(location))
        return max(earlier, key=lambda e: _line(e.location), default=explanations[0])

    for note in heard.of(Note) if explanations else ():
        owner(note.location).notes.append(note.text)
    by_op = {explanation.decision.op: explanation for explanation in explanations}
    for order, fusion in enumerate(heard.of(FusionDecision) if explanations else ()):
        last = fusion.members[-1]
        (by_op.get(last) or owner(location_of(last))).fusions[order] = fusion_json(fusion)
    for widening in widenings if explanations else ():
        owner(widening.location).widened.append(widening)
    return explanations, [] if explanations else widenings
