"""The vector instructions that LLVM does not find by itself, each beside what it means."""

from collections.abc import Collection
from enum import Enum
from typing import NamedTuple, TypeAlias

from shapewise.dialects.elements import BF16, F32, I8, I16, I32, U8, Element


class Dot(NamedTuple):
    """Each lane of `sums` gets the products of the lanes of a and b that lie beside it."""

    sums: Element
    a: Element
    b: Element


class Bytewise(Enum):
    COPY_SIGN = "a[i] times the sign of b[i]"
    LOOK_UP = "a[b[i]], within each 16 bytes"


Meaning: TypeAlias = Dot | Bytewise
BYTE_PAIRS, SHORT_PAIRS = Dot(I16, U8, I8), Dot(I32, I16, I16)
UNSIGNED_QUADS, SIGNED_QUADS = Dot(I32, U8, I8), Dot(I32, I8, I8)
BF16_PAIRS = Dot(F32, BF16, BF16)


class Instruction(NamedTuple):
    meaning: Meaning
    vector_bits: int
    feature: str
    intrinsic: str
    accumulates: bool = False
    """Whether it takes the sums so far as its first operand."""


INSTRUCTIONS = (
    Instruction(UNSIGNED_QUADS, 512, "avx512vnni", "x86.avx512.vpdpbusd.512", accumulates=True),
    Instruction(UNSIGNED_QUADS, 256, "avxvnni", "x86.avx512.vpdpbusd.256", accumulates=True),
    Instruction(SIGNED_QUADS, 128, "dotprod", "aarch64.neon.sdot.v4i32.v16i8", accumulates=True),
    Instruction(BF16_PAIRS, 512, "avx512bf16", "x86.avx512bf16.dpbf16ps.512", accumulates=True),
    Instruction(BYTE_PAIRS, 512, "avx512bw", "x86.avx512.pmaddubs.w.512"),
    Instruction(BYTE_PAIRS, 256, "avx2", "x86.avx2.pmadd.ub.sw"),
    Instruction(SHORT_PAIRS, 512, "avx512bw", "x86.avx512.pmaddw.d.512"),
    Instruction(SHORT_PAIRS, 256, "avx2", "x86.avx2.pmadd.wd"),
    Instruction(SHORT_PAIRS, 128, "sse2", "x86.sse2.pmadd.wd"),
    Instruction(Bytewise.COPY_SIGN, 256, "avx2", "x86.avx2.psign.b"),
    Instruction(Bytewise.LOOK_UP, 512, "avx512bw", "x86.avx512.pshuf.b.512"),
    Instruction(Bytewise.LOOK_UP, 256, "avx2", "x86.avx2.pshuf.b"),
    Instruction(Bytewise.LOOK_UP, 128, "neon", "aarch64.neon.tbl1.v16i8"),
)


def find_instruction(meaning: Meaning, vector_bits: int, features: Collection[str]) -> Instruction | None:
    wanted = meaning, vector_bits
    return next((row for row in INSTRUCTIONS if row[:2] == wanted and row.feature in features), None)
