"""A tile pass that changes attention's algorithm: its exponential becomes Schraudolph's (1999).

The bits of a float hold its exponent above its fraction. So x / ln 2, written there in fixed point, is nearly
e^x: exact at each power of two, and up to 6% too large between. It takes 3 operations in place of 11, and
turns a NaN score into some number.

    shapewise bench examples/causal_attention.mlir --policy default --policy examples/cheap_exp.py
"""

import math

from shapewise import ir

FRACTION_BITS = 14
ROUNDER = 1.5 * 2**23  # adding it leaves a small number, rounded, in the low bits


class CheapExp(ir.ModulePass):
    name = "cheap-exp"

    def apply(self, ctx, module):
        for op in list(module.walk()):
            is_weight = isinstance(op, ir.ElementwiseOp) and op.kind == "exp" and "softmax" in op.attributes
            if not is_weight or len(ir.axes_of(op.result)) < 2:  # the factors of `combine` stay exact
                continue
            t = ir.TileBuilder.before(op)
            x = t.tile(op.a).max(-127 * math.log(2))  # where the exponent's field is 0, and so the result
            fixed = x.fma(2**FRACTION_BITS / math.log(2), 127 * 2**FRACTION_BITS + ROUNDER)
            t.bitcast(t.bitcast(fixed, ir.I32) * 2 ** (23 - FRACTION_BITS), ir.F32).replaces(op)


tile_passes = [CheapExp()]  # this line makes the file a policy too
