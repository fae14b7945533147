"""Each question that a program puts to its policies, with all their answers. `explain` and `report` show it.

A question is "should these ops be one kernel?" or "which plan should this op get?". Policies reach their
kernels by different steps, so one that was never asked still has an answer: what became of those ops.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from shapewise.dialects.plan import Plan
from shapewise.lab.outline import Outline, listed
from shapewise.passes.fuse_kernels import FusionDecision
from shapewise.passes.plan import Decision


class Answer(NamedTuple):
    status: str
    """It is "fused", "declined", "illegal", "apart" or "absent"; or a plan, in words."""
    reason: str
    outcome: bool | Plan
    ops: Sequence[Operation]
    """In this policy's own IR."""
    decision: FusionDecision | Decision | None = None
    """None if this policy was not asked."""


class Question(NamedTuple):
    kind: str
    """A kind of fusion, or "plan"."""
    outline: Outline
    members: Sequence[Operation]
    """Its ops in that outline, whose policy was asked."""
    answers: dict[str, Answer]

    @property
    def title(self) -> str:
        return f"{self.kind} of {listed(self.members)}"

    @property
    def place(self) -> str:
        return self.outline.place_of(self.members[0])

    @property
    def is_disputed(self) -> bool:
        return len({answer.outcome for answer in self.answers.values()}) > 1


def questions(outlines: Mapping[str, Outline]) -> list[list[Question]]:
    """Each with its repeats in equal layers, if those got the same answers."""
    alike: dict[object, list[Question]] = {}
    for question in (*_about_plans(outlines), *_about_fusions(outlines)):
        ops = map(question.outline.likeness, question.members)
        said = ((policy, a.status, a.decision is None) for policy, a in question.answers.items())
        alike.setdefault((question.kind, *ops, *said), []).append(question)
    return list(alike.values())


def _about_plans(outlines: Mapping[str, Outline]) -> Iterator[Question]:
    found: dict[object, Question] = {}
    for policy, outline in outlines.items():
        seen = Counter[object]()
        for decision in outline.plans:
            op, chosen = decision.op, decision.chosen
            seen[key := (outline.place_of(op), decision.problem.op)] += 1
            if op.plan == chosen.plan:  # or else that of its kernel's main op has overruled it
                question = found.setdefault((key, seen[key]), Question("plan", outline, [op], {}))
                ops = outline.ops_for(outline, [op])
                question.answers[policy] = Answer(str(chosen.plan), chosen.reason, chosen.plan, ops, decision)
    yield from found.values()


def _about_fusions(outlines: Mapping[str, Outline]) -> Iterator[Question]:
    asked: dict[tuple[frozenset[str], bool], dict[str, FusionDecision]] = {}
    refusals: dict[tuple[str, str], list[FusionDecision]] = {}
    for policy, outline in outlines.items():
        for decision in outline.fusions:
            names = frozenset(outline.names[op] for op in decision.members)
            asked.setdefault((names, decision.kind == "recompute"), {}).setdefault(policy, decision)
            for name in names if decision.status != "fused" else ():
                refusals.setdefault((policy, name), []).append(decision)
    for (names, _), decisions in asked.items():
        (asker, first), *_ = decisions.items()
        answers = {}
        for policy, outline in outlines.items():
            ops = outline.ops_for(outlines[asker], first.members)
            if own := decisions.get(policy):
                answers[policy] = Answer(own.status, own.reason, own.status == "fused", ops, own)
            elif outline.is_one_kernel(names):
                answers[policy] = Answer("fused", "by other steps", True, ops)
            elif names <= outline.ops_named.keys():
                near = (other for op in ops for other in refusals.get((policy, outline.names[op]), ()))
                answers[policy] = Answer("apart", _why_apart(outline, names, near), False, ops)
            else:
                answers[policy] = Answer("absent", "it has other ops here", False, ops)
        yield Question(first.kind, outlines[asker], first.members, answers)


def _why_apart(outline: Outline, names: frozenset[str], refusals: Iterable[FusionDecision]) -> str:
    """The reason of a refusal that parts those ops."""
    for refusal in refusals:
        if not outline.is_one_kernel(names.intersection(outline.names[op] for op in refusal.members)):
            return f"part of it is {refusal.status} ({refusal.reason})"
    return "it was not asked"
