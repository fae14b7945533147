"""Whole subjects under several policies, and what each of one policy's fusion decisions is worth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shapewise.lab.compiled import Compiled
from shapewise.lab.journal import Journal, key_for
from shapewise.lab.subjects import ModelOptions, Subject
from shapewise.lab.terminal import status
from shapewise.lab.timing import Call, Ratio, Timing, compare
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

    def as_json(self) -> dict[str, Any]:
        found = {"subject": self.source, "policy": self.policy, "measure": self.phase or "call"}
        rate = {"tokens_per_second": self.tokens / self.timing.seconds} if self.tokens else {}
        return {**found, "kernels": self.kernels, **self.timing.as_json(), **rate}


class Standing(NamedTuple):
    """One policy across the subjects, against the first."""

    policy: str
    speedup: Ratio
    """The geometric mean."""
    verdicts: Sequence[str]
    worst: Result
    kernels: int


@dataclass(frozen=True)
class Bench:
    journal: Journal
    threads: int | None
    seconds: float
    options: ModelOptions

    def results(self, subject: Subject, policies: Mapping[str, Policy]) -> list[Result]:
        """The first policy is the baseline."""
        compiled = {name: Compiled(subject, policy, self.threads) for name, policy in policies.items()}

        def measure() -> dict[str, Timing]:
            calls = {}
            for name, each in compiled.items():
                status(f"{subject.name}: compiling under {name}", logged=bool(subject.model))
                calls[name] = self._prefill(each) if subject.phase == "prefill" else each.call()
            status(f"{subject.name}: timing", logged=bool(subject.model))
            return compare(calls, self.seconds)

        timings = self.journal.timings(key_for(subject, subject.name), policies, measure)
        tokens = self.options.prompt_tokens if subject.model else 0
        if subject.phase == "decode":
            steps, tokens = self.options.new_tokens, self.options.new_tokens * subject.tokens
            timings = {name: timing.repeated(steps) for name, timing in timings.items()}
        return [
            Result(subject.source, subject.phase, name, compiled[name].kernel_count, tokens, timings[name])
            for name in policies
        ]

    def _prefill(self, compiled: Compiled) -> Call:
        """A whole prompt, in all its chunks. Each is new, so that none finds its start in the cache."""
        model, rng = compiled.subject.model.with_policy(compiled.policy), np.random.default_rng(0)

        def call() -> None:
            list(model.generate(rng.integers(model.config.vocabulary, size=self.options.prompt_tokens), 1))

        call()
        return call


def league(results: Sequence[Result]) -> list[Standing]:
    """The fastest first."""
    standings = []
    for policy in dict.fromkeys(result.policy for result in results):
        own = [result for result in results if result.policy == policy]
        speedups = [result.timing.speedup for result in own]
        mean, worst = Ratio.product(speedups, 1 / len(own)), own[speedups.index(min(speedups))]
        verdicts = [speedup.verdict for speedup in speedups]
        standings.append(Standing(policy, mean, verdicts, worst, sum(result.kernels for result in own)))
    return sorted(standings, key=lambda standing: -standing.speedup.value)
