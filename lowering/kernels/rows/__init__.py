"""The family of kernels that work a row at a time."""
