"""The policies that have names. They import the planner late, since a warm start asks them nothing."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

from shapewise.dialects.plan import STREAM
from shapewise.machine.target import Target
from shapewise.passes.planning.policy import Policy

if TYPE_CHECKING:
    from shapewise.lowering.kernels.problem import Problem
    from shapewise.passes.fusing.graph import Fusion, KernelGraph
    from shapewise.passes.planning.candidates import Candidate


_WORTH_TWICE_THE_TIME = 1 << 30
"""Bytes of temporaries. So a fusion that frees 10 MB may lose 1% of its kernels' time."""


def _summary(candidate: Candidate) -> str:
    threads = f"{candidate.threads} thread{'s' * (candidate.threads > 1)}"
    return f"{candidate.estimate * 1e6:,.1f} us {'fused' if candidate.fused else 'unfused'} on {threads}"


def as_asked(problem: Problem, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
    from shapewise.lowering.kernels.families import family_for

    return [c for c in candidates if family_for(problem).is_as_asked(problem, c)] or candidates


def _cheapest(problem: Problem, target: Target, candidates: Sequence[Candidate]) -> Candidate:
    """Its reason names the best plans that differ from it in fusion alone, or in threads alone."""
    families: dict[tuple[bool, int], Candidate] = {}
    for candidate in sorted(as_asked(problem, candidates), key=lambda candidate: candidate.estimate):
        families.setdefault((candidate.fused, candidate.threads), candidate)
    best, *others = families.values()
    rivals = [
        _summary(rival) for rival in others if rival.fused == best.fused or rival.threads == best.threads
    ]
    against = f", against {' and '.join(rivals)}" if rivals else ""
    return best.because(f"lowest estimate: {best.estimate * 1e6:,.1f} us{against}")


def _forced(
    fused: bool, threads: int | None, problem: Problem, target: Target, candidates: Sequence[Candidate]
) -> Candidate:
    name = "fused" if fused else "unfused"
    candidates = [c for c in candidates if c.threads == threads] or candidates
    matching = as_asked(problem, [c for c in candidates if c.fused == fused])
    best = min(matching or candidates, key=lambda candidate: candidate.estimate)
    return best.because(
        f"the {name} policy's cheapest" if matching else f"this {problem.op} has no {name} form"
    )


def _invariant(problem: Problem, target: Target, candidates: Sequence[Candidate]) -> Candidate:
    """A plan that the IR pins may leave none that is invariant."""
    from shapewise.lowering.kernels.families import family_for

    kept = [
        c for c in candidates if c.kernel != STREAM and family_for(problem).is_invariant(problem, target, c)
    ]
    if not kept:
        return candidates[0].because("no candidate is invariant")
    return kept[0].because("the cheapest that gives a row the same bits at any batch size and thread count")


def _if_it_gains(fusion: Fusion, target: Target) -> tuple[bool, str]:
    if fusion.gain > 0:
        return True, f"estimated to save {fusion.gain * 1e6:,.1f} us"
    loss = f"estimated to lose {-fusion.gain * 1e6:,.1f} us"
    grouping, change = fusion.graph.grouping, fusion.move.change
    if -fusion.gain < grouping.seconds(change.before) * min(1, fusion.freed_bytes / _WORTH_TWICE_THE_TIME):
        return True, f"{loss}, but it frees {fusion.freed_bytes:,} bytes"
    # The other copies can repay no more than the producer takes.
    if (
        fusion.duplicates
        and -fusion.gain < grouping.seconds([fusion.move.producer])
        and (gain := fusion.gain_in_all) > 0
    ):
        return True, f"{loss}, but to save {gain * 1e6:,.1f} us once every reader has a copy"
    return False, loss


def _if_it_keeps_the_bits(fusion: Fusion, target: Target) -> tuple[bool, str]:
    """What gains depends on the batch size, so the answer must not show in the result."""
    return (False, "a sum would take another order") if fusion.reorders else _if_it_gains(fusion, target)


def _search(graph: KernelGraph, target: Target) -> KernelGraph:
    from shapewise.passes.fusing.orders import search

    return search(graph, target)


DEFAULT = Policy("default", _cheapest, _if_it_gains)


@cache
def built_in_policy(name: str, threads: int | None) -> Policy:
    named = (
        DEFAULT,
        Policy("never", _cheapest, lambda fusion, target: False),
        Policy("search", _cheapest, _if_it_gains, partition_function=_search),
        Policy("invariant", _invariant, _if_it_keeps_the_bits),
        Policy("fused", partial(_forced, True, threads), lambda fusion, target: True),
        Policy("unfused", partial(_forced, False, threads), lambda fusion, target: False),
    )
    return next(policy for policy in named if policy.name == name)
