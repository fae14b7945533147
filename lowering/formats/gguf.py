"""The block formats of GGUF files. Each class here is one format, under the name that GGUF gives it."""

from shapewise.dialects.elements import F16, F32, I8, U8
from shapewise.lowering.formats.blocks import Bits, Blocks, Field, Stepped, bits
from shapewise.lowering.formats.format import Factors, Multiples
from shapewise.lowering.loops.vectors import Vec


def _half(byte: int) -> Field:
    return Field(F16, [bits(byte, count=16)])


def _striped(byte: int, i: int, count: int, stripe: int) -> Bits:
    """Values of `count` bits fill the bottom of `stripe` bytes, then the bits above those, and so on."""
    turn, place = divmod(i, stripe)
    run, layer = divmod(turn, 8 // count)
    return bits(byte + run * stripe + place, layer * count, count)


class Q8_0(Blocks):
    inputs, planes, zero, is_signed = 32, (8,), 128, True

    def fields(self) -> dict[str, Field]:
        return {"scale": _half(0)}

    def code_bits(self, i: int) -> Bits:
        return bits(2 + i)


class Q4_0(Blocks):
    inputs, zero = 32, 8
    planes: tuple[int, ...] = (4,)

    def fields(self) -> dict[str, Field]:
        return {"scale": _half(0)}

    def code_bits(self, i: int) -> Bits:
        return _striped(2, i, 4, 16)


class Q4_1(Blocks):
    inputs = 32
    planes: tuple[int, ...] = (4,)

    def fields(self) -> dict[str, Field]:
        return {"scale": _half(0), "minimum": _half(2)}

    def code_bits(self, i: int) -> Bits:
        return _striped(4, i, 4, 16)


class Q5_0(Q4_0):
    planes, zero = (4, 1), 16

    def code_bits(self, i: int) -> Bits:
        return _striped(6, i, 4, 16) + bits(2, i, 1)


class Q5_1(Q4_1):
    planes = (4, 1)

    def code_bits(self, i: int) -> Bits:
        return _striped(8, i, 4, 16) + bits(4, i, 1)


class Q2_K(Stepped):
    block, planes = 16, (2,)

    def fields(self) -> dict[str, Field]:
        return {"step": _half(80), "drop": _half(82), "both": Field(U8, [bits(i) for i in range(16)])}

    def code_bits(self, i: int) -> Bits:
        return _striped(16, i, 2, 32)

    def multiples(self, **fields: Vec) -> Multiples:
        both = fields.pop("both")
        return Multiples(**fields, steps=both & 15, drops=both.shift_right(4))


class Q3_K(Stepped):
    block, planes, zero = 16, (2, 1), 4

    def fields(self) -> dict[str, Field]:
        raised = [_striped(96, i, 4, 8) + _striped(104, i, 2, 4) for i in range(16)]
        return {"step": _half(108), "raised": Field(U8, raised)}

    def code_bits(self, i: int) -> Bits:
        return _striped(32, i, 2, 32) + _striped(0, i, 1, 32)

    def multiples(self, **fields: Vec) -> Multiples:
        return Multiples(fields["step"], fields["raised"] - 32)


class Q4_K(Stepped):
    planes: tuple[int, ...] = (4,)

    def fields(self) -> dict[str, Field]:
        def six_bits(byte: int, nibble: int) -> Field:
            late = [bits(12 + i, nibble, 4) + bits(byte + i, 6, 2) for i in range(4)]
            return Field(U8, [bits(byte + i, count=6) for i in range(4)] + late)

        return {"step": _half(0), "drop": _half(2), "steps": six_bits(4, 0), "drops": six_bits(8, 4)}

    def code_bits(self, i: int) -> Bits:
        return _striped(16, i, 4, 32)


class Q5_K(Q4_K):
    planes = (4, 1)

    def code_bits(self, i: int) -> Bits:
        return _striped(48, i, 4, 32) + _striped(16, i, 1, 32)


class Q6_K(Stepped):
    block, planes, zero = 16, (4, 2), 32

    def fields(self) -> dict[str, Field]:
        return {"step": _half(208), "steps": Field(I8, [bits(192 + i) for i in range(16)])}

    def code_bits(self, i: int) -> Bits:
        return _striped(0, i, 4, 64) + _striped(128, i, 2, 32)


class IQ4_NL(Q4_0):
    """Levels that lie closer together near zero."""

    zero = 128
    table = tuple(128 + n for n in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))


class IQ4_XS(Stepped, IQ4_NL):
    def fields(self) -> dict[str, Field]:
        raised = [_striped(4, i, 4, 1) + _striped(2, i, 2, 1) for i in range(8)]
        return {"step": _half(0), "raised": Field(U8, raised)}

    def code_bits(self, i: int) -> Bits:
        return _striped(8, i, 4, 16)

    def multiples(self, **fields: Vec) -> Multiples:
        return Multiples(fields["step"], fields["raised"] - 32)


class MXFP4(Blocks):
    """Four-bit floats, which doubled are integers, times a power of two."""

    inputs, planes, zero = 32, (4,), 12
    table = tuple(12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))

    def fields(self) -> dict[str, Field]:
        return {"exponent": Field(U8, [bits(0)])}

    def code_bits(self, i: int) -> Bits:
        return _striped(1, i, 4, 16)

    def meaning(self, **fields: Vec) -> Factors:
        """The two least exponents make subnormal scales, which are zero to a kernel."""
        return Factors(((fields["exponent"] - 1).max(0) << 23).bits_as(F32), self.zero)
