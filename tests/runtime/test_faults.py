"""The runtime under threads, forks, signals and limits. The cache's faults are in test_cache.py."""

import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from front_door import one_op
from support import plan, run_python, values

import shapewise as sw
from shapewise.tracing import functions

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")

THREADED = one_op(
    "matmul",
    "?x64xf32",
    plan("blocked", threads=4, tile_rows=4, block_rows=16, block_columns=64),
    a="?x64xf32",
    b="64x64xf32",
)
A, B = (values(shape, "i4").astype(np.float32) for shape in ((512, 64), (64, 64)))
PRODUCT = (A.astype(int) @ B.astype(int)).astype(np.float32)


def is_right(program, rows=512):
    return np.array_equal(program(A[:rows], B), PRODUCT[:rows])


def threads_now():
    return set(os.listdir("/proc/self/task"))


def started_by(program):
    """The threads that a call starts."""
    before = threads_now()
    assert is_right(program)
    return threads_now() - before


def in_new_process(function, **environment):
    run_python(f"import test_faults; test_faults.{function.__name__}()", **environment)


def test_many_python_threads_compile_and_call_at_once():
    program, start = sw.compile(THREADED, threads=4), threading.Barrier(8)

    def work(number):
        start.wait()
        rows = range(number, 512, 8)
        return all(is_right(program, n) and is_right(sw.matmul, 100 + n % 20) for n in rows)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_an_error_in_one_thread_does_not_reach_another():
    q = values((1, 1, 4, 4))

    def work(length):
        for _ in range(300):
            with pytest.raises(sw.ShapewiseError, match=f"is {length},"):
                sw.attention(q, q, q, kv_lengths=np.array([length]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(5, 9)))


def fork_while_busy():
    program, stop = sw.compile(THREADED, threads=4), threading.Event()
    assert is_right(program)

    def keep_calling():
        while not stop.is_set():
            assert is_right(program)

    def keep_compiling():
        for size in range(2, 10**6):
            if stop.is_set():
                return
            sw.compile(one_op("softmax", f"{size}xf32", source=f"{size}xf32"))(values(size))

    with ThreadPoolExecutor(2) as pool:
        busy = [pool.submit(keep_calling), pool.submit(keep_compiling)]
        try:
            for _ in range(6):
                time.sleep(0.03)
                if (child := os.fork()) == 0:
                    signal.alarm(120)  # a hang becomes a failure
                    os._exit(not (len(started_by(program)) == 3 and is_right(sw.compile(THREADED))))
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
    assert [task.result() for task in busy] == [None, None]


def test_a_fork_after_use_and_during_it():
    """pytorch/pytorch #17199"""
    in_new_process(fork_while_busy)


def fork_while_llvm_frees():
    from llvmlite.binding import ffi

    programs, inside = [sw.compile(THREADED)], threading.Event()
    assert is_right(programs[0])

    def slowly():
        if threading.current_thread() is not threading.main_thread():
            inside.set()
            time.sleep(0.2)

    ffi.register_lock_callback(slowly, lambda: None)
    threading.Thread(target=lambda: (programs.clear(), gc.collect())).start()
    assert inside.wait(60)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(not is_right(sw.compile(THREADED)))
    assert os.waitpid(child, 0)[1] == 0


def test_a_fork_while_another_thread_frees_compiled_code():
    in_new_process(fork_while_llvm_frees)


def interrupt_again_and_again():
    program = sw.compile(THREADED, threads=4)
    is_right(
        sw.compile(THREADED.replace("tile_rows = 4", "tile_rows = 2"))
    )  # imports are not ours to interrupt
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    # The first fall within the compile, and the later ones within calls.
    for delay in (0.002, 0.01, 0.03, 0.06, 0.1, 0.2, 0.4, *[0.003] * 20):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay, 1)  # again, should a finalizer swallow it
            while True:
                assert is_right(program)
        signal.setitimer(signal.ITIMER_REAL, 0)
    with ThreadPoolExecutor(1) as pool:  # another thread would find any lock that was left held
        assert pool.submit(lambda: is_right(program) and is_right(sw.compile(THREADED))).result(600)


def test_ctrl_c_leaves_the_program_usable(tmp_path):
    in_new_process(interrupt_again_and_again, SHAPEWISE_CACHE_DIR=str(tmp_path))


def exit_in_the_middle_of_calls():
    program, running = sw.compile(THREADED, threads=4), threading.Event()

    def keep_calling():
        while is_right(program):
            running.set()

    threading.Thread(target=keep_calling, daemon=True).start()
    assert running.wait(600)


def test_exit_with_live_workers():
    in_new_process(exit_in_the_middle_of_calls)


