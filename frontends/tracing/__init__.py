"""The front end for NumPy code: `sw.jit`, the `sw` functions and packed weights."""
