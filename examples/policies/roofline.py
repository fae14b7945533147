"""Fuse unless the arithmetic that is repeated costs more than the bytes that are saved. No cost model."""

FLOPS_PER_BYTE = 4  # what a core computes in the time that a byte takes to come from its caches


def fuse(fusion, target):
    budget = FLOPS_PER_BYTE * fusion.saved_bytes
    if fusion.extra_flops > budget:
        return False, f"it repeats {fusion.extra_flops:,} FLOPs, and saves time for {budget:,}"
    return True, f"it saves {fusion.saved_bytes:,} bytes"
