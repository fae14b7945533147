"""A policy: a few pure functions, with what they return checked and what they raise located."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from xdsl.passes import ModulePass

from shapewise.dialects.errors import ShapewiseError, blaming, printable
from shapewise.machine.target import Target

if TYPE_CHECKING:
    from shapewise.lowering.kernels.problem import Problem
    from shapewise.passes.fusing.graph import Fusion, Kernel, KernelGraph
    from shapewise.passes.planning.candidates import Candidate

Choose: TypeAlias = "Callable[[Problem, Target, Sequence[Candidate]], Candidate]"
Fuse: TypeAlias = "Callable[[Fusion, Target], bool | tuple[bool, str]]"


@dataclass(frozen=True, eq=False)
class Policy:
    name: str
    function: Choose
    fuse_function: Fuse
    passes: tuple[ModulePass, ...] = ()
    """Applied to every program, before planning."""
    partition_function: Callable[[KernelGraph, Target], KernelGraph] | None = None
    """If there is one, `fuse_function` is not asked."""
    estimate_function: Callable[[Kernel, Target], float] | None = None
    """Seconds, in place of the cost model's."""
    tile_passes: tuple[ModulePass, ...] = ()
    """Applied to every program, after `sw-lower-to-tiles`."""
    answers: Mapping[str, bool] = field(default_factory=dict)
    """Those that overrule it, by the id of their fusion."""

    def overriding(self, answers: Mapping[str, bool]) -> Policy:
        return replace(self, answers={**self.answers, **answers})

    def partition(self, graph: KernelGraph, target: Target) -> KernelGraph:
        assert self.partition_function
        with blaming(f"policy {self.name}", self.partition_function, about="a partition"):
            result = self.partition_function(graph, target)
        if not isinstance(result, type(graph)) or result.grouping.flow is not graph.grouping.flow:
            wanted = "the graph that it was given, or one made from it"
            message = f"partition of policy {self.name} must return {wanted}, not {reprlib.repr(result)}"
            raise ShapewiseError(message, _place_of(self.partition_function))
        for fusion in result.fusions() if any(self.answers.values()) else ():
            if self.answers.get(fusion.id):
                result = result.apply(fusion, "this answer was changed")
        return result

    def choose(self, problem: Problem, target: Target, candidates: Sequence[Candidate]) -> Candidate:
        with blaming(f"policy {self.name}", self.function, about=problem.op):
            choice = self.function(problem, target, list(candidates))
        if not isinstance(choice, type(candidates[0])) or not choice.is_among(candidates):
            raise ShapewiseError(
                f"policy {self.name} must return one of the candidates for {problem.op}, not {choice!r}"
            )
        if choice.threads > (most := max(candidate.threads for candidate in candidates)):
            message = f"policy {self.name} asks for {choice.threads} threads for {problem.op}"
            raise ShapewiseError(f"{message}, which may have {most}", _place_of(self.function))
        return choice.because(self._reason(choice.reason, "chosen"))

    def estimate(self, kernel: Kernel, target: Target) -> float:
        assert self.estimate_function
        subject = f"the kernel of {', '.join(kernel.ops)}"
        with blaming(f"policy {self.name}", self.estimate_function, about=subject):
            seconds: object = self.estimate_function(kernel, target)
        if isinstance(seconds, bool) or not isinstance(seconds, Real) or not math.isfinite(seconds):
            message = f"estimate of policy {self.name} must return a finite number of seconds for {subject}"
            raise ShapewiseError(f"{message}, not {reprlib.repr(seconds)}", _place_of(self.estimate_function))
        return float(seconds)

    def fuse(self, fusion: Fusion, target: Target) -> tuple[bool, str]:
        subject = f"the {fusion.kind} fusion of {', '.join(fusion.ops)}"
        with blaming(f"policy {self.name}", self.fuse_function, about=subject):
            answer = self.fuse_function(fusion, target)
        verdict, reason = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, "")
        if not isinstance(verdict, bool | np.bool_):
            wanted = "a bool or (bool, reason)"
            message = f"fuse of policy {self.name} must return {wanted}, not {reprlib.repr(answer)}"
            raise ShapewiseError(message, _place_of(self.fuse_function))
        return bool(verdict), self._reason(reason, "chosen" if verdict else "declined")

    def _reason(self, given: object, verb: str) -> str:
        """Any object will do, and becomes text that the IR and a terminal can hold."""
        with blaming(f"policy {self.name}", about="a reason"):
            text = "" if given is None else str(given)
        return printable(text or f"{verb} by policy {self.name}")


def _place_of(function: object) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}:1" if code else ""
