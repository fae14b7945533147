"""Making up inputs for a program: first the sizes, then the values."""

from shapewise.lab.samples.inputs import make_inputs, solve_inputs, with_own_caches

__all__ = ["make_inputs", "solve_inputs", "with_own_caches"]
