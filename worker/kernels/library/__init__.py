"""Each operation from PyTorch's own library kernels, for when ours cannot run."""
