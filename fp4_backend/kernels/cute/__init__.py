"""Kernels in the CuTe DSL."""
