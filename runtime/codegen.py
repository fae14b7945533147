"""From a lowered function to LLVM text, assembly, or object code through the cache."""

import json
import os
from collections.abc import Callable, Sequence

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

    if LOOPS not in function.attributes or any(op.name == "tile.grid" for op in function.walk()):
        raise error_at(function, "only loops become LLVM; run sw-pipeline first")
    return emit_module(function, target)


def llvm_text(module: ModuleOp, target: Target) -> str:
    return jit.for_target(_emit(entry_function(module), target)[0], target)


def assembly_text(module: ModuleOp, target: Target) -> str:
    return jit.assembly(_emit(entry_function(module), target)[0], target)


def native_code(
    key: str, lowered: Callable[[], FuncOp], target: Target, places: Sequence[str] = ()
) -> NativeCode:
    """`key` must determine `lowered()`, which is only called if the cache does not have its code.

    Only its ops' locations may differ. They are `places`, which take the place of those in the cache.
    """
    if not host.is_posix():
        raise ShapewiseError("the native backend needs a POSIX system, and is tested only on Linux")
    if target.name not in (runnable := runnable_targets()):
        raise ShapewiseError(f"this CPU cannot run target {target.name}; it runs {', '.join(runnable)}")

    def build() -> bytes:
        text, manifest = _emit(lowered(), target)
        return b"\0".join([manifest.to_json(), json.dumps(places).encode(), jit.object_code(text, target)])

    machine = target.features, jit.tuning_cpu(target), target.l1_bytes, target.l2_bytes, target.l3_bytes
    named = places if os.environ.get("SHAPEWISE_PERF_MAP") else ()  # the symbols hold files and lines
    text, stored, code = cached([key, repr((machine, target.profile, named))], build).split(b"\0", 2)
    manifest, moved = Manifest.from_json(text), dict(zip(json.loads(stored), places))
    for sites in (manifest.checks, manifest.kernels):
        sites[:] = [(what, moved.get(place, place)) for what, place in sites]
    return NativeCode(manifest, code)
