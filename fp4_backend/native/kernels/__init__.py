"""Device code that packs operands, selects tiles to repair, and attends."""
