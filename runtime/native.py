"""Running native code. All that depends on shapes is done once, in `bind`; a call only passes pointers."""

import ctypes
import hashlib
import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import starmap
from typing import NamedTuple

import numpy as np

from shapewise.dialects.elements import ELEMENTS, Array
from shapewise.dialects.errors import ShapewiseError, fill_message
from shapewise.lowering.llvm.manifest import ALIGNMENT, ARENA_BYTES, ENTRY, THREAD_LIMIT, TIMES, Manifest
from shapewise.machine.memory import aligned_bytes, require_memory
from shapewise.runtime.jit import Library
from shapewise.runtime.pool import the_pool
from shapewise.runtime.results import LARGE_BYTES, empty_result

KEPT_ARENA_BYTES = 128 << 20  # a larger arena is given back after its call
_MEASURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class KernelTime(NamedTuple):
    name: str
    location: str
    seconds: float


class _Arenas(threading.local):
    """Each Python thread keeps its arena, since fresh pages cost more than small kernels."""

    arena: Array = np.empty(0, np.uint8)


arenas = _Arenas()


class NativeCode:
    def __init__(self, manifest: Manifest, object_code: bytes) -> None:
        self.manifest, self.library = manifest, Library(object_code, "measure", "run", "addresses")
        self.measure = _MEASURE(self.library.addresses["measure"])
        self.digest = hashlib.sha256(object_code).hexdigest()
        self.threads_prepared = 1
        if os.environ.get("SHAPEWISE_PERF_MAP"):
            self._tell_perf()

    def bind(self, arrays: Sequence[Array], threads: int) -> "Launch":
        return Launch(self, arrays, threads)

    def failure(self, status: int, report: Sequence[int]) -> ShapewiseError:
        message, location = self.manifest.checks[status - 1]
        return ShapewiseError(fill_message(message, report), location)

    def _tell_perf(self) -> None:
        """Linux's perf looks in this file for the names of code that no binary holds."""
        names = self.manifest.symbols
        bounds = (ctypes.c_uint64 * (len(names) + 1)).from_address(self.library.addresses["addresses"])[:]
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        with suppress(OSError), open(os.open(f"/tmp/perf-{os.getpid()}.map", flags, 0o600), "w") as file:
            file.writelines(
                f"{at:x} {end - at:x} {name}\n" for name, at, end in zip(names, bounds, bounds[1:])
            )


class Launch:
    """Native code, ready for any arrays with the shapes and strides of the ones that it was made from."""

    def __init__(self, code: NativeCode, arrays: Sequence[Array], threads: int) -> None:
        manifest, pool = code.manifest, the_pool()
        self._code, self._call = code, pool.call
        self._frame = frame = (ctypes.c_int64 * manifest.slots)()
        self._address = ctypes.addressof(frame)
        frame[ENTRY], frame[THREAD_LIMIT] = code.library.addresses["run"], threads
        for argument, is_stride, axis, slot in manifest.extents:
            array = arrays[argument]
            frame[slot] = array.strides[axis] // array.itemsize if is_stride else array.shape[axis]
        if status := code.measure(frame, report := (ctypes.c_int64 * 4)()):
            raise code.failure(status, list(report))

        self._results = [
            (tuple(frame[slot] for slot in slots), ELEMENTS[element].dtype)
            for element, slots in manifest.results
        ]
        self.arena_bytes = frame[ARENA_BYTES] % 2**64
        result_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._results)
        require_memory(self.arena_bytes + result_bytes, "this call")
        self._empty: Callable[..., Array] = np.empty if result_bytes < LARGE_BYTES else empty_result
        if threads > code.threads_prepared:
            pool.prepare(min(threads, manifest.threads))
            code.threads_prepared = threads

    def __call__(self, arrays: tuple[Array, ...], frame: int = 0) -> list[Array]:
        arena = arenas.arena
        try:
            if len(arena) < self.arena_bytes:
                arena = aligned_bytes(self.arena_bytes)
                if self.arena_bytes <= KEPT_ARENA_BYTES:
                    arenas.arena = arena
            results = [*starmap(self._empty, self._results)]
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
        return [KernelTime(name, place, time / 1e9) for (name, place), time in zip(kernels, times) if time]
