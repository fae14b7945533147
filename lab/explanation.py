"""What the compiler decided in a program, and why, as text and as data; or where policies differ."""

import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.filesize import decimal
from xdsl.ir import Operation

from shapewise.dialects.errors import location_of, printable
from shapewise.lab.outline import Outline, Step, short_place
from shapewise.lab.questions import questions
from shapewise.lab.terminal import counted, duration, print_table, say
from shapewise.passes.decisions import Note
from shapewise.passes.fuse_kernels import FusionDecision
from shapewise.passes.plan import Decision
from shapewise.passes.planning.candidates import Candidate
from shapewise.passes.widen_indices import Widening

_RUNNERS_UP, _WIDENINGS, _INDENT = 4, 3, 14
_MANY_PLANS = 8
"""With more than this, the plans of pointwise ops, and repeats of any decision, are shown only on request."""


@dataclass
class Explanation:
    """One op's plan, with all else that was decided there."""

    outline: Outline
    decision: Decision
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    fusions: list[FusionDecision] = field(default_factory=list)
    """Those that end at this op."""

    @property
    def place(self) -> str:
        return self.outline.place_of(self.decision.op)

    @property
    def runners_up(self) -> list[Candidate]:
        """Cheapest estimate first."""
        return [c for c in self.decision.candidates if c.plan != self.decision.chosen.plan]

    @property
    def widened(self) -> list[Widening]:
        return [widening for step in self.steps for widening in step.widened]

    def as_json(self, policy: str) -> dict[str, Any]:
        problem, chosen = self.decision.problem, self.decision.chosen
        return {
            "subject": self.outline.subject.name,
            "policy": policy,
            "op": problem.options.get("op", f"sw.{problem.op}"),
            "location": location_of(self.decision.op),
            "place": self.place,
            "source": self.outline.source_of(self.place),
            "problem": {**asdict(problem), "flops": problem.flops, "bytes": problem.bytes},
            **_candidate_json(chosen),
            "reason": chosen.reason,
            "notes": self.notes,
            "runners_up": list(map(_candidate_json, self.runners_up)),
            "fusions": list(map(fusion_json, self.fusions)),
            "kernels": sum((step.kernels for step in self.steps), Counter[str]()),
            "widened": [widening._asdict() for widening in self.widened],
            "peak_bytes": self.outline.peak_bytes,
            "profile": self.outline.target.profile.name,
        }

    def lines(self, everything: bool) -> Iterator[tuple[str, str]]:
        """Each line of the text, with its label."""
        problem, chosen = self.decision.problem, self.decision.chosen
        if source := self.outline.source_of(self.place):
            yield "source", textwrap.shorten(source, _width() - _INDENT, placeholder=" ...")
        yield "problem", ", ".join(f"{name} {size}" for name, size in problem.sizes.items())
        types = "/".join(dict.fromkeys(problem.types.values()))
        yield "", f"{types}, {problem.flops:,} FLOPs, {problem.bytes:,} bytes"
        yield "plan", f"{chosen.plan} (estimate {duration(chosen.estimate)})"
        yield "reason", chosen.reason
        yield from (("note", note) for note in self.notes)
        yield "padding", f"{chosen.waste:.1%} of the arithmetic" if chosen.waste else "none"

        shown = self.runners_up if everything else _unlike(self.runners_up, chosen)
        padding = [f" ({c.waste:.0%} padding)" if c.waste >= 0.005 else "" for c in shown]
        rows = [f"{duration(c.estimate):>8}  {c.plan}{waste}" for c, waste in zip(shown, padding)]
        yield from _labelled("runners-up", rows or ["none"], len(self.runners_up) - len(shown))
        rows = list(dict.fromkeys(map(_widening_text, self.widened)))
        count = len(rows) if everything else _WIDENINGS
        yield from _labelled("indices", rows[:count] or ["all fit in i32"], len(rows) - count)


def explanations(outline: Outline) -> list[Explanation]:
    found: dict[Operation, Explanation] = {
        decision.op: Explanation(outline, decision) for decision in outline.plans
    }

    def owner(location: str, ops: Iterable[Operation] = ()) -> Explanation:
        """The parts of an op that was decomposed, and copies for views, count with the plan before them."""
        earlier = [e for e in found.values() if _position(location_of(e.decision.op)) <= _position(location)]
        nearest = max(earlier, key=lambda e: _position(location_of(e.decision.op)), default=None)
        return next((found[op] for op in ops if op in found), nearest or next(iter(found.values())))

    if found:
        for note in outline.decisions.of(Note):
            owner(note.location).notes.append(note.text)
        for fusion in outline.fusions:
            owner(location_of(fusion.members[-1]), fusion.members[-1:]).fusions.append(fusion)
        for step in outline.steps:
            owner(location_of(step.op) if step.op else "", step.members).steps.append(step)
    return list(found.values())


def _position(location: str) -> list[int]:
    return list(map(int, location.rsplit(":", 2)[1:]))


def fusion_json(decision: FusionDecision) -> dict[str, Any]:
    found = {name: getattr(decision, name) for name in ("id", "kind", "ops", "locations", "status", "reason")}
    return found | (decision.fusion.facts() if decision.fusion else {})


def _candidate_json(candidate: Candidate) -> dict[str, Any]:
    return {**candidate.plan.as_dict(), "estimate": candidate.estimate, "waste": candidate.waste}


def _widening_text(widening: Widening) -> str:
    return f"widened to i64: {widening.what}, whose range is {widening.low}..{widening.high}"


