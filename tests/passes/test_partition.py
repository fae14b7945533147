"""A policy that sets the order: the graph that it gets, and the published heuristics."""

from types import SimpleNamespace

import numpy as np
import pytest
from front_door import ROOT
from support import values

import shapewise as sw
from shapewise.mlir import read_module
from shapewise.passes.decisions import listening
from shapewise.passes.fuse_kernels import FusionDecision, Partition
from shapewise.passes.lower_to_tiles import LowerToTilesPass
from shapewise.passes.pipeline import run_pipeline
from shapewise.passes.plan import Decision
from shapewise.passes.planning.policies import load_policy

PUBLISHED = [
    ROOT / "examples" / "policies" / f"{name}.py"
    for name in ("xla", "priority", "inductor", "tvm", "tinygrad")
]


def layer(x, gain, up, down):
    h = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain
    e = np.exp(h @ up / 8)
    return x + (e / e.sum(-1, keepdims=True) * e) @ down


INPUTS = [values(shape, seed=seed) for seed, shape in enumerate([(200, 64), (64,), (64, 96), (96, 64)])]


def decided(function, arrays, policy):
    with listening() as heard:
        run_pipeline(read_module(sw.jit(function).ir(*arrays)), policy, 2, "avx2", stop=LowerToTilesPass)
    return heard


def kernels(function, arrays, policy):
    return [kernel.ops for kernel in decided(function, arrays, policy).of(Partition)[0].graph.kernels]


def test_a_graph_describes_its_kernels_and_is_not_changed_by_a_step():
    def partition(graph, target):
        square, total, *_ = before = graph.kernels
        assert (square.ops, square.kind, square.shape, square.dtype) == (
            ("mul",),
            "pointwise",
            (200, 64),
            "f32",
        )
        assert (total.ops, total.kind, total.reduced, total.inputs) == (
            ("reduce_sum",),
            "reduction",
            64,
            [square],
        )
        assert (
            square.users == [total] and square.bytes == 2 * 200 * 64 * 4 and square.location.endswith(":22")
        )
        step = next(f for f in graph.fusions() if (f.producer, f.consumer) == (square, total))
        after = graph.apply(step, "mine")
        assert graph.kernels == before and len(after.kernels) == len(before) - 1
        assert after.estimate == pytest.approx(graph.estimate - step.gain)
        assert after.estimate == pytest.approx(sum(kernel.estimate for kernel in after.kernels))
        copy = next(f for f in after.fusions() if f.duplicates and f.producer.ops == ("exp",))
        assert copy.kind == "recompute" and copy.extra_flops > 0
        return after

    fusions = decided(layer, INPUTS, partition).of(FusionDecision)
    assert [(d.ops, d.reason) for d in fusions if d.status == "fused"] == [(["mul", "sum"], "mine")]


def test_what_a_rule_refuses_whole_it_is_asked_in_parts():
    def fuse(fusion, target):
        return len(fusion.ops) <= 7

    assert len(kernels(sw.rms_norm, INPUTS[:2], fuse)) == 2


def test_a_bias_is_a_question_like_any_other():
    for combine in (np.add, np.multiply):
        function = lambda x, w, combine=combine: combine(x @ w, x)  # noqa: E731
        assert [len(kernels(function, [INPUTS[0], values((64, 64))], p)) for p in ("never", "default")] == [
            2,
            1,
        ]


def test_an_id_names_one_fusion_under_every_policy_and_can_overrule_it():
    taken = {d.id: d for d in decided(layer, INPUTS, "default").of(FusionDecision) if d.status == "fused"}
    refused = {d.id: d for d in decided(layer, INPUTS, "never").of(FusionDecision) if d.status == "declined"}
    common = next(name for name in taken if name in refused)
    assert taken[common].ops == refused[common].ops
    for policy in ("default", "search"):
        changed = decided(layer, INPUTS, load_policy(policy).overriding({common: False})).of(FusionDecision)
        assert common not in {d.id for d in changed if d.status == "fused"}


def test_a_kernel_is_planned_again_after_it_changes():
    def chain(x):
        for _ in range(30):
            x = x * x + 1
        return x

    threads = [d.chosen.threads for d in decided(chain, [values((64, 128))], "default").of(Decision)]
    assert threads == [1] * 60 + [2]


