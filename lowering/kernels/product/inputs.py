"""The rows of x as a multiplier reads them: in place, or computed by each task, or by an earlier kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.ir import SSAValue

from shapewise.dialects.elements import F32, I32, Element
from shapewise.dialects.panels import round_up
from shapewise.lowering.formats.weights import PackedWeights, Weights
from shapewise.lowering.kernels.product.activations import quantize_row, quantized_words, widen_row
from shapewise.lowering.kernels.product.schedule import ProductSchedule
from shapewise.lowering.kernels.values import Values, rows_of
from shapewise.lowering.loops.buffers import scratch, temporary
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, product, static
from shapewise.lowering.loops.staging import Rows
from shapewise.lowering.loops.views import View

_WORK_PER_INPUT = 16


@dataclass(frozen=True)
class Recipe:
    """Rows that are not in memory yet."""

    name: str
    length: int
    element: Element
    write: Callable[[Size, View], None]

    def in_scratch(self, b: Builder, first: Size, count: Size, most: int) -> Rows:
        rows = scratch(b, "rows", most, round_up(self.length, b.lanes), element=self.element)
        with b.loop(0, count) as row:
            self.write(first + row, rows[row].window((), (self.length,)))
        return rows.__getitem__

    def in_memory(self, b: Builder, count: Size, threads: int) -> Rows:
        rows = temporary(b, (count, self.length), self.element)
        with b.parallel(
            self.name, (count,), threads, self.length * 4 // self.element.size * _WORK_PER_INPUT
        ) as (row,):
            self.write(row, rows[row])
        return rows.__getitem__


Input: TypeAlias = Rows | Recipe


def input_for(values: Values, x: SSAValue, weights: Weights, schedule: ProductSchedule) -> Input:
    """Products that need one x in one form share the kernel that converts it."""
    b, source = values.b, values.source(x)
    if source.view and not schedule.converts_x:
        return rows_of(source.view)[1]
    recipe = Recipe("prologue", static(source.shape[-1]), F32, source.write_row)
    if isinstance(weights, PackedWeights) and schedule.converts_x:
        plain, layout = recipe, weights.layout
        convert = quantize_row if schedule.quantizes else widen_row

        def write(row: Size, into: View) -> None:
            floats = rows_of(source.view)[1](row) if source.view else plain.in_scratch(b, row, 1, 1)(0)
            convert(b, floats, into, layout)

        if schedule.quantizes:
            recipe = Recipe("quantize", quantized_words(layout), I32, write)
        else:
            recipe = Recipe("widen rows", layout.padded_depth, F32, write)
    key = (x, recipe.name, input_form(weights))
    if key not in values.prepared and not schedule.prepares_in_task:
        values.prepared[key] = recipe.in_memory(b, product(source.shape[:-1]), schedule.threads)
    return values.prepared.get(key, recipe)


def input_form(weights: Weights) -> tuple[int, int] | None:
    """What a converted row of x depends on."""
    layout = weights.layout if isinstance(weights, PackedWeights) else None
    return (layout.group, layout.block) if layout and layout.group else None
