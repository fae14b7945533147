"""Kernels that run along one long axis block by block, derived from plain ops. See docs/streams.md."""
