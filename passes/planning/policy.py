"""A policy: two pure functions, with what they return checked and what they raise located."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from shapewise.dialects.errors import ShapewiseError
from shapewise.lowering.kernels.problem import Problem
from shapewise.machine.target import Target
from shapewise.passes.planning.candidates import Candidate
from shapewise.passes.planning.fusion import Fusion

Choose: TypeAlias = Callable[[Problem, Target, Sequence[Candidate]], Candidate]
Fuse: TypeAlias = Callable[[Fusion, Target], bool | tuple[bool, str]]


@dataclass(frozen=True, eq=False)
class Policy:
    name: str
    function: Choose
    fuse_function: Fuse

    def choose(self, problem: Problem, target: Target, candidates: Sequence[Candidate]) -> Candidate:
        with self._blamed(self.function, problem.op):
            choice = self.function(problem, target, list(candidates))
        if not isinstance(choice, Candidate) or not any(choice.plan == c.plan for c in candidates):
            raise ShapewiseError(
                f"policy {self.name} must return one of the candidates for {problem.op}, not {choice!r}"
            )
        return choice if choice.reason else choice.because(f"chosen by policy {self.name}")

    def fuse(self, fusion: Fusion, target: Target) -> tuple[bool, str]:
        with self._blamed(self.fuse_function, f"the {fusion.kind} fusion of {', '.join(fusion.ops)}"):
            answer = self.fuse_function(fusion, target)
        verdict, reason = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, "")
        if not isinstance(verdict, bool | np.bool_):
            raise ShapewiseError(
                f"fuse of policy {self.name} must return a bool or (bool, reason), not {answer!r}"
            )
        return bool(verdict), str(reason or f"{'chosen' if verdict else 'declined'} by policy {self.name}")

    @contextmanager
    def _blamed(self, function: object, subject: str) -> Iterator[None]:
        try:
            yield
        except ShapewiseError:
            raise
        except (Exception, SystemExit) as error:
            file = getattr(getattr(function, "__code__", None), "co_filename", self.name)
            raise failure(self.name, error, f" for {subject}", file) from error


def failure(name: str, error: BaseException, when: str, file: str) -> ShapewiseError:
    """Located at the last line of the policy's own file that ran."""
    places = [
        (f.lineno, (f.colno or 0) + 1)
        for f in traceback.extract_tb(error.__traceback__)
        if f.filename == file
    ]
    if isinstance(error, SyntaxError) and error.filename == file:
        places.append((error.lineno, error.offset or 1))
    location = f"{file}:{places[-1][0]}:{places[-1][1]}" if places else ""
    return ShapewiseError(f"policy {name} raised {type(error).__name__}{when}: {error}", location)
