"""`explain`, `sweep` and `tune` on fusions. No test depends on how long anything really takes."""

import csv
import io
import json

import numpy as np
import pytest
from front_door import EXAMPLES, example, pretended_timings, shapewise

import shapewise as sw
from shapewise.lab import sweep
from shapewise.lab.compiled import Compiled
from shapewise.lab.subjects import read_subjects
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
    assert "illegal products of" in out and "can precede a scan" in out and "declined prologue of" in out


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


CHAIN = """
import numpy as np
def chain(x): return np.tanh(np.exp(x) * x)
chain.example = (np.ones((4, 8), np.float32),)
"""


@pytest.fixture
def chain(tmp_path, monkeypatch):
    """Three ops, whose times are pretended: 1 ms for each kernel, and 2 more for one that has all three."""

    def seconds(choice):
        return sum(3e-3 if len(kernel["ops"]) == 3 else 1e-3 for kernel in choice.fields["kernels"])

    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.py").write_text(CHAIN)
    monkeypatch.setattr(sweep, "race", lambda rivals, *_: pretended_timings({r: seconds(r) for r in rivals}))


def test_every_partition_is_timed_and_gives_each_policy_its_regret(chain):
    line = "sweep", "f.py", "--partitions", 50, "--policy", "never"
    found = json.loads(shapewise(*line, "--json").out)
    rows = {
        " | ".join(" ".join(kernel["ops"]) for kernel in each["kernels"]): (
            each["seconds"],
            each["peak_bytes"],
        )
        for each in found["partitions"]
    }
    assert rows == {
        "exp mul tanh": (3e-3, 0),
        "exp | mul tanh": (2e-3, 128),
        "exp mul | tanh": (2e-3, 128),
        "exp | mul | tanh": (3e-3, 256),
    }
    assert found["regret"] == {"default": 1.5, "never": 1.5}
    assert found["record"]["command"] == "shapewise sweep f.py --partitions 50 --policy never --json"
    assert "4 partitions timed of 4 seen" in shapewise(*line).out
    assert len(json.loads(shapewise(*line, "--partitions", 3, "--json").out)["partitions"]) == 3
    for row in csv.DictReader(io.StringIO(shapewise(*line, "--csv").out)):
        assert min(float(row[column]) for column in ("estimate", "flops", "bytes")) > 0


def test_a_cost_model_is_judged_by_the_partitions_times(chain, tmp_path):
    for name, scale in (("right", 1e-3), ("doubled", 2e-3)):
        (tmp_path / f"{name}.py").write_text(
            f"estimate = lambda k, _: {scale} * (3 if len(k.ops) == 3 else 1)\n"
            "fuse = lambda fusion, _: fusion.gain > 0  # the default would break the tie to save memory"
        )
    (tmp_path / "flat.py").write_text("estimate = lambda kernel, target: 1e-3")
    policies = [f"--policy={name}.py" for name in ("right", "doubled", "flat")]
    found = json.loads(shapewise("sweep", "f.py", "--partitions", 9, *policies, "--json").out)
    errors = {name: [*figures.values()] for name, figures in found["cost_models"].items()}
    assert (errors["right"], errors["doubled"]) == (pytest.approx([1, 1, 1]), pytest.approx([2, 1, 1]))
    assert errors["flat"] == pytest.approx([3**0.25, 3**0.25, 1.5]) and "default" in errors
    assert (found["regret"]["right"], found["regret"]["flat"]) == (1, 1.5)


def test_partitions_with_recomputing_are_all_found_and_right(tmp_path):
    (tmp_path / "f.py").write_text(
        CHAIN.replace("np.tanh(np.exp(x) * x)", "(y := np.exp(x)).max(0) + y.max(1)[0]")
    )
    expected = set()

    def partition(graph, target):
        pending = [graph]
        while pending:
            if (each := pending.pop()) not in expected:
                expected.add(each)
                pending += map(each.apply, each.fusions())
        return graph

    Compiled(*read_subjects([str(tmp_path / "f.py")], {}), partition, 1).specialize()
    line = "sweep", tmp_path / "f.py", "--partitions", 99, "--seconds", 0, "--threads", 1, "--json"
    found = [sorted(k["ops"] for k in p["kernels"]) for p in json.loads(shapewise(*line).out)["partitions"]]
    assert any(sum("exp" in ops for ops in kernels) == 2 for kernels in found)
    assert all(sorted([*kernel.ops] for kernel in graph.kernels) in found for graph in expected)


@pytest.mark.parametrize("command", [("bench", "--seconds", 0), ("sweep", "--partitions", 2)])
def test_several_sizes_are_drawn_as_curves_from_the_smallest_on(chain, tmp_path, command):
    pytest.importorskip("matplotlib")
    sizes = "--shape", "x=16x8", "--shape", "x=2x8", "--policy", "never"
    assert shapewise(*command, "f.py", *sizes, "--plot", "plot.svg").status == 0
    picture = (tmp_path / "plot.svg").read_text()
    assert picture.index("x=2x8") < picture.index("x=16x8") and picture.count("chain -->") == 1


def test_a_function_that_is_called_twice_counts_twice_in_its_partitions(chain, tmp_path):
    t = "tensor<4x8xf32>"
    (tmp_path / "twice.mlir").write_text(f"""
    func.func private @layer(%x: {t}) -> {t} {{
      %a = sw.elementwise %x {{kind = "exp"}} : ({t}) -> {t}
      %b = sw.elementwise %a {{kind = "tanh"}} : ({t}) -> {t}
      func.return %b : {t}
    }}
    func.func @main(%x: {t}) -> {t} {{
      %a = func.call @layer(%x) : ({t}) -> {t}
      %b = func.call @layer(%a) : ({t}) -> {t}
      func.return %b : {t}
    }}""")
    found = json.loads(shapewise("sweep", "twice.mlir", "--partitions", 9, "--json").out)["partitions"]
    kernels = [[(k["ops"], k["runs"]) for k in each["kernels"] if k["flops"]] for each in found]
    assert kernels == [[(["exp", "tanh"], 2)], [(["exp"], 2), (["tanh"], 2)]]
    assert [each["bytes"] for each in found] == [512, 1024]
