"""Policies from files, functions and tuning tables, and the attributes that override them."""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest

import shapewise as sw
from shapewise.cli.main import main
from shapewise.lab import grids
from shapewise.machine.target import find_target
from shapewise.mlir import read_module
from shapewise.passes.plan import plan_module
from shapewise.passes.planning.table import Table

POLICIES = Path(__file__).parents[2] / "examples" / "policies"
FORMAT_1 = (Path(__file__).parent / "data" / "table_format_1.json").read_text()
TINY = grids.attention(heads=1, length=3, head_size=2).text
SOFTMAX = """func.func @main(%x: tensor<2x8xf32>) -> tensor<2x8xf32> {
  %out = sw.softmax %x : (tensor<2x8xf32>) -> tensor<2x8xf32>
  func.return %out : tensor<2x8xf32>
}"""

pytestmark = pytest.mark.filterwarnings("ignore:.*tuned on another CPU")


def decide(text, policy, threads=2):
    (decision,) = plan_module(read_module(text), policy, threads)
    return decision


def rule(expression):
    return f"def choose(problem, target, candidates):\n    return {expression}\n"


@pytest.mark.parametrize(
    ("sample", "op", "flops", "choices"),
    [
        (grids.attention(heads=2, length=8, head_size=4), "attention", 4 * 2 * 8 * 8 * 4, "fused"),
        (grids.qmatmul(m=2, n=8, k=64), "qmatmul", 2 * 2 * 8 * 64, "fused"),
        (grids.experts(experts=2, rows=5, n=8, k=16), "grouped_matmul", 2 * 5 * 8 * 16, "align_rows"),
    ],
)
def test_a_policy_sees_the_problem_and_every_choice(sample, op, flops, choices):
    def choose(problem, target, candidates):
        assert (problem.op, problem.flops, problem.types["result"]) == (op, flops, "f32")
        assert problem.bytes > 0 and target.vector_bits >= 128 and target.l1_bytes < target.l2_bytes
        assert len({(getattr(c, choices), c.threads) for c in candidates}) == 4
        assert [c.estimate for c in candidates] == sorted(c.estimate for c in candidates)
        return candidates[-1].because("the dearest")

    decision = decide(sample.text, choose)
    assert decision.op.plan == decision.candidates[-1].plan
    assert decision.op.reason == "the dearest"


def eager(problem, target, candidates):
    return max(candidates, key=lambda candidate: (candidate.fused, candidate.threads))


@pytest.mark.parametrize("file", ["size_threshold.py", "spare_cores.py"])
def test_the_example_policies_give_up_a_thread_only_where_it_gains_little(file):
    def chosen(policy, length):
        module = read_module(grids.attention(length=length, head_size=16).text)
        return plan_module(module, policy, 2, "avx2")[0].chosen

    assert chosen(POLICIES / file, 512).plan == chosen("default", 512).plan
    pairs = [(chosen(POLICIES / file, length), chosen("default", length)) for length in range(16, 64, 2)]
    assert any(own.threads < default.threads for own, default in pairs)
    assert all(
        own.fused == default.fused and own.estimate < default.estimate + 2e-5 for own, default in pairs
    )


def test_a_file_works_as_a_pass_option(tmp_path, capsys):
    (tmp_path / "a.mlir").write_text(TINY)
    assert (
        main(["opt", str(tmp_path / "a.mlir"), "-p", f'sw-plan{{policy="{POLICIES}/size_threshold.py"}}'])
        == 0
    )
    assert 'reason = "too small to wake a thread for"' in capsys.readouterr().out


