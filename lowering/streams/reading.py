"""Reading a kernel's nodes as terms, along the axis that it sorts, or else that of its longest reduction."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from xdsl.ir import BlockArgument, SSAValue

from shapewise.dialects.attention import AttentionOp
from shapewise.dialects.elements import BOOL, F32, I32, I64, INDEX, Element, element_of
from shapewise.dialects.glue import IotaOp, ReshapeOp
from shapewise.dialects.panels import panels_of
from shapewise.dialects.pointwise import FUNCTIONS, ArgsortOp, ElementwiseOp, SoftmaxOp
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp, quantized_layout
from shapewise.dialects.rewriting import number_of, operands_of, producer
from shapewise.dialects.sizes import is_one, shape_of
from shapewise.dialects.tile.formulas import Formula, Index
from shapewise.lowering.fusion.axes import Axes, Axis, wide
from shapewise.lowering.fusion.nodes import REDUCTIONS, Node, nominal_size
from shapewise.lowering.fusion.steps import Illegal, require
from shapewise.lowering.loops.elementary import LOWEST
from shapewise.lowering.streams.terms import Term, Terms

MOST_PICKED = 32
"""Of a top-k. Each that is kept costs a few operations at every insertion."""
_SMALL_NUMBER = 2**30
_AS_DIFFERENCE = {"le": (-1, 0), "lt": (-1, -1), "ge": (1, 0), "gt": (1, -1)}
"""`a KIND b` holds if `sign * (a - b) + offset >= 0`."""


def reduced_operand(node: Node) -> Node | None:
    """That whose last axis a reduction, a product or a top-k runs along."""
    if node.kind in (*REDUCTIONS, "product") or isinstance(node.op, ArgsortOp):
        return (node.operands or node.in_memory)[0]
    return None


def _as_argument(node: Node) -> str:
    return f"argument {node.value.index}" if isinstance(node.value, BlockArgument) else "an operand"


def attention_among(nodes: Sequence[Node]) -> Node | None:
    return next((node for node in nodes if isinstance(node.op, AttentionOp)), None)


def _behind_view(node: Node, axes: Axes) -> tuple[Node, Axes] | None:
    """The same elements, before a transpose, or a reshape that only adds or drops axes of size 1."""
    if node.kind == "transpose":
        return node.operands[0], tuple(axes[node.op.permutation.index(own)] for own in range(len(axes)))
    if node.kind == "reshape":
        (source,), own = node.operands, iter(wide(axes))
        if [n for n in source.shape if not is_one(n)] == [n for n in node.shape if not is_one(n)]:
            return source, tuple(None if is_one(n) else next(own) for n in source.shape)
    return None


def behind_views(node: Node, axes: Axes) -> tuple[Node, Axes]:
    return behind_views(*source) if (source := _behind_view(node, axes)) else (node, axes)


class Reader:
    """Raises Illegal. A node may be read along several axes: in `i[:, None] >= i`, as rows and as keys."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.terms, self._inside = Terms(), set(nodes)
        sources = [source for node in reversed(nodes) if (source := reduced_operand(node)) and source.shape]
        require(sources, "it has no reduction")
        sorted_rows = [node.in_memory[0] for node in nodes if isinstance(node.op, ArgsortOp)]
        longest = max(sorted_rows or sources, key=lambda source: nominal_size(source.shape[-1:]))
        attention = attention_among(nodes)
        self.key = Axis(attention.in_memory[1], 2) if attention else Axis(longest, len(longest.shape) - 1)
        self.channels: set[Axis] = set()
        """The columns of the products that sum along the keys."""
        self._inner: list[Axis] = []
        self._places: dict[tuple[int, object], Axis] = {}
        self._loads: dict[tuple[Node, Axes], Term] = {}
        self.term = cache(self._term)
        self.axes = {node: self._output_axes(node) for node in outputs}
        self.outputs = {node: self.term(node, axes) for node, axes in self.axes.items()}

    def _output_axes(self, node: Node) -> Axes:
        """Results share an axis if it has the same size and place in them, not counting those of size 1."""
        own = [index for index, size in enumerate(node.shape) if not is_one(size)]
        axes = {i: self._places.setdefault((n, node.shape[i]), Axis(node, i)) for n, i in enumerate(own)}
        return tuple(map(axes.get, range(len(node.shape))))

    def _reduced_axis(self, source: Node, index: int, taken: Axes) -> Axis:
        size = source.shape[index]
        self._inner += (
            []
            if any(axis.size == size and axis not in taken for axis in self._inner)
            else [Axis(source, index)]
        )
        return next(axis for axis in (self.key, *self._inner) if axis.size == size and axis not in taken)

    def _read(self, node: Node, axes: Axes) -> Term:
        """As an operand that broadcasts to these axes."""
        own = tuple(
            None if is_one(size) else axis
            for size, axis in zip(node.shape, axes[len(axes) - len(node.shape) :])
        )
        is_alike = all(is_one(size) or (axis and axis.size == size) for size, axis in zip(node.shape, own))
        require(is_alike, "a size may be broadcast at the call")
        return self.term(node, own)

    def _term(self, node: Node, axes: Axes) -> Term:
        if node.kind == "constant":
            return self.terms.constant(node.number, node.element)
        if node not in self._inside and node.value and (number := number_of(node.value)) is not None:
            return self.terms.constant(number, node.element)
        if node not in self._inside:
            load = self.terms.make("load", (), node.element, (node, axes), wide(axes))
            source, _ = place = behind_views(node, axes)
            return self._loads.setdefault(
                place, self.terms.note(load, source.op or source.name or _as_argument(source))
            )
        return self.terms.note(self._computed(node, axes), node.op)

    def _computed(self, node: Node, axes: Axes) -> Term:
        if node.kind in FUNCTIONS:
            operands = [self._read(operand, axes) for operand in node.operands]
            flag = "softmax" if node.kind == "exp" and isinstance(node.op, SoftmaxOp) else None
            return self._map(node.kind, operands, node.element, flag)
        if node.kind in REDUCTIONS:
            if is_one((source := node.operands[0]).shape[-1]):
                return self.term(source, axes).to(node.element)
            # A norm of a result runs along that result's own axis, so that the result is computed once.
            own = [x[-1] for y, x in self.axes.items() if y.shape == source.shape and x[:-1] == axes[:-1]]
            over = next(filter(None, own), None) or self._reduced_axis(source, -1, axes)
            return self.terms.reduce(
                node.kind.removeprefix("reduce_"),
                self._read(source, (*axes[:-1], over)).to(node.element),
                over,
            )
        match node.kind, node.op:
            case "product", _:
                return self._product(node, axes)
            case "broadcast", _:
                return self._read(node.operands[0], axes)
            case "transpose" | "reshape", _ if viewed := _behind_view(node, axes):
                return self.term(*viewed)
            case "other", AttentionOp():
                return self._attention(node, axes)
            case "iota", IotaOp(start=start):
                return self._index(
                    sum(Formula.of(atom) for atom in (*wide(axes), *[node] * bool(start))), node.element
                )
            case "other", ArgsortOp():
                return self._top(node, axes, "positions")
            case "gather", _ if sort := self._sort_behind(node):
                return self._top(sort, axes, "values")
        raise Illegal(f"{node.op.name} cannot be part of a stream")

    def _index(self, formula: Index, element: Element) -> Term:
        """Its atoms are axes, and iotas that stand for their dynamic starts."""
        axes = [atom for atom in getattr(formula, "terms", ()) if isinstance(atom, Axis)]
        if isinstance(formula, int):
            return self.terms.constant(formula >= 0 if element is BOOL else formula, element)
        return self.terms.make("index", (), element, formula, axes)

    def _map(self, kind: str, operands: list[Term], element: Element, flag: str | None = None) -> Term:
        exact = self._on_indices(kind, operands, element)
        return exact or self.terms.map(kind, *operands, element=element, flag=flag)

    def _on_indices(self, kind: str, operands: list[Term], element: Element) -> Term | None:
        """Sums of multiples of indices stay formulas. A comparison is one that must not be negative."""
        if kind in ("le", "lt") and operands[0].kind == "abs" and operands[0].operands[0].kind == "index":
            inner = operands[0].operands[0]
            above, below = (
                self._on_indices(kind, [side, operands[1]], element)
                for side in (inner, self._index(-inner.detail, inner.element))
            )
            return self.terms.map("and", above, below) if above and below else None
        formulas: list[Any] = [x.detail if x.kind == "index" else x.constant for x in operands]
        is_small = all(
            isinstance(x, Formula) or (isinstance(x, int) and abs(x) < _SMALL_NUMBER) for x in formulas
        )
        if not is_small or not {x.element for x in operands} <= {I32, I64, INDEX}:
            return None
        a, b = formulas[0], formulas[-1]
        if kind in _AS_DIFFERENCE:
            sign, offset = _AS_DIFFERENCE[kind]
            return self._index((a - b) * sign + offset, BOOL)
        exact = {"add": a + b, "sub": a - b, "neg": -a, "cast": a}
        exact |= {"mul": a * b} if isinstance(a, int) or isinstance(b, int) else {}
        result = exact.get(kind) if element in (I64, INDEX) else None
        numbers = [result] if isinstance(result, int) else [] if result is None else result.terms.values()
        return (
            None
            if result is None or max(map(abs, numbers)) >= _SMALL_NUMBER
            else self._index(result, element)
        )

    def _product(self, node: Node, axes: Axes) -> Term:
        op, (x, w, *_) = node.op, (*node.operands, *node.in_memory)
        require(not isinstance(op, GroupedMatmulOp), "an expert has only some of the rows")
        is_packed = not isinstance(op, MatmulOp) or panels_of(op.b.type)
        has_rows, has_columns = len(x.shape) > 1, is_packed or len(w.shape) > 1
        column, leading = axes[-1:] if has_columns else (), axes[: len(axes) - bool(has_columns)]
        batch, over = leading[: len(leading) - has_rows], self._reduced_axis(x, -1, axes)
        if is_packed:
            require(
                column == (self.key,) and x not in self._inside and not is_one(over.size),
                "packed weights must give the keys, from rows in memory",
            )
            words = quantized_layout(op.operands[0])
            left = (
                self.terms.make("load", (), I32, (x, (*leading, over)), wide((*leading, over)))
                if words
                else self._read(x, (*leading, over))
            )
            right = self.terms.make("weights", (), F32, node, (self.key, over))
        else:
            left = self._read(x, (*leading, over) if has_rows else (over,))
            right = self._read(
                w,
                (*batch, *((*column, over) if op.transpose_b else (over, *column)))
                if has_columns
                else (over,),
            )
        if is_one(over.size):
            return left.to(F32) * right.to(F32)
        if over is self.key:
            self.channels.update(wide(column))
        return self.terms.make("dot", (left, right), F32, (over,))

    def _attention(self, node: Node, axes: Axes) -> Term:
        """As the two products and the softmax that it stands for."""
        terms, op, (q, k, v, *more), (*rows, channel) = self.terms, node.op, node.in_memory, axes
        has_more = op.clause_values.keys() - {"mask"} or op.causal or op.softcap or op.window != (-1, -1)
        is_as_spelled = op.spelled in ("plain", "softmax") or not (op.spelled or op.mods or op.mask)
        require(is_as_spelled and not has_more, "attention streams with others only as plain ops spell it")
        require(k.shape[1] in (1, q.shape[1]), "attention with grouped heads streams alone")
        require(
            channel and not is_one(q.shape[-1]) and k.shape[2] == self.key.size, "its sizes do not stream"
        )
        depth = self._reduced_axis(q, -1, (*axes, self.key))
        inputs = [self._read(x, (*rows, self.key)) for x in more]
        sides = self._read(q, (*rows, depth)), self._read(k, (*rows[:2], self.key, depth))
        scores = terms.make("dot", sides, F32, (depth,)) * op.scale_for(q.shape[-1])
        scores = self._modified(op, scores, inputs) if op.mods else scores
        if op.mask:
            mask = inputs[-1]
            scores = terms.map("where", mask, scores, -math.inf) if mask.element is BOOL else scores + mask
        terms.note(scores, op)
        weights = terms.map("exp", scores - terms.reduce("max", scores, self.key).max(LOWEST), flag="softmax")
        scale = terms.map("div", 1, total := terms.reduce("sum", weights, self.key))
        scale = scale if op.spelled == "plain" else terms.map("where", total.equals(0), 0, scale)
        self.channels.update(wide([channel]))
        values = self._read(v, (*rows[:2], self.key, channel))
        return terms.make("dot", (weights * scale, values), F32, (self.key,)).to(node.element)

    def _modified(self, op: AttentionOp, scores: Term, inputs: Sequence[Term]) -> Term:
        assert op.mods
        known: dict[SSAValue | None, Term] = dict(zip(op.mods.block.args, [scores, *inputs]))
        for inner in op.mods.ops:
            if isinstance(inner, ElementwiseOp):
                operands = [known[x] for x in inner.inputs]
                known[inner.result] = self._map(inner.kind, operands, element_of(inner.result))
            else:
                known |= {x: self.terms.constant(number_of(x), element_of(x)) for x in inner.results}
        is_shown = known.get(op.mod(BOOL), self.terms.constant(True, BOOL))
        return self.terms.map("where", is_shown, known.get(op.mod(F32), scores), -math.inf)

    def _top(self, sort: Node, axes: Axes, part: str) -> Term:
        (source,), slot = sort.in_memory, axes[-1]
        is_few = sort.op.first is not None and 0 < sort.op.first <= MOST_PICKED and source.element.is_float
        require(
            is_few and source.shape[-1] == self.key.size and self.key not in axes,
            f"a sort streams only for up to {MOST_PICKED} floats of each row",
        )
        scores = self._read(source, (*axes[:-1], self.key))
        element = I64 if part == "positions" else scores.element
        return self.terms.make(
            "top", [scores], element, (self.key, slot, sort.op.descending, part), wide([slot])
        )

    def _sort_behind(self, gather: Node) -> Node | None:
        """The top-k whose values it picks: `x.reshape(-1)[arange(rows)[:, None] * length + positions]`."""
        table, ids = gather.op.operands
        starts, positions = operands_of(ids, "add") or (None, ids)
        sort, flat = producer(positions, ArgsortOp), producer(table, ReshapeOp)
        if not sort or sort.source is not (flat.source if flat else table) or len(shape_of(table.type)) != 1:
            return None
        *rows, length = shape_of(sort.source.type)
        numbers, step = operands_of(starts, "mul") or (None, None)
        view = producer(numbers, ReshapeOp)
        iota = producer(view.source if view else numbers, IotaOp)
        is_each_row = (
            iota
            and not iota.start
            and numbers
            and shape_of(numbers.type) == (*rows, 1)
            and step
            and number_of(step) == length
        )
        return next((n for n in self._inside if n.op is sort), None) if is_each_row else None
