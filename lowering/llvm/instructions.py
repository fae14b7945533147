"""LLVM for each op that may stand inside a kernel."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from xdsl.dialects import arith, scf
from xdsl.ir import Block, Operation, OpResult, SSAValue

from shapewise.dialects import simd
from shapewise.dialects.elements import F32, U64, Element, element_of
from shapewise.dialects.loops import SIGNED_PREDICATES, constant_value
from shapewise.lowering.llvm import memory
from shapewise.lowering.llvm.conversions import convert
from shapewise.lowering.llvm.division import divide
from shapewise.lowering.llvm.dots import dot, look_up
from shapewise.lowering.llvm.writer import Value, Writer, constant, counting, scalar_type, type_of
from shapewise.machine.instructions import Dot
from shapewise.machine.target import Target

# nsw is sound: range analysis has proved every i32 index, and i64 ones measure real memory.
_BINARY: dict[type[Operation], str] = {
    arith.AddiOp: "add nsw",
    arith.SubiOp: "sub nsw",
    arith.MuliOp: "mul nsw",
    arith.DivSIOp: "sdiv",
    arith.RemSIOp: "srem",
    arith.AndIOp: "and",
    arith.OrIOp: "or",
    simd.AndOp: "and",
    simd.OrOp: "or",
    simd.XorOp: "xor",
    simd.ShlOp: "shl",
    simd.ShrSignedOp: "ashr",
    simd.ShrUnsignedOp: "lshr",
}
_ARITHMETIC: dict[type[Operation], str] = {simd.AddOp: "add", simd.SubOp: "sub", simd.MulOp: "mul"}
Rule = Callable[..., Any]
RULES: dict[type[Operation], Rule] = {}


def emits(*kinds: type[Operation]) -> Callable[[Rule], Rule]:
    """Register the rule for some ops. It takes the emitter, the op and its operands."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def as_literal(value: SSAValue) -> Value | None:
    """Constants are written where they are used, so kernels need not capture them."""
    op = value.op if isinstance(value, OpResult) else None
    scalar = op.operands[0] if isinstance(op, simd.SplatOp) else value
    if (number := constant_value(scalar)) is not None:
        return constant(type_of(value), float(F32.dtype.type(number)) if element_of(value) is F32 else number)
    if isinstance(op, simd.IotaOp):
        return counting(scalar_type(element_of(value)), range(simd.lanes_of(value)))
    return None


class Emitter(Writer):
    """Writes ops into one function. A subclass adds what only a kernel, or only the entry, may hold."""

    OWN_RULES: ClassVar[dict[type[Operation], str]] = {}

    def __init__(self, target: Target, declarations: dict[str, None]) -> None:
        super().__init__(target, declarations)
        self.values: dict[SSAValue, Value] = {}

    def __getitem__(self, value: SSAValue) -> Value:
        if value not in self.values:
            self.values[value] = as_literal(value) or self.from_outside(value)
        return self.values[value]

    def from_outside(self, value: SSAValue) -> Value:
        raise NotImplementedError

    def emit(self, op: Operation) -> None:
        if isinstance(op, arith.ConstantOp | simd.IotaOp | simd.DataOp | scf.YieldOp):
            return
        if method := self.OWN_RULES.get(type(op)):
            result = getattr(self, method)(op)
        else:
            result = RULES[type(op)](self, op, *(self[operand] for operand in op.operands))
        self.values.update(zip(op.results, [result] if isinstance(result, Value) else result or ()))

    def emit_block(self, block: Block) -> list[Value]:
        """Returns what the block yields."""
        for op in block.ops:
            self.emit(op)
        return (
            [self[value] for value in block.last_op.operands]
            if isinstance(block.last_op, scf.YieldOp)
            else []
        )

    def loop(self, body: Block, start: Value, stop: Value, step: Value, *initial: Value) -> list[Value]:
        with self.either(self.compare("icmp slt", start, stop), is_likely=True) as branches:
            self.make_room_for(initial)
            before, header = self.block, self.fresh("loop")
            self.do(f"br label %{header}")
            self.start(header)
            phis = [Value(value.type, self.fresh()) for value in (start, *initial)]
            self.values.update(zip(body.args, phis))
            position = len(self.lines)
            carried = self.emit_block(body)
            following = self.binary("add nsw", phis[0], step)
            self.lines[position:position] = [
                f"  {phi.name} = phi {phi.type} [{first.name}, %{before}], [{later.name}, %{self.block}]"
                for phi, first, later in zip(phis, (start, *initial), (following, *carried))
            ]
            done = self.fresh("done")
            self.do(f"br {self.compare('icmp slt', following, stop)}, label %{header}, label %{done}")
            self.start(done)
            branches.give(*carried)
            branches.give(*initial)
        return branches.results

    def make_room_for(self, sums: Sequence[Value]) -> None:
        """Empty x86's 16 vector registers before a fresh tile of sums that needs nearly all of them.

        LLVM may otherwise keep another loop's constants there, and spill the sums at every step.
        """
        if self.target.registers == 16 and len(sums) >= 12 and len(set(sums)) == 1:
            clobbered = ",".join(f"~{{xmm{number}}}" for number in range(self.target.registers))
            self.do(f'call void asm sideeffect "", "{clobbered}"()')

    def address(self, op: simd.AccessOp) -> tuple[str, Value]:
        """The type of the buffer's elements, and the pointer to the first one accessed."""
        scalar = scalar_type(element_of(op.operands[0]))
        pointer = memory.element_at(
            self, scalar, self[op.operands[0]], self.resize(self[op.operands[1]], "i64")
        )
        return scalar, memory.element_at(self, scalar, pointer, constant("i64", op.offset))


