"""Whatever goes wrong with the compile cache costs a recompile at most."""

import json
import os
import stat
import subprocess

import numpy as np
import pytest
from front_door import one_op
from support import plan, python_command, run_python

import shapewise as sw
from shapewise.machine.host import host_cpu_name
from shapewise.machine.target import find_target, runnable_targets
from shapewise.passes import pipeline
from shapewise.runtime import cache, jit
from shapewise.runtime.pool import the_pool

X = np.arange(5, dtype=np.float32)


def combine(kind="add", attributes="", **options):
    text = one_op("elementwise", "5xf32", f'kind = "{kind}"{attributes}', a="5xf32", b="5xf32")
    assert np.array_equal(sw.compile(text, **options)(X, X), X + X if kind == "add" else X * X)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    the_pool()  # it has an entry of its own
    monkeypatch.setenv("SHAPEWISE_CACHE_DIR", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache"


@pytest.fixture
def compiles(folder, monkeypatch):
    """Grows by one with each run of LLVM."""
    texts, object_code = [], jit.object_code
    monkeypatch.setattr(
        jit, "object_code", lambda text, target: texts.append(text) or object_code(text, target)
    )
    return texts


@pytest.fixture
def plannings(folder, monkeypatch):
    """Grows by one with each run of the passes before the loops."""
    runs, apply = [], pipeline.PlanPass.apply
    monkeypatch.setattr(pipeline.PlanPass, "apply", lambda *given: runs.append(None) or apply(*given))
    return runs


def code_entries(folder):
    """A program has an entry for its plan too."""
    return {path for path in folder.iterdir() if b"ELF" in path.read_bytes()}


def test_a_second_program_loads_the_first_ones_code(folder, compiles, plannings):
    combine()
    combine()
    assert len(compiles) == len(plannings) == 1
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [
        0o700,
        0o600,
        0o600,
    ]


def test_a_warm_start_imports_no_pass(folder):
    code = """
        import sys, numpy as np, shapewise as sw
        x = np.ones((4, 4), np.float32)
        assert sw.jit(lambda x: sw.softmax(x @ x))(x).tolist() == (x / 4).tolist()
        late = ("passes.pipeline", "passes.fusing.graph", "lowering.kernels.families", "lowering.llvm.module")
        assert [f"shapewise.{name}" in sys.modules for name in late] == [IS_COLD] * 4
    """
    for is_cold in ("True", "False"):
        run_python(code.replace("IS_COLD", is_cold))


def test_a_bucket_that_an_earlier_run_met_needs_no_pass(plannings):
    for sizes in ((1, 9, 100), (100, 11, 1, 200)):
        function = sw.jit(lambda x: x * 2, dynamic={"x": [0]})
        assert [function(np.ones(n, np.float32)).sum() for n in sizes] == [2 * n for n in sizes]
    assert len(plannings) == 4


@pytest.mark.parametrize("policy", ["default", lambda problem, target, candidates: candidates[0]])
def test_a_comment_or_a_new_file_name_compiles_nothing_and_moves_the_places(compiles, policy):
    for file, comments in (("first.py", 0), ("second.py", 3)):
        source = "#\n" * comments + "def rows(x, ids):\n    y = x * 2\n    return y[ids]"
        exec(compile(source, file, "exec"), scope := {})
        rows = sw.jit(scope["rows"], policy=policy)
        assert rows.profile(X, np.array([1]))[-1].location == f"{file}:{comments + 3}:12"
        with pytest.raises(sw.ShapewiseError, match=f"{file}:{comments + 3}:12: .* out of range"):
            rows(X, np.array([7]))
    assert len(compiles) == 1


def test_a_users_policy_is_always_asked_even_under_a_built_in_name(folder):
    asked = []

    def default(problem, target, candidates):
        asked.append(problem)
        return candidates[0]

    combine()
    for _ in range(2):
        asked.clear()
        combine(policy=default)
        assert asked


def test_the_plan_is_made_again_for_another_policy_profile_or_compiler(plannings, tmp_path, monkeypatch):
    combine()
    combine(policy="never")
    combine(threads=1)
    monkeypatch.setenv("SHAPEWISE_PROFILE", str(path := tmp_path / "profile.json"))
    profile = json.loads(find_target().profile.text()) | {
        "cpu": host_cpu_name(),
        "target": find_target().name,
    }
    for profile["nanoseconds"]["multiply"] in (1, 22):
        path.write_text(json.dumps(profile))
        combine()
    monkeypatch.setattr(cache, "_compiler_version", lambda: "another")
    combine()
    assert len(plannings) == 6


def test_either_entry_of_a_program_may_be_evicted(folder, compiles, plannings):
    combine()
    for entry in sorted(folder.iterdir()):
        entry.unlink()
        combine()
    assert (len(compiles), len(plannings)) == (2, 3)


def test_the_key_covers_the_ir_the_plan_the_cpu_and_the_compiler(compiles, monkeypatch):
    combine()
    combine("mul")
    combine(attributes=", " + plan("rowwise", fused=False, threads=2))
    assert len(compiles) == 3
    for target in runnable_targets()[1:]:
        combine(target=target)
    assert len(compiles) == 2 + len(runnable_targets())

    compiles.clear()
    monkeypatch.setattr(jit, "host_cpu_name", lambda: "generic")
    combine()
    monkeypatch.setattr(cache, "_compiler_version", lambda: "another")
    combine()
    assert len(compiles) == 2


@pytest.mark.parametrize("package", ["lowering", "machine", "passes/planning"])
def test_editing_the_compiler_changes_its_version(tmp_path, monkeypatch, package):
    (kernel := tmp_path / package / "kernels" / "softmax.py").parent.mkdir(parents=True)
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "runtime" / "cache.py"))
    versions = set()
    for text in ("before", "after"):
        kernel.write_text(text)
        versions.add(cache._compiler_version.__wrapped__())
    assert len(versions) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry, other: b"",
        lambda entry, other: entry[: len(entry) // 2],
        lambda entry, other: entry[:-200] + bytes([entry[-200] ^ 1]) + entry[-199:],
        lambda entry, other: bytes(len(entry)),
        lambda entry, other: other,
    ],
    ids=["empty", "truncated", "one bit", "zeros", "another program's"],
)
def test_a_damaged_entry_is_rebuilt_once(folder, compiles, damage):
    combine()
    (entry,) = code_entries(folder)
    combine("mul")
    (other,) = code_entries(folder) - {entry}
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    combine()
    combine()
    assert len(compiles) == 3


