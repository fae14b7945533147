"""Timing candidate plans, for sweep and tune."""
