"""Native code in its process: where it is linked, its floating-point mode, and systems that cannot run it."""

import ctypes
import ctypes.util
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from built_loops import WAYS, built, run_built
from front_door import example
from support import run_python

import shapewise as sw
from shapewise.lowering.loops.buffers import temporary
from shapewise.machine.host import architecture

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's address space, libm or perf")


@on_linux
def test_code_stays_near_its_constants_whatever_pages_are_free(tmp_path):
    """llvm/llvm-project #71963"""
    run_python(
        """
        import mmap, numpy as np, shapewise as sw

        def attend(head_size):
            q = np.ones((1, 2, 9, head_size), np.float32)
            assert np.allclose(sw.attention(q, q, q), 1)

        attend(16)
        weights, pages = np.empty(3 << 30, np.uint8), []
        for _ in range(30_000):  # fill the gaps above the array
            page = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE)
            if np.frombuffer(page, np.uint8).ctypes.data < weights.ctypes.data:
                break
            pages.append(page)
        del pages[:1]  # one free page is left above the array
        attend(24)
        """,
        SHAPEWISE_CACHE_DIR=str(tmp_path),
    )


def test_without_posix_all_but_native_code_works():
    run_python(f"""
        import mmap, os, sys, numpy, logging, random, concurrent.futures.thread, pytest
        del os.register_at_fork, os.geteuid, os.sysconf, os.sched_getaffinity, os.fork
        del mmap.MAP_PRIVATE, mmap.MAP_ANONYMOUS
        sys.modules["resource"] = None
        import shapewise as sw
        from shapewise.cli.main import main
        from shapewise.machine.memory import require_memory

        path = {str(example("tiny_mha"))!r}
        assert main(["opt", path, "-p", "sw-pipeline", "-t", "asm"]) == main(["explain", path]) == 0
        assert main(["run", path, "--check", "--backend", "numpy"]) == 0
        assert main(["run", {str(example("huge_stride"))!r}, "--check", "--backend", "numpy"]) == 0
        require_memory(100 << 20, "this")
        with pytest.raises(sw.ShapewiseError, match="needs a POSIX system"):
            sw.matmul(*numpy.ones((2, 3, 3), "f"))
    """)


@contextmanager
def callers_mode(bits):
    """Sets bits of this thread's MXCSR or FPCR, and checks that they are still so at the end."""
    libm, saved, now = ctypes.CDLL(ctypes.util.find_library("m")), *((ctypes.c_uint32 * 8)() for _ in "ab")
    word = 7 if architecture() == "x86_64" else 0
    libm.fegetenv(saved), libm.fegetenv(now)
    now[word] = wanted = now[word] | bits
    libm.fesetenv(now)
    try:
        yield
        libm.fegetenv(now)
    finally:
        libm.fesetenv(saved)
    assert now[word] >> 6 == wanted >> 6  # the low bits are x86's exception flags


# Flushing of results and operands, and rounding toward zero.
MODES = {"x86_64": (0, 0x8040, 0x6000), "aarch64": (0, 1 << 24, 3 << 22)}[architecture()]


@on_linux
@pytest.mark.parametrize("bits", MODES)
def test_every_thread_keeps_subnormal_results_and_rounds_to_nearest(bits):
    x = np.tile(np.float32([1e-20, 0.1, 1e-40, 3.3]), 1 << 16)
    wanted = (x * x).tobytes()

    def square(b, source):
        out = temporary(b, source.shape)
        with b.parallel("square", (len(x) // b.lanes,), 3, 1 << 10) as (i,):
            out.store(i * b.lanes, source.load(i * b.lanes) * source.load(i * b.lanes))
        return [out]

    program = sw.compile(built(square, [x]), threads=3)
    program(x)
    with callers_mode(bits):
        results = [program(x).tobytes() for _ in range(20)]
    assert set(results) == {wanted}


@pytest.mark.parametrize("way", WAYS)
def test_subnormal_halves_are_not_flushed(way):
    x = np.arange(2048, dtype=np.uint16).view(np.float16)

    def there_and_back(b, source):
        wide, narrow = temporary(b, source.shape), temporary(b, source.shape, source.element)
        with b.parallel("convert", (len(x) // b.lanes,), 1, 1) as (i,):
            wide.store(i * b.lanes, source.load(i * b.lanes))
            narrow.store(i * b.lanes, source.load(i * b.lanes) * 0.5)
        return [wide, narrow]

    wide, narrow = run_built(way, there_and_back, x)
    assert wide.tobytes() == np.float32(x).tobytes() and narrow.tobytes() == (x / 2).tobytes()


@on_linux
def test_perf_is_told_each_kernels_name_and_extent(monkeypatch):
    monkeypatch.setenv("SHAPEWISE_PERF_MAP", "1")
    program, path = sw.compile(example("tiny_mha")), Path(f"/tmp/perf-{os.getpid()}.map")
    try:
        program(*(np.ones(argument.shape, np.float32) for argument in program.arguments))
        entries = [line.split() for line in path.read_text().splitlines()]
    finally:
        path.unlink()
    assert any(name.startswith("sw_attention.tiny_mha_mlir.10.") for *_, name in entries)
    assert all(0 < int(size, 16) < 1 << 20 for _, size, _ in entries)
