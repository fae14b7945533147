"""What a made-up argument holds, which follows from the ops that use it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

import numpy as np
from numpy.random import Generator
from xdsl.ir import SSAValue

from shapewise.dialects.base import Shapes, SwOp
from shapewise.dialects.elements import BOOL, INTEGERS, QUANTIZED, Array, Element, element_of
from shapewise.dialects.glue import ConcatOp, IotaOp, LayoutOp
from shapewise.dialects.panels import panels_of
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp
from shapewise.dialects.products import MatmulOp
from shapewise.dialects.sizes import Shape, shape_of
from shapewise.lowering.formats.blocks import Blocks
from shapewise.lowering.formats.registry import block_format

Draw: TypeAlias = Callable[[int], Array]
"""Gives that many values, or of a block format the whole records that fit in so many bytes."""

_EXPONENT_BIAS = 127
_HIDDEN_SHARE = 0.15
_PADDING_SHARE = 0.1
_INDEX_ROLES = ("offset", "beams", "kv_lengths", "group_ids", "row_counts", "ids")


def drawer(
    value: SSAValue, element: Element, shapes: Mapping[SSAValue, Shape], rng: Generator, off_centre: bool
) -> Draw:
    """Floats have a mean of 0 and a size near 1, which a norm leaves alone, unless they are `off_centre`."""
    uses = [(op, role, _operand_shapes(op, shapes)) for op, role in _uses(value)]
    if element is BOOL:
        return lambda count: rng.random(count) > _HIDDEN_SHARE
    if element.is_float:
        if any(_wants_positive(op, role) for op, role, _ in uses):
            return lambda count: rng.uniform(0.5, 1.5, count)
        return _floats(*uses[0], rng, off_centre) if uses else rng.standard_normal
    if (layout := panels_of(value.type)) and layout.format:
        return lambda count: _records(block_format(layout.format), layout.depth, count, rng)
    low, high = element.limits
    if indexed := [(role, _range(role, sizes)) for _, role, sizes in uses if role in _INDEX_ROLES]:
        low, high = max(low, *(r[0] for _, r in indexed)), min(high, *(r[1] for _, r in indexed))
        if not _feeds_a_computed_index(uses):
            return _indices(indexed[0][0], low, max(low, high), rng)
    elif element in QUANTIZED and len(shapes[value]) >= 2 and not _feeds_a_computed_index(uses):
        return lambda count: rng.integers(low, high, count, endpoint=True)
    elif uses and not _feeds_a_computed_index(uses):
        return lambda count: rng.integers(1, 8, count)  # a divisor too, and small enough for ties
    # Zero is the likeliest valid length, offset, slot, id and count. Loops do not say what an integer is for.
    return np.zeros


def _operand_shapes(op: SwOp, shapes: Mapping[SSAValue, Shape]) -> Shapes:
    return {name: shapes.get(operand, shape_of(operand.type)) for name, operand in op.named_operands.items()}


def _uses(value: SSAValue) -> Iterator[tuple[SwOp, str]]:
    """Each op that computes with the value, perhaps after it was moved or cast, and as which operand."""
    pending = [value]
    for current in pending:
        for op in dict.fromkeys(use.operation for use in current.uses):
            if isinstance(op, SwOp):
                roles = [name for name, operand in op.named_operands.items() if operand is current]
                is_cast = isinstance(op, ElementwiseOp) and op.kind == "cast"
                keeps_kind = element_of(op.output).is_float == element_of(current).is_float
                if roles == ["table"] or isinstance(op, ConcatOp) or (is_cast and keeps_kind):
                    pending.append(op.output)
                elif isinstance(op, LayoutOp | IotaOp):
                    if "source" in roles:  # the others give only their sizes
                        pending.append(op.output)
                else:
                    yield from ((op, role) for role in roles)


def _feeds_a_computed_index(uses: Iterable[tuple[SwOp, str, Shapes]]) -> bool:
    """Whether arithmetic on an integer gives an index, whose range then says little about its own."""
    pending = [op for op, _, _ in uses]
    for op in pending:
        if isinstance(op, ElementwiseOp | ReduceOp) and element_of(op.output) in INTEGERS:
            for user, role in _uses(op.output):
                if role in _INDEX_ROLES:
                    return True
                if user not in pending:
                    pending.append(user)
    return False


def _wants_positive(op: SwOp, role: str) -> bool:
    kind = op.kind if isinstance(op, ElementwiseOp) else ""
    return role == "row_scales" or (kind, role) in (("div", "b"), ("pow", "a"), ("log", "a"), ("sqrt", "a"))


def _floats(op: SwOp, role: str, shapes: Shapes, rng: Generator, off_centre: bool) -> Draw:
    """Weights and scales are sized to keep a product's results near 1, so that no chain overflows."""
    gain = 0.5 if off_centre else 1
    if role == "mask":
        return lambda count: np.where(rng.random(count) > _HIDDEN_SHARE, rng.standard_normal(count), -np.inf)
    if role == "scales":
        weights = element_of(op.named_operands["w"])
        spread = math.sqrt(max(1, shapes["w"][-1])) * (1 if weights.is_float else 2 ** (weights.bits - 2))
        return lambda count: rng.uniform(0.5, 1.5, count) * gain / spread
    if isinstance(op, MatmulOp) and role == "b" and len(shapes["b"]) <= 2:
        return lambda count: rng.standard_normal(count) * gain / math.sqrt(max(1, shapes["a"][-1]))
    if role == "w" and "scales" not in shapes:
        return lambda count: rng.standard_normal(count) * gain / math.sqrt(max(1, shapes["w"][-1]))
    return lambda count: rng.normal(0.25, 0.25, count) if off_centre else rng.standard_normal(count)


