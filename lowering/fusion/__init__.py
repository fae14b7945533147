"""The one kernel generator for pointwise ops, reductions and products, alone or fused."""
