"""Loading the persistent thread pool of pool.ll."""

import ctypes
import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from string import Template

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.machine.target import find_target
from shapewise.runtime import jit
from shapewise.runtime.cache import cached

# Long enough to bridge the Python between two calls; then a worker sleeps and uses no CPU.
_SPIN_NANOSECONDS = 300_000

Call = Callable[[int, tuple[Array, ...]], int]


def pool_call() -> Call:
    """The function that runs a frame on a tuple of arrays, without the GIL."""
    with jit.LOCK:
        return _load()


@cache
def _load() -> Call:
    _check_object_layout()
    target = find_target()
    text = Template(Path(__file__).with_suffix(".ll").read_text()).substitute(
        monotonic_clock=time.CLOCK_MONOTONIC,
        spin_nanoseconds=_SPIN_NANOSECONDS,
        pause="pause" if target.architecture == "x86_64" else "yield",
        object_header=object.__basicsize__,
        tuple_header=tuple.__basicsize__,
    )
    library = jit.load(cached([text, target.name], lambda: jit.object_code(text, target)), "call", "reset")
    # Workers may be running this code while Python exits, so it is never unloaded.
    library.detach()
    reset = ctypes.CFUNCTYPE(None)(library["reset"])
    reset()
    os.register_at_fork(after_in_child=reset)
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)(library["call"])


def _check_object_layout() -> None:
    """pool.ll reads tuples and arrays directly, as their C macros do."""
    array = np.zeros(1)
    holder = (array,)
    item = ctypes.c_void_p.from_address(id(holder) + tuple.__basicsize__).value
    data = ctypes.c_void_p.from_address(id(array) + object.__basicsize__).value
    if (item, data) != (id(array), array.ctypes.data):
        raise ShapewiseError("the native back end needs CPython and NumPy 2")