def _records(kind: Blocks, depth: int, size: int, rng: Generator) -> Array:
    """Every bit is random but those of the scales, which keep a product's results near 1."""
    records = rng.integers(0, 256, (size // kind.file_bytes, kind.file_bytes), np.uint8)
    spread = math.sqrt(max(1, depth)) * kind.largest * (16 if kind.stepped_inputs else 1)
    floats = [field for field in kind.fields().values() if field.element.is_float]
    for element, places in floats or kind.fields().values():
        for place in places:
            scales = rng.uniform(0.5, 1.5, len(records)) / spread
            # A format without a float scales by a power of two.
            numbers = (
                scales * rng.choice([-1, 1], len(records)) if floats else np.log2(scales) + _EXPONENT_BIAS
            )
            words = numbers.astype(element.dtype).view(f"u{element.size}")
            for bit, position in enumerate(place):
                byte, shift = divmod(position, 8)
                records[:, byte] = records[:, byte] & (0xFF ^ 1 << shift) | (words >> bit & 1) << shift
    return records.ravel()


def _range(role: str, shapes: Shapes) -> tuple[int, int]:
    match role:
        case "offset" if (mask := shapes.get("mask")) and mask[-1] != 1:
            return mask[-1] - shapes["q"][2], mask[-1] - shapes["q"][2]
        case "offset":
            return 0, shapes["keys"][0] - shapes["q"][2]
        case "ids":
            return 0, (shapes.get("table") or shapes["w"])[0] - 1
        case "beams":
            return 0, shapes["keys"][1] - 1
        case "group_ids":
            return -1, shapes["w"][0] - 1
        case "row_counts":
            return 0, shapes["x"][1]
    return 0, shapes["scores"][3] if "scores" in shapes else shapes["k" if "k" in shapes else "b"][2]


def _indices(role: str, low: int, high: int, rng: Generator) -> Draw:
    def skewed_runs(count: int) -> Array:
        popularity = rng.permutation(1 / np.arange(1, high + 2) ** 1.5)
        ids = np.sort(rng.choice(high + 1, count, p=popularity / popularity.sum()))
        return np.where(rng.random(count) < _PADDING_SHARE, low, ids)

    if role == "group_ids" and high >= 0:
        return skewed_runs
    if role == "row_counts":
        return lambda count: rng.permutation(high // np.arange(1, count + 1) ** 1.5)
    if role in ("offset", "kv_lengths"):
        low = (low + high + 1) // 2
    return lambda count: rng.integers(low, high, count, endpoint=True)
