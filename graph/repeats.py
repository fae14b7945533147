"""Making one function of the layers that repeat in a flat graph, so that they are planned and fused once.

ONNX files and PyTorch's graphs spell every layer out. Ops that agree in all but their operands' values are
alike, so equal layers show as a stretch of ops in which each is like the one a period later.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Block, Operation, Region, SSAValue

from shapewise.dialects import signature
from shapewise.dialects.base import SwOp
from shapewise.dialects.constants import is_constant
from shapewise.dialects.products import WeightedOp
from shapewise.dialects.sizes import Shape

_FEWEST_LAYERS = 8
"""Nothing fuses across a call, so a graph that compiles quickly anyway stays whole."""


def outline_repeats(module: ModuleOp) -> None:
    main = signature.entry_function(module)
    if not (runs := _periods([op for op in main.body.block.ops if isinstance(op, SwOp)])):
        return
    shapes = signature.symbolic_shapes(main)
    layers = [_Layer(ops, shapes) for ops in runs]
    counts = Counter(layer.wiring for layer in layers)
    functions: dict[Hashable, FuncOp] = {}
    for layer in layers:
        if counts[layer.wiring] > 1 and layer.wiring not in functions:
            functions[layer.wiring] = layer.function(f"layer{len(functions) or ''}")
            module.body.block.insert_op_before(functions[layer.wiring], main)
    # From the last on, so that the inputs of each are still there.
    for layer in reversed(layers):
        if layer.wiring in functions:
            layer.replace_by_call(functions[layer.wiring])
    for op in list(main.body.block.ops):
        if is_constant(op) and not op.results[0].uses:
            main.body.block.erase_op(op)


def _periods(ops: Sequence[SwOp]) -> list[Sequence[SwOp]]:
    """The longest stretch that repeats, cut into its periods."""
    numbers: dict[Hashable, int] = {}
    kinds = np.array([numbers.setdefault(_likeness(op), len(numbers)) for op in ops])
    # A layer has a product that is like none of its others, so its length is the distance between two such.
    products = [at for at, op in enumerate(ops) if isinstance(op, WeightedOp)]
    distances = {int(n) for kind in set(kinds[products]) for n in np.diff(np.flatnonzero(kinds == kind))}
    best = (0, 0, 0)
    for period in sorted(distances):
        start = 0
        for is_repeated, run in groupby(kinds[:-period] == kinds[period:]):
            length = len(list(run))
            if is_repeated and length >= _FEWEST_LAYERS * period and length > best[0]:
                best = (length, start, period)
            start += length
    length, start, period = best
    if not length:
        return []
    cut = min(range(start + period, start + 2 * period), key=lambda at: _cost_of_cut(ops, at, period))
    return [ops[at : at + period] for at in range(cut - period, start + length + 1, period)]


def _likeness(op: SwOp) -> Hashable:
    return op.name, *op.attributes.items(), *op.properties.items(), *op.operand_types, *op.result_types


def _cost_of_cut(ops: Sequence[SwOp], at: int, period: int) -> int:
    """Values that cross a cut are stored. One that has several users is most likely stored anyway."""
    made = {op.output for op in ops[at - period : at]}
    crossing = made.intersection(value for op in ops[at : at + period] for value in op.operands)
    return sum(3 if value.has_one_use() else 2 for value in crossing)


class _Layer:
    def __init__(self, ops: Sequence[SwOp], shapes: Mapping[SSAValue, Shape]) -> None:
        self.ops = ops
        made, inside = [op.output for op in ops], set[Operation](ops)
        read = dict.fromkeys(value for op in ops for value in op.operands if value.owner not in inside)
        self.constants = [
            value for value in read if isinstance(value.owner, Operation) and is_constant(value.owner)
        ]
        self.inputs = [value for value in read if value not in self.constants]
        self.outputs = [value for value in made if any(use.operation not in inside for use in value.uses)]
        names: dict[object, str] = {}
        self.size_names = tuple(
            ", ".join(names.setdefault(n, f"n{len(names)}") for n in shapes[value] if not isinstance(n, int))
            for value in self.inputs
        )
        places = {value: at for at, value in enumerate([*self.inputs, *made])}
        mentioned = [*(value for op in ops for value in op.operands), *self.outputs]
        self.wiring = (self.size_names, *(places.get(value, value) for value in mentioned))
        """Layers whose ops are alike, and whose wiring is equal, compute the same function."""

    def function(self, name: str) -> FuncOp:
        block = Block(arg_types=[value.type for value in self.inputs])
        copies: dict[SSAValue, SSAValue] = dict(zip(self.inputs, block.args))
        for op in [*(value.owner for value in self.constants), *self.ops]:
            assert isinstance(op, Operation)
            block.add_op(op.clone(copies))
        block.add_op(end := ReturnOp(*(copies[value] for value in self.outputs)))
        function = FuncOp(name, (block.arg_types, end.operand_types), Region(block))
        function.location = self.ops[0].location
        for index, names in enumerate(self.size_names):
            if names:
                signature.annotate_argument(function, index, signature.SIZES, names)
        return function

    def replace_by_call(self, function: FuncOp) -> None:
        call = CallOp(function.sym_name.data, self.inputs, function.function_type.outputs.data)
        call.location, block = self.ops[0].location, self.ops[0].parent_block()
        assert block
        block.insert_op_after(call, self.ops[-1])
        for value, result in zip(self.outputs, call.results):
            value.replace_all_uses_with(result)
        for op in reversed(self.ops):
            block.erase_op(op)
