"""One function's ops as an SVG graph, laid out by Graphviz, with each kernel drawn around its ops."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from shapewise.dialects.errors import printable
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.signature import argument_for
from shapewise.dialects.sizes import shape_of
from shapewise.lab.outline import Outline, Step, short_place
from shapewise.lab.terminal import counted, duration
from shapewise.passes.fuse_kernels import FusionDecision
from shapewise.passes.fusing.dataflow import is_kernel
from shapewise.passes.fusing.graph import op_name

_COLD, _HOT = (255, 247, 234), (250, 156, 84)
_MOST_ARGUMENTS = 8
"""Of a function with more, such as a layer with its weights, only the first is drawn."""
_LEAST_SHARE = 0.005
_FONT = {"fontname": "Helvetica", "fontsize": 10, "fontcolor": "#1f2933"}
_EDGES = {
    "declined": {"color": "#7c3aed", "style": "dashed", "penwidth": 1.6},
    "illegal": {"color": "#dc2626", "style": "dotted", "penwidth": 1.6},
}


def _label(*lines: str) -> str:
    """Graphviz reads escapes and entities in a label."""
    return r"\n".join(printable(line).replace("\\", "\\\\").replace("&", "&amp;") for line in lines if line)


def _shape(value: SSAValue) -> str:
    return "x".join(map(str, shape_of(value.type))) or "scalar"


class Drawing:
    """`tag` gives the CSS class of an op or a decision, by which the page finds it."""

    def __init__(
        self,
        outline: Outline,
        function: FuncOp,
        seconds: Mapping[Step, float],
        hottest: float,
        tag: Callable[[str], str],
    ) -> None:
        from pygraphviz import AGraph

        self.outline, self.seconds, self.hottest, self.tag = outline, seconds, hottest, tag
        self.graph = AGraph(directed=True, ranksep=0.2, nodesep=0.16, bgcolor="transparent", **_FONT)
        self.graph.node_attr.update(
            shape="box", style="rounded,filled", height=0.2, width=0.5, margin="0.08,0.03", **_FONT
        )
        self.graph.edge_attr.update(color="#6b7785", arrowsize=0.55)
        self.nodes: dict[Any, str] = {}
        steps = {step.op: step for step in outline.steps}
        for op in function.body.block.ops:
            if isinstance(op, CallOp):
                self._call(op)
            elif op is function.body.block.last_op:
                self._node(op, _label("result"), shape="plain", style="")
            elif op in steps:
                self._kernel(steps[op])
        for op in [key for key in self.nodes if isinstance(key, Operation)]:
            for value in op.operands if is_kernel(op) or not op.results else op.operands[:1]:
                for origin in self._origins(value):
                    if origin != self.nodes[op]:
                        self.graph.add_edge(origin, self.nodes[op])

    def _node(self, key: object, label: str, **style: Any) -> str:
        self.graph.add_node(self.nodes.setdefault(key, f"n{len(self.nodes)}"), label=label, **style)
        return self.nodes[key]

    def _call(self, op: CallOp) -> None:
        """All the calls of one function are one node."""
        alike = [other for other in self.nodes if isinstance(other, CallOp) and other.callee == op.callee]
        if alike:
            self.nodes[op] = self.nodes[alike[0]]
        self._node(
            op,
            _label(f"{len(alike) + 1} x {op.callee.string_value()}", "drawn above"),
            fillcolor="#e8eef5",
            color="#8794a1",
        )

    def _kernel(self, step: Step) -> None:
        seconds = self.seconds.get(step, 0)
        heat = math.sqrt(seconds / self.hottest)
        fill = "#" + "".join(f"{round(cold + heat * (hot - cold)):02x}" for cold, hot in zip(_COLD, _HOT))
        share = seconds / (sum(self.seconds.values()) or 1)
        time = f"{duration(seconds / step.runs)}, {share:.0%}"
        ops = [op for op in step.members if op in self.outline.names] or step.members[-1:]
        look = {"fillcolor": fill, "color": "#c9853f"}
        for op in ops:
            place = self.outline.place_of(op)
            marks = {
                "class": self.tag(self.outline.names.get(op, "")),
                "tooltip": _label(
                    f"{_shape(op.results[0])} at {short_place(place)}; its kernel takes {time}",
                    self.outline.source_of(place),
                ),
            }
            if len(ops) == 1:
                self._node(
                    op, _label(op_name(op, "reduce_"), time if share >= _LEAST_SHARE else ""), **look, **marks
                )
            else:
                self._node(op, _label(op_name(op, "reduce_")), fillcolor="white", color="#d9c3a8", **marks)
        if len(ops) > 1:
            helpers = step.kernels.total() // step.runs - 1
            members, name = [self.nodes[op] for op in ops], f"cluster{len(self.nodes)}"
            about = {
                "label": _label(time, f"with {counted(helpers, 'helper')}" if helpers else ""),
                "tooltip": _label("; ".join(step.kernels)),
                "labeljust": "l",
            }
            self.graph.add_subgraph(members, name, style="rounded,filled", margin=7, **look, **about)

    def _origins(self, value: SSAValue) -> Iterator[str]:
        """The nodes that a value comes from, through any views."""
        if isinstance(value, BlockArgument):
            argument = argument_for(value)
            if (
                argument
                and not argument.panels
                and (len(value.block.args) <= _MOST_ARGUMENTS or not value.index)
            ):
                yield self._node(
                    value, _label(argument.name, _shape(value)), shape="plain", style="", fontcolor="#52606d"
                )
        elif isinstance(value, OpResult) and isinstance(value.op, FusionOp):
            yield from self._origins(value.op.end.operands[value.index])
        elif value.owner in self.nodes:
            yield self.nodes[value.owner]
        elif isinstance(value, OpResult):
            for operand in value.op.operands[:1]:
                yield from self._origins(operand)

    def mark(self, decision: FusionDecision, tag: str) -> None:
        """The edges between its kernels; or for siblings, a line from one to the other."""
        names, step_of = {self.outline.names[op] for op in decision.members}, self.outline.step_of
        steps = {node: step_of[op] for op, node in self.nodes.items() if self.outline.names.get(op) in names}
        pairs = [
            (a, b) for a in steps for b in self.graph.successors(a) if steps.get(b, steps[a]) is not steps[a]
        ]
        if not pairs and len(set(steps.values())) > 1 and self._is_notable(steps.values()):
            first, *others = steps
            pairs = [(first, next(node for node in others if steps[node] is not steps[first]))]
            self.graph.add_edge(*pairs[0], constraint=False, dir="none")
        for pair in pairs:
            look = self.graph.get_edge(*pair).attr
            if decision.status == "declined" or not look.get("class"):
                look.update(_EDGES[decision.status])
            look["class"] = f"{look.get('class') or ''} {tag}".strip()

    def _is_notable(self, steps: Iterable[Step]) -> bool:
        return sum(self.seconds.get(step, 0) for step in set(steps)) > _LEAST_SHARE * 4 * sum(
            self.seconds.values()
        )

    def svg(self, decisions: Sequence[tuple[FusionDecision, str]]) -> str:
        for decision, tag in decisions:
            if decision.status != "fused":
                self.mark(decision, tag)
        text = self.graph.draw(format="svg", prog="dot").decode()
        # Titles are our names for the nodes, and ids would repeat. In users' text, "<" is escaped.
        return re.sub(r'<!--.*?-->|<title>.*?</title>|(?<=<g) id="\w+"', "", text[text.index("<svg") :])
