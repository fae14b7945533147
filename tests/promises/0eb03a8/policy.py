"""Small problems stay unfused and on one thread; large ones get fusion and every core."""

THRESHOLD = 1_000_000  # FLOPs


def choose(problem, target, candidates):
    large = problem.flops >= THRESHOLD
    # Candidates come cheapest first, and min() and max() keep the first of equals.
    chosen = (max if large else min)(candidates, key=lambda candidate: (candidate.fused, candidate.threads))
    return chosen.because(f"{problem.flops:,} FLOPs is {'not ' * large}under {THRESHOLD:,}")
