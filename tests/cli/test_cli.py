"""The commands `opt` and `run`, as a user meets them: output, messages and exit statuses."""

import os
import resource
import signal
import subprocess
from importlib.metadata import version

import numpy as np
import pytest
from front_door import command_line, example, one_op, path_with_our_commands, shapewise, shapewise_process

from shapewise.cli.main import COMMANDS
from shapewise.dialects.printer import print_module
from shapewise.lab import compiled
from shapewise.mlir import read_module

TINY, DECODE, SCALES = map(example, ("tiny_mha", "masked_mha_decode", "grouped_scales"))
PRODUCT = one_op("matmul", "?x2xf32", a="?x3xf32", b="3x2xf32")
STOCK_IR = """func.func @twice(%x: i32) -> i32 {
  %zero = arith.constant 0 : i32
  %y = arith.addi %x, %zero : i32
  func.return %y : i32
}"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "product.mlir").write_text(PRODUCT)
    (tmp_path / "broken.mlir").write_text(PRODUCT.replace("3x2x", "4x2x"))
    (tmp_path / "stock.mlir").write_text(STOCK_IR)
    np.save("a.npy", np.arange(6.0).reshape(2, 3))
    np.savez("b.npz", b=np.ones((3, 2), np.float32))
    np.savez("misnamed.npz", bb=np.ones((3, 2), np.float32))
    np.save("half.npy", np.ones((2, 3), np.float16))
    return tmp_path


def test_version_and_help():
    assert shapewise("--version").out == f"shapewise {version('shapewise')}\n"
    for command in COMMANDS:
        assert f"\n  {command} " in shapewise("--help").out
        status, out, _ = shapewise(command, "--help")
        assert status == 0 and out.startswith(f"usage: shapewise {command}")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "usage: shapewise"),
        ("rnu", 2, "did you mean 'run'"),
        ("run", 2, "required: SUBJECT"),
        ("run product.mlir --chekc", 2, "did you mean '--check'"),
        ("run product.mlir --backend nunpy", 2, "did you mean 'numpy'"),
        ("run product.mlir --threads 0", 2, "whole number in 1.."),
        ("run product.mlir --shape a=4by3", 2, "expected NAME=4x256"),
        ("run product.mlir --input a.npy", 2, "expected NAME=PATH"),
        ("run product.mlir --input a=a.npy --input a=a.npy", 2, "given twice"),
        ("run product.mlir --profile --backend numpy", 2, "times native kernels"),
        ("opt product.mlir -p sw-fuze -p sw-plan", 1, "did you mean 'sw-fuse'"),
        ("opt product.mlir -t riscv-asm", 1, "product.mlir:1:1: error: target riscv-asm raised"),
        ("run product.mlir -o out.npy", 2, "writes a .npz"),
        ("run product.mlir stock.mlir", 2, "unexpected argument 'stock.mlir'"),
        ("opt product.mlir -t assm", 2, "did you mean 'asm'"),
        ("run absent.mlir", 1, "error: cannot read absent.mlir"),
        ("run broken.mlir", 1, "broken.mlir:2:3: error: sw.matmul: inner sizes differ"),
        ("opt broken.mlir", 1, "broken.mlir:2:3: error: sw.matmul: inner sizes differ"),
        ("run stock.mlir", 1, "stock.mlir:3:3: error: op 'arith.addi' is not supported"),
        ("opt stock.mlir -p sw-plan", 1, "stock.mlir:3:3: error: op 'arith.addi' is not supported"),
        ("run product.mlir --policy fuse", 1, "did you mean 'fused'"),
        ("run product.mlir --input aa=a.npy", 1, "did you mean 'a'"),
        ("run product.mlir --inputs misnamed.npz", 1, "did you mean 'b'"),
        ("run product.mlir --input a=absent.npy", 1, "argument 'a': cannot read absent.npy"),
        ("run product.mlir --input a=half.npy", 1, "argument 'a' has dtype float16"),
        ("run product.mlir --input b=a.npy", 1, "argument 'b' has shape [2, 3]"),
        ("run product.mlir --input a=a.npy --shape a=5x3", 1, "--shape says [5, 3]"),
        ("run product.mlir --backend reference -o absent/out.npz", 1, "cannot write absent/out.npz"),
        ("opt product.mlir -p sw-fuze", 1, "did you mean 'sw-fuse'"),
        ("opt product.mlir -p sw-plan{polcy=fused}", 1, "did you mean 'policy'"),
        ("opt product.mlir -p sw-pad-heads{multiple=many}", 1, "sw-pad-heads"),
        ("opt product.mlir -p sw-plan{", 1, "cannot read the passes"),
        ("opt product.mlir -t llvm", 1, "add -p sw-pipeline"),
    ],
)
def test_mistakes(here, line, status, message):
    outcome = shapewise(*line.split())
    assert outcome.status == status and message in outcome.err
    assert "internal error" not in outcome.err


def test_run_reads_and_writes_array_files(here):
    status, out, err = shapewise(
        "run", "product.mlir", "--input", "a=a.npy", "--inputs", "b.npz", "-o", "out.npz"
    )
    assert (status, out) == (0, "result0: 2x2xf32\n")
    assert err == "note: argument 'a' was converted from float64 to f32\n"
    assert np.load("out.npz")["result0"].tolist() == [[3, 3], [12, 12]]


def test_run_says_what_it_made_up(here):
    out = shapewise("run", "product.mlir", "--inputs", "b.npz", "--shape", "a=5x3", "--seed", 7).out
    assert out == "made up from seed 7: a: 5x3xf32\nresult0: 5x2xf32\n"


def test_one_decode_step_feeds_the_next(here):
    assert shapewise("run", DECODE, "--input", "offset=5", "-o", "step.npz").status == 0
    before = dict(np.load("step.npz"))
    assert list(before) == ["result0", "keys", "values"]
    step = ("--input", "offset=6", "--inputs", "step.npz", "-o", "step.npz", "--check")
    assert shapewise("run", DECODE, *step).status == 0
    assert np.flatnonzero((np.load("step.npz")["keys"] != before["keys"]).any((1, 2, 3))).tolist() == [6]
    assert "the cache is full" in shapewise("run", DECODE, "--input", "offset=64").err


def test_loops_on_which_the_backends_differ_fail_the_check(here, monkeypatch):
    assert shapewise("opt", "product.mlir", "-p", "sw-pipeline", "-o", "loops.mlir").status == 0
    factors = iter([1, 1.001])
    monkeypatch.setattr(compiled, "named_outputs", lambda _, __, result: {"result0": result * next(factors)})
    status, out, _ = shapewise("run", "loops.mlir", "--check")
    assert status == 1 and "FAILED" in out


def test_a_check_of_nothing_says_so(here):
    np.save("zeros.npy", np.zeros((2, 3), np.float32))
    for given in ("--input", "a=zeros.npy"), ("--shape", "a=0x3"):
        assert "the check shows little" in shapewise("run", "product.mlir", *given, "--check").err
    assert not shapewise("run", "product.mlir", "--check").err


def test_a_wrong_result_fails_the_check(here, monkeypatch):
    monkeypatch.setattr(compiled, "named_outputs", lambda _, __, result: {"result0": result * 1.001})
    status, out, err = shapewise("run", "product.mlir", "--check")
    assert status == 1 and "FAILED" in out and "the check failed for result0" in err


def test_profile_names_each_kernel_and_its_line():
    status, out, _ = shapewise("run", TINY, "--profile")
    assert status == 0 and f"{TINY}:10:3" in out and out.endswith(" kernels\n")


def test_opt_prints_what_it_read():
    assert shapewise("opt", TINY).out == print_module(read_module(TINY))
    assert '"sw.attention"(' in shapewise("opt", TINY, "--print-op-generic").out


def test_opt_keeps_the_stock_passes_and_flags(here):
    status, out, _ = shapewise("opt", "stock.mlir", "-p", "canonicalize", "--print-op-generic")
    assert status == 0 and "addi" not in out and "sw.name" not in out
    (here / "both.mlir").write_text(
        (here / "broken.mlir").read_text() + "// -----\n" + PRODUCT.replace("sw.matmul", "sw.mat")
    )
    both = (here / "both.mlir").read_text().replace("-> tensor<?x2xf32>\n", "-> tensor<?x2xf32> // MARK\n", 1)
    (here / "both.mlir").write_text(both.replace("MARK", "expected-error {{inner sizes}}"))
    status, out, _ = shapewise(
        "opt", "both.mlir", "--split-input-file", "--verify-diagnostics", "--parsing-diagnostics"
    )
    assert status == 0 and "both.mlir:2:3: error:" in out and "// -----\nboth.mlir:7:10: error:" in out
    assert shapewise("opt", "broken.mlir", "--disable-verify").status == 0


@pytest.mark.parametrize(
    ("program", "above", "below", "message"),
    [
        ("broken", "expected-error @+1 {{inner sizes differ}}", "", ""),
        ("broken", "expected-error@below {{sw.matmul}}", "", ""),
        ("broken", "", "expected-error @-1 {{differ}}", ""),
        ("broken", "", "expected-error-re @above {{inner {{[a-z]+}} differ}}", ""),
        ("product", "", "", ""),
        ("broken", "", "", "a.mlir:3:3: error: unexpected error: sw.matmul: inner sizes differ"),
        ("broken", "expected-error @+1 {{outer sizes}}", "", "unexpected error"),
        ("broken", "expected-error @+1 {{inner .* differ}}", "", "unexpected error"),
        ("broken", "expected-error {{inner sizes}}", "", "unexpected error"),
        ("broken", "expected-warning @+1 {{inner sizes}}", "", "unexpected error"),
        ("broken", "expected-error @+1 {{inner}}", "expected-error @-1 {{inner}}", "was not produced"),
        ("product", "expected-error @+1 {{inner}}", "", 'a.mlir:2:6: error: expected error "inner" was not'),
        ("broken", "expected-error-re @+1 {{a {{(}}}}", "", "a.mlir:2:6: error: invalid regex"),
    ],
)
def test_opt_verifies_diagnostics_as_mlir_opt_does(here, program, above, below, message):
    head, op, *rest = (here / f"{program}.mlir").read_text().splitlines()
    (here / "a.mlir").write_text("\n".join([head, f"  // {above}", op, f"  // {below}", *rest]))
    status, _, err = shapewise("opt", "a.mlir", "--verify-diagnostics")
    assert status == bool(message) and message in err


def test_opt_times_each_stage_and_takes_a_policy_path(here):
    (here / "my-rules").mkdir()
    (here / "my-rules/last.py").write_text(
        "def choose(p, t, candidates):\n    return candidates[-1].because('last')"
    )
    assert '"last"' in shapewise("opt", "product.mlir", "-p", "sw-plan{policy=my-rules/last.py}, sw-fuse").out
    _, out, err = shapewise("opt", "product.mlir", "-p", "sw-pipeline", "--time-passes")
    assert [line.split()[1] for line in err.splitlines()][-2:] == ["sw-lower-to-loops", "sw-widen-indices"]
    read_module(out)


def test_opt_emits_code_for_another_cpu(here):
    assert "%zmm" in shapewise("opt", SCALES, "-p", "sw-pipeline", "-t", "asm", "--target", "avx512").out
    assert shapewise("opt", SCALES, "-p", "sw-pipeline", "--target", "neon", "-o", "neon.mlir").status == 0
    assert "<4 x float>" in shapewise("opt", "neon.mlir", "-t", "llvm").out
    assert "planned for neon" in shapewise("opt", "neon.mlir", "--target", "avx2").err


def test_the_installed_commands_work_in_a_pipe():
    line = f"xdsl-opt '{TINY}' -p sw-plan | shapewise-opt -p sw-fuse | shapewise run - --check"
    environment = os.environ | {"PATH": path_with_our_commands()}
    done = subprocess.run(line, shell=True, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.endswith(": ok\n"), done.stderr


def test_a_closed_pipe_is_silent():
    process = subprocess.Popen(command_line("opt", TINY), stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.close()
    assert process.stderr.read() == b"" and process.wait() == 141


def test_ctrl_c_is_one_line(here):
    (here / "wait.py").write_text("import time\ndef choose(*_):\n    print(flush=True)\n    time.sleep(600)")
    process = subprocess.Popen(
        command_line("run", "product.mlir", "--policy", "wait.py"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.stdout.readline().strip():
        pass
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1] == b"interrupted\n" and process.returncode == 130


def test_a_full_disk_leaves_the_old_output(here):
    (here / "out.npz").write_text("old")
    before = set(here.iterdir())
    line = ("run", TINY, "--backend", "reference", "-o", "out.npz")
    status, _, err = shapewise_process(*line, limits={resource.RLIMIT_FSIZE: 4096})
    assert status == 1 and "cannot write out.npz" in err
    assert (here / "out.npz").read_text() == "old" and set(here.iterdir()) == before


def test_work_that_cannot_fit_is_refused_with_its_size():
    status, _, err = shapewise_process("run", example("huge_gemv"), limits={resource.RLIMIT_AS: 4 << 30})
    assert status == 1 and "huge_gemv.mlir:2:1: error: making up the inputs" in err and "GB" in err
