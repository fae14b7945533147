"""sw-fuse: where the plan says so, make one op of a group.

Spelled-out attention becomes `sw.attention`, whose scores never reach memory, and an addition
becomes the bias of its product. Whether that pays is the planner's call: no plan, no change.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from shapewise.dialects.attention import AttentionOp
from shapewise.dialects.elements import element_of
from shapewise.dialects.errors import location_of
from shapewise.dialects.glue import ReshapeOp, TransposeOp
from shapewise.dialects.signature import tensor_functions
from shapewise.dialects.sizes import Shape, shape_of
from shapewise.passes.decisions import Note, report
from shapewise.passes.planning.describe import real_shapes
from shapewise.passes.raising.groups import AttentionGroup
from shapewise.passes.raising.patterns import Group, find_groups
from shapewise.passes.rewriting import Rewrite, apply_once, tensor


def _reshaped(rewrite: Rewrite, value: SSAValue, shape: Shape) -> SSAValue:
    if shape == shape_of(value.type):
        return value
    return rewrite.add(ReshapeOp, tensor(shape, element_of(value)), value)


def _last_axes_swapped(rewrite: Rewrite, value: SSAValue) -> SSAValue:
    """Merges with the transpose that made `value`, if one did."""
    axes = tuple(range(len(shape_of(value.type))))
    source, order = value, axes
    if isinstance(value.owner, TransposeOp):
        source, order = value.owner.source, value.owner.permutation
    order = (*order[:-2], order[-1], order[-2])
    *leading, rows, columns = shape_of(value.type)
    swapped = tensor((*leading, columns, rows), element_of(value))
    if order == axes and source.type == swapped:
        return source
    return rewrite.add(TransposeOp, swapped, source, permutation=order)


def _attention(rewrite: Rewrite, group: AttentionGroup) -> SSAValue:
    def lifted(value: SSAValue, transposed: bool = False) -> SSAValue:
        value = _last_axes_swapped(rewrite, value) if transposed else value
        return _reshaped(rewrite, value, group.lift(shape_of(value.type)))

    operands = lifted(group.q), lifted(group.k, group.k_is_transposed), lifted(group.v, group.v_is_transposed)
    # A mask of any other rank already broadcasts along the right axes.
    mask = lifted(group.mask) if group.mask and len(shape_of(group.mask.type)) == 3 else group.mask
    shape = shape_of(rewrite.old.output.type)
    result_type = tensor(group.lift(shape), element_of(rewrite.old.output))
    result = rewrite.add(AttentionOp, result_type, *operands, mask=mask, scale=group.scale)
    return _reshaped(rewrite, result, shape)


@dataclass
class FuseGroup(RewritePattern):
    groups: Mapping[Operation, Group]
    """By their last ops."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if group := self.groups.get(op):
            rewrite = Rewrite(group.ops[-1], rewriter, origin=group.ops[0])
            rewrite.finish(_attention(rewrite, group))


@dataclass(frozen=True)
class RaisePass(ModulePass):
    name = "sw-raise"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        real = real_shapes(op)
        for function in tensor_functions(op):
            groups, misses = find_groups(function, real if real.keys() >= set(function.args) else None)
            report(*(Note(location_of(first), text) for first, text in misses.items()))
            apply_once(function, FuseGroup({group.ops[-1]: group for group in groups}))


@dataclass(frozen=True)
class FusePass(RaisePass):
    name = "sw-fuse"
