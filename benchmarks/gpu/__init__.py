"""Check the engine on a GPU, and race it against vLLM: `python -m benchmarks.gpu`."""
