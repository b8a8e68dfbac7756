"""A worker on a vLLM or llama.cpp server: what it costs, and what it survives."""
