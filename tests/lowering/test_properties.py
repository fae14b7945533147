"""Both executors against the reference, on random programs, plans, targets, layouts and shapes."""

import pytest
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from random_cases import KINDS

# A compile costs more than a hundred calls, so each program gets many shapes.
NATIVE_CALLS = 8
NUMPY_ELEMENTS = 30_000


def hold_for(kind, programs):
    @settings(
        max_examples=programs,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def executors_match_the_reference(random):
        case = KINDS[kind](random).vary(random)
        note(str(case))
        program = case.compile("native")
        # Without a pinned plan, most new shapes are a new compile.
        for _ in range(NATIVE_CALLS if "#sw.plan" in case.text else 2):
            case.check(program, case.inputs(random))
        small = case.inputs(random, most=9)
        if sum(array.size for array in small.values()) <= NUMPY_ELEMENTS:
            case.check(case.compile("numpy"), small)

    executors_match_the_reference()


@pytest.mark.parametrize("kind", KINDS)
def test_a_few_programs(kind):
    hold_for(kind, programs=5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_many_programs(kind):
    hold_for(kind, programs=40)
