"""A function's ops as groups that can be joined, kept in an order that runs."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from xdsl.dialects.builtin import MemRefType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue


@dataclass(eq=False)
class Group:
    ops: list[Operation]
    place: int
    users: set["Group"] = field(default_factory=set)
    """The groups that must run after it."""
    kinds: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)


class KernelGraph:
    def __init__(self, function: FuncOp) -> None:
        ops = list(function.body.block.ops)
        self._numbers = {op: number for number, op in enumerate(ops)}
        self._order: list[Group | None] = []
        self.group_of: dict[Operation, Group] = {}
        self._inputs: dict[Group, set[Group]] = {}
        last_update = None
        for op in ops:
            group = self.group_of[op] = Group([op], len(self._order))
            self._order.append(group)
            operands = [value for inner in op.walk() for value in inner.operands]
            inputs = {self.group_of[v.owner] for v in operands if v.owner in self.group_of} - {group}  # type: ignore[index]
            # Whatever touches a cache keeps its place among the others that do.
            if any(isinstance(value.type, MemRefType) for value in operands):
                inputs, last_update = inputs | {last_update} if last_update else inputs, group
            self._inputs[group] = inputs
            for other in inputs:
                other.users.add(group)

    @property
    def groups(self) -> list[Group]:
        return [group for group in self._order if group]

    def holder(self, op: Operation) -> Group:
        """The group of an op, or of the one in whose region it stands."""
        while op not in self.group_of:
            op = op.parent_op()  # type: ignore[assignment]
        return self.group_of[op]

    def closure(self, groups: Iterable[Group]) -> set[Group]:
        """The groups, and all that lies on a path from one of them to another."""
        given = set(groups)
        after = self._after(given)
        between = set(given)
        for group in sorted(after, key=lambda group: -group.place):
            if group.users & between:
                between.add(group)
        return between

    def _after(self, groups: set[Group]) -> set[Group]:
        """What depends on them, up to the last of them."""
        end, found, pending = max(group.place for group in groups), set(groups), list(groups)
        while pending:
            for user in pending.pop().users - found:
                if user.place <= end:
                    found.add(user)
                    pending.append(user)
        return found

    def ops_of(self, groups: Iterable[Group]) -> list[Operation]:
        return sorted((op for group in groups for op in group.ops), key=self._numbers.__getitem__)

    def outputs(self, ops: list[Operation]) -> list[SSAValue]:
        """The results that are used elsewhere, or nowhere."""
        inside = {inner for op in ops for inner in op.walk()}
        results = (result for op in ops for result in op.results)
        return [r for r in results if not r.first_use or any(use.operation not in inside for use in r.uses)]

    def join(self, groups: set[Group]) -> Group:
        """`groups` is a closure. What stood among them moves before it or, if it depends on them, after."""
        parts = sorted(groups, key=lambda group: group.place)
        first, last, after = parts[0].place, parts[-1].place, self._after(groups)
        joined = Group(self.ops_of(groups), first, set().union(*(g.users for g in parts)) - groups)
        joined.kinds = [kind for part in parts for kind in part.kinds]
        joined.reasons = [reason for part in parts for reason in part.reasons]
        self._inputs[joined] = set().union(*map(self._inputs.pop, parts)) - groups
        for other in self._inputs[joined]:
            other.users = other.users - groups | {joined}
        for user in joined.users:
            self._inputs[user] = self._inputs[user] - groups | {joined}
        self.group_of |= dict.fromkeys(joined.ops, joined)

        others = [group for group in self._order[first : last + 1] if group and group not in groups]
        ordered = [*(g for g in others if g not in after), joined, *(g for g in others if g in after)]
        self._order[first : last + 1] = [*ordered, *[None] * (last + 1 - first - len(ordered))]
        for place, group in enumerate(ordered, first):
            group.place = place
        return joined
