"""Matmuls: with one matrix or with one for each expert, plain or quantised."""
