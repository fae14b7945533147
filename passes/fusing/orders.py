"""Two orders in which to take fusions: that of the questions to a `fuse` rule, and a search."""

from collections.abc import Callable, Iterator, Sequence

from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.lowering.fusion.anatomy import MAX_OPS
from shapewise.lowering.fusion.nodes import PRODUCT_OPS
from shapewise.passes.fusing.graph import Fusion, FusionKind, KernelGraph, Move, kind_of
from shapewise.passes.fusing.groups import Group

Ask = Callable[[Fusion], tuple[bool, str]]
_BEAM = 4
_LIGHT = ("pointwise", "reduction")


def _loses_little(fusion: Fusion) -> tuple[bool, str]:
    """A step that changes nothing may lead to one that gains much."""
    return fusion.gain > -0.03 * sum(price.seconds for price in fusion.move.change.before), ""


class Questions:
    """A kernel grows one fusion at a time. Whole chains and all siblings come first, then their parts."""

    def __init__(self, graph: KernelGraph, ask: Ask) -> None:
        self.graph, self._ask = graph, ask
        self.declined: dict[str, tuple[Fusion, str]] = {}
        self._tried: set[object] = set()

    def run(self) -> KernelGraph:
        self._biases()
        self._whole_chains()
        self._edges("chain")
        self._sibling_products()
        for _ in range(2):  # one kind of fusion can make another legal
            before = self.graph
            self._edges("epilogue")
            self._edges("products")
            self._edges("prologue")
            self._copies()
            self._edges("chain")
            self._siblings()
            if self.graph is before:
                break
        return self.graph

    def _offer(self, move: Move | None) -> bool:
        if not move or move.id in self.declined:
            return False
        is_wanted, reason = self._ask(fusion := Fusion(move, self.graph))
        if is_wanted:
            self.graph = self.graph.apply(fusion, reason)
        else:
            self.declined[move.id] = fusion, reason
        return is_wanted

    def _join(self, parts: Sequence[Group]) -> bool:
        if (key := tuple(parts)) in self._tried:
            return False
        self._tried.add(key)
        return self._offer(self.graph.legal(self.graph.join, parts))

    def _each_group(self) -> Iterator[Callable[[], Group]]:
        """Gives a way to find each group, whatever it has been joined to since."""
        for group in self.graph.grouping.groups:
            own = [op for op in group.ops if self.graph.grouping.owner(op) is group] or list(group.ops)
            yield lambda op=own[-1]: self.graph.grouping.owner(op)  # type: ignore[misc]

    def _latest_first(self, consumer: Group) -> list[Group]:
        grouping = self.graph.grouping
        return sorted(grouping.producers(consumer), key=grouping.place.__getitem__, reverse=True)

    def _edges(self, kind: FusionKind) -> None:
        for consumer in self._each_group():
            while any(
                self.graph.kind_of_join(producer, consumer()) == kind and self._join([producer, consumer()])
                for producer in self._latest_first(consumer())
            ):
                pass

    def _biases(self) -> None:
        """An addition goes with its product before a chain can claim it: it may be a residual, needed twice."""
        for group in self.graph.grouping.groups:
            (op, *_), grouping = group.ops, self.graph.grouping
            if isinstance(op, ElementwiseOp) and op.kind == "add":
                for producer in self._latest_first(group):
                    is_only_user = grouping.consumers(producer) == [group]
                    if kind_of(producer) == "product" and is_only_user and self._join([producer, group]):
                        break

    def _whole_chains(self) -> None:
        """The longest chains that lose next to nothing at any step."""
        draft = Questions(self.graph, _loses_little)
        draft._flat_chains()
        draft._edges("chain")
        for chain in draft.graph.grouping.groups:
            parts = list(dict.fromkeys(map(self.graph.grouping.owner, chain.ops)))
            if len(parts) > 1:
                self._join(parts)

    def _flat_chains(self) -> None:
        """Pointwise ops of one shape always gain, so their steps need no prices."""
        grouping = self.graph.grouping

        def flat_shape(group: Group) -> object:
            op = group.ops[-1]
            return (
                group.pricing.nodes[op.results[0]].shape
                if isinstance(op, ElementwiseOp) and not op.policy
                else None
            )

        for first in grouping.groups:
            for value in first.reads if flat_shape(first) is not None else ():
                if value.owner in grouping.holders and value in first.ops[0].operands:
                    parts = [grouping.owner(value.owner), grouping.owner(first.ops[0])]  # type: ignore[arg-type]
                    is_small = sum(len(part.ops) for part in parts) <= MAX_OPS
                    is_flat = len(parts[0].ops) == 1 or kind_of(parts[0]) == "pointwise"
                    if (
                        parts[0] is not parts[1]
                        and is_small
                        and is_flat
                        and flat_shape(parts[0]) == flat_shape(first)
                        and grouping.consumers(parts[0]) == [parts[1]]
                        and len(parts[0].outputs) == 1
                    ):
                        grouping = grouping.changed(grouping.change(parts), "chain", "")
        self.graph = KernelGraph(grouping)

    def _sibling_products(self) -> None:
        flow, graph = self.graph.grouping.flow, self.graph
        for value, users in list(flow.users.items()):
            products = [
                op for op in users if isinstance(op, PRODUCT_OPS) and value in flow.origins(op.operands[:1])
            ]
            while len(products) > 1:
                graph, together = self.graph, products[:1]
                for op in products[1:]:
                    parts = list(dict.fromkeys(map(graph.grouping.owner, [*together, op])))
                    if (
                        len(parts) > 1
                        and (move := graph.legal(graph.join, parts))
                        and move.kind == "siblings"
                    ):
                        together.append(op)
                if len(together) > 1:
                    self._join(list(dict.fromkeys(map(graph.grouping.owner, together))))
                products = [op for op in products if op not in together]

    def _siblings(self) -> None:
        for group in self._each_group():
            while any(
                self._join([other, group()]) for other in reversed(self.graph.earlier_siblings(group()))
            ):
                pass

    def _copies(self) -> None:
        for consumer in self._each_group():
            for producer in self._latest_first(consumer()):
                if (
                    producer in self.graph.grouping.place
                    and (key := (producer, "into", consumer())) not in self._tried
                ):
                    self._tried.add(key)
                    any(map(self._offer, reversed(self.graph.copies(producer, consumer()))))


def search(graph: KernelGraph, target: object) -> KernelGraph:
    """A beam search for the lowest estimate. It goes on through losses, since a later step may repay them."""
    reason = "it leads to the lowest estimate found"
    best = Questions(graph, lambda fusion: (fusion.gain > 0 and fusion.id not in graph.barred, reason)).run()
    for start in (best, graph):
        beam, losses = [start], 0
        while beam and losses < _BEAM:
            steps = [
                (state.estimate - fusion.gain, state, fusion) for state in beam for fusion in state.fusions()
            ]
            lowest = min(state.estimate for state in beam)
            beam, seen = [], set()
            for estimate, state, fusion in sorted(steps, key=lambda step: step[0]):
                # Two orders of the same fusions end at one estimate.
                if len(beam) < _BEAM and (key := f"{estimate:.9e}") not in seen:
                    seen.add(key)
                    beam.append(state.apply(fusion, reason))
            losses = losses + 1 if beam and beam[0].estimate >= lowest else 0
            best = min([best, *beam], key=lambda state: state.estimate)
    return best
