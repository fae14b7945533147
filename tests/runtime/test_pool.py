"""What could differ between two processes: where the workers run, and where the stack lies."""

import os
import re
import sys
import time
from pathlib import Path

import pytest
from support import run_python
from test_faults import THREADED, is_right, started_by

import shapewise as sw
from shapewise.machine.target import find_target
from shapewise.runtime import jit


def leave_the_callers_cpu():
    everywhere = os.sched_getaffinity(0)
    (worker,) = map(int, started_by(program := sw.compile(THREADED, threads=2)))
    os.sched_setaffinity(0, own := {min(everywhere)})
    os.sched_setaffinity(worker, own)
    assert all(is_right(program) for _ in range(20))  # with nowhere to go
    time.sleep(0.05)
    os.sched_setaffinity(worker, everywhere)
    for _ in range(1000):
        assert is_right(program)
        cpu = int(Path(f"/proc/self/task/{worker}/stat").read_text().split()[38])
        if cpu not in own and os.sched_getaffinity(worker) == everywhere:
            return
    raise AssertionError("the worker stayed, or lost a CPU")


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_a_worker_leaves_its_callers_cpu_and_keeps_its_affinity():
    run_python("import test_pool; test_pool.leave_the_callers_cpu()")


def test_spills_are_aligned_wherever_the_stack_lies():
    """Or one would straddle two pages in some processes."""
    vectors = "\n".join(f"%v{i} = load volatile <16 x float>, ptr %p" for i in range(40))
    stores = "\n".join(f"store volatile <16 x float> %v{i}, ptr %p" for i in range(40))
    text = f"define void @spilling(ptr %p) #0 {{\n{vectors}\n{stores}\nret void }}"
    spills = re.findall(r"(\w+)\s+%zmm\d+, -?\d*\(%rsp\)", jit.assembly(text, find_target("avx512")))
    assert set(spills) == {"vmovaps"}
