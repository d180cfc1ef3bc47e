"""Device code that kernels of every feature call."""
