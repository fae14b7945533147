"""The layout of packed weights, as a tensor encoding and as the NumPy code that defines it.

Weights `[..., N, K]` are cut into panels of `width` outputs. A panel is one sequential stream along
K with the outputs in the vector lanes, so the same layout serves one row or a thousand. Integers
share a 32-bit word with their neighbours along K, which is what byte dot products want.

Scaled weights are cut along K into equal blocks, each within one group and with its own copy of
the scale. A group is padded with zeros to whole blocks, and a block to whole words.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np
from xdsl.ir import Attribute
from xdsl.irdl import irdl_attr_definition

from shapewise.dialects.elements import F32, I32, Array, Element
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.records import RecordAttr

MAX_BLOCK = 256
_ROWS_AT_ONCE = 1024  # bounds the temporaries of packing


def ceil_div(size: Any, divisor: Any) -> Any:
    return (size + (divisor - 1)) // divisor


def round_up(size: Any, multiple: int) -> Any:
    return ceil_div(size, multiple) * multiple


@dataclass(frozen=True)
class Panels:
    holds: str
    """Either "weights", or "factors": scales or zero points, one f32 an output and block."""
    width: int
    columns: int
    depth: int
    per_word: int = 1
    group: int = 0
    """The inputs that share a scale; 0 if there are no scales."""
    shared_columns: int = 1
    """The outputs that share a scale."""

    @property
    def count(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def blocks_per_group(self) -> int:
        return ceil_div(self.group, MAX_BLOCK)

    @property
    def block(self) -> int:
        return round_up(ceil_div(self.group, self.blocks_per_group), self.per_word)

    @property
    def blocks(self) -> int:
        whole_groups, rest = divmod(self.depth, self.group)
        return whole_groups * self.blocks_per_group + ceil_div(rest, self.block)

    @property
    def padded_depth(self) -> int:
        return self.blocks * self.block if self.group else self.depth

    def stored_element(self, element: Element) -> Element:
        return F32 if self.holds == "factors" else I32 if self.per_word > 1 else element

    def stored_shape(self, leading: tuple[int, ...]) -> tuple[int, ...]:
        steps = self.blocks if self.holds == "factors" else self.padded_depth // self.per_word
        return (*leading, self.count, steps, self.width)

    def pack(self, array: Array, element: Element) -> Array:
        """A new array, aligned to a cache line, that holds `array` in this layout."""
        shape, stored = self.stored_shape(array.shape[:-2]), self.stored_element(element)
        packed = aligned_bytes(math.prod(shape) * stored.size).view(stored.dtype).reshape(shape)
        step = round_up(_ROWS_AT_ONCE, self.width)
        for expert in np.ndindex(array.shape[:-2]):
            for start in range(0, self.columns if packed.size else 0, step):
                columns = np.arange(start, min(start + step, self.columns))
                rows = self._stream(array[expert], columns)
                rows = np.pad(rows, ((0, -len(rows) % self.width), (0, 0)))
                panels = rows.reshape(-1, self.width, rows.shape[1]).swapaxes(1, 2)
                packed[expert][start // self.width :][: len(panels)] = panels
        return packed

    def _stream(self, matrix: Array, columns: Array) -> Array:
        """For each of the output columns, its words or factors in stream order."""
        if self.holds == "factors":
            groups = np.arange(self.blocks) // self.blocks_per_group
            return matrix[columns // self.shared_columns][:, groups]
        rows = matrix[columns]
        if self.padded_depth != self.depth:
            group, within = np.divmod(np.arange(self.depth), self.group)
            padded: Array = np.zeros((len(rows), self.padded_depth), rows.dtype)
            padded[:, group * self.blocks_per_group * self.block + within] = rows
            rows = padded
        if self.per_word == 1:
            return rows
        words: Array = np.ascontiguousarray(rows).view(np.uint32)
        if self.per_word == 8:
            # Values 0..3 take the low nibbles and 4..7 the high ones: a mask yields four bytes in order.
            words = words[:, 0::2] & 0x0F0F0F0F | (words[:, 1::2] & 0x0F0F0F0F) << 4
        return words.view(np.int32)


def aligned_bytes(size: int) -> Array:
    """Uninitialised memory that starts on a cache line."""
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size]


def weight_panels(
    width: int, element: Element, columns: int, depth: int, group: int | None, shared_columns: int = 1
) -> Panels:
    """The layout for weights of an element; `group` is None if they have no scales."""
    if element.is_float and group is None:
        return Panels("weights", width, columns, depth)
    per_word = 1 if element.is_float else 32 // element.bits
    group = max(1, min(group or depth, depth))
    return Panels("weights", width, columns, depth, per_word, group, min(shared_columns, max(1, columns)))


@irdl_attr_definition
class PanelsAttr(RecordAttr):
    """A tensor with this encoding keeps its logical shape, and is stored as `Panels` says."""

    name = "sw.panels"
    RECORD = Panels

    @classmethod
    def of(cls, panels: Panels) -> Self:
        defaults = {field.name: field.default for field in fields(Panels)}
        return cls(tuple(item for item in asdict(panels).items() if item[1] != defaults[item[0]]))

    @classmethod
    def check(cls, fields: Mapping[str, Any]) -> None:
        if missing := {"holds", "width", "columns", "depth"} - fields.keys():
            raise ShapewiseError(f"missing {', '.join(sorted(missing))}")
        panels = Panels(**fields)
        if (
            panels.holds not in ("weights", "factors")
            or panels.width not in (8, 16, 32)
            or panels.per_word not in (1, 4, 8)
            or min(panels.columns, panels.depth, panels.group, panels.shared_columns - 1) < 0
            or (not panels.group and (panels.per_word > 1 or panels.holds == "factors"))
        ):
            raise ShapewiseError("not a layout that sw-pack-weights makes")


def panels_of(ir_type: Attribute) -> Panels | None:
    encoding = getattr(ir_type, "encoding", None)
    given: dict[str, Any] = dict(encoding.data) if isinstance(encoding, PanelsAttr) else {}
    return Panels(**given) if given else None
