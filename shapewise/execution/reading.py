"""From a file, text or a module to a verified program of `sw` ops or of loops."""

import os

from xdsl.dialects.builtin import ModuleOp

from shapewise.dialects.signature import functions
from shapewise.source import new_context, verify_program
from shapewise.source.parser import parse_module
from shapewise.source.text import load_text
from shapewise.source.verifier import is_linalg, verify_ops


def read_program(source: str | os.PathLike[str] | ModuleOp) -> ModuleOp:
    """linalg is converted, in a copy."""
    module = source if isinstance(source, ModuleOp) else parse_module(new_context(), *load_text(source))
    if any(map(is_linalg, functions(module))):
        from shapewise.linalg.convert import from_linalg

        verify_ops(module)
        from_linalg(module := module.clone() if module is source else module)
    verify_program(module)
    return module
