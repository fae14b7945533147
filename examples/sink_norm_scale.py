"""A pass that moves an RMS norm's scale past the products that read the norm.

    (x * scale * gain) @ w    becomes    ((x * gain) @ w) * scale

The scale is one number for each row, so the product no longer waits for the norm's sum. Try it:

    shapewise opt examples/gated_mlp.mlir --load examples/sink_norm_scale.py -p sink-norm-scale
    shapewise run examples/gated_mlp.mlir --policy examples/sink_norm_scale.py --check
"""

from shapewise import ir


def is_norm_scale(value):
    """Whether it is one number for each row, which pointwise ops made from a sum along that row."""
    if ir.shape_of(value.type)[-1:] != (1,):
        return False
    op = ir.producer(value, ir.ElementwiseOp)
    return any(map(is_norm_scale, op.inputs)) if op else bool(ir.producer(value, ir.ReduceOp, "sum"))


def split_scaled(value):
    """The parts of `x * scale`, `scale * x` or `x / scale`: x, "mul" or "div", and the scale."""
    product, quotient = ir.operands_of(value, "mul"), ir.operands_of(value, "div")
    for x, scale in filter(None, (product, product[::-1], quotient)):
        # In a narrower type, the product might overflow before it is scaled.
        if x.type == value.type and ir.element_of(x) is ir.F32 and is_norm_scale(scale):
            return x, "div" if quotient else "mul", scale
    return None


def split_norm(value):
    """The same parts and the gain, which is None for a norm without one."""
    factors = ir.operands_of(value, "mul")
    for scaled, gain in filter(None, (factors, factors[::-1])):
        if scaled.type == value.type and (parts := split_scaled(scaled)):
            return *parts, gain
    return (*parts, None) if (parts := split_scaled(value)) else None


class SinkNormScale(ir.ModulePass):
    name = "sink-norm-scale"

    def apply(self, ctx, module):
        unscaled = {}  # the products of one norm share their new input
        for op in list(module.walk()):
            if not isinstance(op, ir.MatmulOp | ir.QMatmulOp) or op.parent_op().name != "func.func":
                continue
            normed, weights = op.operands[:2]
            if len(ir.shape_of(weights.type)) < 2 or not (parts := split_norm(normed)):
                continue
            x, kind, scale, gain = parts
            rewrite = ir.Rewrite(op)
            if normed not in unscaled:
                unscaled[normed] = rewrite.elementwise("mul", x, gain) if gain else x
            name = "a" if isinstance(op, ir.MatmulOp) else "x"
            y = rewrite.copy(op, **{name: unscaled[normed]}, bias=None, element=ir.F32)
            y = rewrite.elementwise(kind, y, scale)
            if op.bias:
                y = rewrite.elementwise("add", y, rewrite.cast(op.bias, ir.F32))
            rewrite.finish(rewrite.cast(y, ir.element_of(op.result)))


passes = [SinkNormScale()]  # this line makes the file a policy too
