"""What the process may use: quotas on any of its cgroups, OpenMP's settings, and Arm's instructions."""

import os
import sys

import pytest
from support import run_python

from shapewise.machine import host
from shapewise.machine.memory import available_memory
from shapewise.machine.target import runnable_targets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and affinity are Linux's")


def system(root, groups, files):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    for name, text in named.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.fixture
def eight_cpus(monkeypatch):
    monkeypatch.setattr(host, "process_cpus", lambda: set(range(8)))


V1 = "4:memory:/job\n2:cpu,cpuacct:/job\n0::/"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "300000 100000", "other/cpu.max": "100000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "200000 100000"}, 2),
        ("0::/seen/from/outside", {"cpu.max": "400000 100000"}, 4),
        (V1, {"cpu/job/cpu.cfs_quota_us": 100000, "cpu/job/cpu.cfs_period_us": 100000}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        ("", {}, 8),
    ],
)
def test_a_cpu_quota_bounds_the_cores(tmp_path, eight_cpus, groups, files, cores):
    assert host.available_cores(system(tmp_path, groups, files)) == cores


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 12345}),
        (V1, {"memory/job/memory.limit_in_bytes": 12345, "memory/memory.limit_in_bytes": 2**63 - 4096}),
    ],
)
def test_a_memory_quota_bounds_the_memory(tmp_path, groups, files):
    assert available_memory(system(tmp_path, groups, files)) == 12345


@pytest.mark.parametrize(
    ("text", "threads"), [("1", 1), (" 3,2", 3), ("64", 8), ("0", 8), ("", 8), ("many", 8)]
)
def test_omp_num_threads_bounds_the_threads_unless_some_are_asked_for(monkeypatch, text, threads):
    monkeypatch.setattr(host, "available_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert (host.usable_threads(), host.usable_threads(4), host.usable_threads(99)) == (threads, 4, 8)


@pytest.mark.parametrize(("bits", "targets"), [(0x10_0002, ("neon", "neon-nodot")), (2, ("neon-nodot",))])
def test_arm_dot_products_are_found(monkeypatch, bits, targets):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setattr(host, "_hardware_bits", lambda: bits)
    assert runnable_targets.__wrapped__() == targets


@pytest.mark.slow
def test_all_cores_are_used_though_openmp_has_bound_the_caller():
    pytest.importorskip("torch")
    run_python(
        f"""
        import torch, os, numpy as np, shapewise as sw
        from shapewise.machine.host import process_cpus, usable_threads
        cpus, before = {os.sched_getaffinity(0)}, set(os.listdir("/proc/self/task"))
        assert len(os.sched_getaffinity(0)) == 1 and process_cpus() == cpus
        sw.matmul(*np.ones((2, 512, 512), np.float32))
        workers = set(os.listdir("/proc/self/task")) - before
        assert workers or usable_threads() == 1
        assert all(os.sched_getaffinity(int(worker)) == cpus for worker in workers)
        """,
        OMP_PROC_BIND="close",
    )
