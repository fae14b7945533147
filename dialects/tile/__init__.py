"""The `tile` dialect: kernels as grids of tasks, each of which loads, multiplies, reduces and stores tiles."""
