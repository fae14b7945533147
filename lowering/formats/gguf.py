"""The block formats of GGUF files. Each class here is one format, under the name that GGUF gives it."""

from collections.abc import Mapping

from shapewise.dialects.elements import F16, F32, I8, I32, U8
from shapewise.lowering.formats.blocks import Bits, Blocks, Field, bits
from shapewise.lowering.formats.format import Factors
from shapewise.lowering.loops.elementary import ROUNDER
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

    def fields(self) -> Mapping[str, Field]:
        return {"scale": _half(0)}

    def code_bits(self, i: int) -> Bits:
        return bits(2 + i)

    def meaning(self, **fields: Vec) -> Factors:
        return Factors(fields["scale"], self.zero)


class Q4_0(Blocks):
    inputs, planes, zero = 32, (4,), 8

    def fields(self) -> Mapping[str, Field]:
        return {"scale": _half(0)}

    def code_bits(self, i: int) -> Bits:
        return _striped(2, i, 4, 16)

    def meaning(self, **fields: Vec) -> Factors:
        return Factors(fields["scale"], self.zero)


class Q4_1(Blocks):
    inputs, planes = 32, (4,)

    def fields(self) -> Mapping[str, Field]:
        return {"scale": _half(0), "minimum": _half(2)}

    def code_bits(self, i: int) -> Bits:
        return _striped(4, i, 4, 16)

    def meaning(self, **fields: Vec) -> Factors:
        return Factors(fields["scale"], minimum=fields["minimum"])


class Q5_0(Blocks):
    inputs, planes, zero = 32, (4, 1), 16

    def fields(self) -> Mapping[str, Field]:
        return {"scale": _half(0)}

    def code_bits(self, i: int) -> Bits:
        return _striped(6, i, 4, 16) + bits(2, i, 1)

    def meaning(self, **fields: Vec) -> Factors:
        return Factors(fields["scale"], self.zero)


class Q5_1(Blocks):
    inputs, planes = 32, (4, 1)

    def fields(self) -> Mapping[str, Field]:
        return {"scale": _half(0), "minimum": _half(2)}

    def code_bits(self, i: int) -> Bits:
        return _striped(8, i, 4, 16) + bits(4, i, 1)

    def meaning(self, **fields: Vec) -> Factors:
        return Factors(fields["scale"], minimum=fields["minimum"])


class Q4_K(Blocks):
    inputs = 256
    planes: tuple[int, ...] = (4,)

    def fields(self) -> Mapping[str, Field]:
        def six_bits(byte: int, nibble: int) -> Field:
            late = [bits(12 + i, nibble, 4) + bits(byte + i, 6, 2) for i in range(4)]
            return Field(U8, [bits(byte + i, count=6) for i in range(4)] + late)

        return {"step": _half(0), "drop": _half(2), "steps": six_bits(4, 0), "drops": six_bits(8, 4)}

    def code_bits(self, i: int) -> Bits:
        return _striped(16, i, 4, 32)

    def meaning(self, **fields: Vec) -> Factors:
        return Factors(fields["step"] * fields["steps"], minimum=fields["drop"] * -1 * fields["drops"])


class Q5_K(Q4_K):
    planes = (4, 1)

    def code_bits(self, i: int) -> Bits:
        return _striped(48, i, 4, 32) + _striped(16, i, 1, 32)


class Q6_K(Blocks):
    inputs, block, planes, zero = 256, 16, (4, 2), 32

    def fields(self) -> Mapping[str, Field]:
        return {"step": _half(208), "steps": Field(I8, [bits(192 + i) for i in range(16)])}

    def code_bits(self, i: int) -> Bits:
        return _striped(0, i, 4, 64) + _striped(128, i, 2, 32)

    def meaning(self, **fields: Vec) -> Factors:
        return Factors(fields["step"] * fields["steps"], self.zero)


class MXFP4(Blocks):
    """Four-bit floats, which doubled are integers, times a power of two."""

    inputs, planes, zero, largest = 32, (4,), 12, 24
    _DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)

    def fields(self) -> Mapping[str, Field]:
        return {"exponent": Field(U8, [bits(0)])}

    def code_bits(self, i: int) -> Bits:
        return _striped(1, i, 4, 16)

    def code(self, stored: Vec) -> Vec:
        table = [self.zero + sign * size for sign in (1, -1) for size in self._DOUBLED]
        return stored.bits_as(U8).look_up(table).bits_as(I32)

    def meaning(self, **fields: Vec) -> Factors:
        """The two least exponents make subnormal scales, which are zero to a kernel."""
        biased = (fields["exponent"] - 1).max(0) + ROUNDER
        return Factors((biased.bits_as(I32) << 23).bits_as(F32), self.zero)
