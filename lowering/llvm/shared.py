"""What the functions of one LLVM module share. No name from the user's IR enters it unescaped."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath

from xdsl.dialects import memref
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from shapewise.dialects import simd
from shapewise.dialects.errors import location_of
from shapewise.lowering.llvm.manifest import Manifest
from shapewise.lowering.llvm.writer import Value
from shapewise.machine.target import Target

NEGATIVE_SIZE = "a buffer would have a size of {}"


@dataclass
class Sites:
    """The checks and kernels that a block runs, with those of its calls."""

    checks: list[tuple[str, str]] = field(default_factory=list)
    kernels: list[tuple[str, str]] = field(default_factory=list)


class Shared:
    def __init__(self, function: FuncOp, target: Target) -> None:
        self.function, self.target = function, target
        self.results = list(function.body.block.ops)[-1].operands
        self.declarations: dict[str, None] = {}
        self.kernels: dict[str, str] = {}
        """The name of each distinct body."""
        self.scratch_bytes = 0
        """For each thread."""
        self.checks_before: dict[Operation, int] = {}
        self.kernels_before: dict[Operation, int] = {}
        """Both count from the start of the op's routine, or of the function."""
        self.slots: dict[Operation, int] = {}
        """Where the frame holds an extent, or the offset of a temporary or of a call's temporaries."""
        self._routines: dict[Operation, Sites] = {}
        self._data: dict[str, Value] = {}
        sites = self._number(function.body.block, Sites())
        self.manifest = Manifest(checks=sites.checks, kernels=sites.kernels)

    def _number(self, block: Block, sites: Sites) -> Sites:
        for op in block.ops:
            self.checks_before[op], self.kernels_before[op] = len(sites.checks), len(sites.kernels)
            match op:
                case simd.CheckOp():
                    sites.checks.append((op.message, location_of(op)))
                case memref.AllocOp() if op.dynamic_sizes:
                    sites.checks.append((NEGATIVE_SIZE, location_of(op)))
                case simd.ParallelOp():
                    sites.kernels.append((op.kernel, location_of(op)))
                case simd.RoutineOp():
                    self._routines[op] = self._number(op.body.block, Sites())
                case simd.CallOp():
                    inner = self._routines[op.routine]
                    sites.checks += [(message, op.relocate(place)) for message, place in inner.checks]
                    sites.kernels += [(name, op.relocate(place)) for name, place in inner.kernels]
                case _:
                    for region in op.regions:
                        for nested in region.blocks:
                            self._number(nested, sites)
        return sites

    def slot_of(self, op: Operation) -> int:
        """For an extent, which the caller fills in."""
        assert isinstance(op, simd.ExtentOp)
        if op not in self.slots:
            self.slots[op] = slot = self.manifest.new_slot()
            argument = self.function.args.index(op.operands[0])
            self.manifest.extents.append((argument, isinstance(op, simd.StrideOp), op.axis or 0, slot))
        return self.slots[op]

    def data(self, value: SSAValue) -> Value | None:
        if not isinstance(op := value.owner, simd.DataOp):
            return None
        if op.hex not in self._data:
            self._data[op.hex] = Value("ptr", name := f"@data{len(self._data)}")
            self.declarations[f"{name} = private constant {byte_array(bytes.fromhex(op.hex))}, align 64"] = (
                None
            )
        return self._data[op.hex]

    def kernel(self, op: simd.ParallelOp, body: str) -> Value:
        """Equal kernels are one function, named after the first: `sw_matmul.model_py.12.3` is of line 12."""
        if body not in self.kernels:
            file, line, _ = (location_of(op) or "::").rsplit(":", 2)
            parts = (f"sw_{op.kernel}", PurePath(file).name, line, str(len(self.kernels)))
            self.kernels[body] = ".".join(re.sub(r"[^a-zA-Z0-9]", "_", part[:60]) for part in parts if part)
        return Value("ptr", f"@{self.kernels[body]}")


def byte_array(data: bytes) -> str:
    escaped = "\\" + data.hex("\\") if data else ""
    return f'[{len(data)} x i8] c"{escaped}"'
