"""`shapewise explain` says what was decided, and why."""

import json
from collections import Counter
from pathlib import Path

import pytest

from shapewise.cli.main import main
from shapewise.passes.decisions import listening
from shapewise.passes.fuse_kernels import FusionDecision
from shapewise.passes.plan import Decision
from shapewise.runtime.native import NativeCode

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def explain(capsys):
    def run(file, *options):
        assert main(["explain", str(file), *options]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in options else out

    return run


def test_each_op_gets_its_line_plan_reason_and_runners_up(explain):
    file = EXAMPLES / "tiny_mha.mlir"
    decisions = explain(file, "--json", "--threads", "2")
    assert [d["op"] for d in decisions] == ["sw.matmul", "sw.attention", "sw.matmul"]
    attention = decisions[1]
    assert attention["location"] == f"{file}:10:3"
    assert attention["source"] == file.read_text().splitlines()[9].strip()
    assert attention["problem"]["sizes"]["head_size"] == 2
    assert attention["problem"]["flops"] == 4 * 16 * 8 * 16 * 16 * 2
    estimates = [attention["estimate"], *(rival["estimate"] for rival in attention["runners_up"])]
    assert estimates == sorted(estimates)
    assert len({(rival["fused"], rival["threads"]) for rival in [attention, *attention["runners_up"]]}) == 4
    assert all(d["reason"] and not d["widened"] for d in decisions)


def test_the_text_shows_each_way_to_fuse_and_thread_and_all_shows_every_candidate(explain):
    options = EXAMPLES / "unaligned_head.mlir", "--threads", "2", "--policy", "unfused"
    short, long = explain(*options), explain(*options, "--all")
    plans = [line.split() for line in short.splitlines() if "fused, " in line and "block" in line]
    assert len({("fused," in words, "threads" in words) for words in plans}) == 4
    assert "--all lists them" in short and "--all" not in long
    assert long.count("fused, ") == 1 + len(explain(*options, "--json")[0]["runners_up"])


def test_several_subjects_are_explained_in_turn(explain):
    files = [str(EXAMPLES / name) for name in ("unaligned_head.mlir", "grouped_scales.mlir")]
    assert explain(*files, "--json") == explain(files[0], "--json") + explain(files[1], "--json")
    assert [line.split(",")[0] for line in explain(*files).splitlines() if ", under " in line] == files


def test_a_widened_index_comes_with_the_range_that_forced_it(explain):
    (decision,) = explain(EXAMPLES / "huge_gemv.mlir", "--json")
    highest = max(widening["high"] for widening in decision["widened"])
    assert (50000 - 4096) * 50000 <= highest < 50100 * 50000  # where the last task starts
    assert f"..{highest}" in explain(EXAMPLES / "huge_gemv.mlir", "--all")


def test_a_group_is_one_decision_and_a_near_miss_says_why_it_is_not(explain, tmp_path):
    file = EXAMPLES / "spelled_out_attention.mlir"
    (decision,) = explain(file, "--json", "--policy", "fused")
    assert (decision["op"], decision["fused"], decision["notes"]) == ("sw.attention", True, [])
    scores, heads = "tensor<1x12x512x512xf32>", "tensor<1x12x512x64xf32>"
    again = f"%more = sw.matmul %weights, %k : ({scores}, {heads}) -> {heads}\n"
    both = f'%both = sw.elementwise %out, %more {{kind = "add"}} : ({heads}, {heads}) -> {heads}\n'
    text = file.read_text().replace("func.return %out", f"{again}{both}func.return %both")
    (tmp_path / "miss.mlir").write_text(text)
    assert "not fused as attention: the softmax has a second user" in explain(tmp_path / "miss.mlir")


def test_padding_waste_is_reported(explain, tmp_path):
    text = (EXAMPLES / "skewed_experts.mlir").read_text()
    (tmp_path / "fixed.mlir").write_text(
        text.replace("{block", '{plan = #sw.plan<kernel = "blocked">, block')
    )
    (decision,) = explain(tmp_path / "fixed.mlir", "--json", "--shape", "ids=16")
    assert (decision["align_rows"], decision["problem"]["sizes"]["m"]) == (128, 16)
    assert decision["waste"] > 0.8
    assert f"{decision['waste']:.1%} of the arithmetic" in explain(
        tmp_path / "fixed.mlir", "--shape", "ids=16"
    )


def test_a_program_with_nothing_to_decide(explain, tmp_path):
    (tmp_path / "empty.mlir").write_text("func.func @main() {\n  func.return\n}\n")
    assert explain(tmp_path / "empty.mlir", "--json") == []
    assert "no op here needs a plan" in explain(tmp_path / "empty.mlir")


def test_a_wrong_shape_is_refused(capsys):
    assert main(["explain", str(EXAMPLES / "grouped_scales.mlir"), "--shape", "x=4x255"]) == 1
    assert "argument 'x' has shape [4, 255]" in capsys.readouterr().err


def test_two_policies_give_only_their_differences(explain, tmp_path):
    (tmp_path / "f.py").write_text("import numpy as np\ndef f(x): return np.exp(x) + 1, np.tanh(x.T @ x * 2)")
    (tmp_path / "all.py").write_text("fuse = lambda fusion, target: (fusion.kind != 'siblings', 'why not')")
    rule = "(fusion.kind != 'siblings' and 'exp' not in fusion.ops, 'exp is dear')"
    (tmp_path / "most.py").write_text(f"fuse = lambda fusion, target: {rule}")
    line = f"{tmp_path}/f.py:f", "--shape", "x=8x8", "--threads", "1", "--policy", str(tmp_path / "all.py")
    text = " ".join(explain(*line, "--policy", str(tmp_path / "most.py")).split())
    assert "chain of exp, add" in text and "all fused: why not most declined: exp is dear" in text
    assert "tanh" not in text and "matmul" not in text
    entries = explain(*line, "--policy", str(tmp_path / "most.py"), "--json")
    found = {(e["policy"], f["status"], *f["ops"]) for e in entries for f in e["fusions"]}
    assert found == {("all", "fused", "exp", "add"), ("most", "declined", "exp", "add")}
    (tmp_path / "same.py").write_text((tmp_path / "all.py").read_text())
    assert "They differ in 0 decisions" in explain(*line, "--policy", str(tmp_path / "same.py"))


def test_equal_layers_differ_once_and_a_policy_that_was_not_asked_gives_its_reason(explain, tmp_path):
    layer = "x = np.tanh(x * x * x + 1) @ w"
    (tmp_path / "f.py").write_text(
        f"import numpy as np\ndef f(x, w):\n  for _ in range(3): {layer}\n  return x"
    )
    (tmp_path / "chains.py").write_text("fuse = lambda fusion, target: fusion.kind == 'chain'")
    (tmp_path / "none.py").write_text(
        "def partition(graph, target):\n"
        "    for fusion in graph.fusions(): graph = graph.decline(fusion, 'never mind')\n"
        "    return graph"
    )
    sizes = "--shape", "x=8x8", "--shape", "w=8x8", "--threads", "1"
    policies = "--policy", f"{tmp_path}/chains.py", "--policy", f"{tmp_path}/none.py"
    text = " ".join(explain(f"{tmp_path}/f.py:f", *sizes, *policies).split())
    assert "They differ in 4 decisions" in text and text.count("(and 2 more like it)") == 4
    assert (
        "chain of mul, mul, add, tanh" in text and "none apart: part of it is declined (never mind)" in text
    )
    assert text.count("chains fused: by other steps none declined: never mind") == 3


def test_the_temporaries_peak_is_what_lies_between_kernels(explain):
    file, scores = EXAMPLES / "unaligned_head.mlir", 2 * 8 * 33 * 33 * 4
    assert explain(file, "--policy", "unfused", "--json")[0]["peak_bytes"] == 2 * scores
    assert "Temporaries peak at 139.4 kB." in explain(file, "--policy", "unfused")
    assert "Temporaries peak at 0 bytes." in explain(file, "--policy", "fused")


@pytest.mark.slow
def test_the_kernels_and_plans_of_a_model_are_those_that_generate_runs(explain, tmp_path, monkeypatch):
    pytest.importorskip("gguf")
    from language_models import random_llama, save_folder

    from shapewise.models import load

    save_folder(tmp_path, random_llama())
    entries = explain(tmp_path, "--prompt-tokens", "5", "--new-tokens", "2", "--json")
    model, ran, bind = load(tmp_path), {}, NativeCode.bind

    def noting(code, *arguments):
        ran[code] = Counter(name for name, _ in code.manifest.kernels)
        return bind(code, *arguments)

    monkeypatch.setattr(NativeCode, "bind", noting)
    with listening() as heard:
        assert len(list(model.generate([1, 2, 3, 4, 5], 3, stop_at_eos=False))) == 3
    phases = [[e for e in entries if e["subject"].endswith(phase)] for phase in ("prefill", "decode")]
    assert [sum((Counter(e["kernels"]) for e in phase), Counter()) for phase in phases] == [*ran.values()]
    plans = {decision.op: decision.chosen.plan.as_dict() for decision in heard.of(Decision)}.values()
    assert all(plan.items() <= entry.items() for plan, entry in zip(plans, entries, strict=True))
    listed = {(f["id"], f["status"]) for e in entries for f in e["fusions"] if f["status"] != "illegal"}
    assert listed and listed == {(f.id, f.status) for f in heard.of(FusionDecision) if f.fusion}


def test_a_source_line_is_read_again_after_an_edit(explain, tmp_path):
    for body in ("x * 2", "x + x + 1"):
        (tmp_path / "f.py").write_text(f"def f(x):\n    return {body}\n")
        decisions = explain(f"{tmp_path}/f.py:f", "--shape", "x=4", "--json")
        assert decisions[0]["source"] == f"return {body}"
