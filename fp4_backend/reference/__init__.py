"""Plain PyTorch: the specification of every operation, and the path that CPU tensors take."""
