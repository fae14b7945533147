"""The region in which attention holds its `score_mod` and `mask_mod`.

It is written for one score. It takes that score, then an element of each of the op's extra operands,
and yields a new score, whether the key takes part, or both in that order.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Block, BlockArgument, SSAValue

from shapewise.dialects.constants import is_constant
from shapewise.dialects.elements import BOOL, F32, element_of
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.fusion import YieldOp
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.sizes import shape_of


def check_mods(body: Block, inputs: Sequence[SSAValue]) -> None:
    wanted = [TensorType(element.type, []) for element in (F32, *map(element_of, inputs))]
    if list(body.arg_types) != wanted:
        raise ShapewiseError(f"mods must take {', '.join(map(str, wanted))}")
    end = body.last_op
    if not isinstance(end, YieldOp) or [*map(element_of, end.operands)] not in ([F32], [BOOL], [F32, BOOL]):
        raise ShapewiseError("mods must yield an f32 score, an i1 mask, or both")
    known: set[SSAValue] = set(body.args)
    for op in body.ops:
        is_pointwise = op is end or isinstance(op, ElementwiseOp) or is_constant(op)
        if not is_pointwise or any(map(shape_of, op.result_types)) or not known >= set(op.operands):
            raise ShapewiseError(
                "mods hold only sw.elementwise and constants of rank 0, and use no outer value"
            )
        known.update(op.results)
    if element_of(end.operands[-1]) is BOOL and body.args[0] in arguments_behind(end.operands[-1]):
        raise ShapewiseError("the mask of mods must not depend on the score")


def arguments_behind(value: SSAValue) -> list[BlockArgument]:
    """Those of its block that it depends on."""
    block = value.owner if isinstance(value.owner, Block) else value.owner.parent
    assert block
    needed = {value}
    for op in reversed(block.ops):
        if needed.intersection(op.results):
            needed.update(op.operands)
    return [argument for argument in block.args if argument in needed]
