"""Compile and run the examples, showing each one's decisions, error against the reference, and time."""

import os
import statistics
import time
from pathlib import Path

import shapewise as sw
from shapewise.checking import check, named_outputs
from shapewise.passes.pipeline import PipelinePass
from shapewise.passes.plan import plan_module
from shapewise.passes.widen_indices import WidenIndicesPass, widen
from shapewise.samples import make_inputs, with_own_caches
from shapewise.source import new_context, read_module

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


def show_decisions(path: Path, shapes: list[tuple[int, ...]]) -> None:
    for decision in plan_module(read_module(path), shapes=shapes):
        print(f"    {decision.problem.op}: {decision.chosen.plan}")
        print(f"      because {decision.chosen.reason}")
    module = read_module(path)
    for stage in PipelinePass().stages():
        if not isinstance(stage, WidenIndicesPass):
            stage.apply(new_context(), module)
    widened = widen(module)
    if widened:
        widest = max(widened, key=lambda widening: widening.high)
        print(f"    indices: {len(widened)} widened to 64 bits; {widest.what} may reach {widest.high:,}")
    else:
        print("    indices: all proved to fit in 32 bits")


def seconds_per_call(program: sw.Program, arrays: list) -> float:
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.1:
        start = time.perf_counter()
        program(*arrays)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def show_example(path: Path) -> bool:
    print(f"  {os.path.relpath(path)}")
    program = sw.compile(path)
    inputs = make_inputs(program.module)
    show_decisions(path, [array.shape for array in inputs.values()])
    arrays = with_own_caches(program.arguments, inputs)
    outputs = named_outputs(program.arguments, arrays, program(**arrays))
    comparisons = check(program.module, inputs, outputs)
    for comparison in comparisons:
        print(f"    {comparison}")
    print(f"    time: {seconds_per_call(program, list(arrays.values())) * 1e3:.3f} ms a call")
    return all(comparison.passed for comparison in comparisons)


def main() -> int:
    passed = []
    for story, names in STORIES.items():
        print(f"\n{story}")
        passed += [show_example(Path(__file__).with_name(f"{name}.mlir")) for name in names]
    print(f"\n{sum(passed)} of {len(passed)} examples match the float64 reference.")
    return int(not all(passed))


if __name__ == "__main__":
    raise SystemExit(main())
