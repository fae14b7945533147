"""The language that kernels are written in: loops, indices, vectors and views."""
