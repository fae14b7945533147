"""For calls that come now and then: small ops stay on one thread, since the others have gone to sleep."""

THRESHOLD = 15e-6  # seconds on one thread; waking another costs about a third of this


def choose(problem, target, candidates):  # candidates come cheapest first
    alone = next((candidate for candidate in candidates if candidate.threads == 1), None)
    if alone and alone.estimate < THRESHOLD:
        return alone.because("too small to wake a thread for")
    return candidates[0].because("large enough for its cheapest plan")
