"""All the weight formats, by name, and whole arrays in and out of panels."""

import math
from collections.abc import Sequence

import numpy as np

from shapewise.dialects.elements import F8, FLOATS, QUANTIZED, Array, Element
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.panels import Panels, round_up
from shapewise.lowering.formats import gguf
from shapewise.lowering.formats.blocks import Bits, Blocks, bits
from shapewise.lowering.formats.format import Format
from shapewise.lowering.formats.plain import Plain
from shapewise.machine.memory import aligned_bytes

_ROWS_AT_ONCE = 1024  # bounds the temporaries of packing

BLOCK_FORMATS: dict[str, Blocks] = {
    name: kind()
    for name, kind in vars(gguf).items()
    if isinstance(kind, type) and kind.__module__ == gguf.__name__
}
FORMATS: dict[str, Format] = {**{e.name: Plain(e) for e in (*FLOATS, F8, *QUANTIZED)}, **BLOCK_FORMATS}


class PairedMXFP4(gguf.MXFP4):
    """As gpt-oss's safetensors have it: neighbours share a byte. Its panels are those of GGUF's MXFP4."""

    def code_bits(self, i: int) -> Bits:
        return bits(1, 4 * i, 4)


PAIRED_MXFP4 = PairedMXFP4()


def block_format(name: str) -> Blocks:
    if not isinstance(name, str) or name not in BLOCK_FORMATS:
        raise ShapewiseError(unknown_name("format", str(name), BLOCK_FORMATS))
    return BLOCK_FORMATS[name]


def format_of(layout: Panels, element: Element, shape: Sequence[int]) -> Format:
    """The format of a packed tensor. The dialect knows no block format, so its sizes are checked here."""
    if not layout.format:
        return FORMATS[element.name]
    found = block_format(layout.format)
    records, rest = divmod(layout.depth, found.inputs)
    fits = not rest and tuple(shape[-2:]) == (layout.columns, records * found.file_bytes)
    if not fits or layout != found.layout(layout.width, layout.columns, layout.depth):
        raise ShapewiseError(f"these panels are not those of {found.name} weights of shape {list(shape)}")
    return found


def empty_panels(layout: Panels, element: Element, leading: tuple[int, ...]) -> Array:
    shape, stored = layout.stored_shape(leading), layout.stored_element(element)
    return aligned_bytes(math.prod(shape) * stored.size).view(stored.dtype).reshape(shape)


def pack_array(layout: Panels, element: Element, array: Array) -> Array:
    """A new array of plain values, aligned to a cache line. A panel's spare outputs repeat the last."""
    chosen, packed = Plain(element), empty_panels(layout, element, array.shape[:-2])
    step, padded = round_up(_ROWS_AT_ONCE, layout.width), layout.count * layout.width
    for expert in np.ndindex(array.shape[:-2]):
        for start in range(0, padded if packed.size else 0, step):
            columns = np.arange(start, min(start + step, padded)).clip(max=layout.columns - 1)
            panels = chosen.pack(layout, array[expert], columns)
            packed[expert][start // layout.width :][: len(panels)] = panels
    return packed


def unpack_array(layout: Panels, element: Element, packed: Array, shape: Sequence[int]) -> Array:
    chosen, array = format_of(layout, element, shape), np.zeros(shape, element.dtype)
    for expert in np.ndindex(array.shape[:-2]) if packed.size else ():
        array[expert] = chosen.unpack(layout, packed[expert], shape[-2:])
    return array
