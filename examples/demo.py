"""Five ways in which kernels fail at the edges of shape, each without its cure and with it."""

import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np

import shapewise as sw
from shapewise.lab.checking import check, named_outputs
from shapewise.lab.samples import make_inputs, with_own_caches
from shapewise.mlir import new_context, read_module
from shapewise.passes.pipeline import PipelinePass
from shapewise.passes.plan import plan_module

HERE = Path(__file__).parent
verdicts = []


def example(name):
    print(f"  examples/{name}.mlir")
    return read_module(HERE / f"{name}.mlir")


def say(label, text, as_expected=None):
    print(f"    {label + ':':9}{text}")
    if as_expected is not None:
        verdicts.append(as_expected)


def lowered(module, without=""):
    """The program after every pass but one."""
    module = module.clone()
    for stage in PipelinePass("default").stages():
        if stage.name != without:
            stage.apply(new_context(), module)
    return module


def compared(module, program, inputs):
    """The worst of the program's outputs, against the float64 reference of the module."""
    arrays = with_own_caches(program.arguments, inputs)
    comparisons = check(module, inputs, named_outputs(program.arguments, arrays, program(**arrays)))
    return max(comparisons, key=lambda comparison: (not comparison.passed, comparison.error))


def show_right(label, how, module, program=None):
    comparison = compared(module, program or sw.compile(module, policy="default"), make_inputs(module))
    say(label, f"{how}; {comparison}", comparison.passed)


def show_race(module, policies, shapes=None, pause=0.0):
    """The policies take turns, and each is compared with the last."""
    inputs, calls = make_inputs(module, shapes=shapes), {}
    weights = {name: inputs[name] for name in ("w", "scales") if name in inputs}
    for line, policy in policies.items():
        program = sw.compile(module, policy=policy, constants=weights)
        verdicts.append(compared(module, program, inputs).passed)
        calls[line] = partial(program, *(inputs[argument.name] for argument in program.arguments))
    times = {line: [] for line in calls}
    for _ in range(101):
        for line, call in calls.items():
            call()
            until = time.perf_counter() + pause
            while (start := time.perf_counter()) < until:
                pass
            call()
            times[line].append(time.perf_counter() - start)
    medians = [statistics.median(each) for each in times.values()]
    for (label, how), median in zip(times, medians):
        say(label, f"{median * 1e6:6.1f} us, {median / medians[-1]:.2f} x  {how}")


def head_sizes():
    """A head size is no multiple of the vector width, and the kernel reads past it"""
    module = example("padded_head")
    pad = plan_module(module.clone(), "default")[0].chosen.pad
    say("without", "it cannot fail: every load and store of a kernel carries its count of lanes")
    unpadded = sw.compile(lowered(module, without="sw-pad-heads"), "numpy")
    show_right("edge", "sw-pad-heads left out, every access checked", module, unpadded)
    text, sizes = (HERE / "padded_head.mlir").read_text().replace("x64x", "x9x"), (1, 15, 16, 31, 33)
    edges = [read_module(text.replace("x17x", f"x{size}x")) for size in sizes]
    passed = all(compared(edge, sw.compile(edge, "numpy"), make_inputs(edge)).passed for edge in edges)
    say("edge", f"head sizes {sizes}, every access checked: {'ok' if passed else 'FAILED'}", passed)
    show_right("with", f"sw-pad-heads copies the heads of 17 into {-(-17 // pad) * pad}", module)
    show_right("edge", "head size 20, with a mask and beams", example("masked_mha_decode"))


def wide_indices():
    """A matrix spans over 2^31 elements, and a 32-bit index wraps"""
    module = example("huge_stride")
    try:
        sw.compile(lowered(module, without="sw-widen-indices"), "numpy")(**make_inputs(module))
        say("without", "no trap", False)
    except sw.ShapewiseError as trap:
        say("without", f"the checked runtime traps: {trap.message}", "overflow" in trap.message)
    show_right("with", "sw-widen-indices makes those indices i64", module)


def grouped_scales():
    """Weights with a scale for each group are right for one row, and wrong for more"""
    program = sw.compile(example("grouped_scales"))
    say("without", "it cannot fail: every kernel reads one packed layout, whatever the number of rows")
    # With x all ones and w the identity, each output is the one scale that it should have used.
    w, scales = np.eye(256, dtype=np.int8), np.arange(1, 1025, dtype=np.float32).reshape(256, 4)
    wanted, counts = scales[np.arange(256), np.arange(256) // 64], (1, 2, 3, 17, 64)
    passed = all((program(np.ones((rows, 256), np.float16), w, scales) == wanted).all() for rows in counts)
    say("edge", f"{counts} rows, 1,024 distinct scales: {'exact' if passed else 'FAILED'}", passed)


def on_every_core(problem, target, candidates):
    return max(candidates, key=lambda candidate: (candidate.fused, candidate.threads))


def on_one_core(problem, target, candidates):
    return min(candidates, key=lambda candidate: candidate.threads)


def tiny_models():
    """A tiny model is always fused and threaded, and runs slower for it"""
    module = example("tiny_attention")
    say("without", "no plan can cause it: the thread pool leaves sleeping workers asleep for a brief kernel")
    rules = {
        ("rule", "always on every core"): on_every_core,
        ("rule", "always on one core"): on_one_core,
        ("rule", "never fused"): "unfused",
        ("rule", "the default policy"): "default",
    }
    for setting, pause in (
        ("calls back to back", 0),
        ("a call every millisecond, as the workers sleep", 1e-3),
    ):
        say("setting", setting)
        show_race(module, rules, pause=pause)


def aligned_to_128(problem, target, candidates):
    return next((candidate for candidate in candidates if candidate.align_rows == 128), candidates[0])


def skewed_experts():
    """An expert with a few rows pays for 128"""
    rules = {
        ("without", "each expert's rows padded to 128"): aligned_to_128,
        ("with", "the row tile fits each expert"): "default",
    }
    show_race(example("skewed_experts"), rules)
    show_race(example("masked_experts"), rules)


def main():
    for number, story in enumerate(
        (head_sizes, wide_indices, grouped_scales, tiny_models, skewed_experts), 1
    ):
        print(f"\nFault {number}: {story.__doc__}")
        story()
    print(f"\n{sum(verdicts)} of {len(verdicts)} checks passed. docs/edges.md has the commands.")
    return int(not all(verdicts))


if __name__ == "__main__":
    raise SystemExit(main())
