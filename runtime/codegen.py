"""From a lowered function to LLVM text, assembly, or object code through the cache."""

from collections.abc import Callable

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from shapewise.dialects.errors import ShapewiseError, error_at
from shapewise.dialects.signature import LOOPS, entry_function
from shapewise.lowering.llvm.manifest import Manifest
from shapewise.machine import host
from shapewise.machine.target import Target, runnable_targets
from shapewise.runtime import jit
from shapewise.runtime.cache import cached
from shapewise.runtime.native import NativeCode


def _emit(function: FuncOp, target: Target) -> tuple[str, Manifest]:
    from shapewise.lowering.llvm.module import emit_module  # late, since a warm run needs no emitter

    if LOOPS not in function.attributes:
        raise error_at(function, "only loops become LLVM; run sw-pipeline first")
    return emit_module(function, target)


def llvm_text(module: ModuleOp, target: Target) -> str:
    return jit.for_target(_emit(entry_function(module), target)[0], target)


def assembly_text(module: ModuleOp, target: Target) -> str:
    return jit.assembly(_emit(entry_function(module), target)[0], target)


def native_code(ir_text: str, lowered: Callable[[], FuncOp], target: Target) -> NativeCode:
    """`ir_text` must determine `lowered()`, which is only called if the cache does not have its code."""
    if not host.is_posix():
        raise ShapewiseError("the native backend runs on Linux and macOS; here, use WSL or the numpy backend")
    if target.name not in (runnable := runnable_targets()):
        raise ShapewiseError(f"this CPU cannot run target {target.name}; it runs {', '.join(runnable)}")

    def build() -> bytes:
        text, manifest = _emit(lowered(), target)
        return manifest.to_json() + b"\0" + jit.object_code(text, target)

    machine = target.features, jit.tuning_cpu(target), target.l1_bytes, target.l2_bytes, target.l3_bytes
    manifest, code = cached([ir_text, repr(machine), repr(target.profile)], build).split(b"\0", 1)
    return NativeCode(Manifest.from_json(manifest), code)
