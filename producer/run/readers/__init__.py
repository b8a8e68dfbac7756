"""Inputs of every format, as records."""
