"""Where the builder puts ops: nested blocks, value numbering, and variables that become iter_args."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.traits import Pure

from shapewise.dialects.simd.base import SimdOp
from shapewise.lowering.loops.ranges import Ranges


@dataclass(eq=False)
class Scope:
    block: Block
    kind: str
    """"function", "routine", "kernel", "loop" or "branch"."""
    numbered: dict[int, SSAValue] = field(default_factory=dict)
    current: dict[object, SSAValue] = field(default_factory=dict)
    """Each variable's latest value here."""
    inherited: dict[object, tuple[SSAValue, SSAValue]] = field(default_factory=dict)
    """For a variable from outside: its value there, and what stands for it on entry."""

    def assigned(self) -> list[object]:
        return [
            variable for variable, (_, entry) in self.inherited.items() if self.current[variable] is not entry
        ]


class Scopes:
    def __init__(self, block: Block) -> None:
        self.stack = [Scope(block, "function")]
        self.ranges = Ranges()
        self.location: LocationAttr | None = None
        self._places: dict[SSAValue, tuple[int, int]] = {}
        self._numbers: dict[Hashable, int] = {}
        self._attributes: dict[int, tuple[Attribute, int]] = {}
        """By `id`, each with its number. Holding an attribute keeps its `id` from being used again."""

    def _number(self, kind: type[Operation], operands: Sequence[SSAValue], *attributes: Attribute) -> int:
        """An expression's value number. Attributes are slow to hash, so each object is hashed only once."""
        key: list[Hashable] = [kind, *operands]
        for attribute in attributes:
            if id(attribute) not in self._attributes:
                number = self._numbers.setdefault(attribute, len(self._numbers))
                self._attributes[id(attribute)] = attribute, number
            key.append(self._attributes[id(attribute)][1])
        return self._numbers.setdefault(tuple(key), len(self._numbers))

    def place(self, value: SSAValue) -> tuple[int, int]:
        """The depth of a value's scope, then its age."""
        return self._places.get(value, (0, 0))

    def define(self, value: SSAValue, depth: int) -> SSAValue:
        self._places[value] = (depth, len(self._places))
        return value

    @property
    def top_of_kernel(self) -> int:
        return next((depth for depth, scope in enumerate(self.stack) if scope.kind == "kernel"), 0)

    def append(self, op: Operation, depth: int | None = None) -> Operation:
        depth = len(self.stack) - 1 if depth is None else depth
        if self.location is not None:
            op.location = self.location
        self.stack[depth].block.add_op(op)
        for result in op.results:
            self.define(result, depth)
        return op

    def numbered(
        self,
        kind: type[Operation],
        operands: Sequence[SSAValue],
        result: Attribute,
        *,
        hoist: bool = False,
        **named: Attribute,
    ) -> SSAValue:
        """The result of a pure op, built only if no scope has it; `hoist` puts it beside its operands."""
        key = self._number(kind, operands, result, *named.values())
        for scope in self.stack:
            if (known := scope.numbered.get(key)) is not None:
                return known
        depth = len(self.stack) - 1
        if hoist:
            depth = max([self.top_of_kernel, *(self.place(operand)[0] for operand in operands)])
        if not issubclass(kind, SimdOp):
            op = kind.create(operands=operands, result_types=[result], properties=named)
        else:
            op = kind.create(operands=operands, result_types=[result], attributes=named)
        self.ranges.visit(self.append(op, depth))
        self.stack[depth].numbered[key] = op.results[0]
        return op.results[0]

    def adopt(self, op: Operation) -> None:
        """Append an op that an earlier builder made, as if this one had."""
        self.location = None
        self.ranges.visit(self.append(op))
        if op.has_trait(Pure) and not op.regions:
            named = op.attributes if isinstance(op, SimdOp) else op.properties
            key = self._number(type(op), op.operands, *op.result_types, *named.values())
            self.stack[-1].numbered[key] = op.results[0]

    @contextmanager
    def nested(self, kind: str, *argument_types: Attribute, block: Block | None = None) -> Iterator[Scope]:
        scope = Scope(block or Block(arg_types=argument_types), kind)
        self.stack.append(scope)
        for argument in scope.block.args:
            self.define(argument, len(self.stack) - 1)
        yield scope
        self.stack.pop()

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Build in the function's own block, out of sight of the scopes that are open."""
        stack, self.stack = self.stack, self.stack[:1]
        yield
        self.stack = stack

    def read(self, variable: object, depth: int | None = None) -> SSAValue:
        depth = len(self.stack) - 1 if depth is None else depth
        scope = self.stack[depth]
        if variable not in scope.current:
            entry = outside = self.read(variable, depth - 1)
            if scope.kind == "loop":
                entry = self.define(scope.block.insert_arg(outside.type, len(scope.block.args)), depth)
            scope.inherited[variable] = (outside, entry)
            scope.current[variable] = entry
        return scope.current[variable]

    def write(self, variable: object, value: SSAValue, *, is_new: bool = False) -> None:
        if not is_new:
            self.read(variable)
        self.stack[-1].current[variable] = value
