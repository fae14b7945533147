"""The functions that C calls. They do for `measure` and `run` what runtime/native.py does in the JIT."""

import hashlib
import operator
import re
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from string import Template

from shapewise.dialects.sizes import UNKNOWN
from shapewise.dialects.symbols import Guards, value_of
from shapewise.lowering.llvm import memory
from shapewise.lowering.llvm.manifest import ALIGNMENT, ARENA_BYTES, THREAD_LIMIT, TIMES
from shapewise.lowering.llvm.shared import byte_array
from shapewise.lowering.llvm.writer import Value, Writer, constant
from shapewise.runtime import pool
from shapewise.runtime.export.interface import CODES, Interface, dynamic_axes
from shapewise.runtime.native import KEPT_ARENA_BYTES

_NUMBERS = {code: number for number, code in enumerate(CODES)}


def entry_text(interface: Interface, program: str) -> str:
    """The whole LLVM module, from that of the program."""
    # The linker keeps one of the weak copies of an equal pool, so that exports share their workers.
    digest = hashlib.sha256((interface.target.name + pool.pool_text(interface.target)).encode()).hexdigest()
    prefix, name = f"shapewise.{digest[:12]}.", interface.name
    from_c = Template(Path(pool.__file__).with_name("from_c.ll").read_text()).substitute(
        prefix=prefix,
        alignment=ALIGNMENT,
        kept_bytes=KEPT_ARENA_BYTES,
        ARENA_BYTES=ARENA_BYTES,
        OUT_OF_MEMORY=_NUMBERS["OUT_OF_MEMORY"],
        last_own_code=len(CODES) - 1,
    )
    parts = [program, pool.pool_text(interface.target, "weak hidden", prefix), from_c, _main(interface)]
    text = "\n\n".join([*parts, _shapes(interface)] if interface.dynamic_results() else parts)
    # The user's name may be that of one of our internal functions.
    text = re.sub(rf"@{name}(_shapes)?(?![\w.])", r"\g<0>.own", text).replace("@$name", f"@{name}")
    data = [
        f"@bound.{index} = private constant {byte_array(array.tobytes())}, align {ALIGNMENT}"
        for index, array in interface.bound.items()
    ]
    return "\n".join([text, *data])


@dataclass(frozen=True)
class _Integer:
    """An i64 with the arithmetic that `value_of` needs."""

    w: Writer
    value: Value

    def _operand(self, other: "_Integer | int") -> Value:
        return constant("i64", other) if isinstance(other, int) else other.value

    def __add__(self, other: "_Integer | int") -> "_Integer":
        return _Integer(self.w, self.w.binary("add", self.value, self._operand(other)))

    def __mul__(self, other: "_Integer | int") -> "_Integer":
        return _Integer(self.w, self.w.binary("mul", self.value, self._operand(other)))

    def __floordiv__(self, other: "_Integer | int") -> "_Integer":
        w, divisor = self.w, self._operand(other)
        with w.unless(w.compare("icmp sgt", divisor, 0)):
            w.do(f"ret i32 {_NUMBERS['OTHER_SIZES']}")
        borrow = w.binary("ashr", w.binary("srem", self.value, divisor), 63)
        return _Integer(w, w.binary("add", w.binary("sdiv", self.value, divisor), borrow))

    __radd__, __rmul__ = __add__, __mul__