def _labelled(label: str, rows: list[str], left_out: int) -> Iterator[tuple[str, str]]:
    more = [f"and {left_out} more (--all lists them)"] if left_out > 0 else []
    for number, row in enumerate(rows + more):
        yield "" if number else label, row


def _unlike(candidates: Sequence[Candidate], chosen: Candidate) -> list[Candidate]:
    """The best of each other way to fuse, thread and align, since near twins of the plan tell little."""
    best = {(c.fused, c.threads == 1, c.align_rows): c for c in reversed(candidates)}
    best.pop((chosen.fused, chosen.threads == 1, chosen.align_rows), None)
    shown = list(dict.fromkeys([*candidates[:1], *best.values(), *candidates[:_RUNNERS_UP]]))
    return sorted(shown[: max(_RUNNERS_UP, len(best) + 1)], key=candidates.index)


def _width() -> int:
    return max(60, shutil.get_terminal_size().columns) if sys.stdout.isatty() else 110


def _print_lines(lines: Iterable[tuple[str, str]]) -> None:
    for label, text in lines:
        head = f"  {printable(label)} ".ljust(_INDENT)
        say(
            *textwrap.wrap(
                printable(text) or "-", _width(), initial_indent=head, subsequent_indent=" " * _INDENT
            )
        )


def _fusion_lines(outline: Outline, decision: FusionDecision) -> Iterator[tuple[str, str]]:
    text, fusion = f"{decision.kind} of {', '.join(decision.ops)}", decision.fusion
    saved = f" ({fusion.saved_bytes:,} bytes saved, {fusion.extra_flops:,} FLOPs repeated)" if fusion else ""
    yield decision.status, text + saved
    yield "", " to ".join(dict.fromkeys(short_place(outline.place_of(decision.members[i])) for i in (0, -1)))


def print_summary(policy: str, outline: Outline) -> None:
    statuses = Counter(fusion.status for fusion in outline.fusions)
    text = f"{outline.subject.name}, under {policy}: {counted(outline.kernel_count, 'kernel')}"
    text += f", estimated at {duration(outline.estimate)}." if outline.estimate else "."
    if outline.calls:
        text += f" Temporaries peak at {decimal(outline.peak_bytes)}."
    if statuses:
        text += " Fusions: {fused} taken, {declined} declined, {illegal} illegal.".format_map(statuses)
    say(text)


def print_explanation(outline: Outline, everything: bool) -> None:
    rows = []
    for steps in outline.alike_steps():
        estimate = sum(step.runs * step.price.seconds for step in steps if step.price)
        figures = [duration(estimate), f"{estimate / outline.estimate:.0%}"] if estimate else ["-", "-"]
        runs = str(sum(step.runs for step in steps))
        rows.append([runs, *figures, ", ".join(steps[0].kernels), steps[0].ops, short_place(steps[0].place)])
    say("")
    print_table(["runs", "estimate", "share", "kernels", "ops", "place"], rows, words=(3, 4, 5))

    shown = found = explanations(outline)
    if len(found) > _MANY_PLANS and not everything:
        telling = [
            e for e in reversed(found) if e.notes or e.widened or e.decision.chosen.kernel != "rowwise"
        ]
        firsts = {(e.decision.problem.key, e.decision.chosen.plan, *e.notes): e.decision.op for e in telling}
        shown = [explanation for explanation in found if explanation.decision.op in firsts.values()]
    for explanation in shown:
        problem = explanation.decision.problem
        say("", f"{short_place(explanation.place)}: {problem.options.get('op', f'sw.{problem.op}')}")
        _print_lines(explanation.lines(everything))
    if len(shown) < len(found):
        say("", f"{len(found) - len(shown)} more plans are pointwise or repeat these (--all lists them).")
    if not found:
        say("", "no op here needs a plan")
        widened = (widening for step in outline.steps for widening in step.widened)
        _print_lines(dict.fromkeys(("indices", f"{w.location}: {_widening_text(w)}") for w in widened))
    alike: dict[object, list[FusionDecision]] = {}
    for number, fusion in enumerate(outline.fusions):
        is_merged = len(found) > _MANY_PLANS and not everything
        key = (fusion.kind, *fusion.ops, fusion.status, fusion.reason, fusion.fusion and fusion.fusion.key)
        alike.setdefault(key if is_merged else number, []).append(fusion)
    if alike:
        say("", "Fusions:")
    for fusion, *others in alike.values():
        more = f" (and {len(others)} more like it)" if others else ""
        _print_lines([*_fusion_lines(outline, fusion), ("", fusion.reason + more)])


def differences(outlines: Mapping[str, Outline]) -> dict[str, list[Explanation]]:
    """For each policy, the plans that not all share, and the fusions whose ops not all put in one kernel."""
    disputed = [question for alike in questions(outlines) for question in alike if question.is_disputed]
    given = {id(answer.decision) for question in disputed for answer in question.answers.values()}
    found = {policy: explanations(outline) for policy, outline in outlines.items()}
    for policy, each in found.items():
        for explanation in each:
            explanation.fusions = [fusion for fusion in explanation.fusions if id(fusion) in given]
        found[policy] = [e for e in each if e.fusions or id(e.decision) in given]
    return found


def print_differences(outlines: Mapping[str, Outline]) -> None:
    disputed = [alike for alike in questions(outlines) if alike[0].is_disputed]
    say(f"They differ in {counted(len(disputed), 'decision')}.")
    for question, *others in disputed:
        more = f" (and {len(others)} more like it)" if others else ""
        say("", f"{short_place(question.place)}: {question.title}{more}")
        _print_lines((policy, f"{a.status}: {a.reason}") for policy, a in question.answers.items())