@emits(*_BINARY)
def _binary(e: Emitter, op: Operation, a: Value, b: Value) -> Value:
    return e.binary(_BINARY[type(op)], a, b)


@emits(*_ARITHMETIC)
def _arithmetic(e: Emitter, op: Operation, a: Value, b: Value) -> Value:
    return e.binary("f" * element_of(op.results[0]).is_float + _ARITHMETIC[type(op)], a, b)


@emits(simd.DivOp, simd.RemOp)
def _divide(e: Emitter, op: Operation, a: Value, b: Value) -> Value:
    return divide(e, a, b, element_of(op.results[0]), wants_rest=isinstance(op, simd.RemOp))


@emits(simd.SqrtOp)
def _sqrt(e: Emitter, op: Operation, a: Value) -> Value:
    return e.intrinsic(f"sqrt.v{a.lanes}{element_of(op.results[0])}", a.type, a)


@emits(arith.MinSIOp, arith.MaxSIOp)
def _extreme_index(e: Emitter, op: Operation, a: Value, b: Value) -> Value:
    return e.intrinsic(f"{'smin' if isinstance(op, arith.MinSIOp) else 'smax'}.{a.type}", a.type, a, b)


@emits(arith.CmpiOp)
def _compare_indices(e: Emitter, op: arith.CmpiOp, a: Value, b: Value) -> Value:
    return e.compare(f"icmp {SIGNED_PREDICATES[op.predicate.value.data]}", a, b)


@emits(arith.SelectOp, simd.SelectOp)
def _select(e: Emitter, op: Operation, condition: Value, a: Value, b: Value) -> Value:
    return e.select(condition, a, b)


@emits(arith.ExtSIOp, arith.IndexCastOp)
def _widen(e: Emitter, op: Operation, index: Value) -> Value:
    return e.resize(index, "i64")


@emits(scf.ForOp)
def _for(e: Emitter, op: scf.ForOp, *operands: Value) -> list[Value]:
    return e.loop(op.body.block, *operands)


@emits(scf.IfOp)
def _if(e: Emitter, op: scf.IfOp, condition: Value) -> list[Value]:
    with e.either(condition) as branches:
        for region in op.regions:
            branches.give(*(e.emit_block(region.block) if region.blocks else ()))
    return branches.results


@emits(simd.LoadOp)
def _load(e: Emitter, op: simd.LoadOp, *_: Value) -> Value:
    (scalar, pointer), wanted, stored = e.address(op), type_of(op.results[0]), element_of(op.operands[0])
    if simd.lanes_of(op.results[0]):
        return memory.load(e, wanted, pointer)
    index = memory.load(e, scalar, pointer)
    if stored is U64:
        index = e.intrinsic("umin.i64", "i64", index, constant("i64", 2**63 - 1))
    return e.resize(index, wanted, "sext" if stored.kind == "signed" else "zext")


