"""Block formats that users define in files of their own."""

import hashlib
from collections.abc import Iterator
from io import StringIO

from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block
from xdsl.printer import Printer

from shapewise.dialects.elements import F32, I32
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.panels import OWN_FORMATS, OwnFormat
from shapewise.lowering.formats.blocks import Blocks
from shapewise.lowering.formats.format import TABLE_SIZE, Factors
from shapewise.lowering.formats.registry import BLOCK_FORMATS, FORMATS
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.vectors import Vec
from shapewise.machine.target import TARGETS


def register_format(kind: type[Blocks]) -> type[Blocks]:
    """Registers a subclass of `Blocks` under its name, in place of any earlier one of the user's."""
    new = kind()
    if fault := next(_faults(new), None):
        raise ShapewiseError(f"format {new.name}: {fault}")
    definition = new.name, new.block, new.planes, new.zero, new.is_signed, new.table, new.codebook, new.cells
    digest = hashlib.sha256(repr((definition, _traced(new)[1])).encode()).hexdigest()
    OWN_FORMATS[new.name] = OwnFormat(new.inputs, new.file_bytes, new.dequantize, digest)  # type: ignore[attr-defined]
    FORMATS[new.name] = BLOCK_FORMATS[new.name] = new
    return kind


def _traced(new: Blocks) -> tuple[Factors, str]:
    """What `meaning` gives, and the code that it builds."""
    b, text = Builder(block := Block(), TARGETS["avx2"]), StringIO()
    fields = {
        name: b.splat(number, F32 if field.element.is_float else I32)
        for number, (name, field) in enumerate(new.fields().items(), 2)
    }
    factors = new.meaning(**fields)
    block.add_op(ReturnOp(*(factor.value for factor in factors if isinstance(factor, Vec))))
    Printer(text).print_block(block)
    return factors, repr(new.fields()) + text.getvalue()


def _faults(new: Blocks) -> Iterator[str]:
    """Each check relies on those before it."""
    if new.name in FORMATS and new.name not in OWN_FORMATS:
        yield "a built-in format has that name"
    if not hasattr(new, "dequantize"):
        yield "the reference needs its own dequantize(records), in NumPy"
    if new.block not in (16, 32, 64, 128, 256) or new.inputs < new.block or new.inputs % new.span:
        yield "block must be 16, 32, 64, 128 or 256, and inputs must fill whole blocks and 32-bit words"
    if not new.planes or set(new.planes) - {1, 2, 4, 8} or new.bits > 8 or new.planes[0] < max(new.planes):
        yield "planes must have 8, 4, 2 or 1 bits each, the widest first, and at most 8 in all"
    if (levels := new.codebook or new.table) and not len(levels) == 2**new.bits <= TABLE_SIZE:
        yield f"it has {len(levels)} levels for {new.bits} bits; give one for each code, of at most 4 bits"
    if new.codebook and (new.table or new.zero or new.is_signed):
        yield "a codebook takes no table, zero or is_signed"
    places = [new.code_bits(i) for i in range(new.inputs)]
    if any(len(place) != new.bits for place in places):
        yield f"code_bits must give {new.bits} bits, as planes has"
    for name, (element, own) in new.fields().items():
        if len(own) not in (1, new.inputs // new.block) or not max(map(len, own)) <= element.bits <= 32:
            yield f"field {name!r} needs one place or one for each block, within a type of up to 32 bits"
        places += own
    if sorted(bit for place in places for bit in place) != list(range(8 * new.file_bytes)):
        yield "its fields and codes must use each bit of a record once"
    scale, zero, minimum = _traced(new)[0]
    if zero != new.zero or (zero and minimum) or any(f.element is not F32 for f in (scale, minimum or scale)):
        yield "meaning must give f32 factors: a scale, and either the format's own zero or a minimum"
