"""Two orders in which to take fusions: that of the questions to a `fuse` rule, and a search."""

from collections.abc import Callable, Iterable, Sequence

from xdsl.ir import Operation

from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.lowering.fusion.anatomy import MAX_OPS
from shapewise.lowering.fusion.nodes import PRODUCT_OPS
from shapewise.passes.fusing.graph import Fusion, KernelGraph
from shapewise.passes.fusing.groups import Group, Grouping
from shapewise.passes.fusing.moves import (
    FusionKind,
    Move,
    copies,
    earlier_siblings,
    join_if_legal,
    kind_of_join,
    stream_change,
    streams,
)

Ask = Callable[[Fusion], tuple[bool, str]]
_BEAM = 4


def _loses_little(fusion: Fusion) -> tuple[bool, str]:
    """A step that changes nothing may lead to one that gains much."""
    return fusion.gain > -0.03 * fusion.graph.grouping.seconds(fusion.move.change.before), ""


class Questions:
    """A kernel grows one fusion at a time. Whole chains and all siblings come first, then their parts."""

    def __init__(self, graph: KernelGraph, ask: Ask) -> None:
        self.graph, self._ask = graph, ask
        self.declined: dict[str, tuple[Fusion, str]] = {}
        self._tried: set[object] = set()

    def run(self) -> KernelGraph:
        """A stream comes last, so that its gain is over the best that there is without it.

        But it comes first if the smaller fusions would stand in its way.
        """
        regions = [region for region in self._grouping.regions if any(streams(self._grouping, [region]))]
        if regions:
            draft = Questions(
                KernelGraph(self._grouping), lambda fusion: (fusion.gain > 0, "")
            )._pair_by_pair()
            for region in regions:
                is_whole = len(stream_change(draft.grouping, region)[0]) == 1
                if not is_whole and not any(streams(draft.grouping, [region])):
                    self._offer(next(streams(self._grouping, [region]), None))
        self._pair_by_pair()
        taken = [region for region in regions if self._offer(next(streams(self._grouping, [region]), None))]
        if taken:
            self._edges("epilogue")
            self._edges("products")
        return self.graph

    def _pair_by_pair(self) -> KernelGraph:
        self._biases()
        self._whole_chains()
        self._sole_readers()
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

    @property
    def _grouping(self) -> Grouping:
        return self.graph.grouping

    def _offer(self, move: Move | None) -> bool:
        if not move:
            return False
        # The same ops are another question once they have other values to store.
        earlier = self.declined.get(move.id)
        if earlier and earlier[0].move.change.joined.key == move.change.joined.key:
            return False
        fusion = Fusion(move, self.graph)
        is_wanted, reason = self._ask(fusion)
        if is_wanted:
            self.graph = self.graph.apply(fusion, reason)
        else:
            self.declined[move.id] = fusion, reason
        return is_wanted

    def _is_new(self, *question: object) -> bool:
        is_new = question not in self._tried
        self._tried.add(question)
        return is_new

    def _join(self, parts: Sequence[Group]) -> bool:
        if not self._is_new(*parts) or not (move := join_if_legal(self._grouping, parts)):
            return False
        # A value that has other readers is stored either way, so a copy that gains more is asked about first.
        is_shared = (
            len(parts) == 2 and move.kind == "chain" and len(self._grouping.consumers(move.producer)) > 1
        )
        rivals = copies(self._grouping, move.producer, move.consumer) if is_shared else []
        better = sorted(
            (copy for copy in rivals if copy.gain > max(0, move.gain)), key=lambda copy: -copy.gain
        )
        return any(map(self._offer, [*better, move]))

    def _owners(self, ops: Iterable[Operation]) -> list[Group]:
        return list(dict.fromkeys(map(self._grouping.owner, ops)))

    def _an_op_of_each_group(self) -> list[Operation]:
        """An op finds its group again, whatever that has been joined to since."""
        found = []
        for group in self._grouping.groups:
            own = [op for op in group.ops if self._grouping.owner(op) is group]
            found.append((own or group.ops)[-1])
        return found

    def _latest_first(self, consumer: Group) -> list[Group]:
        return sorted(self._grouping.producers(consumer), key=self._grouping.place.__getitem__, reverse=True)

    def _grow(self, op: Operation, partners: Callable[[Group], Iterable[Group]]) -> None:
        """Joins the op's group to one partner after another, while any is accepted."""
        has_grown = True
        while has_grown:
            group = self._grouping.owner(op)
            has_grown = any(self._join([partner, group]) for partner in partners(group))

    def _edges(self, kind: FusionKind) -> None:
        def producers(consumer: Group) -> list[Group]:
            return [group for group in self._latest_first(consumer) if kind_of_join(group, consumer) == kind]

        for op in self._an_op_of_each_group():
            self._grow(op, producers)

    def _sole_readers(self) -> None:
        """Chains that do away with a temporary, the largest first. Any other could stand in their way.

        In `(near * v).sum(1)`, the product of the two should go with its sum. Joined to `near` first, it
        would be stored, for a sum along another axis.
        """
        while True:
            before, grouping = self.graph, self._grouping
            producers = [group for group in grouping.groups if not group.is_heavy and not group.is_returned]
            producers.sort(key=lambda group: -sum(map(group.pricing.bytes_of, group.outputs)))
            for value in [group.outputs[0] for group in producers if group.outputs]:
                producer = self._grouping.owner(value.owner)
                consumers = self._grouping.consumers(producer)
                if len(consumers) == 1 and kind_of_join(producer, consumers[0]) == "chain":
                    self._join([producer, *consumers])
            if self.graph is before:
                return

    def _siblings(self) -> None:
        for op in self._an_op_of_each_group():
            self._grow(op, lambda group: reversed(earlier_siblings(self._grouping, group)))

    def _biases(self) -> None:
        """An addition goes with its product before a chain claims it: it may be a residual, needed twice."""
        for group in self._grouping.groups:
            op = group.ops[0]
            if isinstance(op, ElementwiseOp) and op.kind == "add":
                for producer in self._latest_first(group):
                    is_only_user = self._grouping.consumers(producer) == [group]
                    if producer.kind == "product" and is_only_user and self._join([producer, group]):
                        break

    def _whole_chains(self) -> None:
        """The longest chains of sole readers that lose next to nothing at any step."""
        draft = Questions(KernelGraph(_with_flat_chains(self._grouping)), _loses_little)
        draft._sole_readers()
        for chain in draft._grouping.groups:
            parts = self._owners(chain.ops)
            if len(parts) > 1:
                self._join(parts)

    def _sibling_products(self) -> None:
        flow = self._grouping.flow
        for value, users in list(flow.users.items()):
            products = [op for op in users if isinstance(op, PRODUCT_OPS)]
            products = [op for op in products if value in flow.origins(op.operands[:1])]
            while len(products) > 1:
                together = products[:1]
                for op in products[1:]:
                    parts = self._owners([*together, op])
                    move = join_if_legal(self._grouping, parts) if len(parts) > 1 else None
                    if move and move.kind == "siblings":
                        together.append(op)
                if len(together) > 1:
                    self._join(self._owners(together))
                products = [op for op in products if op not in together]

    def _copies(self) -> None:
        for op in self._an_op_of_each_group():
            for producer in self._latest_first(self._grouping.owner(op)):
                consumer = self._grouping.owner(op)
                if producer in self._grouping.place and self._is_new(producer, "into", consumer):
                    for move in reversed(copies(self._grouping, producer, consumer)):
                        if self._offer(move):
                            break


