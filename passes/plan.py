"""sw-plan: ask the policy about each op or fusable group, and record its plan and reason on the ops.

This is the only pass that decides anything. Fusion, padding, tiles and threads interact, so they are
chosen together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from shapewise.dialects.base import SwOp
from shapewise.dialects.errors import ShapewiseError, error_at, location_of
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.plan import MAX_THREADS, Plan, PlanAttr
from shapewise.dialects.signature import arguments_of, tensor_functions
from shapewise.dialects.sizes import UNKNOWN, Shape
from shapewise.lowering.kernels.families import RULES, family_for
from shapewise.lowering.kernels.family import ValueShapes
from shapewise.lowering.kernels.problem import Problem
from shapewise.machine.target import Target, find_target, record_target, target_of
from shapewise.passes.patterns import find_groups
from shapewise.passes.planning.candidates import Candidate, legal_plans, priced
from shapewise.passes.planning.describe import describe, planning_shapes, real_shapes
from shapewise.passes.planning.policies import Policy, PolicySpec, load_policy


@dataclass(frozen=True)
class Decision:
    op: SwOp
    """The op, or the first of the group."""
    problem: Problem
    chosen: Candidate
    candidates: list[Candidate]
    notes: list[str]


def checked_threads(threads: object) -> int:
    if isinstance(threads, bool) or not isinstance(threads, Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise ShapewiseError(f"threads must be an integer in 1..{MAX_THREADS}, not {threads!r}")
    return int(threads)


def _kernel_ops(function: FuncOp) -> list[SwOp]:
    listed = (op.members if isinstance(op, FusionOp) else [op] for op in function.body.block.ops)
    return [op for ops in listed for op in ops if isinstance(op, SwOp) and type(op) in RULES]


def _weight_bytes(function: FuncOp) -> int:
    weights = (a for a in arguments_of(function) if (a.constant or a.panels) and UNKNOWN not in a.shape)
    return sum(math.prod(a.stored_shape) * a.stored_element.size for a in weights)


def _decide(
    ops: Sequence[SwOp],
    problem: Problem,
    candidates: list[Candidate],
    policy: Policy,
    target: Target,
    threads: int | None,
) -> tuple[Candidate, list[Candidate]]:
    """An attribute on any of the ops overrides the policy."""
    pinned = next((op for op in ops if op.pinned), None)
    plans = [candidate.plan for candidate in candidates] if pinned else []
    if pinned and (plan := pinned.plan):
        if plan.kernel not in (kernels := family_for(problem).kernels(problem, plan.fused)):
            raise error_at(pinned, f"its plan's kernel must be one of {', '.join(kernels)}")
        chosen = priced(problem, target, [plan])[0].because(pinned.reason or "its plan attribute says so")
        return chosen, priced(problem, target, [*plans, plan])
    if pinned and pinned.pinned:
        fields = dict(pinned.pinned.data)
        plans = [
            p
            for p in plans
            if all(getattr(p, name) == fields.get(name, getattr(p, name)) for name in ("fused", "kernel"))
        ]
        if not (plans := [replace(plan, **fields) for plan in plans]):  # type: ignore[arg-type]
            raise error_at(pinned, f"no legal plan matches {pinned.pinned}")
        candidates = priced(problem, target, plans)
    if name := next((op.policy for op in ops if op.policy), None):
        policy = load_policy(name, threads)
    try:
        chosen = policy.choose(problem, target, candidates)
    except ShapewiseError as error:
        raise ShapewiseError(error.message, error.location or location_of(ops[0])) from error.__cause__
    if pinned or name:
        chosen = chosen.because(f"{chosen.reason}; set by its {'plan' if pinned else 'policy'} attribute")
    return chosen, candidates


def _record(ops: Sequence[Operation], plan: Plan, reason: str) -> None:
    for op in ops:
        op.attributes |= {"plan": PlanAttr.of(plan), "reason": StringAttr(reason)}


def plan_module(
    module: ModuleOp,
    policy: PolicySpec = None,
    threads: int | None = None,
    target: Target | str | None = None,
    shapes: Sequence[Shape] | None = None,
) -> list[Decision]:
    """`shapes` are those of the entry's arguments at a call; without them, each `?` is assumed."""
    threads = None if threads is None else checked_threads(threads)
    if not isinstance(target, Target):
        target = find_target(target, threads) if target else target_of(module, threads)
    policy, real, decisions = load_policy(policy, threads), real_shapes(module, shapes), []
    offers: dict[Problem, list[Candidate]] = {}
    program_bytes = max(map(_weight_bytes, tensor_functions(module)), default=0)
    for function in tensor_functions(module):
        record_target(module, target)
        sizes = planning_shapes(function, real)
        groups, near_misses = find_groups(function, real if real.keys() >= set(function.args) else None)
        group_of = {op: group for group in groups for op in group.ops}
        for op in _kernel_ops(function):
            ops = group_of[op].ops if op in group_of else (op,)
            if op is ops[0]:
                problem = describe(group_of.get(op, op), sizes)
                if problem not in offers:
                    plans = legal_plans(problem, target, threads or target.cores)
                    offers[problem] = priced(problem, target, plans, program_bytes)
                chosen, candidates = _decide(ops, problem, offers[problem], policy, target, threads)
                _record(ops, chosen.plan, chosen.reason)
                decisions.append(
                    Decision(
                        op, problem, chosen, candidates, [near_misses[o] for o in ops if o in near_misses]
                    )
                )
    return decisions


def usable_plan(op: SwOp, shapes: ValueShapes, target: Target) -> Plan:
    """Its own or, when passes were skipped and it has none that fits it as it stands, the cheapest."""
    problem = describe(op, shapes)
    family = family_for(problem)
    kernels = family.kernels(problem, True)
    if op.plan and op.plan.kernel in kernels:
        return op.plan
    plans = legal_plans(problem, target, op.plan.threads if op.plan else target.cores)
    return priced(problem, target, [plan for plan in plans if plan.kernel in kernels])[0].plan


def plan_leftovers(function: FuncOp, target: Target) -> None:
    sizes = planning_shapes(function, None)
    for op in _kernel_ops(function):
        if (plan := usable_plan(op, sizes, target)) != op.plan:
            _record([op], plan, "")


@dataclass(frozen=True)
class PlanPass(ModulePass):
    name = "sw-plan"

    policy: str | None = None
    threads: int | None = None
    target: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        plan_module(op, self.policy, self.threads, self.target)
