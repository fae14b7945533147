"""What a policy sees: a graph of kernels, and the fusions that it could take next."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from xdsl.ir import Operation, SSAValue

from shapewise.dialects.attention import HeadsOp
from shapewise.dialects.elements import element_of
from shapewise.dialects.errors import location_of, printable
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp
from shapewise.lowering.fusion.nodes import PRODUCT_OPS, REDUCTIONS
from shapewise.lowering.fusion.steps import Illegal
from shapewise.passes.fusing.groups import Change, Group, Grouping
from shapewise.passes.fusing.moves import (
    SIBLING_REACH,
    FusionKind,
    Move,
    make_move,
    moves_into,
    readers_near,
    streams,
)

_FUSION_FACTS = (
    *("id", "kind", "ops", "rows", "columns", "saved_bytes", "extra_flops"),
    *("freed_bytes", "gain", "duplicates", "reorders", "reuse"),
)
_KERNEL_FACTS = (
    "ops",
    "location",
    "kind",
    "shape",
    "dtype",
    "reduced",
    "is_returned",
    "flops",
    "bytes",
    "estimate",
)
_KEY_FACTS = ("kind", "ops", "rows", "columns", "saved_bytes")


def op_name(op: Operation, of_reductions: str = "") -> str:
    if isinstance(op, ElementwiseOp | ReduceOp):
        return (of_reductions if isinstance(op, ReduceOp) else "") + op.kind
    return op.name.partition(".")[2]


def _largest_result(group: Group) -> SSAValue | None:
    return max(group.outputs, key=lambda value: math.prod(group.pricing.sizes[value]), default=None)


@dataclass(frozen=True, eq=False)
class Kernel:
    """It equals the same kernel in any other graph."""

    group: Group
    graph: KernelGraph

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self.group.key == other.group.key

    def __hash__(self) -> int:
        return hash(self.group.has)

    def __repr__(self) -> str:
        return f"Kernel({', '.join(self.ops)})"

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(op_name(op, "reduce_") for op in self.group.inner_ops)

    @property
    def members(self) -> tuple[Operation, ...]:
        """Its IR, with the views between its ops."""
        return self.group.members

    @property
    def location(self) -> str:
        return location_of(self.group.main_op)

    @property
    def kind(self) -> str:
        return self.group.kind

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
        for node in pricing.nodes.of(op for op in self.group.inner_ops if op in pricing.nodes.parts):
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
        # A kernel that is only being priced is not in the graph yet, but its parts are.
        users = self.graph.grouping.consumers(self.group)
        return [Kernel(group, self.graph) for group in users if not group.has <= self.group.has]

    @property
    def is_returned(self) -> bool:
        """Whether the function returns one of its results."""
        return self.group.is_returned

    @property
    def flops(self) -> int:
        return self.group.price.flops

    @property
    def bytes(self) -> int:
        return self.group.price.bytes

    @property
    def estimate(self) -> float:
        return self.group.price.seconds

    def facts(self) -> dict[str, Any]:
        """All that a policy can see of it, for JSON."""
        facts = {name: getattr(self, name) for name in _KERNEL_FACTS}
        return facts | {"inputs": len(self.inputs), "users": len(self.users)}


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
        """Seconds, by the policy's `estimate` or else the cost model. It is negative for a loss."""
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
        return max(0, -self._growth("bytes"))

    @property
    def extra_flops(self) -> int:
        return max(0, self._growth("flops"))

    @property
    def freed_bytes(self) -> int:
        """Of the values that are no longer stored."""
        change, bytes_of = self.move.change, self.move.consumer.pricing.bytes_of
        before, after = (
            [value for group in side for value in group.outputs] for side in (change.before, change.after)
        )
        return max(0, sum(map(bytes_of, before)) - sum(map(bytes_of, after)))

    @property
    def gain_in_all(self) -> float:
        """Of a copy: the gain if every reader takes one, so that the value is never stored."""
        move, gain = self.move, self.move.gain
        if not self.duplicates:
            return gain
        grouping = self.graph.grouping.changed(move.change, move.kind, "")
        for value in (value for value in move.consumer.reads if value.owner in move.copied):
            while readers := grouping.readers(value):
                producer = grouping.owner(value.owner)
                cone = [op for op in producer.needed_for([value.owner]) if op in move.copied]
                try:
                    step = make_move(grouping, "recompute", producer, readers[:1], cone)
                except Illegal:
                    return move.gain
                grouping, gain = grouping.changed(step.change, step.kind, ""), gain + step.gain
        return gain

    def _growth(self, count: str) -> int:
        change = self.move.change
        before, after = (
            sum(getattr(group.price, count) for group in side) for side in (change.before, change.after)
        )
        return int(after - before)

    @property
    def duplicates(self) -> bool:
        return self.kind == "recompute"

    @property
    def reorders(self) -> bool:
        """Whether a sum would take its terms in another order, which changes its last bits."""
        return any(group.price.reorders for group in self.move.change.after)

    @property
    def reuse(self) -> float:
        """How often each of the producer's values is read, or computed. In a chain, the most at any step."""
        change, consumer = self.move.change, self.move.consumer
        joined, sizes = change.joined, consumer.pricing.sizes
        earlier = {op for part in change.parts for op in part.ops} - consumer.has
        readers = joined.ops if len(change.parts) > 2 else consumer.ops
        computed = dict(zip(joined.pricing.nodes.of(joined.members), joined.price.computed))
        counts = [1.0]
        for op in readers:
            for value in joined.flow.reads[op]:
                if value.owner in earlier or value.owner in self.move.copied:
                    elements = max(_reads_of(op, joined), computed.get(joined.pricing.nodes[value], 0))
                    counts.append(elements / max(1, math.prod(sizes[value])))
        return max(counts)

    @property
    def key(self) -> str:
        """The same for fusions that would take the same time, on whichever CPU."""
        return fusion_key(self.facts(*_KEY_FACTS))

    def facts(self, *names: str) -> dict[str, Any]:
        """All that a policy can see of it and of its two sides, or the named part of that, for JSON."""
        if names:
            return {name: getattr(self, name) for name in names}
        sides = {"producer": self.producer.facts(), "consumer": self.consumer.facts()}
        return self.facts(*_FUSION_FACTS) | sides


