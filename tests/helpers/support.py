"""Helpers for testing the executors: array layouts, plans, and the check against the reference."""

import ctypes
import gc
import mmap
import os
import subprocess
import sys
import textwrap
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import shapewise as sw
from shapewise.dialects.elements import ELEMENTS
from shapewise.lab.checking import check, named_outputs

EXECUTORS = ("native", "numpy")
BF16, FP8 = ELEMENTS["bf16"].dtype, ELEMENTS["f8E4M3FN"].dtype
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


def values(shape, element="f32", seed=0):
    """Normal floats, or integers over their type's whole range. `seed` may be a generator."""
    rng, element = np.random.default_rng(seed), ELEMENTS[element]
    if element.is_float:
        return rng.standard_normal(shape, np.float32).astype(element.dtype)
    return np.asarray(rng.integers(*element.limits, shape, element.dtype, endpoint=True))


def plan(kernel, fused=True, threads=1, **tiles):
    """A whole plan, as an attribute."""
    fields = "".join(f", {name} = {size}" for name, size in tiles.items())
    return f'plan = #sw.plan<fused = {str(fused).lower()}, threads = {threads}, kernel = "{kernel}"{fields}>'


def for_target(text, target):
    """The same program with its tiles sized for a target, whichever CPU then runs it."""
    return f'builtin.module attributes {{sw.target = "{target}"}} {{\n{text}}}\n'


def run_checked(program, inputs, place=np.array):
    """Call a program on `place(array)` of each input, and hold its outputs to the bounds of `--check`."""
    given = {argument.name: place(inputs[argument.name]) for argument in program.arguments}
    outputs = named_outputs(program.arguments, given, program(**given))
    assert_right(program.module, inputs, outputs)
    return outputs


def assert_right(module, inputs, outputs):
    failed = [str(comparison) for comparison in check(module, inputs, outputs) if not comparison.passed]
    assert not failed, f"{failed} for { ({name: np.shape(array) for name, array in inputs.items()}) }"


def run_both(text, **inputs):
    """The first result of each executor, already checked against the reference."""
    return [run_checked(sw.compile(text, backend), inputs)["result0"] for backend in EXECUTORS]


def _poisoned(shape, dtype):
    """All bits set: NaN in every float type."""
    return np.full((*shape, dtype.itemsize), 255, np.uint8).view(dtype)[..., 0]


def _sliced(array):
    return _poisoned([size + 3 for size in array.shape], array.dtype)[
        (*(slice(1, size + 1) for size in array.shape), ...)
    ]


def _stepped(array):
    return _poisoned([2 * size for size in array.shape], array.dtype)[
        (*[slice(0, None, 2)] * array.ndim, ...)
    ]


def _inner_axes_swapped(array):
    """As a model's heads arrive: [B, H, L, D] stored as [B, L, H, D]."""
    axes = (-3, -2) if array.ndim > 2 else (0, -1)
    return np.empty(array.swapaxes(*axes).shape, array.dtype).swapaxes(*axes) if array.ndim else array.copy()


LAYOUTS = {
    "dense": lambda array: np.empty(array.shape, array.dtype),
    "sliced": _sliced,
    "stepped": _stepped,
    "swapped": _inner_axes_swapped,
    "transposed": lambda array: np.empty(array.shape, array.dtype, order="F"),
    "reversed": lambda array: np.empty(array.shape, array.dtype)[
        (*[slice(None, None, -1)] * array.ndim, ...)
    ],
    "unaligned": lambda array: (
        np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    ),
}


def laid_out(array, layout):
    """The same values in other memory. Any gaps hold NaN."""
    copy = LAYOUTS[layout](array)
    copy[...] = array
    return copy


def untouched_memory(size):
    """Zero bytes that take memory only where they are written."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return np.frombuffer(memory, np.uint8)


def spread(array, axis, stride):
    """The same values with `stride` elements between neighbours on one axis."""
    rest = np.moveaxis(array, axis, 0)
    strides = (stride * array.itemsize, *np.empty_like(rest[0], order="C").strides)
    memory = untouched_memory(abs(strides[0]) * len(rest))
    start = max(0, -strides[0] * (len(rest) - 1))
    copy = np.ndarray(rest.shape, array.dtype, memory, start, strides)
    copy[...] = rest
    return np.moveaxis(copy, 0, axis)


def against_guard(array, end, writable=False):
    """The same values and strides, with an unreadable page beside the "first" or the "last" byte."""
    low, high = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    page = mmap.PAGESIZE
    inside = -(-(high - low) // page) * page
    memory = untouched_memory(inside + 2 * page)
    start = page + (inside - (high - low) if end == "last" else 0)
    memory[page : page + inside] = 255
    copy = np.ndarray(array.shape, array.dtype, memory, start + array.ctypes.data - low, array.strides)
    copy[...] = array
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    assert protect(memory.ctypes.data, len(memory), 0) == 0
    assert protect(memory.ctypes.data + page, inside, mmap.PROT_READ | mmap.PROT_WRITE * writable) == 0
    return copy


@contextmanager
def held_arrays():
    """Yields a function that gives the bytes of the arrays that were made since, and are still held."""

    def held():
        gc.collect()
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([arrays]).traces)

    tracemalloc.start()
    try:
        yield held
    finally:
        tracemalloc.stop()


def python_command(code):
    """A new interpreter that can import the tests and their helpers, and shows where it crashed."""
    folders = [str(path.parent) for path in Path(__file__).parents[1].glob("*/**/*.py")]
    preamble = f"import sys; sys.path[:0] = {sorted(set(folders))!r}\n"
    return [sys.executable, "-X", "faulthandler", "-c", preamble + textwrap.dedent(code)]


def run_python(code, **environment):
    """What the code prints in a new interpreter, which must exit cleanly."""
    done = subprocess.run(
        python_command(code), capture_output=True, text=True, timeout=1800, env=os.environ | environment
    )
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout
