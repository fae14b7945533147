"""What a lowered function may hold: the op set that both executors cover, and where each op may stand."""

from xdsl.dialects import arith, builtin, func, memref, scf
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, MemRefType
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from shapewise.dialects import simd
from shapewise.dialects.base import check_type
from shapewise.dialects.elements import element_of
from shapewise.dialects.errors import ShapewiseError, error_at
from shapewise.dialects.signature import arguments_of
from shapewise.dialects.sizes import UNKNOWN, shape_of

INDEX_OPS = (
    arith.AddiOp,
    arith.SubiOp,
    arith.MuliOp,
    arith.DivSIOp,
    arith.RemSIOp,
    arith.MinSIOp,
    arith.MaxSIOp,
)
SCALAR_OPS = (
    *INDEX_OPS,
    arith.ConstantOp,
    arith.AndIOp,
    arith.OrIOp,
    arith.CmpiOp,
    arith.SelectOp,
    arith.ExtSIOp,
    arith.IndexCastOp,
)
LOOP_OPS: tuple[type[Operation], ...] = (
    *SCALAR_OPS,
    *(scf.ForOp, scf.IfOp, scf.YieldOp, memref.AllocOp, memref.AllocaOp, func.ReturnOp),
    *simd.SIMD.operations,
)
_SIZING_OPS: tuple[type[Operation], ...] = (*SCALAR_OPS, simd.ExtentOp, simd.CheckOp, memref.AllocOp)
MAX_CALL_DEPTH, MAX_UNFOLDED_OPS = 64, 1_000_000
SIGNED_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge")


def constant_value(value: SSAValue) -> int | float | None:
    if isinstance(value, OpResult) and isinstance(value.op, arith.ConstantOp):
        attribute = value.op.value
        if isinstance(attribute, IntegerAttr | FloatAttr):
            return attribute.value.data
    return None


def sizing_ops(function: func.FuncOp) -> set[Operation]:
    """The ops, of the function's own block and its routines', that depend on the arguments' shapes alone."""
    known: set[SSAValue] = set(function.args)
    found = set()
    for top in function.body.block.ops:
        for op in top.body.block.ops if isinstance(top, simd.RoutineOp) else [top]:
            if isinstance(op, _SIZING_OPS) and known.issuperset(op.operands):
                found.add(op)
                known.update(op.results)
    return found


def _fault(op: Operation, in_kernel: bool, sizing: set[Operation]) -> str | None:
    types = (*op.operand_types, *op.result_types)
    if not isinstance(op, LOOP_OPS):
        return "not an op of the loop level"
    if any(getattr(value.owner, "name", "").startswith("tile.") for value in op.operands):
        return "takes a buffer, not a view of the tile level"
    if isinstance(op, INDEX_OPS) and types[0] not in simd.INDEX_TYPES:
        return "takes i32 or i64"
    match op:
        case arith.ConstantOp() if types[0] not in (*simd.INDEX_TYPES, builtin.i1, builtin.f32):
            return "must be i1, i32, i64 or f32"
        case arith.AndIOp() | arith.OrIOp() if types[0] != builtin.i1:
            return "takes i1"
        case arith.CmpiOp() if types[0] not in simd.INDEX_TYPES or op.predicate.value.data not in range(6):
            return "compares i32 or i64, as signed"
        case arith.SelectOp() | arith.ExtSIOp() if not set(types[-2:]) <= set(simd.INDEX_TYPES):
            return "takes i32 or i64"
        case arith.IndexCastOp() if types[0] not in simd.INDEX_TYPES:
            return "takes i32 or i64"
        case scf.ForOp() if types[0] not in simd.INDEX_TYPES or (constant_value(op.step) or 0) < 1:
            return "counts in i32 or i64, by a positive constant step"
        case scf.ForOp() | scf.IfOp() if not all(map(simd.lanes_of, op.results)):
            return "may yield only vectors"
        case scf.IfOp() if not _branches_match(op):
            return "each branch must yield the result types"
        case memref.AllocOp() if op not in sizing:
            return "must stand in the function's own block or a routine's, sized by the arguments' shapes"
        case simd.RoutineOp() if not isinstance(op.parent_op(), func.FuncOp):
            return "must stand in the function's own block"
        case simd.CallOp() if not isinstance(op.parent_op(), func.FuncOp | simd.RoutineOp):
            return "must stand in the function's own block or a routine's"
        case memref.AllocaOp() if not _is_static_scratch(op):
            return "must stand directly in a simd.parallel, with a static shape"
        case simd.ParallelOp() | simd.CheckOp() if in_kernel:
            return "cannot stand inside a simd.parallel"
        case simd.ExtentOp() if in_kernel or not _is_argument(op.operands[0]):
            return "takes an argument of the function, outside any simd.parallel"
        case simd.StoreOp() | simd.ScatterOp() if isinstance(op.operands[0].owner, simd.DataOp):
            return "cannot write to constant data"
        case func.ReturnOp() if not _returns_own_buffers(op):
            return "must return distinct results of memref.alloc"
    if isinstance(op, memref.AllocOp | memref.AllocaOp):
        check_type(types[-1])
    return None


