"""`shapewise sweep` and `tune`. No test depends on how long anything really takes."""

import csv
import io
import itertools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from front_door import example, one_op, pretended_timings, shapewise

import shapewise as sw
from shapewise.cli.main import main
from shapewise.dialects.printer import print_module
from shapewise.lab import compiled, grids, sweep
from shapewise.lab.calibration import fitting_subjects
from shapewise.lab.subjects import read_subjects
from shapewise.mlir import read_module
from shapewise.passes.plan import plan_module
from shapewise.passes.planning.policies import load_policy

ROOT = Path(__file__).parents[2]
GRID = ["--grid", "attention", "heads=1", "head_size=2", "length=2,3"]
QUICK = ["--limit", "2", "--seconds", "0", "--threads", "1"]


def test_the_shortlist_has_the_picks_and_every_family():
    candidates = plan_module(read_module(grids.attention(length=32).text), threads=2)[0].candidates
    families = {(c.fused, c.kernel, c.threads) for c in candidates}
    dearest = candidates[-1].plan
    plans = [candidate.plan for candidate in sweep.shortlist(candidates, [dearest], len(families) + 1)]
    assert dearest in plans and len(plans) == len(families) + 1 < len(candidates)
    assert {(plan.fused, plan.kernel, plan.threads) for plan in plans} == families
    assert len(sweep.shortlist(candidates, [dearest, candidates[0].plan], 1)) == 2
    assert len(sweep.shortlist(candidates, [dearest], None)) == len(candidates)


@pytest.fixture
def races(monkeypatch):
    """Stands in for the timing: unfused plans take 1 ms, and fused ones 4 ms. Lists the races that ran."""
    ran = []

    def pretend(choices, *_):
        ran.append([plan for choice in choices for _, plan in choice.plans])
        return pretended_timings({choice: 4e-3 if choice.fused else 1e-3 for choice in choices})

    monkeypatch.setattr(sweep, "race", pretend)
    return ran