def _flat_shape(group: Group) -> object:
    """The shape of its last op, if it is all pointwise and has no policy of its own."""
    op = group.ops[-1]
    is_flat = isinstance(op, ElementwiseOp) and not op.policy and group.kind == "pointwise"
    return group.pricing.nodes[op.results[0]].shape if is_flat else None


def _with_flat_chains(grouping: Grouping) -> Grouping:
    """Pointwise ops of one shape always gain by fusing, so their steps need no prices."""
    for first in grouping.groups:
        op, shape = first.ops[0], _flat_shape(first)
        if shape is None:
            continue
        for value in op.operands:
            if value not in first.reads or value.owner not in grouping.holders:
                continue
            producer, consumer = grouping.owner(value.owner), grouping.owner(op)
            is_only_use = len(producer.outputs) == 1 and grouping.consumers(producer) == [consumer]
            is_small = len(producer.ops) + len(consumer.ops) <= MAX_OPS
            if is_only_use and is_small and _flat_shape(producer) == shape:
                grouping = grouping.changed(grouping.change([producer, consumer]), "chain", "")
    return grouping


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
                # Steps that differ only in which of some equal layers they fuse end at one estimate.
                key = f"{estimate:.9e}"
                if len(beam) < _BEAM and key not in seen:
                    seen.add(key)
                    beam.append(state.apply(fusion, reason))
            losses = losses + 1 if beam and beam[0].estimate >= lowest else 0
            best = min([best, *beam], key=lambda state: state.estimate)
    for fusion in best.fusions():
        best = best.decline(fusion, "no graph with a lower estimate was found beyond it")
    return best
