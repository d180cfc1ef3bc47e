"""Portable kernels: they run on every supported GPU and under TRITON_INTERPRET=1."""
