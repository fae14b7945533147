"""LLVM text to object code, and object code into this process."""

import itertools
import os
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from xdsl.dialects.builtin import ModuleOp

from shapewise.dialects.errors import error_at
from shapewise.dialects.signature import LOOPS, entry_function
from shapewise.machine.target import Target, host_cpu_name, runnable_targets

LOCK = llvm.ffi.lib._lock._lock
"""Held while compiling, and across a fork, so that a child never inherits a compile half done.

It is llvmlite's own, because its objects also take that whenever, and in whichever thread, they are freed.
"""
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_library_numbers = itertools.count()


@cache
def _machine(architecture: str, cpu: str, features: tuple[str, ...]) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    triple = llvm.get_process_triple()
    if not triple.replace("arm64", "aarch64").startswith(architecture):
        triple = f"{architecture}-unknown-linux-gnu"
    wanted = ",".join(f"+{feature}" for feature in features)
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, wanted, opt=2, reloc="pic", codemodel="small"
    )


def tuning_cpu(target: Target) -> str:
    """The CPU whose timings guide instruction scheduling."""
    return host_cpu_name() if target.name == runnable_targets()[0] else target.cpu


def _for_target(text: str, target: Target) -> str:
    """The text with its machine named in it, so that other LLVM tools compile it the same way."""
    machine = _machine(target.architecture, target.cpu, target.features)
    features = ",".join(f"+{feature}" for feature in target.features)
    attributes = (
        f'"target-cpu"="{target.cpu}" "target-features"="{features}" "tune-cpu"="{tuning_cpu(target)}"'
        ' "min-legal-vector-width"="512" "no-builtins" nounwind'
    )
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"'
    return f"{header}\n\n{text}\nattributes #0 = {{ {attributes} }}\n"


def _optimized(text: str, target: Target) -> tuple[Any, Any]:
    machine = _machine(target.architecture, target.cpu, target.features)
    # A context of its own frees the module's types and constants with it.
    module = llvm.parse_assembly(_for_target(text, target), llvm.create_context())
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    # The kernels are vectorised and unrolled already.
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    (passes := builder.getModulePassManager()).run(module, builder)
    # llvmlite never frees a pass manager, which would cost 90 kB a compile.
    llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
    passes.detach()
    return machine, module


def object_code(text: str, target: Target) -> bytes:
    with LOCK:
        machine, module = _optimized(text, target)
        return bytes(machine.emit_object(module))


def _emitted(module: ModuleOp, target: Target) -> str:
    from shapewise.lowering.llvm.module import emit_module

    function = entry_function(module)
    if LOOPS not in function.attributes:
        raise error_at(function, "only loops become LLVM; run sw-pipeline first")
    return emit_module(function, target)[0]


def llvm_text(module: ModuleOp, target: Target) -> str:
    return _for_target(_emitted(module, target), target)


def assembly_text(module: ModuleOp, target: Target) -> str:
    with LOCK:
        machine, optimized = _optimized(_emitted(module, target), target)
        return str(machine.emit_assembly(optimized))


@cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


def load(code: bytes, *symbols: str) -> Any:
    """Link object code. The result maps each symbol to its address, and unloads the code when dropped."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    with LOCK:
        return builder.link(_engine(), f"library{next(_library_numbers)}")
