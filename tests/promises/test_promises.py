"""Programs keep working, and stored data keeps opening. Each folder here is what one release wrote or ran."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from front_door import shapewise

import shapewise as sw
from shapewise.lab.journal import Journal
from shapewise.machine.host import host_cpu_name
from shapewise.machine.target import find_target

FIRST = Path(__file__).parent / "0eb03a8"
SECOND = Path(__file__).parent / "3d7e735"
PRODUCT = FIRST / "product.mlir"
STORED_IR = [*FIRST.glob("ir/*.mlir"), *SECOND.glob("ir/*.mlir"), *SECOND.glob("recorded/*.mlir")]


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda release: release.name)
def test_a_script_runs_unchanged(release):
    done = subprocess.run([sys.executable, release / "program.py"], capture_output=True, text=True)
    assert done.stdout == "kept\n", done.stderr


@pytest.mark.parametrize("file", sorted(STORED_IR), ids=lambda file: f"{file.parts[-3]}-{file.stem}")
def test_ir_runs_with_its_plans(file):
    inputs = ["--inputs", arrays] if (arrays := file.with_suffix(".npz")).exists() else []
    outcome = shapewise("run", file, *inputs, "--check")
    assert outcome.status == 0 and ": ok" in outcome.out, outcome.err


def test_a_stored_plan_is_kept():
    (entry,) = json.loads(shapewise("explain", FIRST / "ir" / "unaligned_head.unfused.mlir", "--json").out)
    assert (entry["fused"], entry["kernel"]) == (False, "blocked")


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_loops_run(backend):
    x, w = np.arange(120, dtype=np.float32).reshape(3, 40), np.arange(960).astype(np.int8).reshape(24, 40)
    result = sw.compile(FIRST / "product.loops.mlir", backend)(x, w, np.ones((24, 2), np.float32))
    assert np.array_equal(result, x @ w.T)


def test_the_passes_run_by_their_names(tmp_path):
    passes = (
        "sw-plan{policy=fused threads=2 target=host},sw-fuse,sw-decompose,sw-pad-heads{multiple=16},"
        "sw-pack-weights,sw-fuse-kernels{policy=fused threads=2},sw-lower-to-loops,sw-widen-indices"
    )
    assert (
        shapewise("opt", FIRST / "ir" / "tiny_mha.mlir", "-p", passes, "-o", tmp_path / "a.mlir").status == 0
    )
    assert shapewise("run", tmp_path / "a.mlir", "--check").status == 0


def test_a_policy_file_decides():
    outcome = shapewise("explain", PRODUCT, "--policy", FIRST / "policy.py", "--json")
    assert outcome.status == 0, outcome.err
    assert "lowest estimate" not in json.loads(outcome.out)[0]["reason"]


@pytest.mark.filterwarnings("ignore:.*tuned on another CPU")
@pytest.mark.parametrize(("number", "file"), [(0, PRODUCT), (1, FIRST / "ir" / "unaligned_head.mlir")])
def test_a_table_still_hits(number, file):
    table = FIRST / "table.json"
    outcome = shapewise("explain", file, "--policy", table, "--target", "avx2", "--threads", 1, "--json")
    (entry,), saved = json.loads(outcome.out), json.loads(table.read_text())["entries"][number]["plan"]
    assert "measured fastest" in entry["reason"]
    assert {name: entry[name] for name in saved} == saved


def test_a_stored_fusion_is_one_kernel_under_any_policy():
    program = sw.compile(SECOND / "ir" / "layer.fused.mlir", policy="unfused")
    assert len(program.profile(*[np.ones(a.shape, np.float32) for a in program.arguments])) == 1


def test_a_policy_file_decides_fusions():
    outcome = shapewise("explain", SECOND / "ir" / "layer.mlir", "--policy", SECOND / "policy.py", "--json")
    fusions = [fusion for entry in json.loads(outcome.out) for fusion in entry["fusions"]]
    assert {fusion["reason"] for fusion in fusions if fusion["status"] == "declined"} == {"not this one"}
    assert {"chain", "siblings"} <= {fusion["kind"] for fusion in fusions if fusion["status"] == "fused"}


@pytest.mark.filterwarnings("ignore:.*tuned on another CPU")
@pytest.mark.parametrize("name", ["layer", "spelled_out_attention"])
def test_a_table_of_format_2_still_hits(name):
    flags = ("--policy", SECOND / "table.json", "--target", "avx512", "--threads", 1, "--json")
    entries = json.loads(shapewise("explain", SECOND / "ir" / f"{name}.mlir", *flags).out)
    heavy = [entry for entry in entries if entry["op"] in ("sw.matmul", "sw.attention")]
    assert heavy and all("measured fastest" in entry["reason"] for entry in heavy)
    answered = [f for entry in entries for f in entry["fusions"] if "measured fastest" in f["reason"]]
    assert name != "layer" or "chain" in {fusion["kind"] for fusion in answered}


def test_a_profile_opens_whole(tmp_path, monkeypatch):
    target = find_target("host")
    saved = json.loads((SECOND / "profile.json").read_text()) | {"cpu": host_cpu_name(), "target": target.name}
    (tmp_path / "profile.json").write_text(json.dumps(saved))
    monkeypatch.setenv("SHAPEWISE_PROFILE", str(tmp_path / "profile.json"))
    profile = find_target("host").profile
    assert saved["nanoseconds"].items() <= dict(profile.nanoseconds).items()
    assert saved["nanoseconds_per_byte"] == dict(profile.nanoseconds_per_byte)


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda release: release.name)
def test_a_journal_opens_whole(release, tmp_path):
    journal = Journal(Path(shutil.copy(release / "journal.jsonl", tmp_path)))
    records = [json.loads(line) for line in (release / "journal.jsonl").read_text().splitlines()[1:]]
    assert len(records) >= 2
    for record in records:
        assert [timing.seconds for timing in journal.records[record["key"]].values()] == [t["seconds"] for t in record["timings"]]


@pytest.mark.parametrize("line", (SECOND / "flags.txt").read_text().splitlines(), ids=lambda s: s.split()[0])
def test_every_flag_remains(line):
    command, *flags = line.split()
    text = shapewise(command, "--help").out
    assert [flag for flag in flags if flag not in text] == []
