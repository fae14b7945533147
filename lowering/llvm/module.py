"""A lowered function as an LLVM module: `measure`, `run`, and one function for each distinct kernel."""

import math
from typing import ClassVar

from xdsl.dialects import memref
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from shapewise.dialects import simd
from shapewise.dialects.elements import element_of
from shapewise.dialects.errors import error_at, location_of
from shapewise.dialects.loops import sizing_ops
from shapewise.dialects.panels import round_up
from shapewise.dialects.sizes import UNKNOWN, shape_of
from shapewise.lowering.llvm import memory
from shapewise.lowering.llvm.instructions import Emitter
from shapewise.lowering.llvm.manifest import ALIGNMENT, SCRATCH, THREAD_LIMIT, TIMES, Buffer, Manifest
from shapewise.lowering.llvm.writer import Value, constant, type_of
from shapewise.lowering.loops.ranges import unproved
from shapewise.machine.target import Target

_KERNEL = "ptr noalias %closure, i64 %first, i64 %last, ptr noalias %scratch"

_SCRATCH_GAP = 4096
"""Unused bytes before each thread's scratch, or its neighbour's hardware prefetcher would steal its lines."""


def emit_module(function: FuncOp, target: Target) -> tuple[str, Manifest]:
    """The functions refer to the attributes #0, which are left for whoever compiles them to define."""
    for op, (low, high) in unproved(function):
        raise error_at(
            op, f"this i32 index may be anywhere in {low}..{high}; run sw-widen-indices before native code"
        )
    module = _Module(function, target)
    measure, run = _Measure(module), _Run(module)
    for op in sizing_ops(function):
        measure.emit(op)
    for op in function.body.block.ops:
        if not isinstance(op, ReturnOp):
            run.emit(op)
    run.prologue.insert(0, f"  %closure = alloca [{run.closure_bytes} x i8], align 8")
    parts = [
        *module.declarations,
        *(
            f"define internal void @{name}({_KERNEL}) #0 {{\n{body}\n  ret void\n}}"
            for body, name in module.kernels.items()
        ),
        f"define i64 @measure(ptr %frame, ptr %report) #0 {{\n{measure.body()}\n  ret i64 0\n}}",
        f"define i64 @run(ptr %frame, ptr %pointers, ptr %parallel) #0 {{\n{run.body()}\n  ret i64 0\n}}",
    ]
    return "\n\n".join(parts) + "\n", module.manifest


class _Module:
    """What the functions share. No name in it comes from the user's IR."""

    def __init__(self, function: FuncOp, target: Target) -> None:
        self.function, self.target, self.manifest = function, target, Manifest()
        self.declarations: dict[str, None] = {}
        self.kernels: dict[str, str] = {}
        self.buffers: dict[SSAValue, Buffer] = {}
        self.numbers: dict[Operation, int] = {}
        """The slot of each extent, and the number of each check or constant."""
        *_, last = function.body.block.ops
        for position, top in enumerate(function.body.block.ops):
            for op in top.walk():
                self._note(op, list(last.operands))
                for buffer in filter(None, map(self.buffers.get, op.operands)):
                    buffer.first_use, buffer.last_use = min(buffer.first_use, position), position

    def _note(self, op: Operation, results: list[SSAValue]) -> None:
        manifest = self.manifest
        if isinstance(op, memref.AllocOp):
            value = op.memref
            slots = [manifest.new_slot() for _ in shape_of(value.type)]
            result = results.index(value) if value in results else None
            self.buffers[value] = Buffer(element_of(value).name, slots, manifest.new_slot(), 2**31, 0, result)
            manifest.buffers.append(self.buffers[value])
        elif isinstance(op, simd.ExtentOp):
            self.numbers[op] = slot = manifest.new_slot()
            argument = self.function.args.index(op.operands[0])
            manifest.extents.append((argument, op.name.removeprefix("simd."), op.axis or 0, slot))
        elif isinstance(op, simd.CheckOp):
            manifest.checks.append((op.message, location_of(op)))
            self.numbers[op] = len(manifest.checks)
        elif isinstance(op, simd.DataOp):
            self.numbers[op] = number = len(self.numbers)
            text = "\\" + bytes.fromhex(op.hex).hex("\\") if op.hex else ""
            self.declarations[
                f'@data{number} = private constant [{len(op.hex) // 2} x i8] c"{text}", align 64'
            ] = None

    def data(self, value: SSAValue) -> Value | None:
        return (
            Value("ptr", f"@data{self.numbers[value.owner]}")
            if isinstance(value.owner, simd.DataOp)
            else None
        )


