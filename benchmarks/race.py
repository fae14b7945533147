"""Timing engines against each other.

Each engine has its own process, suspended while another is timed, so that no spinning thread pool
slows a rival. Each gets its best settings. Rounds interleave, and a wrong answer disqualifies a variant.
"""

import multiprocessing
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Connection
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
from engines import ENGINES, Variants

ROUNDS = 5
BURST_SECONDS = 0.08
BEST_SETTINGS = {
    # shapewise keeps its memory between calls. These let glibc keep the peers', so none pays for fresh pages.
    "MALLOC_MMAP_THRESHOLD_": str(4 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
    "MALLOC_TOP_PAD_": str(1 << 28),
    "MALLOC_ARENA_MAX": "1",
    "TORCHINDUCTOR_CPP_ENABLE_FLOATING_POINT_CONTRACT_FLAG": "fast",
    "ORT_DISABLE_TELEMETRY": "1",
}
"""The environment of every engine's process."""
Engine = Callable[[Any, int], Variants]
"""Takes a piece of work, which has an `answer` and a `tolerance`, and a number of threads."""


def burst(call: Callable[[], Any], seconds: float = BURST_SECONDS) -> float:
    """The median seconds of a call, after one to warm up."""
    call()
    times: list[float] = []
    stop = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < stop:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times)


def flat(result: Any) -> Any:
    """One result or several, as one vector."""
    results = result if isinstance(result, tuple | list) else [result]
    return np.concatenate([np.asarray(each, np.float64).ravel() for each in results])


def _serve(label: str, engine: Engine, threads: int, pipe: Connection) -> None:
    calls: dict[str, Callable[[], Any]] = {}
    while True:
        message = pipe.recv()
        if message == "time":
            pipe.send({name: burst(call) for name, call in calls.items()})
            continue
        work, answer = message
        calls, notes = {}, []
        try:
            for name, call in engine(work, threads):
                result = flat(call()).reshape(answer.shape)
                error = np.linalg.norm(result - answer) / np.linalg.norm(answer)
                if error <= work.tolerance:
                    calls[name] = call
                else:
                    notes.append(f"{label}/{name}: relative error {error:.1e}")
        except Exception as failure:  # one engine's refusal must not end the comparison
            notes.append(f"{label}: {type(failure).__name__}: {str(failure)[:120]}")
        pipe.send(notes)


class Worker:
    def __init__(
        self,
        label: str,
        engine: Any,
        threads: int,
        serve: Callable[..., None] = _serve,
        settings: Mapping[str, str] = BEST_SETTINGS,
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self.label = label
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=serve, args=(label, engine, threads, far_end))
        with patch.dict(os.environ, settings):
            self.process.start()
        far_end.close()

    def ask(self, message: Any) -> Any:
        assert self.process.pid
        os.kill(self.process.pid, signal.SIGCONT)
        self.pipe.send(message)
        reply = self.pipe.recv()
        os.kill(self.process.pid, signal.SIGSTOP)
        return reply


@contextmanager
def workers(
    threads: int,
    engines: Mapping[str, Engine] | None = None,
    own_settings: Mapping[str, Mapping[str, str]] | None = None,
) -> Iterator[list[Worker]]:
    """One for each engine. By default those of the kernels, and "alone": shapewise on one thread."""
    started = [] if engines else [Worker("alone", ENGINES["shapewise"], 1)]
    for label, engine in (engines or ENGINES).items():
        settings = {**BEST_SETTINGS, **(own_settings or {}).get(label, {})}
        started.append(Worker(label, engine, threads, settings=settings))
    try:
        yield started
    finally:
        for worker in started:
            worker.process.kill()


def race(work: Any, entrants: list[Worker], floor: Callable[[], float] | None = None) -> dict[str, float]:
    """Each worker's seconds per call, with its fastest variant. A floor is measured in the same rounds."""
    answer = work.answer()
    for worker in entrants:
        for note in worker.ask((work, answer)):
            print("  note:", note, file=sys.stderr)
    samples = defaultdict(list)
    for _ in range(ROUNDS):
        for worker in entrants:
            for variant, seconds in worker.ask("time").items():
                samples[worker.label, variant].append(seconds)
        if floor:
            samples["floor", ""].append(floor())
    slowest_first = sorted(samples, key=lambda key: -median(samples[key]))
    return {label: median(samples[label, variant]) for label, variant in slowest_first}
