"""Bounds on a job that the engine sizes its buffers by. They stand apart, as it has no pydantic."""

MAX_ALTERNATIVES = 100
