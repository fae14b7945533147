"""`Graph`: a function that is being built, one checked op at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import builtin
from xdsl.dialects.builtin import MemRefType, ModuleOp, StringAttr, TensorType
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.traits import Pure

from shapewise.dialects import signature
from shapewise.dialects.base import SwOp, check_type
from shapewise.dialects.elements import I64, Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.glue import IotaOp, ReshapeOp
from shapewise.dialects.sizes import Dim, Shape, ir_shape, shape_of
from shapewise.dialects.symbols import Symbol
from shapewise.graph.constants import constant_op, copied, element_named, number_as
from shapewise.graph.places import Place, users_place
from shapewise.graph.sizes import GraphSizes
from shapewise.graph.tensor import Size, Tensor, Weights, symbol_of
from shapewise.runtime.arguments import as_array


class Traced(NamedTuple):
    module: ModuleOp
    constants: dict[str, Array]
    """The arguments to bind, by name."""
    caches: dict[str, Array]
    """Captured arrays that it updates. They are arguments too, after those that were declared."""


class Graph:
    def __init__(self, *, follows_python: bool = False, assume_equal: bool = False) -> None:
        """With `assume_equal`, dynamic axes of the arguments that meet in an op must be equal at the call."""
        self.location: Place | None = None
        """Where the next ops come from, unless the graph follows the Python that is running."""
        self.follows_python, self.assume_equal = follows_python, assume_equal
        self.block, self.sizes = Block(), GraphSizes(assume_equal)
        self.arguments: dict[str, Tensor] = {}
        self.captured: dict[str, Array] = {}
        self.callees: dict[Hashable, Any] = {}
        """The functions that it calls, in the order that the module needs."""
        self.tensors: dict[SSAValue, Tensor] = {}
        self.known: dict[Hashable, Any] = {}
        """What was built before, so that equal pure ops and equal constants are built once."""
        self.is_finished = False
        self._borrowed: set[int] = set()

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

    def size(self, symbol: Dim) -> Dim:
        return Size(self, symbol) if isinstance(symbol, Symbol) else symbol

    def argument(self, name: str, shape: Sequence[Any], dtype: Any) -> Tensor:
        """A size is an int, a name that it shares with equal sizes, or None for one of its own."""
        if name in self.arguments:
            raise self.error(f"two arguments are named {name!r}")
        symbols = [
            self.sizes.named(size or (name, axis), size or f"{name}_{axis}")
            if size is None or isinstance(size, str)
            else int(size)
            for axis, size in enumerate(shape)
        ]
        with self.located(f"argument '{name}': "):
            ir_type = (
                dtype
                if isinstance(dtype, Attribute)
                else TensorType(element_named(dtype).type, ir_shape(tuple(symbols)))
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

    def _fresh_name(self, name: str | None, kind: str) -> str:
        numbered = (f"{name or kind}{number}" for number in count(len(self.captured)))
        names = chain([name] if name else [], numbered)
        return next(n for n in names if n not in self.arguments and f"{n}.w" not in self.arguments)

    def constant(self, value: Any, name: str | None = None, *, copy: bool = True) -> Any:
        """Anything as a value of this graph. Arrays are bound, and copied first if they can be written."""
        if isinstance(value, Tensor | Weights | Size) and (value.graph is not self or self.is_finished):
            raise self.error("this value belongs to another trace; pass it as an argument, or return it")
        if isinstance(value, Tensor | Weights):
            return value
        if isinstance(value, Size):
            return self.add(ReshapeOp, self.iota(value, 1), shape=())
        if hasattr(value, "_operands"):
            if value not in self.known:
                self.known[value] = self.weights(name := self._fresh_name(name, "packed"), value)
                self.captured |= zip((f"{name}.{part.name}" for part in value._operands), value._arrays)
            return self.known[value]
        with self.located():
            array = as_array(value, name or "operand")
            element = element_named(array.dtype)
            if not array.ndim:
                return self.literal(array[()], element, as_scalar=False)
            # The array is kept, so that no other can take its address.
            key = (array.ctypes.data, array.shape, array.strides, array.dtype, copy)
            _, held, tensor = self.known.get(key, (None, None, None))
            is_copied = (copy and array.flags.writeable) or array.dtype != element.dtype
            if tensor is None or (is_copied and not np.array_equal(held, array)):
                held = copied(array, element) if is_copied else array
                tensor = self.argument(name := self._fresh_name(name, "constant"), array.shape, element)
                self.captured[name], self.known[key] = held, (array, held, tensor)
        return tensor

    def borrowed(self, array: Array) -> Tensor:
        """A captured array that may turn out to be a cache. If it does not, `finish` copies it."""
        tensor = self.constant(array, copy=False)
        if array.ndim and array.dtype == tensor.dtype:
            self._borrowed.add(id(tensor))
        return tensor

    def adopt(self, other: Graph, name: str) -> Tensor:
        """What another graph captured under this name."""
        array, theirs = other.captured[name], other.arguments[name]
        if id(theirs) in other._borrowed:
            return self.borrowed(array)
        if (key := ("adopted", id(array))) not in self.known:
            self.known[key] = self.argument(
                name := self._fresh_name(name, ""), theirs.shape, theirs.value.type
            )
            self.captured[name] = array
        return self.known[key]

    def literal(self, number: Any, dtype: Any, as_scalar: bool = True) -> Tensor:
        """A number that is compiled in."""
        with self.located():
            array = number_as(number, element := element_named(dtype))
        if (key := (element, array.tobytes(), as_scalar)) not in self.known:
            self.known[key] = self.tensor(self.append(constant_op(array, element, as_scalar)).results[0], ())
        return self.known[key]

    def iota(self, start: Dim, length: Dim) -> Tensor:
        operands: list[Tensor] = []
        first = self.sizes.formulas([symbol_of(start)], operands) if start != 0 else None
        return self.add_sized(IotaOp, *operands, dtype=I64, shape=(length,), start=first)

    def cache(self, value: Any) -> Tensor:
        """An argument, or a captured array, as one that is updated in place."""
        value = self.borrowed(value) if isinstance(value, np.ndarray) else self.constant(value)
        name = next((name for name, argument in self.arguments.items() if argument is value), None)
        if name is None or (name in self.captured and id(value) not in self._borrowed):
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
            if place not in self.known:
                file, line, column = place
                self.known[place] = builtin.FileLineColLoc(
                    StringAttr(file), builtin.IntAttr(line), builtin.IntAttr(column)
                )
            op.location = self.known[place]
        self.block.add_op(op)
        return op

    def add(
        self, kind: type[SwOp], /, *operands: Any, dtype: Any = None, shape: Shape | None = None, **named: Any
    ) -> Tensor:
        """One op, as for `SwOp.make`. By default its rule gives the shape, and its first operand the type."""
        inputs, clauses = list(map(self.constant, operands)), kind.clauses()
        named = {
            name: self.constant(value).value if name in clauses else value
            for name, value in named.items()
            if value is not None
        }
        element = inputs[0].element if dtype is None else element_named(dtype)
        symbols = None if shape is None else tuple(map(symbol_of, shape))
        key = (kind, element, symbols, *(x.value for x in inputs), *named.items())
        if key not in self.known:
            declared = inputs[0].shape if symbols is None else symbols
            op = kind.make(TensorType(element.type, ir_shape(declared)), *(x.value for x in inputs), **named)
            result = self.checked(op, symbols)
            if not op.has_trait(Pure):
                return result
            self.known[key] = result
        return self.known[key]

    def add_sized(self, kind: type[SwOp], /, *operands: Tensor, shape: Shape, **named: Any) -> Tensor:
        """An op with `sizes` for the dynamic axes of its result."""
        dynamic = [symbol for symbol in map(symbol_of, shape) if not isinstance(symbol, int)]
        with self.located():
            sizes = self.sizes.formulas(dynamic, inputs := list(operands))
        return self.add(kind, *inputs, shape=shape, sizes=sizes or None, **named)

    def checked(self, op: SwOp, symbols: Shape | None = None) -> Tensor:
        """Verify an op and append it. Without `symbols`, its result takes the shape that its rule gives."""

        def shape_for(value: SSAValue) -> Shape:
            return tuple(map(symbol_of, self.tensors[value].shape))

        try:
            op.check_operands()
            shapes = {name: shape_for(value) for name, value in op.named_operands.items()}
            inferred = op.infer_shape(self.sizes, shapes)
            symbols = inferred if symbols is None else symbols
            declared: Any = op.output.type
            if declared.get_shape() != tuple(sizes := ir_shape(symbols)):
                check_type(final := TensorType(declared.element_type, sizes, declared.encoding))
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
        for unused in [name for name in self.captured if not self.arguments[name].value.uses]:
            self.block.erase_arg(self.arguments.pop(unused).value)  # type: ignore[arg-type]
            del self.captured[unused]
        function = FuncOp(name, (self.block.arg_types, end.operand_types), body)
        function.location, function.arg_attrs = end.location, builtin.ArrayAttr(self._argument_attributes())
        return function

    def _argument_attributes(self) -> Iterator[builtin.DictionaryAttr]:
        sizes = {n: [repr(s) for s in x.shape if isinstance(s, Size)] for n, x in self.arguments.items()}
        uses = Counter(size for names in sizes.values() for size in names)
        for name in self.arguments:
            attributes: dict[str, Attribute] = {signature.NAME: StringAttr(name)}
            if any(uses[size] > 1 for size in sizes[name]):
                attributes[signature.SIZES] = StringAttr(", ".join(sizes[name]))
            yield builtin.DictionaryAttr(attributes)

    def finish(self, outputs: Sequence[Any]) -> Traced:
        main = self.function("main", outputs)
        traced = Traced(ModuleOp([*(callee.function for callee in self.callees.values()), main]), {}, {})
        for name, array in self.captured.items():
            if isinstance((tensor := self.arguments[name]).value.type, MemRefType):
                traced.caches[name] = array
            else:
                must_copy = id(tensor) in self._borrowed and array.flags.writeable
                traced.constants[name] = copied(array, tensor.element) if must_copy else array
        # A graph is full of cycles, and would keep the sources of packed constants until a collection.
        for graph in (self, *(callee.graph for callee in self.callees.values())):
            graph.captured.clear()
            graph.known.clear()
        return traced