def test_a_folder_in_place_of_an_entry_and_a_file_in_place_of_the_folder(folder, compiles, monkeypatch):
    combine()
    (entry,), entries = code_entries(folder), set(folder.iterdir())
    entry.unlink()
    entry.mkdir()
    combine()
    assert set(folder.iterdir()) == entries
    (folder / "file").touch()
    monkeypatch.setenv("SHAPEWISE_CACHE_DIR", str(folder / "file"))
    combine()
    assert len(compiles) == 3


def test_a_read_only_cache_is_still_read(folder, compiles, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("read-only")

    combine()
    # Permissions would not stop root, whom CI may run as.
    monkeypatch.setattr(cache.tempfile, "mkstemp", refuse)
    monkeypatch.setattr(cache.os, "utime", refuse)
    combine()
    combine("mul")
    assert (len(compiles), len(list(folder.iterdir()))) == (2, 2)


def test_a_full_disk_leaves_no_partial_entry(folder):
    run_python("""
        import resource
        from test_cache import combine
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        combine()
    """, PYTHONDONTWRITEBYTECODE="1")  # fmt: skip
    assert list(folder.iterdir()) == []


def test_a_folder_that_others_can_write_to_is_not_used(folder, compiles):
    combine()
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        combine()
        combine("mul")
    assert (len(compiles), len(list(folder.iterdir()))) == (3, 2)


def test_the_least_recently_used_entries_go_when_it_is_full(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    built = []

    def fetch(key):
        for path in folder.glob("*"):  # time passes
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert cache.cached([key], lambda: built.append(key) or key.encode() * 1000) == key.encode() * 1000

    for key in "abcadab":
        fetch(key)
    assert built == list("abcdb")
    (folder / "notes.txt").write_bytes(bytes(5000))
    fetch("e")
    assert sorted(path.stat().st_size for path in folder.iterdir()) == [1032, 1032, 1032, 5000]


def test_a_full_cache_is_seldom_listed_and_still_keeps_its_bound(folder, monkeypatch):
    listings, evict = [], cache._evict
    monkeypatch.setattr(cache, "MAX_BYTES", 320_000)
    monkeypatch.setattr(cache, "_compiler_version", lambda: "fixed")
    monkeypatch.setattr(cache, "_evict", lambda folder: listings.append(evict(folder)))
    for number in range(1000):
        cache.cached([str(number)], lambda: bytes(1000))
    assert 25 < len(listings) < 100
    assert sum(path.stat().st_size for path in folder.iterdir()) < 1.3 * cache.MAX_BYTES


def test_several_processes_write_and_evict_at_once(folder):
    code = """
        from shapewise.runtime import cache
        cache.MAX_BYTES = 300_000
        print(flush=True)
        input()
        for turn in range(400):
            data = bytes([turn % 5]) * 90_000
            assert cache.cached([str(turn % 5)], lambda: data) == data
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen(python_command(code), **pipes) for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate()
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 300_000
