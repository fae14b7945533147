"""An op of your own: the max-plus product, a step of Viterbi's algorithm or of finding longest paths.

shapewise run examples/own_op.mlir --load examples/own_op.py --check
"""

import numpy as np

from shapewise import ir

ROWS, COLUMNS, BLOCK = 8, 64, 128


@ir.register_op
class MaxPlus(ir.OwnOp):
    """result[i, j] is the greatest of a[i, k] + b[k, j]."""

    name = "my.max_plus"
    a = ir.operand_def()
    b = ir.operand_def()

    def infer_shape(self, sizes, shapes):
        """A size may be unknown or a symbol, so `sizes` does the comparing."""
        sizes.require(len(shapes["a"]) == len(shapes["b"]) == 2, "a and b must be matrices")
        sizes.same("inner sizes", a=shapes["a"][1], b=shapes["b"][0])
        return shapes["a"][0], shapes["b"][1]

    def meaning(self, a, b):
        """The reference reads only this, so `--check` finds a mistake in the tiles."""
        return np.max(a[:, :, None] + b, axis=1, initial=-np.inf)

    def tiles(self, t, a, b, result):
        (rows, columns), depth = result.shape, b.shape[0]
        tasks = {"i": (rows + ROWS - 1) // ROWS, "j": (columns + COLUMNS - 1) // COLUMNS}
        with t.grid("max_plus", tasks, self.plan.threads, work=ROWS * COLUMNS * depth) as (i, j):
            row = t.range("row", i * ROWS, rows, ROWS)
            column = t.range("column", j * COLUMNS, columns, COLUMNS)
            with t.fold("k", 0, depth, BLOCK, init=[t.constant(-np.inf)], combine=greater) as fold:
                k = fold.index
                t.lanes_last(row, k, column)
                sums = t.load(a[row, k]).to(ir.F32) + t.load(b[k, column])
                fold.yields(t.reduce("max", sums, over=k))
            t.store(fold.results[0], result[row, column])


def greater(state, block):
    return [state[0].max(block[0])]
