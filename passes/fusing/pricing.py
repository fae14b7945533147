"""Whether some ops can be one kernel, and what that would move, compute and take."""

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import element_of
from shapewise.dialects.fusion import FusionOp, plan_for
from shapewise.dialects.plan import HALO, STREAM, Plan, ProductKernel
from shapewise.lowering.fusion.anatomy import Anatomy, anatomy_of
from shapewise.lowering.fusion.halos import Stencil, StencilCounter, stencil_of
from shapewise.lowering.fusion.nodes import VIEWS, Node, Nodes, operations
from shapewise.lowering.fusion.steps import Illegal
from shapewise.lowering.fusion.work import WorkCounter
from shapewise.lowering.kernels.families import RULES, family_for
from shapewise.lowering.kernels.family import ValueShapes
from shapewise.lowering.kernels.problem import Problem
from shapewise.lowering.kernels.product.plans import is_as_asked
from shapewise.lowering.kernels.values import memory_order
from shapewise.lowering.streams.stream import Stream, may_stream
from shapewise.lowering.streams.work import StreamCounter
from shapewise.machine.target import Target
from shapewise.passes.planning.candidates import (
    Candidate,
    legal_plans,
    thread_counts,
    usable_plan,
    weight_bytes,
)
from shapewise.passes.planning.cost import priced_seconds

_ROW_TILES = (2, 4, 6, 8, 12, 24)
"""A task that has whole rows may need fewer of them than a plain product's, so that each thread gets some."""
_ANY_PLAN = Plan(True, 1, STREAM)


class Price(NamedTuple):
    bytes: int
    flops: int
    seconds: float
    reorders: bool = False
    """Whether a sum takes its terms in another order than it would alone."""
    computed: tuple[float, ...] = ()
    """For each of its nodes, the elements that sweeps compute or, under a halo, read."""
    scratch_bytes: int = 0


