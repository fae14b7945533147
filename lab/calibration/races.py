"""The kernels that prices are fitted to. No benchmark of this project has one of their shapes."""

import time
from collections.abc import Callable
from itertools import zip_longest

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.plan import Plan
from shapewise.lab.calibration.fitting import Race
from shapewise.lab.cases import Case, grid_cases
from shapewise.lab.sweep import shortlist
from shapewise.lab.timing import Call, interleave
from shapewise.lab.trial import Trial
from shapewise.lowering.kernels.families import family_for
from shapewise.machine.target import Target
from shapewise.passes.plan import plan_module
from shapewise.passes.planning.built_in import as_asked

_GRIDS = """
    attention heads=4 length=120,36,360 head_size=64
    qmatmul m=1,120,8 n=960 k=1088 weights=i8,i4
    matmul m=15,250,1 n=704,80 k=272
    attention heads=16 kv_heads=2,16 queries=1 length=1800,72 head_size=64
    qmatmul m=1,60,6 n=960 k=1088 weights=i4,i8 group_size=32 activations=int8
    attention batch=12,1 heads=6 length=18 head_size=3,16
    qmatmul m=1,12,3 n=10240 k=3584 weights=i8,i4
    experts experts=16 rows=36,480 n=256 k=288 skew=1.5 weights=f32,f8E4M3FN
    matmul m=400,150,1200 n=24,56 k=20 constant=false
    attention heads=8 queries=4,12 length=480 head_size=128 causal=true
    qmatmul m=5,32,12,3 n=1472 k=608 weights=ui4,i8 group_size=32
    matmul m=90,1,5 n=480 k=544 constant=false
    attention heads=4 length=90 head_size=18,72
    qmatmul m=20,6,40 n=96,200 k=200 group_size=0
    attention heads=24 kv_heads=6,24 queries=1 length=5000 head_size=96
    attention heads=2 length=720 head_size=64,24 causal=true
    attention heads=8 queries=1,60 length=240 head_size=64 type=f16
    matmul m=6,40,20 n=96 k=200
    qmatmul m=1,2 n=480,288 k=544 weights=i4 group_size=32 activations=int8
    rowwise rows=24,400 function=add,tanh,softmax columns=720
"""
_PLANS = (4, 12)  # for each shape, in a first pass and, if time is left, a second
_SECONDS_A_PLAN = 0.025


def fitting_cases() -> list[Case]:
    """The first of each grid, then the second and so on, so that a short run sees every kind of kernel."""
    grids = [grid_cases(kind, words) for kind, *words in map(str.split, _GRIDS.strip().splitlines())]
    return [case for turn in zip_longest(*grids) for case in turn if case]


def run_races(target: Target, deadline: float, report: Callable[[str], None]) -> list[Race]:
    races: dict[str, Race] = {}
    cases = fitting_cases()
    for limit in _PLANS:
        for case in cases:
            if time.monotonic() >= deadline:
                return list(races.values())
            report(case.name)
            try:
                race = _race(case, target, limit, deadline)
            except ShapewiseError as error:  # such as too little memory
                report(f"left out {case.name}: {error.message}")
                continue
            if len(race.seconds) > (len(races[case.name].seconds) if case.name in races else 1):
                races[case.name] = race
    return list(races.values())


def _race(case: Case, target: Target, limit: int, deadline: float) -> Race:
    (decision,) = plan_module(case.module.clone(), "default", target=target)
    problem, trial = decision.problem, Trial(case, None, is_checked=False)
    calls: dict[Plan, Call] = {}
    for plan in shortlist(as_asked(problem, decision.candidates), [decision.chosen.plan], limit):
        if not calls or time.monotonic() < deadline:
            calls[plan] = trial.prepare(problem, plan)
    times = interleave(calls, _SECONDS_A_PLAN * len(calls), 5, time.perf_counter)
    kernels = [family_for(problem).work(problem, target, plan) for plan in times]
    return Race(kernels, [plan.threads for plan in times], list(times.values()))
