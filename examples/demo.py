"""Compile and run the examples, showing each one's decisions, error against the reference, and time."""

import os
import statistics
import time
from pathlib import Path

import shapewise as sw
from shapewise.lab.checking import check, named_outputs
from shapewise.lab.explanation import explain
from shapewise.lab.samples import make_inputs, with_own_caches
from shapewise.passes.plan import plan_module
from shapewise.source import read_module

HERE = Path(__file__).parent
STORIES = {
    "Fault 1: masked attention crashed when the head size was no multiple of 16": (
        "unaligned_head",
        "masked_mha_decode",
    ),
    "Fault 2: a tiny multi-head attention ran slower for being fused and threaded": ("tiny_mha",),
    "Fault 3: a matrix of over 2^31 elements overflowed its 32-bit indices": ("huge_stride",),
    "Fault 4: experts with few rows each paid for 128": ("skewed_experts", "masked_experts"),
    "Fault 5: int8 weights with grouped scales were wrong for more than one row": ("grouped_scales",),
    "And attention as an exporter spells it out, in five ops": ("spelled_out_attention",),
}


def aligned_to_128(problem, target, candidates):
    return next(candidate for candidate in candidates if candidate.align_rows == 128)


# Where the fault was one of speed, the rule behind it is timed too.
RIVALS = {
    "tiny_mha": ("always fused and threaded", HERE / "policies" / "always_fuse.py"),
    "skewed_experts": ("each expert padded to 128 rows", aligned_to_128),
    "masked_experts": ("each expert padded to 128 rows", aligned_to_128),
}


def show_decisions(path, shapes):
    module = read_module(path)
    decisions = plan_module(module, shapes=shapes)
    for decision in decisions:
        print(f"    {decision.problem.op}: {decision.chosen.plan}\n      {decision.chosen.reason}")
    explanations, _ = explain(module, decisions, path.read_text())
    reach = max((index.high for explanation in explanations for index in explanation.widened), default=0)
    if not reach:
        print("    indices: proved to fit in 32 bits")
    else:
        why = "a dynamic size has no bound" if reach >= 2**62 else f"they reach {reach:,}"
        print(f"    indices: widened to 64 bits, since {why}")


def milliseconds(program, arrays):
    program(*arrays)  # compiles
    times = []
    while len(times) < 5 or sum(times) < 0.1:
        start = time.perf_counter()
        program(*arrays)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def show_example(name):
    path = HERE / f"{name}.mlir"
    print(f"  {os.path.relpath(path)}")
    program = sw.compile(path)
    inputs = make_inputs(program.module)
    show_decisions(path, [array.shape for array in inputs.values()])
    arrays = with_own_caches(program.arguments, inputs)
    comparisons = check(program.module, inputs, named_outputs(program.arguments, arrays, program(**arrays)))
    for comparison in comparisons:
        print(f"    {comparison}")
    timing = f"{milliseconds(program, arrays.values()):.3f} ms a call"
    if name in RIVALS:
        rule, policy = RIVALS[name]
        timing += f"; {rule}: {milliseconds(sw.compile(path, policy=policy), arrays.values()):.3f} ms"
    print(f"    time: {timing}")
    return all(comparison.passed for comparison in comparisons)


def main():
    passed = []
    for story, names in STORIES.items():
        print(f"\n{story}")
        passed += map(show_example, names)
    print(f"\n{sum(passed)} of {len(passed)} examples match the float64 reference.")
    return int(not all(passed))


if __name__ == "__main__":
    raise SystemExit(main())
