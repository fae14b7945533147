"""The ways to answer one program's questions about fusion."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import get_args

from shapewise.machine.target import Target
from shapewise.passes.planning.built_in import DEFAULT
from shapewise.passes.planning.fusion import Fusion, FusionKind
from shapewise.passes.planning.policy import Fuse, Policy


@dataclass(frozen=True)
class Fusing:
    """Each question that a rule was asked, with its answer. Later questions depend on earlier answers."""

    key: str
    answers: tuple[tuple[Fusion, bool], ...] = field(compare=False)

    @classmethod
    def of(cls, answers: list[tuple[Fusion, bool]]) -> "Fusing":
        taken = [fusion.key for fusion, fuse in answers if fuse]
        return cls(hashlib.sha256(repr(taken).encode()).hexdigest()[:16], tuple(answers))

    @property
    def fused(self) -> bool:
        return any(fuse for _, fuse in self.answers)

    def __str__(self) -> str:
        taken, declined = ([f.kind for f, fuse in self.answers if fuse == answer] for answer in (True, False))
        if not taken or not declined:
            return "fuse all" if taken else "fuse none"
        if set(taken) & set(declined):
            return f"fuse {len(taken)} of {len(self.answers)}"
        return f"no {', '.join(dict.fromkeys(declined))}"

    def rule(self, flipped: Fusion | None = None) -> Fuse:
        """Gives these answers again, but for one. The default answers any new question."""
        known = {
            fusion.key: fuse != bool(flipped and fusion.key == flipped.key) for fusion, fuse in self.answers
        }
        return lambda fusion, target: (
            known[fusion.key] if fusion.key in known else DEFAULT.fuse(fusion, target)
        )


def with_default_plans(rule: Fuse) -> Policy:
    return Policy("sweep", DEFAULT.function, rule)


def listened(rule: Fuse, run: Callable[[Policy], object]) -> Fusing:
    """What `run` asks of the rule."""
    answers, policy = [], with_default_plans(rule)

    def fuse(fusion: Fusion, target: Target) -> bool:
        answers.append((fusion, policy.fuse(fusion, target)[0]))
        return answers[-1][1]

    run(with_default_plans(fuse))
    return Fusing.of(answers)


def rival_rules(default: Fusing) -> Iterator[Fuse]:
    """All, none, all but one kind, and the default's with one answer changed, the closest call first."""
    yield lambda fusion, target: True
    yield lambda fusion, target: False
    for kind in get_args(FusionKind):
        yield lambda fusion, target, kind=kind: fusion.kind != kind  # type: ignore[misc]
    distinct = {fusion.key: fusion for fusion, _ in default.answers}
    yield from map(default.rule, sorted(distinct.values(), key=lambda fusion: abs(fusion.gain)))
