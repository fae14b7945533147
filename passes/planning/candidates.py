"""The legal plans for a problem, each with the cost model's estimate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Self

from xdsl.dialects.builtin import IntegerAttr, ModuleOp
from xdsl.dialects.func import FuncOp

from shapewise.dialects.base import SwOp
from shapewise.dialects.errors import unknown_name
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.plan import LIMITS, STREAM, Plan
from shapewise.dialects.signature import MODEL_BYTES, arguments_of, tensor_functions
from shapewise.dialects.sizes import UNKNOWN
from shapewise.lowering.kernels.families import family_for
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.machine.target import Target
from shapewise.passes.planning.cost import estimate
from shapewise.passes.planning.describe import Shapes, describe

_TILES = ("tile_rows", "block_rows", "block_columns")
_ADJUSTABLE = (*_TILES, "splits", "threads")


@dataclass(frozen=True)
class Candidate(Plan):
    estimate: float = 0
    """Seconds, by the cost model."""
    waste: float = 0
    """The share of its arithmetic that goes to padding."""
    reason: str = ""
    scratch_bytes: int = 0
    """The values that one task holds between its steps."""
    priced_as: Callable[[Plan], "Candidate"] | None = field(default=None, compare=False, repr=False)
    """Another plan for the same kernel. Raises ValueError."""
    asked_for: Plan | None = field(default=None, compare=False, repr=False)
    """Its plan, if `replace` made it."""

    @property
    def plan(self) -> Plan:
        return Plan(**self.as_dict())

    def because(self, reason: str) -> Self:
        """The same candidate, with a reason that `explain` and the IR will show."""
        return replace(self, reason=str(reason))

    def replace(self, **fields: Any) -> "Candidate":
        """The same kernel with other tiles, blocks, splits or threads, priced anew. Raises ValueError."""
        for name, value in fields.items():
            if name not in _ADJUSTABLE:
                is_known = name in self.as_dict()
                advice = f"{name} cannot be replaced; take a candidate that has it"
                raise ValueError(advice if is_known else unknown_name("field", name, _ADJUSTABLE))
            if (
                isinstance(value, bool)
                or not isinstance(value, Integral)
                or not 1 <= int(value) <= LIMITS[name]
            ):
                raise ValueError(f"{name} must be an integer in 1..{LIMITS[name]}, not {value!r}")
            if value != getattr(self, name) and name in _TILES and self.kernel == "rowwise":
                raise ValueError(f"a rowwise kernel sizes its own tasks, so it has no {name}")
            if value != getattr(self, name) and name == "splits" and self.kernel not in ("head", STREAM):
                raise ValueError(f"only the head and stream kernels have splits; this one is {self.kernel}")
        assert self.priced_as
        changes: dict[str, Any] = {name: int(value) for name, value in fields.items()}
        plan = replace(self.plan, **changes)
        return replace(self.priced_as(plan), asked_for=plan)

    def is_among(self, candidates: "Sequence[Candidate]") -> bool:
        """Whether it is one of them, or `replace` made it from one."""
        is_derived = self.asked_for == self.plan and self.priced_as is candidates[0].priced_as
        return is_derived or any(self.plan == candidate.plan for candidate in candidates)


def priced(problem: Problem, target: Target, plans: list[Plan], program_bytes: int = 0) -> list[Candidate]:
    """The distinct plans, cheapest first."""

    def candidate(plan: Plan) -> Candidate:
        cost, held = estimate(problem, target, plan, program_bytes), _held_elements(problem, plan)
        return Candidate(**plan.as_dict(), **cost._asdict(), scratch_bytes=4 * held, priced_as=candidate)

    return sorted(map(candidate, dict.fromkeys(plans)), key=lambda candidate: candidate.estimate)


def _held_elements(problem: Problem, plan: Plan) -> int:
    """Of an op alone: a product's sums; attention's queries, results and block of scores; a softmax's row."""
    sizes = problem.sizes
    if problem.is_product:
        return min(plan.block_rows, sizes["m"]) * min(plan.block_columns, sizes["n"])
    if problem.is_attention:
        if not plan.fused:
            return plan.block_rows * plan.block_columns
        return (
            plan.block_rows * (sizes["head_size"] + sizes["value_size"]) + plan.tile_rows * plan.block_columns
        )
    return sizes["columns"] if problem.op is Kind.SOFTMAX else 0


def thread_counts(most: int) -> list[int]:
    return sorted({1, most, *(4**power for power in range(1, 5) if 4**power < most)})


def legal_plans(problem: Problem, target: Target, threads: int) -> list[Plan]:
    plans = list(family_for(problem).plans(problem, target, threads))
    return [replace(plan, threads=count) for count in thread_counts(threads) for plan in plans]


def weight_bytes(module: ModuleOp) -> int:
    """All that one call reads, whichever function it is in. Of a model's layer alone, the model's."""
    if isinstance(whole := module.attributes.get(MODEL_BYTES), IntegerAttr):
        return whole.value.data

    def of(function: FuncOp) -> int:
        weights = (a for a in arguments_of(function) if (a.constant or a.panels) and UNKNOWN not in a.shape)
        return sum(math.prod(a.stored_shape) * a.stored_element.size for a in weights)

    return max(map(of, tensor_functions(module)), default=0)


def leads_a_stream(op: SwOp) -> bool:
    return bool(op.plan) and op.plan.kernel == STREAM and isinstance(op.parent_op(), FusionOp)  # type: ignore[union-attr]


def usable_plan(op: SwOp, shapes: Shapes, target: Target) -> Plan:
    """Its own or, when passes were skipped and it has none that fits it as it stands, the cheapest."""
    problem = describe(op, shapes)
    family = family_for(problem)
    kernels = family.kernels(problem, True)
    if op.plan and (op.plan.kernel in kernels or leads_a_stream(op)):
        return op.plan
    plans = legal_plans(problem, target, op.plan.threads if op.plan else target.cores)
    return priced(problem, target, [plan for plan in plans if plan.kernel in kernels])[0].plan