class _Kernel(Emitter):
    OWN_RULES: ClassVar = {memref.AllocaOp: "scratch"}

    def __init__(self, module: _Module, op: simd.ParallelOp) -> None:
        super().__init__(module.target, module.declarations)
        self.module = module
        self.captured: dict[SSAValue, int] = {}
        self.closure_bytes, self.scratch_bytes = 0, _SCRATCH_GAP
        counter = type_of(op.body.block.args[0])
        first, last = (self.resize(Value("i64", name), counter) for name in ("%first", "%last"))
        self.loop(op.body.block, first, last, constant(counter, 1))

    def from_outside(self, value: SSAValue) -> Value:
        if data := self.module.data(value):
            return data
        self.captured[value] = self.closure_bytes
        pointer = self.get_on_entry("ptr", f"getelementptr i8, ptr %closure, i64 {self.closure_bytes}")
        self.closure_bytes += 8 * max(1, simd.lanes_of(value))
        return self.get_on_entry(type_of(value), f"load {type_of(value)}, {pointer}, align 1")

    def scratch(self, op: memref.AllocaOp) -> Value:
        pointer = self.get_on_entry("ptr", f"getelementptr i8, ptr %scratch, i64 {self.scratch_bytes}")
        self.scratch_bytes += round_up(
            math.prod(shape_of(op.memref.type)) * element_of(op.memref).size, ALIGNMENT
        )
        return pointer


class _Measure(Emitter):
    OWN_RULES: ClassVar = {
        simd.DimOp: "extent",
        simd.StrideOp: "extent",
        simd.CheckOp: "check",
        memref.AllocOp: "alloc",
    }

    def __init__(self, module: _Module) -> None:
        super().__init__(module.target, module.declarations)
        self.module, self.report = module, Value("ptr", "%report")

    def slot(self, number: int) -> Value:
        return memory.element_at(self, "i64", Value("ptr", "%frame"), constant("i64", number))

    def extent(self, op: simd.ExtentOp) -> Value:
        return memory.load(self, "i64", self.slot(self.module.numbers[op]))

    def check(self, op: simd.CheckOp) -> None:
        passed, failed = self.fresh("passed"), self.fresh("failed")
        self.do(f"br {self[op.operands[0]]}, label %{passed}, label %{failed}")
        self.start(failed)
        for i, value in enumerate(op.operands[1:]):
            memory.store(
                self,
                self.resize(self[value], "i64"),
                memory.element_at(self, "i64", self.report, constant("i64", i)),
            )
        self.do(f"ret i64 {self.module.numbers[op]}")
        self.start(passed)

    def alloc(self, op: memref.AllocOp) -> Value | None:
        dynamic = iter(op.dynamic_sizes)
        for slot, size in zip(self.module.buffers[op.memref].size_slots, shape_of(op.memref.type)):
            memory.store(
                self, self[next(dynamic)] if size is UNKNOWN else constant("i64", size), self.slot(slot)
            )
        return None


class _Run(_Measure):
    OWN_RULES: ClassVar = _Measure.OWN_RULES | {simd.ParallelOp: "parallel"}

    def __init__(self, module: _Module) -> None:
        super().__init__(module)
        self.arguments, self.closure_bytes = len(module.function.args), 0
        self.report = self.arena = self.pointer(self.arguments + len(module.function.function_type.outputs))

    def pointer(self, number: int) -> Value:
        place = self.get_on_entry("ptr", f"getelementptr ptr, ptr %pointers, i64 {number}")
        return self.get_on_entry("ptr", f"load ptr, {place}")

    def from_outside(self, value: SSAValue) -> Value:
        if isinstance(value, BlockArgument):
            return self.pointer(value.index)
        return self.module.data(value) or Value("ptr", "null")

    def in_arena(self, slot: int) -> Value:
        return memory.element_at(self, "i8", self.arena, memory.load(self, "i64", self.slot(slot)))

    def alloc(self, op: memref.AllocOp) -> Value:
        buffer = self.module.buffers[op.memref]
        return (
            self.in_arena(buffer.offset_slot)
            if buffer.result is None
            else self.pointer(self.arguments + buffer.result)
        )

    def parallel(self, op: simd.ParallelOp) -> None:
        kernel, kernels, manifest = _Kernel(self.module, op), self.module.kernels, self.module.manifest
        name = kernels.setdefault(kernel.body(), f"kernel{len(kernels)}")
        closure = Value("ptr", "%closure")
        for value, offset in kernel.captured.items():
            memory.store(self, self[value], memory.element_at(self, "i8", closure, constant("i64", offset)))
        self.closure_bytes = max(self.closure_bytes, kernel.closure_bytes)
        limit = memory.load(self, "i64", self.slot(THREAD_LIMIT))
        arguments = [
            Value("ptr", f"@{name}"),
            closure,
            *(self.resize(self[value], "i64") for value in op.operands),
            self.intrinsic("smin.i64", "i64", limit, constant("i64", op.threads or 1)),
            self.in_arena(SCRATCH),
            constant("i64", kernel.scratch_bytes),
            memory.load(self, "ptr", self.slot(TIMES)),
            constant("i64", len(manifest.kernels)),
        ]
        self.do(f"call void %parallel({', '.join(map(str, arguments))})")
        manifest.kernels.append((op.kernel, location_of(op)))
        manifest.scratch_bytes = max(manifest.scratch_bytes, kernel.scratch_bytes)
        manifest.threads = max(manifest.threads, op.threads or 1)
