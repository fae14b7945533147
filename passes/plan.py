"""sw-plan: ask the policy about each op, and record its plan and reason on it.

The kernel, padding, tiles and threads interact, so they are chosen together.
"""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from shapewise.dialects.base import SwOp
from shapewise.dialects.errors import ShapewiseError, error_at, location_of
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.plan import Plan, PlanAttr, checked_threads
from shapewise.dialects.signature import tensor_functions
from shapewise.lowering.kernels.families import RULES, family_for
from shapewise.lowering.kernels.problem import Problem
from shapewise.machine.target import Target, find_target, record_target, target_of
from shapewise.passes.decisions import report
from shapewise.passes.fusing.graph import op_name
from shapewise.passes.planning.candidates import (
    Candidate,
    leads_a_stream,
    legal_plans,
    priced,
    usable_plan,
    weight_bytes,
)
from shapewise.passes.planning.describe import describe, planning_shapes, real_shapes
from shapewise.passes.planning.policies import Policy, PolicySpec, load_policy


@dataclass(frozen=True)
class Decision:
    op: SwOp
    problem: Problem
    chosen: Candidate
    candidates: list[Candidate]


def _kernel_ops(function: FuncOp) -> list[SwOp]:
    listed = (op.members if isinstance(op, FusionOp) else [op] for op in function.body.block.ops)
    return [op for ops in listed for op in ops if isinstance(op, SwOp) and type(op) in RULES]


def _decide(
    op: SwOp,
    problem: Problem,
    candidates: list[Candidate],
    policy: Policy,
    target: Target,
    threads: int | None,
) -> Decision:
    """An attribute of the op overrides the policy."""
    plans = [candidate.plan for candidate in candidates] if op.pinned else []
    if plan := op.plan:
        kernels = family_for(problem).kernels(problem, plan.fused)
        if plan.kernel not in kernels and not leads_a_stream(op):
            raise error_at(op, f"its plan's kernel must be one of {', '.join(kernels)}")
        chosen = priced(problem, target, [plan])[0].because(op.reason or "its plan attribute says so")
        return Decision(op, problem, chosen, priced(problem, target, [*plans, plan]))
    if op.pinned:
        fields = dict(op.pinned.data)
        fixed = [name for name in ("fused", "kernel") if name in fields]
        plans = [plan for plan in plans if all(getattr(plan, name) == fields[name] for name in fixed)]
        if not plans:
            raise error_at(op, f"no legal plan matches {op.pinned}")
        candidates = priced(problem, target, [replace(plan, **fields) for plan in plans])  # type: ignore[arg-type]
    try:
        chosen = (load_policy(op.policy, threads) if op.policy else policy).choose(
            problem, target, candidates
        )
    except ShapewiseError as error:
        raise ShapewiseError(error.message, error.location or location_of(op)) from error.__cause__
    if op.pinned and any(getattr(chosen, name) != value for name, value in op.pinned.data):
        raise error_at(op, f"the policy replaced a field that {op.pinned} fixes")
    if op.pinned or op.policy:
        chosen = chosen.because(f"{chosen.reason}; set by its {'plan' if op.pinned else 'policy'} attribute")
    return Decision(op, problem, chosen, candidates)


def record_plan(op: Operation, plan: Plan, reason: str) -> None:
    op.attributes |= {"plan": PlanAttr.of(plan), "reason": StringAttr(reason)}


def plan_module(
    module: ModuleOp,
    policy: PolicySpec = None,
    threads: int | None = None,
    target: Target | str | None = None,
) -> list[Decision]:
    threads = None if threads is None else checked_threads(threads)
    if not isinstance(target, Target):
        target = find_target(target, threads) if target else target_of(module, threads)
    policy, real, decisions = load_policy(policy, threads), real_shapes(module), []
    offers: dict[Problem, list[Candidate]] = {}
    program_bytes = weight_bytes(module)
    for function in tensor_functions(module):
        record_target(module, target)
        sizes = planning_shapes(function, real)
        for op in _kernel_ops(function):
            if (problem := describe(op, sizes)) not in offers:
                plans = legal_plans(problem, target, threads or target.cores)
                offers[problem] = priced(problem, target, plans, program_bytes)
            problem = replace(problem, ops=(op_name(op, "reduce_"),))
            decisions.append(decision := _decide(op, problem, offers[problem], policy, target, threads))
            if op.pinned or op.policy:
                op.attributes["kept"] = UnitAttr()
            record_plan(op, decision.chosen.plan, decision.chosen.reason)
    return decisions


def plan_leftovers(function: FuncOp, target: Target) -> None:
    sizes = planning_shapes(function, None)
    for op in _kernel_ops(function):
        if (plan := usable_plan(op, sizes, target)) != op.plan:
            record_plan(op, plan, "")


@dataclass(frozen=True)
class PlanPass(ModulePass):
    name = "sw-plan"

    policy: str | None = None
    threads: int | None = None
    target: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        report(*plan_module(op, self.policy, self.threads, self.target))
