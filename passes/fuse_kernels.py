"""sw-fuse-kernels: let the policy partition each function into kernels, and put each in a `sw.fusion`.

There are no patterns. Any two neighbours can be tried, and `anatomy_of` says whether they can be one kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass

from shapewise.dialects.base import SwOp
from shapewise.dialects.errors import location_of
from shapewise.dialects.fusion import FusionOp, YieldOp
from shapewise.dialects.plan import STREAM
from shapewise.dialects.signature import tensor_functions
from shapewise.lowering.fusion.steps import Illegal
from shapewise.lowering.kernels.families import RULES
from shapewise.lowering.streams.derivation import Inseparable
from shapewise.lowering.streams.stream import Stream
from shapewise.machine.target import Target, target_of
from shapewise.passes.decisions import is_heard, report
from shapewise.passes.fusing.dataflow import Dataflow, is_kernel
from shapewise.passes.fusing.graph import Fusion, Kernel, KernelGraph, in_order, op_name
from shapewise.passes.fusing.groups import Group, Grouping
from shapewise.passes.fusing.moves import join, kind_of_join, stream_change
from shapewise.passes.fusing.orders import Questions
from shapewise.passes.fusing.pricing import Pricing
from shapewise.passes.plan import Decision, record_plan
from shapewise.passes.planning.describe import planning_shapes, real_shapes
from shapewise.passes.planning.policies import PolicySpec, load_policy
from shapewise.passes.planning.policy import Policy


class FusionDecision(NamedTuple):
    id: str
    kind: str
    members: Sequence[Operation]
    status: str
    """It is "fused", "declined" or "illegal"."""
    reason: str
    fusion: Fusion | None = None
    """What the policy saw; None if it was illegal."""

    @property
    def ops(self) -> list[str]:
        return list(map(op_name, self.members))

    @property
    def locations(self) -> list[str]:
        return list(dict.fromkeys(map(location_of, self.members)))


@dataclass(frozen=True)
class Partition:
    function: FuncOp
    graph: KernelGraph
    declined: Sequence[tuple[Fusion, str]] | None
    """None if the policy chose its own order, and so declined all that is left."""

    def decisions(self) -> list[FusionDecision]:
        """They are worked out only when asked for, which a call never does."""
        found = [_decided(fusion, "fused", reason) for fusion, reason in in_order(self.graph.taken)]
        grouping = self.graph.grouping
        for fusion, reason in self._left() if self.declined is None else self.declined:
            # What was refused at first may have ended in one kernel by another way.
            ops, holders = fusion.move.change.joined.has, grouping.holders[fusion.move.consumer.ops[-1]]
            if not any(ops <= group.has for group in holders):
                found.append(_decided(fusion, "declined", reason))
        return [*found, *self._illegal()]

    def _left(self) -> Iterator[tuple[Fusion, str]]:
        """A reason still holds after the kernels that it was given for have grown."""
        given = {fusion.id: (fusion, reason) for fusion, reason in in_order(self.graph.declined)}
        unused = given.copy()
        for fusion in KernelGraph(self.graph.grouping).fusions():
            earlier = (name for name, (other, _) in reversed(given.items()) if _grew_from(fusion, other))
            if name := fusion.id if fusion.id in given else next(earlier, None):
                unused.pop(name, None)
            yield fusion, given[name][1] if name else "the partition leaves it"
        yield from unused.values()

    def _illegal(self) -> Iterator[FusionDecision]:
        grouping = self.graph.grouping
        for consumer in grouping.groups:
            for producer in grouping.producers(consumer):
                try:
                    join(grouping, [producer, consumer])
                except Illegal as why:
                    kind = kind_of_join(producer, consumer)
                    ops = grouping.flow.in_order(producer.has | consumer.has)
                    name = f"{kind}-{grouping.flow.name_of(ops)}"
                    yield FusionDecision(name, kind, ops, "illegal", str(why))
        first = Grouping.of(grouping.flow, grouping.groups[0].pricing) if grouping.regions else grouping
        for region in grouping.regions:
            with suppress(Illegal):
                joined = first.change(*stream_change(first, region)).joined
                if isinstance(stop := joined.pricing.stream(joined.members, joined.outputs), Inseparable):
                    name = f"stream-{grouping.flow.name_of(joined.ops)}"
                    yield FusionDecision(name, "stream", joined.ops, "illegal", str(stop))


def _grew_from(fusion: Fusion, earlier: Fusion) -> bool:
    now, then = fusion.move, earlier.move
    is_same_pair = then.producer.has <= now.producer.has and then.consumer.has <= now.consumer.has
    return is_same_pair and fusion.duplicates == earlier.duplicates


def _decided(fusion: Fusion, status: str, reason: str) -> FusionDecision:
    return FusionDecision(fusion.id, fusion.kind, fusion.move.change.joined.ops, status, reason, fusion)


def _own_estimate(policy: Policy, target: Target) -> Callable[[Group, Grouping], float]:
    """The policy is asked once about each kernel, so that gains add up to the graph's estimate."""
    known: dict[object, float] = {}

    def estimate(group: Group, grouping: Grouping) -> float:
        if group.key not in known:
            known[group.key] = policy.estimate(Kernel(group, KernelGraph(grouping)), target)
        return known[group.key]

    return estimate