def fusion_key(facts: dict[str, Any]) -> str:
    return json.dumps([facts[name] for name in _KEY_FACTS])


def _reads_of(op: Operation, group: Group) -> float:
    """The elements that it reads of an operand. A product reads x once for each column."""
    pricing = group.pricing
    if isinstance(op, PRODUCT_OPS):
        return float(pricing.problem_of(op).flops / 2)
    node = pricing.nodes.parts[op][0]
    return math.prod((node.operands[0] if node.kind in REDUCTIONS else node).shape_in(pricing.sizes))


@dataclass(frozen=True, eq=False)
class Answer:
    """A link in a list, so that graphs share the answers that they have in common."""

    fusion: Fusion
    reason: str
    earlier: Answer | None


def in_order(last: Answer | None) -> Iterator[tuple[Fusion, str]]:
    answers = []
    while last:
        answers.append((last.fusion, last.reason))
        last = last.earlier
    return reversed(answers)


class KernelGraph:
    """It equals any graph that has the same kernels."""

    def __init__(self, grouping: Grouping, barred: Collection[str] = ()) -> None:
        """`barred` are the ids of fusions that are not offered."""
        self.grouping, self.barred = grouping, barred
        self.taken: Answer | None = None
        self.declined: Answer | None = None
        self._moves: dict[Group, list[Move]] | None = None
        """By their consumer. None until a policy asks for them."""
        self._stale: Iterable[Group] = ()
        self._estimate: float | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KernelGraph) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @cached_property
    def _key(self) -> frozenset[object]:
        return frozenset(group.key for group in self.grouping.groups)

    @property
    def kernels(self) -> list[Kernel]:
        return [Kernel(group, self) for group in self.grouping.groups]

    @property
    def estimate(self) -> float:
        if self._estimate is None:
            self._estimate = self.grouping.seconds(self.grouping.groups)
        return self._estimate

    @cached_property
    def peak_bytes(self) -> int:
        """The most that the values between its kernels hold at once."""
        return self.grouping.peak_bytes()

    def fusions(self) -> list[Fusion]:
        """The legal next steps. Only those near the last one are looked for again."""
        if self._moves is None:
            self._moves, self._stale = {}, self.grouping.groups
        for group in self._stale:
            moves = moves_into(self.grouping, group)
            self._moves[group] = [move for move in moves if move.id not in self.barred]
        self._stale = ()
        whole = [move for move in streams(self.grouping, self.grouping.regions) if move.id not in self.barred]
        return [Fusion(move, self) for moves in (whole, *self._moves.values()) for move in moves]

    def apply(self, fusion: Fusion, reason: str = "") -> KernelGraph:
        """A new graph. This one is unchanged."""
        if not isinstance(fusion, Fusion):
            raise TypeError(f"apply takes one of graph.fusions(), not {fusion!r}")
        move = fusion.move if fusion.graph.grouping is self.grouping else self._same_here(fusion.move)
        reason = printable(str(reason))
        grouping = self.grouping.changed(move.change, move.kind, reason)
        graph = KernelGraph(grouping, self.barred)
        graph.taken, graph.declined = Answer(Fusion(move, self), reason, self.taken), self.declined
        if self._estimate is not None:
            graph._estimate = self._estimate - move.gain
        if self._moves is not None and not self._stale:
            graph._moves = self._moves.copy()
            for group in move.change.before:
                del graph._moves[group]
            graph._stale = _out_of_date(graph._moves, self.grouping, grouping, move.change)
        return graph

    def decline(self, fusion: Fusion, reason: str) -> KernelGraph:
        """The same partition, with a reason that `explain` and `report` give if the fusion stays untaken."""
        if not isinstance(fusion, Fusion) or fusion.graph.grouping.flow is not self.grouping.flow:
            raise TypeError(f"decline takes one of graph.fusions(), not {fusion!r}")
        graph = copy(self)
        graph.declined = Answer(fusion, printable(str(reason)), self.declined)
        return graph

    def _same_here(self, move: Move) -> Move:
        """A move that another graph offered."""
        here = {group.key: group for group in self.grouping.groups}
        if not all(group.key in here for group in (move.producer, *move.change.parts)):
            raise ValueError("the kernels of this fusion are not in this graph")
        producer, *parts = (here[group.key] for group in (move.producer, *move.change.parts))
        try:
            return make_move(self.grouping, move.kind, producer, parts, move.copied)
        except Illegal as why:
            raise ValueError(f"this fusion is not legal in this graph: {why}") from None


