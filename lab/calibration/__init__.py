"""Measuring this machine for the cost model: its raw rates first, and then real kernels."""

import time
from collections.abc import Callable

from shapewise.lab.calibration.fitting import Race, fitted, regret, scaled
from shapewise.lab.calibration.probes import measure_rates
from shapewise.lab.calibration.races import run_races
from shapewise.machine.profile import Profile
from shapewise.machine.target import TARGETS, Target

__all__ = ["Race", "calibrate", "regret"]


def calibrate(target: Target, seconds: float, report: Callable[[str], None]) -> tuple[Profile, list[Race]]:
    """No kernel is started after `seconds`. The fewer were timed, the more the rates alone set the prices."""
    deadline = time.monotonic() + seconds
    start = scaled(TARGETS[target.name].profile, measure_rates(target, report), target)
    races = run_races(target.with_profile(start), deadline, report)
    report("fitting the prices")
    return fitted(start, races, target), races
