"""`simd.dot` and `simd.look_up`: the target's instruction for each, or simpler ones that mean the same."""

from collections.abc import Sequence

from shapewise.dialects.elements import I8, U8
from shapewise.lowering.llvm.writer import Value, Writer, constant, counting, scalar_type, vector
from shapewise.machine.instructions import (
    BF16_PAIRS,
    BYTE_PAIRS,
    SHORT_PAIRS,
    SIGNED_QUADS,
    Bytewise,
    Dot,
    Instruction,
    find_instruction,
)


def dot(w: Writer, meaning: Dot, sums: Value, a: Value, b: Value) -> Value:
    bits = sums.lanes * meaning.sums.bits
    row = find_instruction(meaning, bits, w.target.features)
    if meaning == BF16_PAIRS:
        return _float_pairs(w, row, sums, a, b)
    if not row:
        return (_pairs if a.lanes == 2 * sums.lanes else _quads)(w, meaning, sums, a, b)
    if row.accumulates:
        return w.intrinsic(row.intrinsic, sums.type, sums, a, b)
    total = w.binary("add", sums, w.intrinsic(row.intrinsic, sums.type, a, b))
    # The empty assembly keeps the steps in order. LLVM would make a tree of the additions, and spill it.
    return w.get(total.type, f'call {total.type} asm sideeffect "", "=v,0"({total})')


def _float_pairs(w: Writer, row: Instruction | None, sums: Value, a: Value, b: Value) -> Value:
    if row:
        halves = (w.cast("bitcast", operand, vector(a.lanes, "bfloat")) for operand in (a, b))
        return w.intrinsic(row.intrinsic, sums.type, sums, *halves)
    words = [w.cast("bitcast", operand, vector(sums.lanes, "i32")) for operand in (a, b)]
    for operation, operand in (("and", -1 << 16), ("shl", 16)):
        left, right = (w.cast("bitcast", w.binary(operation, word, operand), sums.type) for word in words)
        sums = w.binary("fadd", sums, w.binary("fmul", left, right))
    return sums


def _pairs(w: Writer, meaning: Dot, sums: Value, a: Value, b: Value) -> Value:
    scalar = scalar_type(meaning.sums)
    wide = w.cast_lanes("zext" if meaning.a is U8 else "sext", a, scalar)
    products = w.binary("mul", wide, w.cast_lanes("sext", b, scalar))
    for parity in (0, 1):
        sums = w.binary("add", sums, w.shuffle(products, products, range(parity, a.lanes, 2)))
    return sums


def _quads(w: Writer, meaning: Dot, sums: Value, a: Value, b: Value) -> Value:
    shorts, bits = vector(a.lanes // 2, "i16"), 8 * a.lanes
    if meaning == SIGNED_QUADS and (sign := find_instruction(Bytewise.COPY_SIGN, bits, w.target.features)):
        # With a's sign moved to b, a pair sums to 2 * 128 * 127 at most, and cannot saturate.
        magnitude = w.intrinsic(f"abs.v{a.lanes}i8", a.type, a, constant("i1", 0))
        pairs = dot(w, BYTE_PAIRS, constant(shorts, 0), magnitude, w.intrinsic(sign.intrinsic, b.type, b, a))
        return dot(w, SHORT_PAIRS, sums, pairs, constant(shorts, 1))
    a, b = w.cast("bitcast", a, shorts), w.cast("bitcast", b, shorts)
    for left in (8, 0):
        a_half = w.binary("ashr" if meaning.a is I8 else "lshr", w.binary("shl", a, left), 8)
        sums = dot(w, SHORT_PAIRS, sums, a_half, w.binary("ashr", w.binary("shl", b, left), 8))
    return sums


def look_up(w: Writer, table: Sequence[int], places: Value) -> Value:
    if row := find_instruction(Bytewise.LOOK_UP, 8 * places.lanes, w.target.features):
        return w.intrinsic(
            row.intrinsic, places.type, counting("i8", [*table] * (places.lanes // 16)), places
        )
    result = constant(places.type, 0)
    for place, entry in enumerate(table):
        result = w.select(w.compare("icmp eq", places, place), constant(places.type, entry), result)
    return result
