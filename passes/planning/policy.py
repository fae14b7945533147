"""A policy: two pure functions, with what they return checked and what they raise located."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from xdsl.passes import ModulePass

from shapewise.dialects.errors import ShapewiseError, blaming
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
    passes: tuple[ModulePass, ...] = ()
    """Applied to every program, before planning."""

    def choose(self, problem: Problem, target: Target, candidates: Sequence[Candidate]) -> Candidate:
        with blaming(f"policy {self.name}", self.function, about=problem.op):
            choice = self.function(problem, target, list(candidates))
        if not isinstance(choice, Candidate) or not any(choice.plan == c.plan for c in candidates):
            raise ShapewiseError(
                f"policy {self.name} must return one of the candidates for {problem.op}, not {choice!r}"
            )
        return choice if choice.reason else choice.because(f"chosen by policy {self.name}")

    def fuse(self, fusion: Fusion, target: Target) -> tuple[bool, str]:
        subject = f"the {fusion.kind} fusion of {', '.join(fusion.ops)}"
        with blaming(f"policy {self.name}", self.fuse_function, about=subject):
            answer = self.fuse_function(fusion, target)
        verdict, reason = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, "")
        if not isinstance(verdict, bool | np.bool_):
            raise ShapewiseError(
                f"fuse of policy {self.name} must return a bool or (bool, reason), not {answer!r}"
            )
        return bool(verdict), str(reason or f"{'chosen' if verdict else 'declined'} by policy {self.name}")
