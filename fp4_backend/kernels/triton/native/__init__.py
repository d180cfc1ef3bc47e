"""All-FP4 attention: both products run on NVFP4 operands, and selected tiles are repaired."""
