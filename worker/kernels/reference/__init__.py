"""The kernels in plain PyTorch, which the other back ends must match."""