def _out_of_date(moves: dict[Group, list[Move]], old: Grouping, new: Grouping, change: Change) -> list[Group]:
    """The groups that changed, their neighbours, and any with a move that would now close a circle."""
    changed = [group for op in change.joined.ops for group in new.holders[op]]
    changed = list(dict.fromkeys([*changed, *filter(None, change.feeders.values())]))
    stale = list(changed)
    for group in changed:
        stale += new.consumers(group)
        for value in group.reads:
            is_argument = value.owner not in new.holders
            stale += readers_near(new, value, group, 2 * SIBLING_REACH) if is_argument else new.readers(value)
    first = min(old.place[part] for part in change.parts)
    last = max(new.place[group] for group in changed)

    def is_broken(move: Move) -> bool:
        if move.producer not in new.place or move.consumer not in new.place:
            return True
        if move.change.has_copies or change.has_copies:  # it may change who stores values further away
            return not change.values.isdisjoint(move.change.values) or not new.can_make(move.change)
        places = new.place[move.producer], new.place[move.consumer]
        return min(places) <= last and first <= max(places) and not new.can_make(move.change)

    known = set(stale)
    for group, its_moves in moves.items():
        if group not in known and any(map(is_broken, its_moves)):
            stale.append(group)
    return list(dict.fromkeys(stale))
