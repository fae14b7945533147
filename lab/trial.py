"""Running one program with a forced plan or with given fusions, and checking what comes out."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import numpy as np

import shapewise as sw
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.plan import Plan
from shapewise.dialects.signature import arguments_of, entry_function, set_examples
from shapewise.lab.cases import Case
from shapewise.lab.checking import Reference, named_outputs
from shapewise.lab.fusing import Fusing, listened, with_default_plans
from shapewise.lab.samples import with_own_caches
from shapewise.lab.timing import Call
from shapewise.lowering.kernels.problem import Problem
from shapewise.machine.target import Target
from shapewise.passes.decisions import Decisions
from shapewise.passes.lower_to_loops import LowerToLoopsPass
from shapewise.passes.pipeline import run_pipeline
from shapewise.passes.planning.built_in import DEFAULT
from shapewise.passes.planning.candidates import Candidate
from shapewise.passes.planning.policy import Fuse, Policy


class TrialFailed(ShapewiseError):
    """One program could not be measured, which need not stop the others."""


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except ShapewiseError as error:
        raise TrialFailed(error.message, error.location) from None


def digest(arrays: Iterable[Array]) -> str:
    state = hashlib.sha256()
    for array in arrays:
        state.update(str(array.shape).encode())
        state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return state.hexdigest()


class Trial:
    @_as_failure()
    def __init__(self, case: Case, threads: int | None, is_checked: bool = True) -> None:
        self.case, self.threads, self._is_checked = case, threads, is_checked
        self.arguments = arguments_of(entry_function(case.module))
        self.inputs = case.inputs()
        self.constants = {a.name: self.inputs[a.name] for a in self.arguments if a.constant}
        self.shapes = [self.inputs[argument.name].shape for argument in self.arguments]
        self._right_answers: set[str] = set()

    @_as_failure()
    def prepare(self, problem: Problem, plan: Plan) -> Call:
        """A call that is compiled and checked. The program's other problems get the default's plan."""
        forced: list[Candidate] = []

        def choose(asked: Problem, target: Target, candidates: Sequence[Candidate]) -> Candidate:
            if asked.key != problem.key:
                return DEFAULT.choose(asked, target, candidates)
            forced.extend(candidate for candidate in candidates if candidate.plan == plan)
            return forced[0] if forced else candidates[0]

        call = self._ready(Policy("sweep", choose, DEFAULT.fuse_function), f"the plan '{plan}'")
        if not forced:
            raise ShapewiseError(f"the compiler did not offer the plan '{plan}' for these inputs")
        return call

    @_as_failure()
    def prepare_fusing(self, fusing: Fusing) -> Call:
        """The same, with the default's plans and these answers about fusion."""
        return self._ready(with_default_plans(fusing.rule()), f"the choice '{fusing}'")

    def fusing(self, rule: Fuse) -> Fusing:
        return listened(rule, self.decisions)

    def decisions(self, policy: Policy) -> Decisions:
        set_examples(entry_function(module := self.case.module.clone()), self.shapes)
        return run_pipeline(module, policy, self.threads, stop=LowerToLoopsPass)

    def _ready(self, policy: Policy, what: str) -> Call:
        program = sw.compile(self.case.module, policy=policy, threads=self.threads, constants=self.constants)
        arrays = with_own_caches(program.arguments, self.inputs)
        call = partial(program, *arrays.values())
        outputs = named_outputs(program.arguments, arrays, call())
        if self._is_checked:
            self._check(outputs, what)
        return call

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self.case.module, self.inputs)

    def _check(self, outputs: dict[str, Array], what: str) -> None:
        # Many plans agree to the last bit, and the reference is slow.
        if (answer := digest(outputs.values())) not in self._right_answers:
            for comparison in self._reference.check(outputs):
                if not comparison.passed:
                    raise ShapewiseError(f"{what} gives a wrong answer: {comparison}")
            self._right_answers.add(answer)
