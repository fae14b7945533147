"""sw-fuse-kernels: find the ops that can be one kernel, ask the policy, and put those in a `sw.fusion`.

There are no patterns. Any two neighbours are tried, with the views between them, and `anatomy_of`
says whether they can be one kernel. Chains come first, then siblings, epilogues and prologues.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass

from shapewise.dialects.base import SwOp
from shapewise.dialects.errors import ShapewiseError, location_of
from shapewise.dialects.fusion import FusionOp, YieldOp
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp
from shapewise.dialects.signature import symbolic_shapes, tensor_functions
from shapewise.lowering.kernels.anatomy import BODY_OPS, VIEWS, Illegal, anatomy_of, require
from shapewise.lowering.kernels.families import FAMILY_OF, RULES
from shapewise.lowering.kernels.family import ValueShapes
from shapewise.machine.target import Target, target_of
from shapewise.passes.decisions import report
from shapewise.passes.plan import usable_plan
from shapewise.passes.planning.describe import planning_shapes, real_shapes
from shapewise.passes.planning.fusion import Fusion, FusionKind
from shapewise.passes.planning.fusion_cost import FusionCosts, KernelCost
from shapewise.passes.planning.kernel_graph import Group, KernelGraph
from shapewise.passes.planning.policies import PolicySpec, load_policy
from shapewise.passes.planning.policy import Policy


class FusionDecision(NamedTuple):
    kind: FusionKind
    ops: Sequence[SwOp]
    fusion: Fusion | None
    """What the policy was asked; None if it was illegal."""
    fused: bool
    reason: str


def op_name(op: SwOp) -> str:
    return op.kind if isinstance(op, ElementwiseOp | ReduceOp) else op.name.removeprefix("sw.")


class _Fuser:
    def __init__(self, function: FuncOp, shapes: ValueShapes, policy: Policy, target: Target) -> None:
        self.function, self.shapes, self.policy, self.target = function, shapes, policy, target
        self.graph, self.symbols = KernelGraph(function), symbolic_shapes(function)
        self.costs = FusionCosts(shapes, target, cache(lambda op: usable_plan(op, shapes, target)))
        self.ops = [op for op in function.body.block.ops if isinstance(op, SwOp)]
        self.decisions: dict[object, FusionDecision] = {}
        self._kernels: dict[tuple[Operation, ...], KernelCost] = {}

    def run(self) -> None:
        is_body = [op for op in self.ops if isinstance(op, BODY_OPS) and not isinstance(op, VIEWS)]
        anchors = [op for op in self.ops if type(op) in RULES and not isinstance(op, BODY_OPS)]
        links = [(producer, op) for op in is_body for value in op.operands for producer in _producer(value)]
        self._chains([link for link in links if isinstance(link[0], BODY_OPS)])
        sharing: dict[SSAValue, list[SwOp]] = {}
        for op in anchors:
            if shared := RULES[type(op)].prologue(op):
                sharing.setdefault(shared, []).append(op)
        for siblings in sharing.values():
            self._siblings(siblings)
        for producer, op in links:
            if self._has_anchor(producer) and not self._has_anchor(op):
                self._try("epilogue", [producer, op])
        for shared, users in sharing.items():
            for op in users:
                for producer in _producer(shared):
                    if not self._has_anchor(producer):
                        self._try("prologue", [producer, op])

    def _chains(self, links: list[tuple[SwOp, SwOp]]) -> None:
        """The policy is asked once about each longest chain that gains at every step, then about the rest."""
        draft = KernelGraph(self.function)
        for link in links:
            groups = draft.closure(map(draft.holder, link))
            try:
                if len(groups) > 1 and self._describe("chain", draft, groups).gain > 0:
                    draft.join(groups)
            except Illegal:
                continue  # it is tried again below
        for group in draft.groups:
            if len(group.ops) > 1:
                self._try("chain", group.ops)
        for producer, op in links:
            if draft.holder(producer) is not draft.holder(op):
                self._try("chain", [producer, op])

    def _siblings(self, ops: list[SwOp]) -> None:
        while len(ops) > 1:
            together = ops[:1]
            for op in ops[1:]:
                together += [op] * bool(self._legal("siblings", [*together, op]))
            self._try("siblings", together)
            ops = [op for op in ops if op not in together]

    def _has_anchor(self, op: Operation) -> bool:
        return not all(isinstance(member, BODY_OPS) for member in self.graph.holder(op).ops)

    def _legal(self, kind: FusionKind, ops: Sequence[Operation]) -> tuple[set[Group], Fusion] | None:
        given = set(map(self.graph.holder, ops))
        if len(given) == 1:
            return None
        groups = self.graph.closure(given)
        try:
            between = self.graph.ops_of(groups - given)
            require(all(isinstance(op, VIEWS) for op in between), "another kernel must run between them")
            return groups, self._describe(kind, self.graph, groups)
        except Illegal as why:
            members = _sw_ops(self.graph.ops_of(given))
            self.decisions[kind, *members] = FusionDecision(kind, members, None, False, str(why))
            return None

    def _try(self, kind: FusionKind, ops: Sequence[Operation]) -> None:
        if not (legal := self._legal(kind, ops)):
            return
        groups, fusion = legal
        members = _sw_ops(self.graph.ops_of(groups))
        if (kind, *members) in self.decisions:
            return
        own = next((op.policy for op in members if op.policy), None)
        try:
            fused, reason = (load_policy(own) if own else self.policy).fuse(fusion, self.target)
        except ShapewiseError as error:
            raise ShapewiseError(
                error.message, error.location or location_of(members[0])
            ) from error.__cause__
        self.decisions[kind, *members] = FusionDecision(kind, members, fusion, fused, reason)
        if fused:
            joined = self.graph.join(groups)
            joined.kinds.append(kind)
            joined.reasons.append(f"{kind}: {reason}")

    def _describe(self, kind: FusionKind, graph: KernelGraph, groups: set[Group]) -> Fusion:
        ops = graph.ops_of(groups)
        require(all(isinstance(op, SwOp) for op in ops), "another kernel must run between them")
        require(
            kind != "chain" or all(isinstance(op, BODY_OPS) for op in ops),
            "another kernel must run between them",
        )
        whole, parts = self._cost(ops), [self._cost(group.ops) for group in groups]
        *rows, columns = 1, *max((self.shapes[value] for value in graph.outputs(ops)), key=math.prod)
        return Fusion(
            kind,
            tuple(op_name(op) for op in _sw_ops(ops) if not isinstance(op, VIEWS)),
            math.prod(rows),
            columns,
            saved_bytes=max(0, sum(part.bytes for part in parts) - whole.bytes),
            extra_flops=max(0, whole.flops - sum(part.flops for part in parts)),
            gain=math.fsum(part.seconds for part in parts) - whole.seconds,
        )

    def _cost(self, ops: list[Operation]) -> KernelCost:
        if len(ops) == 1 and isinstance(ops[0], VIEWS):
            return KernelCost(0, 0, 0)
        if (key := tuple(ops)) not in self._kernels:
            outputs = self.graph.outputs(ops)
            self._kernels[key] = self.costs.of(
                anatomy_of(_sw_ops(ops), outputs, self.symbols, FAMILY_OF), outputs
            )
        return self._kernels[key]

    def rewrite(self) -> None:
        block, groups = self.function.body.block, self.graph.groups
        outputs = {group: self.graph.outputs(group.ops) for group in groups if group.kinds}
        end = block.last_op
        assert end
        for group in groups:
            for op in group.ops if end not in group.ops else ():
                op.detach()
                if not group.kinds:
                    block.insert_op_before(op, end)
            if group.kinds:
                block.insert_op_before(_fusion_of(group, outputs[group]), end)


def _producer(value: SSAValue) -> Iterator[SwOp]:
    """The kernel that a value comes from, through any views."""
    while isinstance(value.owner, VIEWS):
        value = value.owner.source
    if type(value.owner) in RULES:
        yield value.owner  # type: ignore[misc]


def _sw_ops(ops: Iterable[Operation]) -> list[SwOp]:
    return [op for op in ops if isinstance(op, SwOp)]


def _fusion_of(group: Group, outputs: list[SSAValue]) -> FusionOp:
    body = Block(group.ops)
    attributes = {
        "kinds": ", ".join(dict.fromkeys(group.kinds)),
        "reason": "; ".join(dict.fromkeys(group.reasons)),
    }
    fusion = FusionOp.create(
        result_types=[value.type for value in outputs],
        attributes={name: StringAttr(text) for name, text in attributes.items()},
        regions=[Region(body)],
    )
    fusion.location = next((op for op in group.ops if not isinstance(op, BODY_OPS)), group.ops[0]).location
    for value, result in zip(outputs, fusion.results):
        result.name_hint, value.name_hint = value.name_hint, None
        value.replace_uses_with_if(result, lambda use: not fusion.is_ancestor(use.operation))
    body.add_op(YieldOp(*outputs))
    return fusion


def fuse_module(
    module: ModuleOp,
    policy: PolicySpec = None,
    threads: int | None = None,
) -> list[FusionDecision]:
    policy, target, real = (
        load_policy(policy, threads),
        target_of(module, threads),
        real_shapes(module),
    )
    decisions = []
    for function in tensor_functions(module):
        fuser = _Fuser(function, planning_shapes(function, real), policy, target)
        fuser.run()
        fuser.rewrite()
        # What was refused at first may have ended in one kernel by another way.
        decisions += [
            d for d in fuser.decisions.values() if d.fused or len(set(map(fuser.graph.holder, d.ops))) > 1
        ]
    return decisions


@dataclass(frozen=True)
class FuseKernelsPass(ModulePass):
    name = "sw-fuse-kernels"

    policy: str | None = None
    threads: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        report(*fuse_module(op, self.policy, self.threads))
