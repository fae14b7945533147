"""`simd.dot`: each target's integer dot product, and the plain arithmetic that they all mean."""

from shapewise.dialects.elements import I8, I16, U8, Element
from shapewise.lowering.llvm.writer import Value, Writer, constant, vector

# By the vector's size in bytes: (feature, intrinsic).
_BYTE_PAIRS = {32: ("avx2", "x86.avx2.pmadd.ub.sw"), 64: ("avx512bw", "x86.avx512.pmaddubs.w.512")}
_SHORT_PAIRS = {
    16: ("sse2", "x86.sse2.pmadd.wd"),
    32: ("avx2", "x86.avx2.pmadd.wd"),
    64: ("avx512bw", "x86.avx512.pmaddw.d.512"),
}


def _available(w: Writer, table: dict[int, tuple[str, str]], size: int) -> str | None:
    feature, name = table.get(size, ("", ""))
    return name if w.has(feature) else None


def dot(w: Writer, sums: Value, a: Value, b: Value, element: Element) -> Value:
    """`element` is a's."""
    size, group = a.lanes * element.size, a.lanes // sums.lanes
    if group == 2:
        name = _available(w, _SHORT_PAIRS if element is I16 else _BYTE_PAIRS, size)
        return (
            w.binary("add", sums, w.intrinsic(name, sums.type, a, b))
            if name
            else _plain(w, sums, a, b, element)
        )
    if element is U8 and size == 64 and w.has("avx512vnni"):
        return w.intrinsic("x86.avx512.vpdpbusd.512", sums.type, sums, a, b)
    if element is I8 and size == 16 and w.has("dotprod"):
        return w.intrinsic("aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, a, b)
    shorts = vector(a.lanes // 2, "i16")
    if element is I8 and size == 32 and w.has("avx2"):
        # With a's sign moved to b, a pair sums to 2 * 128 * 127 at most, and cannot saturate.
        magnitude = w.intrinsic("abs.v32i8", a.type, a, constant("i1", 0))
        pairs = w.intrinsic(
            _BYTE_PAIRS[32][1], shorts, magnitude, w.intrinsic("x86.avx2.psign.b", b.type, b, a)
        )
        return dot(w, sums, pairs, constant(shorts, 1), I16)
    a, b = w.cast("bitcast", a, shorts), w.cast("bitcast", b, shorts)
    for left in (8, 0):
        a_half = w.binary("ashr" if element is I8 else "lshr", w.binary("shl", a, left), 8)
        sums = dot(w, sums, a_half, w.binary("ashr", w.binary("shl", b, left), 8), I16)
    return sums


def _plain(w: Writer, sums: Value, a: Value, b: Value, element: Element) -> Value:
    scalar = "i32" if element is I16 else "i16"
    wide = w.cast_lanes("zext" if element is U8 else "sext", a, scalar)
    products = w.binary("mul", wide, w.cast_lanes("sext", b, scalar))
    for parity in (0, 1):
        sums = w.binary("add", sums, w.shuffle(products, products, range(parity, a.lanes, 2)))
    return sums
