"""Other projects' kernels as contenders, called as vLLM calls them."""
