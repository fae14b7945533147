"""The body of a `simd.parallel`, as a function that runs a range of its tasks."""

import math
from typing import ClassVar

from xdsl.dialects import memref
from xdsl.ir import SSAValue

from shapewise.dialects import simd
from shapewise.dialects.elements import element_of
from shapewise.dialects.panels import round_up
from shapewise.dialects.sizes import shape_of
from shapewise.lowering.llvm.instructions import Emitter
from shapewise.lowering.llvm.manifest import ALIGNMENT
from shapewise.lowering.llvm.shared import Shared
from shapewise.lowering.llvm.writer import Value, Writer, constant, type_of

PARAMETERS = "ptr noalias %closure, i64 %first, i64 %last, ptr noalias %scratch"

_LEAST_GAP, _MOST_GAP = 4 << 10, 256 << 10
"""Unused bytes after each thread's scratch, about as many as it uses. A hardware prefetcher runs several
strides past the end of a buffer, and would steal the lines of the next thread."""


class Closure:
    """The values that a function takes from its caller through memory, each with its offset."""

    def __init__(self, name: str) -> None:
        self.pointer, self.size = Value("ptr", name), 0
        self.offsets: dict[SSAValue, int] = {}

    def load(self, w: Writer, value: SSAValue) -> Value:
        if value not in self.offsets:
            self.offsets[value] = self.size
            self.size += 8 * max(1, simd.lanes_of(value))
        place = w.get_on_entry("ptr", f"getelementptr i8, {self.pointer}, i64 {self.offsets[value]}")
        return w.get_on_entry(type_of(value), f"load {type_of(value)}, {place}, align 1")


class KernelEmitter(Emitter):
    OWN_RULES: ClassVar = {memref.AllocaOp: "scratch"}

    def __init__(self, shared: Shared, op: simd.ParallelOp) -> None:
        super().__init__(shared.target, shared.declarations)
        self.shared, self.closure, self.scratch_bytes = shared, Closure("%closure"), 0
        counter = type_of(op.body.block.args[0])
        first, last = (self.resize(Value("i64", name), counter) for name in ("%first", "%last"))
        self.loop(op.body.block, first, last, constant(counter, 1))
        self.scratch_bytes += min(max(self.scratch_bytes, _LEAST_GAP), _MOST_GAP)

    def from_outside(self, value: SSAValue) -> Value:
        return self.shared.data(value) or self.closure.load(self, value)

    def scratch(self, op: memref.AllocaOp) -> Value:
        pointer = self.get_on_entry("ptr", f"getelementptr i8, ptr %scratch, i64 {self.scratch_bytes}")
        size = math.prod(shape_of(op.memref.type)) * element_of(op.memref).size
        self.scratch_bytes += round_up(size, ALIGNMENT)
        return pointer
