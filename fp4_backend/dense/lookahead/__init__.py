"""Tokens that attend both ways, as an image's do. Causal attention runs first, and the later tokens are merged in."""
