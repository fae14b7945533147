"""From measurements to prices.

Only the ratios between one problem's plans decide a choice, and they are all that a drifting machine
measures well. So each problem's common error counts little, and plans near its best count most.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.lowering.kernels.work import Work
from shapewise.machine.host import host_cpu_name
from shapewise.machine.profile import Profile, Rates
from shapewise.machine.target import TARGETS, Target
from shapewise.passes.planning.cost import priced_seconds

_CALL_SECONDS = 4e-6  # a first guess at what every time holds besides its kernels
_COMMON_ERROR_WEIGHT = 0.3
_PULL = 0.3  # keeps a price that the shapes hardly exercise near its start
_OUTLIER = 0.1
_ITERATIONS = 8


@dataclass(frozen=True)
class Race:
    """One problem's plans: the work of each, its threads and its measured time."""

    kernels: Sequence[list[Work]]
    threads: Sequence[int]
    seconds: Sequence[float]

    def estimates(self, target: Target) -> Array:
        return np.array([priced_seconds(k, target, n) for k, n in zip(self.kernels, self.threads)])


def regret(races: Sequence[Race], target: Target) -> tuple[float, float]:
    """The time of the lowest estimate over the best time: its geometric mean, and its worst."""
    each = [race.seconds[int(race.estimates(target).argmin())] / min(race.seconds) for race in races] or [1]
    return geometric_mean(each), max(each)


def scaled(shipped: Profile, rates: Rates, target: Target) -> Profile:
    """The shipped prices, each moved by as much as the rate behind it differs here."""

    def slower(name: str) -> float:
        return shipped.rates.per_second[name][0] / rates.per_second[name][0]

    a_vector = slower("flops") * target.lanes / TARGETS[shipped.target].lanes
    prices = {unit: price * a_vector for unit, price in shipped.nanoseconds.items()}
    if len(rates.threads) > 1:
        prices["handoff"] = shipped.nanoseconds["handoff"] + 1e9 * max(
            rates.handoff_seconds - shipped.rates.handoff_seconds, -shipped.rates.handoff_seconds / 2
        )
    per_byte = {level: price * slower(level) for level, price in shipped.nanoseconds_per_byte.items()}
    return replace(
        shipped,
        name="new",
        cpu=host_cpu_name(),
        target=target.name,
        nanoseconds=prices | {"handoff": max(prices["handoff"], shipped.nanoseconds["handoff"] / 4)},
        nanoseconds_per_byte=per_byte,
        rates=rates,
    )


def fitted(start: Profile, races: Sequence[Race], target: Target) -> Profile:
    """Gauss-Newton steps on the logarithms of the prices, with less weight on outliers."""
    units, levels = start.nanoseconds, start.nanoseconds_per_byte

    def profile(logs: Array) -> Profile:
        factors = iter(np.exp(logs).tolist())
        return replace(
            start,
            nanoseconds={unit: price * next(factors) for unit, price in units.items()},
            nanoseconds_per_byte={level: price * next(factors) for level, price in levels.items()},
        )

    def residuals(logs: Array) -> Array:
        priced, found = target.with_profile(profile(logs)), [_PULL * logs]
        for race in races:
            errors = np.log((race.estimates(priced) + _CALL_SECONDS * np.exp(logs[-1])) / race.seconds)
            weights = min(race.seconds) / np.array(race.seconds)
            common = np.average(errors, weights=weights)
            found.append(np.append(weights * (errors - common), _COMMON_ERROR_WEIGHT * common))
        return np.concatenate(found)

    logs = np.zeros(len(units) + len(levels) + 1)
    for _ in range(_ITERATIONS):
        errors = residuals(logs)
        slopes = np.stack(
            [(residuals(logs + nudge) - errors) / 1e-3 for nudge in 1e-3 * np.eye(len(logs))], 1
        )
        weights = (1 + (errors / _OUTLIER) ** 2) ** -0.25
        logs -= np.clip(np.linalg.lstsq(slopes * weights[:, None], errors * weights)[0], -0.5, 0.5)
    return profile(logs)
