"""`sw.compile`: from a file, text or a module to a program."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.signature import Argument, functions
from shapewise.machine.memory import require_memory
from shapewise.mlir import new_context, verify_program
from shapewise.mlir.parser import parse_module
from shapewise.mlir.text import load_text
from shapewise.passes.planning.policies import PolicySpec, load_policy
from shapewise.passes.verifier import is_linalg, verify_ops
from shapewise.runtime.arguments import admit
from shapewise.runtime.calls.dispatch import Dispatcher
from shapewise.runtime.calls.program import Program
from shapewise.runtime.calls.variants import Variants


def read_program(source: str | os.PathLike[str] | ModuleOp) -> ModuleOp:
    """linalg is converted, in a copy."""
    module = source if isinstance(source, ModuleOp) else parse_module(new_context(), *load_text(source))
    if any(map(is_linalg, functions(module))):
        from shapewise.linalg.convert import from_linalg

        verify_ops(module)
        from_linalg(module := module.clone() if module is source else module)
    verify_program(module)
    return module


def _copied_constants(arguments: Sequence[Argument], constants: Mapping[str, Any]) -> dict[int, Array]:
    if not isinstance(constants, Mapping):
        raise ShapewiseError(
            f"constants must map argument names to arrays, not be a {type(constants).__name__}"
        )
    index_of, copies = {argument.name: i for i, argument in enumerate(arguments)}, {}
    for name, value in constants.items():
        if name not in index_of:
            raise ShapewiseError(unknown_name("argument", name, index_of))
        if (argument := arguments[index_of[name]]).is_updated:
            raise ShapewiseError(f"argument '{name}' is updated in place, so it cannot be a constant")
        require_memory((array := admit(argument, value)).nbytes, f"copying constant '{name}'")
        copies[index_of[name]] = np.array(array, order="C")
    return copies


def compile(
    path_or_text: str | os.PathLike[str] | ModuleOp,
    backend: str = "native",
    policy: PolicySpec = None,
    threads: int | None = None,
    constants: Mapping[str, Any] | None = None,
    target: str = "host",
) -> Program:
    """Read and verify IR from any stage. Its code is generated at the first call with each kind of shape."""
    policy = None if policy is None else load_policy(policy)  # first, since its file may define ops
    variants = Variants(read_program(path_or_text), backend, target)
    bound = _copied_constants(variants.arguments, {} if constants is None else constants)
    return Program(Dispatcher(variants, policy, threads, bound))
