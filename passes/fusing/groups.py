"""A function's ops in groups, each of which is a kernel. A step gives new groups and leaves the old ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from types import UnionType
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from shapewise.dialects.attention import HeadsOp
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.glue import ConcatOp, GatherOp, IotaOp
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp, SoftmaxOp
from shapewise.dialects.products import QuantizeOp
from shapewise.dialects.scan import ScanOp
from shapewise.lowering.fusion.nodes import PRODUCT_OPS
from shapewise.lowering.fusion.steps import require
from shapewise.passes.fusing.dataflow import Dataflow
from shapewise.passes.fusing.pricing import Price, Pricing
from shapewise.passes.fusing.regions import Region, regions

POINTWISE = ElementwiseOp | IotaOp | GatherOp
LIGHT = POINTWISE | ConcatOp | QuantizeOp | ReduceOp | SoftmaxOp
HEAVY = (HeadsOp, ScanOp, *PRODUCT_OPS)


@dataclass(frozen=True, eq=False)
class Group:
    flow: Dataflow
    pricing: Pricing
    ops: tuple[Operation, ...]
    outputs: tuple[SSAValue, ...]
    history: tuple[tuple[str, str], ...] = ()
    """The kind and the reason of each fusion that made it."""

    @cached_property
    def has(self) -> frozenset[Operation]:
        return frozenset(self.ops)

    @cached_property
    def key(self) -> object:
        """Equal for groups that compute and store the same, whatever steps made them."""
        return self.has, frozenset(self.outputs)

    @cached_property
    def members(self) -> tuple[Operation, ...]:
        return self.flow.members(self.ops) if len(self.ops) > 1 else self.ops

    @cached_property
    def reads(self) -> list[SSAValue]:
        needed = dict.fromkeys(value for op in self.ops for value in self.flow.reads[op])
        return [value for value in needed if value.owner not in self.has]

    @cached_property
    def price(self) -> Price:
        """Raises Illegal."""
        return self.pricing.price(self.members, self.outputs)

    def checked(self) -> Group:
        """Itself, if it can be one kernel. Raises Illegal."""
        _ = self.price
        return self

    @property
    def inner_ops(self) -> list[Operation]:
        """With the ops of any `sw.fusion` that the IR had already."""
        return [inner for op in self.ops for inner in (op.members if isinstance(op, FusionOp) else [op])]

    @cached_property
    def kind(self) -> str:
        heaviest_first: dict[str, Any] = {
            "other": ScanOp,
            "attention": HeadsOp,
            "product": PRODUCT_OPS,
            "reduction": ReduceOp | SoftmaxOp,
            "pointwise": LIGHT,
        }
        for kind, types in heaviest_first.items():
            if any(isinstance(op, types) for op in self.inner_ops):
                return kind
        return "other"

    @property
    def is_heavy(self) -> bool:
        return any(isinstance(op, HEAVY) for op in self.inner_ops)

    @property
    def is_returned(self) -> bool:
        return not self.flow.returned.isdisjoint(self.outputs)

    @property
    def main_op(self) -> Operation:
        """Its first product or attention, or else its first op."""
        return next((op for op in self.ops if isinstance(op, HEAVY)), self.ops[0])

    def needed_for(
        self, wanted: Iterable[object], through: type | UnionType = object
    ) -> tuple[Operation, ...]:
        """Those of its ops that are wanted or lead to one that is, going back only through some types."""
        needed, found = set(wanted), []
        for op in reversed(self.ops):
            if op in needed and isinstance(op, through):
                needed.update(value.owner for value in self.flow.reads[op])
                found.append(op)
        return tuple(reversed(found))


@dataclass(frozen=True)
class Change:
    parts: tuple[Group, ...]
    joined: Group
    """What replaces the parts."""
    feeders: dict[Group, Group | None]
    """The groups that lose or gain outputs because of a copy, and what becomes of each."""
    has_copies: bool

    @property
    def before(self) -> list[Group]:
        return [*self.parts, *self.feeders]

    @property
    def after(self) -> list[Group]:
        return [self.joined, *filter(None, self.feeders.values())]

    @cached_property
    def values(self) -> frozenset[SSAValue]:
        """The results of ops that its groups read or compute."""
        ops = [op for group in (*self.before, self.joined) for op in group.ops]
        reads = [value for op in ops for value in (*self.joined.flow.reads[op], *op.results)]
        return frozenset(value for value in reads if isinstance(value.owner, Operation))


@dataclass(frozen=True)
class Grouping:
    flow: Dataflow
    order: list[Group | None]
    """An order that can run, with gaps where groups were joined."""
    place: dict[Group, int] = field(repr=False)
    holders: dict[Operation | Block, tuple[Group, ...]] = field(repr=False)
    """The groups that compute an op. The first stores it for any that does not."""
    regions: tuple[Region, ...] = field(repr=False)
    """The ops that may be one stream."""
    own_estimate: Callable[[Group, Grouping], float] | None = None
    """A policy's cost model."""

    @classmethod
    def of(cls, flow: Dataflow, pricing: Pricing) -> Grouping:
        groups = [Group(flow, pricing, (op,), tuple(op.results)) for op in flow.ops]
        place = {group: number for number, group in enumerate(groups)}
        return cls(
            flow,
            list(groups),
            place,
            {group.ops[0]: (group,) for group in groups},
            (*regions(flow, pricing),),
        )

    @property
    def groups(self) -> list[Group]:
        return list(filter(None, self.order))

    def seconds(self, groups: Iterable[Group]) -> float:
        """Raises Illegal."""
        own = self.own_estimate
        return math.fsum(own(group.checked(), self) if own else group.price.seconds for group in groups)

    def owner(self, op: Operation | Block) -> Group:
        return self.holders[op][0]

    def producers(self, group: Group) -> list[Group]:
        found = (self.owner(value.owner) for value in group.reads if value.owner in self.holders)
        return list(dict.fromkeys(found))

    def readers(self, value: SSAValue) -> list[Group]:
        groups = (group for user in self.flow.users[value] for group in self.holders[user])
        return [group for group in dict.fromkeys(groups) if value.owner not in group.has]

    def consumers(self, group: Group) -> list[Group]:
        return list(dict.fromkeys(reader for value in group.outputs for reader in self.readers(value)))

    def peak_bytes(self) -> int:
        """A temporary is held from the start of the kernel that writes it to the end of its last reader."""
        growth = [0] * (len(self.order) + 1)
        for group in self.groups:
            for value in set(group.outputs) - self.flow.results:
                readers = [self.place[reader] for reader in (group, *self.readers(value))]
                last = len(self.order) - 1 if value in self.flow.returned else max(readers)
                growth[self.place[group]] += group.pricing.bytes_of(value)
                growth[last + 1] -= group.pricing.bytes_of(value)
        return max(accumulate(growth))

    def _waiting_for(self, group: Group) -> list[Group]:
        """Whatever touches a cache keeps its place among the others that do."""
        later = (self.flow.next_on_a_cache.get(op) for op in group.ops)
        return self.consumers(group) + [self.owner(op) for op in later if op and op not in group.has]

    def _last_needed(self, parts: Sequence[Group], joined: Group) -> int:
        """The place of the last part, or of a later group that stores an input of a copy."""
        return max(map(self.place.__getitem__, (*parts, *self.producers(joined))))

    def _after(self, parts: Sequence[Group], joined: Group) -> set[Group] | None:
        """The groups that depend on the parts, up to the last needed. None if one of those is needed."""
        end, found, pending = self._last_needed(parts, joined), set[Group](), list(parts)
        while pending:
            group = pending.pop()
            for user in self._waiting_for(group):
                if user in parts and group not in parts:
                    return None
                if user not in parts and user not in found and self.place[user] <= end:
                    found.add(user)
                    pending.append(user)
        return found if found.isdisjoint(self.producers(joined)) else None

    def can_make(self, change: Change) -> bool:
        return self._after(change.parts, change.joined) is not None

    def change(self, parts: Sequence[Group], copied: Iterable[Operation] = ()) -> Change:
        """The parts as one group, which also has its own copies of some ops. Raises Illegal."""
        flow = self.flow
        ops = flow.in_order({*copied, *(op for part in parts for op in part.ops)})
        joined = replace(parts[0], ops=ops, history=tuple(entry for part in parts for entry in part.history))
        require(self._after(parts, joined) is not None, "another kernel must run between them")
        feeders: dict[Group, Group | None] = {}

        def outputs(ops: Iterable[Operation], owners: Sequence[Group]) -> tuple[SSAValue, ...]:
            values = (value for op in ops if self.owner(op) in owners for value in op.results)
            return tuple(filter(is_needed, values))

        def is_needed(value: SSAValue) -> bool:
            if value in flow.returned or not flow.users[value] or value in joined.reads:
                return True
            readers = (feeders.get(reader, reader) for reader in self.readers(value) if reader not in parts)
            return any(reader and value in reader.reads for reader in readers)

        # A feeder that shrinks reads less, so its own producers may shrink too.
        pending = {*map(self.owner, ops), *(self.producers(joined) if copied else ())}
        while pending := pending.difference(parts):
            pending.remove(feeder := max(pending, key=self.place.__getitem__))
            if (kept := outputs(feeder.ops, [feeder])) != feeder.outputs:
                live = feeder.needed_for(value.owner for value in kept)
                feeders[feeder] = replace(feeder, ops=live, outputs=kept) if live else None
                pending.update(self.producers(feeder))
        has_copies = bool(copied) or any(len(self.holders[op]) > 1 for op in ops)
        return Change(tuple(parts), replace(joined, outputs=outputs(ops, parts)), feeders, has_copies)

    def changed(self, change: Change, kind: str, reason: str) -> Grouping:
        """What stood among the parts moves before the new group or, if it depends on them, after it."""
        parts, after = change.parts, self._after(change.parts, change.joined) or set()
        joined = replace(change.joined, history=(*change.joined.history, (kind, reason)))
        order, place, holders = self.order.copy(), self.place.copy(), self.holders.copy()
        first, last = min(map(place.__getitem__, parts)), self._last_needed(parts, change.joined)
        others = [group for group in order[first : last + 1] if group and group not in parts]
        moved = [*(g for g in others if g not in after), joined, *(g for g in others if g in after)]
        order[first : last + 1] = [*[None] * (last + 1 - first - len(moved)), *moved]
        place.update((group, number) for number, group in enumerate(moved, last + 1 - len(moved)))
        for part in parts:
            del place[part]
        for old, new in change.feeders.items():
            number = place.pop(old)
            order[number] = new
            if new:
                place[new] = number
        renamed = dict.fromkeys(parts, joined) | change.feeders
        for op in {op for group in (joined, *change.feeders) for op in group.ops}:
            groups = (*(renamed.get(group, group) for group in holders[op]), joined)
            holders[op] = tuple(dict.fromkeys(group for group in groups if group and op in group.has))
        return replace(self, order=order, place=place, holders=holders)
