"""For a machine that has other work: an op gets more threads only if it keeps them busy."""

LEAST_EFFICIENCY = 0.8


def choose(problem, target, candidates):  # candidates come cheapest first
    least_work = min(candidate.estimate * candidate.threads for candidate in candidates)
    thrifty = next(c for c in candidates if c.estimate * c.threads * LEAST_EFFICIENCY <= least_work)
    return thrifty.because(f"the fastest that keeps its threads {LEAST_EFFICIENCY:.0%} busy")
