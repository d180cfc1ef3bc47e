"""Filling the workspace in one pass over the cached pages and the chunk, in place of the 16-bit unpacking."""
