"""The persistent thread pool of pool.ll: its text for a target, and this process's instance."""

import ctypes
import os
from functools import cache
from pathlib import Path
from string import Template

import numpy as np

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.plan import MAX_THREADS
from shapewise.lowering.llvm import manifest
from shapewise.machine.host import LLVM_LOCK, process_cpus
from shapewise.machine.target import Target, find_target
from shapewise.runtime import jit
from shapewise.runtime.cache import cached

_FOLDER = Path(__file__).parent


def pool_text(target: Target, linkage: str = "", prefix: str = "") -> str:
    """`linkage` and `prefix` are those of its entries: `parallel`, `reset` and `start_workers`."""
    system = "darwin" if "darwin" in jit.triple_of(target) else "linux"
    text = "\n".join((_FOLDER / f"{name}.ll").read_text() for name in ("pool", system, target.architecture))
    return Template(text).substitute(
        linkage=linkage,
        prefix=prefix,
        max_threads=MAX_THREADS,
        THREAD_LIMIT=manifest.THREAD_LIMIT,
        TIMES=manifest.TIMES,
        SCRATCH=manifest.SCRATCH,
    )


class Pool:
    def __init__(self) -> None:
        _check_object_layout()
        target = find_target()
        text = pool_text(target) + Template((_FOLDER / "from_python.ll").read_text()).substitute(
            object_header=object.__basicsize__, tuple_header=tuple.__basicsize__
        )
        code = cached([text, target.name], lambda: jit.object_code(text, target))
        library = jit.Library(code, "call", "reset", "start_workers")
        # Workers may be running this code while Python exits, so it is never unloaded.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
        addresses = library.addresses
        os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(addresses["reset"]))
        self.call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)(addresses["call"])
        """Runs a frame on a tuple of arrays, without the GIL."""
        self._start_workers = ctypes.CFUNCTYPE(None, ctypes.c_int64)(addresses["start_workers"])

    def prepare(self, threads: int) -> None:
        """Workers inherit the affinity of their first caller. If that is narrow, start them wide now."""
        if (
            threads > 1
            and hasattr(os, "sched_getaffinity")
            and (own := os.sched_getaffinity(0)) != process_cpus()
        ):
            try:
                os.sched_setaffinity(0, process_cpus())
                self._start_workers(threads - 1)
            finally:
                os.sched_setaffinity(0, own)


_load = cache(Pool)


def the_pool() -> Pool:
    with LLVM_LOCK:
        return _load()


def _check_object_layout() -> None:
    """from_python.ll reads tuples and arrays directly, as their C macros do."""
    array = np.zeros(1)
    holder = (array,)
    item = ctypes.c_void_p.from_address(id(holder) + tuple.__basicsize__).value
    data = ctypes.c_void_p.from_address(id(array) + object.__basicsize__).value
    if (item, data) != (id(array), array.ctypes.data):
        raise ShapewiseError("the native back end needs CPython and NumPy 2")
