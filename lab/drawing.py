"""A program's ops as an SVG graph, laid out by Graphviz from the top down, with a box around each kernel.

The page finds things by their classes. An op has its node's name (`n3`), its box's (`k1`) and the tags of the
ops that it stands for (`t7`). Whatever can be clicked says what it is about: `of-n3`, `of-k1`, or two ends.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from xdsl.dialects.func import CallOp
from xdsl.ir import BlockArgument, Operation, Region, SSAValue

from shapewise.dialects.calls import callee_of
from shapewise.dialects.errors import printable
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.signature import argument_for, entry_function
from shapewise.dialects.sizes import shape_of
from shapewise.lab.outline import Outline, Step, listed, short_place
from shapewise.lab.profiling import Row, Timed, rows_of
from shapewise.lab.terminal import duration
from shapewise.passes.fuse_kernels import FusionDecision
from shapewise.passes.fusing.dataflow import is_kernel

_COLD, _HOT = (255, 247, 234), (250, 156, 84)
_MOST_ARGUMENTS = 8
"""Of a program with more, such as a model with its weights, only the first is drawn."""
_LEAST_SHARE = 0.01
_FONT = {"fontname": "Helvetica", "fontsize": 10, "fontcolor": "#1f2933"}
_EDGES = {
    "declined": {"color": "#7c3aed", "style": "dashed", "penwidth": 1.6},
    "illegal": {"color": "#dc2626", "style": "dotted", "penwidth": 1.6},
}


class Box(NamedTuple):
    """A kernel and its helpers, in all the layers that have it. The first step is the one that is drawn."""

    steps: Sequence[Step]
    rows: Sequence[Row]

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    @property
    def runs(self) -> int:
        return sum(step.runs for step in self.steps)

    def title(self, row: Row) -> str:
        """An op that stands alone goes by its own name."""
        name = self.steps[0].ops if len(self.steps[0].members) == len(self.rows) == 1 else row.kernel
        return f"{row.runs:,} \N{MULTIPLICATION SIGN} {name}" if row.runs > 1 else name


def boxes_of(outline: Outline, timed: Sequence[Timed]) -> list[Box]:
    """A step that has no new op repeats a layer, even if its kernel starts or ends at another place there."""
    groups: list[list[Step]] = []
    drawn_in: dict[object, list[Step]] = {}
    for step in outline.steps:
        ops = {outline.likeness(op): outline.names.get(op) for op in _ops_of(outline, step)}
        is_repeat = drawn_in.keys() >= ops.keys() and any(first != own for first, own in ops.items())
        if is_repeat and (twins := drawn_in[[*ops][-1]])[0].kernels.keys() == step.kernels.keys():
            twins.append(step)
        else:
            groups.append([step])
            drawn_in |= dict.fromkeys(ops, groups[-1])
    return [Box(steps, list(rows_of(outline, timed, [steps]))) for steps in groups]


def _ops_of(outline: Outline, step: Step) -> Sequence[Operation]:
    return [op for op in step.members if op in outline.names] or step.members[-1:]


def _results(body: Region) -> Sequence[SSAValue]:
    *_, end = body.block.ops
    return end.operands


def _label(*lines: str) -> str:
    """Graphviz reads escapes and entities in a label."""
    return r"\n".join(printable(line).replace("\\", "\\\\").replace("&", "&amp;") for line in lines if line)


def _shape(value: SSAValue) -> str:
    return "x".join(map(str, shape_of(value.type))) or "scalar"


class Drawing:
    """`hottest` is the time of the darkest box, and `tag` gives a class for an op's lasting name."""

    def __init__(
        self, outline: Outline, boxes: Sequence[Box], hottest: float, tag: Callable[[str], str]
    ) -> None:
        from pygraphviz import AGraph

        self.outline, self.boxes, self.hottest = outline, boxes, hottest
        self.graph = AGraph(directed=True, ranksep=0.16, nodesep=0.14, bgcolor="transparent", **_FONT)
        self.graph.node_attr.update(
            shape="box", style="rounded,filled", height=0.2, width=0.5, margin="0.08,0.02", **_FONT
        )
        self.graph.edge_attr.update(color="#6b7785", arrowsize=0.55)
        self.nodes: dict[Operation, str] = {}
        self.box_of: dict[str, int] = {}
        """Of each op's node, by its number."""
        self.calls_of: dict[object, list[CallOp]] = defaultdict(list)
        """By the body of their callee."""
        for op in (op for function in outline.calls for op in function.body.block.ops):
            if isinstance(op, CallOp):
                self.calls_of[callee_of(op).body.block].append(op)
        for number, box in enumerate(boxes):
            self._box(number, box)
        drawn = {outline.likeness(op): node for op, node in self.nodes.items()}
        for first, *repeats in (box.steps for box in boxes):
            twins = drawn | {outline.likeness(op): self.nodes[op] for op in _ops_of(outline, first)}
            self.nodes |= {
                op: twins[outline.likeness(op)] for step in repeats for op in _ops_of(outline, step)
            }
        for box in boxes:
            for step in box.steps:
                for op in _ops_of(outline, step):
                    self._edges_into(op, step, step is box.steps[0])
                    self.graph.get_node(self.nodes[op]).attr["class"] += f" {tag(outline.names.get(op, ''))}"
        for origin in self._origins(_results(entry_function(outline.module).body) if outline.calls else ()):
            self._edge(self.nodes.get(origin) or self._argument(origin), self._note("result", "result"))
        for decision in outline.fusions:
            if decision.status != "fused":
                self._mark(decision)

    def _box(self, number: int, box: Box) -> None:
        outline, total = self.outline, sum(other.seconds for other in self.boxes)
        heat = math.sqrt(box.seconds / self.hottest)
        fill = "#" + "".join(f"{round(cold + heat * (hot - cold)):02x}" for cold, hot in zip(_COLD, _HOT))
        look = {"fillcolor": fill, "color": "#c9853f"}
        figures = [
            f"{box.title(row)}: {duration(row.seconds)}, {row.seconds / total:.0%}" for row in box.rows
        ]
        if len({tuple(map(outline.likeness, step.members)) for step in box.steps}) > 1:
            figures.append("(not all alike)")
        ops, nodes = _ops_of(outline, box.steps[0]), []
        for op in ops:
            node = self.nodes[op] = f"n{len(self.box_of)}"
            self.box_of[node], place = number, outline.place_of(op)
            shape = _shape((op.results or op.operands)[0])  # a return is a kernel if it must copy
            about = _label(f"{shape} at {short_place(place)}", outline.source_of(place))
            style = {"class": f"op {node} k{number} of-{node}", "tooltip": about, "label": listed([op])}
            if len(ops) == 1:
                is_slight = len(figures) == 1 and box.seconds < _LEAST_SHARE * total
                style |= look | {"label": _label(box.title(box.rows[0])) if is_slight else _label(*figures)}
            self.graph.add_node(node, **{"fillcolor": "white", "color": "#d9c3a8"} | style)
            nodes.append(node)
        if len(ops) > 1:
            look |= {"class": f"k{number} of-k{number}", "label": _label(*figures), "labeljust": "l"}
            self.graph.add_subgraph(nodes, f"cluster{number}", style="rounded,filled", margin=7, **look)
        elif not ops:
            self._note(f"loops{number}", *figures)

    def _edges_into(self, op: Operation, step: Step, is_drawn: bool) -> None:
        """An edge that would lead back up, to the next layer, ends at a note."""
        end = self.nodes[op]
        for origin in self._origins(op.operands if is_kernel(op) else op.operands[:1]):
            start = self.nodes.get(origin)
            if start and origin not in step.members and self.box_of[start] >= self.box_of[end]:
                self._edge(start, self._note("next", "next layer"))
            elif is_drawn:
                self._edge(start or self._argument(origin), end)

    def _note(self, node: str, *lines: str) -> str:
        self.graph.add_node(node, label=_label(*lines), shape="plain", style="", fontcolor="#52606d")
        return node

    def _argument(self, value: BlockArgument) -> str | None:
        argument, is_shown = argument_for(value), len(value.block.args) <= _MOST_ARGUMENTS or not value.index
        if argument and is_shown and not argument.panels:
            return self._note(f"argument{value.index}", argument.name, _shape(value))
        return None

    def _edge(self, start: str | None, end: str) -> None:
        if start and not self.graph.has_edge(start, end):
            ends = " ".join(f"of-{node}" for node in (start, end) if node in self.box_of)
            self.graph.add_edge(start, end, **{"class": ends})

    def _origins(self, values: Iterable[SSAValue]) -> Iterator[Any]:
        """The ops and the program's arguments that values come from, through any views and calls."""
        pending: list[Any] = list(values)
        for value in pending:
            owner, further = value.owner, []
            if isinstance(owner, FusionOp | CallOp):
                body = owner.regions[0] if isinstance(owner, FusionOp) else callee_of(owner).body
                further = [_results(body)[value.index]]
            elif owner in self.calls_of:
                further = [call.operands[value.index] for call in self.calls_of[owner]]
            elif owner in self.nodes or isinstance(value, BlockArgument):
                yield owner if owner in self.nodes else value
            else:
                further = list(owner.operands[:1])
            pending += [other for other in dict.fromkeys(further) if other not in pending]

    def _mark(self, decision: FusionDecision) -> None:
        """The edges between its kernels."""
        nodes = {self.nodes.get(op) for op in self.outline.ops_for(self.outline, decision.members)}
        for start, end in self.graph.out_edges([node for node in nodes if node]):
            look = self.graph.get_edge(start, end).attr
            is_cut = end in nodes and self.box_of[start] != self.box_of[end]
            if is_cut and (decision.status == "declined" or not look.get("style")):
                look.update(_EDGES[decision.status])

    def svg(self) -> str:
        text = self.graph.draw(format="svg", prog="dot").decode()
        # Titles are our names for the nodes, and ids would repeat. In users' text, "<" is escaped.
        return re.sub(r'<!--.*?-->|<title>.*?</title>|(?<=<g) id="\w+"', "", text[text.index("<svg") :])
