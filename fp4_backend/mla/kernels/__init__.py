"""MLA's Triton kernels, for any GPU."""
