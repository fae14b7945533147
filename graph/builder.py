"""`Graph`: a function that is being built, one checked op at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from xdsl.dialects import builtin
from xdsl.dialects.builtin import MemRefType, ModuleOp, StringAttr, TensorType
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.traits import Pure

from shapewise.dialects import signature
from shapewise.dialects.base import SwOp, check_type
from shapewise.dialects.elements import F32, I64, element_of
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.glue import ConcatOp, GatherOp, IotaOp, LayoutOp, ReshapeOp
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp
from shapewise.dialects.sizes import UNKNOWN, Dim, Shape, shape_of
from shapewise.dialects.symbols import Symbol
from shapewise.graph.captures import Captures, StandIn
from shapewise.graph.constants import constant_op, element_named, number_as, tensor_type
from shapewise.graph.places import CallChain, Place, users_callers, users_place
from shapewise.graph.precision import narrowed
from shapewise.graph.sizes import GraphSizes
from shapewise.graph.tensor import RULES, Size, Tensor, Weights, symbol_of
from shapewise.machine.memory import require_memory
from shapewise.passes.decisions import is_heard, report
from shapewise.runtime.arguments import as_array
from shapewise.runtime.calls.program import Traced

_TAKE_F64 = (ElementwiseOp, ReduceOp, LayoutOp, ConcatOp, GatherOp)


class Graph:
    def __init__(self, *, follows_python: bool = False, assume_equal: bool = False) -> None:
        """`assume_equal` is for a graph without example sizes: those that meet in an op must be equal."""
        self.location: Place | None = None
        """Where the next ops come from, unless the graph follows the Python that is running."""
        self.follows_python, self.assume_equal = follows_python, assume_equal
        self.block, self.sizes = Block(), GraphSizes(assume_equal)
        self.arguments: dict[str, Tensor] = {}
        self.captures = Captures(self)
        self.callees: dict[Hashable, Any] = {}
        """The functions that it calls, in the order that the module needs."""
        self.tensors: dict[SSAValue, Tensor] = {}
        self.known: dict[Hashable, Any] = {}
        """What was built before, so that equal pure ops and equal constants are built once."""
        self.small: set[SSAValue] = set()
        """Values that are known to count positions or the like: see `may_be_large`."""
        self.step: object = None
        """What stands for the step of a scan, while that is being traced."""
        self.is_finished = False

    def place(self) -> Place | None:
        return users_place() if self.follows_python else self.location

    def error(self, message: str) -> ShapewiseError:
        return ShapewiseError(message, ":".join(map(str, self.place() or ())))

    @contextmanager
    def located(self, prefix: str = "") -> Iterator[None]:
        """Gives an error the present place, if it has none."""
        try:
            yield
        except ShapewiseError as error:
            raise (error if error.location else self.error(prefix + error.message)) from None

    def apply(self, function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """Every NumPy function on this graph's values comes through here, and so does every `sw` function."""
        return RULES.get(function, function)(*arguments, **options)

    def size(self, symbol: Dim) -> Dim:
        return Size(self, symbol) if isinstance(symbol, Symbol) else symbol

    def argument(
        self, name: str, shape: Sequence[Any], dtype: Any, example: Sequence[int | None] | None = None
    ) -> Tensor:
        """A size is an int, a name that it shares with equal sizes, or None for one of its own.

        `example` is its shape at the call at hand, which answers questions about the sizes: see `GraphSizes`.
        """
        if name in self.arguments:
            raise self.error(f"two arguments are named {name!r}")
        symbols: list[Dim] = []
        with self.located(f"argument '{name}': "):
            for axis, (size, now) in enumerate(zip(shape, example or [None] * len(shape), strict=True)):
                if size is None or isinstance(size, str):
                    key, hint = size or (name, axis), size or f"{name}_{axis}"
                    size = self.sizes.declare(key, hint, len(self.arguments), axis, now)
                symbols.append(symbol_of(size))
            ir_type = (
                dtype if isinstance(dtype, Attribute) else tensor_type(element_named(dtype), tuple(symbols))
            )
            check_type(ir_type)
        value = self.block.insert_arg(ir_type, len(self.arguments))
        self.arguments[name] = self.tensor(value, tuple(symbols))
        return self.arguments[name]

    def weights(self, name: str, packed: Any) -> Weights:
        """Arguments for `PackedWeights` like these: one for each of its arrays."""
        operands = {
            part.name: self.argument(
                f"{name}.{part.name}" if name else part.name, shape_of(part.type), part.type
            )
            for part in packed._operands
        }
        return Weights(self, packed.shape, operands, packed._options)

    def check_own(self, *values: Any) -> None:
        for value in values:
            if isinstance(value, Tensor | Weights | Size) and (value.graph is not self or self.is_finished):
                raise self.error("this value belongs to another trace; pass it as an argument, or return it")
            if isinstance(value, Tensor) and value.value not in self.tensors:
                raise self.error(
                    "this value belongs to the step of a scan; return it as a state or an output"
                )

    def constant(self, value: Any, name: str | None = None, *, copy: bool = True, wide: bool = False) -> Any:
        """Anything as a value of this graph. Arrays are bound, and copied first if they can be written.

        NumPy's float64 is only its default, so it becomes f32 unless it is wanted `wide`.
        """
        self.check_own(value)
        if isinstance(value, StandIn):
            value = self.captures.standing_in(value)
        if isinstance(value, Tensor):
            return self.tensors[value.value]
        if isinstance(value, Weights):
            return value
        if isinstance(value, Size):
            return self.add(ReshapeOp, self.iota(value, 1), shape=())
        if hasattr(value, "_operands"):
            return self.captures.packed(value, name)
        with self.located():
            if (array := as_array(value, name or "operand")).dtype.name == "float64" and not wide:
                require_memory(array.size * F32.size, "copying a captured array")
                array = array.astype(np.float32, order="C")
            if array.ndim:
                return self.captures.array(array, name, copy)
            return self.literal(array[()], array.dtype, as_scalar=False)

    def literal(self, number: Any, dtype: Any, as_scalar: bool = True) -> Tensor:
        """A number that is compiled in."""
        with self.located():
            array = number_as(number, element := element_named(dtype))
        if (key := (element, array.tobytes(), as_scalar)) not in self.known:
            self.known[key] = self.tensor(self.append(constant_op(array, element, as_scalar)).results[0], ())
        return self.known[key]

    def iota(self, start: Dim, length: Dim) -> Tensor:
        operands: list[Tensor] = []
        first = self.sizes.formulas([symbol_of(start)], operands) if symbol_of(start) != 0 else None
        return self.add_sized(IotaOp, *operands, dtype=I64, shape=(length,), start=first)

    def cache(self, value: Any) -> Tensor:
        """An argument, or a captured array, as one that is updated in place."""
        value = self.captures.cache(value) if isinstance(value, np.ndarray) else self.constant(value)
        name = next((name for name, argument in self.arguments.items() if argument is value), None)
        if name is None or name in self.captures.arrays:
            raise self.error(
                "a cache is updated in place, so it must be a whole argument or a captured NumPy array; "
                "take its view before the call"
            )
        if isinstance(old := value.value.type, TensorType):
            value.value = Rewriter.replace_value_with_new_type(
                value.value, MemRefType(old.element_type, old.get_shape())
            )
            self.tensors[value.value] = value
            for use in value.value.uses:
                if value.value not in getattr(use.operation, "sized_by", ()):
                    raise self.error("a cache that is updated in place cannot also be read as an array")
        return value

    def tensor(self, value: SSAValue, symbols: Shape) -> Tensor:
        self.tensors[value] = tensor = Tensor(self, value, tuple(map(self.size, symbols)))
        self.sizes.note(tensor, symbols)
        return tensor

    def append(self, op: Operation) -> Operation:
        if place := self.place():
            callers = users_callers() if self.follows_python and is_heard() else ()
            if (key := (place, callers)) not in self.known:
                file, line, column = place
                self.known[key] = builtin.FileLineColLoc(
                    StringAttr(file), builtin.IntAttr(line), builtin.IntAttr(column)
                )
                report(CallChain(self.known[key], (place, *callers)))
            op.location = self.known[key]
        self.block.add_op(op)
        return op

    def add(
        self, kind: type[SwOp], /, *operands: Any, dtype: Any = None, shape: Shape | None = None, **named: Any
    ) -> Tensor:
        """One op, as for `SwOp.make`. By default its rule gives the shape, and its first operand the type."""
        entered = self.constant if issubclass(kind, _TAKE_F64) else lambda x: narrowed(self.constant(x))
        inputs, clauses = list(map(entered, operands)), kind.clauses()
        named = {
            name: entered(value).value if name in clauses else value
            for name, value in named.items()
            if value is not None
        }
        element = inputs[0].element if dtype is None else element_named(dtype)
        symbols = None if shape is None else tuple(map(symbol_of, shape))
        values, recipe = [x.value for x in inputs], (kind, element, symbols, *named.items())
        if (key := (recipe, *values)) in self.known:
            return self.known[key]
        # Layers repeat, so most ops differ from one that was checked only in their operands' values.
        likeness = (recipe, tuple((id(x.value.type), x.symbols) for x in inputs))
        if (twin := self.known.get(likeness)) is not None:
            op = kind.make(twin.value.type, *values, **named)
            result = self.tensor(self.append(op).results[0], twin.symbols)
        else:
            draft = tensor_type(element, inputs[0].shape if symbols is None else symbols)
            result = self.checked(op := kind.make(draft, *values, **named), symbols)
        if op.has_trait(Pure):
            self.known[key] = self.known[likeness] = result
        return result

    def add_sized(self, kind: type[SwOp], /, *operands: Tensor, shape: Shape, **named: Any) -> Tensor:
        """An op with `sizes` for the dynamic axes of its result."""
        dynamic = [symbol for symbol in map(symbol_of, shape) if not isinstance(symbol, int)]
        with self.located():
            sizes = self.sizes.formulas(dynamic, inputs := list(map(self.constant, operands)))
        return self.add(kind, *inputs, shape=shape, sizes=sizes or None, **named)

    def checked(self, op: SwOp, symbols: Shape | None = None) -> Tensor:
        """Verify an op and append it. Without `symbols`, its result takes the shape that its rule gives."""
        try:
            op.check_operands()
            shapes = {name: self.tensors[value].symbols for name, value in op.named_operands.items()}
            inferred = op.infer_shape(self.sizes, shapes)
            symbols = inferred if symbols is None else symbols
            if shape_of(op.output.type) != tuple(n if isinstance(n, int) else UNKNOWN for n in symbols):
                check_type(final := tensor_type(element_of(op.output), symbols))
                Rewriter.replace_value_with_new_type(op.output, final)
        except ShapewiseError as error:
            op.erase()
            raise self.error(f"{op.name}: {error.message}") from None
        return self.tensor(self.append(op).results[0], symbols)

    def function(self, name: str, outputs: Sequence[Any]) -> FuncOp:
        """End the graph. What no output or cache depends on is dropped, captured arrays too."""
        from xdsl.transforms.dead_code_elimination import region_dce

        results = list(map(self.constant, outputs))
        if not all(isinstance(x, Tensor) and isinstance(x.value.type, TensorType) for x in results):
            raise self.error("only arrays can be returned: not packed weights, nor a cache that is updated")
        end, self.is_finished = self.append(ReturnOp(*(result.value for result in results))), True
        region_dce(body := Region(self.block))
        for captured in (self.captures.arrays, self.captures.loans):
            for unused in [name for name in captured if not self.arguments[name].value.uses]:
                self.block.erase_arg(self.arguments.pop(unused).value)  # type: ignore[arg-type]
                del captured[unused]
        function = FuncOp(name, (self.block.arg_types, end.operand_types), body)
        function.location, function.arg_attrs = end.location, builtin.ArrayAttr(self._argument_attributes())
        return function

    def _argument_attributes(self) -> Iterator[builtin.DictionaryAttr]:
        sizes = {n: [s.name for s in x.symbols if isinstance(s, Symbol)] for n, x in self.arguments.items()}
        uses = Counter(size for names in sizes.values() for size in names)
        for name in self.arguments:
            attributes: dict[str, Attribute] = {signature.NAME: StringAttr(name)}
            if any(uses[size] > 1 for size in sizes[name]):
                attributes[signature.SIZES] = StringAttr(", ".join(map(str, sizes[name])))
            yield builtin.DictionaryAttr(attributes)

    def finish(self, outputs: Sequence[Any]) -> Traced:
        main = self.function("main", [narrowed(self.constant(x)) for x in outputs])
        functions = [*(callee.function for callee in self.callees.values()), main]
        lent = {name: loan.array for name, loan in self.captures.loans.items()}
        traced = Traced(ModuleOp(functions), self.captures.arrays, lent, self.sizes.guards)
        for graph in (self, *(callee.graph for callee in self.callees.values())):
            graph.captures.clear()
        return traced
