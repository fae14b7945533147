"""What a policy sees: a graph of kernels, and the fusions that it could take next."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any, Literal, NamedTuple, TypeAlias

from xdsl.ir import Operation, SSAValue

from shapewise.dialects.attention import HeadsOp
from shapewise.dialects.elements import element_of
from shapewise.dialects.errors import location_of
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.glue import ConcatOp, GatherOp, IotaOp
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp, SoftmaxOp
from shapewise.dialects.products import QuantizeOp
from shapewise.lowering.fusion.nodes import PRODUCT_OPS, REDUCTIONS
from shapewise.lowering.fusion.steps import Illegal, require
from shapewise.passes.fusing.groups import Change, Group, Grouping

FusionKind: TypeAlias = Literal["chain", "epilogue", "prologue", "siblings", "products", "recompute"]
_POINTWISE = (ElementwiseOp, IotaOp, GatherOp)
_KINDS = {
    "attention": HeadsOp,
    "product": PRODUCT_OPS,
    "reduction": (ReduceOp, SoftmaxOp),
    "pointwise": (*_POINTWISE, ConcatOp, QuantizeOp),
}
"""Heaviest first."""
_SIBLING_REACH = 3
"""Of the kernels that read one input, each is offered with so many of the next."""


def op_name(op: Operation, of_reductions: str = "") -> str:
    if isinstance(op, ElementwiseOp | ReduceOp):
        return (of_reductions if isinstance(op, ReduceOp) else "") + op.kind
    return op.name.partition(".")[2]


def _ops_in(group: Group) -> list[Operation]:
    return [inner for op in group.ops for inner in (op.members if isinstance(op, FusionOp) else [op])]


def kind_of(group: Group) -> str:
    ops = _ops_in(group)
    return next((kind for kind, types in _KINDS.items() if any(isinstance(op, types) for op in ops)), "other")


def _largest_result(group: Group) -> SSAValue | None:
    return max(group.outputs, key=lambda value: math.prod(group.pricing.sizes[value]), default=None)


@dataclass(frozen=True)
class Kernel:
    """It equals the same kernel in any other graph."""

    group: Group = field(repr=False)
    graph: KernelGraph = field(repr=False, compare=False)

    def __repr__(self) -> str:
        return f"Kernel({', '.join(self.ops)})"

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(op_name(op, "reduce_") for op in _ops_in(self.group))

    @property
    def members(self) -> tuple[Operation, ...]:
        """Its IR, with the views between its ops."""
        return self.group.members

    @property
    def location(self) -> str:
        """That of its first product or attention, or else of its first op."""
        heavy = (op for op in self.group.ops if isinstance(op, (HeadsOp, *PRODUCT_OPS)))
        return location_of(next(heavy, self.group.ops[0]))

    @property
    def kind(self) -> str:
        return kind_of(self.group)

    @property
    def shape(self) -> tuple[int, ...]:
        value = _largest_result(self.group)
        return tuple(self.group.pricing.sizes[value]) if value else ()

    @property
    def dtype(self) -> str:
        value = _largest_result(self.group)
        return element_of(value).name if value else ""

    @property
    def reduced(self) -> int:
        pricing, lengths = self.group.pricing, [1]
        for node in pricing.nodes.of(op for op in _ops_in(self.group) if op in pricing.nodes.parts):
            if node.kind in (*REDUCTIONS, "product"):
                lengths.append((*node.operands, *node.in_memory)[0].shape_in(pricing.sizes)[-1])
            elif isinstance(node.op, HeadsOp):
                lengths.append(pricing.problem_of(node.op).sizes["keys"])
        return max(lengths)

    @property
    def inputs(self) -> list[Kernel]:
        return [Kernel(group, self.graph) for group in self.graph.grouping.producers(self.group)]

    @property
    def users(self) -> list[Kernel]:
        return [Kernel(group, self.graph) for group in self.graph.grouping.consumers(self.group)]

    @property
    def is_returned(self) -> bool:
        """Whether the function returns one of its results."""
        return not self.group.flow.returned.isdisjoint(self.group.outputs)

    @property
    def flops(self) -> int:
        return self.group.price.flops

    @property
    def bytes(self) -> int:
        return self.group.price.bytes

    @property
    def estimate(self) -> float:
        return self.group.price.seconds


@dataclass(eq=False)
class Move:
    """A legal fusion, apart from any one graph."""

    kind: FusionKind
    producer: Group
    consumer: Group
    change: Change
    copied: tuple[Operation, ...] = ()
    gain: float = field(init=False)

    def __post_init__(self) -> None:
        before, after = self.change.before, self.change.after
        self.gain = math.fsum([*(price.seconds for price in before), *(-price.seconds for price in after)])

    @cached_property
    def id(self) -> str:
        return f"{self.kind}-{self.consumer.flow.name_of(self.change.joined.ops)}"


class Fusion(NamedTuple):
    move: Move
    graph: KernelGraph

    def __repr__(self) -> str:
        return f"Fusion({self.kind}: {', '.join(self.ops)})"

    @property
    def id(self) -> str:
        return self.move.id

    @property
    def kind(self) -> FusionKind:
        return self.move.kind

    @property
    def gain(self) -> float:
        """Seconds, by the cost model. It is negative for a loss."""
        return self.move.gain

    @property
    def producer(self) -> Kernel:
        return Kernel(self.move.producer, self.graph)

    @property
    def consumer(self) -> Kernel:
        return Kernel(self.move.consumer, self.graph)

    @property
    def ops(self) -> tuple[str, ...]:
        """What the one kernel would compute, in order, such as ("matmul", "add", "tanh")."""
        return tuple(map(op_name, self.move.change.joined.ops))

    @property
    def rows(self) -> int:
        return math.prod(Kernel(self.move.change.joined, self.graph).shape[:-1])

    @property
    def columns(self) -> int:
        return (1, *Kernel(self.move.change.joined, self.graph).shape)[-1]

    @property
    def saved_bytes(self) -> int:
        change = self.move.change
        return max(
            0, sum(price.bytes for price in change.before) - sum(price.bytes for price in change.after)
        )

    @property
    def extra_flops(self) -> int:
        change = self.move.change
        return max(
            0, sum(price.flops for price in change.after) - sum(price.flops for price in change.before)
        )

    @property
    def duplicates(self) -> bool:
        return self.kind == "recompute"

    @property
    def reorders(self) -> bool:
        """Whether a sum would take its terms in another order, which changes its last bits."""
        return any(price.reorders for price in self.move.change.after)

    @property
    def reuse(self) -> float:
        """How often the consumer reads each of the producer's values. Of a whole chain, the most at any step."""
        joined, sizes = self.move.change.joined, self.move.consumer.pricing.sizes
        earlier = {op for part in self.move.change.parts for op in part.ops} - self.move.consumer.has
        counts = [1.0]
        for op in joined.ops if len(self.move.change.parts) > 2 else self.move.consumer.ops:
            for value in joined.flow.reads[op]:
                if value.owner in earlier or value.owner in self.move.copied:
                    counts.append(_reads_of(op, joined) / max(1, math.prod(sizes[value])))
        return max(counts)

    @property
    def key(self) -> str:
        """The same for fusions that would take the same time, on whichever CPU."""
        return fusion_key(self.facts("kind", "ops", "rows", "columns", "saved_bytes"))

    def facts(self, *names: str) -> dict[str, Any]:
        """All that a policy can see of it and of its two sides, or the named part of that, for JSON."""
        facts = {name: getattr(self, name) for name in names or _FUSION_FACTS}
        for side in () if names else ("producer", "consumer"):
            kernel = getattr(self, side)
            facts[side] = {name: getattr(kernel, name) for name in _KERNEL_FACTS}
            facts[side] |= {"inputs": len(kernel.inputs), "users": len(kernel.users)}
        return facts


