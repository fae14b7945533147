"""The `tile` dialect: kernels as grids of tasks, which load, multiply, reduce and store tiles."""
