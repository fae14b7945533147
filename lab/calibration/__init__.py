"""Measuring this machine for the cost model: its raw rates first, and then real kernels."""

import time
from itertools import zip_longest

from shapewise.dialects.errors import ShapewiseError
from shapewise.lab.calibration.fitting import Race, fitted, scaled
from shapewise.lab.calibration.probes import measure_rates
from shapewise.lab.compiled import Compiled
from shapewise.lab.grids import grid_subjects
from shapewise.lab.subjects import Subject
from shapewise.lab.sweep import plan_choice, shortlist
from shapewise.lab.terminal import status
from shapewise.lab.timing import Call, compare
from shapewise.lowering.kernels.families import family_for
from shapewise.machine.profile import Profile
from shapewise.machine.target import TARGETS, Target
from shapewise.passes.plan import plan_module
from shapewise.passes.planning.built_in import as_asked
from shapewise.passes.planning.candidates import Candidate

# No benchmark of this project has one of these shapes.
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
    matmul m=200,70 n=704 k=544 type=bf16
    matmul m=6,40,20 n=96 k=200
    qmatmul m=1,2 n=480,288 k=544 weights=i4 group_size=32 activations=int8
    rowwise rows=24,400 function=add,tanh,softmax columns=720
"""
_PLANS = (4, 12)  # for each shape, in a first pass and, if time is left, a second
_SECONDS_A_PLAN = 0.025


def calibrate(target: Target, seconds: float) -> tuple[Profile, list[Race]]:
    """No kernel is started after `seconds`. The fewer were timed, the more the rates alone set the prices."""
    deadline = time.monotonic() + seconds
    start = scaled(TARGETS[target.name].profile, measure_rates(target), target)
    races = _run_races(target.with_profile(start), deadline)
    status("fitting the prices", logged=True)
    return fitted(start, races, target), races


def fitting_subjects() -> list[Subject]:
    """The first of each grid, then the second and so on, so that a short run sees every kind of kernel."""
    grids = [grid_subjects(kind, words) for kind, *words in map(str.split, _GRIDS.strip().splitlines())]
    return [subject for turn in zip_longest(*grids) for subject in turn if subject]


def _run_races(target: Target, deadline: float) -> list[Race]:
    races: dict[str, Race] = {}
    for limit, subject in ((limit, subject) for limit in _PLANS for subject in fitting_subjects()):
        if time.monotonic() >= deadline:
            break
        status(subject.name, logged=True)
        try:
            race = _race(subject.afresh(), target, limit, deadline)
        except ShapewiseError as error:  # such as too little memory
            status(f"left out {subject.name}: {error.message}", logged=True)
            continue
        if len(race.seconds) > (len(races[subject.name].seconds) if subject.name in races else 1):
            races[subject.name] = race
    return list(races.values())


def _race(subject: Subject, target: Target, limit: int, deadline: float) -> Race:
    (decision,) = plan_module(subject.module.clone(), "default", target=target)
    problem, calls = decision.problem, dict[Candidate, Call]()
    for candidate in shortlist(as_asked(problem, decision.candidates), [decision.chosen.plan], limit):
        if not calls or time.monotonic() < deadline:
            calls[candidate] = Compiled(subject, plan_choice(problem, candidate).policy).call()
    timings = list(compare(calls, _SECONDS_A_PLAN * len(calls)).values())
    kernels = [family_for(problem).work(problem, target, candidate.plan) for candidate in calls]
    seconds = [timings[0].seconds / timing.speedup.value for timing in timings]
    return Race(kernels, [candidate.threads for candidate in calls], seconds)
