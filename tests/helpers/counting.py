"""Counting work instead of timing it: the NumPy runtime runs the loops that native code does."""

from unittest.mock import patch

import numpy as np
from support import for_target, run_checked

import shapewise as sw
from shapewise.dialects import simd
from shapewise.lowering.kernels.families import family_for
from shapewise.machine.target import find_target
from shapewise.mlir import read_module
from shapewise.passes.plan import plan_module
from shapewise.runtime import checked


def multiply_adds(text, target="avx2", op=simd.FmaOp, **inputs):
    """Runs a program, checks it, and returns how many lanes its `op`s multiplied."""
    lanes = []
    counting = f"np.count_lanes({{0}}, {checked.EXPRESSIONS[op]})"

    def count_lanes(operand, result):
        lanes.append(np.size(operand))
        return result

    with (
        patch.dict(checked.EXPRESSIONS, {op: counting}),
        patch.object(np, "count_lanes", count_lanes, create=True),
    ):
        run_checked(sw.compile(for_target(text, target), "numpy"), inputs)
    return sum(lanes)


def modelled_multiply_adds(problem, plan, target="avx2"):
    return sum(kernel.computed for kernel in family_for(problem).work(problem, find_target(target), plan))


def decision_for(text, target="avx2", **options):
    """The planner's, for a program of one op."""
    (decision,) = plan_module(read_module(for_target(text, target)), **options)
    return decision
