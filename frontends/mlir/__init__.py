"""The front end for IR as text: reading it into a verified module."""

import os
from functools import partial
from pkgutil import resolve_name

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from shapewise.mlir.parser import parse_module
from shapewise.mlir.text import load_text
from shapewise.passes.verifier import verify_program

__all__ = ["new_context", "read_module", "verify_program"]

_DIALECTS = {
    "builtin": "xdsl.dialects.builtin:Builtin",
    "func": "xdsl.dialects.func:Func",
    "arith": "xdsl.dialects.arith:Arith",
    "scf": "xdsl.dialects.scf:Scf",
    "memref": "xdsl.dialects.memref:MemRef",
    "math": "xdsl.dialects.math:Math",
    "tensor": "xdsl.dialects.tensor:Tensor",
    "cf": "xdsl.dialects.cf:Cf",
    "linalg": "shapewise.mlir.linalg_syntax:LINALG",
    "sw": "shapewise.dialects.sw:SW",
    "tile": "shapewise.dialects.tile.dialect:TILE",
    "simd": "shapewise.dialects.simd:SIMD",
}


def new_context() -> Context:
    """The dialects of a program at any stage. Each is imported when the parser first meets it."""
    context = Context()
    for name, place in _DIALECTS.items():
        context.register_dialect(name, partial(resolve_name, place))
    return context


def read_module(source: str | os.PathLike[str]) -> ModuleOp:
    """Parse and verify a file, or IR text. Every op knows its line, and every argument its name."""
    module = parse_module(new_context(), *load_text(source))
    verify_program(module)
    return module
