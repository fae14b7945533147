"""The graph of kernels that a policy partitions, and what each of its fusions would cost."""
