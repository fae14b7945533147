"""The pointwise work between attention's first product and its softmax, as attributes, a mask and mods."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any

import numpy as np
from xdsl.ir import Block, Region, SSAValue

from shapewise.dialects.elements import BOOL, F32, Element, element_of
from shapewise.dialects.fusion import YieldOp
from shapewise.dialects.glue import BroadcastOp
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.rewriting import constant_op, number_of, producer, tensor
from shapewise.dialects.sizes import Shape, shape_of

_MOST_OUTER = 24  # values, since each head computes them again


@dataclass(frozen=True, eq=False)
class Term:
    """A formula for one score. Its kind is that of a `sw.elementwise`, or "dot", "number" or "input"."""

    kind: str
    operands: tuple["Term", ...]
    element: Element
    value: Any = None
    """The number, or the tensor that an input is an element of."""

    def parts(self) -> list["Term"]:
        found = [self]
        for term in found:
            found += [operand for operand in dict.fromkeys(term.operands) if operand not in found]
        return found


DOT = Term("dot", (), F32)


def cast(term: Term, element: Element) -> Term:
    return term if term.element is element else Term("cast", (term,), element)


def outer_values(last: SSAValue) -> list[SSAValue]:
    """If a few ops make a mask or a bias of rows and columns: their results, which need not be stored.

    Of `slope * (i[:, None] - j)`, they are the product and the difference. A bias may have only integers and
    finite numbers for whole heads, since an added -inf hides keys only if it is stored.
    """
    values, leaves = [last] * last.has_one_use(), []
    for value in values:
        if 1 in _matrix_of(value):
            leaves.append(value)
        elif isinstance(op := value.owner, ElementwiseOp) and len(values) < _MOST_OUTER:
            values += [x for x in dict.fromkeys(op.inputs) if x not in values]
        else:
            return []
    floats = [x for x in leaves if element_of(x).is_float]
    is_bias = all(_matrix_of(x) == (1, 1) and number_of(x) != -math.inf for x in floats)
    return [x for x in values if x not in leaves] if is_bias or element_of(last) is BOOL else []


def _matrix_of(value: SSAValue) -> Shape:
    """Its last two sizes, before any broadcast."""
    source = op.source if (op := producer(value, BroadcastOp)) else value
    return (1, 1, *shape_of(source.type))[-2:]


def scoring_of(score: Term, scale: float) -> tuple[list[SSAValue], dict[str, Any]]:
    """The extra operands and the options of attention with this score. `DOT` is q.k times `scale`."""
    shown = []
    while True:
        if score.kind == "cast" and score.element is F32 and score.operands[0].element.is_float:
            score = score.operands[0]
        elif (selection := _selection(score)) and selection[1].element is score.element:
            shown.append(selection[0])
            score = selection[1]
        else:
            break
    for before, mask in _with_added_mask(score):
        if options := _scale_and_softcap(before, scale):
            options["mask"], results = mask, []
            break
    else:
        options, results = {"scale": scale}, [cast(score, F32)]
        shown += _conditions_within(score)
    if not options.get("mask") and (given := next((term for term in shown if term.kind == "input"), None)):
        options["mask"] = given.value
        shown.remove(given)
    if shown:
        results.append(reduce(lambda a, b: Term("and", (a, b), BOOL), shown))
    return _mods(results, options) if results else ([], options)


def _selection(term: Term) -> tuple[Term, Term] | None:
    """Where a select with -inf keeps the score, and that score."""
    if term.kind != "where" or DOT in term.operands[0].parts():
        return None
    condition, first, second = term.operands
    if second.kind == "number" and second.value == -math.inf:
        return condition, first
    if first.kind == "number" and first.value == -math.inf:
        return condition.operands[0] if condition.kind == "not" else Term("not", (condition,), BOOL), second
    return None


def _conditions_within(score: Term) -> Iterator[Term]:
    """A select that is followed by more work hides a key if that work leaves -inf as it is."""
    for select in score.parts():
        if selection := _selection(select):
            hidden = _with(score, select, Term("number", (), select.element, -math.inf))
            if DOT not in hidden.parts():
                is_changed = Term("ne", (hidden, Term("number", (), hidden.element, -math.inf)), BOOL)
                yield Term("or", (selection[0], is_changed), BOOL)


def _with(whole: Term, old: Term, new: Term) -> Term:
    @cache
    def copy(term: Term) -> Term:
        if term is old or not term.operands:
            return new if term is old else term
        return replace(term, operands=tuple(map(copy, term.operands)))

    return copy(whole)


def _with_added_mask(score: Term) -> Iterator[tuple[Term, SSAValue | None]]:
    yield score, None
    if score.kind == "add" and score.element is F32:
        yield from ((a, b.value) for a, b in (score.operands, score.operands[::-1]) if b.kind == "input")


def _unscaled(term: Term) -> tuple[Term, float]:
    """The term before its constant factors, and their product."""
    factor = 1.0
    while term.kind in ("mul", "div") and term.element is F32:
        rest, by = (
            term.operands[::-1] if term.kind == "mul" and term.operands[0].kind == "number" else term.operands
        )
        if by.kind != "number" or not 1e-9 < abs(by.value) < 1e9:
            break
        term, factor = rest, factor * by.value if term.kind == "mul" else factor / by.value
    return term, factor


def _scale_and_softcap(score: Term, scale: float) -> dict[str, Any] | None:
    """The attributes that give this score, if any do."""
    (score, factor), softcap = _unscaled(score), None
    if score.kind == "tanh" and score.element is F32 and 1e-9 < factor < 1e9:
        (score, inner), softcap = _unscaled(score.operands[0]), factor
        factor *= inner
    return (
        {"scale": scale * factor, "softcap": softcap} if score is DOT and 1e-18 < abs(factor) < 1e18 else None
    )


def _mods(results: list[Term], options: dict[str, Any]) -> tuple[list[SSAValue], dict[str, Any]]:
    body, inputs = Block(arg_types=[tensor((), F32)]), []

    @cache
    def build(term: Term) -> SSAValue:
        if term is DOT:
            return body.args[0]
        if term.kind == "input":
            inputs.append(term.value)
            return body.insert_arg(tensor((), element_of(term.value)), len(body.args))
        if term.kind == "number":
            body.add_op(op := constant_op(np.array(term.value), term.element))
            return op.result
        operands = term.operands
        if len({x.element for x in operands if x.element.is_float}) > 1:  # a scalar may be any float
            operands = tuple(cast(x, F32) if x.element.is_float else x for x in operands)
        body.add_op(
            step := ElementwiseOp.make(tensor((), term.element), *map(build, operands), kind=term.kind)
        )
        return step.result

    body.add_op(YieldOp(*map(build, results)))
    return inputs, options | {"mods": Region(body)}
