"""The KV cache and the prefix cache, as the scheduler sees them: page numbers, and no tensors."""
