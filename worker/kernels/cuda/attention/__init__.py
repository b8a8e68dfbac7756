"""Paged attention: the host's plan for a step, and the kernels that follow it."""