@pytest.mark.parametrize("policy", [*PUBLISHED, "search"], ids=lambda policy: getattr(policy, "stem", policy))
def test_a_published_heuristic_fuses_and_keeps_the_answer(policy):
    assert len(kernels(layer, INPUTS, policy)) <= len(kernels(layer, INPUTS, "never")) - 4
    np.testing.assert_allclose(sw.jit(layer, policy=policy)(*INPUTS), layer(*INPUTS), atol=1e-4)
    if policy != "search":
        assert len(policy.read_text().splitlines()) <= 75
        reasons = {d.reason for d in decided(layer, INPUTS, policy).of(FusionDecision)}
        assert "the partition leaves it" not in reasons and "None" not in reasons


def offered(graph, *ops):
    return next(fusion for fusion in graph.fusions() if fusion.ops == ops and not fusion.duplicates)


def three_steps(x):
    return np.tanh(np.exp(np.sin(x)).sum(-1))


def test_graphs_are_equal_by_their_kernels_and_know_their_peak():
    def partition(graph, target):
        left = graph.apply(offered(graph, "sin", "exp"))
        right = graph.apply(offered(graph, "exp", "sum"))
        ends = [side.apply(offered(side, "sin", "exp", "sum")) for side in (left, right)]
        assert left != right and ends[0] == ends[1] and ends[0].kernels == ends[1].kernels
        assert len({graph, graph.decline(graph.fusions()[0], "no"), left, right, *ends}) == 4
        assert ends[0].apply(ends[1].fusions()[0]).peak_bytes == 0
        matrix, column = 200 * 64 * 4, 200 * 4
        peaks = [step.peak_bytes for step in (graph, left, right, ends[0])]
        assert peaks == [2 * matrix, matrix + column, matrix + column, column]
        return graph

    decided(three_steps, INPUTS[:1], partition)


def test_a_value_is_a_temporary_unless_all_of_it_is_returned():
    def peak(function):
        return decided(function, INPUTS[:1], "never").of(Partition)[0].graph.peak_bytes

    assert peak(lambda x: np.exp(x).reshape(-1)) == 0
    assert peak(lambda x: np.exp(x)[:3]) == 200 * 64 * 4


def test_a_reason_to_decline_outlives_the_growth_of_its_kernels():
    def partition(graph, target):
        graph = graph.decline(offered(graph, "exp", "sum"), "too hot")
        graph = graph.decline(step := offered(graph, "sin", "exp"), "on second thoughts")
        return graph.apply(step, "taken")

    found = {
        d.reason: (d.status, d.ops) for d in decided(three_steps, INPUTS[:1], partition).of(FusionDecision)
    }
    assert found["too hot"] == ("declined", ["sin", "exp", "sum"])
    assert found["the partition leaves it"][0] == "declined" and "on second thoughts" not in found


def test_a_policy_s_estimate_stands_behind_gains_and_the_default_s_answers():
    def estimate(kernel, target):
        assert 0 < kernel.estimate < 1 and kernel not in (*kernel.inputs, *kernel.users)
        return np.float32(100 if {"exp", "reduce_sum"} <= set(kernel.ops) else 1)

    heard = decided(three_steps, INPUTS[:1], estimate)
    graph = heard.of(Partition)[0].graph
    assert [kernel.ops for kernel in graph.kernels] == [("sin", "exp"), ("reduce_sum", "tanh")]
    assert graph.estimate == 2 and {
        d.fusion.gain for d in heard.of(FusionDecision) if d.status == "fused"
    } == {1}
    for wrong in (None, float("nan"), "1", True):
        with pytest.raises(sw.ShapewiseError, match=r"test_partition.py.*finite number of seconds"):
            decided(
                three_steps, INPUTS[:1], SimpleNamespace(estimate=lambda kernel, target, wrong=wrong: wrong)
            )


@pytest.mark.parametrize(("reason", "text"), [("caf\udce9\x1b", r"caf\udce9\x1b"), (np.ones(2), "[1. 1.]")])
def test_any_reason_becomes_printable_text(reason, text):
    def choose(problem, target, candidates):
        return candidates[0].because(reason)

    for policy in (
        SimpleNamespace(choose=choose, fuse=lambda fusion, target: (True, reason)),
        SimpleNamespace(
            choose=choose, partition=lambda graph, target: graph.apply(graph.fusions()[0], reason)
        ),
    ):
        heard = decided(three_steps, INPUTS[:1], policy)
        assert heard.of(FusionDecision)[0].reason == heard.of(Decision)[0].chosen.reason == text


def test_tile_passes_are_checked_like_passes():
    assert load_policy(SimpleNamespace(tile_passes=[stage := LowerToTilesPass()])).tile_passes == (stage,)
    with pytest.raises(sw.ShapewiseError, match=r"tile_passes of policy .* must list instances"):
        load_policy(SimpleNamespace(tile_passes=[LowerToTilesPass]))


