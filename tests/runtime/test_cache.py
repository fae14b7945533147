"""Whatever goes wrong with the compile cache costs a recompile at most."""

import os
import stat
import subprocess

import numpy as np
import pytest
from front_door import one_op
from support import plan, python_command, run_python

import shapewise as sw
from shapewise.machine.target import runnable_targets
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


def test_a_second_program_loads_the_first_ones_code(folder, compiles):
    combine()
    combine()
    assert len(compiles) == 1
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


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


@pytest.mark.parametrize("package", ["lowering", "machine"])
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
    (entry,) = folder.iterdir()
    combine("mul")
    (other,) = set(folder.iterdir()) - {entry}
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    combine()
    combine()
    assert len(compiles) == 3


def test_a_folder_in_place_of_an_entry_and_a_file_in_place_of_the_folder(folder, compiles, monkeypatch):
    combine()
    (entry,) = folder.iterdir()
    entry.unlink()
    entry.mkdir()
    combine()
    assert list(folder.iterdir()) == [entry]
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
    assert (len(compiles), len(list(folder.iterdir()))) == (2, 1)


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
    assert (len(compiles), len(list(folder.iterdir()))) == (3, 1)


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
