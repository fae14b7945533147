"""Writing one LLVM function as text, which is many times quicker than building it from objects."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from xdsl.dialects.builtin import MemRefType
from xdsl.ir import SSAValue

from shapewise.dialects.elements import BOOL, F32, F64, Element, element_of
from shapewise.dialects.simd import lanes_of
from shapewise.machine.target import Target


class Value(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def lanes(self) -> int:
        return int(self.type[1:].split()[0])

    @property
    def number(self) -> int | None:
        """Its value, if it is an integer constant."""
        return int(self.name) if self.name.lstrip("-").isdigit() else None


def scalar_type(element: Element) -> str:
    """Narrow floats travel as integers, which every target can move."""
    return {F32: "float", F64: "double"}.get(element, f"i{8 * element.size}")


def vector(lanes: int, scalar: str) -> str:
    return f"<{lanes} x {scalar}>"


def type_of(value: SSAValue) -> str:
    if isinstance(value.type, MemRefType):
        return "ptr"
    element = element_of(value)
    scalar = "i1" if element is BOOL else scalar_type(element)
    return vector(lanes, scalar) if (lanes := lanes_of(value)) else scalar


def literal(number: float, scalar: str) -> str:
    if scalar in ("float", "double"):
        return f"0x{struct.pack('>d', number).hex()}"
    bits = int(scalar[1:])
    return str((int(number) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1))


def constant(ir_type: str, number: float) -> Value:
    """A scalar, or a vector with the number in every lane."""
    if not ir_type.startswith("<"):
        return Value(ir_type, literal(number, ir_type))
    scalar = ir_type[:-1].split()[-1]
    return Value(ir_type, f"splat ({scalar} {literal(number, scalar)})")


def counting(scalar: str, numbers: Iterable[int]) -> Value:
    lanes = [f"{scalar} {literal(number, scalar)}" for number in numbers]
    return Value(vector(len(lanes), scalar), f"<{', '.join(lanes)}>")


class Writer:
    def __init__(self, target: Target, declarations: dict[str, None]) -> None:
        self.target = target
        self.declarations = declarations
        """An ordered set, shared by the module's functions."""
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.block = "entry"
        self._names = 0

    def has(self, feature: str) -> bool:
        return feature in self.target.features

    def fresh(self, prefix: str = "%v") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def get(self, ir_type: str, instruction: str) -> Value:
        self.do(f"{(name := self.fresh())} = {instruction}")
        return Value(ir_type, name)

    def get_on_entry(self, ir_type: str, instruction: str) -> Value:
        self.prologue.append(f"  {(name := self.fresh())} = {instruction}")
        return Value(ir_type, name)

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def body(self) -> str:
        return "\n".join(["entry:", *self.prologue, *self.lines])

    def binary(self, opcode: str, a: Value, b: Value | float) -> Value:
        return self.get(a.type, f"{opcode} {a}, {(b if isinstance(b, Value) else constant(a.type, b)).name}")

    def compare(self, opcode: str, a: Value, b: Value | float) -> Value:
        return Value(
            vector(a.lanes, "i1") if a.type.startswith("<") else "i1", self.binary(opcode, a, b).name
        )

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.get(a.type, f"select {condition}, {a}, {b}")

    def cast(self, opcode: str, value: Value, ir_type: str) -> Value:
        return value if value.type == ir_type else self.get(ir_type, f"{opcode} {value} to {ir_type}")

    def cast_lanes(self, opcode: str, value: Value, scalar: str) -> Value:
        return self.cast(opcode, value, vector(value.lanes, scalar))

    def resize(self, value: Value, ir_type: str, extend: str = "sext") -> Value:
        if value.number is not None:
            return constant(ir_type, value.number)
        return self.cast(extend if int(ir_type[1:]) > int(value.type[1:]) else "trunc", value, ir_type)

    def shuffle(self, a: Value, b: Value, lanes: Iterable[int]) -> Value:
        picks = counting("i32", lanes)
        return self.get(vector(picks.lanes, a.type[:-1].split()[-1]), f"shufflevector {a}, {b}, {picks}")

    def splat(self, scalar: Value, lanes: int) -> Value:
        ir_type = vector(lanes, scalar.type)
        first = self.get(ir_type, f"insertelement {ir_type} poison, {scalar}, i32 0")
        return self.shuffle(first, first, [0] * lanes)

    def intrinsic(self, name: str, result: str, *arguments: Value) -> Value:
        self.declarations[f"declare {result} @llvm.{name}({', '.join(a.type for a in arguments)})"] = None
        call = f"call {result} @llvm.{name}({', '.join(map(str, arguments))})"
        if result == "void":
            self.do(call)
            return Value(result, "")
        return self.get(result, call)

    @contextmanager
    def unless(self, condition: Value) -> Iterator[None]:
        """What is written inside must return."""
        passed, failed = self.fresh("passed"), self.fresh("failed")
        self.do(f"br {condition}, label %{passed}, label %{failed}")
        self.start(failed)
        yield
        self.start(passed)

    @contextmanager
    def either(self, condition: Value, is_likely: bool = False) -> Iterator["Branches"]:
        branches = Branches(self, *(self.fresh(label) for label in ("then", "else", "join")))
        weights = ', !prof !{!"branch_weights", i32 100, i32 1}' if is_likely else ""
        self.do(f"br {condition}, label %{branches.then}, label %{branches.other}{weights}")
        self.start(branches.then)
        yield branches
        self.start(branches.join)
        for values in zip(*branches.outcomes.values()):
            incoming = ", ".join(
                f"[{value.name}, %{block}]" for value, block in zip(values, branches.outcomes)
            )
            branches.results.append(self.get(values[0].type, f"phi {values[0].type} {incoming}"))


class Branches:
    """The two sides of `Writer.either`. Each ends with `give`; the merged values are then in `results`."""

    def __init__(self, writer: Writer, then: str, other: str, join: str) -> None:
        self.writer, self.then, self.other, self.join = writer, then, other, join
        self.outcomes: dict[str, tuple[Value, ...]] = {}
        self.results: list[Value] = []

    def give(self, *values: Value) -> None:
        self.outcomes[self.writer.block] = values
        self.writer.do(f"br label %{self.join}")
        if len(self.outcomes) == 1:
            self.writer.start(self.other)