def test_editing_a_policy_never_gives_stale_code(tmp_path):
    file, q, kernels = tmp_path / "mine.py", np.ones((1, 1, 3, 2), np.float32), []
    for index in "010":
        # The same size and time stamp, which would fool a bytecode cache.
        file.write_text(rule(f"next(c for c in candidates if c.fused == {index})"))
        os.utime(file, (0, 0))
        kernels.append(len(sw.compile(TINY, policy=file, threads=1).profile(q, q, q)))
    assert kernels == [3, 1, 3]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (rule("1 / 0"), r"mine.py:2:\d+: error: .*ZeroDivisionError"),
        (rule("__import__('sys').exit(0)"), "SystemExit"),
        (rule("None"), "must return one of the candidates"),
        (rule("candidates"), "must return one of the candidates"),
        (rule("__import__('dataclasses').replace(candidates[0], threads=99)"), "one of the candidates"),
        (rule("("), r"mine.py:2:\d+: error: .*SyntaxError"),
        ("def choose(problem): pass", "TypeError"),
        ("def pick(problem, target, candidates): pass", "must define choose"),
    ],
)
def test_a_bad_policy_gets_a_clear_error(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(sw.ShapewiseError, match=message):
        decide(TINY, tmp_path / "mine.py")


@pytest.mark.parametrize(
    ("attribute", "fused", "threads"),
    [
        ('policy = "unfused"', False, 2),
        ("plan = #sw.plan<threads = 1>", True, 1),
        ("plan = #sw.plan<fused = false, threads = 1>", False, 1),
        ('plan = #sw.plan<fused = false, threads = 1, kernel = "direct">', False, 1),
    ],
)
def test_an_attribute_overrides_the_policy_on_its_op_only(attribute, fused, threads):
    head, op, tail = TINY.split("\n", 2)
    overridden = op.replace("%out", "%first").replace(" : (", f" {{{attribute}}} : (")
    module = read_module("\n".join([head, overridden, op, tail]))
    plans = [decision.op.plan for decision in plan_module(module, eager, 2)]
    assert [(plan.fused, plan.threads) for plan in plans] == [(fused, threads), (True, 2)]


def test_a_table_settles_what_it_has_seen_and_the_default_the_rest(tmp_path):
    default, table = decide(TINY, "default"), tmp_path / "table.json"
    odd = next(c for c in reversed(default.candidates) if c.threads == 2)
    saved = Table.for_this_machine(find_target())
    saved.plans[default.problem.key] = default.problem, odd.plan
    table.write_text(saved.text())
    with warnings.catch_warnings(action="error"):
        assert decide(TINY, table).chosen.plan == odd.plan != default.chosen.plan
    for text, threads, why in [(SOFTMAX, 2, "not in table.json"), (TINY, 1, "is no candidate here")]:
        chosen = decide(text, table, threads).chosen
        assert chosen.plan == decide(text, "default", threads).chosen.plan
        assert why in chosen.reason


def test_a_table_from_another_cpu_warns_and_is_used(tmp_path):
    (tmp_path / "table.json").write_text(FORMAT_1.replace("znver3", "pentium"))
    with pytest.warns(UserWarning, match="tuned on another CPU, pentium"):
        assert decide(SOFTMAX, tmp_path / "table.json").chosen.threads == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "latin-1"])
def test_a_table_of_format_1_reads_in_any_encoding(tmp_path, encoding):
    table = tmp_path / "réglé à la main.json"
    table.write_bytes(FORMAT_1.replace("znver3", "é").replace("\n", "\r\n").encode(encoding))
    chosen = decide(SOFTMAX, table).chosen
    assert (chosen.threads, chosen.reason) == (2, f"measured fastest, in {table.name}")


def twice():
    table = json.loads(FORMAT_1)
    (entry,) = table["entries"]
    return json.dumps(table | {"entries": [entry, entry | {"plan": entry["plan"] | {"threads": 1}}]})


DAMAGE = {
    "table.json:1:1: error: not valid JSON": "",
    r"table.json:2:\d+: error: not valid JSON": FORMAT_1[:100],
    "nests too deeply": "[" * 100_000,
    "enormous number": "9" * 5000,
    "expected a JSON object": "[]",
    "field 'format' is missing": "{}",
    "has format 3": '{"format": 3, "other": 1}',
    "did you mean 'entries'": FORMAT_1.replace("entries", "entrys"),
    "entry 1: .*did you mean 'softmax'": FORMAT_1.replace("softmax", "sofmax"),
    "did you mean 'columns'": FORMAT_1.replace('"columns', '"colums'),
    "did you mean 'f32'": FORMAT_1.replace("f32", "fp32"),
    "did you mean 'threads'": FORMAT_1.replace("threads", "thread"),
    "did you mean 'rowwise'": FORMAT_1.replace("rowwise", "rowise"),
    "threads must be an integer, not true": FORMAT_1.replace('"threads": 2', '"threads": true'),
    "threads must be in 1..1024": FORMAT_1.replace('"threads": 2', '"threads": 0'),
    "field 'pad' is given twice": FORMAT_1.replace("splits", "pad"),
    "entry 2: an earlier entry": twice(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_table_is_refused(tmp_path, message):
    (tmp_path / "table.json").write_text(DAMAGE[message])
    with pytest.raises(sw.ShapewiseError, match=message):
        decide(SOFTMAX, tmp_path / "table.json")
