"""The legal ways to make one kernel of some groups: join them, or copy part of one into another."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import UnionType
from typing import Literal, TypeAlias

from xdsl.ir import Operation, SSAValue

from shapewise.dialects.pointwise import ReduceOp, SoftmaxOp
from shapewise.lowering.fusion.steps import Illegal, require
from shapewise.lowering.streams.stream import Stream
from shapewise.passes.fusing.groups import HEAVY, LIGHT, POINTWISE, Change, Group, Grouping
from shapewise.passes.fusing.regions import Region

FusionKind: TypeAlias = Literal[
    "chain", "epilogue", "prologue", "siblings", "products", "recompute", "stream"
]
SIBLING_REACH = 3
"""Of the kernels that read one input, each is offered with so many of the next."""


@dataclass(eq=False)
class Move:
    """A legal fusion, apart from any one graph."""

    kind: FusionKind
    producer: Group
    consumer: Group
    change: Change
    copied: tuple[Operation, ...]
    gain: float

    @cached_property
    def id(self) -> str:
        return f"{self.kind}-{self.consumer.flow.name_of(self.change.joined.ops)}"


def make_move(
    grouping: Grouping,
    kind: FusionKind,
    producer: Group,
    parts: Sequence[Group],
    copied: Sequence[Operation] = (),
) -> Move:
    """Raises Illegal."""
    change = grouping.change(parts, copied)
    for op in change.joined.ops:
        own = getattr(op, "policy", "")
        require(own not in ("never", "unfused"), f'an op has the attribute policy = "{own}"')
    gain = grouping.seconds(change.before) - grouping.seconds(change.after)
    for group in change.after:
        for op in (op for op in group.ops if isinstance(op, ReduceOp | SoftmaxOp)):
            others = [other for other in grouping.holders[op] if other not in change.before]
            others += [other for other in change.after if op in other.has and other is not group]
            is_reordered = others and any(holder.price.reorders for holder in (group, *others))
            require(not is_reordered, "the copies of a sum would differ in their last bits")
    return Move(kind, producer, parts[-1], change, tuple(copied), gain)


def join(grouping: Grouping, parts: Sequence[Group]) -> Move:
    """Several groups as one. Raises Illegal."""
    *earlier, consumer = sorted(parts, key=grouping.place.__getitem__)
    producer = earlier[-1]
    if len(earlier) > 1:
        # All but the last stand for the producer, if they can be one kernel.
        with suppress(Illegal):
            producer = grouping.change(earlier).joined.checked()
    return make_move(grouping, kind_of_join(producer, consumer), producer, [*earlier, consumer])


def join_if_legal(grouping: Grouping, parts: Sequence[Group]) -> Move | None:
    try:
        return join(grouping, parts)
    except Illegal:
        return None


def kind_of_join(producer: Group, consumer: Group) -> FusionKind:
    if not any(value.owner in producer.has for value in consumer.reads):
        return "siblings"
    if not consumer.is_heavy:
        return "epilogue" if producer.is_heavy else "chain"
    heavy = [op for op in consumer.ops if isinstance(op, HEAVY)]
    feeding = {value.owner for op in consumer.needed_for(heavy) for value in consumer.flow.reads[op]}
    if feeding.isdisjoint(producer.ops):
        return "epilogue"
    return "products" if producer.is_heavy else "prologue"


def copies(grouping: Grouping, producer: Group, consumer: Group) -> list[Move]:
    """The consumer computes for itself the producer's pointwise end, or its reductions too."""
    if producer.kind in ("attention", "other"):
        return []
    is_shared = len(grouping.consumers(producer)) > 1 or producer.is_returned
    depths: list[UnionType] = [POINTWISE, LIGHT] if is_shared else [POINTWISE]
    wanted = [value.owner for value in consumer.reads]
    moves = []
    for cone in dict.fromkeys(producer.needed_for(wanted, through=types) for types in depths):
        # Copying all of a producer that has no other user is a plain join.
        if cone and (is_shared or len(cone) < len(producer.ops)):
            with suppress(Illegal):
                moves.append(make_move(grouping, "recompute", producer, [consumer], cone))
    return moves


def stream_change(grouping: Grouping, region: Region) -> tuple[list[Group], list[Operation]]:
    """The groups that it would join, in order, and the ops of its masks that they lack."""
    parts = sorted({grouping.owner(op) for op in region.ops}, key=grouping.place.__getitem__)
    return parts, [op for op in region.masks if not any(op in part.has for part in parts)]


def streams(grouping: Grouping, regions: Iterable[Region]) -> Iterator[Move]:
    for parts, copied in (stream_change(grouping, region) for region in regions):
        with suppress(Illegal):
            joined = grouping.change(parts, copied).joined
            if len(parts) + len(copied) > 1 and isinstance(
                joined.pricing.stream(joined.members, joined.outputs), Stream
            ):
                yield make_move(grouping, "stream", parts[0], parts, copied)


def readers_near(grouping: Grouping, value: SSAValue, group: Group, reach: int) -> list[Group]:
    readers = grouping.readers(value)
    at = readers.index(group)
    return readers[max(0, at - reach) : at + reach + 1]


def earlier_siblings(grouping: Grouping, group: Group) -> list[Group]:
    """Kernels that read one of its inputs, and neither feed it nor read it."""
    found = []
    for value in group.reads:
        if math.prod(group.pricing.sizes[value]) > 1:
            near = readers_near(grouping, value, group, SIBLING_REACH)
            found += near[: near.index(group)]
    related = {*grouping.producers(group), *grouping.consumers(group)}
    return [other for other in dict.fromkeys(found) if other not in related]


def moves_into(grouping: Grouping, consumer: Group) -> Iterator[Move]:
    for producer in grouping.producers(consumer):
        if move := join_if_legal(grouping, [producer, consumer]):
            yield move
        yield from copies(grouping, producer, consumer)
    for sibling in earlier_siblings(grouping, consumer):
        if move := join_if_legal(grouping, [sibling, consumer]):
            yield move
