"""Unfused attention: its two products, whose matrices have lengths of their own, and its softmax."""

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Index, clamp, least, unravel
from shapewise.lowering.kernels.attention.heads import length_of
from shapewise.lowering.kernels.attention.scoring import Scoring
from shapewise.lowering.kernels.product.schedule import LEAST_ROWS, WIDEST_PANEL
from shapewise.lowering.loops.views import View
from shapewise.lowering.tiles.kernels import Kernels, formulas

_WORK_PER_SCORE = 32


def softmax(
    t: Kernels, source: View, out: View, threads: int, scoring: Scoring, lengths: View | None
) -> None:
    """A row of scores to a task."""
    *rows, columns = formulas(source.shape)
    with t.grid("softmax", dict(zip("bhi", rows)), threads, columns * _WORK_PER_SCORE) as row:
        keys, result = length_of(t, lengths, row[0], columns), t.memory(out)
        position = row[2] + scoring.first_position(rows[2], keys)
        end = scoring.end_key(position, keys)
        first = least(scoring.first_key(position), end)
        key = t.range("key", first, end)

        def load(view: View) -> Tile:
            return t.load(t.broadcast(view, (*row, key)))

        scores = scoring.masked(scoring.modified(scoring.scaled(load(source)), load), load).named("scores")
        top = t.reduce("max", scores, key, "top", finite=True)
        t.store(weights := scoring.weight(scores, top).named("weights"), result[*row, key])
        total = t.reduce("sum", weights, key, "total")
        factor = t.hold(scoring.reciprocal(top, total, end - first, row[1:2]), "inverse")
        weights = t.load(result[*row, key], "weights") * factor
        t.store(
            (factor > 0).where(weights, 0) if scoring.spelled == "guarded" else weights, result[*row, key]
        )
        for start, stop in (0, first), (end, columns):
            if start != stop:
                t.store(t.constant(0), result[*row, t.range("hidden", start, stop)])


def head_matmul(
    t: Kernels, left: View, right: View, out: View, lengths: View | None, plan: Plan, is_scoring: bool
) -> None:
    """The rows of `right` are keys. They are the result's columns if it `is_scoring`, and else are summed."""
    (batches, heads, queries, depth), (_, kv_heads, keys, size) = formulas(left.shape), formulas(right.shape)
    group, columns = heads // kv_heads, keys if is_scoring else size
    rows, height, width = (
        group * queries,
        round_up(plan.block_rows, plan.align_rows),
        round_up(plan.block_columns, WIDEST_PANEL),
    )
    width = min(width, max(1, columns)) if isinstance(columns, int) else width
    sizes: dict[str, Index] = {
        "b": batches,
        "h": kv_heads,
        "i": ceil_div(rows, height),
        "j": ceil_div(columns, width),
    }
    work = depth * width * clamp(rows, LEAST_ROWS, max(height, LEAST_ROWS))
    with t.grid("scores" if is_scoring else "mix", sizes, plan.threads, work) as (batch, head, down, across):
        length = length_of(t, lengths, batch, keys)
        row, k = t.range("row", down * height, rows, height), t.range("k", 0, size if is_scoring else length)
        column = t.range("column", across * width, length if is_scoring else size, width)
        t.skip(column.end <= column.first if lengths else 0)
        member, query = unravel(row, (group, queries))
        point = batch, head * group + member, query
        x, w = (
            t.load(t.memory(left)[*point, k], "x"),
            t.load(t.memory(right)[batch, head, *((column, k) if is_scoring else (k, column))], "w"),
        )
        t.lanes_last(row, column)
        t.store(
            t.dot(x, w, k, "sums", [row, column], kernel=plan.kernel, rows=plan.tile_rows),
            t.memory(out)[*point, column],
        )
