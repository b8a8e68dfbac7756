"""Our own engine: continuous batching over a paged KV cache, on our own kernels."""
