"""The cache in PyTorch, which the kernels repeat bit for bit."""