def _partition(function: FuncOp, pricing: Pricing, policy: Policy, target: Target) -> Partition:
    barred = {name for name, is_fused in policy.answers.items() if not is_fused}
    grouping = Grouping.of(Dataflow(function), pricing)
    if policy.estimate_function:
        grouping = replace(grouping, own_estimate=_own_estimate(policy, target))
    graph = KernelGraph(grouping, barred)
    if policy.partition_function:
        return Partition(function, policy.partition(graph, target), None)

    overruled: list[Fusion] = []

    def ask(fusion: Fusion) -> tuple[bool, str]:
        joined = fusion.move.change.joined
        if fusion.id in policy.answers:
            if fusion.id in barred:
                overruled.append(fusion)
            return policy.answers[fusion.id], "this answer was changed"
        for other in overruled:
            if other.kind == fusion.kind and joined.has <= other.move.change.joined.has:
                return False, "it is part of a fusion whose answer was changed"
        own = next((op.policy for op in joined.ops if isinstance(op, SwOp) and op.policy), None)
        return (load_policy(own) if own else policy).fuse(fusion, target)

    questions = Questions(graph, ask)
    return Partition(function, questions.run(), list(questions.declined.values()))


def _plan_again(group: Group, policy: Policy, target: Target) -> Iterator[Decision]:
    if offer := group.pricing.candidates(group.members, group.outputs):
        lead, problem, candidates = offer
        problem = replace(problem, ops=tuple(op_name(op, "reduce_") for op in group.ops))
        chosen = policy.choose(problem, target, candidates)
        if chosen.kernel == STREAM and isinstance(
            stream := group.pricing.stream(group.members, group.outputs), Stream
        ):
            chosen = chosen.because(f"{chosen.reason}; {stream}")
        yield Decision(lead, problem, chosen, candidates)


def _fusion_op(group: Group, body: dict[Operation, Operation], replanned: Decision | None) -> FusionOp:
    """`body` has the op, or the copy of it, that stands in this kernel for each of its members."""
    local: dict[SSAValue, SSAValue] = {
        a: b for old, new in body.items() for a, b in zip(old.results, new.results)
    }
    for old, new in body.items():
        new.operands = [local.get(value, value) for value in new.operands]
        if replanned and old is replanned.op:
            record_plan(new, replanned.chosen.plan, replanned.chosen.reason)
        elif replanned and type(new) in RULES:
            plan = replace(group.pricing.plan_of(old), threads=replanned.chosen.threads)
            record_plan(new, plan, getattr(old, "reason", ""))
    kinds = ", ".join(dict.fromkeys(kind for kind, _ in group.history))
    reasons = "; ".join(dict.fromkeys(f"{kind}: {reason}" for kind, reason in group.history))
    fusion = FusionOp.create(
        result_types=[value.type for value in group.outputs],
        attributes={"kinds": StringAttr(kinds), "reason": StringAttr(reasons)},
        regions=[Region(Block([*body.values(), YieldOp(*map(local.__getitem__, group.outputs))]))],
    )
    fusion.location = group.main_op.location
    return fusion


def _rewrite(grouping: Grouping, replanned: dict[Group, Decision]) -> None:
    """Views stay outside, just before their first user. A kernel has its own copies of those within it."""
    block = grouping.flow.function.body.block
    *old, end = block.ops
    for op in old:
        op.detach()
    fused = [group for group in grouping.groups if len(group.members) > 1]
    bodies = {group: {op: _own_or_copy(op, group, grouping) for op in group.members} for group in fused}
    fusions = {group: _fusion_op(group, bodies[group], replanned.get(group)) for group in fused}
    for group, fusion in fusions.items():
        for value, result in zip(group.outputs, fusion.results):
            result.name_hint, value.name_hint = value.name_hint, None
            for use in list(value.uses):
                if not fusion.is_ancestor(use.operation):
                    use.operation.operands[use.index] = result
    views = {op for op in old if not is_kernel(op)}

    def place_views_of(op: Operation) -> None:
        for view in (value.owner for inner in op.walk() for value in inner.operands):
            if isinstance(view, Operation) and view in views:
                views.remove(view)
                place_views_of(view)
                block.insert_op_before(view, end)

    for group in grouping.groups:
        kernel = fusions.get(group, group.ops[0])
        place_views_of(kernel)
        block.insert_op_before(kernel, end)
    place_views_of(end)
    for op in reversed(old):
        if op in views:
            op.erase()


def _own_or_copy(op: Operation, group: Group, grouping: Grouping) -> Operation:
    return op if is_kernel(op) and grouping.owner(op) is group else op.clone()


def fuse_module(
    module: ModuleOp, policy: PolicySpec = None, threads: int | None = None, replan: bool = False
) -> list[Partition | Decision | FusionDecision]:
    policy, target, real = load_policy(policy, threads), target_of(module, threads), real_shapes(module)
    decided: list[Partition | Decision | FusionDecision] = []
    for function in tensor_functions(module):
        most_threads = (threads or target.cores) if replan else None
        pricing = Pricing(function, planning_shapes(function, real), target, most_threads)
        partition = _partition(function, pricing, policy, target)
        grouping = partition.graph.grouping
        replanned = {group: plan for group in grouping.groups for plan in _plan_again(group, policy, target)}
        decided += [partition, *replanned.values()]
        if is_heard():
            decided += partition.decisions()
        if partition.graph.taken:
            _rewrite(grouping, replanned)
    return decided


@dataclass(frozen=True)
class FuseKernelsPass(ModulePass):
    name = "sw-fuse-kernels"

    policy: str | None = None
    threads: int | None = None
    replan: bool = False
    """Whether the policy chooses a plan again for each kernel of several ops."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        report(*fuse_module(op, self.policy, self.threads, self.replan))
