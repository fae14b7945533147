"""LLVM text to object code, and object code into this process.

Every object of llvmlite's is made and freed under `LLVM_LOCK`.
"""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

from shapewise.machine.host import LLVM_LOCK, host_cpu_name
from shapewise.machine.target import Target, runnable_targets

_LIBRARIES_PER_ENGINE = 16
"""An engine keeps kilobytes of each library that it has unloaded, so it is retired after so many."""
_library_numbers = itertools.count()


@cache
def _machine(architecture: str, cpu: str, features: tuple[str, ...]) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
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


def triple_of(target: Target) -> str:
    with LLVM_LOCK:
        return str(_machine(target.architecture, target.cpu, target.features).triple)


def for_target(text: str, target: Target) -> str:
    """The text with its machine named in it, so that other LLVM tools compile it the same way."""
    features = ",".join(f"+{feature}" for feature in target.features)
    attributes = (
        f'"target-cpu"="{target.cpu}" "target-features"="{features}" "tune-cpu"="{tuning_cpu(target)}"'
        ' "min-legal-vector-width"="512" "no-builtins" nounwind'
        # An unaligned spill straddles two pages in some processes, and the kernel is then much slower.
        ' "stackrealign"'
    )
    with LLVM_LOCK:
        layout = str(_machine(target.architecture, target.cpu, target.features).target_data)
    header = f'target datalayout = "{layout}"\ntarget triple = "{triple_of(target)}"'
    return f"{header}\n\n{text}\nattributes #0 = {{ {attributes} }}\n"


@cache
def _passes() -> Any:
    """Kernels come vectorised, unrolled and hoisted, so a full pipeline would only double the compile time.

    One manager serves every module, since llvmlite never frees one.
    """
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    return passes


@contextmanager
def _optimized(text: str, target: Target) -> Iterator[tuple[Any, Any]]:
    machine = _machine(target.architecture, target.cpu, target.features)
    # A context of its own frees the module's types and constants with it.
    with llvm.create_context() as context, llvm.parse_assembly(for_target(text, target), context) as module:
        module.verify()
        with (
            llvm.create_pipeline_tuning_options() as options,
            llvm.create_pass_builder(machine, options) as builder,
        ):
            _passes().run(module, builder)
        yield machine, module


def object_code(text: str, target: Target) -> bytes:
    with LLVM_LOCK, _optimized(text, target) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    with LLVM_LOCK, _optimized(text, target) as (machine, module):
        return str(machine.emit_assembly(module))


@lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps code and constants together. The older linker may put them gigabytes apart, and abort.
    return llvm.create_lljit_compiler(use_jit_link=True)


class Library:
    """Linked object code, which is unloaded when this is dropped."""

    def __init__(self, code: bytes, *symbols: str) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        with LLVM_LOCK:
            number = next(_library_numbers)
            held = [_engine(number // _LIBRARIES_PER_ENGINE)]
            held.append(builder.link(held[0], f"library{number}"))
            self.addresses: dict[str, int] = {symbol: held[1][symbol] for symbol in symbols}
            weakref.finalize(self, _unload, held).atexit = False


def _unload(held: list[Any]) -> None:
    """The code, and then its engine if no other library holds it."""
    with LLVM_LOCK:
        held.pop().close()
        held.pop()
