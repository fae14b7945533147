"""Weights that are plain floats or integers, with any scales and zero points in arrays of their own."""

from collections.abc import Sequence

import numpy as np

from shapewise.dialects.elements import Array, Element
from shapewise.dialects.panels import Panels, weight_panels
from shapewise.lowering.formats.format import Factors, Format, Stored, byte_mask, quad_place
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.vectors import Vec


class Plain(Format):
    """It packs the arrays of factors too."""

    def __init__(self, element: Element) -> None:
        self.name, self.element = element.name, element
        self.planes = () if element.is_float else (element.bits,)
        self.is_signed = element.kind == "signed"
        self.zero = 2 ** (element.bits - 1) * self.is_signed

    def layout(self, width: int, columns: int, depth: int, group: int | None) -> Panels:
        return weight_panels(width, self.element, columns, depth, group)

    def pack(self, layout: Panels, matrix: Array, columns: Array) -> Array:
        """The panels [panel, step, lane] of these columns of a matrix that is known before any code runs."""
        if layout.holds == "factors":
            groups = np.arange(layout.blocks) // layout.blocks_per_group
            rows = matrix[columns // layout.shared_columns][:, groups]
        else:
            rows = matrix[columns]
            if layout.padded_depth != layout.depth:
                given, rows = rows, np.zeros((len(rows), layout.padded_depth), rows.dtype)
                rows[:, _places(layout)] = given
            if self.planes:
                quads = np.ascontiguousarray(rows).view(np.uint32).reshape(len(rows), -1, 8 // self.bits)
                rows = np.bitwise_or.reduce((quads & byte_mask(self.bits)) << self._shifts, -1).view(np.int32)
        return rows.reshape(-1, layout.width, rows.shape[1]).swapaxes(1, 2)

    def unpack(self, layout: Panels, panels: Array, shape: Sequence[int]) -> Array:
        rows = np.ascontiguousarray(panels.swapaxes(1, 2)).reshape(-1, panels.shape[1])[: layout.columns]
        if layout.holds == "factors":
            return rows[:: layout.shared_columns, :: layout.blocks_per_group].astype(self.element.dtype)
        if self.planes:
            quads = rows.view(np.uint32)[..., None] >> self._shifts & byte_mask(self.bits)
            codes = quads.reshape(len(rows), -1).view(np.uint8) ^ self.zero
            rows = (codes - self.zero).view(self.element.dtype)
        return rows if layout.padded_depth == layout.depth else rows[:, _places(layout)]

    @property
    def _shifts(self) -> Array:
        return np.array([quad_place(quad, self.bits)[1] for quad in range(8 // self.bits)], np.uint32)

    def word(self, panel: Stored, lane: Size, block: Size, plane: int, index: Size) -> Vec:
        return panel.values[block * (panel.layout.block // panel.layout.per_word) + index].raw(lane)

    def factors(self, panel: Stored, lane: Size, block: Size) -> Factors:
        scale = panel.scales[block].load(lane) if panel.scales else panel.values.b.splat(1)
        if not panel.zero_points:
            return Factors(scale, self.zero)
        zero = panel.zero_points[block].load(lane)
        return Factors(scale, zero + self.zero if self.zero else zero)


def _places(layout: Panels) -> Array:
    """Where each input lies in a padded row."""
    group, within = np.divmod(np.arange(layout.depth), layout.group)
    places: Array = group * layout.blocks_per_group * layout.block + within
    return places
