"""Whole subjects under several policies, and what each of one policy's fusion decisions is worth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shapewise.lab.compiled import Compiled, arranged_afresh
from shapewise.lab.explanation import fusion_json
from shapewise.lab.journal import Journal, key_for
from shapewise.lab.outline import Outline, peak_bytes
from shapewise.lab.subjects import ModelOptions, Subject
from shapewise.lab.terminal import status
from shapewise.lab.timing import Call, Ratio, Timing, compare
from shapewise.passes.fuse_kernels import FusionDecision
from shapewise.passes.planning.policy import Policy


class Result(NamedTuple):
    """One subject under one policy."""

    source: str
    phase: str
    policy: str
    kernels: int
    tokens: int
    """What a model reads or writes in that time."""
    timing: Timing
    peak_bytes: int
    digest: str
    """Of the machine code."""

    def as_json(self) -> dict[str, Any]:
        found = {"subject": self.source, "policy": self.policy, "measure": self.phase or "call"}
        rate = {"tokens_per_second": self.tokens / self.timing.seconds} if self.tokens else {}
        code = {"kernels": self.kernels, "peak_bytes": self.peak_bytes, "code_digest": self.digest}
        return {**found, **code, **self.timing.as_json(), **rate}


class Standing(NamedTuple):
    """One policy across the subjects, against the first."""

    policy: str
    speedup: Ratio
    """The geometric mean."""
    verdicts: Sequence[str]
    worst: Result
    kernels: int

    def as_json(self) -> dict[str, Any]:
        return {"policy": self.policy, "speedup": self.speedup.value, "speedup_interval": self.speedup[1:]}


class Worth(NamedTuple):
    """One fusion decision. Its speedup is the time with this one answer changed, over the time as it is."""

    subject: str
    policy: str
    decision: FusionDecision
    place: str
    runs: int
    timing: Timing

    def as_json(self) -> dict[str, Any]:
        is_fused, speedup = self.decision.status == "fused", self.timing.speedup
        fusing = speedup if is_fused else speedup.inverse
        return {
            **{"subject": self.subject, "policy": self.policy, "fused": is_fused, "place": self.place},
            **fusion_json(self.decision),
            **self.timing.as_json(),
            "runs": self.runs,
            "changed_seconds": self.timing.seconds * speedup.value,
            "fusing_speedup": fusing.value,
            "fusing_speedup_interval": fusing[1:],
        }


@dataclass(frozen=True)
class Bench:
    journal: Journal
    threads: int | None
    seconds: float
    options: ModelOptions

    def race(
        self, subject: Subject, rivals: Mapping[str, Compiled], seconds: float | None = None
    ) -> dict[str, Timing]:
        """The first is the baseline."""
        seconds = self.seconds if seconds is None else seconds
        key = key_for(subject, [each.digest for each in rivals.values()], self.threads, seconds)
        return self.journal.timings(key, rivals, lambda: compare(partial(arranged_afresh, rivals), seconds))

    def results(self, subject: Subject, policies: Mapping[str, Policy]) -> list[Result]:
        """The first policy is the baseline."""
        compiled, kernels = {}, {}
        for name, policy in policies.items():
            status(f"{subject.name}: compiling under {name}", logged=bool(subject.model))
            compiled[name] = Compiled(subject, policy, self.threads)
            kernels[name] = compiled[name].count_kernels()
        status(f"{subject.name}: timing", logged=bool(subject.model))
        if subject.phase == "prefill":
            # A prompt may run other code than that of its first chunk, so its times are not kept.
            calls = {name: self._prefill(each) for name, each in compiled.items()}
            timings = Journal(None).timings("", calls, lambda: compare(calls, self.seconds))
        else:
            timings = self.race(subject, compiled)
        tokens = self.options.prompt_tokens if subject.model else 0
        if subject.phase == "decode":
            steps, tokens = self.options.new_tokens, self.options.new_tokens * subject.tokens
            timings = {name: timing.repeated(steps) for name, timing in timings.items()}
        results = []
        for name, each in compiled.items():
            figures = kernels[name], tokens, timings[name], peak_bytes(*each.specialize()), each.digest
            results.append(Result(subject.source, subject.phase, name, *figures))
        return results

    def worth(self, policy: str, outline: Outline, decision: FusionDecision) -> Worth:
        compiled, subject, first = outline.compiled, outline.subject, decision.members[0]
        status(f"{subject.name}: changing the {decision.kind} of {', '.join(decision.ops)}")
        changed = compiled.with_answers({decision.id: decision.status != "fused"})
        timing = self.race(subject, {"changed": changed, "as it is": compiled})["as it is"]
        return Worth(subject.name, policy, decision, outline.place_of(first), outline.runs_of(first), timing)

    def _prefill(self, compiled: Compiled) -> Call:
        """A whole prompt, in all its chunks. Each is new, so that none finds its start in the cache."""
        model, rng = compiled.subject.model.with_policy(compiled.policy), np.random.default_rng(0)

        def call() -> None:
            list(model.generate(rng.integers(model.config.vocabulary, size=self.options.prompt_tokens), 1))

        call()
        return call


def by_estimate(outline: Outline) -> list[FusionDecision]:
    """The legal fusions, those with the most at stake first."""
    stakes = {d.id: abs(d.fusion.gain) * outline.runs_of(d.members[-1]) for d in outline.fusions if d.fusion}
    return sorted({d.id: d for d in outline.fusions if d.fusion}.values(), key=lambda d: -stakes[d.id])


def league(results: Sequence[Result]) -> list[Standing]:
    """The fastest first."""
    standings = []
    for policy in dict.fromkeys(result.policy for result in results):
        own = [result for result in results if result.policy == policy]
        speedups = [result.timing.speedup for result in own]
        mean, worst = Ratio.mean_of(speedups), own[speedups.index(min(speedups))]
        verdicts = [speedup.verdict for speedup in speedups]
        standings.append(Standing(policy, mean, verdicts, worst, sum(result.kernels for result in own)))
    return sorted(standings, key=lambda standing: -standing.speedup.value)
