"""The FP4_STREAM backend for vLLM."""
