"""A user's policy, written for this release. It must work unchanged, so never edit it."""


def choose(problem, target, candidates):
    return min(candidates, key=lambda c: (c.threads, c.estimate)).because("one thread will do")


def fuse(fusion, target):
    assert fusion.rows >= 0 and fusion.columns >= 0 and isinstance(fusion.gain, float)
    if fusion.kind == "prologue" or "exp" in fusion.ops:
        return False, "not this one"
    return fusion.extra_flops <= 4 * fusion.saved_bytes
