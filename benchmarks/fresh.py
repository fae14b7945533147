"""Measurements that need a new process and an empty compile cache."""

import multiprocessing
import os
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

import engines
import numpy as np
from workloads import Workload

import shapewise as sw

T = TypeVar("T")


def _use_cache(folder: str) -> None:
    os.environ["SHAPEWISE_CACHE_DIR"] = folder


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, context, _use_cache, (cache,)) as pool,
    ):
        return pool.submit(function, *arguments).result()


def first_call(work: Workload, threads: int) -> tuple[float, int]:
    """The seconds that compiling adds to a first call, and the peak bytes that a call adds to its inputs."""
    sw.matmul(np.ones((2, 2), np.float32), np.ones((2, 2), np.float32))  # imports, and the thread pool
    _, call = next(engines.shapewise(work, threads))
    start = time.perf_counter()
    call()
    middle = time.perf_counter()
    call()
    return 2 * middle - start - time.perf_counter(), _peak_bytes(call)


def _peak_bytes(call: Callable[[], Any]) -> int:
    """In a new thread, which has no arena yet. Every buffer of a call is a NumPy array, so all are traced."""
    tracemalloc.start()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(call).result()
    return tracemalloc.get_traced_memory()[1]