class Pricing:
    def __init__(self, function: FuncOp, sizes: ValueShapes, target: Target, threads: int | None) -> None:
        """With `threads`, a kernel will be planned again for up to that many."""
        self.nodes, self.sizes, self.target, self._threads = Nodes(function), sizes, target, threads
        self._program_bytes = weight_bytes(cast(ModuleOp, function.parent_op()))
        self.plan_of = cache(lambda op: usable_plan(op, sizes, target))
        self.problem_of = cache(lambda op: RULES[type(op)].describe(op, sizes))
        self._numbers: dict[Hashable, int] = {}
        self._signatures: dict[Node, int] = {}
        self._prices: dict[Hashable, Price | str] = {}
        self._candidates: dict[Hashable, list[Candidate]] = {}
        self._streams: dict[Hashable, Stream | Illegal] = {}
        self._orders: dict[Node, object] = {}

    def price(self, members: Sequence[Operation], outputs: Sequence[SSAValue]) -> Price:
        """Raises Illegal."""
        if len(members) == 1 and isinstance(fusion := members[0], FusionOp):
            try:
                return self._as_planned(fusion)
            except Illegal:
                return Price(0, 0, 0)  # lowering says what is wrong with it
        if not all(op in self.nodes.parts for op in members):
            if len(members) > 1:
                raise Illegal("a call, or a fusion that is in the IR already, stays as it is")
            return Price(0, 0, 0)
        if (key := self._structure(members, outputs)) not in self._prices:
            try:
                self._prices[key] = self._price(members, outputs)
            except Illegal as why:
                self._prices[key] = str(why) if len(members) > 1 else Price(0, 0, 0)
        if isinstance(price := self._prices[key], str):
            raise Illegal(price)
        return price

    def _as_planned(self, fusion: FusionOp) -> Price:
        nodes, results = self.nodes.of(fusion.members), [self.nodes[value] for value in fusion.end.operands]
        if plan := plan_for(fusion, STREAM):
            return self._stream_prices(Stream(nodes, results), plan, [plan.threads])[0]
        if (plan := plan_for(fusion, HALO)) and (stencil := stencil_of(nodes, results)):
            return self._halo_prices(stencil, plan, [plan.threads])[0]
        return self.price(fusion.members, fusion.end.operands)

    def _structure(self, members: Sequence[Operation], outputs: Sequence[SSAValue]) -> Hashable:
        """Equal for kernels that differ only in their buffers, as those of equal layers do."""
        places: dict[Node, int] = {}
        key: list[int] = []

        def visit(node: Node, is_member: bool) -> int:
            if node not in places:
                operands = (*node.operands, *node.in_memory) if is_member or node.kind in VIEWS else ()
                key.extend([visit(operand, False) for operand in operands])
                key.extend([-2 if is_member else -1, self._signature(node)])
                places[node] = len(places)
            return places[node]

        for node in self.nodes.of(members):
            visit(node, True)
        return *key, *(places[self.nodes[value]] for value in outputs)

    def _signature(self, node: Node) -> int:
        if node not in self._signatures:
            parts: tuple[object, ...] = (node.kind, node.element, node.shape, node.shape_in(self.sizes))
            parts += tuple(memory_order(node.value)) if node.value else ()
            if isinstance(op := node.op, SwOp):
                parts += tuple(item for item in op.attributes.items() if item[0] != "reason")
                if node.kind in ("product", "other") and type(op) in RULES:
                    parts += (self.problem_of(op),)
            self._signatures[node] = self._numbers.setdefault(parts, len(self._numbers))
        return self._signatures[node]

    def _anatomy(self, members: Sequence[Operation], outputs: Sequence[SSAValue]) -> Anatomy | None:
        return anatomy_of(self.nodes.of(members), [self.nodes[v] for v in outputs], self.target.lanes)

    def _price(self, members: Sequence[Operation], outputs: Sequence[SSAValue]) -> Price:
        prices = [price for _, price in self._streamed_plans(members, outputs)]
        if stencil := self._stencil(members, outputs):
            counts = thread_counts(self._threads or 1)
            prices += [
                price for plan in stencil.plans() for price in self._halo_prices(stencil, plan, counts)
            ]
        try:
            prices.insert(0, self._by_anatomy(members, outputs))
        except Illegal:
            if not prices:
                raise
        return min(prices, key=lambda price: price.seconds)

    def _by_anatomy(self, members: Sequence[Operation], outputs: Sequence[SSAValue]) -> Price:
        if not (anatomy := self._anatomy(members, outputs)):
            return self._with_own_kernel(members, outputs)
        lead, plan = self.lead(members, anatomy)
        plans, counts = [plan], [plan.threads]
        if self._may_replan(members):
            plans += self._with_fewer_rows(anatomy, plan)
            counts = thread_counts(self._threads or 1)
        prices = [price for plan in plans for price in self._prices_under(anatomy, lead, plan, counts)]
        best = min(prices, key=lambda price: price.seconds)
        return best._replace(reorders=len(members) > 1 and self._reorders(anatomy))

    def _stencil(self, members: Sequence[Operation], outputs: Sequence[SSAValue]) -> Stencil | None:
        nodes, results = self.nodes.of(members), [self.nodes[value] for value in outputs]
        return stencil_of(nodes, results) if self._may_replan(members) else None

    def _halo_prices(self, stencil: Stencil, plan: Plan, thread_counts: Sequence[int]) -> list[Price]:
        counter = StencilCounter(stencil, self.sizes, plan, self.target)
        launches = counter.launches()
        read = tuple(counter.elements(stencil.reads[node]) for node in stencil.nodes)
        price = Price(round(launches[0].footprint), counter.flops, 0, False, read, counter.held_bytes())
        return [price._replace(seconds=priced_seconds(launches, self.target, n)) for n in thread_counts]

    def stream(self, members: Sequence[Operation], outputs: Sequence[SSAValue]) -> Stream | Illegal | None:
        """Or why these ops are none, if they come near."""
        nodes, results = self.nodes.of(members), [self.nodes[value] for value in outputs]
        if not self._may_replan(members) or not may_stream(nodes, results):
            return None
        if (key := (*members, *outputs)) not in self._streams:
            try:
                self._streams[key] = Stream(nodes, results)
            except Illegal as why:
                self._streams[key] = why
        return self._streams[key]

    def _streamed_plans(
        self, members: Sequence[Operation], outputs: Sequence[SSAValue], own: Plan = _ANY_PLAN
    ) -> list[tuple[Plan, Price]]:
        if not isinstance(stream := self.stream(members, outputs), Stream):
            return []
        counts = thread_counts(self._threads or 1)
        plans = dict.fromkeys(stream.plans(own, self.sizes, self.target, counts[-1]))
        priced = ((plan, zip(counts, self._stream_prices(stream, plan, counts))) for plan in plans)
        return [
            (replace(plan, threads=threads), price) for plan, prices in priced for threads, price in prices
        ]

    def _stream_prices(self, stream: Stream, plan: Plan, thread_counts: Sequence[int]) -> list[Price]:
        counter = StreamCounter(stream, self.sizes, plan, self.target)
        launches = counter.launches()
        price = Price(round(launches[0].footprint), round(counter.flops), 0, True, (), counter.held_bytes())
        seconds = [priced_seconds(launches, self.target, n, self._program_bytes) for n in thread_counts]
        return [price._replace(seconds=each) for each in seconds]

    def _may_replan(self, members: Sequence[Operation]) -> bool:
        is_kept = any(getattr(op, "kept", False) for op in members)
        return self._threads is not None and len(members) > 1 and not is_kept

    def lead(self, members: Sequence[Operation], anatomy: Anatomy | None) -> tuple[SwOp, Plan]:
        """The op whose plan the kernel follows, and that plan on the most threads that any op asks for."""
        planned = [op for op in members if type(op) in RULES and isinstance(op, SwOp)]
        lead = (
            anatomy.lead_product.op
            if anatomy and anatomy.products
            else max(planned, key=lambda op: self.problem_of(op).flops)
        )
        assert isinstance(lead, SwOp)
        return lead, replace(self.plan_of(lead), threads=max(self.plan_of(op).threads for op in planned))

    def _with_fewer_rows(self, anatomy: Anatomy, plan: Plan) -> list[Plan]:
        has_wide_tasks = any(
            branch.columns.granule and branch.columns.is_whole for branch in anatomy.branches
        )
        if not anatomy.products or not has_wide_tasks or plan.align_rows > 1:
            return []
        tiles = (1,) if plan.kernel == ProductKernel.DIRECT and plan.block_rows <= 32 else _ROW_TILES
        return [replace(plan, block_rows=count * plan.tile_rows) for count in tiles]

    def _prices_under(
        self, anatomy: Anatomy, lead: SwOp, plan: Plan, thread_counts: Sequence[int]
    ) -> list[Price]:
        plans = {node: plan if node.op is lead else self.plan_of(node.op) for node in anatomy.products}
        counter = WorkCounter(anatomy, self.sizes, plans, self.target)
        launches = counter.launches()
        moved, flops = round(launches[0].footprint), round(counter.flops)
        computed = tuple(counter.computed[node] for node in anatomy.everything)
        held = counter.held_bytes()
        seconds = [priced_seconds(launches, self.target, n, self._program_bytes) for n in thread_counts]
        return [Price(moved, flops, each, computed=computed, scratch_bytes=held) for each in seconds]

    def _with_own_kernel(self, members: Sequence[Operation], outputs: Sequence[SSAValue]) -> Price:
        """Attention or a scan with its neighbours, or an op that does not fuse."""
        nodes = self.nodes.of(members)
        own = [node for node in nodes if node.kind == "other"]
        anchor = own[0].op
        problem, plan = self.problem_of(anchor), self.plan_of(anchor)
        launches = family_for(problem).work(problem, self.target, plan)
        # However few its elements, an op takes a vector at each step of a scan's tasks, or of their blocks.
        is_stepwise = own[0].operands and not problem.options.get("along_time")
        steps = launches[-1].tasks * problem.sizes["columns"] * self.target.lanes if is_stepwise else 0
        elements = max(steps, *(math.prod(self.sizes[result]) for result in anchor.results))
        read = {x.value for node in nodes for x in node.operands if x not in nodes and x.value}
        alone = {x.value for x in (*own, *own[0].operands) if x.value}
        more = sum(map(self.bytes_of, (*read, *outputs))) - sum(map(self.bytes_of, alone))
        flops = elements * sum(operations(node.kind) for node in nodes)
        launches[-1].footprint += more
        launches[-1].add_apart(pointwise=flops / self.target.lanes, move=more / 4 / self.target.lanes)
        return Price(
            problem.bytes + more, problem.flops + flops, priced_seconds(launches, self.target, plan.threads)
        )

    def bytes_of(self, value: SSAValue) -> int:
        return int(math.prod(self.sizes[value]) * element_of(value).size)

    def _reorders(self, anatomy: Anatomy) -> bool:
        for node in anatomy.everything:
            if node.kind == "product" and getattr(node.op, "streams_a", False) and anatomy.computes_x(node):
                return True
            if node.kind == "reduce_sum" and node.element.is_float and node.op:
                if node not in self._orders:
                    alone = self._anatomy([node.op], node.op.results)
                    self._orders[node] = alone and alone.order_of(node)
                if (order := anatomy.order_of(node)) is None or order != self._orders[node]:
                    return True
        return False

    def candidates(
        self, members: Sequence[Operation], outputs: Sequence[SSAValue]
    ) -> tuple[SwOp, Problem, list[Candidate]] | None:
        """The plans of a fused kernel, cheapest first. None if it keeps the one that it has."""
        if not self._may_replan(members):
            return None
        stream, stencil, anatomy = self.stream(members, outputs), self._stencil(members, outputs), None
        with suppress(Illegal):
            if stencil:  # it may be too deep to compute for each shift
                self._by_anatomy(members, outputs)
            anatomy = self._anatomy(members, outputs)
        if not anatomy and not stencil and not isinstance(stream, Stream):
            return None
        lead, own = self.lead(members, anatomy)
        problem, counts = self.problem_of(lead), thread_counts(self._threads or 1)

        def prices(plan: Plan, counts: Sequence[int]) -> list[Price]:
            if plan.kernel == STREAM:
                return self._stream_prices(cast(Stream, stream), plan, counts)
            if plan.kernel == HALO and stencil:
                return self._halo_prices(stencil, plan, counts)
            return self._prices_under(cast(Anatomy, anatomy), lead, plan, counts)

        def candidate(plan: Plan, price: Price | None = None) -> Candidate:
            price = price or prices(plan, [plan.threads])[0]
            held = price.scratch_bytes
            return Candidate(
                **plan.as_dict(), estimate=price.seconds, scratch_bytes=held, priced_as=candidate
            )

        if (key := self._structure(members, outputs)) not in self._candidates:
            # What was decomposed, packed and quantized for its present plan must serve the new one.
            plans = [
                replace(plan, threads=1)
                for plan in (own, *legal_plans(problem, self.target, counts[-1]))
                if anatomy
                and plan.fused == own.fused
                and is_as_asked(problem, plan) == is_as_asked(problem, own)
            ]
            plans += self._with_fewer_rows(anatomy, plans[0]) if anatomy else []
            plans += (
                stream.plans(own, self.sizes, self.target, counts[-1]) if isinstance(stream, Stream) else ()
            )
            plans += stencil.plans() if stencil else ()
            found = [
                candidate(replace(plan, threads=threads), price)
                for plan in dict.fromkeys(plans)
                for threads, price in zip(counts, prices(plan, counts))
            ]
            self._candidates[key] = sorted(found, key=lambda candidate: candidate.estimate)
        return lead, problem, self._candidates[key]
