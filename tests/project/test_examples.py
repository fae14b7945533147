"""Every example is right: under each policy, on each backend, and from the output of each pass."""

import os
import subprocess
import sys

import numpy as np
import pytest
from front_door import EXAMPLES, SMALL_EXAMPLES, command_line, example, shapewise

from shapewise.lab.checking import check
from shapewise.lab.samples import make_inputs
from shapewise.mlir import read_module
from shapewise.passes.pipeline import PipelinePass
from shapewise.storage.arrays import load_arrays, save_arrays

POLICIES = ["default", "fused", "unfused"]
ALL_BUT_HUGE = sorted(
    path.stem
    for path in EXAMPLES.glob("*.mlir")
    if path.stem != "huge_gemv" and not path.stem.startswith("own_")
)


def quick_only(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def assert_passes(*arguments):
    status, out, err = shapewise("run", *arguments, "--check")
    assert status == 0 and "check result0: error" in out, out + err


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", quick_only(ALL_BUT_HUGE, SMALL_EXAMPLES))
def test_native(name, policy):
    assert_passes(example(name), "--policy", policy)


@pytest.mark.parametrize("policy", quick_only(POLICIES, ["default"]))
@pytest.mark.parametrize("name", SMALL_EXAMPLES)
def test_numpy(name, policy):
    assert_passes(example(name), "--policy", policy, "--backend", "numpy")


@pytest.mark.parametrize("policy", quick_only(["unfused", "fused"], ["fused"]))
@pytest.mark.parametrize("name", quick_only(ALL_BUT_HUGE, ["grouped_scales"]))
def test_from_the_output_of_each_pass(tmp_path, name, policy):
    """The same inputs go into every stage, and the results are held against the original's reference."""
    module, stage_file = read_module(example(name)), example(name)
    save_arrays(tmp_path / "in.npz", inputs := make_inputs(module))
    for stage in PipelinePass(policy=policy).stages():
        previous, stage_file = stage_file, tmp_path / f"{stage.name}.mlir"
        assert shapewise("opt", previous, "-p", stage.spec(), "-o", stage_file).status == 0
        line = ("run", stage_file, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
        status, _, err = shapewise(*line)
        if stage.name == "sw-lower-to-loops" and "sw-widen-indices" in err:
            continue  # native code refuses indices that may overflow, and the next pass mends them
        assert status == 0, err
        comparisons = check(module, inputs, load_arrays(tmp_path / "out.npz"))
        assert comparisons and all(comparison.passed for comparison in comparisons), stage.name


@pytest.mark.parametrize("name", quick_only(SMALL_EXAMPLES, ["masked_mha_decode"]))
def test_loops_are_checked_against_the_other_backend(tmp_path, name):
    shapewise("opt", example(name), "-p", "sw-pipeline", "-o", tmp_path / "loops.mlir")
    # Loops would get zeros for their counts, and then compute nothing.
    save_arrays(tmp_path / "in.npz", make_inputs(read_module(example(name))))
    status, out, err = shapewise("run", tmp_path / "loops.mlir", "--inputs", tmp_path / "in.npz", "--check")
    assert status == 0 and "the native and numpy backends are compared" in out and "shows little" not in err


@pytest.mark.slow
@pytest.mark.xdist_group("gigabytes")
@pytest.mark.parametrize("policy", POLICIES)
def test_huge_gemv_is_right_in_every_row_within_6_gb(tmp_path, policy):
    line = command_line(
        "run", example("huge_gemv"), "--check", "--policy", policy, "-o", tmp_path / "out.npz"
    )
    _, status, usage = os.wait4(os.posix_spawn(line[0], line, os.environ), 0)
    assert status == 0
    assert 5e9 < usage.ru_maxrss * 1024 < 6e9
    assert len(np.unique(np.load(tmp_path / "out.npz")["result0"][42950:])) > 1000


@pytest.mark.slow
def test_the_demo_shows_the_five_faults():
    done = subprocess.run([sys.executable, EXAMPLES / "demo.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("\nFault ") == 5 and done.stdout.count("without:") == 6
    assert "the checked runtime traps" in done.stdout and "FAILED" not in done.stdout


@pytest.mark.parametrize("target", ["host", "avx2", "avx512", "neon", "x86-64"])
def test_the_first_example_is_padded_by_its_plan(target):
    line = "opt", example("padded_head"), "-p", f"sw-plan{{target={target}}},sw-pad-heads"
    assert shapewise(*line).out.count("sw.pad ") == 3