def test_a_real_sweep_reports_every_policy(capsys):
    assert main(["sweep", *GRID[:-1], "length=3", *QUICK, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (result,) = report["results"]
    assert result["problem"]["sizes"]["keys"] == 3
    assert {timed["plan"]["fused"] for timed in result["candidates"]} == {True, False}
    for name, choice in result["policies"].items():
        (seconds,) = (timed["seconds"] for timed in result["candidates"] if timed["plan"] == choice["plan"])
        assert report["regret"][name]["worst"] == choice["regret"]
        assert choice["regret"] == pytest.approx(seconds / result["candidates"][0]["seconds"])
        assert choice["regret_interval"][0] <= choice["regret"] <= choice["regret_interval"][1]
    assert list(report["regret"]) == ["default", "fused", "unfused"]


def test_a_wrong_answer_fails_the_sweep_and_writes_no_table(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(compiled, "named_outputs", lambda arguments, arrays, result: {"result0": result + 1})
    assert main(["tune", *GRID[:-1], "length=3", *QUICK, "-o", str(tmp_path / "table.json")]) == 1
    assert "gives a wrong answer" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_wrong_plan_is_caught_after_a_right_one(monkeypatch):
    calls = itertools.count()
    monkeypatch.setattr(compiled, "named_outputs", lambda _, __, result: {"result0": result + next(calls)})
    status, _, err = shapewise("sweep", *GRID[:-1], "length=3", *QUICK)
    assert status == 1 and "gives a wrong answer" in err and next(calls) == 2


def test_a_journal_does_not_serve_other_ids(races, tmp_path):
    (tmp_path / "a.mlir").write_text(grids.experts(experts=4, rows=50, n=8, k=8).text)
    for ids, count in ((0, 1), (0, 1), (3, 2)):
        np.savez(tmp_path / "a.npz", group_ids=np.full(50, ids, np.int32))
        assert shapewise("sweep", tmp_path, *QUICK, "--journal", tmp_path / "journal").status == 0
        assert len(races) == count


def test_names_stay_text_in_the_table_the_csv_and_the_plot(races, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    name = '=SUM(1,"2") [red]$x^$'
    (tmp_path / f"{name}.mlir").write_text(grids.attention(length=3).text)
    files = ["-o", str(tmp_path / "times.csv"), "--plot", str(tmp_path / "plot.svg")]
    assert main(["sweep", str(tmp_path), *QUICK, "--plans", *files]) == 0
    assert f"% {name} unfused 1.00" in " ".join(capsys.readouterr().out.split())
    rows = list(csv.DictReader(io.StringIO((tmp_path / "times.csv").read_text())))
    assert {row["name"] for row in rows} == {f"'{name}"}
    assert {(row["fused"], row["over_best"]) for row in rows} == {("False", "1"), ("True", "4")}
    assert "[red]$x^$" in (tmp_path / "plot.svg").read_text()


def test_an_interrupted_sweep_resumes_and_a_finished_one_starts_afresh(races, monkeypatch, capsys):
    pretend = sweep.race

    def interrupted(*arguments):
        if races:
            raise KeyboardInterrupt
        return pretend(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(sweep, "race", interrupted)
        assert main(["sweep", *GRID, *QUICK]) == 130
    assert "resume" in capsys.readouterr().err
    assert main(["sweep", *GRID, *QUICK, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["results"]) == len(races) == 2
    assert main(["sweep", *GRID, *QUICK]) == 0
    assert len(races) == 4


def test_a_journal_serves_an_edited_policy_and_survives_a_torn_line(races, tmp_path, capsys):
    policy, journal = tmp_path / "mine.py", tmp_path / "journal"

    def regret(fused):
        policy.write_text(
            f"choose = lambda p, t, candidates: next(c for c in candidates if c.fused is {fused})"
        )
        options = ["--policy", str(policy), "--journal", str(journal), "--limit", "all", "--json"]
        assert main(["sweep", *GRID, *options]) == 0
        return round(json.loads(capsys.readouterr().out)["regret"]["mine"]["worst"], 6)

    assert (regret(True), regret(False), len(races)) == (4, 1, 2)
    journal.write_bytes(journal.read_bytes()[:-20])
    assert (regret(True), regret(False), len(races)) == (4, 1, 3)


def test_a_file_that_is_no_journal_is_left_alone(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    assert main(["sweep", *GRID, "--journal", str(tmp_path / "notes")]) == 1
    assert "not the journal of a sweep" in capsys.readouterr().err
    assert (tmp_path / "notes").read_text() == "mine"


def test_an_unusable_cache_costs_only_the_resuming(races, monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHAPEWISE_CACHE_DIR", str(tmp_path / "file"))
    assert main(["sweep", *GRID, *QUICK]) == 0
    assert "cannot be resumed" in capsys.readouterr().err


def test_tune_saves_winners_that_a_later_compile_picks(races, tmp_path, capsys):
    file, table = str(ROOT / "examples" / "grouped_scales.mlir"), str(tmp_path / "table.json")
    assert main(["tune", file, "--shape", "x=30x256", "--limit", "all", "-o", table]) == 0
    for rows, reason in [(32, "measured fastest"), (300, "not in table.json")]:
        capsys.readouterr()
        assert main(["explain", file, "--shape", f"x={rows}x256", "--policy", table, "--json"]) == 0
        (decision,) = json.loads(capsys.readouterr().out)
        assert decision["reason"].startswith(reason)
        assert rows == 300 or not decision["fused"]


def reasons(*arguments):
    return [decision["reason"] for decision in json.loads(shapewise("explain", *arguments, "--json").out)]


@pytest.mark.parametrize("name", ["grouped_scales", "masked_mha_decode", "skewed_experts"])
def test_a_table_hits_wherever_no_sizes_are_given(races, tmp_path, name):
    file, table = example(name), tmp_path / "table.json"
    assert shapewise("tune", file, "-o", table).status == 0
    assert reasons(file, "--policy", table) == ["measured fastest, in table.json"]
    assert "measured fastest" in shapewise("opt", file, "-p", f"sw-plan{{policy={table}}}").out


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_table_hits_whether_the_weights_are_bound_or_not(races, tmp_path, is_bound):
    (tmp_path / "a.mlir").write_text(one_op("matmul", "3x24xf32", "transpose_b", x="3x8xf32", w="24x8xf32"))
    assert shapewise("tune", tmp_path, "-o", tmp_path / "table.json").status == 0
    table, said = load_policy(tmp_path / "table.json"), []

    def choose(*question):
        said.append(table.choose(*question))
        return said[-1]

    x, weights = np.ones((3, 8), np.float32), {"w": np.ones((24, 8), np.float32)}
    program = sw.compile(tmp_path / "a.mlir", policy=choose, constants=weights if is_bound else {})
    assert (program(x, **({} if is_bound else weights)) == 8).all()
    assert [choice.reason for choice in said] == ["measured fastest, in table.json"]


def test_tune_keeps_the_default_and_sweep_names_no_winner_inside_the_interval(monkeypatch, tmp_path):
    def pretend(choices, *_):
        """The last choice seems 5% faster."""
        return pretended_timings({c: 0.95 if c == choices[-1] else 1 for c in choices}, doubt)

    monkeypatch.setattr(sweep, "race", pretend)
    file, table = example("unaligned_head"), tmp_path / "table.json"
    (default,) = json.loads(shapewise("explain", file, "--json").out)
    for doubt in (0.1, 0.01):
        assert shapewise("tune", file, "-o", table).status == 0
        (entry,) = json.loads(table.read_text())["entries"]
        assert (entry["plan"].items() <= default.items()) == (doubt == 0.1)
        assert ("no difference found" in shapewise("sweep", file).out) == (doubt == 0.1)


def test_tune_never_trades_int8_activations_for_floats(races, tmp_path):
    grid = "--grid", "qmatmul", "m=4", "n=64", "k=64", "activations=int8"
    assert shapewise("tune", *grid, "--limit", "all", "-o", tmp_path / "table.json").status == 0
    assert len(races[0]) > 1 and all(plan.fused and plan.kernel != "blocked" for plan in races[0])


def test_tune_takes_several_shapes_and_adds_to_its_table(races, tmp_path):
    file, table = example("grouped_scales"), tmp_path / "table.json"
    assert shapewise("tune", file, "--shape", "x=1x256", "--shape", "x=8x256", "-o", table).status == 0
    assert shapewise("tune", file, "--shape", "x=8x256", "--shape", "x=96x256", "-o", table).status == 0
    assert [entry["sizes"]["m"] for entry in json.loads(table.read_text())["entries"]] == [1, 8, 96]
    for rows in (1, 8, 96):
        assert reasons(file, "--shape", f"x={rows}x256", "--policy", table)[0].startswith("measured fastest")


def test_tune_leaves_a_file_that_is_no_table_and_that_of_another_cpu(races, tmp_path):
    (table := tmp_path / "table.json").write_text('{"name": "mine"}')
    status, _, err = shapewise("tune", *GRID, "-o", table)
    assert (status, races, table.read_text()) == (1, [], '{"name": "mine"}') and "name another file" in err
    old = (ROOT / "tests/passes/data/table_format_1.json").read_text()
    table.write_text(old.replace("znver3", "pentium"))
    status, _, err = shapewise("tune", *GRID, "-o", table)
    assert (status, races, table.read_text()) == (1, [], old.replace("znver3", "pentium"))
    assert "tuned on another CPU" in err


def test_arrays_beside_a_file_are_its_inputs_and_weights_are_constants(tmp_path):
    sample = grids.experts(experts=4, rows=50, n=8, k=8, skew=1)
    (tmp_path / "a.mlir").write_text(sample.text.replace(" {sw.constant}", ""))
    np.savez(tmp_path / "a.npz", **sample.inputs)
    (measured,) = read_subjects([str(tmp_path)], {}, use_arrays_beside=True)
    assert np.bincount(measured.inputs["group_ids"]).tolist() == [24, 12, 8, 6]
    assert [a.name for a in measured.with_weights_bound().arguments if a.constant] == ["w"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("sweep", 2, "give IR files"),
        ("sweep --grid atention", 1, "did you mean 'attention'"),
        ("sweep --grid attention lenght=4", 1, "did you mean 'length'"),
        ("sweep --grid attention length=4,x", 1, "length takes whole numbers"),
        ("sweep --grid attention length=4 length=5", 1, "given twice"),
        ("sweep --grid attention type=f64", 1, "unknown value of type"),
        ("sweep --grid attention heads=3 kv_heads=2", 1, "attention heads=3 kv_heads=2: "),
        ("sweep --grid attention batch=1000000 length=100000", 1, "needs"),
        ("sweep --grid attention --policy fussed", 1, "did you mean 'fused'"),
        ("sweep --grid attention --limit 0", 2, "--limit"),
        ("sweep --grid attention --seconds nan", 2, "--seconds"),
        ("sweep --grid attention --plot a.bmp", 1, "must end in .png"),
        ("sweep --grid attention -o missing/a.csv", 1, "no such folder"),
        ("sweep .", 1, "holds no .mlir file"),
        ("sweep missing.mlir", 1, "cannot read missing.mlir"),
        ("tune --grid attention -o table.txt", 1, "must end in .json"),
    ],
)
def test_bad_input_is_refused_before_anything_is_timed(
    races, monkeypatch, tmp_path, capsys, words, status, message
):
    monkeypatch.chdir(tmp_path)
    assert main(words.split()) == status
    assert message in capsys.readouterr().err
    assert not races


def test_the_usual_grids_are_valid():
    assert all(len(list(grids.grid_subjects(kind, []))) > 4 for kind in grids.KINDS)


def test_no_held_out_shape_is_among_those_for_fitting():
    samples = runpy.run_path(str(ROOT / "benchmarks" / "lab_shapes.py"))["samples"]
    held_out = {print_module(read_module(sample.text)) for sample in samples().values()}
    fit = {print_module(case.module) for case in fitting_subjects()}
    assert len(held_out) >= 60 and not fit & held_out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny_mha", "masked_mha_decode", "skewed_experts", "grouped_scales"])
def test_every_candidate_of_an_example_is_right_and_its_table_is_used(name, tmp_path):
    file, table = str(ROOT / "examples" / f"{name}.mlir"), str(tmp_path / "table.json")
    assert main(["tune", file, "--limit", "all", "--seconds", "0", "--threads", "2", "-o", table]) == 0
    assert main(["run", file, "--policy", table, "--threads", "2", "--check"]) == 0
