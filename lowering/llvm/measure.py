"""`measure`: the checks and the buffer sizes that follow from the arguments' shapes."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import ClassVar

from xdsl.dialects import memref
from xdsl.ir import Block, Operation

from shapewise.dialects import simd
from shapewise.dialects.elements import element_of
from shapewise.dialects.loops import sizing_ops
from shapewise.dialects.sizes import UNKNOWN, shape_of
from shapewise.lowering.llvm import memory
from shapewise.lowering.llvm.arena import Arenas
from shapewise.lowering.llvm.instructions import Emitter
from shapewise.lowering.llvm.manifest import ALIGNMENT, ARENA_BYTES, SCRATCH, THREAD_LIMIT
from shapewise.lowering.llvm.shared import Shared
from shapewise.lowering.llvm.writer import Value, constant

# Bytes are counted without sign, and saturate: a size that wrapped around could seem to fit.
_COUNTING: dict[str, Callable[[int, int], int]] = {
    "uadd.sat": operator.add,
    "umul.fix.sat": operator.mul,
    "umax": max,
}
_MOST = 2**64 - 1
_ZERO = constant("i64", 0)


class Framed(Emitter):
    """A function outside the kernels. It has the frame, and may fail."""

    OWN_RULES: ClassVar = {simd.DimOp: "extent", simd.StrideOp: "extent", simd.CheckOp: "check"}

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared.target, shared.declarations)
        self.shared, self.checks_before = shared, 0

    def slot(self, number: int) -> Value:
        return memory.element_at(self, "i64", Value("ptr", "%frame"), constant("i64", number))

    def extent(self, op: simd.ExtentOp) -> Value:
        return memory.load(self, "i64", self.slot(self.shared.slot_of(op)))

    def check(self, op: simd.CheckOp) -> None:
        self.require(op, *(self[value] for value in op.operands))

    def require(self, op: Operation, holds: Value, *reported: Value) -> None:
        with self.unless(holds):
            for i, value in enumerate(reported):
                place = memory.element_at(self, "i64", Value("ptr", "%report"), constant("i64", i))
                memory.store(self, self.resize(value, "i64"), place)
            self.do(f"ret i64 {self.checks_before + self.shared.checks_before[op] + 1}")


class Measure(Framed):
    """It is one straight line, so whatever it has worked out once it can use again."""

    OWN_RULES: ClassVar = Framed.OWN_RULES | {memref.AllocOp: "alloc"}

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self._sizing, self._arenas = sizing_ops(shared.function), Arenas()
        self._bytes: dict[Operation, Value] = {}
        """Of each temporary, and of all those of each routine."""
        self._known: dict[object, Value] = {}
        self._slots: dict[Value, int] = {}
        self._temporaries = self._lay_out(shared.function.body.block)
        for result in shared.results:
            assert isinstance(result.owner, memref.AllocOp)
            slots = [self._kept(size) for size in self._shape(result.owner)]
            shared.manifest.results.append((element_of(result).name, slots))

    def finish(self) -> None:
        """Once the kernels are known, add their scratch. The head of the arena reports a failed check."""
        limit, most = memory.load(self, "i64", self.slot(THREAD_LIMIT)), self.shared.manifest.threads
        threads = self.intrinsic("smin.i64", "i64", limit, constant("i64", most))
        start = self._count("uadd.sat", self._temporaries, constant("i64", ALIGNMENT))
        scratch = self._count("umul.fix.sat", threads, constant("i64", min(self.shared.scratch_bytes, _MOST)))
        memory.store(self, start, self.slot(SCRATCH))
        memory.store(self, self._count("uadd.sat", start, scratch), self.slot(ARENA_BYTES))

    def _lay_out(self, block: Block) -> Value:
        """Returns the bytes of its temporaries. A routine's sizes are the same at each call."""
        for op in block.ops:
            if op in self._sizing:
                self.emit(op)
            elif isinstance(op, simd.CallOp) and op.routine not in self._bytes:
                self.checks_before += self.shared.checks_before[op]
                self._bytes[op.routine] = self._lay_out(op.routine.body.block)
                self.checks_before -= self.shared.checks_before[op]
        ends: dict[object, Value] = {}
        for piece in self._arenas.pieces(block):
            start = self._greatest([ends[lower] for lower in piece.below])
            self.shared.slots[piece.op] = self._kept(start)
            size = self._bytes[piece.op.routine if isinstance(piece.op, simd.CallOp) else piece.op]
            ends[piece] = self._count("uadd.sat", start, size)
        return self._greatest(list(ends.values()))

    def _shape(self, op: memref.AllocOp) -> list[Value]:
        dynamic = (self[size] for size in op.dynamic_sizes)
        return [
            next(dynamic) if size is UNKNOWN else constant("i64", size) for size in shape_of(op.memref.type)
        ]

    def alloc(self, op: memref.AllocOp) -> None:
        static = math.prod(size for size in shape_of(op.memref.type) if size is not UNKNOWN)
        total = constant("i64", min(static * element_of(op.memref).size, _MOST))
        for size in (self[value] for value in op.dynamic_sizes):
            if size not in self._known:
                self.require(op, self.compare("icmp sge", size, 0), size)
                self._known[size] = size
            total = self._count("umul.fix.sat", total, size)
        padded = self._count("uadd.sat", total, constant("i64", ALIGNMENT - 1))
        if padded.number is not None:
            self._bytes[op] = constant("i64", padded.number & -ALIGNMENT)
        else:
            if (key := ("aligned", padded)) not in self._known:
                self._known[key] = self.binary("and", padded, -ALIGNMENT)
            self._bytes[op] = self._known[key]

    def _count(self, how: str, a: Value, b: Value) -> Value:
        if a.number is not None and b.number is not None:
            return constant("i64", min(_COUNTING[how](a.number & _MOST, b.number & _MOST), _MOST))
        if (key := (how, a, b)) not in self._known:
            scale = [constant("i32", 0)] if how == "umul.fix.sat" else []
            self._known[key] = self.intrinsic(f"{how}.i64", "i64", a, b, *scale)
        return self._known[key]

    def _greatest(self, counts: list[Value]) -> Value:
        return reduce(lambda a, b: self._count("umax", a, b), sorted(set(counts)) or [_ZERO])

    def _kept(self, value: Value) -> int:
        """A slot of the frame that holds the value."""
        if value not in self._slots:
            self._slots[value] = self.shared.manifest.new_slot()
            memory.store(self, value, self.slot(self._slots[value]))
        return self._slots[value]
