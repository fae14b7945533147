"""Experiments on any subject: what a policy decides, whether the answer is right, and what it is worth."""