_FUSION_FACTS = "id kind ops rows columns saved_bytes extra_flops gain duplicates reorders reuse".split()  # noqa: SIM905
_KERNEL_FACTS = "ops location kind shape dtype reduced is_returned flops bytes estimate".split()  # noqa: SIM905


def fusion_key(facts: dict[str, Any]) -> str:
    return json.dumps([facts[name] for name in ("kind", "ops", "rows", "columns", "saved_bytes")])


def _reads_of(op: Operation, group: Group) -> float:
    """The elements that it reads of an operand. A product reads x once for each column."""
    pricing = group.pricing
    if isinstance(op, PRODUCT_OPS):
        return float(pricing.problem_of(op).flops / 2)
    node = pricing.nodes.parts[op][0]
    return math.prod((node.operands[0] if node.kind in REDUCTIONS else node).shape_in(pricing.sizes))


class Taken(NamedTuple):
    fusion: Fusion
    reason: str
    earlier: Taken | None


class KernelGraph:
    def __init__(self, grouping: Grouping, barred: Collection[str] = (), taken: Taken | None = None) -> None:
        """`barred` are the ids of fusions that are not offered."""
        self.grouping, self.barred, self.taken = grouping, barred, taken
        self._moves: dict[Group, list[Move]] | None = None
        """By their consumer."""
        self._stale: Iterable[Group] = ()

    @property
    def kernels(self) -> list[Kernel]:
        return [Kernel(group, self) for group in self.grouping.groups]

    @cached_property
    def estimate(self) -> float:
        if self.taken:
            earlier = vars(self.taken.fusion.graph).get("estimate")
            if earlier is not None:
                return float(earlier - self.taken.fusion.gain)
        return math.fsum(group.price.seconds for group in self.grouping.groups)

    def fusions(self) -> list[Fusion]:
        """The legal next steps. Only those near the last one are looked for again."""
        if self._moves is None:
            self._moves, self._stale = {}, self.grouping.groups
        for group in self._stale:
            self._moves[group] = [move for move in self._moves_into(group) if move.id not in self.barred]
        self._stale = ()
        moves = [move for moves in self._moves.values() for move in moves]
        return list(map(tuple.__new__, repeat(Fusion), zip(moves, repeat(self))))  # type: ignore[arg-type]

    def apply(self, fusion: Fusion, reason: str = "") -> KernelGraph:
        """A new graph. This one is unchanged."""
        if not isinstance(fusion, Fusion):
            raise TypeError(f"apply takes one of graph.fusions(), not {fusion!r}")
        move = fusion.move
        if fusion.graph is not self:
            if not all(group in self.grouping.place for group in (move.producer, *move.change.parts)):
                raise ValueError("the kernels of this fusion are not in this graph")
            try:
                move = self._move(move.kind, move.producer, move.change.parts, move.copied)
            except Illegal as why:
                raise ValueError(f"this fusion is not legal in this graph: {why}") from None
        grouping = self.grouping.changed(move.change, move.kind, str(reason))
        graph = KernelGraph(grouping, self.barred, Taken(Fusion(move, self), str(reason), self.taken))
        if self._moves is not None and not self._stale:
            graph._inherit(self, move.change)
        return graph

    def _inherit(self, earlier: KernelGraph, change: Change) -> None:
        """The moves of the changed groups' neighbours are out of date, and so are any that now close a circle."""
        assert earlier._moves is not None
        grouping, self._moves = self.grouping, earlier._moves.copy()
        for group in (*change.parts, *change.feeders):
            del self._moves[group]
        changed = dict.fromkeys(group for op in change.joined.ops for group in grouping.holders[op])
        changed |= dict.fromkeys(filter(None, change.feeders.values()))
        stale = dict(changed)
        for group in changed:
            stale |= dict.fromkeys(grouping.consumers(group))
            for value in group.reads:
                is_given = value.owner not in grouping.holders
                stale |= dict.fromkeys(
                    self._near(value, group, 2 * _SIBLING_REACH) if is_given else grouping.readers(value)
                )
        first = min(map(earlier.grouping.place.__getitem__, change.parts))
        for group, moves in self._moves.items():
            if moves and grouping.place[group] > first and group not in stale:
                spanning = (
                    m
                    for m in moves
                    if m.producer not in grouping.place
                    or grouping.place[m.producer] <= max(map(grouping.place.__getitem__, changed))
                )
                if any(
                    m.producer not in grouping.place or not grouping.can_join(m.change.parts)
                    for m in spanning
                ):
                    stale[group] = None
        self._stale = list(stale)

    def _near(self, value: SSAValue, group: Group, reach: int) -> list[Group]:
        readers = self.grouping.readers(value)
        at = readers.index(group)
        return readers[max(0, at - reach) : at + reach + 1]

    def _moves_into(self, consumer: Group) -> Iterator[Move]:
        producers = self.grouping.producers(consumer)
        for producer in producers:
            yield from filter(None, [self.legal(self.join, [producer, consumer])])
            yield from self.copies(producer, consumer)
        for sibling in self.earlier_siblings(consumer):
            yield from filter(None, [self.legal(self.join, [sibling, consumer])])

    @staticmethod
    def legal(make: Any, *arguments: Any) -> Move | None:
        try:
            move: Move = make(*arguments)
        except Illegal:
            return None
        return move

    def earlier_siblings(self, group: Group) -> list[Group]:
        """Kernels that read one of its inputs, and neither feed it nor read it."""
        grouping, found = self.grouping, {}
        for value in group.reads:
            if math.prod(group.pricing.sizes[value]) > 1:
                near = self._near(value, group, _SIBLING_REACH)
                found |= dict.fromkeys(near[: near.index(group)])
        related = {*grouping.producers(group), *grouping.consumers(group)}
        return [other for other in found if other not in related]

    def join(self, parts: Sequence[Group]) -> Move:
        """Several groups as one. Raises Illegal."""
        *earlier, consumer = sorted(parts, key=self.grouping.place.__getitem__)
        producer = earlier[0] if len(earlier) == 1 else self._unpriced_union(earlier)
        return self._move(self.kind_of_join(producer, consumer), producer, [*earlier, consumer])

    def _unpriced_union(self, groups: Sequence[Group]) -> Group:
        """What stands for the producer in a question about more than two kernels."""
        try:
            union = self.grouping.change(groups).joined
            return union if union.price else groups[-1]
        except Illegal:
            return groups[-1]

    def kind_of_join(self, producer: Group, consumer: Group) -> FusionKind:
        if not any(value.owner in producer.has for value in consumer.reads):
            return "siblings"
        is_heavy = kind_of(producer) in ("product", "attention")
        if kind_of(consumer) not in ("product", "attention"):
            return "epilogue" if is_heavy else "chain"
        flow, before = consumer.flow, set[object]()
        for op in reversed(consumer.ops):
            if op in before or isinstance(op, (HeadsOp, *PRODUCT_OPS)):
                before.update(value.owner for value in flow.reads[op])
        if before.isdisjoint(producer.ops):
            return "epilogue"
        return "products" if is_heavy else "prologue"

    def copies(self, producer: Group, consumer: Group) -> list[Move]:
        """The consumer computes for itself the pointwise end of the producer, or all of it that it needs."""
        if kind_of(producer) in ("attention", "other"):
            return []
        wanted = {value.owner for value in consumer.reads if value.owner in producer.has}
        is_shared = len(self.grouping.consumers(producer)) > 1 or not producer.flow.returned.isdisjoint(
            producer.outputs
        )
        cones = {}
        for types in (
            (_POINTWISE, (*_KINDS["pointwise"], *_KINDS["reduction"])) if is_shared else (_POINTWISE,)
        ):
            needed, cone = set(wanted), []
            for op in reversed(producer.ops):
                if op in needed and isinstance(op, types):  # type: ignore[arg-type]
                    needed.update(value.owner for value in producer.flow.reads[op])
                    cone.insert(0, op)
            # Copying all of a producer that has no other user is a plain join.
            if cone and (is_shared or len(cone) < len(producer.ops)):
                cones[tuple(cone)] = None
        moves = (self.legal(self._move, "recompute", producer, [consumer], cone) for cone in cones)
        return list(filter(None, moves))

    def _move(
        self, kind: FusionKind, producer: Group, parts: Sequence[Group], copied: Sequence[Operation] = ()
    ) -> Move:
        change = self.grouping.change(parts, copied)
        for op in change.joined.ops:
            own = getattr(op, "policy", "")
            require(own not in ("never", "unfused"), f'an op has the attribute policy = "{own}"')
        move = Move(kind, producer, parts[-1], change, tuple(copied))
        holders = self.grouping.holders
        sums = [op for op in change.joined.ops if isinstance(op, ReduceOp | SoftmaxOp)]
        if any(op in copied or any(group not in parts for group in holders[op]) for op in sums):
            is_reordered = any(price.reorders for price in (*change.before, *change.after, producer.price))
            require(not is_reordered, "the copies of a sum would differ in their last bits")
        return move
