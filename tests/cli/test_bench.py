"""`shapewise bench`. No test depends on how long anything really takes."""

import hashlib
import json
import shlex
import time

import numpy as np
import pytest
from front_door import example, pretended_timings, shapewise

from shapewise.lab import bench, timing

QUICK = "--seconds", 0, "--threads", 1


def test_each_policy_plans_its_own_program(tmp_path):
    (tmp_path / "loud.py").write_text(
        "import sys\ndef choose(problem, target, candidates):\n"
        "    print(problem.sizes['m'], file=sys.stderr)\n    return candidates[0]"
    )
    line = "bench", example("grouped_scales"), "--shape", "x=3x256", *QUICK
    status, out, err = shapewise(*line, "--policy", "default", "--policy", tmp_path / "loud.py", "--json")
    first, second = json.loads(out)["results"]
    assert (status, set(err.split()), first["policy"], second["policy"], first["speedup"]) == (
        0,
        {"3"},
        "default",
        "loud",
        1,
    )
    assert second["rounds"] == 8 and second["quartiles"][0] <= second["seconds"] <= second["quartiles"][1]
    assert "x 3x256" in (text := shapewise(*line).out) and "\ndefault " in text


FUNCTIONS = """
import numpy as np
def pair(x): return np.exp(x) + 1
def triple(x): return np.tanh(np.exp(x) + 1)
pair.example = triple.example = (np.ones((4, 8), np.float32),)
"""


@pytest.fixture
def races(tmp_path, monkeypatch):
    """Stands in for the timing: each kernel takes 1 ms. Lists the races that ran."""
    ran = []

    def pretend(arrange, seconds):
        ran.append(list(calls := arrange()))
        return pretended_timings({key: 1e-3 * len(c.func.profile(*c.args)) for key, c in calls.items()})

    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.py").write_text(FUNCTIONS)
    monkeypatch.setattr(bench, "compare", pretend)
    return ran


def test_several_subjects_end_in_a_league_table(races):
    line = "bench", "f.py", "--policy", "never", "--policy", "fused", "--policy", "unfused"
    found = json.loads(shapewise(*line, "--json").out)
    rows = [(r["subject"], r["kernels"], r["speedup"]) for r in found["results"] if r["policy"] != "unfused"]
    assert rows == [("f.py:pair", 2, 1), ("f.py:pair", 1, 2), ("f.py:triple", 3, 1), ("f.py:triple", 1, 3)]
    assert (found["league"][0]["policy"], found["league"][0]["speedup"]) == ("fused", pytest.approx(6**0.5))
    text = " ".join(shapewise(*line).out.split())
    assert "unfused 3 256 bytes 3 ms 0% 1.000 [0.990, 1.010] no difference found" in text
    assert "fused 2 2.449 [2.425, 2.474] 2 0 0 2.00 on pair" in text.partition("League")[2]


@pytest.mark.parametrize(("policy", "speedup"), [("default", 2), ("never", 0.5), ("search", 2)])
def test_ablating_prices_each_decision_with_the_facts_that_the_policy_saw(races, policy, speedup):
    line = "bench", "f.py:pair", "--policy", policy, "--ablate"
    (found,) = json.loads(shapewise(*line, "--json").out)["decisions"]
    assert (found["fused"], found["speedup"], found["fusing_speedup"]) == (speedup == 2, speedup, 2)
    assert found["speedup_interval"] == pytest.approx([speedup / 1.01, speedup * 1.01])
    assert (found["producer"]["ops"], found["consumer"]["shape"], found["saved_bytes"]) == (
        ["exp"],
        [4, 8],
        256,
    )
    explained = json.loads(shapewise("explain", "f.py:pair", "--json").out)
    assert [fusion["id"] for entry in explained for fusion in entry["fusions"]] == [found["id"]]
    assert "chain of exp, add" in shapewise(*line).out


def test_the_json_has_the_rounds_the_memory_and_a_record_of_the_run(tmp_path):
    (tmp_path / "f.py").write_text(FUNCTIONS)
    (rule := tmp_path / "my rule.py").write_text("fuse = lambda fusion, target: False")
    line = "bench", f"{tmp_path}/f.py:triple", "--policy", "default", "--policy", str(rule), "--json", *QUICK
    found = json.loads(shapewise(*line).out)
    fused, unfused = found["results"]
    assert (fused["peak_bytes"], unfused["peak_bytes"]) == (0, 256)
    assert len(fused["times"]) == fused["rounds"] and np.median(fused["times"]) == pytest.approx(
        fused["seconds"]
    )
    assert fused["code_digest"] != unfused["code_digest"]
    assert shlex.split(found["record"]["command"]) == ["shapewise", *map(str, line)]
    assert found["record"]["policies"][str(rule)] == hashlib.sha256(rule.read_bytes()).hexdigest()


