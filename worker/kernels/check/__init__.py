"""Comparing a back end with the reference, on its own device and with a model's shapes.

A worker does this before it serves: the kernels were compiled here, for this device, by a compiler
that no test may have met. Inputs are seeded, so the verdict is the same at every start.
"""