def keep_to_the_thread_limits():
    everywhere = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(everywhere)})
    assert not started_by(sw.compile(THREADED))
    os.sched_setaffinity(0, everywhere)
    sw.set_num_threads(1)
    assert not started_by(sw.compile(THREADED))

    # Threads that were asked for must take turns on one CPU, and then sleep.
    os.sched_setaffinity(0, {min(everywhere)})
    workers = started_by(program := sw.compile(THREADED, threads=3))
    assert len(workers) == 2 and all(is_right(program) for _ in range(200))

    def activity():
        lines = [
            line for w in workers for line in Path(f"/proc/self/task/{w}/status").read_text().splitlines()
        ]
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    for _ in range(600):
        before = activity()
        time.sleep(0.2)
        if before == activity() and sum("sleeping" in line for line in before) == 2:
            break
    else:
        raise AssertionError(f"idle workers still run: {before}")
    assert is_right(program)


def test_thread_limits_and_idle_workers():
    in_new_process(keep_to_the_thread_limits)


def huge(*shape, dtype=np.float32):
    return np.broadcast_to(np.ones((), dtype), shape)


@pytest.mark.parametrize("backend", ["native", "numpy", "reference"])
def test_work_that_cannot_fit_is_refused_with_its_size(backend):
    program = sw.compile(one_op("matmul", "?x?xf32", a="?x1xf32", b="1x?xf32"), backend)
    with pytest.raises(sw.ShapewiseError, match=r"needs 40,000\.0 GB of memory"):
        program(huge(10**7, 1), huge(1, 10**6))
    with pytest.raises(sw.ShapewiseError, match=r"needs [\d,.]+ GB of memory"):
        program(huge(2**40, 1), huge(1, 2**40))
    assert program(huge(2, 1), huge(1, 3)).sum() == 6


def test_temporaries_and_copies_that_cannot_fit_are_refused():
    heads = "1x1x?x1xf32"
    unfused, q = (
        sw.compile(one_op("attention", heads, q=heads, k=heads, v=heads), policy="unfused"),
        huge(1, 1, 10**7, 1),
    )
    for call in (
        lambda: unfused(q, q, q),
        lambda: sw.pack_weights(huge(10**7, 10**6)),
        lambda: sw.matmul(huge(10**12, 64, dtype=">f4"), B),
        lambda: sw.compile(THREADED, constants={"a": huge(10**12, 64)}),
    ):
        with pytest.raises(sw.ShapewiseError, match=r"needs [\d,.]+ GB of memory"):
            call()


@pytest.mark.parametrize("cached", [True, False], ids=["cached_attention", "attention"])
def test_a_thousand_decode_steps_compile_four_times_at_most(tmp_path, monkeypatch, cached):
    sw.matmul(A, B)  # the thread pool has an entry too
    monkeypatch.setenv("SHAPEWISE_CACHE_DIR", str(tmp_path))
    for function in (functions._attention, functions._cached_attention):
        for known in ("_contexts", "_states", "_variants"):
            monkeypatch.setattr(function, known, {})
    q, (keys, new) = values((1, 2, 1, 64)), values((2, 1000, 1, 2, 64))
    for step in range(1000):
        if cached:
            sw.cached_attention(q, q, q, keys, new, step, np.ones(step + 1, bool))
        else:
            k = np.ascontiguousarray(keys[: step + 1].transpose(1, 2, 0, 3))
            sw.attention(q, k, k)
    assert 1 <= sum(b"\x7fELF" in entry.read_bytes() for entry in tmp_path.iterdir()) <= 4  # not the plans


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def growth(step, warm_up, count):
    for number in range(warm_up):
        step(number)
    before = resident_megabytes()
    for number in range(warm_up, warm_up + count):
        step(number)
    return resident_megabytes() - before


def call_many_times():
    program, q = sw.compile(THREADED, threads=2), values((1, 2, 3, 4))
    megabytes = growth(lambda _: (program(A[:40], B), sw.attention(q, q, q)), 1000, 100_000)
    assert megabytes < 2, megabytes
    # A launch is kept for each shape, but only so many.
    megabytes = growth(lambda n: sw.matmul(np.broadcast_to(A[:1, :0], (n + 2, 0)), B[:0, :0]), 10_000, 30_000)
    assert megabytes < 10, megabytes


def compile_and_drop_many_programs():
    def step(number):
        x = f"{number + 2}x9xf32"
        sw.compile(one_op("matmul", x, a=x, b="9x9xf32"))(values((number + 2, 9)), values((9, 9)))

    # A compile leaves a few kB, once the heap has room for two JIT engines. Loading code leaves nothing.
    megabytes = growth(step, 50, 60)
    assert megabytes < 4, megabytes
    megabytes = growth(lambda _: step(0), 50, 600)
    assert megabytes < 2, megabytes


@pytest.mark.slow
@pytest.mark.parametrize("work", [call_many_times, compile_and_drop_many_programs])
def test_no_memory_leaks(work, tmp_path):
    in_new_process(work, SHAPEWISE_CACHE_DIR=str(tmp_path))
