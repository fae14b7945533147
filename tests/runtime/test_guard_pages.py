"""Native code keeps within its arguments: each lies against an unreadable page, and inputs are read-only."""

import signal
import subprocess
from random import Random

import numpy as np
import pytest
from random_cases import KINDS
from support import against_guard, python_command, run_python

import shapewise as sw
from shapewise.runtime import native


class GuardedNumpy:
    """Stands in for NumPy in the native runtime, so that results lie against a guard as well."""

    end = "last"

    def __getattr__(self, name):
        return getattr(np, name)

    def empty(self, shape, dtype):
        return against_guard(np.zeros(shape, dtype), self.end, writable=True)


def run_guarded(kind, seeds):
    """This crashes where it fails, so it runs in a process of its own."""
    native.np = guarded = GuardedNumpy()
    for seed in seeds:
        random = Random(f"guard {seed}")
        case = KINDS[kind](random).vary(random)
        print(case, flush=True)
        program = case.compile("native")
        for _ in range(4 if "#sw.plan" in case.text else 1):
            inputs = case.inputs(random)
            for guarded.end in ("first", "last"):
                case.check(program, inputs, lambda array, a: against_guard(array, guarded.end, a.is_updated))


def guarded_process(kinds, seeds):
    run_python(f"""
        from test_guard_pages import run_guarded
        for kind in {list(kinds)}:
            run_guarded(kind, {seeds})
    """)


def test_a_few_programs_of_every_kind():
    guarded_process(KINDS, range(2))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_many_programs(kind):
    guarded_process([kind], range(2, 22))


STRAY_READ = """
func.func @main(%x: memref<8xf32> {{sw.type = tensor<8xf32>}}) -> memref<8xf32> attributes {{sw.loops}} {{
  %out = memref.alloc() : memref<8xf32>
  %zero = arith.constant 0 : i32
  %at = arith.constant {} : i32
  %vector = simd.load %x[%at] : vector<8xf32>
  simd.store %out[%zero], %vector
  func.return %out : memref<8xf32>
}}
"""


def read_guarded(at, end):
    return sw.compile(STRAY_READ.format(at))(against_guard(np.ones(8, np.float32), end))


@pytest.mark.parametrize(("at", "end"), [(1, "last"), (-1, "first")])
def test_the_guard_catches_a_read_that_is_one_element_off(at, end):
    assert read_guarded(0, end).tolist() == [1] * 8
    code = f"""
        import resource
        from test_guard_pages import read_guarded
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        read_guarded({at}, "{end}")
    """
    assert -subprocess.run(python_command(code), capture_output=True).returncode in (
        signal.SIGSEGV,
        signal.SIGBUS,
    )
