"""The CPU as data: its instructions, its limits and what was measured on it."""
