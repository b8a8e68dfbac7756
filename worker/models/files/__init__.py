"""A checkpoint's files: finding them, describing them and reading their tensors."""
