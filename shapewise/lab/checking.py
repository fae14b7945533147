"""Holding a program's outputs against the float64 reference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from shapewise.dialects.elements import Array, element_for
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.signature import Argument, arguments_of, entry_function
from shapewise.lab.samples import with_own_caches
from shapewise.runtime.reference import Value, trace
from shapewise.runtime.reference.blocks import largest, tiles
from shapewise.runtime.reference.evaluator import TOLERANCES

T = TypeVar("T")


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float
    """The largest absolute difference; infinite if the shapes, the NaNs or the infinities disagree."""
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "FAILED"
        return f"{self.name}: error {self.error:.2e}, bound {self.bound:.2e}: {verdict}"


def named_outputs(arguments: Sequence[Argument], arrays: Mapping[str, T], results: Any) -> dict[str, T]:
    """What a call returned, as `result0`, `result1`, ..., and then the caches among its arguments."""
    listed = results if isinstance(results, tuple | list) else () if results is None else (results,)
    outputs = {f"result{position}": result for position, result in enumerate(listed)}
    for name in (argument.name for argument in arguments if argument.is_updated):
        if name in outputs:
            raise ShapewiseError(f"argument '{name}' is a cache with the name of a result; rename it")
        outputs[name] = arrays[name]
    return outputs


def check(module: ModuleOp, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> list[Comparison]:
    """One comparison for each of the outputs: `result0`, `result1`, ... and caches under their names.

    `inputs` holds every argument, with the caches as they were before the call, and is left unchanged.
    """
    comparisons = _compare_with_reference(module, inputs, outputs, round_intermediates=True)
    if all(comparison.passed for comparison in comparisons):
        return comparisons
    # Fusing may drop the rounding between ops, which leaves the result nearer to the truth.
    unrounded = _compare_with_reference(module, inputs, outputs, round_intermediates=False)
    return [
        second if second.passed and not first.passed else first
        for first, second in zip(comparisons, unrounded)
    ]


def check_against(expected: Mapping[str, Array], outputs: Mapping[str, Array]) -> list[Comparison]:
    """For loops, which have no reference: the bound is a share of the largest expected value."""
    comparisons = []
    for name, array in expected.items():
        tolerance = TOLERANCES.get(element_for(array, name), 0.0)
        comparisons.append(_compare(name, outputs[name], Value(array, largest(array), tolerance)))
    return comparisons


def _compare_with_reference(
    module: ModuleOp, inputs: Mapping[str, Array], outputs: Mapping[str, Array], round_intermediates: bool
) -> list[Comparison]:
    function = entry_function(module)
    arguments = arguments_of(function)
    arrays = with_own_caches(arguments, inputs)
    as_typed = [arrays[a.name].T if a.transposed else arrays[a.name] for a in arguments]
    results, afterwards = trace(function, as_typed, round_intermediates)
    expected = named_outputs(arguments, dict(zip(arrays, afterwards)), results)
    if unknown := outputs.keys() - expected.keys():
        raise ShapewiseError(f"the program has no output named {min(unknown)!r}")
    return [_compare(name, actual, expected[name]) for name, actual in outputs.items()]


def _compare(name: str, actual: Array, expected: Value) -> Comparison:
    bound = expected.tolerance * expected.largest_sum
    if bound:
        # Results that underflow are rounded in steps of this size, however small their sums are.
        bound = max(bound, _smallest_step(actual.dtype))
    if actual.shape != expected.array.shape:
        return Comparison(name, math.inf, bound)
    error = 0.0
    with np.errstate(invalid="ignore"):
        for index in tiles(actual.shape):
            got, wanted = (np.asarray(array[index], np.float64) for array in (actual, expected.array))
            same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
            differences = np.nan_to_num(np.abs(got - wanted), nan=np.inf, posinf=np.inf)
            error = max(error, float(np.max(differences, initial=0, where=~same)))
    return Comparison(name, error, bound)


def _smallest_step(dtype: np.dtype) -> float:
    """The least positive value of a float type: the one whose bits are 1."""
    return float(np.ones((), f"u{dtype.itemsize}").view(dtype))
