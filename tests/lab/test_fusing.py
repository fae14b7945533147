"""`explain`, `sweep` and `tune` on fusions. No test depends on how long anything really takes."""

import csv
import io
import json

import numpy as np
import pytest
from front_door import EXAMPLES, example, pretended_timings, shapewise

import shapewise as sw
from shapewise.lab import sweep
from shapewise.passes.planning.policies import load_policy

MLP = example("gated_mlp")
ONLY = "--only", "fusions", "--shape", "x=4x256", "--threads", 1


def fusions(file, *options):
    status, out, err = shapewise("explain", file, "--json", *options)
    assert status == 0, err
    return [fusion for decision in json.loads(out) for fusion in decision["fusions"]]


@pytest.fixture
def races(monkeypatch):
    """Stands in for the timing: taking a prologue costs 1 ms, and so does declining any other fusion."""
    ran = []

    def pretend(rivals, *_):
        ran.append(rivals)
        wrong = {r: sum(fuse == (f.kind == "prologue") for f, fuse in r.answers) for r in rivals}
        return pretended_timings({rival: 1e-3 * (1 + count) for rival, count in wrong.items()})

    monkeypatch.setattr(sweep, "race", pretend)
    return ran


def test_explain_says_what_was_fused_declined_and_illegal(tmp_path):
    (rule := tmp_path / "rule.py").write_text(
        "fuse = lambda fusion, target: (fusion.kind in ('chain', 'siblings', 'epilogue'), 'mine')"
    )
    found = fusions(MLP, "--policy", rule)
    assert {f["reason"] for f in found if f["status"] != "illegal"} == {"mine"}
    assert {f["kind"] for f in found if f["status"] == "fused"} == {"chain", "siblings", "epilogue"}
    assert {"prologue", "products"} <= {f["kind"] for f in found if f["status"] == "declined"}
    assert any(f["locations"][0] == f"{MLP}:10:3" and f["saved_bytes"] > 0 for f in found)
    text = MLP.read_text().replace('sw.elementwise %g {kind = "neg"}', "sw.cumsum %g")
    (tmp_path / "rows.mlir").write_text(text)
    out = " ".join(shapewise("explain", tmp_path / "rows.mlir", "--policy", rule).out.split())
    assert "illegal epilogue of" in out and "sw.cumsum does not fuse" in out and "declined prologue of" in out


def test_explain_shows_the_python_line_of_a_traced_op(tmp_path):
    x = np.ones((2, 8), np.float32)
    (tmp_path / "a.mlir").write_text(sw.jit(lambda x: np.exp(x) + 1).ir(x) + "\n")
    first, _ = json.loads(shapewise("explain", tmp_path / "a.mlir", "--json").out)
    assert "np.exp(x) + 1" in first["source"]
    (tmp_path / "b.mlir").write_text(sw.jit(lambda x: sw.rms_norm(x + x, x[0])).ir(x))
    assert [f["status"] for f in fusions(tmp_path / "b.mlir", "--policy", "fused")] == ["fused"]


def test_a_sweep_judges_each_rule_and_keeps_a_journal(races, tmp_path):
    roofline = EXAMPLES / "policies" / "roofline.py"
    line = "sweep", MLP, *ONLY, "--journal", tmp_path / "journal", "--policy", "fused", "--policy", "unfused"
    report = json.loads(shapewise(*line, "--policy", roofline, "--json").out)
    (result,) = report["fusions"]
    best, none = result["choices"][0], next(c for c in result["choices"] if c["choice"] == "fuse none")
    assert (report["results"], best["choice"], none["chosen_by"]) == ([], "no prologue", ["unfused"])
    assert (
        report["regret"]["unfused"]["worst"]
        == result["gain"]
        == pytest.approx(none["seconds"] / best["seconds"])
    )
    assert result["policies"]["fused"]["choice"] == "fuse all" and "roofline" in report["regret"]
    rows = list(csv.DictReader(io.StringIO(shapewise(*line, "--policy", roofline, "--csv").out)))
    assert rows[0]["fusions"].startswith("fuse all but: prologue of") and len(races) == 1


def test_tune_saves_the_answers_that_won(races, tmp_path):
    table = tmp_path / "table.json"
    assert shapewise("tune", MLP, *ONLY, "-o", table).status == 0
    assert json.loads(table.read_text())["format"] == 2
    asked = [f for f in fusions(MLP, *ONLY[2:], "--policy", table) if f["status"] != "illegal"]
    assert {f["reason"] for f in asked} == {"measured fastest, in table.json"}
    assert {f["kind"] for f in asked if f["status"] == "declined"} == {"prologue"}
    assert "not in table.json" in fusions(MLP, "--shape", "x=99x256", "--policy", table)[0]["reason"]


def test_a_table_tuned_on_a_recording_serves_the_recorded_function(tmp_path, monkeypatch):
    x, weights = np.ones((5, 32), np.float32), sw.pack_weights(np.ones((32, 32), np.float32), quantize="int4")

    def layer(x):
        return np.tanh(sw.qmatmul(x + x, weights))

    with sw.record(tmp_path / "ran"):
        expected = sw.jit(layer, dynamic={"x": [0]}, threads=1)(x)
    monkeypatch.setattr(sweep, "race", lambda rivals, *_: pretended_timings(dict.fromkeys(rivals, 1)))
    assert shapewise("tune", tmp_path / "ran", "--threads", 1, "-o", tmp_path / "table.json").status == 0
    table, reasons = load_policy(tmp_path / "table.json"), []

    class Listener:
        def choose(self, problem, target, candidates):
            chosen = table.choose(problem, target, candidates)
            reasons.extend([chosen.reason] * (len(candidates) > 1))
            return chosen

        def fuse(self, *question):
            reasons.append(table.fuse(*question)[1])
            return table.fuse(*question)

    assert np.array_equal(sw.jit(layer, dynamic={"x": [0]}, threads=1, policy=Listener())(x), expected)
    assert len(reasons) >= 3 and set(reasons) == {"measured fastest, in table.json"}


def test_a_grid_of_layers_is_drawn(races, tmp_path):
    pytest.importorskip("matplotlib")
    grid = "--grid", "layer", "width=32", "kind=norm,qkv", "rows=1,8", "--only", "fusions"
    assert shapewise("sweep", *grid, "--plot", tmp_path / "plot.svg").status == 0
    assert "kind=qkv" in (picture := (tmp_path / "plot.svg").read_text()) and "no prologue" in picture
