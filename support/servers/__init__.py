"""Inference servers for tests and benchmarks: real ones, a stand-in, and a faulty proxy."""
