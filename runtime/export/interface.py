"""The C functions of an export: what both its object file and its header must agree on."""

import ctypes
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shapewise.dialects.elements import ELEMENTS, Array, Element
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.signature import Argument
from shapewise.dialects.sizes import UNKNOWN, Shape
from shapewise.dialects.symbols import Guards
from shapewise.lowering.llvm.manifest import Manifest
from shapewise.machine.host import is_posix
from shapewise.machine.target import Target

CODES = {
    "OK": "success",
    "NEGATIVE": "a size or the number of threads is negative",
    "OUT_OF_MEMORY": "out of memory",
    "OTHER_SIZES": "the source takes another course at these sizes than at those that it was exported with",
}
"""The return codes from 0 up. Those of the program's own checks follow."""

# The keywords of C and C++, and the lower-case macros of their compilers and usual headers.
_RESERVED = re.compile(
    r"""_.*|.*_t|.*_cast|co_\w+|const(eval|expr|init)?|(and|or|xor|not)(_eq)?|bit(and|or)|align(as|of)
    |asm|auto|bool|break|case|catch|char|class|compl|complex|concept|continue|decltype|default|delete|do|double
    |else|enum|errno|explicit|export|extern|false|float|for|friend|goto|if|imaginary|inline|int|linux|long|main
    |mutable|namespace|new|noexcept|noreturn|nullptr|operator|private|protected|public|register|requires
    |restrict|return|short|signed|sizeof|static|static_assert|std|std(in|out|err)|struct|switch|template|this
    |thread_local|throw|true|try|typedef|typeid|typename|typeof(_unqual)?|union|unix|unsigned|using|virtual
    |void|volatile|while|NULL|EOF""",
    re.VERBOSE,
)


def check_name(name: str) -> None:
    if not (name.isascii() and name.isidentifier()):
        raise ShapewiseError(f"the name {name!r} is no C identifier; use letters, digits and _")
    if _RESERVED.fullmatch(name) or (is_posix() and hasattr(ctypes.CDLL(None), name)):
        raise ShapewiseError(f"the name {name!r} is taken by C, C++ or their libraries")


class Parameter(NamedTuple):
    name: str
    """Unescaped."""
    element: Element
    shape: Shape
    is_written: bool


@dataclass(frozen=True)
class Interface:
    name: str
    target: Target
    arguments: Sequence[Argument]
    bound: Mapping[int, Array]
    """By argument, as the code reads them."""
    result_shapes: Sequence[Shape]
    manifest: Manifest
    guards: Guards

    def inputs(self) -> dict[int, Parameter]:
        return {
            index: Parameter(argument.name, argument.element, argument.shape, argument.is_updated)
            for index, argument in enumerate(self.arguments)
            if index not in self.bound
        }

    def results(self) -> list[Parameter]:
        return [
            Parameter(f"result{number}", ELEMENTS[element], shape, True)
            for number, ((element, _), shape) in enumerate(zip(self.manifest.results, self.result_shapes))
        ]

    def dynamic_results(self) -> list[int]:
        return [number for number, shape in enumerate(self.result_shapes) if UNKNOWN in shape]


def dynamic_axes(parameter: Parameter) -> Iterator[int]:
    """Each has an int64_t after the parameter's pointer."""
    return (axis for axis, size in enumerate(parameter.shape) if size is UNKNOWN)


def escaped(name: str, taken: set[str]) -> str:
    """A parameter's name as a new C identifier. One in capitals could be a macro."""
    name = re.sub(r"[^a-zA-Z0-9]", "_", name)
    if not name[:1].islower() or _RESERVED.fullmatch(name):
        name = f"arg_{name.strip('_')}"
    while name in taken:
        name += "_"
    taken.add(name)
    return name