@emits(simd.LoadSplatOp)
def _load_splat(e: Emitter, op: simd.LoadSplatOp, *_: Value) -> Value:
    return e.splat(memory.load(e, *e.address(op)), simd.lanes_of(op.results[0]))


@emits(simd.GatherOp)
def _gather(e: Emitter, op: simd.GatherOp, buffer: Value, index: Value, *extent: Value) -> Value:
    scalar, pointer = e.address(op)
    return memory.gather(
        e, scalar, simd.lanes_of(op.results[0]), pointer, *(e.resize(v, "i64") for v in extent)
    )


@emits(simd.StoreOp)
def _store(e: Emitter, op: simd.StoreOp, buffer: Value, index: Value, value: Value) -> None:
    scalar, pointer = e.address(op)
    memory.store(e, value if simd.lanes_of(op.operands[2]) else e.resize(value, scalar), pointer)


@emits(simd.ScatterOp)
def _scatter(
    e: Emitter, op: simd.ScatterOp, buffer: Value, index: Value, value: Value, *extent: Value
) -> None:
    scalar, pointer = e.address(op)
    memory.scatter(e, scalar, value, pointer, *(e.resize(v, "i64") for v in extent))


@emits(simd.PrefetchOp)
def _prefetch(e: Emitter, op: simd.PrefetchOp, *_: Value) -> None:
    read, locality, data = (constant("i32", number) for number in (0, 3 if op.level == 1 else 2, 1))
    e.intrinsic("prefetch.p0", "void", e.address(op)[1], read, locality, data)


@emits(simd.FmaOp)
def _fma(e: Emitter, op: Operation, a: Value, b: Value, c: Value) -> Value:
    return e.intrinsic(f"fmuladd.v{a.lanes}f32", a.type, a, b, c)


def _comparison(predicate: str, element: Element) -> str:
    if element.is_float:
        return f"fcmp o{predicate}"
    return "icmp eq" if predicate == "eq" else f"icmp {'u' if element is U64 else 's'}{predicate}"


@emits(simd.MaxOp, simd.MinOp)
def _extreme(e: Emitter, op: Operation, a: Value, b: Value) -> Value:
    comparison = _comparison("gt" if isinstance(op, simd.MaxOp) else "lt", element_of(op.results[0]))
    return e.select(e.compare(comparison, a, b), a, b)


@emits(simd.CompareOp)
def _compare(e: Emitter, op: simd.CompareOp, a: Value, b: Value) -> Value:
    return e.compare(_comparison(op.predicate, element_of(op.operands[0])), a, b)


@emits(simd.AnyOp)
def _any(e: Emitter, op: Operation, mask: Value) -> Value:
    return e.intrinsic(f"vector.reduce.or.v{mask.lanes}i1", "i1", mask)


@emits(simd.SplatOp)
def _splat(e: Emitter, op: Operation, scalar: Value) -> Value:
    result, wanted = op.results[0], scalar_type(element_of(op.results[0]))
    if literal := as_literal(result):
        return literal
    lane = e.cast("sitofp", scalar, wanted) if wanted == "float" else e.resize(scalar, wanted)
    return e.splat(lane, simd.lanes_of(result))


@emits(simd.ConvertOp)
def _convert(e: Emitter, op: Operation, value: Value) -> Value:
    return convert(e, value, element_of(op.operands[0]), element_of(op.results[0]))


@emits(simd.BitcastOp)
def _bitcast(e: Emitter, op: Operation, value: Value) -> Value:
    return e.cast("bitcast", value, type_of(op.results[0]))


@emits(simd.ShuffleOp)
def _shuffle(e: Emitter, op: simd.ShuffleOp, a: Value, b: Value) -> Value:
    return e.shuffle(a, b, op.lanes)


@emits(simd.DotOp)
def _dot(e: Emitter, op: Operation, sums: Value, a: Value, b: Value) -> Value:
    return dot(e, Dot(*map(element_of, op.operands)), sums, a, b)


@emits(simd.LookUpOp)
def _look_up(e: Emitter, op: simd.LookUpOp, places: Value) -> Value:
    return look_up(e, op.table, places)
