"""`run`, and the routines that it calls: all that happens between kernels."""

from typing import ClassVar

from xdsl.dialects import memref
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from shapewise.dialects import simd
from shapewise.lowering.llvm import memory
from shapewise.lowering.llvm.kernel import Closure, KernelEmitter
from shapewise.lowering.llvm.manifest import ALIGNMENT
from shapewise.lowering.llvm.measure import Framed
from shapewise.lowering.llvm.shared import Shared
from shapewise.lowering.llvm.writer import Value, constant

# What a routine gets from its caller unchanged. The report is the head of the arena.
_CONTEXT = "ptr %frame, ptr %pointers, ptr %parallel, ptr %report, ptr %captured"


class _Body(Framed):
    """Its temporaries lie from %base on, and its kernels are numbered from %kernels on."""

    OWN_RULES: ClassVar = Framed.OWN_RULES | {
        memref.AllocOp: "skip",
        simd.RoutineOp: "skip",
        ReturnOp: "skip",
        simd.ParallelOp: "parallel",
        simd.CallOp: "call",
    }

    def __init__(
        self, shared: Shared, block: Block, captured: Closure, routines: dict[Operation, "_Routine"]
    ):
        super().__init__(shared)
        self.own, self.captured, self.routines, self._closure_bytes = block, captured, routines, 0

    def write(self) -> None:
        self.emit_block(self.own)
        self.prologue.insert(0, f"  %closure = alloca [{self._closure_bytes} x i8], align 64")

    def skip(self, op: Operation) -> None:
        pass

    def __getitem__(self, value: SSAValue) -> Value:
        """A buffer is looked up at each use: hundreds of them, all live at once, would slow LLVM down."""
        function = self.shared.function
        if isinstance(value, BlockArgument) and value.block is function.body.block:
            return self.pointer(value.index)
        if not isinstance(op := value.owner, memref.AllocOp):
            return super().__getitem__(value)
        if value in self.shared.results:
            return self.pointer(len(function.args) + self.shared.results.index(value))
        return self.in_arena(op) if op.parent is self.own else super().__getitem__(value)

    def from_outside(self, value: SSAValue) -> Value:
        return self.shared.data(value) or self.captured.load(self, value)

    def pointer(self, number: int) -> Value:
        place = memory.element_at(self, "ptr", Value("ptr", "%pointers"), constant("i64", number))
        return memory.load(self, "ptr", place)

    def in_arena(self, op: Operation) -> Value:
        if op not in self.shared.slots:  # a call without temporaries
            return Value("ptr", "null")
        offset = memory.load(self, "i64", self.slot(self.shared.slots[op]))
        return memory.element_at(self, "i8", Value("ptr", "%base"), offset)

    def fill(self, closure: Closure, start: int = 0) -> None:
        for value, offset in list(closure.offsets.items())[start:]:
            memory.store(
                self, self[value], memory.element_at(self, "i8", closure.pointer, constant("i64", offset))
            )

    def kernel_number(self, op: Operation) -> Value:
        return self.binary("add", Value("i64", "%kernels"), self.shared.kernels_before[op])

    def parallel(self, op: simd.ParallelOp) -> None:
        shared, kernel = self.shared, KernelEmitter(self.shared, op)
        self.fill(kernel.closure)
        arguments = [
            *(shared.kernel(op, kernel.body()), kernel.closure.pointer),
            *(self.resize(self[value], "i64") for value in op.operands),
            *(
                constant("i64", op.threads or 1),
                constant("i64", kernel.scratch_bytes),
                self.kernel_number(op),
            ),
        ]
        self.do(f"call void %parallel(ptr %frame, ptr %report, {', '.join(map(str, arguments))})")
        self._closure_bytes = max(self._closure_bytes, kernel.closure.size)
        shared.scratch_bytes = max(shared.scratch_bytes, kernel.scratch_bytes)
        shared.manifest.threads = max(shared.manifest.threads, op.threads or 1)

    def routine_of(self, op: simd.CallOp) -> "_Routine":
        if op.routine not in self.routines:
            self.routines[op.routine] = _Routine(self, op.routine)
        return self.routines[op.routine]

    def call(self, op: simd.CallOp) -> None:
        name = self.routine_of(op).name
        arguments = [self.in_arena(op), self.kernel_number(op), *(self[buffer] for buffer in op.operands[1:])]
        status = self.get("i64", f"call i64 {name}({_CONTEXT}, {', '.join(map(str, arguments))})")
        with self.unless(self.compare("icmp eq", status, 0)):
            self.do(f"ret {self.binary('add', status, self.shared.checks_before[op])}")


class _Routine(_Body):
    def __init__(self, caller: _Body, op: simd.RoutineOp) -> None:
        super().__init__(caller.shared, op.body.block, caller.captured, caller.routines)
        self.values |= {value: Value("ptr", f"%buffer{value.index}") for value in self.own.args}
        self.write()
        self.name = f"@routine{len(self.routines)}"

    def definition(self) -> str:
        buffers = "".join(f", {self[value]}" for value in self.own.args)
        head = f"define internal i64 {self.name}({_CONTEXT}, ptr %base, i64 %kernels{buffers}) noinline #0"
        return f"{head} {{\n{self.body()}\n  ret i64 0\n}}"


class Run(_Body):
    def __init__(self, shared: Shared) -> None:
        super().__init__(shared, shared.function.body.block, Closure("%captured"), {})
        self.do(f"%report = load ptr, {self._arena_entry()}")
        self.do(f"%base = getelementptr i8, ptr %report, i64 {ALIGNMENT}")
        self.do("%kernels = add i64 0, 0")
        self.write()
        self.prologue.insert(0, f"  %captured = alloca [{self.captured.size} x i8], align 8")

    def _arena_entry(self) -> Value:
        number = len(self.shared.function.args) + len(self.shared.results)
        return self.get("ptr", f"getelementptr ptr, ptr %pointers, i64 {number}")

    def routine_of(self, op: simd.CallOp) -> _Routine:
        """Whatever routines take from the function is stored once, before the first call that needs it."""
        stored, routine = len(self.captured.offsets), super().routine_of(op)
        self.fill(self.captured, stored)
        return routine
