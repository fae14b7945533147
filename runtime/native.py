"""Running native code. All that depends on shapes is done once, in `bind`; a call only passes pointers."""

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from xdsl.dialects.func import FuncOp

from shapewise.dialects.elements import ELEMENTS, Array
from shapewise.dialects.errors import ShapewiseError, fill_message
from shapewise.dialects.panels import aligned_bytes, round_up
from shapewise.lowering.llvm.manifest import ALIGNMENT, ENTRY, SCRATCH, THREAD_LIMIT, TIMES, Manifest
from shapewise.machine.memory import require_memory
from shapewise.machine.target import Target, runnable_targets
from shapewise.runtime import jit
from shapewise.runtime.cache import cached
from shapewise.runtime.pool import pool_call

_KEPT_ARENA_BYTES = 128 << 20  # a larger arena is given back after its call
_MEASURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class KernelTime(NamedTuple):
    name: str
    location: str
    seconds: float


class _Arenas(threading.local):
    """Each Python thread keeps its arena, since fresh pages cost more than small kernels."""

    arena: Array = np.empty(0, np.uint8)


_arenas = _Arenas()


class NativeCode:
    def __init__(self, ir_text: str, lowered: Callable[[], FuncOp], target: Target) -> None:
        """`ir_text` must determine `lowered()`, which is only called if the cache does not have its code."""
        if target.name not in runnable_targets():
            raise ShapewiseError(
                f"this CPU cannot run target {target.name}; it runs {', '.join(runnable_targets())}"
            )

        def build() -> bytes:
            from shapewise.lowering.llvm.module import emit_module

            text, manifest = emit_module(lowered(), target)
            return manifest.to_json() + b"\0" + jit.object_code(text, target)

        key = [ir_text, target.name, jit.tuning_cpu(target), str(target.l1_bytes)]
        manifest, code = cached(key, build).split(b"\0", 1)
        self.manifest = Manifest.from_json(manifest)
        self.library = jit.load(code, "measure", "run")
        self.measure = _MEASURE(self.library["measure"])

    def bind(self, arrays: Sequence[Array], threads: int) -> "Launch":
        return Launch(self, arrays, threads)

    def failure(self, status: int, report: Sequence[int]) -> ShapewiseError:
        message, location = self.manifest.checks[status - 1]
        return ShapewiseError(fill_message(message, report), location)


class Launch:
    """Native code, ready for any arrays with the shapes and strides of the ones that it was made from."""

    def __init__(self, code: NativeCode, arrays: Sequence[Array], threads: int) -> None:
        self._code, self._call, manifest = code, pool_call(), code.manifest
        self._frame = frame = (ctypes.c_int64 * manifest.slots)()
        self._address = ctypes.addressof(frame)
        frame[ENTRY], frame[THREAD_LIMIT] = code.library["run"], threads
        for argument, kind, axis, slot in manifest.extents:
            array = arrays[argument]
            frame[slot] = array.shape[axis] if kind == "dim" else array.strides[axis] // array.itemsize
        if status := code.measure(frame, report := (ctypes.c_int64 * 4)()):
            raise code.failure(status, list(report))

        results = sorted((b for b in manifest.buffers if b.result is not None), key=lambda b: b.result or 0)
        self._results = [
            (tuple(frame[slot] for slot in b.size_slots), ELEMENTS[b.element].dtype) for b in results
        ]
        frame[SCRATCH] = self._place_temporaries(manifest)
        self._arena_bytes = frame[SCRATCH] + manifest.scratch_bytes * min(threads, manifest.threads)
        result_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._results)
        require_memory(self._arena_bytes + result_bytes, "this call")

    def _place_temporaries(self, manifest: Manifest) -> int:
        """First fit among the buffers still in use. Returns where the last ends."""
        live: list[tuple[int, int, int]] = []
        top = ALIGNMENT  # the head of the arena reports a failed check
        for buffer in sorted(manifest.buffers, key=lambda buffer: buffer.first_use):
            shape = [self._frame[slot] for slot in buffer.size_slots]
            if min(shape, default=0) < 0:
                raise ShapewiseError(f"a buffer would have the shape {shape}")
            if buffer.result is None:
                size, start = round_up(math.prod(shape) * ELEMENTS[buffer.element].size, ALIGNMENT), ALIGNMENT
                live = sorted(entry for entry in live if entry[2] >= buffer.first_use)
                for taken, end, _ in live:
                    start = max(start, end) if start + size > taken else start
                live.append((start, start + size, buffer.last_use))
                require_memory(top := max(top, start + size), "this call")
                self._frame[buffer.offset_slot] = start
        return top

    def __call__(self, arrays: tuple[Array, ...], frame: int = 0) -> list[Array]:
        arena = _arenas.arena
        try:
            if len(arena) < self._arena_bytes:
                arena = aligned_bytes(self._arena_bytes)
                if self._arena_bytes <= _KEPT_ARENA_BYTES:
                    _arenas.arena = arena
            results = [np.empty(shape, dtype) for shape, dtype in self._results]
        except MemoryError as error:
            raise ShapewiseError(f"out of memory: {error}") from None
        if status := self._call(frame or self._address, (*arrays, *results, arena)):
            raise self._code.failure(status, arena[:ALIGNMENT].view(np.int64).tolist())
        return results

    def profile(self, arrays: tuple[Array, ...]) -> list[KernelTime]:
        kernels = self._code.manifest.kernels
        frame, times = type(self._frame).from_buffer_copy(self._frame), (ctypes.c_int64 * len(kernels))()
        frame[TIMES] = ctypes.addressof(times)
        self(arrays, ctypes.addressof(frame))
        return [KernelTime(name, location, time / 1e9) for (name, location), time in zip(kernels, times)]