def test_an_interrupted_bench_resumes_unless_the_code_changed(races, monkeypatch, tmp_path):
    pretend, line = bench.compare, ("bench", "f.py", "--policy", "mine.py")
    (tmp_path / "mine.py").write_text("fuse = lambda fusion, target: open('answer').read() == 'yes'")

    def interrupted(calls, seconds):
        if races:
            raise KeyboardInterrupt
        return pretend(calls, seconds)

    for answer, count in (("yes", 2), ("no", 3)):
        races.clear()
        (tmp_path / "answer").write_text("yes")
        with monkeypatch.context() as patch:
            patch.setattr(bench, "compare", interrupted)
            assert shapewise(*line).status == 130
        (tmp_path / "answer").write_text(answer)
        status, _, err = shapewise(*line)
        assert (status, len(races), "resuming" in err) == (0, count, answer == "yes")


@pytest.mark.parametrize(("share", "is_busy"), [(0.01, False), (0.5, True)])
def test_a_busy_machine_is_warned_of(monkeypatch, share, is_busy):
    monkeypatch.setattr(timing, "_waited", lambda: share * time.perf_counter())
    status, _, err = shapewise("bench", example("tiny_mha"), "--seconds", 0.2, "--threads", 1)
    assert (status, "too busy to tell" in err) == (0, is_busy)


@pytest.mark.parametrize(
    "line",
    [
        "report f.py:pair -o f.py",
        "sweep f.py --policy rule.py -o link",
        "sweep f.py --journal new -o new",
        "sweep . -o ./a.mlir",
        "tune a.mlir -p sw-plan{policy=t.json} -o t.json",
        "opt a.mlir -o a.mlir",
        "opt a.mlir --load rule.py -o rule.py",
        "run a.mlir --trace a.mlir",
        "run a.mlir --inputs in.npz -o in.npz",
        "run a.mlir --input q=in.npz -o in.npz",
    ],
)
def test_no_command_writes_over_what_it_was_given(races, tmp_path, line):
    for name in ("rule.py", "a.mlir", "t.json"):
        (tmp_path / name).write_text(name)
    np.savez(tmp_path / "in.npz", q=np.ones(3))
    (tmp_path / "link").symlink_to("rule.py")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, err = shapewise(*line.split())
    assert status == 1 and ("would replace the input" in err or "two outputs" in err)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_an_onnx_model_gets_inputs_whose_sizes_agree(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 10, opset_import: ["" : 21]>
    sum (float[batch, length, 8] a, float[batch, length, 8] b) => (float[batch, length, 8] c)
    { c = Add(a, b) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "sum.onnx")
    assert "a 1x128x8, b 1x128x8" in shapewise("bench", path, *QUICK).out
    assert "a 2x5x8, b 2x5x8" in shapewise("bench", path, "--shape", "b=2x5x8", *QUICK).out
    assert "unknown argument 'x'" in shapewise("bench", path, "--shape", "x=2", *QUICK).err


@pytest.mark.parametrize("command", ["bench", "sweep"])
@pytest.mark.parametrize("bad", ["absent.mlir", "torn.mlir", "f.py:absent", "odd.onnx"])
def test_a_subject_that_cannot_be_read_is_reported_and_left_out(races, tmp_path, command, bad):
    (tmp_path / "torn.mlir").write_text("func.func @main(")
    if bad == "odd.onnx":
        onnx = pytest.importorskip("onnx")
        text = '<ir_version: 10, opset_import: ["" : 21]> odd (float[2, 2] a) => (float b) { b = Det(a) }'
        onnx.save(onnx.parser.parse_model(text), tmp_path / bad)
    status, out, err = shapewise(command, bad, "f.py:pair", *QUICK, "--limit", 1)
    assert status == 1 and f"error: {bad}: " in err and "default" in out


@pytest.mark.slow
def test_a_language_model_is_timed_in_tokens_a_second(tmp_path):
    pytest.importorskip("gguf")
    from language_models import random_llama, save_folder

    save_folder(tmp_path, random_llama())
    sizes = "--prompt-tokens", 3, "--new-tokens", 2, "--weights", "int4", "--batch", 3
    status, out, err = shapewise(
        "bench", tmp_path, "--policy", "default", "--policy", "unfused", *sizes, *QUICK, "--json"
    )
    assert status == 0 and "compiling under unfused" in err
    found = [
        (r["measure"], r["policy"], round(r["tokens_per_second"] * r["seconds"]))
        for r in json.loads(out)["results"]
    ]
    assert found == [
        (phase, policy, n)
        for phase, n in (("prefill", 3), ("decode", 6))
        for policy in ("default", "unfused")
    ]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("absent.mlir", 1, "cannot read absent.mlir"),
        ("absent.mlir --policy fussed", 1, "did you mean 'fused'"),
        ("model.gguf --shape x=1", 2, "takes --prompt-tokens"),
        ("model.gguf --weights int3", 2, "one of int8, int4, none"),
    ],
)
def test_mistakes(line, status, message):
    outcome = shapewise("bench", *line.split())
    assert outcome.status == status and message in outcome.err


@pytest.mark.slow
def test_an_imported_layer_is_timed_cold(tmp_path):
    pytest.importorskip("gguf")
    from language_models import random_llama, save_folder

    save_folder(tmp_path, random_llama())
    assert shapewise("import", tmp_path, "-o", tmp_path / "ir", "--dim", "context=16").status == 0
    for flags in ((), ("--no-cold",)):
        out = shapewise("bench", tmp_path / "ir" / "decode.mlir", *QUICK, *flags).out
        assert "median" in out and ("cold weights" in out) != bool(flags)
