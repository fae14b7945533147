"""Always fuse and always thread: the rule that slowed a tiny MHA in OpenVINO."""


def choose(problem, target, candidates):
    # Candidates come cheapest first, and max() keeps the first of equals.
    eager = max(candidates, key=lambda candidate: (candidate.fused, candidate.threads))
    return eager.because("always fuse, always thread")
