"""Holding a program's outputs against the float64 reference.

An element may be off by what its last op can cause. If it is off by more, the reference runs again with
coarse, random rounding, and the element may be off by as much as any such run moves it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.signature import Argument, arguments_of, entry_function
from shapewise.graph.constants import element_named
from shapewise.lab.samples import with_own_caches
from shapewise.runtime.arguments import unpacked
from shapewise.runtime.reference import Computed, trace
from shapewise.runtime.reference.blocks import largest, tiles
from shapewise.runtime.reference.rounding import SUM_TOLERANCE, Rounding, Shaken, Unrounded, precision

T = TypeVar("T")

# A comparison near a tie falls the kernel's way in about every second run, and all else far more often.
_SHAKEN_RUNS = 32


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float
    """The largest absolute difference, among the elements past their bounds if there are any. It is
    infinite if the shapes, the NaNs or the infinities disagree."""
    bound: float
    """What that element was allowed."""
    element: str = ""
    """Its index, its value and the right one, in words."""

    @property
    def passed(self) -> bool:
        return self.error <= self.bound

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "FAILED"
        return f"{self.name}: error {self.error:.2e}, bound {self.bound:.2e}: {verdict}"

    @property
    def fault(self) -> str:
        return self.name + (self.element or f" is off by {self.error:.2e}")


def named_outputs(arguments: Sequence[Argument], arrays: Mapping[str, T], results: Any) -> dict[str, T]:
    """What a call returned, as `result0`, `result1`, ..., and then the caches among its arguments."""
    listed = results if isinstance(results, tuple | list) else () if results is None else (results,)
    outputs = {f"result{position}": result for position, result in enumerate(listed)}
    for name in (argument.name for argument in arguments if argument.is_updated):
        if name in outputs:
            raise ShapewiseError(f"argument '{name}' is a cache with the name of a result; rename it")
        outputs[name] = arrays[name]
    return outputs


class _Expected:
    """One output of the reference, and what other runs have shown that rounding can do to it."""

    def __init__(self, value: Computed) -> None:
        self.array, self.largest_sum = value.array, value.largest_sum
        self.is_float = element_named(self.array.dtype).is_float
        self.relative, self.least = (
            precision(self.array.dtype) if self.is_float and self.largest_sum else (0.0, 0.0)
        )
        # Broadcast, so that they take no memory until a second run.
        self.centre = self.array
        self.spread = np.broadcast_to(0.0, self.array.shape)
        self.specials = np.broadcast_to(np.uint8(0), self.array.shape)

    def admit(self, other: Array) -> None:
        centre, other = self.centre.astype(np.float64), other.astype(np.float64)
        self.centre = np.where(np.isfinite(centre), centre, other)  # only a step on the way overflowed
        distance = np.abs(other - self.centre)
        self.spread = np.maximum(self.spread, np.where(np.isfinite(distance), distance, 0))
        self.specials = self.specials | _special(other)

    def compare(self, name: str, actual: Array) -> Comparison:
        everywhere = max(SUM_TOLERANCE * self.largest_sum, self.least)
        if actual.shape != self.array.shape:
            return Comparison(
                name, math.inf, everywhere, f" has the shape {actual.shape}, not {self.array.shape}"
            )
        found = [Comparison(name, 0.0, everywhere)]
        for index in tiles(actual.shape):
            got, centre, wanted = (
                np.asarray(a[index], np.float64) for a in (actual, self.centre, self.array)
            )
            errors = np.nan_to_num(np.abs(got - centre), nan=np.inf, posinf=np.inf)
            if not self.is_float:
                errors = np.maximum(errors, actual[index] != self.array[index])  # past 2^53 too
            errors = np.where(_special(got) & (_special(wanted) | self.specials[index]), 0, errors)
            sizes = np.where(np.isfinite(centre), np.abs(centre), 0)
            bounds = np.asarray(everywhere + self.relative * sizes + self.spread[index])
            failed = errors > bounds
            worst = np.argmax(np.where(failed, errors, 0) if failed.any() else errors)
            at = tuple(int(span.start + i) for span, i in zip(index, np.unravel_index(worst, errors.shape)))
            element = f"{list(at)} is {actual[at]!s}, but should be {self.array[at]!s}"
            found.append(Comparison(name, float(errors.flat[worst]), float(bounds.flat[worst]), element))
        return max(found, key=lambda comparison: (not comparison.passed, comparison.error))


def _special(values: Array) -> Array:
    """A bit for NaN, and one for each infinity."""
    return np.asarray(np.isnan(values) + 2 * (values == np.inf) + 4 * (values == -np.inf), np.uint8)


class Reference:
    """The right outputs for `inputs`: every argument, with the caches as they were before the call."""

    def __init__(self, module: ModuleOp, inputs: Mapping[str, Array]) -> None:
        self._function, self._inputs = entry_function(module), inputs
        self._expected = {name: _Expected(value) for name, value in self._run(Rounding()).items()}
        self._other_runs = self._reruns()

    def check(self, outputs: Mapping[str, Array]) -> list[Comparison]:
        """One comparison for each of the outputs: `result0`, `result1`, ... and caches under their names."""
        if unknown := outputs.keys() - self._expected.keys():
            raise ShapewiseError(f"the program has no output named {min(unknown)!r}")
        with np.errstate(all="ignore"):
            while True:
                comparisons = [self._expected[name].compare(name, actual) for name, actual in outputs.items()]
                if all(c.passed for c in comparisons) or (run := next(self._other_runs, None)) is None:
                    return comparisons
                for name, value in run.items():
                    self._expected[name].admit(value.array)

    def _reruns(self) -> Iterator[dict[str, Computed]]:
        yield self._run(Unrounded())  # fusing may drop the rounding between ops
        for seed in range(_SHAKEN_RUNS):
            shaken = Shaken(seed)
            with suppress(ShapewiseError):  # an id that comes from a float was shaken out of its range
                yield self._run(shaken)
            if not shaken.has_shaken:
                return

    def _run(self, rounding: Rounding) -> dict[str, Computed]:
        arguments = arguments_of(self._function)
        arrays = with_own_caches(arguments, self._inputs)
        plain = [unpacked(argument, arrays[argument.name]) for argument in arguments]
        as_typed = [array.T if argument.transposed else array for argument, array in zip(arguments, plain)]
        results, afterwards = trace(self._function, as_typed, rounding)
        return named_outputs(arguments, dict(zip(arrays, afterwards)), results)


def check(module: ModuleOp, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> list[Comparison]:
    return Reference(module, inputs).check(outputs)


def check_against(expected: Mapping[str, Array], outputs: Mapping[str, Array]) -> list[Comparison]:
    """For loops, which have no reference: the bound is a share of the largest expected value."""
    comparisons = []
    for name, array in expected.items():
        element = element_named(array.dtype)
        # Two backends may round a value on the way differently, by one step of its type.
        steps = max(1, 2 * precision(element.dtype)[0] / SUM_TOLERANCE) if element.is_float else 0
        with np.errstate(all="ignore"):
            comparisons.append(
                _Expected(Computed(array, steps * largest(array))).compare(name, outputs[name])
            )
    return comparisons
