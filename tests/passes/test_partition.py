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
from shapewise.passes.lower_to_loops import LowerToLoopsPass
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
        run_pipeline(read_module(sw.jit(function).ir(*arrays)), policy, 2, "avx2", stop=LowerToLoopsPass)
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
    assert policy == "search" or len(policy.read_text().splitlines()) <= 45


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
            run_pipeline(read_module(ir), "never", 1, "avx2", stop=LowerToLoopsPass)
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