def _is_argument(value: SSAValue) -> bool:
    return isinstance(value, BlockArgument) and isinstance(value.block.parent_op(), func.FuncOp)


def _branches_match(op: scf.IfOp) -> bool:
    blocks = [block for region in op.regions for block in region.blocks]
    return len(blocks) in ((2,) if op.results else (1, 2)) and all(
        not block.args and block.last_op and block.last_op.operand_types == op.result_types
        for block in blocks
    )


def _is_static_scratch(op: memref.AllocaOp) -> bool:
    return isinstance(op.parent_op(), simd.ParallelOp) and UNKNOWN not in shape_of(op.memref.type)


def _returns_own_buffers(op: func.ReturnOp) -> bool:
    return len({value for value in op.operands if isinstance(value.owner, memref.AllocOp)}) == len(
        op.operands
    )


def _verify_calls(function: func.FuncOp) -> None:
    """Calls cannot recurse, and what they unfold into has a bound."""
    unfolded: dict[Operation, tuple[int, int]] = {}
    for top in function.body.block.ops:
        calls = [op for op in top.walk() if isinstance(op, simd.CallOp)]
        for call in calls:
            if call.routine not in unfolded:
                raise error_at(call, "its routine must end before it")
        if isinstance(top, simd.RoutineOp):
            count = len(top.body.block.ops) + sum(unfolded[call.routine][0] for call in calls)
            depth = 1 + max((unfolded[call.routine][1] for call in calls), default=0)
            if count > MAX_UNFOLDED_OPS or depth > MAX_CALL_DEPTH:
                raise error_at(top, f"calls may nest {MAX_CALL_DEPTH} deep and run {MAX_UNFOLDED_OPS:,} ops")
            unfolded[top] = count, depth


def verify_loops(function: func.FuncOp) -> None:
    for value, argument in zip(function.args, arguments_of(function)):
        stored = (argument.stored_element, argument.stored_shape)
        if not isinstance(value.type, MemRefType) or (element_of(value), shape_of(value.type)) != stored:
            raise error_at(
                function, f"argument '{argument.name}' must be a memref that stores {argument.type}"
            )
    _verify_calls(function)
    sizing = sizing_ops(function)
    for top in function.body.block.ops:
        tiles = {inner for op in top.walk() if op.name == "tile.grid" for inner in op.walk()}
        kernels = {inner for op in top.walk() if isinstance(op, simd.ParallelOp) for inner in op.body.walk()}
        for op in (op for op in top.walk() if op not in tiles and op.dialect_name() != "tile"):
            try:
                fault = _fault(op, op in kernels, sizing)
            except ShapewiseError as error:
                fault = error.message
            if fault:
                raise error_at(op, fault)
