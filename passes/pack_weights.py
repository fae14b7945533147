"""sw-pack-weights: give weights the panel layout that the product kernel streams.

An argument marked `sw.constant` changes its type, and the runtime packs it once, when it is bound.
Anything else goes through `sw.pack`, which lowering folds for an `arith.constant`. The b of a plain
matmul is packed only if it is constant, since that kernel can also read it where it lies.
"""

from collections import defaultdict
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from shapewise.dialects.elements import FLOATS, element_of
from shapewise.dialects.glue import TransposeOp
from shapewise.dialects.panels import Panels, panels_of, weight_panels
from shapewise.dialects.plan import Plan, ProductKernel
from shapewise.dialects.products import MatmulOp, PackOp, QuantizeOp, WeightedOp, quantized_layout
from shapewise.dialects.rewriting import Rewrite, tensor
from shapewise.dialects.signature import TRANSPOSED, annotate_argument, tensor_functions
from shapewise.dialects.sizes import shape_of
from shapewise.lowering.kernels.product.describe import asks_for_int8, is_bound_once, packs_weights
from shapewise.machine.target import target_of


@dataclass(frozen=True)
class _Packing:
    value: SSAValue
    layout: Panels
    transposed: bool = False
    """The value is [K, N], and panels are cut from [N, K]."""


def packed_width(op: Operation) -> int | None:
    """The panel width of whatever the op already reads or writes packed."""
    layouts = (panels_of(value.type) for value in (*op.operands, *op.results))
    return next((layout.width for layout in layouts if layout), None)


def _packings(op: WeightedOp, width: int) -> dict[int, _Packing]:
    """What the op still wants packed, by operand index."""
    operands = op.named_operands
    if isinstance(op, MatmulOp) and not op.transpose_b:
        depth, columns = shape_of(op.b.type)
        return {1: _Packing(op.b, weight_panels(width, element_of(op.b), columns, depth, None), True)}
    return {
        list(operands).index(name): _Packing(operands[name], layout)
        for name, layout in op.packed_layouts(width).items()
        if not panels_of(operands[name].type)
    }


def _pack(function: FuncOp, packing: _Packing, first_user: WeightedOp, all_users: bool) -> SSAValue:
    value, element = packing.value, element_of(packing.value)
    shape = shape_of(value.type)[:: -1 if packing.transposed else 1]
    packed_type = tensor(shape, element, packing.layout)
    if all_users and isinstance(value, BlockArgument) and is_bound_once(value):
        if packing.transposed:
            annotate_argument(function, value.index, TRANSPOSED, True)
        function.replace_argument_type(value, packed_type, Rewriter())
        return function.args[value.index]
    rewrite = Rewrite(first_user)
    if packing.transposed:
        value = rewrite.add(TransposeOp, value, permutation=(1, 0))
    return rewrite.add(PackOp, value, panels=packing.layout)


def _quantize_rows(function: FuncOp, width: int) -> None:
    """Products that need one x in one form share the op that rounds it."""
    quantized: dict[tuple[SSAValue, int, int], SSAValue] = {}
    for op in function.body.block.ops:
        if not isinstance(op, WeightedOp) or not asks_for_int8(op) or not op.plan:
            continue
        x, layout = op.operands[0], op.weight_layout(width)
        is_static = shape_of(x.type)[-1] == layout.depth > 0 and element_of(x) in FLOATS
        if (
            op.plan.kernel != ProductKernel.BLOCKED
            and op.plan.fused
            and is_static
            and not quantized_layout(x)
        ):
            if (key := (x, layout.group, layout.block)) not in quantized:
                plan = Plan(False, op.plan.threads, "rowwise")
                quantized[key] = Rewrite(op).add(
                    QuantizeOp, x, group_size=layout.group, per_word=max(4, layout.per_word), plan=plan
                )
            op.operands[0] = quantized[key]


@dataclass(frozen=True)
class PackWeightsPass(ModulePass):
    name = "sw-pack-weights"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in tensor_functions(op):
            _quantize_rows(function, target_of(op).panel_width)
            wanted: dict[_Packing, list[tuple[WeightedOp, int]]] = defaultdict(list)
            for user in function.body.block.ops:
                if isinstance(user, WeightedOp) and packs_weights(user):
                    for index, packing in _packings(
                        user, packed_width(user) or target_of(op).panel_width
                    ).items():
                        wanted[packing].append((user, index))
            for packing, uses in wanted.items():
                packed = _pack(function, packing, uses[0][0], len(uses) == len(list(packing.value.uses)))
                for user, index in uses:
                    user.operands[index] = packed
                    if packing.transposed:
                        user.attributes["transpose_b"] = UnitAttr()
