"""Policies: pure functions that pick one of the candidates."""

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

from shapewise.dialects.base import BUILT_IN_POLICIES
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.lowering.kernels.problem import Problem
from shapewise.machine.target import Target
from shapewise.passes.planning.candidates import Candidate

Choose: TypeAlias = Callable[[Problem, Target, Sequence[Candidate]], Candidate]


@dataclass(frozen=True)
class Policy:
    name: str
    function: Choose

    def choose(self, problem: Problem, target: Target, candidates: Sequence[Candidate]) -> Candidate:
        try:
            choice = self.function(problem, target, list(candidates))
        except ShapewiseError:
            raise
        except (Exception, SystemExit) as error:
            raise _failure(self.name, error, f" for {problem.op}") from error
        if not isinstance(choice, Candidate) or choice.plan not in {
            candidate.plan for candidate in candidates
        }:
            raise ShapewiseError(
                f"policy {self.name} must return one of the candidates for {problem.op}, not {choice!r}"
            )
        return choice if choice.reason else choice.because(f"chosen by policy {self.name}")


PolicySpec: TypeAlias = str | os.PathLike[str] | Choose | Policy


def _failure(name: str, error: BaseException, when: str) -> ShapewiseError:
    """Located at the last line of the policy's own file that ran."""
    places = [
        (f.lineno, (f.colno or 0) + 1)
        for f in traceback.extract_tb(error.__traceback__)
        if f.filename == name
    ]
    if isinstance(error, SyntaxError) and error.filename == name:
        places.append((error.lineno, error.offset or 1))
    location = f"{name}:{places[-1][0]}:{places[-1][1]}" if places else ""
    return ShapewiseError(f"policy {name} raised {type(error).__name__}{when}: {error}", location)


def _summary(candidate: Candidate) -> str:
    threads = f"{candidate.threads} thread{'s' * (candidate.threads > 1)}"
    return f"{candidate.estimate * 1e6:,.1f} us {'fused' if candidate.fused else 'unfused'} on {threads}"


def _cheapest(problem: Problem, target: Target, candidates: Sequence[Candidate]) -> Candidate:
    """Its reason names the best plans that differ from it in fusion alone, or in threads alone."""
    families: dict[tuple[bool, int], Candidate] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.estimate):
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
    matching = [c for c in candidates if c.fused == fused]
    best = min(matching or candidates, key=lambda candidate: candidate.estimate)
    return best.because(
        f"the {name} policy's cheapest" if matching else f"this {problem.op} has no {name} form"
    )


def _from_file(name: str) -> Choose:
    """Runs the file afresh, with no bytecode cache, so that an edit always counts."""
    try:
        source = Path(name).read_bytes()
    except OSError as error:
        raise ShapewiseError(f"cannot read policy {name}: {error.strerror}") from None
    module = sys.modules["shapewise_policy"] = ModuleType("shapewise_policy")
    module.__file__ = name
    try:
        exec(compile(source, name, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise _failure(name, error, "") from error
    if not callable(choose := getattr(module, "choose", None)):
        raise ShapewiseError(f"policy {name} must define choose(problem, target, candidates)")
    return choose


def load_policy(spec: PolicySpec, threads: int | None = None) -> Policy:
    """`fused` and `unfused` use exactly `threads`, if it is given."""
    if isinstance(spec, Policy):
        return spec
    if callable(spec):
        return Policy(getattr(spec, "__name__", type(spec).__name__), spec)
    if not isinstance(spec, str | os.PathLike):
        raise ShapewiseError(f"policy must be a name, a path or a function, not {spec!r}")
    name = os.fspath(spec)
    if name in BUILT_IN_POLICIES:
        return Policy(name, _cheapest if name == "default" else partial(_forced, name == "fused", threads))
    if name.lower().endswith(".py"):
        return Policy(name, _from_file(name))
    if name.lower().endswith(".json"):
        from shapewise.passes.planning.table import load_table

        return Policy(name, load_table(name))
    raise ShapewiseError(
        f"{unknown_name('policy', name, BUILT_IN_POLICIES)} (a file must end in .py or .json)"
    )