class _CFunction(Writer):
    """A function that starts by filling in a frame from its size parameters."""

    def __init__(self, interface: Interface) -> None:
        super().__init__(interface.target, {})
        self.frame = self.get("ptr", f"alloca [{interface.manifest.slots} x i64]")
        self.sizes: dict[int, list[Value]] = {}
        """Each input's parameters."""
        shapes = {i: [constant("i64", size) for size in array.shape] for i, array in interface.bound.items()}
        for index, parameter in interface.inputs().items():
            self.sizes[index] = [Value("i64", f"%size{index}.{axis}") for axis in dynamic_axes(parameter)]
            given = iter(self.sizes[index])
            shapes[index] = [next(given) if n is UNKNOWN else constant("i64", n) for n in parameter.shape]
            for size in self.sizes[index]:
                self.refuse_negative(size)
        self.check_guards(interface.guards, shapes)
        for argument, is_stride, axis, slot in interface.manifest.extents:
            factors = shapes[argument][axis + 1 :] if is_stride else [shapes[argument][axis]]
            self.put(
                self.frame, slot, reduce(lambda a, b: self.binary("mul", a, b), factors, constant("i64", 1))
            )
        self.put(self.frame, TIMES, constant("i64", 0))

    def require(self, condition: Value, code: str) -> None:
        with self.unless(condition):
            self.do(f"ret i32 {_NUMBERS[code]}")

    def refuse_negative(self, number: Value) -> None:
        self.require(self.compare("icmp sge", number, 0), "NEGATIVE")

    def check_guards(self, guards: Guards, shapes: dict[int, list[Value]]) -> None:
        """What a front end assumed of the sizes. In Python, other sizes would get another trace."""
        sizes: dict[str, _Integer] = {}
        for argument, axis, name in guards.axes:
            first = sizes.setdefault(name, _Integer(self, shapes[argument][axis]))
            self.require(self.compare("icmp eq", first.value, shapes[argument][axis]), "OTHER_SIZES")
        for (size, test), answer in guards.answers.items():
            holds, fails = ("eq", "ne") if test is operator.eq else ("sge", "slt")
            condition = self.compare(f"icmp {holds if answer else fails}", value_of(size, sizes).value, 0)
            self.require(condition, "OTHER_SIZES")

    def word(self, array: Value, index: int) -> Value:
        return memory.element_at(self, "i64", array, constant("i64", index))

    def put(self, array: Value, index: int, value: Value) -> None:
        memory.store(self, value, self.word(array, index))

    def measure(self, threads: Value) -> None:
        self.put(self.frame, THREAD_LIMIT, threads)
        code = self.get("i32", f"call i32 @measure_for_c({self.frame})")
        with self.unless(self.compare("icmp eq", code, 0)):
            self.do(f"ret {code}")

    def definition(self, suffix: str, parameters: list[Value], result: Value) -> str:
        head = f"define i32 @$name{suffix}({', '.join(map(str, parameters))}) #0"
        return f"{head} {{\n{self.body()}\n  ret {result}\n}}"


def _main(interface: Interface) -> str:
    w, threads = _CFunction(interface), Value("i32", "%threads")
    w.refuse_negative(threads)
    planned = constant("i64", interface.manifest.threads)
    w.measure(w.select(w.compare("icmp eq", threads, 0), planned, w.resize(threads, "i64")))

    results = [Value("ptr", f"%result{number}") for number in range(len(interface.result_shapes))]
    arguments = [
        Value("ptr", f"@bound.{index}" if index in interface.bound else f"%argument{index}")
        for index in range(len(interface.arguments))
    ]
    pointers = w.get_on_entry("ptr", f"alloca [{len(arguments) + len(results) + 1} x ptr]")
    for index, pointer in enumerate((*arguments, *results)):
        w.put(pointers, index, pointer)
    code = w.get(
        "i32", f"call i32 @run_for_c({w.frame}, {pointers}, {w.word(pointers, len(arguments + results))})"
    )
    inputs = [value for index, sizes in w.sizes.items() for value in (arguments[index], *sizes)]
    return w.definition("", [*inputs, *results, threads], code)


def _shapes(interface: Interface) -> str:
    w = _CFunction(interface)
    w.measure(constant("i64", 1))
    shapes = {number: Value("ptr", f"%shape{number}") for number in interface.dynamic_results()}
    for number, shape in shapes.items():
        for axis, slot in enumerate(interface.manifest.results[number][1]):
            w.put(shape, axis, memory.load(w, "i64", w.word(w.frame, slot)))
    sizes = [size for sizes in w.sizes.values() for size in sizes]
    return w.definition("_shapes", [*sizes, *shapes.values()], constant("i32", 0))
