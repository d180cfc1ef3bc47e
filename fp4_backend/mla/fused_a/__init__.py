"""The GEMM of the fused Q and KV down-projection, in the CuTe DSL."""
