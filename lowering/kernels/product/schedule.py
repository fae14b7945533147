"""A plan resolved for one product: all that its work count and its emitter both need."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan, ProductKernel
from shapewise.lowering.kernels.product.decoded import Decoded
from shapewise.lowering.kernels.product.floats import Blocked, Dotted, Paired, Swept
from shapewise.lowering.kernels.product.integer import Integer, native_dot
from shapewise.lowering.kernels.product.multiplier import Multiplier
from shapewise.lowering.kernels.product.staged import StagedInteger, WinogradInteger
from shapewise.lowering.kernels.product.streamed import Streamed
from shapewise.lowering.kernels.product.tiling import FEW_ROWS, RUNS_PER_STREAM, Operands, Order, Tiling
from shapewise.machine.target import Target

WIDEST_PANEL = 32
LEAST_ROWS = 4
"""A task of fewer rows takes as long, because it waits for its weights."""
_DIRECT: dict[Order, type[Multiplier[Any]]] = {
    Order.PACKED: Streamed,
    Order.ALONG_K: Dotted,
    Order.ALONG_N: Swept,
}
"""Whichever reads the weights in the order that they lie in."""


class Method(NamedTuple):
    """For tasks of up to the tiling's `block_rows` that no earlier method takes."""

    multiplier: type[Multiplier[Any]]
    tiling: Tiling
    spans: tuple[int, ...]
    """After each span of inputs the recent part of a sum is set aside, which bounds the rounding error."""


@dataclass(frozen=True)
class ProductSchedule:
    operands: Operands
    threads: int
    block_rows: int
    block_columns: int
    align_rows: int
    methods: tuple[Method, ...]

    @property
    def quantizes(self) -> bool:
        return issubclass(self.methods[-1].multiplier, Integer)

    @property
    def column_blocks(self) -> int:
        return int(ceil_div(self.operands.columns, self.block_columns))

    @property
    def converts_x(self) -> bool:
        """Whether rows of x are quantized or padded before they are multiplied."""
        return self.quantizes or self.operands.is_padded

    def method_for(self, rows: int) -> Method:
        return next(method for method in self.methods if rows <= method.tiling.block_rows)


def product_schedule(operands: Operands, target: Target, plan: Plan) -> ProductSchedule:
    if operands.may_quantize and operands.format.codebook:
        raise ShapewiseError(f'activations = "int8" needs integer weights, not {operands.block_format}')
    block_rows = round_up(plan.block_rows, plan.align_rows)
    block_columns = min(round_up(plan.block_columns, WIDEST_PANEL), max(1, operands.columns))

    def method(multiplier: type[Multiplier[Any]], block_rows: int, tile_rows: int) -> Method:
        tiling = multiplier.tile(operands, target, replace(plan, block_rows=block_rows, tile_rows=tile_rows))
        spans = (run := operands.run(target), 2 * RUNS_PER_STREAM * run)
        return Method(multiplier, tiling, tuple(span for span in spans if span > tiling.depth_step))

    few: type[Multiplier[Any]] = Integer if operands.may_quantize else _DIRECT[operands.order]
    main = few if plan.kernel == ProductKernel.DIRECT else Blocked
    if operands.may_quantize and plan.kernel != ProductKernel.BLOCKED:
        staged = StagedInteger if native_dot(operands.format, target) else WinogradInteger
        main = staged if block_rows > FEW_ROWS else Integer
    elif main is Streamed and operands.block and block_rows > FEW_ROWS:
        main = Decoded
    elif plan.kernel == ProductKernel.PAIRED and operands.may_pair:
        main = Paired
    methods = [method(main, block_rows, plan.tile_rows)]
    if plan.kernel == ProductKernel.ADAPTIVE and plan.align_rows == 1:
        methods[:0] = [method(few, rows, rows) for rows in (1, 2, 4) if rows < block_rows]
    return ProductSchedule(operands, plan.threads, block_rows, block_columns, plan.align_rows, tuple(methods))
