"""Fit the cost model's constants to the JSON of `shapewise sweep`, and print them.

Only the ratios between one problem's plans decide a choice, and they are all that a drifting machine
measures well. So each problem's common error counts little, and plans near its best count most.
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from shapewise.dialects.plan import Plan
from shapewise.lowering.kernels.problem import Problem
from shapewise.machine.target import find_target
from shapewise.passes.planning import cost

CALL_SECONDS = 6e-6
"""What every measured time holds besides its kernels."""
COMMON_ERROR_WEIGHT = 0.3
PULL_TO_PRESENT = 0.3
"""Keeps a constant that the shapes hardly exercise near its present value."""
TARGET = find_target()


class Race(NamedTuple):
    problem: Problem
    plans: list[Plan]
    seconds: NDArray[np.float64]

    def estimates(self) -> NDArray[np.float64]:
        return CALL_SECONDS + np.array([cost.estimate(self.problem, TARGET, p).estimate for p in self.plans])

    def errors(self) -> NDArray[np.float64]:
        errors, weights = np.log(self.estimates() / self.seconds), self.seconds.min() / self.seconds
        common = np.average(errors, weights=weights)
        return np.append(weights * (errors - common), COMMON_ERROR_WEIGHT * common)

    def regret(self) -> float:
        return float(self.seconds[self.estimates().argmin()] / self.seconds.min())


def read_races(path: Path) -> list[Race]:
    return [
        Race(
            Problem(*(result["problem"][key] for key in ("op", "sizes", "types", "options"))),
            [Plan(**candidate["plan"]) for candidate in result["candidates"]],
            np.array([candidate["seconds"] for candidate in result["candidates"]]),
        )
        for result in json.loads(path.read_text())["results"]
    ]


def print_regret(label: str, races: list[Race]) -> None:
    regrets = [race.regret() for race in races]
    print(f"{label}: regret {geometric_mean(regrets):.3f} in geometric mean, {max(regrets):.2f} at worst")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sweeps", nargs="+", type=Path, metavar="JSON")
    races = [race for path in parser.parse_args().sweeps for race in read_races(path)]
    present = dict(cost.NANOSECONDS)

    def residuals(log_factors: NDArray[np.float64]) -> NDArray[np.float64]:
        for (name, value), log_factor in zip(present.items(), log_factors):
            cost.NANOSECONDS[name] = value * np.exp(log_factor)
        return np.concatenate([*(race.errors() for race in races), PULL_TO_PRESENT * log_factors])

    print_regret("present", races)
    residuals(least_squares(residuals, np.zeros(len(present)), loss="soft_l1", f_scale=0.1, ftol=1e-3).x)
    print_regret("fitted", races)
    for name, value in present.items():
        print(f"{name:10} {value:8.3g} -> {cost.NANOSECONDS[name]:.3g}")


if __name__ == "__main__":
    main()