def test_a_policy_imports_the_file_beside_it_as_that_now_stands(tmp_path):
    for folder, most in (("a", 1), ("b", 2), ("b", 3)):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "most_ops.py").write_text(f"MOST = {most}\n")
        (rule := tmp_path / folder / "rule.py").write_text(
            "from most_ops import MOST\nfuse = lambda f, t: MOST\n"
        )
        assert load_policy(rule).fuse_function(None, None) == most


def test_search_is_no_worse_than_the_default_by_the_estimate():
    searched, default = (
        decided(layer, INPUTS, p).of(Partition)[0].graph.estimate for p in ("search", "default")
    )
    assert searched <= default * (1 + 1e-9)


def test_the_cost_model_knows_the_whole_program():
    """Alone, each matrix would stay in the cache."""

    def estimate(count):
        weights = [np.zeros((512, 512), np.float32)] * count
        ir = (
            sw.jit(lambda x, ws: [x @ w for w in ws])
            .ir(values((1, 512)), weights)
            .replace("512x512xf32>,", "512x512xf32> {sw.constant},")
        )
        with listening() as heard:
            run_pipeline(read_module(ir), "never", 1, "avx2", stop=LowerToTilesPass)
        return heard.of(Decision)[0].chosen.estimate

    assert estimate(60) > 2 * estimate(2)


@pytest.mark.parametrize(
    ("partition", "message"),
    [
        (lambda graph, target: 1 / 0, "ZeroDivisionError"),
        (lambda graph, target: None, "must return the graph"),
        (lambda graph, target: graph.kernels, "must return the graph"),
        (lambda graph, target: graph.apply("add"), "takes one of graph.fusions"),
        (lambda graph, target: graph.apply(f := graph.fusions()[0]).apply(f), "not in this graph"),
    ],
)
def test_a_faulty_partition_is_named_with_its_place(partition, message):
    with pytest.raises(sw.ShapewiseError, match=rf"^\S*test_partition.py:\d+:\d+: error: .*{message}.*$"):
        sw.jit(lambda x: np.exp(x) + x, policy=SimpleNamespace(partition=partition))(values((4,)))


def zeros(*shapes):
    return [np.zeros(shape, np.float32) for shape in shapes]


def test_the_default_computes_a_cheap_outer_product_again_only_where_it_is_large():
    def scaling(a, b):
        near = np.exp(-np.abs(a[:, None] - b))
        v = 1 / near.sum(0)
        u = 1 / (near * v).sum(1, keepdims=True)
        return 1 / (near * u).sum(0)

    large, small = (
        decided(scaling, zeros((n,), (m,)), "default").of(Partition)[0].graph
        for n, m in ((4096, 4096), (2048, 48))
    )
    assert large.peak_bytes < 4096 * 4096 // 100
    assert sum(kernel.ops.count("exp") for kernel in small.kernels) == 1


def test_the_gain_of_a_copy_for_every_reader_includes_the_store():
    def partition(graph, target):
        first = next(fusion for fusion in graph.fusions() if fusion.duplicates)
        after = graph.apply(first)
        last = next(fusion for fusion in after.fusions() if fusion.kind == "chain")
        assert (first.freed_bytes, last.freed_bytes) == (0, 1024 * 1024 * 4)
        assert first.gain_in_all == pytest.approx(first.gain + last.gain) and last.gain_in_all == last.gain
        return graph

    decided(lambda a: ((y := a[:, None] - a).sum(0), y.max(1)), zeros((1024,)), partition)


def test_the_default_gives_a_little_time_for_much_memory():
    def estimate(kernel, target):
        return len(kernel.ops) * (1.1 if len(kernel.ops) > 1 else 1)

    assert [
        len(kernels(lambda x: np.exp(x).sum(-1), zeros((rows, 8192)), estimate)) for rows in (1024, 8192)
    ] == [2, 1]


def test_the_default_stops_fusing_a_stencil_where_its_work_would_multiply():
    def smoothed(x):
        for _ in range(6):
            x = np.tanh(x[:-2] + x[1:-1] + x[2:])
        return x

    default, never = (
        decided(smoothed, zeros((1 << 16,)), p).of(Partition)[0].graph for p in ("default", "never")
    )
    assert sum(kernel.flops for kernel in default.kernels) < 1.5 * sum(
        kernel.flops for kernel in never.kernels
    )
