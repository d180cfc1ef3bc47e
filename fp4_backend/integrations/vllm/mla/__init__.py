"""MLA models in vLLM."""
