"""Conversions between element types.

Where a CPU has no instruction for one, LLVM would call a library that is not there, so bit operations do it.
"""

from shapewise.dialects.elements import BF16, BOOL, F8, F16, F32, F64, Element
from shapewise.lowering.llvm.writer import Value, Writer, constant, scalar_type, vector


def convert(w: Writer, value: Value, source: Element, result: Element) -> Value:
    if result is F16:
        return _to_half(w, value)
    if result is BF16:
        return _to_brain(w, value)
    if result is BOOL:
        return w.compare("fcmp une" if source.is_float else "icmp ne", value, 0)
    if {source, result} == {F32, F64}:
        return w.cast_lanes("fpext" if result is F64 else "fptrunc", value, scalar_type(result))
    if source in (F32, F64):
        name = f"fpto{result.kind[0]}i.sat.v{value.lanes}i{result.bits}.v{value.lanes}{source}"
        return w.intrinsic(name, vector(value.lanes, f"i{result.bits}"), value)
    if source is F16:
        return _from_half(w, value)
    if source is BF16:
        return _as_float(w, w.binary("shl", w.cast_lanes("zext", value, "i32"), 16))
    if source is F8:
        return _from_fp8(w, value)
    extend = "sext" if source.kind == "signed" else "zext"
    if not result.is_float:
        return w.cast_lanes(extend if result.bits > source.bits else "trunc", value, f"i{result.bits}")
    if source.bits < 32:
        return w.cast_lanes("sitofp", w.cast_lanes(extend, value, "i32"), scalar_type(result))
    return w.cast_lanes(f"{source.kind[0]}itofp", value, scalar_type(result))


def _as_float(w: Writer, bits: Value) -> Value:
    return w.cast_lanes("bitcast", bits, "float")


def _as_bits(w: Writer, value: Value) -> Value:
    return w.cast_lanes("bitcast", value, "i32")


def _from_half(w: Writer, half: Value) -> Value:
    if w.has("f16c") or w.has("neon"):
        return w.cast_lanes("fpext", w.cast_lanes("bitcast", half, "half"), "float")
    wide = w.cast_lanes("zext", half, "i32")
    magnitude = w.binary("shl", w.binary("and", wide, 0x7FFF), 13)
    # A subnormal is taken as 2^-14 too great, so that no subnormal f32 arises to be flushed.
    raised = _as_float(w, w.binary("add", magnitude, 113 << 23))
    subnormal, normal = _as_bits(w, w.binary("fsub", raised, 2.0**-14)), w.binary("add", magnitude, 112 << 23)
    finite = w.select(w.compare("icmp slt", magnitude, 1 << 23), subnormal, normal)
    bits = w.select(
        w.compare("icmp sge", magnitude, 0x7C00 << 13), w.binary("or", magnitude, 0x7F800000), finite
    )
    return _as_float(w, w.binary("or", bits, w.binary("shl", w.binary("and", wide, 0x8000), 16)))


def _from_fp8(w: Writer, byte: Value) -> Value:
    """E4M3 is an f16 with a shorter exponent. Its NaN, all ones, carries into the missing exponent bit.

    That bit starts as a copy of the sign, which the xor clears.
    """
    half = w.binary("shl", w.cast_lanes("sext", byte, "i16"), 7)
    carried = w.binary("and", w.binary("add", half, 0x80), 0x4000)
    return w.binary("fmul", _from_half(w, w.binary("xor", half, carried)), 256.0)


def _round_off(w: Writer, bits: Value, dropped: int) -> Value:
    """Shift right, to the nearest and then to even."""
    odd = w.binary("and", w.binary("lshr", bits, dropped), 1)
    return w.binary("lshr", w.binary("add", w.binary("add", bits, 2 ** (dropped - 1) - 1), odd), dropped)


def _to_half(w: Writer, value: Value) -> Value:
    if w.has("f16c") or w.has("neon"):
        return w.cast_lanes("bitcast", w.cast_lanes("fptrunc", value, "half"), "i16")
    bits = _as_bits(w, value)
    magnitude = w.binary("and", bits, 0x7FFFFFFF)
    normal = _round_off(w, w.binary("sub", magnitude, 112 << 23), 13)
    # Adding a half aligns a subnormal result's bits at the bottom, rounded by the adder.
    subnormal = w.binary("sub", _as_bits(w, w.binary("fadd", _as_float(w, magnitude), 0.5)), 0x3F000000)
    result = w.select(w.compare("icmp slt", magnitude, 0x38800000), subnormal, normal)
    result = w.select(w.compare("icmp sge", magnitude, 0x47800000), constant(bits.type, 0x7C00), result)
    result = w.select(w.compare("icmp sgt", magnitude, 0x7F800000), constant(bits.type, 0x7E00), result)
    return w.cast_lanes(
        "trunc", w.binary("or", result, w.binary("and", w.binary("lshr", bits, 16), 0x8000)), "i16"
    )


def _to_brain(w: Writer, value: Value) -> Value:
    rounded = _round_off(w, _as_bits(w, value), 16)
    is_nan = w.compare("fcmp uno", value, value)
    return w.cast_lanes("trunc", w.select(is_nan, constant(rounded.type, 0x7FC0), rounded), "i16")
